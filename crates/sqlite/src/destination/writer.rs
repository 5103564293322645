//! Applies steps and definitions, and commits them with the checkpoint.

use std::collections::HashMap;
use std::sync::Arc;

use afterimage_core::{
    Altered, Change, Durability, Failure, Miss, Object, Op, Result, Row, Rows, Step, Table, TableId, Writer, went_back,
};

use super::control::ENGINE;
use super::rows::RowWriter;
use super::session::Session;
use super::{objects, schema};
use crate::catalog::Layout;
use crate::connection::{Query, quote};

pub struct SqliteWriter {
    session: Session,
    layouts: Layouts,
}

/// Each table's layout, for the definition that it was last written with.
#[derive(Default)]
struct Layouts(HashMap<TableId, (Arc<Table>, Layout)>);

impl Layouts {
    fn get(&mut self, table: &Arc<Table>) -> Result<&Layout> {
        if self.0.get(&table.id).is_none_or(|(known, _)| known != table) {
            self.0.insert(table.id, (table.clone(), Layout::new(table)?));
        }
        Ok(&self.0[&table.id].1)
    }
}

impl SqliteWriter {
    pub fn new(session: Session) -> Self {
        Self { session, layouts: Layouts::default() }
    }

    /// `at` follows the work, so that it says where a failure came.
    fn write_step(&mut self, step: &Step<'_>, at: &mut Miss, misses: &mut Vec<Miss>) -> Result<()> {
        let connection = self.session.begin()?.connection;
        match step {
            Step::Truncate(tables) => tables
                .iter()
                .try_for_each(|table| connection.run(&format!("DELETE FROM {}", quote(&table.name.name))))?,
            Step::Set { table, op, rows } => {
                let mut writer = RowWriter::new(connection, table, self.layouts.get(table)?);
                let complete = match op {
                    Op::Delete if table.key.is_empty() && rows.len() > 1 => writer.delete_equal(rows)?,
                    _ => rows
                        .iter()
                        .try_fold(true, |all, &row| writer.apply(Change::new(*op, row)).map(|hit| all && hit))?,
                };
                misses.extend((!complete).then_some(*at));
            }
            Step::Each { table, changes } => {
                let mut writer = RowWriter::new(connection, table, self.layouts.get(table)?);
                for (number, &change) in changes.iter().enumerate() {
                    at.change = Some(number);
                    misses.extend((!writer.apply(change)?).then_some(*at));
                }
            }
        }
        Ok(())
    }
}

impl Writer for SqliteWriter {
    fn write(&mut self, steps: &[Step<'_>]) -> Result<Vec<Miss>, Failure> {
        let mut misses = Vec::new();
        for (number, step) in steps.iter().enumerate() {
            let mut at = Miss { step: number, change: None };
            self.write_step(step, &mut at, &mut misses).map_err(|error| Failure {
                step: number,
                change: at.change,
                error,
            })?;
        }
        Ok(misses)
    }

    fn find(&mut self, table: &Arc<Table>, pattern: Row<'_>, most: usize) -> Result<Rows> {
        RowWriter::new(self.session.begin()?.connection, table, self.layouts.get(table)?).find(pattern, most)
    }

    fn alter(&mut self, before: Option<&Arc<Table>>, after: Option<&Arc<Table>>) -> Result<Altered> {
        self.layouts.0.retain(|&id, _| before.is_none_or(|before| before.id != id));
        schema::alter(self.session.begin()?, before.map(Arc::as_ref), after.map(Arc::as_ref))
    }

    fn define(&mut self, object: &Object) -> Result<()> {
        objects::define(self.session.begin()?, object).map(drop)
    }

    fn commit(
        &mut self,
        after: Option<(&str, &str)>,
        store: &[(String, Option<String>)],
        durability: Durability,
    ) -> Result<()> {
        let control = self.session.begin()?;
        if let Some((key, value)) = after
            && control.get(ENGINE, key)?.as_deref() != Some(value)
        {
            return Err(went_back());
        }
        store.iter().try_for_each(|(key, value)| control.set(ENGINE, key, value.as_deref()))?;
        self.session.commit()?;
        if durability == Durability::Durable { self.session.sync() } else { Ok(()) }
    }

    fn roll_back(&mut self) -> Result<()> {
        self.session.roll_back()
    }

    fn ping(&mut self) -> Result<()> {
        self.session.require_same_file()
    }

    fn set_impatient(&mut self, _impatient: bool) -> Result<()> {
        Ok(())
    }
}
