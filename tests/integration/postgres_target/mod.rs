//! The PostgreSQL destination, driven through its traits, on tables that the user made.

mod control;
mod loading;
mod writing;

use std::sync::Arc;

use afterimage_core::{Cell, Destination, Durability, Op, Rows, Step, Table, TableId, TableName, Writer};

use crate::lab::*;

const REPLICATION: &str = "testtarget_00000000";

/// In [`rows`], a cell that was not sent.
const UNSENT: &str = "?";

struct Target {
    database: PgDatabase,
    destination: Box<dyn Destination>,
}

impl Target {
    fn new(version: u32, script: &str) -> Target {
        Target::on(Postgres::target(version), script)
    }

    fn on(database: PgDatabase, script: &str) -> Target {
        database.script(script);
        let destination = afterimage_postgres::destination(&database.url(), REPLICATION).unwrap();
        destination.claim().unwrap();
        Target { database, destination }
    }

    /// The table as a source of another engine would define it, with this key.
    fn table(&self, name: &str, key: &[usize]) -> Arc<Table> {
        let id = TableId(self.database.number(&format!("select '{name}'::regclass::oid")) as u64);
        let wanted = Table { id, name: TableName::new("public", name), ..Table::default() };
        let mut table = Table::clone(&self.destination.snapshot(&[wanted.into()]).unwrap().schema().tables[0]);
        table.columns.retain(|column| !column.generated);
        Arc::new(Table { key: key.to_vec(), dialect: "postgres".into(), native: String::new(), ..table })
    }

    fn writer(&self) -> Box<dyn Writer> {
        self.destination.writer().unwrap()
    }
}

/// Each line is one row, as `1|text|NULL|?`.
fn rows(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Rows {
    let mut rows = Rows::default();
    for line in lines {
        for text in line.as_ref().split('|') {
            rows.push_cell(match text {
                "NULL" => Cell::Null,
                UNSENT => Cell::Unsent,
                _ => Cell::Value(text.as_bytes()),
            });
        }
        rows.end_row();
    }
    rows
}

fn set<'a>(table: &'a Arc<Table>, op: Op, rows: &'a Rows) -> Step<'a> {
    Step::Set { table, op, rows: rows.iter().collect() }
}

/// Writes and commits steps that must all succeed.
#[track_caller]
fn apply(writer: &mut dyn Writer, steps: &[Step<'_>]) {
    assert_eq!(writer.write(steps).unwrap(), []);
    writer.commit(None, &[], Durability::Lazy).unwrap();
}
