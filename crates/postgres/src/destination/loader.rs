//! Copies tables in. Emptying a table and filling it are one transaction.

use std::sync::Arc;

use afterimage_core::{Chunk, Durability, Error, ErrorKind, LoadMode, Loader, Result, Table, joined};
use parking_lot::Mutex;

use super::control::Fence;
use super::layout::{Layout, incomplete};
use super::schema::Definitions;
use super::session;
use crate::client::{Config, Connection, idents, qualified};
use crate::{copy_text, scan};

/// A load whose first chunk is smaller is not worth the new files that TRUNCATE makes so that rows can be frozen.
const FREEZE_FROM_BYTES: usize = 32 << 10;
/// Any plan does for a smaller table.
const ANALYZE_FROM_BYTES: u64 = 64 << 10;
/// From this size on, a table's indexes are built side by side.
const LARGE_TABLE_BYTES: u64 = 32 << 20;
const INDEX_SESSIONS: usize = 3;
const WORKERS: &str = "max_parallel_maintenance_workers";
/// Up to this size, a B-tree is sorted sooner in runs that fit the processor's cache than in memory that is new to the
/// process. A parallel build needs more memory than that.
const SMALL_RUNS_UP_TO_BYTES: u64 = 1 << 30;
const SMALL_RUNS: &str = "SELECT set_config('maintenance_work_mem', '12MB', true)
    WHERE current_setting('max_parallel_maintenance_workers') = '0' AND current_setting('temp_file_limit') = '-1'";

/// More memory for sorting, unless the server already gives more, and a sample of 3,000 rows for ANALYZE.
const SETTINGS: &str = "SELECT set_config('maintenance_work_mem', '256MB', false)
    WHERE pg_size_bytes(current_setting('maintenance_work_mem')) < pg_size_bytes('256MB');
    SET default_statistics_target = 10";

pub(super) struct PostgresLoader {
    config: Config,
    connection: Connection,
    fence: Arc<Fence>,
    definitions: Definitions,
    load: Option<Load>,
}

struct Load {
    layout: Layout,
    mode: LoadMode,
    /// Whether native chunks are in the binary format.
    binary: bool,
    copying: bool,
    rows: u64,
}

fn connect(config: &Config) -> Result<Connection> {
    let mut connection = session::open(config, &[])?;
    connection.execute(SETTINGS)?;
    Ok(connection)
}

fn not_started() -> Error {
    Error::fatal("a load was used before it was started")
}

impl Load {
    /// Queues what empties the table, if the mode asks for that. True if the rows that follow can be frozen.
    fn empty(&self, connection: &mut Connection, first_chunk_bytes: usize) -> Result<bool> {
        let relation = &self.layout.relation;
        let truncates = self.mode == LoadMode::Fresh
            && relation.truncatable
            && (relation.bytes > 0 || first_chunk_bytes >= FREEZE_FROM_BYTES);
        if matches!(self.mode, LoadMode::Fresh | LoadMode::Replace) {
            connection.queue_sql(&format!(
                "{} {}",
                if truncates { "TRUNCATE" } else { "DELETE FROM" },
                self.layout.only()
            ))?;
        }
        Ok(truncates)
    }

    fn start_copy(&mut self, connection: &mut Connection, first: Chunk<'_>) -> Result<()> {
        let (bytes, binary) = match first {
            Chunk::Rows(rows) => (rows.size_bytes(), false),
            Chunk::Native { bytes, .. } => (bytes.len(), self.binary),
        };
        let (freeze, format) = (self.empty(connection, bytes)?, if binary { "binary" } else { "text" });
        self.copying = true;
        connection
            .queue_sql(&format!("COPY {} FROM STDIN (FORMAT {format}, FREEZE {freeze})", self.layout.with_columns()))
    }

    /// Waits for the server's verdict on all that was sent.
    fn finish(&self, connection: &mut Connection) -> Result<()> {
        if self.copying {
            connection.queue_copy_done();
        } else {
            self.empty(connection, 0)?;
        }
        connection.sync()?;
        let stored = connection.finish(&mut Vec::new())?;
        if self.copying && stored != self.rows {
            return Err(Error::data(format!("the target stored {stored} of {} copied rows", self.rows)).with_remedy(
                "disable the table's ALWAYS and REPLICA triggers on the target; `afterimage check` lists them",
            ));
        }
        Ok(())
    }
}

