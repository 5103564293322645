//! Applies changes. A `write` is one round trip, BEGIN included, and the commit is one more.

mod arrays;
mod bands;
mod pipeline;
mod rows;
mod sql;
mod targets;

use std::sync::Arc;

use afterimage_core::{Altered, Cell, Durability, Failure, Miss, Object, Result, Row, Rows, Step, Table, Writer};

use self::pipeline::{Pipeline, Plans, Purpose};
use self::rows::TableWriter;
use self::sql::Form;
use self::targets::{Target, Targets, tables_of};
use super::control::{DURABLE, Fence};
use super::nudge::{LARGE_WRITE_ROWS, Nudge};
use super::schema::Definitions;
use super::session;
use crate::client::{Config, Connection, ident, idents, literal, qualified};
use crate::copy_text::parse_row;

const PATIENT_WAIT: &str = "0";
const IMPATIENT_WAIT: &str = "200ms";

pub(super) struct PostgresWriter {
    config: Config,
    pipeline: Pipeline,
    fence: Arc<Fence>,
    definitions: Definitions,
    targets: Targets,
    form: Form,
    /// Counts this session's transactions.
    transaction: u64,
    lock_timeout: &'static str,
}

impl PostgresWriter {
    pub fn open(config: &Config, fence: Arc<Fence>, definitions: Definitions) -> Result<Self> {
        let settings = [&Plans::Probe.settings()[..], &[("enable_memoize", "off")]].concat();
        let pipeline = Pipeline::new(session::open(config, &settings)?);
        Ok(Self {
            config: config.clone(),
            pipeline,
            fence,
            definitions,
            targets: Targets::default(),
            form: Form::default(),
            transaction: 0,
            lock_timeout: PATIENT_WAIT,
        })
    }

    fn forget(&mut self) -> Result<()> {
        self.targets = Targets::default();
        self.pipeline.forget()
    }

    /// `places` has, in order, the place in `targets` of each table that the steps name.
    fn queue(&mut self, steps: &[Step<'_>], mut places: &[usize]) -> Result<()> {
        self.pipeline.at = (0, None);
        self.pipeline.begin()?;
        for (number, step) in steps.iter().enumerate() {
            self.pipeline.at = (number, None);
            let here;
            (here, places) = places.split_at(tables_of(step).len());
            match step {
                Step::Set { rows, .. } if rows.is_empty() => {}
                Step::Set { op, rows, .. } => self.table_writer(here[0])?.set(*op, rows)?,
                Step::Each { changes, .. } => self.table_writer(here[0])?.each(changes)?,
                Step::Truncate([]) => {}
                Step::Truncate(_) => self.truncate(here)?,
            }
        }
        self.pipeline.allow(Plans::Probe)
    }

    fn table_writer(&mut self, place: usize) -> Result<TableWriter<'_>> {
        let target = &mut self.targets.all[place];
        let is_checked = target.checked_in.replace(self.transaction) == Some(self.transaction);
        let Target { layout, statements, estimates, .. } = target;
        let (pipeline, form) = (&mut self.pipeline, &mut self.form);
        let mut writer = TableWriter { pipeline, layout, statements, form, estimates: *estimates };
        if !is_checked {
            writer.check_types()?;
        }
        Ok(writer)
    }

    /// TRUNCATE refuses a table that an unlisted one refers to, even where foreign keys are silent. DELETE does not.
    fn truncate(&mut self, places: &[usize]) -> Result<()> {
        let names: Vec<_> = places.iter().map(|&place| self.targets.all[place].layout.only()).collect();
        let block = format!(
            "BEGIN TRUNCATE {};
             EXCEPTION WHEN feature_not_supported OR insufficient_privilege THEN DELETE FROM {}; END",
            names.join(", "),
            names.join("; DELETE FROM ")
        );
        self.pipeline.connection.queue_sql(&format!("DO {}", literal(&block)))?;
        self.pipeline.queued(Purpose::Other);
        Ok(())
    }

    /// Queues statements that are about no step, and waits for them.
    fn run(&mut self, queue: impl FnOnce(&mut Pipeline, &Fence) -> Result<()>) -> Result<()> {
        let queued = queue(&mut self.pipeline, &self.fence);
        self.pipeline.finish(queued).map(drop).map_err(|failure| failure.error)
    }

