//! Writing a batch, and what `on_conflict` does about the rows that it misses.

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use afterimage_core::{
    Cascades, Cell, Change, Dialect, Error, ErrorKind, Failure, Miss, Op, Row, Step, Table, TableId, Writer,
};
use foldhash::HashSet;
use serde_json::json;

use super::read::Filled;
use super::trouble::{Halt, Trouble};
use crate::batch::{Ordered, Part, Place, Section, steps};
use crate::entry::Entries;
use crate::fold::moves_key;
use crate::mapping::{show_key, show_row, value_text};
use crate::plan::Plan;
use crate::settings::OnConflict;

/// A change that was not applied as it came.
pub enum Resolved {
    Overwritten(TableId),
    /// With how many of its values were replaced.
    Substituted(TableId, u64),
    /// With its line for the record of skipped changes.
    Skipped(TableId, Place, String),
}

impl Resolved {
    pub fn skipped(table: &Table, dialect: &dyn Dialect, change: Change<'_>, place: Place) -> Self {
        let object = |row: Row<'_>| {
            let cells = table.columns.iter().zip(row.cells()).filter_map(|(column, cell)| {
                let value = match cell {
                    Cell::Unsent => return None,
                    Cell::Null => None,
                    Cell::Value(bytes) => Some(value_text(
                        &dialect.decode(column, bytes).unwrap_or(afterimage_core::Value::Bytes(bytes.into())),
                    )),
                };
                Some((column.name.clone(), json!(value)))
            });
            cells.collect::<serde_json::Map<_, _>>()
        };
        let op = format!("{:?}", change.op).to_lowercase();
        Self::line(table, place, json!({ "op": op, "row": object(change.row), "old": change.old.map(object) }))
    }

    pub fn skipped_truncate(table: &Table, place: Place) -> Self {
        Self::line(table, place, json!({ "op": "truncate" }))
    }

    fn line(table: &Table, place: Place, change: serde_json::Value) -> Self {
        let (name, position, ordinal) = (table.name.to_string(), place.position.to_string(), place.ordinal);
        let line = json!({ "format": 1, "table": name, "position": position, "ordinal": ordinal, "change": change });
        Self::Skipped(table.id, place, format!("{line}\n"))
    }
}

pub fn write(
    writer: &mut dyn Writer,
    plan: &Plan,
    entries: &Entries,
    filled: &Filled,
    part: Part<'_>,
) -> Result<Vec<Resolved>, Halt> {
    if let (Some(origin), Some(outlet)) = (plan.stream_origin(), writer.outlet()) {
        return filled.batch.messages.send(outlet, origin).map(|()| Vec::new()).map_err(
            |(error, refused)| match refused {
                Some(refused) => Trouble::hold(refused.table, refused.place, error, Some(refused.change)).into(),
                None => Halt::Write(error),
            },
        );
    }
    let began = Instant::now();
    let mut writing = Writing { writer, plan, filled, part, resolved: Vec::new() };
    let overwrites = |section: &Section| {
        plan.settings.on_conflict == OnConflict::Overwrite && matches!(section, Section::Ordered(o) if !o.lenient)
    };
    let cascades = |section: &Section| matches!(section, Section::Ordered(ordered) if ordered.cascades());
    let links = LazyCell::new(|| Cascades::new(entries.iter().filter_map(|entry| entry.target.as_ref())));
    let is_plain = |section: &Section| !overwrites(section) && !cascades(section);
    for sections in filled.batch.sections().chunk_by(|a, b| is_plain(a) && is_plain(b)) {
        match sections {
            [section @ Section::Ordered(ordered)] if cascades(section) => writing.cascading(ordered, &links)?,
            [section @ Section::Ordered(ordered)] if overwrites(section) => writing.overwriting(ordered)?,
            _ => writing.together(sections)?,
        }
    }
    if began.elapsed() > Duration::from_millis(20) {
        tracing::debug!("wrote {} changes in {:.0?}", filled.batch.changes(), began.elapsed());
    }
    Ok(writing.resolved)
}

struct Writing<'a> {
    writer: &'a mut dyn Writer,
    plan: &'a Plan,
    filled: &'a Filled,
    part: Part<'a>,
    resolved: Vec<Resolved>,
}

