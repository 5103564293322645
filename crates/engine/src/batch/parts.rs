//! The part of a batch that does not depend on the batch before it, and so can be written while that one is.
//!
//! Writing the early part, the earlier batch and the rest, in this order, leaves the rows that the two batches would.

use afterimage_core::{Op, TableId};
use foldhash::{HashMap, HashSet};

use super::{Batch, Section};
use crate::fold::{Effect, Fold};

/// Two transactions that append smaller rows to one index leave its pages half empty, and gain little.
const LARGE_ROW_BYTES: usize = 1 << 10;

/// What has to wait for a batch.
#[derive(Default)]
pub struct Footprint {
    /// Those with changes in source order, in either batch. Any other table is one fold in each.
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

/// `Put` and `Erase` wait since their rows are not counted, so a surprise would go unnoticed.
pub(super) fn may_go_early(op: Op, is_keyed: bool, row_bytes: usize) -> bool {
    match op {
        Op::Update | Op::Delete => true,
        Op::Insert => !is_keyed || row_bytes >= LARGE_ROW_BYTES,
        Op::Put | Op::Erase => false,
    }
}

impl Batch {
    /// Whether no truncate, cascade or sync point ties its sections to their order.
    pub fn is_divisible(&self) -> bool {
        !self.has_barriers
    }

    /// The most that its early part can be.
    pub fn early_bytes(&self) -> usize {
        if self.is_divisible() { self.early_bytes } else { 0 }
    }

    /// What `later` has to keep clear of. Both are divisible.
    pub fn footprint(&self, later: &Self) -> Footprint {
        let mut footprint = Footprint::default();
        for section in self.sections.iter().chain(&later.sections) {
            if let Section::Ordered(ordered) = section {
                footprint.tables.insert(ordered.table.id);
            }
        }
        for section in &self.sections {
            if let Section::Fold(fold) = section
                && later.open.contains_key(&fold.table().id)
            {
                footprint.keys.insert(fold.table().id, fold.effects().map(Effect::hash).collect());
            }
        }
        footprint
    }
}

impl Part<'_> {
    /// Whether one of a fold's effects belongs to it.
    pub(super) fn selects(self, fold: &Fold) -> impl Fn(Effect<'_>) -> bool {
        let (id, is_keyed) = (fold.table().id, !fold.table().key.is_empty());
        let (touched, is_early) = match self {
            Self::Early(earlier) | Self::Rest(earlier) if !earlier.tables.contains(&id) => {
                (Some(earlier.keys.get(&id)), matches!(self, Self::Early(_)))
            }
            _ => (None, matches!(self, Self::Early(_))),
        };
        move |effect| {
            let is_free = touched.is_some_and(|touched| {
                effect.ops().all(|op| may_go_early(op, is_keyed, effect.row().0.len()))
                    && touched.is_none_or(|touched| !touched.contains(&effect.hash()))
            });
            is_free == is_early
        }
    }
}
