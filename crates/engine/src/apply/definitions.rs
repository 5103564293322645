//! A source transaction that changes definitions. It is a target transaction by itself, with each definition
//! applied in line between the rows before it and the rows after it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use afterimage_core::{Alter, Altered, Error, ErrorKind, Object, Record, Result, RowsAfter, Table, TableId, Timestamp};

use super::lane::{Lane, Turn};
use super::read::{Filled, batch_bytes};
use super::select::Members;
use super::trouble::{Halt, Trouble};
use super::write::write;
use super::{Discovery, Session};
use crate::activity::table_label;
use crate::batch::{Part, Place};
use crate::entry::{Departure, Entry, Method};
use crate::mapping::Mapping;
use crate::points::Vacancy;
use crate::status::State;

enum Definition {
    Table(Alter),
    Object(Object),
    Vacancy(Vacancy),
}

impl Session {
    /// Applies the transaction that the cursor is at. False if it has to wait.
    pub(super) fn apply_definitions(&mut self, turn: &mut Turn) -> Result<bool, Halt> {
        let Some(transaction) = turn.cursor.reader.peek()? else { return Ok(false) };
        let position = transaction.commit.position;
        let route = self.route.clone();
        // Before any wait for the first session, which may itself be waiting for the open transaction.
        self.give_way();
        // The first session makes the types and functions that the others' tables may need.
        let after_first =
            (self.number > 0 && route.board.lock().sessions[0].applied < position) || route.awaits_leader(position);
        if turn.lane == Lane::Main && (after_first || self.job.as_ref().is_some_and(|job| job.is_opening())) {
            self.idle = self.idle.min(Duration::from_millis(20));
            return Ok(false);
        }
        self.selector.begin(transaction.commit);
        let fresh =
            || Filled { through: position, last: Some((position, transaction.commit.time)), ..Default::default() };
        let (mut filled, mut place) = (fresh(), Place { position, ordinal: 0 });
        let (mut labels, received, mut must_regroup) = (Vec::new(), Timestamp::now(), false);
        loop {
            let members = Members { lane: turn.lane, entries: &self.entries, plan: &route.plan, behind: &turn.behind };
            let (definition, ended) = match turn.cursor.reader.next_record()? {
                Some(Record::Alter(alter)) => (Some(Definition::Table(alter.clone())), false),
                Some(Record::Object(object)) => (Some(Definition::Object(object.clone())), false),
                Some(Record::Mark(mark)) if route.plan.is_merged => {
                    (Vacancy::read(mark).map(Definition::Vacancy), false)
                }
                Some(record) => self.selector.add(members, record, place, &mut filled).map(|()| (None, false))?,
                None => (None, true),
            };
            if ended || definition.is_some() || filled.batch.size_bytes() >= batch_bytes(&route.plan) {
                let mut full = std::mem::replace(&mut filled, fresh());
                full.batch.seal(route.plan.destination.dialect());
                let resolved = write(&mut **self.writer.lock(), &route.plan, &self.entries, &full, Part::Whole)?;
                full.resolved.extend(resolved);
                self.account(&mut full)?;
            }
            match definition {
                Some(Definition::Table(alter)) => {
                    let shape =
                        |session: &Self| session.entries.get(alter.id).map(|e| (e.source.clone(), e.target.clone()));
                    let before = shape(self);
                    self.alter(turn, &alter, place).map_err(|error| match error.kind() {
                        ErrorKind::Data => {
                            let table = before.as_ref().map(|(source, _)| source).or(alter.table.as_ref());
                            route.definitions.failed(
                                table.map(|table| table_label(table)).unwrap_or_default(),
                                &error,
                                transaction.commit.time,
                            );
                            Trouble::hold(alter.id, place, error, None).into()
                        }
                        _ => Halt::Write(error),
                    })?;
                    let after = shape(self);
                    if after.as_ref().is_some_and(|(table, _)| self.is_linked_elsewhere(table)) {
                        self.recopy(alter.id, "a cascade now links it to another session's table");
                        must_regroup = true;
                    }
                    labels.extend(
                        after
                            .as_ref()
                            .or(before.as_ref())
                            .filter(|_| after != before)
                            .map(|(table, _)| table_label(table)),
                    );
                }
                Some(Definition::Object(object))
                    if turn.lane == Lane::Main && self.number == 0 && route.plan.takes_objects() =>
                {
                    self.writer.lock().define(&object)?;
                    labels.push(object.label);
                }
                Some(Definition::Vacancy(vacancy)) => self.vacate(turn, &vacancy, place)?,
                _ if ended => break,
                _ => {}
            }
            place.ordinal += 1;
        }
        self.unsettled_since.get_or_insert_with(Instant::now);
        let moved = self.finish(turn, &filled, true)?;
        route.definitions.applied(labels, transaction.commit.time, received);
        if must_regroup {
            route.start_over();
        }
        Ok(moved)
    }

