//! A replay into a database: a run's changes, folded and written in one transaction, whatever rows are there.
//!
//! Each change is made to say what its row is afterwards, and not what must be there before. So if the run ends where a
//! table stands, every row that it touches ends as the source had it there, and no other row is touched. A table for
//! which that would not hold is not written at all, and is named with the reason.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use afterimage_core::{
    Change, Commit, Durability, Error, ErrorKind, Failure, ForeignKey, Op, Position, Record, Result, Row, RowsAfter,
    Table, TableId, Writer,
};
use foldhash::HashMap;

use super::input::{Item, View};
use super::leg::Leg;
use super::report::Counts;
use super::window::Run;
use super::{Mode, show_time};
use crate::apply::{referenced_columns, sets_off_cascade};
use crate::batch::{Batch, Manner, Part, Place, Section, steps};
use crate::fold::moves_key;
use crate::mapping::{Mapped, Mapping, Scratch};
use crate::related;
use crate::settings::Operation;

/// How a table is written, and the last position to write of it. `None` if it is left alone.
pub type Choice = Option<(Arc<Mapping>, Position)>;

pub struct Mend<'a> {
    leg: &'a Leg,
    view: &'a View,
    run: Run,
    /// The tables that the run touches.
    chosen: HashMap<TableId, Choice>,
    /// Those of them that cannot be written exactly, with the reason.
    pub inexact: BTreeMap<TableId, String>,
}

impl<'a> Mend<'a> {
    /// Reads the run once, to find its tables. `known` are those that may have foreign keys to them.
    pub fn survey(
        (leg, view, run): (&'a Leg, &'a View, Run),
        known: &[Arc<Table>],
        mut choose: impl FnMut(&Arc<Table>) -> Result<Choice>,
    ) -> Result<Self> {
        let mut mend = Self { leg, view, run, chosen: HashMap::default(), inexact: BTreeMap::new() };
        // For each definition: the columns that unlogged cascades start from.
        let mut seen: HashMap<usize, (Arc<Table>, Vec<usize>)> = HashMap::default();
        let (mut cascaded, mut commit) = (Vec::new(), Commit::default());
        view.walk(run, |item| {
            match item {
                Item::Begin(next) => commit = next,
                Item::End => leg.go_on()?,
                Item::Partial(Commit { time, .. }) => {
                    let (time, first) = (show_time(time), view.log.first_path().display());
                    return Err(Error::fatal(format!("the transaction that committed at {time} began before {first}"))
                        .with_remedy("add the earlier segments with --log, or give a later --from"));
                }
                Item::Record(Record::Change(table, change), _) => {
                    let (_, referenced) = match seen.entry(Arc::as_ptr(table) as usize) {
                        Entry::Occupied(seen) => seen.into_mut(),
                        Entry::Vacant(unseen) => {
                            mend.meet(table, commit.position, &mut choose)?;
                            mend.check_key(table.id, commit.position);
                            unseen.insert((table.clone(), referenced_columns(known.iter(), table)))
                        }
                    };
                    if change.cascades && sets_off_cascade(referenced, &change) && !cascaded.contains(&table.id) {
                        cascaded.push(table.id);
                    }
                }
                Item::Record(Record::Truncate(tables), _) => {
                    tables.iter().try_for_each(|table| mend.meet(table, commit.position, &mut choose))?
                }
                // Outside replication, a table starts with the definition that its first change has.
                Item::Record(Record::Alter(alter), _) if !leg.is_live && !mend.chosen.contains_key(&alter.id) => {
                    leg.note_alter(alter, commit)
                }
                Item::Record(Record::Alter(alter), _) => {
                    alter.table.iter().try_for_each(|table| mend.meet(table, commit.position, &mut choose))?;
                    let why = match &alter.rows {
                        RowsAfter::Logged if alter.table.is_some() => return Ok(()),
                        RowsAfter::Logged => "it is dropped in the window",
                        RowsAfter::Recopy(why) => why,
                        RowsAfter::Lost(error) => error.cause(),
                    };
                    mend.give_up(alter.id, commit.position, why);
                }
                Item::Record(Record::Object(_) | Record::Mark(_), _) => {}
            }
            Ok(())
        })?;
        let linked = related::with_tied(&cascaded, known.iter().map(|table| &**table), ForeignKey::acts);
        for table in known.iter().filter(|table| !cascaded.is_empty() && linked.contains(&table.id)) {
            mend.meet(table, run.after, &mut choose)?;
            mend.give_up(table.id, run.after, "the window has a cascade that the source did not log");
        }
        Ok(mend)
    }

