//! Turns one table's changes into statements.

use std::collections::{BTreeMap, HashMap};

use afterimage_core::{Cell, Change, Op, Result, Row};
use bytes::BytesMut;

use super::super::layout::{Layout, incomplete};
use super::arrays::Arrays;
use super::bands;
use super::pipeline::{Pipeline, Plans, Purpose};
use super::sql::{Action, Form, Source};
use super::targets::{Estimates, LARGE_SET_ROWS};
use crate::{binary, copy_text};

/// Up to this many rows, one statement for each is quicker than setting up a set.
const FEW_ROWS: usize = 8;
/// How much one set-based statement carries.
const CHUNK_BYTES: usize = 4 << 20;
/// The same where each statement scans the table.
const SCAN_CHUNK_BYTES: usize = 32 << 20;
/// So many updates are grouped at a time, so that the server starts on them while the rest are.
const GROUPED_ROWS: usize = 16_384;

/// The statements that are prepared for one layout.
pub(super) type Statements = HashMap<Form, String>;

pub(super) struct TableWriter<'a> {
    pub pipeline: &'a mut Pipeline,
    pub layout: &'a Layout,
    pub statements: &'a mut Statements,
    pub estimates: Estimates,
    /// The statement being queued.
    pub form: &'a mut Form,
}