    /// A session can follow an unlogged cascade only among its own tables.
    pub(super) fn is_linked_elsewhere(&self, table: &Table) -> bool {
        let acts_on = |child: &Table, parent: &Table| child.foreign_keys.iter().any(|key| key.acts_from(&parent.name));
        let is_linked = |other: &Entry| {
            other.session != self.number && (acts_on(table, &other.source) || acts_on(&other.source, table))
        };
        self.route.plan.sessions() > 1 && self.route.board.lock().tables.values().any(is_linked)
    }

    fn vacate(&mut self, turn: &Turn, vacancy: &Vacancy, place: Place) -> Result<(), Halt> {
        let plan = &self.route.plan;
        let members = Members { lane: turn.lane, entries: &self.entries, plan, behind: &turn.behind };
        let entry =
            self.entries.get(vacancy.table).filter(|entry| members.includes(entry) && place.position > entry.through);
        let Some(target) = entry.and_then(|entry| entry.target.as_ref()) else { return Ok(()) };
        vacancy.apply(&mut **self.writer.lock(), plan.destination.dialect(), target).map_err(|error| {
            match error.kind() {
                ErrorKind::Data => Trouble::hold(vacancy.table, place, error, None).into(),
                _ => Halt::Write(error),
            }
        })
    }

    fn alter(&mut self, turn: &Turn, alter: &Alter, place: Place) -> Result<()> {
        let (route, id) = (self.route.clone(), alter.id);
        let Some(entry) = self.entries.get(id).cloned() else {
            match &alter.table {
                _ if turn.lane != Lane::Main => {}
                Some(table) if route.plan.wants(table) && route.owner(table) == self.number => {
                    self.add_table(table, &alter.rows)?
                }
                Some(_) => _ = self.passed_over.tables.insert(id),
                None => _ = self.passed_over.tables.remove(&id),
            }
            return Ok(());
        };
        let members = Members { lane: turn.lane, entries: &self.entries, plan: &route.plan, behind: &turn.behind };
        let in_step = members.includes(&entry) && place.position > entry.through;
        // A table that awaits a copy follows its definitions in the main lane, until its load begins.
        let loading = self.job.as_ref().is_some_and(|job| job.is_loading(id));
        let wanted = alter.table.as_ref().filter(|table| route.plan.wants(table));
        if turn.lane == Lane::Main {
            // A table that is behind has to remember that it left: a copy in place of catching up would not read this.
            let is_behind = match entry.copy {
                Some(_) => loading || entry.state == State::Held,
                None => place.position > entry.through,
            };
            if wanted.is_none() && !in_step && entry.target.is_some() && (is_behind || entry.departure.is_some()) {
                let departure = alter.table.clone().map_or(Departure::Dropped, Departure::Renamed);
                self.entries.edit(id, |entry| _ = entry.departure.get_or_insert(departure));
                return Ok(());
            } else if entry.departure.is_some() {
                self.entries.edit(id, |entry| entry.departure = None);
            }
        }
        if !in_step && (turn.lane != Lane::Main || entry.copy.is_none() || loading) {
            return Ok(());
        }
        let reaches_target = entry.target.is_some() && place.position > entry.through && entry.state != State::Held;
        let Some(table) = wanted else {
            if reaches_target {
                self.leave(&entry, alter.table.as_ref())?;
            }
            self.entries.remove(id);
            self.selector.forget(id);
            if alter.table.is_some() || turn.lane == Lane::CatchUp {
                self.passed_over.tables.insert(id);
            }
            if turn.lane == Lane::CatchUp {
                // It may have come back since, unnoticed by the main lane.
                self.discovery = Discovery::Pending;
            }
            return Ok(());
        };
        let fingerprint = route.plan.fingerprint(table);
        self.entries.edit(id, |entry| (entry.source, entry.fingerprint) = (table.clone(), fingerprint.clone()));
        if entry.source.unsupported.is_some() && table.unsupported.is_none() {
            self.recopy(id, "its changes can be captured again");
            return Ok(());
        }
        if let RowsAfter::Lost(error) = &alter.rows {
            if in_step {
                self.lose(&[id], error.cause());
            }
            return Ok(());
        }
        if !reaches_target || entry.state.is_held() {
            return Ok(());
        }
        let mapping = match self.selector.mapping(&route.plan, table) {
            Ok(mapping) => mapping,
            // No later definition can be applied on top of this one, so the table is marked for a copy,
            // which holds it with the cause if that still stands.
            Err(error) => {
                self.recopy(id, error.cause());
                return Ok(());
            }
        };
        let unchanged = entry.target.as_ref() == Some(&mapping.target);
        let altered = if unchanged {
            Altered::InPlace
        } else {
            self.writer.lock().alter(entry.target.as_ref(), Some(&mapping.target))?
        };
        afterimage_core::failpoint("table-altered");
        self.entries.edit(id, |entry| entry.target = Some(mapping.target.clone()));
        // A destination of the same dialect changes its own type, though in step only with the main lane.
        let keeps_old_text = !route.plan.takes_objects() || mapping.filter.is_some() || turn.lane == Lane::CatchUp;
        match &alter.rows {
            RowsAfter::Recopy(why) => self.recopy(id, why),
            _ if keeps_old_text && table.respellings != entry.source.respellings => {
                self.recopy(id, "a type that it uses now writes its values in another way");
            }
            _ if fingerprint != entry.fingerprint => self.recopy(id, "other settings apply to its new name"),
            _ if altered == Altered::NeedsCopy || loses_fill(&mapping, &entry.source) => {
                self.recopy(id, "the change could not be made in place");
            }
            _ => {}
        }
        Ok(())
    }

