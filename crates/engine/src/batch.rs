//! A batch: the changes of consecutive transactions, as folds with the barriers between them.
//!
//! Each table's sections stay in source order. Order between tables does not matter, since the destination's foreign
//! keys do not act, except among tables linked by a cascade that the source does not log.

mod parts;

use std::sync::Arc;

use afterimage_core::{Change, Dialect, Op, Position, Row, Rows, Step, Table, TableId};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use self::parts::Ties;
pub use self::parts::{Footprint, Part};
use crate::fold::Fold;
use crate::stream::Messages;

/// One record of the log: its transaction, and how many records of that transaction come before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub position: Position,
    pub ordinal: u64,
}

/// How a change joins a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Manner {
    /// It is not folded, so that a failure can be traced to it.
    pub ordered: bool,
    /// Its table is linked to others by a cascade.
    pub linked: bool,
    /// The subscription leaves out inserts, so a row that is not found is no conflict.
    pub lenient: bool,
    /// Several shards may feed its table, so a later point's delete can be of another row than an insert of that key.
    pub merged: bool,
}

/// Changes kept as they came.
pub struct Ordered {
    pub table: Arc<Table>,
    pub lenient: bool,
    rows: Rows,
    /// Each with whether an old row follows its row, and whether it cascades.
    ops: Vec<(Op, bool, bool)>,
    pub places: Vec<Place>,
}

impl Ordered {
    fn push(&mut self, change: Change<'_>, place: Place) {
        std::iter::once(change.row).chain(change.old).for_each(|row| self.rows.push(row));
        self.ops.push((change.op, change.old.is_some(), change.cascades));
        self.places.push(place);
    }

    /// Either all of its changes set off unlogged actions, or none does.
    pub fn cascades(&self) -> bool {
        self.ops.first().is_some_and(|&(_, _, cascades)| cascades)
    }

    pub fn changes(&self) -> Vec<Change<'_>> {
        let mut rows = self.rows.iter();
        let change = |&(op, has_old, cascades): &(Op, bool, bool)| {
            let row = rows.next().unwrap_or_default();
            Change { op, row, old: if has_old { rows.next() } else { None }, cascades }
        };
        self.ops.iter().map(change).collect()
    }
}

pub enum Section {
    Fold(Fold),
    Ordered(Ordered),
    Truncate(Vec<Arc<Table>>, Place),
}

/// What a section costs before it holds a row.
const SECTION_BYTES: usize = 512;
/// The allocator reuses the memory of a smaller fold by itself.
const REUSED_FROM_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Batch {
    /// A stream's batch has these, and no sections.
    pub messages: Messages,
    sections: Vec<Section>,
    /// The section that takes each table's next change.
    open: HashMap<TableId, usize>,
    linked: Vec<TableId>,
    /// For a merged table, the first point that inserted into what is still being folded.
    inserting: HashMap<TableId, Position>,
    merged: Vec<u8>,
    size_bytes: usize,
    changes: u64,
    ties: Ties,
    /// An earlier batch's folds, for their memory.
    spent: HashMap<TableId, Fold>,
}