impl TableWriter<'_> {
    pub fn check_types(&mut self) -> Result<()> {
        self.start(Action::CheckTypes, Source::One);
        self.run(Purpose::TypeCheck, |pipeline, name| pipeline.connection.queue_run(name, std::iter::empty()))
    }

    pub fn set(&mut self, op: Op, rows: &[Row<'_>]) -> Result<()> {
        let layout = self.layout;
        layout.test(rows.iter().copied())?;
        let can_join = self.estimates.is_large && rows.len() >= LARGE_SET_ROWS && !layout.table.key.is_empty();
        let source = if can_join || !layout.indexed { Source::Joined } else { Source::Probed };
        let is_few = rows.len() <= FEW_ROWS || (op != Op::Insert && rows.len() < self.estimates.probes_per_scan);
        match op {
            _ if is_few || layout.columns.is_empty() || (op == Op::Put && !layout.upserts) => {
                let mut cells = Cells::default();
                rows.iter().try_for_each(|&row| self.one(Change::new(op, row), Action::Insert, &mut cells))?;
            }
            Op::Insert => self.copy(rows)?,
            Op::Update if layout.indexed => {
                let banded = bands::arrange(layout, rows);
                banded
                    .as_deref()
                    .unwrap_or(rows)
                    .chunks(GROUPED_ROWS)
                    .try_for_each(|rows| self.update_many(rows, source))?
            }
            Op::Update => self.update_many(rows, source)?,
            Op::Delete | Op::Erase => {
                self.start(Action::Delete, source);
                self.many(op, rows)?;
            }
            Op::Put => {
                self.start_whole(Action::Upsert, Source::Joined);
                self.many(op, rows)?;
            }
        }
        if purpose_of(op) == Purpose::Counted {
            self.pipeline.expect(rows.len());
        }
        Ok(())
    }

    pub fn each(&mut self, changes: &[Change<'_>]) -> Result<()> {
        let insert = if self.layout.table.key.is_empty() { Action::Insert } else { Action::InsertNew };
        let mut cells = Cells::default();
        for (number, &change) in changes.iter().enumerate() {
            self.pipeline.at.1 = Some(number);
            self.layout.test([change.row].into_iter().chain(change.old))?;
            self.one(change, insert, &mut cells)?;
            if purpose_of(change.op) == Purpose::Counted {
                self.pipeline.expect(1);
            }
        }
        Ok(())
    }

    fn one<'r>(&mut self, change: Change<'r>, insert: Action, cells: &mut Cells<'r>) -> Result<()> {
        let (layout, purpose) = (self.layout, purpose_of(change.op));
        cells.read(change, layout.columns.len());
        match change.op {
            Op::Insert => self.start_whole(insert, Source::One),
            Op::Put if layout.upserts => self.start_whole(Action::Upsert, Source::One),
            Op::Delete | Op::Erase => self.start(Action::Delete, Source::One),
            Op::Update | Op::Put => {
                self.start(Action::Update, Source::One);
                self.form.assigned.extend((0..layout.columns.len()).filter(|&column| {
                    let is_known = change.old.is_some() || layout.lookup.contains(&column);
                    let is_fixed = layout.table.key.contains(&column) || layout.columns[column].always_identity;
                    cells.new[column] != Cell::Unsent
                        && !(is_fixed && is_known && cells.new[column] == cells.old[column])
                }));
            }
        }
        let run = |this: &mut Self| this.run_one(purpose, cells);
        self.with_replace(run)?;
        if change.op == Op::Put && !layout.upserts {
            self.start_whole(Action::InsertNew, Source::One);
            run(self)?;
        }
        Ok(())
    }

    fn run_one(&mut self, purpose: Purpose, cells: &Cells<'_>) -> Result<()> {
        let (lookup, assigned) = (self.form.lookup(self.layout), &self.form.assigned);
        let parameters =
            || lookup.iter().map(|&column| cells.old[column]).chain(assigned.iter().map(|&column| cells.new[column]));
        if parameters().any(|cell| cell == Cell::Unsent) {
            return Err(incomplete());
        }
        let values = parameters().map(|cell| if let Cell::Value(bytes) = cell { Some(bytes) } else { None });
        run(self.pipeline, self.layout, self.statements, self.form, purpose, |pipeline, name| {
            pipeline.connection.queue_run(name, values)
        })
    }

    /// Runs the statement, and after an update that assigns an identity also its counterpart.
    fn with_replace(&mut self, run: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        run(self)?;
        if self.form.action == Action::Update
            && self.form.assigned.iter().any(|&column| self.layout.columns[column].always_identity)
        {
            self.form.action = Action::Replace;
            run(self)?;
            self.form.action = Action::Update;
        }
        Ok(())
    }

    /// In binary as far as that goes, and the rest as text.
    fn copy(&mut self, mut rows: &[Row<'_>]) -> Result<()> {
        if let Some(encodings) = self.layout.columns.iter().map(|column| column.encoding()).collect::<Option<Vec<_>>>()
        {
            rows = &rows[self.copy_as(true, rows, |out, row| binary::push_row(out, &encodings, row))?..];
        }
        let is_whole = rows.is_empty() || self.copy_as(false, rows, copy_text::push_row)? == rows.len();
        if is_whole { Ok(()) } else { Err(incomplete()) }
    }

    /// One COPY, of the rows before the first that `push` refuses. Gives their number.
    fn copy_as(
        &mut self,
        is_typed: bool,
        rows: &[Row<'_>],
        push: impl Fn(&mut BytesMut, Row<'_>) -> bool,
    ) -> Result<usize> {
        self.start(Action::Copy, Source::One);
        self.form.is_typed = is_typed;
        self.run(Purpose::Counted, |pipeline, name| pipeline.connection.queue_run(name, std::iter::empty()))?;
        let connection = &mut self.pipeline.connection;
        let header = if is_typed { binary::COPY_HEADER } else { b"" };
        let sent = connection
            .queue_copy_data(|out| out.extend_from_slice(header))
            .and_then(|()| connection.queue_copy_rows(rows.iter().copied(), push));
        connection.queue_copy_done();
        sent
    }

    /// Rows that were sent the same cells share a statement.
    fn update_many(&mut self, rows: &[Row<'_>], source: Source) -> Result<()> {
        let mut groups: BTreeMap<Vec<usize>, Vec<Row<'_>>> = BTreeMap::new();
        let mut unsent = Vec::new();
        for &row in rows {
            unsent.clear();
            unsent.extend(
                row.cells().enumerate().filter(|(_, cell)| matches!(cell, Cell::Unsent)).map(|(column, _)| column),
            );
            match groups.get_mut(&unsent) {
                Some(group) => group.push(row),
                None => _ = groups.insert(unsent.clone(), vec![row]),
            }
        }
        let layout = self.layout;
        for (unsent, rows) in &groups {
            self.start(Action::Update, source);
            let is_assigned = |column: &usize| !unsent.contains(column) && !layout.lookup.contains(column);
            self.form.assigned.extend((0..layout.columns.len()).filter(is_assigned));
            self.many(Op::Update, rows)?;
        }
        Ok(())
    }

    fn many(&mut self, op: Op, mut rows: &[Row<'_>]) -> Result<()> {
        let columns: Vec<_> = self.form.lookup(self.layout).iter().chain(&self.form.assigned).copied().collect();
        let mut arrays = Arrays::new(&columns, self.layout.columns.len());
        while !rows.is_empty() {
            let most_bytes = if self.layout.indexed { CHUNK_BYTES } else { SCAN_CHUNK_BYTES };
            let taken;
            (taken, rows) = rows.split_at(arrays.count(rows, most_bytes));
            let fits = |&is_typed: &bool| arrays.fill(taken, &self.layout.columns, is_typed).is_some();
            self.form.is_typed = [true, false].into_iter().find(fits).ok_or_else(incomplete)?;
            self.with_replace(|this| {
                let parameters = arrays.arrays.iter().map(|array| &array[..]);
                this.run(purpose_of(op), |pipeline, name| pipeline.connection.queue_run_binary(name, parameters))
            })?;
        }
        Ok(())
    }

    fn start(&mut self, action: Action, source: Source) {
        (self.form.action, self.form.source, self.form.is_typed) = (action, source, false);
        self.form.assigned.clear();
    }

    fn start_whole(&mut self, action: Action, source: Source) {
        self.start(action, source);
        self.form.assigned.extend(0..self.layout.columns.len());
    }

    fn run(&mut self, purpose: Purpose, bind: impl FnOnce(&mut Pipeline, &str) -> Result<()>) -> Result<()> {
        run(self.pipeline, self.layout, self.statements, self.form, purpose, bind)
    }
}

fn run(
    pipeline: &mut Pipeline,
    layout: &Layout,
    statements: &mut Statements,
    form: &Form,
    purpose: Purpose,
    bind: impl FnOnce(&mut Pipeline, &str) -> Result<()>,
) -> Result<()> {
    if !form.lookup(layout).is_empty() {
        pipeline.allow(if layout.indexed { Plans::Probe } else { Plans::Scan })?;
    }
    if let Some(name) = statements.get(form) {
        bind(pipeline, name)?;
    } else {
        let name = pipeline.prepare(&form.sql(layout))?;
        bind(pipeline, &name)?;
        if !name.is_empty() {
            statements.insert(form.clone(), name);
        }
    }
    pipeline.queued(purpose);
    Ok(())
}

fn purpose_of(op: Op) -> Purpose {
    if matches!(op, Op::Put | Op::Erase) { Purpose::Other } else { Purpose::Counted }
}

/// A change's cells by column: the new ones, and those that find its row.
#[derive(Default)]
struct Cells<'a> {
    new: Vec<Cell<'a>>,
    old: Vec<Cell<'a>>,
}

impl<'a> Cells<'a> {
    fn read(&mut self, change: Change<'a>, columns: usize) {
        for (cells, row) in [(&mut self.new, change.row), (&mut self.old, change.lookup())] {
            cells.clear();
            cells.extend(row.cells());
            cells.resize(columns, Cell::Unsent);
        }
    }
}