    fn meet(
        &mut self,
        table: &Arc<Table>,
        position: Position,
        choose: &mut impl FnMut(&Arc<Table>) -> Result<Choice>,
    ) -> Result<()> {
        if let Entry::Vacant(unseen) = self.chosen.entry(table.id) {
            unseen.insert(choose(table)?);
        }
        let Some(mapping) = self.mapping(table.id, position) else { return Ok(()) };
        let has_own_key =
            mapping.target.key.iter().map(|&column| mapping.columns[column]).eq(table.key.iter().copied());
        if (&mapping.source.columns, mapping.source.respellings) != (&table.columns, table.respellings)
            || !(has_own_key || table.before_images)
        {
            self.give_up(table.id, position, "its definition changes in the range to replay");
        } else if !mapping.allows(Operation::Insert) || !mapping.allows(Operation::Update) {
            self.give_up(table.id, position, "its `operations` leave out inserts or updates");
        }
        Ok(())
    }

    /// Rows with no key can only be counted, which is right only where the run has not been applied before.
    fn check_key(&mut self, table: TableId, position: Position) {
        if self.leg.is_live && self.mapping(table, position).is_some_and(|mapping| mapping.target.key.is_empty()) {
            self.give_up(table, position, "it has no key");
        }
    }

    #[inline]
    fn mapping(&self, table: TableId, position: Position) -> Option<&Arc<Mapping>> {
        let (mapping, through) = self.chosen.get(&table)?.as_ref()?;
        (position <= *through).then_some(mapping)
    }

    fn give_up(&mut self, table: TableId, position: Position, why: &str) {
        if self.mapping(table, position).is_some() {
            self.inexact.entry(table).or_insert_with(|| why.into());
        }
    }

    pub fn mappings(&self) -> impl Iterator<Item = &Arc<Mapping>> {
        self.chosen.values().flatten().map(|(mapping, _)| mapping)
    }

    /// Fails if a table is inexact and may not be copied instead. A copy shows the source's present, which is
    /// not what a replay-only replay is after, and it would drop the rows that `operations` kept.
    pub fn check(&self) -> Result<()> {
        let may_recopy = |mapping: &Mapping| self.leg.mode == Mode::Synchronized && mapping.operations.is_none();
        let refused = self.mappings().filter(|mapping| !may_recopy(mapping));
        let why = |mapping: &Arc<Mapping>| Some((mapping.source.name.clone(), self.inexact.get(&mapping.source.id)?));
        refused.filter_map(why).min().map_or(Ok(()), |(name, why)| {
            Err(Error::data(format!("nothing was replayed, since {name} cannot be replayed exactly: {why}"))
                .with_remedy("choose another window, or only the other tables with --table"))
        })
    }

    /// Leaves the writer's transaction open, with all but the inexact tables written.
    pub fn write(&mut self, writer: &mut dyn Writer) -> Result<Counts> {
        loop {
            self.check()?;
            let (batch, scratch, merged, changes, counts) = Default::default();
            let mut writing = Writing { mend: self, writer, batch, scratch, merged, changes, counts, blamed: None };
            let (error, blamed) = match writing.all() {
                Ok(()) => return Ok(writing.counts),
                Err(error) => (error, writing.blamed),
            };
            let Some(table) = blamed.filter(|_| error.kind() == ErrorKind::Data) else { return Err(error) };
            writer.roll_back()?;
            self.inexact.insert(table, error.cause().into());
        }
    }
}

struct Writing<'a> {
    mend: &'a Mend<'a>,
    writer: &'a mut dyn Writer,
    batch: Batch,
    scratch: Scratch,
    merged: Vec<u8>,
    changes: HashMap<TableId, u64>,
    counts: Counts,
    /// The table that a `Data` error is about.
    blamed: Option<TableId>,
}

impl<'a> Writing<'a> {
    fn all(&mut self) -> Result<()> {
        let Mend { leg, view, run, .. } = *self.mend;
        let (mut commit, mut is_counted) = (Commit::default(), false);
        view.walk(run, |item| {
            let carried = match item {
                Item::Begin(next) => {
                    (commit, is_counted) = (next, false);
                    false
                }
                Item::Record(Record::Change(table, change), place) => self.change(table.id, change, place)?,
                Item::Record(Record::Truncate(tables), place) => self.truncate(tables, place),
                _ => false,
            };
            if carried && !std::mem::replace(&mut is_counted, true) {
                self.counts.transaction(commit);
            }
            if self.batch.size_bytes() >= leg.options.memory_bytes / 2 {
                self.flush()?;
                let mut part = leg.part.lock();
                (part.pending, part.progress) = (self.changes.values().sum(), view.fraction(run, commit.position));
            }
            Ok(())
        })?;
        self.flush()?;
        for mapping in self.mend.mappings() {
            let changes = self.changes.get(&mapping.source.id).copied().unwrap_or_default();
            self.counts.table(mapping.source.name.to_string(), changes);
        }
        Ok(())
    }

