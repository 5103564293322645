//! A connection whose transactions hold the write lock from their start, and begin by checking the fence.

use afterimage_core::{Error, Result};
use rusqlite::Connection;

use super::control::Control;
use crate::connection::{Database, PREFIX, Query, quote};
use crate::ddl;

pub struct Session {
    connection: Connection,
    database: Database,
    file: Option<(u64, u64)>,
    claim: String,
    /// The schema version for which `relay_capture` last ran.
    relayed: Option<i64>,
}

impl Session {
    pub fn open(database: &Database, claim: String) -> Result<Self> {
        let (file, connection) = (database.file_numbers(), database.open_writable()?);
        // The source has checked its rows already, and a check that uses a function could judge them differently here.
        connection.run(
            "PRAGMA cache_size = -32768; PRAGMA wal_autocheckpoint = 8192; PRAGMA journal_size_limit = 67108864;
             PRAGMA ignore_check_constraints = ON",
        )?;
        Ok(Self { connection, database: database.clone(), file, claim, relayed: None })
    }

    fn control(&self) -> Control<'_> {
        Control { connection: &self.connection, database: &self.database }
    }

    /// SQLite would go on writing to a file that has lost its name.
    pub fn require_same_file(&self) -> Result<()> {
        if self.database.file_numbers() == self.file {
            return Ok(());
        }
        // The next connection would take the old file's WAL for the new one's.
        let is_busy = self.connection.one::<bool>("PRAGMA wal_checkpoint(TRUNCATE)", [])?;
        let cause = format!("{} was replaced or removed", self.database);
        let remedy = "close every program that has it open, remove its -wal and -shm files, and restore it again";
        Err(if is_busy { Error::fatal(cause).with_remedy(remedy) } else { Error::transient(cause) })
    }

    /// Begins a transaction, unless one is open.
    pub fn begin(&mut self) -> Result<Control<'_>> {
        if self.connection.is_autocommit() {
            self.require_same_file()?;
            self.connection.change("BEGIN IMMEDIATE", [])?;
            if let Err(error) = self.control().check_fence(&self.claim).and_then(|()| self.relay_capture()) {
                return self.roll_back().and(Err(error));
            }
        }
        Ok(self.control())
    }

    pub fn commit(&mut self) -> Result<()> {
        self.begin()?.connection.change("COMMIT", []).map(drop)
    }

    /// Puts every commit so far on disk. SQLite fixes how a transaction is synced when it begins, so this takes
    /// one more, whose sync covers the whole WAL.
    pub fn sync(&mut self) -> Result<()> {
        self.connection.run("PRAGMA synchronous = FULL")?;
        let synced = self.connection.writing(|| self.control().touch());
        self.connection.run("PRAGMA synchronous = NORMAL").and(synced)
    }

    pub fn roll_back(&mut self) -> Result<()> {
        self.relayed = None;
        self.connection.roll_back()
    }

    /// This file may be another replication's source. Turning triggers off would hide our writes from it, so its
    /// triggers are repeated as temporary ones, which always fire.
    fn relay_capture(&mut self) -> Result<()> {
        let connection = &self.connection;
        let version = connection.schema_version()?;
        if self.relayed == Some(version) {
            return Ok(());
        }
        for name in connection.column::<String>("SELECT name FROM sqlite_temp_schema WHERE type = 'trigger'", [])? {
            connection.run(&format!("DROP TRIGGER temp.{}", quote(&name)))?;
        }
        let sql = "SELECT name, sql FROM sqlite_schema WHERE type = 'trigger'";
        for (name, sql) in connection.all::<(String, String)>(sql, [], |row| row.try_into())? {
            if is_capture_trigger(&name, &sql) {
                connection.run(&sql.replacen("CREATE", "CREATE TEMP", 1))?;
            }
        }
        self.relayed = Some(version);
        Ok(())
    }
}

pub fn is_capture_trigger(name: &str, sql: &str) -> bool {
    name.starts_with(PREFIX) && ddl::has_keyword(sql, "AFTER")
}
