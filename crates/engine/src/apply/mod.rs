//! Apply: a session reads the log and writes its tables, with their entries and its checkpoint, in one transaction.
//!
//! A session is one thread, and all its decisions are made between target transactions. It has two lanes through the
//! log. The main lane serves the active tables and moves the checkpoint. The catch-up lane serves the tables that are
//! behind it, after a hold or a copy, until they can rejoin.

mod census;
mod commands;
mod copying;
mod definitions;
mod discovery;
mod head_start;
mod immediate;
mod lane;
mod neighbours;
mod overlap;
mod read;
mod replay;
mod select;
mod skipped;
mod trouble;
mod write;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use afterimage_core::{Durability, Position, Result, Writer};
use afterimage_log::Log;

use self::census::Census;
pub use self::commands::{Command, Request};
use self::copying::Job;
use self::discovery::{Discovery, PassedOver};
use self::head_start::{HeadStarts, SharedWriter, share};
use self::immediate::Immediate;
use self::lane::Lane;
use self::read::Cursor;
use self::select::Selector;
pub use self::select::{recomputing, referenced_columns, sets_off_cascade};
use self::skipped::SkipRecord;
use self::trouble::Stop;
use crate::activity::table_label;
use crate::entry::{self, Checkpoint, Entries, Entry};
use crate::progress::SessionProgress;
use crate::route::Route;
use crate::status::State;

/// How long lazy commits may stay off the destination's disk, and so keep their segments in the log.
const DURABLE_EVERY: Duration = Duration::from_secs(5);
const SETTLE_RETRY: Duration = Duration::from_secs(30);
const IDLE: Duration = Duration::from_secs(5);

pub struct Session {
    route: Arc<Route>,
    log: Log,
    number: usize,
    writer: SharedWriter,
    /// It runs ahead of the stored one over transactions that hold nothing for this session.
    checkpoint: Checkpoint,
    stored: Position,
    /// What the destination must still have for the next commit to follow on from it.
    stored_text: String,
    /// When the destination last answered.
    heard: Instant,
    entries: Entries,
    census: Census,
    progress: SessionProgress,
    /// Since when there has been something that the destination does not have on disk.
    undurable_since: Option<Instant>,
    inbox: Receiver<Request>,
    requests: VecDeque<Request>,
    cursor: Option<Cursor>,
    selector: Selector,
    stops: Vec<Stop>,
    holds_checked: Instant,
    job: Option<Job>,
    /// A copy starts once the checkpoint is here, so that its snapshot is not held open through a backlog.
    copy_after: Option<Position>,
    /// The tables of the job will need the log after this.
    copy_from: Option<Position>,
    /// Until a snapshot that the source has kept is known to be of no use.
    may_use_kept: bool,
    immediate: Immediate,
    head_starts: HeadStarts,
    discovery: Discovery,
    passed_over: PassedOver,
    skipped: SkipRecord,
    /// Since when definitions have waited to be settled.
    unsettled_since: Option<Instant>,
    settle_again: Option<Instant>,
    /// A replay is taking a paused destination up to this.
    replay_limit: Option<Position>,
    /// How long the session may sleep if the log stays quiet.
    idle: Duration,
}

impl Session {
    pub fn new(
        route: Arc<Route>,
        log: Log,
        number: usize,
        writer: Box<dyn Writer>,
        checkpoint: Checkpoint,
        entries: Entries,
        inbox: Receiver<Request>,
    ) -> Self {
        Self {
            stored: checkpoint.position,
            stored_text: entry::encode(&checkpoint),
            heard: Instant::now(),
            census: Census::new(&entries),
            progress: SessionProgress::default(),
            undurable_since: None,
            requests: VecDeque::new(),
            cursor: None,
            selector: Selector::default(),
            stops: Vec::new(),
            holds_checked: Instant::now(),
            job: None,
            copy_after: None,
            copy_from: None,
            may_use_kept: true,
            immediate: Immediate::default(),
            head_starts: HeadStarts::default(),
            discovery: Discovery::Pending,
            passed_over: PassedOver::default(),
            skipped: SkipRecord::default(),
            unsettled_since: Some(Instant::now()),
            settle_again: None,
            replay_limit: None,
            idle: IDLE,
            route,
            log,
            number,
            writer: share(writer),
            checkpoint,
            entries,
            inbox,
        }
    }

    pub fn run(mut self) -> Result<()> {
        self.publish();
        while !self.route.is_interrupted() {
            let seen = self.log.version();
            self.idle = IDLE;
            self.obey()?;
            self.replay()?;
            self.notice_lapsed_holds()?;
            let busy = !self.route.is_paused() && self.work()?;
            self.confirm()?;
            if !busy {
                self.ping()?;
                self.log.wait(seen, self.idle);
            }
        }
        self.give_way();
        if self.undurable_since.is_some() {
            self.commit(Durability::Durable)?;
        }
        if self.number == 0 { self.route.note_durable(self.stored, true) } else { Ok(()) }
    }

    /// One round. False if there was nothing to do.
    fn work(&mut self) -> Result<bool> {
        let busy = self.discover()? | self.tend_copy()? | self.turn(Lane::CatchUp)? | self.turn(Lane::Main)?;
        self.settle(busy)?;
        Ok(busy || self.speculate()?)
    }

    /// Whether every table that is not held shows the state at the checkpoint.
    fn is_in_step(&self) -> bool {
        matches!(self.discovery, Discovery::Done)
            && self.job.is_none()
            && self.stops.is_empty()
            && self.census.is_in_step(self.checkpoint.position)
    }

