//! Applies steps and commits them with the checkpoint.

use std::sync::Arc;

use afterimage_core::{
    Altered, Change, Durability, ErrorKind, Failure, Miss, Object, Op, Result, Row, Rows, Step, Table, TableId, Writer,
    went_back,
};
use foldhash::{HashMap, HashSet};

use super::control::Control;
use super::objects;
use super::pipeline::{Pipeline, WARNING};
use super::reshape::Workshop;
use super::statements::Statements;
use crate::client::{code, for_operator, has_code};
use crate::sql::qualified;

const DUPLICATE: &[u16] = &[1022, 1062, 1586];

pub struct MysqlWriter {
    control: Control,
    pipeline: Pipeline,
    statements: HashMap<TableId, Arc<Statements>>,
    /// The tables that the transaction has used, and whose definitions it therefore holds still.
    used: HashSet<TableId>,
    /// Those of them that the source has dropped since.
    dropped: Vec<TableId>,
    /// The server does not write its redo log to disk at each commit.
    commits_lazily: bool,
}

impl MysqlWriter {
    pub fn open(control: Control) -> Result<MysqlWriter> {
        let mut connection = control.connect()?;
        let commits_lazily = connection.query_one("SELECT @@innodb_flush_log_at_trx_commit")?.text(0) != "1";
        let (statements, used, dropped) = Default::default();
        Ok(MysqlWriter { control, pipeline: Pipeline::new(connection)?, statements, used, dropped, commits_lazily })
    }

    fn statements(&mut self, table: &Arc<Table>) -> Result<Arc<Statements>> {
        self.used.insert(table.id);
        if let Some(known) = self.statements.get(&table.id).filter(|known| Arc::ptr_eq(&known.table, table)) {
            return Ok(known.clone());
        }
        let statements = Arc::new(Statements::new(table, self.pipeline.connection.family)?);
        self.statements.insert(table.id, statements.clone());
        Ok(statements)
    }

