//! Copying tables while the others flow.
//!
//! A job opens one snapshot, waits until the checkpoint has come to its position, so that the target has the types
//! that the tables need, and loads them. Each table then stands at that position, and rejoins like a released one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use afterimage_core::{Durability, Error, Position, Result, Schema, Snapshot, TableId};
use tracing::{info, warn};

use super::{Discovery, Session};
use crate::copy::{Copier, Task};
use crate::entry::Method;
use crate::mapping::Mapping;
use crate::route::Route;
use crate::settings::ExistingRows;
use crate::status::State;

/// Storing costs time in proportion to the number of tables, so those that finish within this are stored together.
const STORE_EVERY: Duration = Duration::from_millis(100);

pub struct Job {
    tables: BTreeSet<TableId>,
    /// The snapshot's position once it is known, and until then the checkpoint at the start.
    position: Position,
    /// No table is active, so the main lane stays at the snapshot and all tables rejoin at once.
    alone: bool,
    stage: Stage,
    cancelled: Arc<AtomicBool>,
    began: Instant,
    /// When loaded tables were last stored.
    stored: Option<Instant>,
}

enum Stage {
    Opening(Receiver<Result<(Position, Box<dyn Snapshot>)>>),
    Waiting(Arc<dyn Snapshot>),
    /// Tables that are `loaded` stay `pending` until those that cascades link to them are loaded too.
    Loading {
        pending: BTreeSet<TableId>,
        loaded: Vec<Loaded>,
        work: Work,
    },
}

enum Work {
    Threads(Receiver<Result<Loaded>>),
    /// The destination takes one writer at a time, so the session loads the tables itself, one each round.
    Inline(Arc<dyn Snapshot>, Vec<Task>),
}

type Loaded = (Arc<Mapping>, Result<()>);

impl Job {
    fn new(tables: BTreeSet<TableId>, position: Position, alone: bool, stage: Stage) -> Self {
        Self { tables, position, alone, stage, cancelled: Arc::default(), began: Instant::now(), stored: None }
    }

    pub fn has(&self, table: TableId) -> bool {
        self.tables.contains(&table)
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.stage, Stage::Opening(_))
    }

    pub fn is_loading(&self, table: TableId) -> bool {
        matches!(&self.stage, Stage::Loading { pending, .. } if pending.contains(&table))
    }

    /// The table is wanted from a newer snapshot than this job's.
    pub fn disown(&mut self, table: TableId) {
        self.tables.remove(&table);
    }

    /// How far the main lane may go.
    pub fn limit(&self) -> Position {
        if self.alone || matches!(self.stage, Stage::Waiting(_)) { self.position } else { Position::MAX }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.cancelled.store(true, Relaxed);
    }
}

fn copier<'a>(route: &'a Route, snapshot: &'a dyn Snapshot, at: Position, cancelled: &'a AtomicBool) -> Copier<'a> {
    let stream = route.plan.stream_origin().map(|origin| (origin, at));
    Copier { snapshot, destination: &*route.plan.destination, cancelled, folder: route.folder.clone(), stream }
}

impl Session {
    /// Takes the copy one step on. False if it had to wait.
    pub(super) fn tend_copy(&mut self) -> Result<bool> {
        let Some(mut job) = self.job.take() else {
            self.copy_from = None;
            return self.open_job();
        };
        let busy = match &mut job.stage {
            Stage::Opening(opened) => match opened.try_recv() {
                Ok(opened) => {
                    let (position, snapshot) = opened?;
                    self.route.feed.demand(position);
                    self.copy_from = Some(position);
                    (job.position, job.stage) = (position, Stage::Waiting(snapshot.into()));
                    true
                }
                Err(_) => false,
            },
            // A delayed destination would keep the snapshot open for all of its delay.
            Stage::Waiting(_)
                if self.checkpoint.position < job.position
                    && (job.alone || self.route.plan.settings.delay.is_zero()) =>
            {
                false
            }
            Stage::Waiting(snapshot) => {
                let snapshot = snapshot.clone();
                self.begin_loading(&mut job, snapshot)?;
                true
            }
            Stage::Loading { .. } => return self.collect(job),
        };
        self.job = Some(job);
        Ok(busy)
    }