impl Writing<'_> {
    fn dialect(&self) -> &'static dyn Dialect {
        self.plan.destination.dialect()
    }

    fn together(&mut self, sections: &[Section]) -> Result<(), Halt> {
        let (owners, steps): (Vec<&Section>, Vec<Step<'_>>) = steps(sections, self.part).unzip();
        let misses = self.writer.write(&steps).map_err(|Failure { step, change, error }| match owners.get(step) {
            Some(Section::Fold(fold)) if error.kind() == ErrorKind::Data => self.unfold(vec![fold.table().id]),
            Some(Section::Ordered(ordered)) => self.failed(ordered, change, error),
            Some(Section::Truncate(tables, place)) if error.kind() == ErrorKind::Data => {
                Trouble::hold(tables[0].id, *place, error, Some("Truncate".into())).into()
            }
            _ => Halt::Write(error),
        })?;
        // What a fold missed may explain the misses after it, so folds are looked at first.
        let fold = |miss: &Miss| if let Section::Fold(fold) = owners[miss.step] { Some(fold.table().id) } else { None };
        let folds: Vec<TableId> = misses.iter().filter_map(fold).collect();
        if !folds.is_empty() {
            return Err(self.unfold(folds));
        }
        for miss in misses {
            if let (Section::Ordered(ordered), Step::Each { changes, .. }) = (owners[miss.step], &steps[miss.step]) {
                let at = miss.change.unwrap_or(0);
                self.missed(ordered, changes[at], ordered.places[at])?;
            }
        }
        Ok(())
    }

    fn unfold(&self, tables: Vec<TableId>) -> Halt {
        Halt::Unfold { tables, through: self.filled.last.map_or(self.filled.through, |(position, _)| position) }
    }

    fn show(&self, table: &Table, change: Change<'_>) -> String {
        format!("{:?} {}", change.op, show_row(table, self.dialect(), change.row))
    }

    /// With no change to blame, the table fails as a whole, as when a column is missing.
    fn failed(&self, ordered: &Ordered, at: Option<usize>, error: Error) -> Halt {
        if error.kind() != ErrorKind::Data {
            return Halt::Write(error);
        }
        let shown = at.map(|at| self.show(&ordered.table, ordered.changes()[at]));
        Trouble::hold(ordered.table.id, ordered.places[at.unwrap_or(0)], error, shown).into()
    }

    fn missed(&mut self, ordered: &Ordered, change: Change<'_>, place: Place) -> Result<(), Halt> {
        let table = &ordered.table;
        if ordered.lenient {
            return Ok(());
        }
        let key = show_key(table, self.dialect(), change.lookup());
        let cause = if change.op == Op::Insert {
            format!("conflict: the target already has a row {key}")
        } else {
            format!("conflict: the target has no row {key}")
        };
        match self.plan.settings.on_conflict {
            OnConflict::Skip => {
                self.resolved.push(Resolved::skipped(table, self.dialect(), change, place));
                Ok(())
            }
            OnConflict::Recopy | OnConflict::Overwrite => {
                Err(Trouble::recopy(table.id, place, cause).conflict().into())
            }
            OnConflict::Hold => Err(Trouble::hold(table.id, place, Error::data(cause), Some(self.show(table, change)))
                .conflict()
                .into()),
        }
    }

    fn cascading(&mut self, ordered: &Ordered, links: &Cascades<'_>) -> Result<(), Halt> {
        for (at, change) in ordered.changes().into_iter().enumerate() {
            if !links
                .write(self.writer, &ordered.table, change)
                .map_err(|error| self.failed(ordered, Some(at), error))?
            {
                self.missed(ordered, change, ordered.places[at])?;
            }
        }
        Ok(())
    }

    /// Writes runs in which no row comes twice, and puts each run's misses right before the next.
    fn overwriting(&mut self, ordered: &Ordered) -> Result<(), Halt> {
        let (table, changes) = (&ordered.table, ordered.changes());
        let mut start = 0;
        while start < changes.len() {
            let run = &changes[start..][..distinct_run(table, &changes[start..])];
            let misses = self.writer.write(&[Step::Each { table, changes: run.to_vec() }]);
            let misses =
                misses.map_err(|failure| self.failed(ordered, failure.change.map(|at| start + at), failure.error))?;
            let (mut origins, mut fixes) = (Vec::new(), Vec::new());
            for at in misses.iter().map(|miss| start + miss.change.unwrap_or(0)) {
                let Change { op, row, .. } = changes[at];
                self.resolved.push(Resolved::Overwritten(table.id));
                if op != Op::Delete && !row.is_complete() {
                    // The cells that were not sent are only at the source.
                    return self.missed(ordered, changes[at], ordered.places[at]);
                } else if op != Op::Delete {
                    origins.push(at);
                    fixes.push(Change::new(if table.key.is_empty() { Op::Insert } else { Op::Put }, row));
                }
            }
            if !fixes.is_empty() {
                let fixed = self.writer.write(&[Step::Each { table, changes: fixes }]);
                fixed.map_err(|failure| self.failed(ordered, failure.change.map(|at| origins[at]), failure.error))?;
            }
            start += run.len();
        }
        Ok(())
    }
}

/// How many of these changes, from the first, touch rows that no other of them does.
fn distinct_run(table: &Table, changes: &[Change<'_>]) -> usize {
    let key = |row: Row<'_>| {
        let mut key = if table.key.is_empty() { row.0.to_vec() } else { Vec::new() };
        table.key.iter().for_each(|&column| afterimage_core::push_cell(&mut key, row.cell(column)));
        key
    };
    let mut seen = HashSet::default();
    let mut is_new = |change: &Change<'_>| {
        let old = change.old.filter(|_| table.key.is_empty() || moves_key(table, change));
        seen.insert(key(change.row)) && old.is_none_or(|old| seen.insert(key(old)))
    };
    changes.iter().take_while(|change| is_new(change)).count().max(1)
}
