//! PostgreSQL as a destination. Rows and the checkpoint commit together, behind a fence.

mod check;
mod control;
mod generations;
mod heir;
mod layout;
mod loader;
mod nudge;
mod relation;
mod schema;
mod session;
mod snapshot;
mod writer;

use std::sync::Arc;

use afterimage_core::activity::ObjectTarget;
use afterimage_core::{
    Destination, Dialect, Durability, Error, Finding, Generations, Heir, Loader, Result, Schema, Snapshot, Stored,
    Table, Unsettled, Writer,
};
use parking_lot::Mutex;

use self::control::{Control, DURABLE, Fence, not_about_a_table};
use self::loader::PostgresLoader;
use self::schema::Definitions;
use self::writer::PostgresWriter;
use crate::client::{Config, Connection, KeptSession, ident};
use crate::objects::{self, TargetObjects};
use crate::{DIALECT, types};

/// Our table of the large objects that we wrote.
const LARGE_OBJECTS: &str = "large_objects";

/// Reads the address, and does not connect yet.
pub fn destination(address: &str, replication: &str) -> Result<Box<dyn Destination>> {
    Ok(Box::new(PostgresDestination::new(Config::parse(address)?.marked(replication), replication, None)))
}

struct PostgresDestination {
    config: Config,
    replication: String,
    /// The generation, if this is a spare.
    spare: Option<u32>,
    control: Control,
    definitions: Definitions,
    /// That of the latest claim.
    fence: Arc<Mutex<Option<Arc<Fence>>>>,
    /// For the question that comes with every new table.
    asking: KeptSession,
}

fn claimed(fence: &Mutex<Option<Arc<Fence>>>) -> Result<Arc<Fence>> {
    fence.lock().clone().ok_or_else(|| Error::fatal("the destination was not claimed before it was written to"))
}

impl PostgresDestination {
    fn new(config: Config, replication: &str, spare: Option<u32>) -> Self {
        let control = Control::new(replication);
        let definitions = Definitions::new(&control.schema);
        Self {
            config,
            replication: replication.into(),
            spare,
            definitions,
            control,
            fence: Arc::default(),
            asking: KeptSession::default(),
        }
    }

    fn fence(&self) -> Result<Arc<Fence>> {
        claimed(&self.fence)
    }

    /// Does work that concerns the whole destination, on a connection of its own.
    fn administer<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        work(&mut session::open(&self.config, &[])?).map_err(not_about_a_table)
    }
}

impl Destination for PostgresDestination {
    fn dialect(&self) -> &'static dyn Dialect {
        &DIALECT
    }

    fn concurrent(&self) -> bool {
        true
    }

    fn takes_head_starts(&self) -> bool {
        true
    }

    fn place(&self, table: &Table, renamed: bool) -> Result<Table> {
        self.spare.into_iter().try_fold(types::place(table, renamed)?, generations::set_aside)
    }

    fn check(&self) -> Vec<Finding> {
        check::check(&self.config, &self.control)
    }

    fn database(&self) -> Result<Option<String>> {
        crate::catalog::database(&mut self.config.connect()?).map(Some).map_err(not_about_a_table)
    }

    fn claim(&self) -> Result<Stored> {
        let objects = objects::install_sql(&self.control.name(LARGE_OBJECTS));
        let install = format!("{}; {objects}; {}", self.guard_function_sql(true), self.definitions.install_sql());
        let mut latest = self.fence.lock();
        let (fence, stored) = self.administer(|connection| {
            self.config.end_predecessors(connection)?;
            self.control.claim(connection, &install)
        })?;
        *latest = Some(Arc::new(fence));
        Ok(stored)
    }

    fn neighbours(&self) -> Result<Vec<Stored>> {
        self.administer(|connection| self.control.neighbours(connection))
    }

    fn writer(&self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(PostgresWriter::open(&self.config, self.fence()?, self.definitions.clone())?))
    }

    fn loader(&self) -> Result<Box<dyn Loader>> {
        Ok(Box::new(PostgresLoader::open(&self.config, self.fence()?, self.definitions.clone())?))
    }

    fn has_rows(&self, tables: &[Arc<Table>]) -> Result<Vec<bool>> {
        let connect = || session::open(&self.config, &[]);
        self.asking.run(connect, |connection| snapshot::has_rows(connection, tables)).map_err(not_about_a_table)
    }

    fn prepare(&self, schema: &Schema) -> Result<()> {
        self.administer(|connection| self.definitions.prepare(connection, schema, || session::open(&self.config, &[])))
    }

    fn settle(&self, tables: &[Arc<Table>]) -> Result<Vec<Unsettled>> {
        self.administer(|connection| self.definitions.settle(connection, tables))
    }

    fn guard(&self, tables: &[Arc<Table>]) -> Result<()> {
        self.administer(|connection| self.guards().set(connection, tables))
    }

    fn snapshot(&self, tables: &[Arc<Table>]) -> Result<Box<dyn Snapshot>> {
        Ok(Box::new(snapshot::take(&self.config, tables).map_err(not_about_a_table)?))
    }

    fn compare_definitions(&self, tables: &[Arc<Table>]) -> Result<Vec<Vec<String>>> {
        self.administer(|connection| self.definitions.compare(connection, tables))
    }

    fn objects(&self) -> Option<Box<dyn ObjectTarget>> {
        let (config, fence) = (self.config.clone(), self.fence.clone());
        Some(Box::new(TargetObjects::new(
            move |settings| session::open(&config, settings),
            self.control.name(LARGE_OBJECTS),
            self.definitions.sequences_sql(),
            move || Ok(format!("{}; {DURABLE}; COMMIT", claimed(&fence)?.check(Durability::Durable))),
        )))
    }

    fn generations(&self) -> Option<&dyn Generations> {
        Some(self)
    }

    fn heir(&self) -> Option<&dyn Heir> {
        Some(self)
    }

    /// Needs no right to act as a replica, so that it also works for a role that never got that far.
    fn teardown(&self) -> Result<()> {
        let mut connection = self.config.connect()?;
        let mut remove = || {
            self.spares(&mut connection)?.into_iter().try_for_each(|spare| self.spare(spare).teardown())?;
            self.guards().set(&mut connection, &[])?;
            self.control.begin_alone(&mut connection)?;
            if self.control.is_installed(&mut connection)? {
                connection.execute(&format!("DROP SCHEMA {} CASCADE; COMMIT", ident(&self.control.schema)))?;
            }
            Ok(())
        };
        remove().map_err(not_about_a_table)
    }
}