impl PostgresLoader {
    pub fn open(config: &Config, fence: Arc<Fence>, definitions: Definitions) -> Result<Self> {
        Ok(Self { config: config.clone(), connection: connect(config)?, fence, definitions, load: None })
    }

    /// An index that cannot be built here is tried again, and reported, when the table is finished.
    fn build_side_by_side(&mut self, statements: Vec<String>, table_bytes: u64) -> Result<()> {
        let helpers = statements.len().min(INDEX_SESSIONS).saturating_sub(1);
        // Together, the builds take no more processes than the server gives to one.
        let share = format!(
            "SELECT set_config('{WORKERS}', greatest((current_setting('{WORKERS}')::int + 1) / {} - 1, 0)::text, true)",
            helpers + 1
        );
        let (waiting, config) = (Mutex::new(statements), &self.config);
        let build = |connection: &mut Connection| loop {
            let Some(statement) = waiting.lock().pop() else { return Ok(()) };
            let is_small_sort = table_bytes <= SMALL_RUNS_UP_TO_BYTES && statement.contains(" USING btree (");
            let memory = if is_small_sort { SMALL_RUNS } else { "" };
            match connection.execute(&format!("{share}; {memory}; {statement}")) {
                Err(error) if error.kind() != ErrorKind::Data => return Err(error),
                _ => {}
            }
        };
        std::thread::scope(|scope| {
            // A server with no connection to spare only makes this slower.
            let help = || connect(config).map_or(Ok(()), |mut connection| build(&mut connection));
            let helpers: Vec<_> = (0..helpers).map(|_| scope.spawn(help)).collect();
            build(&mut self.connection)?;
            helpers.into_iter().try_for_each(|helper| joined(helper.join()))
        })
    }
}

impl Loader for PostgresLoader {
    fn start(&mut self, _before: Option<&Table>, table: &Arc<Table>, mode: LoadMode) -> Result<Option<String>> {
        self.connection.execute("BEGIN")?;
        if mode != LoadMode::Append {
            self.definitions.reshape(&mut self.connection, table, mode)?;
        }
        let layout = Layout::read(&mut self.connection, table)?;
        let mut columns = layout.columns.iter().zip(&table.columns);
        let binary = columns.all(|(here, there)| here.has_portable_binary() && here.declared_type == there.type_name);
        let format = if binary { scan::binary_format(table) } else { scan::TEXT_FORMAT.into() };
        let native = (!layout.tests_values()).then_some(format);
        self.load = Some(Load { layout, mode, binary, copying: false, rows: 0 });
        Ok(native)
    }

    fn load(&mut self, chunk: Chunk<'_>) -> Result<()> {
        let (load, connection) = (self.load.as_mut().ok_or_else(not_started)?, &mut self.connection);
        if !load.copying {
            load.start_copy(connection, chunk)?;
        } else if connection.pipeline_failed()? {
            return load.finish(connection);
        }
        match chunk {
            Chunk::Native { bytes, rows } => {
                load.rows += rows;
                connection.queue_copy_data(|out| out.extend_from_slice(bytes))
            }
            Chunk::Rows(rows) => {
                load.rows += rows.len() as u64;
                load.layout.test(rows.iter())?;
                let sent = connection.queue_copy_rows(rows.iter(), copy_text::push_row)?;
                if sent == rows.len() { Ok(()) } else { Err(incomplete()) }
            }
        }
    }

    fn commit(&mut self) -> Result<()> {
        self.load.take().ok_or_else(not_started)?.finish(&mut self.connection)?;
        let commit = format!("{}; COMMIT", self.fence.check(Durability::Lazy));
        self.connection.execute(&commit).map(drop).map_err(Fence::explain)
    }

    fn index(&mut self, table: &Arc<Table>) -> Result<()> {
        let size = "SELECT coalesce(pg_relation_size(to_regclass($1)), 0)";
        let bytes: u64 = self.connection.query_one(size, &[&qualified(&table.name)])?.parse(0)?;
        if bytes >= LARGE_TABLE_BYTES {
            let statements = self.definitions.index_statements(&mut self.connection, table)?;
            self.build_side_by_side(statements, bytes)?;
        }
        self.definitions.finish(&mut self.connection, table)?;
        // Naming the columns leaves the table due for autovacuum's own, fuller ANALYZE.
        if bytes >= ANALYZE_FROM_BYTES && !table.columns.is_empty() {
            let columns = idents(table.columns.iter().map(|column| &column.name));
            self.connection.execute(&format!("ANALYZE {} ({columns})", qualified(&table.name)))?;
        }
        Ok(())
    }
}