    /// Has the destination create what had to wait for the rows, and guard the read-only tables.
    fn settle(&mut self, busy: bool) -> Result<()> {
        if self.settle_again.take_if(|again| *again <= Instant::now()).is_some() {
            self.unsettled_since.get_or_insert_with(Instant::now);
        }
        let due = self.unsettled_since.is_some_and(|since| !busy || since.elapsed() > Duration::from_secs(1));
        if !due || !self.is_in_step() {
            return Ok(());
        }
        // Before the lock, whose holder may be waiting for the open transaction.
        self.give_way();
        let route = self.route.clone();
        let _schema = route.site.schema.lock();
        let (mut in_step, mut read_only, mut held) = (Vec::new(), Vec::new(), Vec::new());
        for entry in route.board.lock().tables.values() {
            match (entry.state, &entry.target) {
                // Another session's. It wakes this one when it is done.
                (State::Copying, _) => return Ok(()),
                (State::Active, Some(target)) => in_step.push(target.clone()),
                (State::HeldError, _) => held.push(table_label(&entry.source)),
                _ => {}
            }
            read_only.extend(entry.target.clone().filter(|_| route.plan.read_only(&entry.source)));
        }
        let unsettled = route.plan.destination.settle(&in_step)?;
        route.plan.destination.guard(&read_only)?;
        self.settle_again = (!unsettled.is_empty()).then(|| Instant::now() + SETTLE_RETRY);
        self.unsettled_since = None;
        route.definitions.settle(&unsettled, &held);
        if route.definitions.settled() == 1 {
            route.feed.signals.event();
        }
        let mut board = route.board.lock();
        for new in unsettled.iter().filter(|new| !board.unsettled.iter().any(|old| old.label == new.label)) {
            tracing::warn!("destination {}: {} could not be applied: {}", route.name, new.label, new.error);
        }
        board.unsettled = unsettled;
        Ok(())
    }

    /// Makes the work so far durable when someone waits for that, and publishes it.
    fn confirm(&mut self) -> Result<()> {
        let wanted = self.route.wanted();
        let is_awaited = (self.undurable_since.is_some() && wanted > self.progress.confirmed)
            || self.route.board.lock().doubted.contains(&self.number);
        let is_due = self.undurable_since.is_some_and(|since| self.log.is_full() || since.elapsed() >= DURABLE_EVERY);
        if is_due || (is_awaited && wanted <= Some(self.checkpoint.position) && self.is_confirmable()) {
            return self.commit(Durability::Durable);
        }
        self.publish();
        Ok(())
    }

    /// A destination that has crashed or was restored is noticed even while there is nothing to apply.
    fn ping(&mut self) -> Result<()> {
        if self.heard.elapsed() >= IDLE && !self.route.is_paused() {
            self.writer.lock().ping()?;
            self.heard = Instant::now();
        }
        Ok(())
    }

    fn is_confirmable(&self) -> bool {
        self.is_in_step() && self.unsettled_since.is_none()
    }

    fn store_entries(&mut self) -> Result<()> {
        if self.entries.staged().next().is_some() { self.commit(Durability::Lazy) } else { Ok(()) }
    }

    /// Commits the writer's transaction with the checkpoint and the edited entries.
    fn commit(&mut self, durability: Durability) -> Result<()> {
        let entries = self.entries.staged().map(|(id, entry)| (Entry::key(id), entry.map(Entry::encode)));
        let (key, text) = (Checkpoint::key(self.number), entry::encode(&self.checkpoint));
        let store = Vec::from_iter(entries.chain([(key.clone(), Some(text.clone()))]));
        afterimage_core::failpoint("batch-written");
        self.writer.lock().commit(Some((&key, &self.stored_text)), &store, durability)?;
        afterimage_core::failpoint("batch-committed");
        (self.stored, self.stored_text, self.heard) = (self.checkpoint.position, text, Instant::now());
        self.route.board.lock().doubted.remove(&self.number);
        self.undurable_since = self.undurable_since.or(Some(Instant::now())).filter(|_| durability == Durability::Lazy);
        if self.entries.staged().next().is_some() {
            self.census = Census::new(&self.entries);
            self.unsettled_since.get_or_insert_with(Instant::now);
        }
        self.publish();
        self.entries.commit();
        if durability == Durability::Durable && self.number == 0 && self.route.wanted() != self.progress.confirmed {
            self.route.note_durable(self.stored, false)?;
        }
        Ok(())
    }

    fn publish(&mut self) {
        let needed = [Some(self.stored), self.census.releasing_from, self.copy_from];
        let (needed, held) = (needed.into_iter().flatten().min().unwrap_or_default(), self.census.held_from);
        let confirmable = self.is_confirmable();
        let progress = &mut self.progress;
        if self.undurable_since.is_none() {
            (progress.needed, progress.held, progress.confirmed) = (needed, held, Some(self.checkpoint.position));
        } else {
            // A crash of the destination brings back its older entries, so their claims on the log stand.
            progress.needed = progress.needed.min(needed);
            progress.held = progress.held.into_iter().chain(held).min();
        }
        progress.confirmed = progress.confirmed.filter(|_| confirmable);
        (progress.applied, progress.time) = (self.checkpoint.position, self.checkpoint.time);
        let mut board = self.route.board.lock();
        board.sessions[self.number] = *progress;
        for (id, entry) in self.entries.staged() {
            match entry {
                Some(entry) => board.tables.insert(id, entry.clone()),
                None => board.tables.remove(&id),
            };
        }
        drop(board);
        self.route.feed.signals.progress.raise();
    }
}
