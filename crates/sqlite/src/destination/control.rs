//! The control table: the fence, the engine's checkpoints, the tables as we last shaped them, and waiting objects.

use afterimage_core::{Error, Result, Stored, Table, TableId};
use rusqlite::Connection;

use crate::connection::{Database, Query, from_json, quote, to_json};

const FORMAT: &str = "1";

/// The parts of the control table.
const OWN: &str = "own";
pub const ENGINE: &str = "engine";
pub const WAITING: &str = "waiting";
const TABLES: &str = "table";
/// The id of the table that has a name, which is in lower case.
const NAMES: &str = "name";

#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub connection: &'a Connection,
    pub database: &'a Database,
}

impl Control<'_> {
    fn name(&self) -> String {
        quote(&self.database.own("control"))
    }

    pub fn get(&self, part: &str, key: &str) -> Result<Option<String>> {
        self.connection.maybe(&format!("SELECT value FROM {} WHERE part = ?1 AND key = ?2", self.name()), [part, key])
    }

    /// A part's keys and values, in the order in which they were last set.
    pub fn list(&self, part: &str) -> Result<Vec<(String, String)>> {
        let sql = format!("SELECT key, value FROM {} WHERE part = ?1 ORDER BY rowid", self.name());
        self.connection.all(&sql, [part], |row| row.try_into())
    }

    pub fn set(&self, part: &str, key: &str, value: Option<&str>) -> Result<()> {
        let name = self.name();
        match value {
            Some(value) => {
                self.connection.change(&format!("REPLACE INTO {name} VALUES (?1, ?2, ?3)"), [part, key, value])
            }
            None => self.connection.change(&format!("DELETE FROM {name} WHERE part = ?1 AND key = ?2"), [part, key]),
        }
        .map(drop)
    }

    fn set_random(&self, key: &str) -> Result<String> {
        let value: String = self.connection.one("SELECT hex(randomblob(16))", [])?;
        self.set(OWN, key, Some(&value)).map(|()| value)
    }

    /// Returns the new claim, and what the engine has stored.
    pub fn claim(&self) -> Result<(String, Stored)> {
        let columns = "part TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (part, key)";
        self.connection.run(&format!("CREATE TABLE IF NOT EXISTS {} ({columns})", self.name()))?;
        if self.get(OWN, "format")?.is_some_and(|format| format != FORMAT) {
            return Err(Error::fatal(format!("{} was written by a newer version of Afterimage", self.database))
                .with_remedy("upgrade Afterimage"));
        }
        self.set(OWN, "format", Some(FORMAT))?;
        Ok((self.set_random("claim")?, self.list(ENGINE)?.into_iter().collect()))
    }

    pub fn neighbours(&self) -> Result<Vec<Stored>> {
        let sql =
            "SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB '_afterimage_*_control' AND name <> ?1";
        let tables: Vec<String> = self.connection.column(sql, [self.database.own("control")])?;
        let stored = |table: &String| {
            let sql = format!("SELECT key, value FROM {} WHERE part = ?1", quote(table));
            let values: Vec<(String, String)> = self.connection.all(&sql, [ENGINE], |row| row.try_into())?;
            Ok(values.into_iter().collect())
        };
        tables.iter().map(stored).collect()
    }

    pub fn check_fence(&self, claim: &str) -> Result<()> {
        match self.get(OWN, "claim") {
            Ok(Some(current)) if current == claim => Ok(()),
            Err(error) if error.kind() != afterimage_core::ErrorKind::Data => Err(error),
            _ => Err(Error::fatal(format!("{} was claimed by another instance, or was restored", self.database))
                .with_remedy("make sure that only one instance runs, and start it again")),
        }
    }

    /// A write that always changes a page.
    pub fn touch(&self) -> Result<()> {
        self.set_random("synced").map(drop)
    }

    pub fn remove(&self) -> Result<()> {
        self.connection.run(&format!("DROP TABLE IF EXISTS {}", self.name()))
    }

    /// The definition that a table was last given here.
    pub fn placed(&self, id: TableId) -> Result<Option<Table>> {
        self.get(TABLES, &id.0.to_string())?.as_deref().map(from_json).transpose()
    }

    /// The replicated table that has this name, in any case.
    pub fn placed_at(&self, name: &str) -> Result<Option<Table>> {
        let id = self.get(NAMES, &name.to_ascii_lowercase())?.and_then(|id| id.parse().ok());
        id.map_or(Ok(None), |id| self.placed(TableId(id)))
    }

    pub fn all_placed(&self) -> Result<Vec<Table>> {
        self.list(TABLES)?.iter().map(|(_, table)| from_json(table)).collect()
    }

    pub fn remember(&self, table: &Table) -> Result<()> {
        self.forget(table.id)?;
        let id = table.id.0.to_string();
        self.set(NAMES, &table.name.name.to_ascii_lowercase(), Some(&id))?;
        self.set(TABLES, &id, Some(&to_json(table)?))
    }

    pub fn forget(&self, id: TableId) -> Result<()> {
        if let Some(table) = self.placed(id)? {
            self.set(NAMES, &table.name.name.to_ascii_lowercase(), None)?;
        }
        self.set(TABLES, &id.0.to_string(), None)
    }
}
