//! Triggers that refuse the writes of every session but ours.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use afterimage_core::{Result, Table, TableName};
use xxhash_rust::xxh3::xxh3_64;

use super::control::Control;
use crate::OWN_PREFIX;
use crate::client::{Connection, code, has_code};
use crate::sql::qualified;

const EVENTS: [&str; 3] = ["insert", "update", "delete"];
/// A hash in hex, an underscore and an event.
const SUFFIX_CHARS: usize = 23;

pub fn guard(connection: &mut Connection, control: &Control, tables: &[Arc<Table>]) -> Result<()> {
    let prefix = format!("{OWN_PREFIX}_{}_", control.replication);
    let mut wanted = BTreeMap::new();
    for (table, event) in tables.iter().flat_map(|table| EVENTS.map(|event| (table, event))) {
        let name = format!("{prefix}{:016x}_{event}", xxh3_64(table.name.name.as_bytes()));
        wanted.insert(TableName::new(&table.name.schema, name), (&table.name, event));
    }
    let mut schemas = BTreeSet::from([control.config.database.clone()]);
    match connection.query(&format!("SELECT DISTINCT `schema` FROM {}", control.tables)) {
        Err(error) if has_code(&error, code::MISSING) => {}
        rows => schemas.extend(rows?.iter().map(|row| row.text(0))),
    }
    let mut in_place = Vec::new();
    for schema in schemas {
        let triggers = match connection.triggers(&schema) {
            Err(error) if has_code(&error, code::MISSING) => Vec::new(),
            triggers => triggers?,
        };
        for (name, table) in triggers {
            let is_ours = name.strip_prefix(&prefix).is_some_and(|suffix| suffix.len() == SUFFIX_CHARS);
            let name = TableName::new(&schema, name);
            if wanted.get(&name).is_some_and(|(guarded, _)| guarded.name == table) {
                in_place.push(name);
            } else if is_ours {
                connection.execute(&format!("DROP TRIGGER IF EXISTS {}", qualified(&name)))?;
            }
        }
    }
    for (name, (table, event)) in wanted.iter().filter(|(name, _)| !in_place.contains(name)) {
        // Not `IS NULL`: sessions share prepared triggers, and a MySQL with no binlog makes that test a constant
        // for all of them if the first had the variable.
        connection.execute(&format!(
            "CREATE TRIGGER {} BEFORE {event} ON {} FOR EACH ROW IF @afterimage = 1 THEN BEGIN END; ELSE \
             SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'this table is read-only: Afterimage replicates to it'; END IF",
            qualified(name),
            qualified(table)
        ))?;
    }
    Ok(())
}