    /// A dropped table is dropped. One that was renamed out of the subscription keeps its rows, under its new name.
    fn leave(&mut self, entry: &Entry, renamed: Option<&Arc<Table>>) -> Result<()> {
        let Some(renamed) = renamed else { return self.writer.lock().alter(entry.target.as_ref(), None).map(drop) };
        let kept = Arc::new(Table { unsupported: None, ..(**renamed).clone() });
        match self.route.plan.mapping(&kept) {
            Ok(mapping) if entry.fingerprint == self.route.plan.fingerprint(&kept) => {
                self.writer.lock().alter(entry.target.as_ref(), Some(&mapping.target)).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Has those of these tables leave that have a departure to carry out. Each is a transaction by itself.
    pub(super) fn depart(&mut self, tables: &BTreeSet<TableId>) -> Result<()> {
        let entries = tables.iter().filter_map(|&id| self.entries.get(id));
        for entry in entries.filter(|entry| entry.departure.is_some()).cloned().collect::<Vec<_>>() {
            let id = entry.source.id;
            let renamed = if let Some(Departure::Renamed(table)) = &entry.departure { Some(table) } else { None };
            self.give_way();
            match self.leave(&entry, renamed) {
                Ok(()) => {
                    self.entries.remove(id);
                    self.selector.forget(id);
                    self.passed_over.tables.insert(id);
                }
                Err(error) if error.kind() == ErrorKind::Data => {
                    self.abandon()?;
                    self.hold(id, error);
                }
                Err(error) => return Err(error),
            }
            self.store_entries()?;
        }
        Ok(())
    }

    /// A table that starts empty is made in line. Any other is left to a copy, which also says what is wrong with it.
    fn add_table(&mut self, table: &Arc<Table>, rows: &RowsAfter) -> Result<()> {
        let route = self.route.clone();
        let is_empty = matches!(rows, RowsAfter::Logged) && self.is_new(table.id)?;
        self.entries.insert(Entry::new(table.clone(), self.number, route.plan.fingerprint(table)));
        let (true, Ok(mapping)) = (is_empty, self.selector.mapping(&route.plan, table)) else { return Ok(()) };
        let named = |entry: &Entry| entry.target.as_ref().is_some_and(|target| target.name == mapping.target.name);
        if self.entries.iter().any(named) {
            return Ok(());
        }
        // This transaction may have freed the name, and then nobody else can see that yet.
        let freed = self.entries.originals().any(named);
        if !freed
            && (self.rivals(&[&mapping])[0].is_some()
                || route.plan.destination.has_rows(std::slice::from_ref(&mapping.target))?[0])
        {
            return Ok(());
        }
        let altered = self.writer.lock().alter(None, Some(&mapping.target))?;
        self.entries.edit(table.id, |entry| {
            entry.target = Some(mapping.target.clone());
            (entry.state, entry.copy) = match altered {
                Altered::InPlace => (State::Active, None),
                Altered::NeedsCopy => (State::Copying, Some(Method::Fresh)),
            };
        });
        Ok(())
    }

    /// For each mapping, the error if another replicated table already goes to its target.
    pub(super) fn rivals(&self, mappings: &[&Mapping]) -> Vec<Option<Error>> {
        let mut found = vec![None; mappings.len()];
        let mut wanted = foldhash::HashMap::default();
        let mut clash = |at: usize, other: &Table| {
            let cause = format!("{} goes to {} too", other.name, mappings[at].target.name);
            found[at] = Some(Error::data(cause).with_remedy("give one of them another `target`"));
        };
        for (at, mapping) in mappings.iter().enumerate() {
            if let Some(earlier) = wanted.insert(&mapping.target.name, at) {
                clash(earlier, &mapping.source);
            }
        }
        // A stream's messages say which source they are from.
        let can_clash = |board: &&Arc<_>| !self.route.plan.is_stream() || Arc::ptr_eq(board, &self.route.board);
        for board in self.route.site.boards.iter().filter(can_clash) {
            let is_own = |id: TableId, at: usize| Arc::ptr_eq(board, &self.route.board) && id == mappings[at].source.id;
            for (&id, entry) in &board.lock().tables {
                if let Some(&at) = entry.target.as_ref().and_then(|target| wanted.get(&target.name))
                    && !is_own(id, at)
                {
                    clash(at, &entry.source);
                }
            }
        }
        found
    }
}

/// Whether a new column gave the old rows a value that the target cannot hold. The copy then names the row.
fn loses_fill(mapping: &Mapping, before: &Table) -> bool {
    mapping.columns.iter().zip(&mapping.target.columns).any(|(&from, target)| {
        let source = &mapping.source.columns[from];
        let is_new = !before.columns.iter().any(|old| old.id == source.id);
        is_new && (source.generated || (source.fill.is_some() && target.fill.is_none()))
    })
}