impl Batch {
    /// An empty batch that has this one's memory. Fresh pages cost more than the folding that fills them.
    pub fn reuse(self) -> Self {
        let large = self.sections.into_iter().filter_map(|section| match section {
            Section::Fold(fold) if fold.size_bytes() >= REUSED_FROM_BYTES => Some((fold.table().id, fold)),
            _ => None,
        });
        Self { spent: large.collect(), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.sections.is_empty() && self.messages.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes + self.messages.size_bytes()
    }

    /// Before folding.
    pub fn changes(&self) -> u64 {
        self.changes + self.messages.count()
    }

    pub fn add(&mut self, table: &Arc<Table>, change: Change<'_>, place: Place, manner: Manner) {
        self.changes += 1;
        match change.old {
            Some(old) if !change.row.is_complete() => {
                let mut merged = std::mem::take(&mut self.merged);
                merged.clear();
                change.row.merge_over(old, &mut merged);
                self.add_merged(table, Change { row: Row(&merged), ..change }, place, manner);
                self.merged = merged;
            }
            _ => self.add_merged(table, change, place, manner),
        }
    }

    fn add_merged(&mut self, table: &Arc<Table>, change: Change<'_>, place: Place, manner: Manner) {
        if change.cascades {
            self.ties.has_barriers = true;
            for id in self.linked.drain(..) {
                self.open.remove(&id);
            }
        }
        if manner.merged {
            self.keep_inserts_visible(table.id, change.op, place.position);
        }
        let mut at = self.open.get(&table.id).copied();
        if !manner.ordered && !manner.lenient && !change.cascades {
            let is_fold = |at: &usize| matches!(self.sections[*at], Section::Fold(_));
            let folding = match at.filter(is_fold) {
                Some(at) => Some(at),
                None if crate::fold::moves_key(table, &change) => None,
                None => {
                    let spent = self.spent.remove(&table.id);
                    let fold = spent.map_or_else(|| Fold::new(table.clone()), |fold| fold.reuse(table.clone()));
                    Some(self.open_section(table.id, Section::Fold(fold), manner))
                }
            };
            if let Some(Section::Fold(fold)) = folding.map(|at| &mut self.sections[at]) {
                let before = fold.size_bytes();
                if fold.add(change) {
                    let growth = fold.size_bytes() - before;
                    self.size_bytes += growth;
                    self.ties.folded(table, change.op, change.row, growth);
                    return;
                }
                at = None;
            }
        }
        let at = at.filter(|&at| matches!(self.sections[at], Section::Ordered(_))).unwrap_or_else(|| {
            self.ties.tables.insert(table.id);
            let (rows, ops, places) = Default::default();
            let ordered = Ordered { table: table.clone(), lenient: manner.lenient, rows, ops, places };
            self.open_section(table.id, Section::Ordered(ordered), manner)
        });
        if let Section::Ordered(ordered) = &mut self.sections[at] {
            ordered.push(change, place);
        }
        if change.cascades {
            self.open.remove(&table.id);
        }
        self.size_bytes += change.row.0.len() + change.old.map_or(0, |old| old.0.len()) + 96;
    }

    /// An insert that is folded away never meets the other shard's row, which would then stay unnoticed.
    fn keep_inserts_visible(&mut self, table: TableId, op: Op, point: Position) {
        match op {
            Op::Insert => _ = self.inserting.entry(table).or_insert(point),
            Op::Delete | Op::Erase if self.inserting.get(&table).is_some_and(|&first| first < point) => {
                self.inserting.remove(&table);
                self.open.remove(&table);
                self.ties.has_barriers = true;
            }
            _ => {}
        }
    }

    fn open_section(&mut self, id: TableId, section: Section, manner: Manner) -> usize {
        if manner.linked {
            self.linked.push(id);
        }
        self.size_bytes += SECTION_BYTES;
        self.open.insert(id, self.sections.len());
        self.sections.push(section);
        self.sections.len() - 1
    }

    pub fn truncate(&mut self, tables: Vec<Arc<Table>>, place: Place) {
        for table in &tables {
            self.open.remove(&table.id);
        }
        self.changes += 1;
        self.ties.has_barriers = true;
        self.size_bytes += SECTION_BYTES;
        self.sections.push(Section::Truncate(tables, place));
    }

    /// Sorts the folds. Nothing can be added afterwards.
    pub fn seal(&mut self, dialect: &dyn Dialect) {
        self.spent.clear();
        for section in &mut self.sections {
            if let Section::Fold(fold) = section {
                fold.seal(dialect);
            }
        }
    }

    pub fn sections(&self) -> &[Section] {
        &self.sections
    }
}

/// Each with the section that it is of. Only a divisible batch has parts other than the whole.
pub fn steps<'a>(sections: &'a [Section], part: Part<'_>) -> impl Iterator<Item = (&'a Section, Step<'a>)> {
    sections.iter().flat_map(move |section| section.steps(part).into_iter().map(move |step| (section, step)))
}

impl Section {
    fn steps(&self, part: Part<'_>) -> Vec<Step<'_>> {
        match self {
            Self::Fold(fold) => fold
                .sets(|effect| part.includes(fold.table(), effect))
                .map(|(op, rows)| Step::Set { table: fold.table(), op, rows })
                .collect(),
            Self::Ordered(_) if matches!(part, Part::Early(_)) => Vec::new(),
            Self::Ordered(ordered) => vec![Step::Each { table: &ordered.table, changes: ordered.changes() }],
            Self::Truncate(tables, _) => vec![Step::Truncate(tables)],
        }
    }
}

#[cfg(test)]
mod tests;
