//! Which of the log's records a lane applies, and in what form.

use std::sync::Arc;

use afterimage_core::{Action, Cell, Change, Commit, Error, Kind, Op, Position, Record, Result, Row, Table, TableId};
use foldhash::HashMap;

use super::lane::Lane;
use super::read::Filled;
use super::trouble::{Halt, Trouble};
use super::write::Resolved;
use crate::batch::{Manner, Place};
use crate::entry::{Entries, Entry};
use crate::mapping::{Mapped, Mapping, Scratch, show_row};
use crate::plan::Plan;
use crate::settings::Operation;
use crate::status::State;
use crate::stream::{EVENTS, Tally, event_row};

/// The tables that one lane serves.
#[derive(Clone, Copy)]
pub struct Members<'a> {
    pub lane: Lane,
    pub entries: &'a Entries,
    pub plan: &'a Plan,
    /// The catch-up lane's tables, sorted.
    pub behind: &'a [TableId],
}

impl Members<'_> {
    pub fn includes(&self, entry: &Entry) -> bool {
        match self.lane {
            Lane::Main => entry.state == State::Active,
            Lane::CatchUp => entry.state == State::Releasing && self.behind.binary_search(&entry.source.id).is_ok(),
        }
    }
}

/// All that is needed to route the changes of one definition.
struct Slot {
    /// Keeps the address that the slot is found by from being used again.
    _definition: Arc<Table>,
    /// Changes through this are not for this lane.
    through: Position,
    mapping: Option<Result<Arc<Mapping>>>,
    careful_through: Position,
    skips: Vec<Place>,
    manner: Manner,
    /// For a stream, whether it shows whole old rows.
    stream: Option<bool>,
    /// The columns that unlogged cascades start from.
    referenced: Vec<usize>,
    recomputing: Vec<Op>,
}

#[derive(Default)]
pub struct Selector {
    slots: HashMap<usize, Slot>,
    /// What the slots were made from.
    revision: u64,
    mappings: HashMap<TableId, Arc<Mapping>>,
    /// Tables that are applied in source order through a position, because folding failed there.
    careful: HashMap<TableId, Position>,
    scratch: Scratch,
    tally: Tally,
}

impl Selector {
    /// Call it when the lane, or its tables, change.
    pub fn reset(&mut self) {
        self.slots.clear();
    }

    /// Call it before a transaction's first record, so that a stream's messages are numbered.
    #[inline]
    pub fn begin(&mut self, commit: Commit) {
        self.tally.begin(commit);
    }

    pub fn be_careful(&mut self, table: TableId, through: Position) {
        self.careful.insert(table, through);
        self.reset();
    }

    /// One definition keeps one mapping, so that destinations can cache by its address.
    pub fn mapping(&mut self, plan: &Plan, table: &Arc<Table>) -> Result<Arc<Mapping>> {
        if let Some(known) = self.mappings.get(&table.id).filter(|known| known.source == *table) {
            return Ok(known.clone());
        }
        let mapping = Arc::new(plan.mapping(table)?);
        self.mappings.insert(table.id, mapping.clone());
        Ok(mapping)
    }

    pub fn forget(&mut self, table: TableId) {
        self.mappings.remove(&table);
        self.careful.remove(&table);
    }

    /// Adds a change or a truncate to the batch. Definitions are not its business.
    #[inline]
    pub fn add(
        &mut self,
        members: Members<'_>,
        record: Record<'_>,
        place: Place,
        filled: &mut Filled,
    ) -> Result<(), Halt> {
        // A reader may hand out new addresses for the same definitions, so the slots are not left to pile up.
        if self.revision != members.entries.revision() || self.slots.len() > 2 * self.mappings.len() + 20_000 {
            self.revision = members.entries.revision();
            self.reset();
        }
        match record {
            Record::Change(table, change) => self.change(members, table, change, place, filled),
            Record::Truncate(tables) => self.truncate(members, tables, place, filled),
            Record::Mark(mark) if members.plan.is_stream() => {
                if let Some(row) = event_row(mark, members.plan.source_dialect)? {
                    let (change, stamp) = (Change::new(Op::Insert, Row(&row)), self.tally.count(EVENTS.id, place));
                    if members.lane == Lane::Main {
                        filled.batch.messages.change(&EVENTS, Op::Insert, change, false, stamp);
                    }
                }
                Ok(())
            }
            Record::Alter(_) | Record::Object(_) | Record::Mark(_) => Ok(()),
        }
    }

