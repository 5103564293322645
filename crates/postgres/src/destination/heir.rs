//! Taking over from the source. Triggers and the values of a PostgreSQL source's sequences are here already.

use afterimage_core::{Counter, Estate, Heir, Result, TableName};

use super::PostgresDestination;
use super::control::DURABLE;
use crate::client::{Connection, ident, literal, qualified};
use crate::counters;
use crate::guard::{Guards, LOCK_PATIENCE};

/// Writes may be stopped meanwhile.
const IMPATIENT: &str = "SET lock_timeout = '10s'";
const REFUSAL: &str = "RAISE insufficient_privilege USING
    MESSAGE = pg_catalog.format('table %I.%I is a read-only replica', TG_TABLE_SCHEMA, TG_TABLE_NAME),
    HINT = 'Write to its source, or turn read_only off in Afterimage''s configuration.'";

impl PostgresDestination {
    /// Those of `read_only`. They are silent in our own sessions, like all triggers.
    pub(super) fn guards(&self) -> Guards {
        let function = format!("{}()", self.control.name("refuse_write"));
        Guards {
            function,
            prefix: format!("afterimage_guard_{}", self.replication),
            always: false,
            patience: LOCK_PATIENCE,
        }
    }

    /// Replacing the function opens or closes every table at once, and waits for no reader.
    pub(super) fn guard_function_sql(&self, refuses: bool) -> String {
        let (function, body) = (self.guards().function, if refuses { REFUSAL } else { "RETURN NULL" });
        format!("CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$")
    }

    fn set_refusing(&self, refuses: bool) -> Result<()> {
        let sql = format!("{IMPATIENT}; {}; {DURABLE}", self.guard_function_sql(refuses));
        self.administer(|connection| connection.execute(&sql).map(drop))
    }

    /// If it `adds`, a column that has no counter gets one.
    fn move_counters(&self, estate: &Estate, counters: &[Counter], adds: bool) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        let (mut tables, mut wanted) = (Vec::new(), Vec::new());
        for counter in counters {
            match estate.tables.iter().find(|(source, _)| Some(source.id) == counter.table) {
                Some((_, table)) if table.column(&counter.name).is_some() => {
                    tables.push(table.clone());
                    wanted.push(counter);
                }
                // A sequence by itself has arrived with the drain.
                _ => {}
            }
        }
        if wanted.is_empty() {
            return Ok(notes);
        }
        self.administer(|connection| {
            let read = |connection: &mut Connection| {
                let mut found = counters::read(connection, &tables)?;
                found.retain(|counted| counted.column == wanted[counted.table].name);
                Ok::<_, afterimage_core::Error>(found)
            };
            let mut found = read(connection)?;
            if adds && found.len() < wanted.len() {
                for at in (0..wanted.len()).filter(|&at| found.iter().all(|counted| counted.table != at)) {
                    notes.extend(add_counter(connection, &tables[at].name, &wanted[at].name)?);
                }
                found = read(connection)?;
            }
            let mut sql = String::new();
            for counted in found {
                let (sequence, next) = (literal(&counted.sequence), wanted[counted.table].next);
                // Several columns may share a sequence, and it may have come to its end.
                if counted.next.is_some_and(|ours| ours < next) {
                    sql += &format!(
                        "SELECT setval(seqrelid, least({next}, seqmax)::int8, {next} > seqmax) FROM pg_sequence, {}
                         WHERE seqrelid = {sequence}::regclass AND last_value < {next};",
                        counted.sequence
                    );
                }
            }
            connection.execute(&format!("{IMPATIENT}; {sql} {DURABLE}; SELECT pg_current_xact_id()")).map(drop)
        })?;
        Ok(notes)
    }
}

impl Heir for PostgresDestination {
    fn set_counters(&self, estate: &Estate, counters: &[Counter]) -> Result<Vec<String>> {
        self.move_counters(estate, counters, true)
    }

    fn raise_counters(&self, estate: &Estate, counters: &[Counter]) -> Result<()> {
        self.move_counters(estate, counters, false).map(drop)
    }

    fn open(&self, _: &Estate) -> Result<Vec<String>> {
        self.set_refusing(false).map(|()| Vec::new())
    }

    fn close(&self) -> Result<()> {
        self.set_refusing(true)
    }
}

/// Gives a note instead, if the column has a default of the user's.
fn add_counter(connection: &mut Connection, table: &TableName, column: &str) -> Result<Option<String>> {
    let sql = "SELECT atthasdef, attnotnull AND atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype)
               FROM pg_attribute WHERE attrelid = $1::regclass AND attname = $2";
    let (name, quoted) = (qualified(table), ident(column));
    let facts = connection.query_one(sql, &[&name, column])?;
    let statements = if facts.flag(0) {
        return Ok(Some(format!("{table}.{column} keeps its own default, which draws on no sequence")));
    } else if facts.flag(1) {
        format!("ALTER TABLE {name} ALTER {quoted} ADD GENERATED BY DEFAULT AS IDENTITY")
    } else {
        let sequence = qualified(&TableName::new(&table.schema, format!("{}_{column}_seq", table.name)));
        format!(
            "CREATE SEQUENCE {sequence} OWNED BY {name}.{quoted}; ALTER TABLE {name} ALTER {quoted} SET DEFAULT nextval({})",
            literal(&sequence)
        )
    };
    let added = connection.execute(&format!("{IMPATIENT}; {statements}"));
    added.map(|_| None).map_err(|error| error.context(format_args!("cannot make {table}.{column} count")))
}
