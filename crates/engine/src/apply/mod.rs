//! Apply: a session reads the log and writes its tables, with their entries and its checkpoint, in one transaction.
//!
//! A session is one thread, and all its decisions are made between target transactions. It has two lanes through the
//! log. The main lane serves the active tables and moves the checkpoint. The catch-up lane serves the tables that are
//! behind it, after a hold or a copy, until they can rejoin.

mod census;
mod commands;
mod commit;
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

use afterimage_core::{Position, Result, Writer};
use afterimage_log::Log;

use self::census::Census;
pub use self::commands::{Command, Request};
use self::commit::LastCommit;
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
use crate::entry::{Checkpoint, Entries};
use crate::progress::SessionProgress;
use crate::route::Route;
use crate::status::State;

const SETTLE_RETRY: Duration = Duration::from_secs(30);
const IDLE: Duration = Duration::from_secs(5);

pub struct Session {
    route: Arc<Route>,
    log: Log,
    number: usize,
    writer: SharedWriter,
    /// It runs ahead of the stored one over transactions that hold nothing for this session.
    checkpoint: Checkpoint,
    last_commit: LastCommit,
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
            last_commit: LastCommit::new(&checkpoint),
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
            let is_paused = self.route.is_paused();
            self.last_commit.is_before_pause |= is_paused;
            let busy = !is_paused && self.work()?;
            self.confirm()?;
            if !busy {
                self.ping()?;
                self.log.wait(seen, self.idle);
            }
        }
        self.give_way();
        self.make_durable()?;
        if self.number == 0 { self.route.note_durable(self.last_commit.position, true) } else { Ok(()) }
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
}