    fn change_definitions<T>(&mut self, change: impl FnOnce(&Definitions, &mut Connection) -> Result<T>) -> Result<T> {
        self.forget()?;
        self.run(|pipeline, _| pipeline.begin().and_then(|()| pipeline.allow(Plans::Any)))?;
        change(&self.definitions, &mut self.pipeline.connection)
    }

    fn end_transaction(&mut self) {
        self.pipeline.ended();
        self.transaction += 1;
    }
}

impl Writer for PostgresWriter {
    fn write(&mut self, steps: &[Step<'_>]) -> Result<Vec<Miss>, Failure> {
        if self.pipeline.is_full() {
            self.forget().map_err(|error| Failure { step: 0, change: None, error })?;
        }
        let places = self.targets.learn(&mut self.pipeline.connection, steps)?;
        let rows = |step: &Step<'_>| if let Step::Set { rows, .. } = step { rows.len() } else { 0 };
        let _nudge = (steps.iter().map(rows).sum::<usize>() >= LARGE_WRITE_ROWS).then(|| Nudge::start(&self.config));
        let queued = self.queue(steps, &places);
        self.pipeline.finish(queued)
    }

    fn find(&mut self, table: &Arc<Table>, pattern: Row<'_>, most: usize) -> Result<Rows> {
        self.run(|pipeline, _| pipeline.begin().and_then(|()| pipeline.allow(Plans::Any)))?;
        let same = table.columns.iter().zip(pattern.cells()).filter_map(|(column, cell)| match cell {
            Cell::Value(text) => Some(format!("{} = {}", ident(&column.name), literal(&String::from_utf8_lossy(text)))),
            _ => None,
        });
        let (same, name) = (same.collect::<Vec<_>>().join(" AND "), qualified(&table.name));
        let columns = idents(table.columns.iter().map(|column| &column.name));
        let (sql, mut found) =
            (format!("COPY (SELECT {columns} FROM {name} WHERE {same} LIMIT {most}) TO STDOUT"), Rows::default());
        self.pipeline.connection.copy_out(&sql, &mut |line| parse_row(line, table.columns.len(), &mut found))?;
        Ok(found)
    }

    fn alter(&mut self, before: Option<&Arc<Table>>, after: Option<&Arc<Table>>) -> Result<Altered> {
        self.change_definitions(|definitions, connection| {
            definitions.alter(connection, before.map(|t| &**t), after.map(|t| &**t))
        })
    }

    fn define(&mut self, object: &Object) -> Result<()> {
        self.change_definitions(|definitions, connection| definitions.define(connection, object))
    }

    fn commit(
        &mut self,
        after: Option<(&str, &str)>,
        store: &[(String, Option<String>)],
        durability: Durability,
    ) -> Result<()> {
        let committed = self.run(|pipeline, fence| {
            pipeline.begin()?;
            pipeline.run(fence.check(durability), &[])?;
            after.into_iter().try_for_each(|(key, value)| pipeline.run(&fence.require, &[key, value]))?;
            for (key, value) in store {
                match value {
                    Some(value) => pipeline.run(&fence.put, &[key, value])?,
                    None => pipeline.run(&fence.erase, &[key])?,
                }
            }
            if durability == Durability::Durable {
                pipeline.run(DURABLE, &[])?;
            }
            pipeline.run("COMMIT", &[])
        });
        committed.map(|()| self.end_transaction()).map_err(Fence::explain)
    }

    fn roll_back(&mut self) -> Result<()> {
        self.end_transaction();
        // That alone would undo a change of patience within the transaction.
        self.pipeline.connection.execute(&format!("ROLLBACK; SET lock_timeout = '{}'", self.lock_timeout))?;
        self.forget()
    }

    fn ping(&mut self) -> Result<()> {
        self.pipeline.connection.execute("SELECT").map(drop)
    }

    fn set_impatient(&mut self, impatient: bool) -> Result<()> {
        self.lock_timeout = if impatient { IMPATIENT_WAIT } else { PATIENT_WAIT };
        self.pipeline.connection.execute(&format!("SET lock_timeout = '{}'", self.lock_timeout)).map(drop)
    }

    fn is_in_the_way(&mut self) -> Result<bool> {
        let sql = "SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        Ok(self.pipeline.connection.execute(sql)? > 0)
    }
}