    #[inline]
    fn change(
        &mut self,
        members: Members<'_>,
        table: &Arc<Table>,
        mut change: Change<'_>,
        place: Place,
        filled: &mut Filled,
    ) -> Result<(), Halt> {
        let Some(slot) = self.slots.get(&(Arc::as_ptr(table) as usize)) else {
            self.open_slot(members, table);
            return self.change(members, table, change, place, filled);
        };
        let stream = slot.stream.map(|before_images| (change.op, before_images, self.tally.count(table.id, place)));
        let Some(mapping) = slot.mapping_at(table, place)? else { return Ok(()) };
        if slot.skips.contains(&place) {
            filled.resolved.push(Resolved::skipped(table, mapping.from, change, place));
            return Ok(());
        }
        change.cascades = change.cascades && sets_off_cascade(&slot.referenced, &change);
        // The source finds children by its collation, under which `ann` may equal `Ann`. Another engine cannot.
        let is_text = |&at: &usize| matches!(table.columns[at].kind, Kind::Text(_));
        if change.cascades && stream.is_none() && mapping.converts() && slot.referenced.iter().any(is_text) {
            return Err(Trouble::recopy(table.id, place, "only the source can follow a cascade by a text key").into());
        }
        if change.cascades && stream.is_none() && mapping.converts() && slot.recomputing.contains(&change.op) {
            return Err(Trouble::recopy(table.id, place, "a cascade changes a column that the source computes").into());
        }
        let manner = Manner { ordered: place.position <= slot.careful_through, ..slot.manner };
        let mut add = |change: Change<'_>| match stream {
            Some((was, before_images, stamp)) => {
                filled.batch.messages.change(&mapping.target, was, change, before_images, stamp)
            }
            None => filled.batch.add(&mapping.target, change, place, manner),
        };
        if mapping.is_identity() && mapping.operations.is_none() {
            add(change);
            return Ok(());
        }
        match mapping.change(change, &mut self.scratch) {
            Ok(Mapped::Nothing) => Ok(()),
            Ok(Mapped::Change(change)) => {
                add(change);
                filled
                    .resolved
                    .extend(self.scratch.take_substituted().map(|count| Resolved::Substituted(table.id, count)));
                Ok(())
            }
            Ok(Mapped::NeedsCopy) => {
                Err(Trouble::recopy(table.id, place, "a change lacks cells that its filter needs").into())
            }
            Err(error) => {
                let shown = format!("{:?} {}", change.op, show_row(table, mapping.from, change.row));
                Err(Trouble::hold(table.id, place, error, Some(shown)).into())
            }
        }
    }

    fn truncate(
        &mut self,
        members: Members<'_>,
        tables: &[Arc<Table>],
        place: Place,
        filled: &mut Filled,
    ) -> Result<(), Halt> {
        let mut targets = Vec::new();
        for table in tables {
            let stamp = members.plan.is_stream().then(|| self.tally.count(table.id, place));
            let slot = self.open_slot(members, table);
            match slot.mapping_at(table, place)?.filter(|mapping| mapping.allows(Operation::Truncate)) {
                Some(_) if slot.skips.contains(&place) => {
                    filled.resolved.push(Resolved::skipped_truncate(table, place))
                }
                Some(mapping) => match stamp {
                    Some(stamp) => filled.batch.messages.truncate(&mapping.target, stamp),
                    None => targets.push(mapping.target.clone()),
                },
                None => {}
            }
        }
        if !targets.is_empty() {
            filled.batch.truncate(targets, place);
        }
        Ok(())
    }

    #[cold]
    fn open_slot(&mut self, members: Members<'_>, table: &Arc<Table>) -> &Slot {
        let address = Arc::as_ptr(table) as usize;
        if !self.slots.contains_key(&address) {
            let entry = members.entries.get(table.id).filter(|entry| members.includes(entry));
            let mapping = entry.map(|entry| self.mapping(members.plan, table).and_then(|mapping| fits(mapping, entry)));
            let children = || members.entries.iter().map(|entry| &entry.source);
            let referenced = entry.map_or(Vec::new(), |_| referenced_columns(children(), table));
            let slot = Slot {
                _definition: table.clone(),
                through: entry.map_or(Position::MAX, |entry| entry.through),
                careful_through: self.careful.get(&table.id).copied().unwrap_or_default(),
                skips: entry.map_or(Vec::new(), |entry| entry.skips.clone()),
                manner: Manner {
                    ordered: false,
                    linked: !referenced.is_empty() || table.foreign_keys.iter().any(|key| key.acts()),
                    lenient: matches!(&mapping, Some(Ok(mapping)) if mapping.is_lenient()),
                    merged: members.plan.is_merged,
                },
                stream: members.plan.is_stream().then(|| members.plan.before_images(table)),
                recomputing: if referenced.is_empty() { Vec::new() } else { recomputing(children(), table) },
                referenced,
                mapping,
            };
            self.slots.insert(address, slot);
        }
        &self.slots[&address]
    }
}

