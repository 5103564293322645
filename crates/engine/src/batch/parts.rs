//! The part of a batch that does not depend on the batch before it, and so can be written while that one is.
//!
//! Writing the early part, the earlier batch and the rest, in this order, leaves the rows that the two batches would.

use afterimage_core::{Op, Row, Table, TableId};
use foldhash::{HashMap, HashSet};

use super::{Batch, Section};
use crate::fold::Effect;

/// Two transactions that append smaller rows to one index leave its pages half empty, and gain little.
const LARGE_ROW_BYTES: usize = 1 << 10;

/// What has to wait for a batch.
pub struct Footprint {
    /// Those that wait whole. Any other table is at most one fold in each of the two batches.
    tables: HashSet<TableId>,
    /// The hashes of the keys that it touches. A collision only makes a row wait.
    keys: HashMap<TableId, HashSet<u32>>,
}

#[derive(Clone, Copy)]
pub enum Part<'a> {
    Whole,
    /// What may be written before the batch that has this footprint.
    Early(&'a Footprint),
    Rest(&'a Footprint),
}

/// What a batch notes of its changes, to know how it can be divided.
#[derive(Default)]
pub(super) struct Ties {
    /// A truncate, a cascade or a sync point ties its sections to their order.
    pub has_barriers: bool,
    /// These have changes in source order, or a `Put` or an `Erase`. Those are not counted, so it would go unnoticed
    /// if one met an early row whose key differs only in its bytes.
    pub tables: HashSet<TableId>,
    early_bytes: usize,
}

impl Ties {
    /// Notes a change that made its fold grow by so much.
    #[inline]
    pub fn folded(&mut self, table: &Table, op: Op, row: Row<'_>, growth: usize) {
        if matches!(op, Op::Put | Op::Erase) {
            self.tables.insert(table.id);
        } else if is_worth_going_early(table, op, row) {
            self.early_bytes += growth;
        }
    }
}

fn is_worth_going_early(table: &Table, op: Op, row: Row<'_>) -> bool {
    op != Op::Insert || table.key.is_empty() || row.0.len() >= LARGE_ROW_BYTES
}

impl Batch {
    pub fn is_divisible(&self) -> bool {
        !self.ties.has_barriers
    }

    /// The most that its early part can be.
    pub fn early_bytes(&self) -> usize {
        if self.is_divisible() { self.ties.early_bytes } else { 0 }
    }

    /// What `later` has to keep clear of. Both are divisible.
    pub fn footprint(&self, later: &Self) -> Footprint {
        let keys = |section: &Section| match section {
            Section::Fold(fold) if later.open.contains_key(&fold.table().id) => {
                Some((fold.table().id, fold.effects().map(Effect::hash).collect()))
            }
            _ => None,
        };
        Footprint {
            tables: &self.ties.tables | &later.ties.tables,
            keys: self.sections.iter().filter_map(keys).collect(),
        }
    }
}

impl Footprint {
    pub fn lets_any_by(&self, later: &Batch) -> bool {
        later.sections.iter().any(|section| match section {
            Section::Fold(fold) => fold.effects().any(|effect| self.lets_by(fold.table(), effect)),
            _ => false,
        })
    }

    fn lets_by(&self, table: &Table, effect: Effect<'_>) -> bool {
        !self.tables.contains(&table.id)
            && effect.ops().all(|op| is_worth_going_early(table, op, effect.row()))
            && self.keys.get(&table.id).is_none_or(|keys| !keys.contains(&effect.hash()))
    }
}

impl Part<'_> {
    pub(super) fn includes(self, table: &Table, effect: Effect<'_>) -> bool {
        match self {
            Self::Whole => true,
            Self::Early(earlier) => earlier.lets_by(table, effect),
            Self::Rest(earlier) => !earlier.lets_by(table, effect),
        }
    }
}