    /// A pause does not keep a snapshot open that it could not use.
    pub(super) fn pause_copy(&mut self) {
        self.job.take_if(|job| self.route.is_paused() && !matches!(job.stage, Stage::Loading { .. }));
    }

    /// A snapshot that the source has kept serves for as long as the checkpoint is at it, so the job keeps it there.
    fn open_kept_job(&mut self) -> Result<bool> {
        let tables: BTreeSet<TableId> = self.with_linked(&self.census.copying).into_iter().collect();
        let kept = self.route.feed.source.kept_snapshot(&|table| tables.contains(&table.id))?;
        let Some((position, snapshot)) = kept.filter(|(position, snapshot)| {
            let sizes = [snapshot.schema().tables.len(), self.census.copying.len()];
            *position == self.checkpoint.position && sizes == [tables.len(); 2]
        }) else {
            self.may_use_kept = false;
            return Ok(false);
        };
        self.job = Some(Job::new(tables, position, true, Stage::Waiting(snapshot.into())));
        Ok(true)
    }

    fn open_job(&mut self) -> Result<bool> {
        if self.may_use_kept && !self.census.copying.is_empty() && self.open_kept_job()? {
            return Ok(true);
        }
        if self.census.copying.is_empty() || !matches!(self.discovery, Discovery::Done) {
            self.copy_after = None;
            return Ok(false);
        }
        let after = *self.copy_after.get_or_insert_with(|| self.log.end());
        if !self.route.feed.is_installed() {
            self.idle = self.idle.min(Duration::from_millis(10));
            return Ok(false);
        }
        if self.checkpoint.position < after && self.route.plan.settings.delay.is_zero() {
            return Ok(false);
        }
        (self.copy_after, self.copy_from) = (None, Some(self.checkpoint.position));
        self.give_way();
        // Cascades reach a table only while it stands at the same position as those that they come from.
        let mut tables: BTreeSet<TableId> = self.with_linked(&self.census.copying).into_iter().collect();
        if let Some(&id) = tables.iter().find(|&&id| self.entries.get(id).is_some_and(|entry| entry.copy.is_none())) {
            self.recopy(id, "a cascade links it to a table that is being copied");
            return self.store_entries().map(|()| true);
        }
        tables.retain(|id| self.census.copying.contains(id));
        let (sender, opened) = mpsc::channel();
        let (feed, wanted) = (self.route.feed.clone(), tables.clone());
        // Opening waits for the source's running transactions, which apply must not.
        std::thread::spawn(move || {
            drop(sender.send(feed.source.snapshot(&|table| wanted.contains(&table.id))));
            feed.wake_readers();
        });
        let alone = self.census.active_through.is_none()
            && (self.route.plan.settings.delay.is_zero() || !self.census.has_copied_tables());
        self.job = Some(Job::new(tables, self.checkpoint.position, alone, Stage::Opening(opened)));
        Ok(true)
    }

