//! The sequences behind columns, at either end.

use std::collections::HashSet;
use std::sync::Arc;

use afterimage_core::{Counter, Result, Table, TableName};

use crate::client::{Connection, qualified, text_array};
use crate::names;

/// A column of numbers counts if it is an identity, or its default draws on a sequence. So does its parent's.
const COLUMNS: &str = "
    SELECT DISTINCT ON (n, a.attname) n - 1, a.attname, s.seqrelid::regclass, s.seqincrement
    FROM unnest($1::text[]) WITH ORDINALITY wanted (name, n),
        LATERAL (SELECT to_regclass(name), 0 UNION SELECT * FROM pg_partition_ancestors(to_regclass(name)) WITH ORDINALITY) family (id, depth),
        pg_attribute a, pg_type t, LATERAL (
            SELECT objid FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = a.attrelid
                AND refobjsubid = a.attnum AND classid = refclassid AND deptype = 'i'
            UNION SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
            WHERE (adrelid, adnum) = (a.attrelid, a.attnum) AND refclassid = 'pg_class'::regclass
        ) used (id), pg_sequence s
    WHERE a.attrelid = family.id AND a.attnum > 0 AND t.oid = a.atttypid AND t.typcategory = 'N' AND s.seqrelid = used.id
    ORDER BY n, a.attname, depth";

/// The sequences that the tables or their parents own or draw on, and those that belong to no table.
const SEQUENCES: &str = "
    WITH family AS (
        SELECT id FROM unnest($1::text[]) name,
            LATERAL (SELECT to_regclass(name) UNION SELECT * FROM pg_partition_ancestors(to_regclass(name))) above (id)
    ), used (sequence, id) AS (
        SELECT objid, refobjid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refobjsubid > 0
        UNION ALL SELECT refobjid, adrelid FROM pg_attrdef d JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
        WHERE refclassid = 'pg_class'::regclass
    )
    SELECT c.oid::regclass, nspname, relname
    FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
        LEFT JOIN (SELECT sequence, bool_or(id IN (SELECT id FROM family)) AS is_wanted FROM used GROUP BY 1) u ON sequence = c.oid
    WHERE is_wanted IS NOT FALSE AND {users_schema}
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
    ORDER BY 2, 3";

pub struct Counted {
    /// Among the tables that were asked for.
    pub table: usize,
    pub column: String,
    /// Quoted.
    pub sequence: String,
    /// `None` if it counts down, or is still below zero.
    pub next: Option<u64>,
}

pub fn read(connection: &mut Connection, tables: &[Arc<Table>]) -> Result<Vec<Counted>> {
    let columns = connection.query(COLUMNS, &[&text_array(tables.iter().map(|table| qualified(&table.name)))])?;
    let mut counted = Vec::new();
    // A transaction keeps a lock on each sequence that it read.
    for chunk in columns.chunks(100) {
        let sql: String =
            chunk.iter().map(|row| format!("SELECT last_value, is_called FROM {};", row.text(2))).collect();
        for (row, value) in chunk.iter().zip(connection.query(&sql, &[])?) {
            let step: i128 = row.parse(3)?;
            let next = value.parse::<i128>(0)? + if value.flag(1) { step } else { 0 };
            let next = u64::try_from(next).ok().filter(|_| step > 0);
            counted.push(Counted {
                table: row.parse(0)?,
                column: row.text(1).into(),
                sequence: row.text(2).into(),
                next,
            });
        }
    }
    Ok(counted)
}

/// A sequence is its columns' counter if it counts up from zero or more. Any other is listed by itself.
pub fn of_source(connection: &mut Connection, tables: &[Arc<Table>]) -> Result<Vec<Counter>> {
    let (mut counters, mut placed) = (Vec::new(), HashSet::new());
    for Counted { table, column, sequence, next } in read(connection, tables)? {
        if let Some(next) = next {
            counters.push(Counter { table: Some(tables[table].id), name: column, next });
            placed.insert(sequence);
        }
    }
    let wanted = text_array(tables.iter().map(|table| qualified(&table.name)));
    for row in connection.query(&names::expand(SEQUENCES), &[&wanted])? {
        if !placed.contains(row.text(0)) {
            counters.push(Counter { table: None, name: TableName::new(row.text(1), row.text(2)).to_string(), next: 0 });
        }
    }
    Ok(counters)
}