impl Slot {
    #[inline]
    fn mapping_at(&self, table: &Table, place: Place) -> Result<Option<&Arc<Mapping>>, Halt> {
        match self.mapping.as_ref().filter(|_| place.position > self.through) {
            None => Ok(None),
            Some(Ok(mapping)) => Ok(Some(mapping)),
            Some(Err(error)) => Err(Trouble::hold(table.id, place, error.clone(), None).into()),
        }
    }
}

/// The last defence against writing a row into a table of another shape.
fn fits(mapping: Arc<Mapping>, entry: &Entry) -> Result<Arc<Mapping>> {
    fn shape(table: &Table) -> impl Iterator<Item = &String> {
        table.columns.iter().map(|column| &column.name).chain([&table.name.name])
    }
    if entry.target.as_ref().is_some_and(|target| shape(target).eq(shape(&mapping.target))) {
        return Ok(mapping);
    }
    let remedy = format!("run `afterimage recopy {}`", entry.source.name);
    Err(Error::data("the table changed at the source, and the log does not say how").with_remedy(remedy))
}

/// The columns of `parent` that unlogged cascades to these tables start from.
pub fn referenced_columns<'a>(children: impl Iterator<Item = &'a Arc<Table>>, parent: &Table) -> Vec<usize> {
    let keys = children.flat_map(|child| &child.foreign_keys).filter(|key| key.acts_from(&parent.name));
    keys.flat_map(|key| &key.parent_columns).filter_map(|name| parent.column(name)).collect()
}

/// The operations on `parent` whose cascades can reach a key that [`recomputes`](afterimage_core::ForeignKey::recomputes).
pub fn recomputing<'a>(tables: impl Iterator<Item = &'a Arc<Table>>, parent: &Table) -> Vec<Op> {
    let keys: Vec<_> = tables.flat_map(|child| child.foreign_keys.iter().map(|key| (&child.name, key))).collect();
    let reaches = |&op: &Op| {
        let (mut reached, mut next) = (vec![(&parent.name, op)], 0);
        while let Some(&(name, op)) = reached.get(next) {
            next += 1;
            for &(child, key) in keys.iter().filter(|(_, key)| key.parent == *name) {
                let op = match if op == Op::Delete { key.on_delete } else { key.on_update } {
                    Action::None => continue,
                    Action::Cascade => op,
                    Action::SetNull => Op::Update,
                };
                if op == Op::Update && key.recomputes {
                    return true;
                } else if !reached.contains(&(child, op)) {
                    reached.push((child, op));
                }
            }
        }
        false
    };
    let any_recomputes = keys.iter().any(|(_, key)| key.recomputes);
    [Op::Delete, Op::Update].into_iter().filter(|op| any_recomputes && reaches(op)).collect()
}

pub fn sets_off_cascade(referenced: &[usize], change: &Change<'_>) -> bool {
    match (change.op, change.old) {
        (Op::Delete, _) => !referenced.is_empty(),
        (Op::Update, Some(old)) => {
            referenced.iter().any(|&at| ![Cell::Unsent, old.cell(at)].contains(&change.row.cell(at)))
        }
        _ => false,
    }
}