    fn begin_loading(&mut self, job: &mut Job, snapshot: Arc<dyn Snapshot>) -> Result<()> {
        let route = self.route.clone();
        route.plan.refuse_loop(&*route.feed.source)?;
        let is_copying =
            |session: &Self, id| session.entries.get(id).is_some_and(|entry| entry.state == State::Copying);
        job.tables.retain(|&id| is_copying(self, id));
        self.depart(&job.tables)?;
        job.tables.retain(|&id| is_copying(self, id));
        let schema_lock = route.site.schema.lock();
        let mut tasks = self.tasks(job, snapshot.schema())?;
        // Rows that a killed copy leaves behind are known to be ours only by these entries.
        self.commit(Durability::Lazy)?;
        self.yield_to_neighbours(&mut tasks)?;
        if let Some(table) = tasks.iter().map(|task| &task.mapping.source).find(|table| self.is_linked_elsewhere(table))
        {
            let cause =
                format!("a cascade links {} to another session's table, so the tables are dealt anew", table.name);
            return Err(Error::transient(cause));
        }
        afterimage_core::failpoint("copy-begun");
        let objects = if route.plan.takes_objects() { snapshot.schema().objects.clone() } else { Vec::new() };
        let tables =
            tasks.iter().filter(|task| task.before.is_none() || task.before.as_ref() == Some(&task.mapping.target));
        route
            .plan
            .destination
            .prepare(&Schema { tables: tables.map(|task| task.mapping.target.clone()).collect(), objects })?;
        drop(schema_lock);
        if !tasks.is_empty() {
            info!("destination {}: copying {} table(s) as of {}", route.name, tasks.len(), job.position);
        }
        route.board.lock().copies.extend(tasks.iter().map(|task| (task.mapping.source.id, task.progress.clone())));
        let pending = tasks.iter().map(|task| task.mapping.source.id).collect();
        let work = if route.plan.destination.concurrent() {
            let (sender, loaded) = mpsc::channel();
            let (position, cancelled) = (job.position, job.cancelled.clone());
            std::thread::spawn(move || {
                let report = |message| {
                    drop(sender.send(message));
                    route.feed.wake_readers();
                };
                let done = |task: &Task, result| report(Ok((task.mapping.clone(), result)));
                if let Err(error) = copier(&route, &*snapshot, position, &cancelled).run(&tasks, &done) {
                    report(Err(error));
                }
            });
            Work::Threads(loaded)
        } else {
            tasks.reverse();
            Work::Inline(snapshot, tasks)
        };
        job.stage = Stage::Loading { pending, loaded: Vec::new(), work };
        Ok(())
    }

    /// Maps the job's tables and takes over their targets. Those that cannot be copied are held.
    fn tasks(&mut self, job: &Job, schema: &Schema) -> Result<Vec<Task>> {
        let route = self.route.clone();
        let (mut mappings, mut gone) = (Vec::new(), job.tables.clone());
        for table in schema.tables.iter().filter(|table| route.plan.wants(table) && gone.remove(&table.id)) {
            self.entries.edit(table.id, |entry| {
                (entry.source, entry.fingerprint) = (table.clone(), route.plan.fingerprint(table))
            });
            match self.selector.mapping(&route.plan, table) {
                Ok(mapping) => mappings.push(mapping),
                Err(error) => self.hold(table.id, error),
            }
        }
        for id in gone {
            let Some(table) = self.entries.get(id).map(|entry| entry.source.clone()) else { continue };
            if let (Some(_), Err(error)) = (&table.unsupported, route.plan.mapping(&table)) {
                self.hold(id, error);
            } else {
                warn!(
                    "destination {}: {} is no longer at the source, and its rows are left as they are",
                    route.name, table.name
                );
                self.entries.remove(id);
                self.passed_over.tables.insert(id);
            }
        }
        let rivals = self.rivals(&mappings.iter().map(|mapping| &**mapping).collect::<Vec<_>>());
        for (mapping, rival) in mappings.iter().zip(rivals) {
            if let Some(error) = rival {
                self.hold(mapping.source.id, error);
            }
        }
        self.take_over(&mappings)?;
        let mut tasks = Vec::new();
        for mapping in mappings {
            let Some(entry) = self.entries.get(mapping.source.id).filter(|entry| entry.state == State::Copying) else {
                continue;
            };
            let (before, method) = (entry.target.clone(), entry.copy.unwrap_or(Method::Replace));
            self.entries
                .edit(mapping.source.id, |entry| entry.target = before.clone().or(Some(mapping.target.clone())));
            tasks.push(Task { mapping, before, method, progress: Arc::default() });
        }
        Ok(tasks)
    }

