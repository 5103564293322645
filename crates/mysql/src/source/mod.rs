//! A MySQL or MariaDB source. Nothing is installed on the server, until a mark is written: see [`marks`].
//!
//! A position is a place in the binlog plus a base. The base changes when capture moves to another server, so that
//! positions go on rising. What else capture needs in order to go on is in the log's token: see [`cursor`].

mod capture;
mod check;
mod cursor;
mod decoder;
mod files;
mod ids;
mod install;
mod marks;
mod prepared;
mod snapshot;
mod stop;
mod stream;
mod tables;

use std::sync::Arc;

use afterimage_core::{
    Counter, Dialect, Error, Finding, Mark, Position, Result, Resume, Selection, Severity, Sink, Snapshot, Source,
    Table, Writes,
};
pub use files::read_binlog_files;
use parking_lot::Mutex;

use self::cursor::Cursor;
use self::install::Start;
use self::marks::Marks;
use self::stop::Stop;
use crate::client::{Config, Connection, code, for_operator, has_code};
use crate::{DIALECT, counters};

pub fn source(address: &str, replication: &str) -> Result<Box<dyn Source>> {
    let config = Config::parse(address)?;
    Ok(Box::new(MysqlSource {
        marks: Marks::new(&config, replication),
        stop: Stop::new(&config, replication),
        config,
        others: Mutex::default(),
        start: Mutex::default(),
        token: Mutex::default(),
    }))
}

struct MysqlSource {
    config: Config,
    marks: Marks,
    stop: Stop,
    /// The databases that are read besides the address's.
    others: Mutex<Vec<String>>,
    /// What `install` found, for `capture` to begin with.
    start: Mutex<Option<Start>>,
    /// Where capture has come to. It is empty before `install`.
    token: Mutex<Vec<u8>>,
}

impl MysqlSource {
    /// Capture's cursor, by which places on this server become positions.
    fn cursor(&self, connection: &mut Connection) -> Result<Option<Cursor>> {
        let token = self.token.lock().clone();
        let cursor = if token.is_empty() { None } else { Some(Cursor::from_token(&token)?) };
        cursor.iter().try_for_each(|cursor| cursor.refuse_other_or_unlogged(connection))?;
        Ok(cursor)
    }
}

impl Source for MysqlSource {
    fn dialect(&self) -> &'static dyn Dialect {
        &DIALECT
    }

    fn check(&self, selection: &Selection) -> Vec<Finding> {
        let mut findings = check::check(&self.config, selection).unwrap_or_else(|error| vec![error.into()]);
        for other in self.others.lock().clone() {
            let mut config = self.config.clone();
            config.database = other;
            let found = match check::check(&config, selection) {
                // A generation need not exist yet.
                Err(error) if has_code(&error, code::MISSING) => Vec::new(),
                found => found.unwrap_or_else(|error| vec![error.into()]),
            };
            let is_new = |one: &Finding| {
                one.severity != Severity::Ok
                    && findings.iter().all(|known| (&known.message, &known.remedy) != (&one.message, &one.remedy))
            };
            findings.extend(found.into_iter().filter(is_new).collect::<Vec<_>>());
        }
        findings
    }

    fn add_schemas(&self, schemas: &[String]) -> Result<()> {
        *self.others.lock() = schemas.iter().filter(|schema| **schema != self.config.database).cloned().collect();
        Ok(())
    }

    fn database(&self) -> Result<Option<String>> {
        self.config.connect()?.database_identity().map(Some).map_err(for_operator)
    }

    fn install(&self, selection: &Selection, resume: Option<&Resume>) -> Result<Resume> {
        let start =
            install::install(&self.config, selection, self.others.lock().clone(), resume).map_err(for_operator)?;
        start.cursor.write_token(&mut self.token.lock());
        Ok(self.start.lock().insert(start).resume.clone())
    }

    fn capture(&self, resume: Resume, sink: &mut dyn Sink) -> Result<()> {
        let start = self.start.lock().clone().ok_or_else(|| Error::fatal("capture cannot begin before install"))?;
        capture::capture(&self.config, &self.marks.table, start, resume, &self.token, sink).map_err(for_operator)
    }

    /// Definitions come partly from the catalog, which may have moved on by the second time.
    fn resends(&self) -> bool {
        false
    }

    fn barrier(&self) -> Result<Position> {
        let mut connection = self.config.connect_plainly()?;
        let cursor = self.cursor(&mut connection)?.unwrap_or_default();
        Ok(cursor.position_of(&connection.binlog_end().map_err(for_operator)?))
    }

    fn mark(&self, mark: &Mark) -> Result<()> {
        self.marks.write(&self.config, mark).map_err(for_operator)
    }

    fn event_statements(&self, code: u8) -> Vec<String> {
        self.marks.event_statements(code)
    }

    fn check_as_shard(&self) -> Result<Vec<Finding>> {
        let mut connection = self.config.connect().map_err(for_operator)?;
        let marks = self.marks.check(&mut connection).map_err(for_operator)?;
        Ok(marks.into_iter().chain(prepared::check(&mut connection).map_err(for_operator)?).collect())
    }

    fn snapshot(&self, wanted: &dyn Fn(&Table) -> bool) -> Result<(Position, Box<dyn Snapshot>)> {
        let scope = self.start.lock().as_ref().map(|start| start.scope.clone());
        let connect = || {
            let mut connection = self.config.connect()?;
            self.cursor(&mut connection).map(|cursor| (connection, cursor))
        };
        snapshot::snapshot(&self.config, scope, connect, wanted).map_err(for_operator)
    }

    fn set_writes(&self, tables: &[Arc<Table>], step: Writes) -> Result<()> {
        self.stop.step(&self.config, tables, step).map_err(for_operator)
    }

    fn counters(&self, tables: &[Arc<Table>]) -> Result<Vec<Counter>> {
        let mut connection = self.config.connect()?;
        let sequences = counters::sequences(&mut connection, &self.config.database).map_err(for_operator)?;
        Ok([counters::read(&mut connection, tables).map_err(for_operator)?, sequences].concat())
    }

    fn teardown(&self) -> Result<()> {
        self.stop.remove(&self.config).and_then(|()| self.marks.remove(&self.config)).map_err(for_operator)
    }
}