    fn mapping(&self, table: TableId, place: Place) -> Option<&'a Arc<Mapping>> {
        self.mend.mapping(table, place.position).filter(|_| !self.mend.inexact.contains_key(&table))
    }

    /// False if the change is not for this destination.
    fn change(&mut self, id: TableId, change: Change<'_>, place: Place) -> Result<bool> {
        let Some(mapping) = self.mapping(id, place) else { return Ok(false) };
        self.blamed = Some(id);
        let mut change = match mapping.change(change, &mut self.scratch)? {
            Mapped::Change(change) => Change { cascades: false, ..change },
            Mapped::Nothing => return Ok(false),
            Mapped::NeedsCopy => return Err(Error::data("a change lacks cells that its filter needs")),
        };
        if let Some(old) = change.old.filter(|_| !change.row.is_complete()) {
            self.merged.clear();
            change.row.merge_over(old, &mut self.merged);
            change.row = Row(&self.merged);
        }
        let table = &mapping.target;
        let mut add = |change| self.batch.add(table, change, place, Manner::default());
        match (change.op, change.row.is_complete(), moves_key(table, &change)) {
            _ if table.key.is_empty() => add(change),
            (Op::Delete | Op::Erase, ..) => add(Change::new(Op::Erase, change.row)),
            (_, true, moves) => {
                if moves {
                    add(Change::new(Op::Erase, change.lookup()));
                }
                add(Change::new(Op::Put, change.row));
            }
            // The cells that were not sent are in the row that is there, or else the write misses.
            (_, false, false) => add(Change::new(Op::Update, change.row)),
            (_, false, true) if self.mend.leg.is_live => {
                return Err(Error::data("a row changes its key, and some of its cells are not in the log"));
            }
            (_, false, true) => add(change),
        }
        *self.changes.entry(id).or_default() += 1;
        Ok(true)
    }

    fn truncate(&mut self, tables: &[Arc<Table>], place: Place) -> bool {
        let mappings = tables.iter().filter_map(|table| self.mapping(table.id, place));
        let targets: Vec<_> =
            mappings.filter(|mapping| mapping.allows(Operation::Truncate)).map(|m| m.target.clone()).collect();
        targets.iter().for_each(|table| *self.changes.entry(table.id).or_default() += 1);
        let is_carried = !targets.is_empty();
        if is_carried {
            self.batch.truncate(targets, place);
        }
        is_carried
    }

    fn flush(&mut self) -> Result<()> {
        self.mend.leg.go_on()?;
        let mut batch = std::mem::take(&mut self.batch);
        batch.seal(self.mend.leg.plan.destination.dialect());
        let table = |section: &Section| match section {
            Section::Fold(fold) => fold.table().id,
            Section::Ordered(ordered) => ordered.table.id,
            Section::Truncate(tables, _) => tables[0].id,
        };
        let (sections, steps): (Vec<_>, Vec<_>) = steps(batch.sections(), Part::Whole).unzip();
        let (step, error) = match self.writer.write(&steps).map(|misses| misses.first().copied()) {
            Ok(None) => return Ok(()),
            Ok(Some(miss)) => (miss.step, Error::data("a row to change is missing, and the log has only a part of it")),
            Err(Failure { step, error, .. }) => (step, error),
        };
        self.blamed = sections.get(step).copied().map(table);
        Err(error)
    }
}

impl Leg {
    /// Into a database that no replication feeds. Tables that have no rows are made as the log describes them.
    pub fn write_apart(&self, run: Run) -> Result<()> {
        const WRITTEN: &str = "replayed";
        let (destination, view) = (&self.plan.destination, &self.input.view);
        let mut mend = Mend::survey((self, view, run), &self.input.tables, |table| {
            let Some(table) = self.take(table).filter(|table| table.unsupported.is_none()) else { return Ok(None) };
            let mapping = self.plan.mapping(&table).map_err(|error| error.context(&table.name))?;
            Ok(Some((Arc::new(mapping), Position::MAX)))
        })?;
        mend.check()?;
        let mut targets: Vec<_> = mend.mappings().map(|mapping| mapping.target.clone()).collect();
        targets.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some([table, _]) = targets.array_windows().find(|[a, b]| a.name == b.name) {
            return Err(Error::data(format!("two tables of the log go to {}", table.name))
                .with_remedy("choose one with --table, or rename one with --log-table"));
        }
        // A replay that was killed just after its commit must not write rows with no key twice.
        if destination.claim()?.get(WRITTEN) == Some(&self.name) {
            return Ok(());
        }
        let (filled, empty): (Vec<_>, Vec<_>) =
            targets.iter().zip(destination.has_rows(&targets)?).partition(|&(_, has_rows)| has_rows);
        if let Some((table, _)) = filled.first().filter(|_| self.options.mode.is_none()) {
            return Err(Error::fatal(format!("{} already has rows, which may be newer than the window", table.name))
                .with_remedy("to write the window over them, add --mode replay-only"));
        }
        let mut writer = destination.writer()?;
        for (table, _) in empty {
            writer.alter(None, Some(table)).map_err(|error| error.context(&table.name))?;
        }
        writer.commit(None, &[], Durability::Lazy)?;
        let counts = mend.write(&mut *writer)?;
        writer.commit(None, &[(WRITTEN.into(), Some(self.name.clone()))], Durability::Durable)?;
        self.part.lock().counts.add(counts);
        Ok(())
    }
}