    /// Applies `existing_rows` to the targets that are not ours yet.
    fn take_over(&mut self, mappings: &[Arc<Mapping>]) -> Result<()> {
        let is_foreign = |mapping: &&Arc<Mapping>| {
            let entry = self.entries.get(mapping.source.id).filter(|entry| entry.state == State::Copying);
            entry.is_some_and(|entry| entry.target.as_ref().is_none_or(|ours| ours.name != mapping.target.name))
        };
        let foreign: Vec<&Arc<Mapping>> = mappings.iter().filter(is_foreign).collect();
        if foreign.is_empty() {
            return Ok(());
        }
        let targets: Vec<_> = foreign.iter().map(|mapping| mapping.target.clone()).collect();
        let has_rows = self.route.plan.destination.has_rows(&targets)?;
        let filled: Vec<_> =
            foreign.into_iter().zip(has_rows).filter_map(|(mapping, has)| has.then_some(mapping)).collect();
        const REMEDY: &str = "empty it, or set existing_rows (--existing-rows) to \"replace\" or \"adopt\"";
        let method = match self.route.plan.settings.existing_rows {
            ExistingRows::Replace => Method::Replace,
            ExistingRows::Adopt => Method::Mend,
            ExistingRows::Refuse if !filled.is_empty() && self.entries.iter().all(|entry| entry.target.is_none()) => {
                let names: Vec<String> = filled.iter().map(|mapping| mapping.target.name.to_string()).collect();
                return Err(Error::fatal(format!("nothing was copied, as the target already has rows in {}", names.join(", ")))
                    .with_remedy(format!("{REMEDY}; to give up instead, run `afterimage teardown`, so that the source stops keeping changes for us")));
            }
            ExistingRows::Refuse => {
                for mapping in filled {
                    let cause = format!("the target already has rows in {}", mapping.target.name);
                    self.hold(mapping.source.id, Error::data(cause).with_remedy(REMEDY));
                }
                return Ok(());
            }
        };
        for mapping in filled {
            self.entries.edit(mapping.source.id, |entry| (entry.copy, entry.target) = (Some(method), None));
        }
        Ok(())
    }

    /// Stores the tables that have been loaded since the last round, so that a kill does not redo them.
    fn collect(&mut self, mut job: Job) -> Result<bool> {
        let Stage::Loading { pending, loaded, work } = &mut job.stage else { return Ok(false) };
        let waiting = loaded.len();
        match work {
            Work::Threads(reports) => loop {
                match reports.try_recv() {
                    Ok(report) => loaded.push(report?),
                    Err(TryRecvError::Disconnected) if loaded.len() < pending.len() => {
                        return Err(Error::fatal("the copy ended early"));
                    }
                    Err(_) => break,
                }
            },
            Work::Inline(snapshot, tasks) => {
                let reports = parking_lot::Mutex::new(&mut *loaded);
                let done = |task: &Task, result| reports.lock().push((task.mapping.clone(), result));
                copier(&self.route, &**snapshot, job.position, &job.cancelled).run(tasks.pop().as_slice(), &done)?;
            }
        }
        let (busy, checkpoint) = (loaded.len() > waiting || pending.is_empty(), self.checkpoint.position);
        let pause = job.stored.and_then(|stored| STORE_EVERY.checked_sub(stored.elapsed()));
        if let Some(pause) = pause.filter(|_| loaded.len() < pending.len()) {
            self.idle = self.idle.min(pause);
            self.job = Some(job);
            return Ok(busy);
        }
        job.stored = (!loaded.is_empty()).then(Instant::now);
        let is_linked = |entry: &crate::entry::Entry| entry.source.foreign_keys.iter().any(|key| key.acts());
        let mut awaited = Vec::new();
        if !loaded.is_empty() && self.entries.iter().any(is_linked) {
            let done: BTreeSet<_> = loaded.iter().map(|(mapping, _)| mapping.source.id).collect();
            awaited = self.with_linked(&pending.difference(&done).copied().collect::<Vec<_>>());
        }
        for (mapping, result) in loaded.extract_if(.., |(mapping, _)| !awaited.contains(&mapping.source.id)) {
            let id = mapping.source.id;
            pending.remove(&id);
            self.route.board.lock().copies.remove(&id);
            match result {
                Err(error) => self.hold(id, error),
                Ok(()) => self.entries.edit(id, |entry| {
                    entry.target = Some(mapping.target.clone());
                    entry.substituted = mapping.substituted.swap(0, Relaxed);
                    if job.tables.contains(&id) {
                        (entry.copy, entry.through) = (None, job.position);
                    }
                    if entry.state == State::Copying {
                        entry.release(checkpoint);
                    }
                }),
            }
        }
        if pending.is_empty() {
            info!("destination {}: the copy ended after {:.1} s", self.route.name, job.began.elapsed().as_secs_f64());
        } else {
            self.job = Some(job);
        }
        self.store_entries()?;
        if self.job.is_none() {
            self.route.feed.wake_readers();
        }
        Ok(busy)
    }
}