    /// Writes the steps from this change of this step on.
    fn write_from(&mut self, steps: &[Step<'_>], first: (usize, usize)) -> Result<(), Failure> {
        for (at, step) in steps.iter().enumerate().skip(first.0) {
            self.pipeline.origin = Miss { step: at, change: None };
            let failed = |error| Failure { step: at, change: None, error };
            match step {
                Step::Set { table, op, rows } => {
                    let table = self.statements(table).map_err(failed)?;
                    self.pipeline.set(&table, *op, rows)?;
                }
                Step::Each { table, changes } => {
                    let table = self.statements(table).map_err(failed)?;
                    for (number, change) in changes.iter().enumerate().skip(if at == first.0 { first.1 } else { 0 }) {
                        self.pipeline.origin.change = Some(number);
                        match change.op {
                            Op::Update => self.pipeline.update(&table, change.lookup(), change.row)?,
                            op => self.pipeline.set(&table, op, &[change.row])?,
                        }
                    }
                }
                // TRUNCATE would commit.
                Step::Truncate(tables) => {
                    for table in *tables {
                        self.used.insert(table.id);
                        self.pipeline.statement(&format!("DELETE FROM {}", qualified(&table.name)))?;
                    }
                }
            }
        }
        self.pipeline.finish()
    }

    /// Whether the failure is only that of a single insert whose key is there already.
    fn is_miss(&mut self, steps: &[Step<'_>], failure: &Failure) -> Result<bool> {
        let (Some(Step::Each { table, changes }), Some(at)) = (steps.get(failure.step), failure.change) else {
            return Ok(false);
        };
        let (Change { op: Op::Insert, row, .. }, true) = (changes[at], has_code(&failure.error, DUPLICATE)) else {
            return Ok(false);
        };
        let mut probe = Vec::new();
        self.statements(table)?.probe(&mut probe, &[row]);
        self.pipeline.connection.send(&probe)?;
        Ok(!self.pipeline.connection.collect()?.is_empty() && !table.key.is_empty())
    }

    /// A warning's text is gone once the next statement has run, so the row is written again to get it.
    /// The transaction is about to be rolled back.
    fn explain(&mut self, steps: &[Step<'_>], failure: Failure) -> Failure {
        let mut warning = || {
            let Step::Each { table, changes } = steps.get(failure.step)? else { return None };
            let (row, mut sql) = (changes.get(failure.change?)?.row, Vec::new());
            let statements = self.statements(table).ok().filter(|_| has_code(&failure.error, &[WARNING]))?;
            statements.update(&mut sql, row, row);
            sql.extend(b"; SHOW WARNINGS LIMIT 1");
            self.pipeline.connection.send(&sql).ok()?;
            self.pipeline.connection.collect().ok()?.pop().map(|row| row.text(2))
        };
        match warning() {
            Some(text) => Failure { error: failure.error.context(text), ..failure },
            None => failure,
        }
    }

    fn end(&mut self, statement: &str) -> Result<()> {
        self.used.clear();
        self.pipeline.end(statement).map_err(for_operator)
    }
}

impl Writer for MysqlWriter {
    fn write(&mut self, steps: &[Step<'_>]) -> Result<Vec<Miss>, Failure> {
        if self.used.is_empty() && !steps.is_empty() {
            self.pipeline.origin = Miss { step: 0, change: None };
            self.pipeline.begin()?;
        }
        let mut next = (0, 0);
        // A statement that fails is undone by itself, and those after it do not run.
        while let Err(failure) = self.write_from(steps, next) {
            match self.pipeline.reset().and_then(|()| self.is_miss(steps, &failure)) {
                Ok(true) => self.pipeline.misses.push(Miss { step: failure.step, change: failure.change }),
                Err(error) if failure.error.kind() == ErrorKind::Data => return Err(Failure { error, ..failure }),
                _ => return Err(self.explain(steps, failure)),
            }
            next = (failure.step, failure.change.unwrap_or(0) + 1);
        }
        Ok(std::mem::take(&mut self.pipeline.misses))
    }

    fn find(&mut self, table: &Arc<Table>, pattern: Row<'_>, most: usize) -> Result<Rows> {
        let (mut sql, mut rows, mut scratch) = (Vec::new(), Rows::default(), Vec::new());
        self.statements(table)?.find(&mut sql, pattern, most);
        self.pipeline.connection.send(&sql)?;
        let family = self.pipeline.connection.family;
        self.pipeline
            .connection
            .next_result(&mut |cells| crate::scan::push_row(&mut rows, table, family, cells, &mut scratch))?;
        Ok(rows)
    }

    /// The change is made beside the transaction, so that no row commits ahead of its checkpoint. That cannot be done
    /// to a table that the transaction has used, which is copied again instead.
    fn alter(&mut self, before: Option<&Arc<Table>>, after: Option<&Arc<Table>>) -> Result<Altered> {
        let Some(id) = after.or(before).map(|table| table.id) else { return Ok(Altered::InPlace) };
        if after.is_none() && self.used.contains(&id) {
            self.dropped.push(id);
            return Ok(Altered::InPlace);
        }
        let mut workshop = Workshop::open(self.control.clone())?;
        // Foreign keys extend the transaction's locks to other tables, and the wait for those would never end.
        let may_wait_for_us = !self.used.is_empty();
        if may_wait_for_us {
            workshop.connection.execute("SET lock_wait_timeout = 2")?;
        }
        let outcome = match after {
            Some(after) => workshop.alter(after, before.is_none(), self.used.contains(&id)),
            None => workshop.drop_table(id).map(|()| Altered::InPlace),
        };
        match outcome {
            Err(error)
                if error.kind() == ErrorKind::Data || (may_wait_for_us && has_code(&error, code::LOCK_TIMEOUT)) =>
            {
                tracing::debug!("a table cannot be changed in place: {}", error.cause());
                self.dropped.extend(after.is_none().then_some(id));
                Ok(Altered::NeedsCopy)
            }
            outcome => outcome,
        }
    }

    fn define(&mut self, object: &Object) -> Result<()> {
        objects::define(&mut Workshop::open(self.control.clone())?, object).map_err(for_operator)
    }

    fn commit(
        &mut self,
        after: Option<(&str, &str)>,
        store: &[(String, Option<String>)],
        durability: Durability,
    ) -> Result<()> {
        let stores = store.iter().map(|(name, value)| self.control.store("stored", name, value.as_deref()));
        let marks = self
            .dropped
            .iter()
            .map(|id| format!("UPDATE {} SET is_dropped = 1 WHERE id = {}", self.control.tables, id.0));
        let begun = if self.used.is_empty() { self.pipeline.begin() } else { Ok(()) };
        let find = |(name, value)| self.pipeline.statement_for_row(&self.control.find_stored(name, value));
        let begun = begun.and_then(|()| after.map_or(Ok(()), find));
        let stored = begun.and_then(|()| stores.chain(marks).try_for_each(|sql| self.pipeline.statement(&sql)));
        stored.and_then(|()| self.pipeline.finish()).map_err(|failure| for_operator(failure.error))?;
        self.control.pass_fence(&mut self.pipeline.connection)?;
        if !self.pipeline.misses.is_empty() {
            return Err(went_back());
        }
        self.end("COMMIT")?;
        if durability == Durability::Durable && self.commits_lazily {
            match self.control.flush_log(&mut self.pipeline.connection).map_err(for_operator) {
                // The server does it within a second. `check` warns of this.
                Err(error) if has_code(&error, code::DENIED) => self.commits_lazily = false,
                flushed => flushed?,
            }
        }
        // Opening the workshop drops the tables that are marked.
        if std::mem::take(&mut self.dropped).is_empty() {
            Ok(())
        } else {
            Workshop::open(self.control.clone()).map(drop)
        }
    }

    fn roll_back(&mut self) -> Result<()> {
        self.dropped.clear();
        self.pipeline.misses.clear();
        self.pipeline.reset()?;
        self.end("ROLLBACK")
    }

    fn ping(&mut self) -> Result<()> {
        self.pipeline.connection.execute("DO 0")
    }

    fn set_impatient(&mut self, impatient: bool) -> Result<()> {
        self.pipeline.connection.execute(match impatient {
            true => "SET innodb_lock_wait_timeout = 1, lock_wait_timeout = 1",
            false => "SET innodb_lock_wait_timeout = DEFAULT, lock_wait_timeout = 30",
        })
    }
}
