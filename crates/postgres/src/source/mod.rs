//! PostgreSQL 14 to 18 as a source, through logical decoding.
//!
//! A replication owns one schema, one publication and one slot, all of the same name. Rows come from the slot.
//! So do definitions: SQL in our schema writes each as a row of a published control table, from an event trigger in
//! the DDL's own transaction, or else from a periodic sweep. A position is the end of a commit record in the WAL.

mod backlog;
mod capture;
mod check;
mod control;
mod decoder;
mod definitions;
mod history;
mod install;
mod marks;
mod pacing;
mod pgoutput;
mod rollbacks;
mod site;
mod slot;
mod snapshot;
mod stop;
mod stream;
mod upkeep;

use std::sync::Arc;

use afterimage_core::activity::ObjectSource;
use afterimage_core::{
    Counter, Dialect, Error, ErrorKind, Finding, Mark, Position, Result, Resume, Selection, Sink, Snapshot, Source,
    Table, Writes,
};

use self::site::Site;
pub(crate) use self::site::{code, retry};
use self::stop::Stop;
use crate::client::Config;
use crate::objects::SourceObjects;

/// Only parses the address.
pub fn source(address: &str, replication: &str) -> Result<Box<dyn Source>> {
    Ok(Box::new(PostgresSource(Arc::new(Site::new(Config::parse(address)?, replication)?), Stop::default())))
}

struct PostgresSource(Arc<Site>, Stop);

impl Source for PostgresSource {
    fn dialect(&self) -> &'static dyn Dialect {
        &crate::DIALECT
    }

    fn check(&self, selection: &Selection) -> Vec<Finding> {
        check::check(&self.0, selection)
    }

    fn database(&self) -> Result<Option<String>> {
        self.0.with_session(crate::catalog::database).map(Some).map_err(about_no_table)
    }

    fn install(&self, selection: &Selection, resume: Option<&Resume>) -> Result<Resume> {
        match resume {
            None => install::begin(&self.0, selection),
            Some(resume) => install::resume(&self.0, selection, resume).map(|()| resume.clone()),
        }
        .map_err(about_no_table)
    }

    fn capture(&self, resume: Resume, sink: &mut dyn Sink) -> Result<()> {
        capture::run(&self.0, resume, sink).map_err(about_no_table)
    }

    fn resends(&self) -> bool {
        true
    }

    fn barrier(&self) -> Result<Position> {
        upkeep::complete(&self.0, &[]).and_then(|()| self.0.mark()).map_err(about_no_table)
    }

    fn mark(&self, mark: &Mark) -> Result<()> {
        marks::write(&self.0, mark).map_err(about_no_table)
    }

    fn event_statements(&self, code: u8) -> Vec<String> {
        marks::event_statements(&self.0, code)
    }

    fn check_as_shard(&self) -> Result<Vec<Finding>> {
        marks::check_as_shard(&self.0).map_err(about_no_table)
    }

    fn snapshot(&self, wanted: &dyn Fn(&Table) -> bool) -> Result<(Position, Box<dyn Snapshot>)> {
        snapshot::take(&self.0, wanted).map_err(about_no_table)
    }

    fn objects(&self) -> Option<Box<dyn ObjectSource>> {
        Some(Box::new(SourceObjects::new(&self.0.config)))
    }

    fn retained_bytes(&self) -> Result<Option<u64>> {
        slot::retained_bytes(&self.0).map_err(about_no_table)
    }

    fn set_writes(&self, tables: &[Arc<Table>], step: Writes) -> Result<()> {
        self.1.step(&self.0, tables, step).map_err(about_no_table)
    }

    fn counters(&self, tables: &[Arc<Table>]) -> Result<Vec<Counter>> {
        // Marks share the session, so it does not wait long behind a sequence that is being altered.
        let read = |session: &mut crate::client::Connection| {
            session.execute("SET lock_timeout = 500")?;
            let counters = crate::counters::of_source(session, tables);
            session.execute("RESET lock_timeout").and(counters)
        };
        self.0.with_session(read).map_err(about_no_table)
    }

    fn teardown(&self) -> Result<()> {
        install::teardown(&self.0).map_err(about_no_table)
    }
}

/// What goes wrong with one table arrives as a record, so no error of the source's can hold a table.
fn about_no_table(error: Error) -> Error {
    if error.kind() == ErrorKind::Data { error.with_kind(ErrorKind::Fatal) } else { error }
}
