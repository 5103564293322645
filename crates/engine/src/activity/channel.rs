//! A channel: one source's objects on their way to one destination.
//!
//! Whatever goes wrong, all its threads end and it starts over from its books, as after a crash.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use afterimage_core::activity::{AWAY, Key, Layout, ObjectSource, Stage, Stamp, Wake, show_key};
use afterimage_core::{Error, Result, Selection, Timestamp};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::books::Books;
use super::container::clear_staging;
use super::ledger::{Ids, Ledger};
use super::receiver::{Receiver, Shipment};
use super::{WORKERS, activity_folder};
use crate::progress::{Meter, Signals};
use crate::retry::Health;
use crate::route::Route;
use crate::settings::{DestinationSettings, ExistingRows, FolderSetup, OnConflict, Setup};

const SENDERS: usize = 2;
/// How many of a target's own objects a refusal names.
const NAMED: usize = 3;

pub struct Channel {
    pub source_name: String,
    pub destination_name: String,
    /// The route of the same pair, if the source is a database.
    pub route: Option<Arc<Route>>,
    pub health: Health,
    pub(super) source: Box<dyn ObjectSource>,
    pub(super) receiver: Receiver,
    pub(super) settings: DestinationSettings,
    pub(super) signals: Arc<Signals>,
    pub(super) ids: Ids,
    pub(super) staging: PathBuf,
    pub(super) meter: Meter,
    layout: Layout,
    selection: Selection,
    pub(super) state: Mutex<State>,
    /// Each wakes only those whom it concerns, which keeps the way of a single change short.
    pub(super) for_surveyor: Condvar,
    pub(super) for_retrievers: Condvar,
    pub(super) for_senders: Condvar,
    pub(super) for_waiters: Condvar,
}

pub(super) struct State {
    pub ledger: Ledger,
    pub books: Books,
    pub outbox: VecDeque<Shipment>,
    /// Why the threads are ending: an error, or a wish to start over.
    pub ending: Option<Result<()>>,
    pub is_open: bool,
    /// The source has something to look at.
    pub hinted: bool,
    /// Counts the requests for a thorough survey.
    pub asked: u64,
    pub surveyed: Option<Surveyed>,
    /// The last request that came before a start that failed.
    pub failed_for: u64,
    /// What verify found to differ, and whether the target has a branch there.
    pub distrusted: Vec<(Key, bool)>,
    pub last_applied: Option<Timestamp>,
    /// How many of the ledger's fulfilled claims are on disk.
    pub synced_claims: u64,
}

/// The last thorough survey.
#[derive(Clone, Copy)]
pub(super) struct Surveyed {
    pub asked: u64,
    /// The last id that it gave out.
    pub through: u64,
    /// How often the route's definitions had been settled before it.
    pub settled: u64,
}

/// Whether it comes from the source or the target, and not from a network in between, which is worth waiting for.
fn is_answer(error: &Error) -> bool {
    error.code() != Some(AWAY)
}

impl Channel {
    pub fn new(
        ends: FolderSetup,
        route: Option<Arc<Route>>,
        setup: &Setup,
        ids: &Ids,
        signals: Arc<Signals>,
    ) -> Result<Self> {
        let FolderSetup { source_name, destination_name, source, target, settings } = ends;
        let selection = setup.pair_selection(&source_name, &destination_name);
        let folder = activity_folder(&setup.folder, &source_name, &destination_name);
        let (books, mut ledger) = Books::open(&folder, ids)?;
        ledger.is_tree = source.layout() == Layout::Tree;
        // A target that lists only our objects cannot have its own taken over at the start, so that is done one by one.
        ledger.overwrites = settings.on_conflict == OnConflict::Overwrite
            || (route.is_some() && settings.existing_rows != ExistingRows::Refuse);
        let state = State {
            ledger,
            books,
            outbox: VecDeque::new(),
            ending: None,
            is_open: false,
            hinted: false,
            asked: 0,
            surveyed: None,
            failed_for: 0,
            distrusted: Vec::new(),
            last_applied: None,
            synced_claims: 0,
        };
        Ok(Self {
            health: Health::new(format!("objects from {source_name} to {destination_name}")),
            receiver: Receiver::new(target, settings.delay, &folder),
            layout: source.layout(),
            ids: ids.clone(),
            staging: folder.join("staging").join("out"),
            meter: Meter::default(),
            state: Mutex::new(state),
            for_surveyor: Condvar::new(),
            for_retrievers: Condvar::new(),
            for_senders: Condvar::new(),
            for_waiters: Condvar::new(),
            source_name,
            destination_name,
            route,
            source,
            settings,
            signals,
            selection,
        })
    }

    /// Has every thread look again at what it waits for.
    pub fn wake(&self) {
        let _state = self.state.lock();
        self.notify();
    }

    pub(super) fn notify(&self) {
        for condition in [&self.for_surveyor, &self.for_retrievers, &self.for_senders, &self.for_waiters] {
            condition.notify_all();
        }
    }

    pub(super) fn is_ending(&self, state: &State) -> bool {
        state.ending.is_some() || self.signals.is_stopping()
    }

    pub(super) fn is_paused(&self, state: &State) -> bool {
        self.route.as_ref().map_or(state.books.memory.paused, |route| route.is_paused())
    }

    pub(super) fn covers(&self, key: &[u8], stamp: Stamp) -> bool {
        self.layout.covers(&self.selection, key, stamp)
    }

    pub(super) fn settled(&self) -> u64 {
        self.route.as_ref().map_or(1, |route| route.definitions.settled())
    }

    /// Stores what the ledger has decided, and wakes those who have something to do now.
    pub(super) fn commit(&self, mut guard: MutexGuard<'_, State>) -> Result<()> {
        let state = &mut *guard;
        self.source.witness(&self.destination_name, &state.ledger.output.notes.0);
        let written = state.books.write(&mut state.ledger);
        let hints = std::mem::take(&mut state.ledger.output.hints);
        if state.ledger.queued() > 0 || state.ledger.next_due().is_some() {
            self.for_retrievers.notify_one();
        }
        self.for_waiters.notify_all();
        drop(guard);
        hints.iter().for_each(|key| self.source.hint(key));
        written
    }

    pub fn run(self: &Arc<Self>) {
        // The target is fenced by the route's claim.
        let is_claimed = |route: &Arc<Route>| route.feed.is_installed() && !route.board.lock().sessions.is_empty();
        let is_ready = || self.signals.is_stopping() || self.route.as_ref().is_none_or(is_claimed);
        self.signals.events.until(None, || is_ready().then_some(()));
        self.health.keep_trying(&self.signals, || {
            while !self.signals.is_stopping() {
                let asked = self.state.lock().asked;
                let outcome = self.open().and_then(|()| self.work());
                self.receiver.close();
                self.source.close();
                let closed = self.close(outcome.as_ref().is_err_and(is_answer).then_some(asked));
                outcome.and(closed)?;
            }
            Ok(())
        });
        self.wake();
    }

    fn work(&self) -> Result<()> {
        // Until the route is first in step, the target has few of the definitions that objects need.
        self.signals.events.until(None, || (self.settled() > 0 || self.signals.is_stopping()).then_some(()));
        let end = |outcome: Result<()>| {
            self.state.lock().ending.get_or_insert(outcome);
            self.notify();
        };
        std::thread::scope(|scope| {
            type Work = fn(&Channel) -> Result<()>;
            let pools: [(usize, Work); 3] =
                [(WORKERS, Self::keep_retrieving), (SENDERS, Self::keep_sending), (1, Self::keep_collecting)];
            for (size, work) in pools {
                (0..size).for_each(|_| drop(scope.spawn(move || end(work(self)))));
            }
            end(self.keep_surveying());
            self.receiver.close();
        });
        let outcome = self.state.lock().ending.take().filter(|_| !self.signals.is_stopping());
        // What was applied at the last moment need not be done again.
        self.collect(self.receiver.statuses(Duration::ZERO).unwrap_or_default())?;
        outcome.unwrap_or(Ok(()))
    }

    fn close(&self, failed_for: Option<u64>) -> Result<()> {
        let state = &mut *self.state.lock();
        (state.is_open, state.surveyed, state.failed_for) = (false, None, failed_for.unwrap_or(state.failed_for));
        state.outbox.clear();
        state.books.register.close()?;
        state.books.syncer()()
    }

    fn open(self: &Arc<Self>) -> Result<()> {
        let (memory, sent) = {
            let mut state = self.state.lock();
            state.ending = None;
            let sent = state.ledger.entries().filter(|entry| entry.stage == Stage::PendingApply);
            (state.books.memory.clone(), Vec::from_iter(sent.map(|entry| entry.id)))
        };
        clear_staging(&self.staging, |_| false)?;
        let channel = Arc::downgrade(self);
        let wake: Wake = Arc::new(move || {
            if let Some(channel) = channel.upgrade() {
                channel.state.lock().hinted = true;
                channel.for_surveyor.notify_one();
            }
        });
        let open = || {
            let source =
                self.source.open(memory.source.as_deref().filter(|_| !memory.recopy), &self.selection, wake)?;
            let known = memory.target.as_deref().filter(|_| !memory.recopy);
            let mut opened = self.receiver.open(known, &sent)?;
            if opened.identity.is_some() && (memory.recopy || opened.identity != memory.target) {
                self.receiver.close();
                opened = self.receiver.open(known, &[])?;
                self.take_over(source, opened.identity.clone())?;
            }
            Ok(opened)
        };
        let opened = open();
        if self.route.is_none() && memory.target.is_none() {
            self.health.require(Vec::from_iter(opened.as_ref().err().cloned().filter(is_answer).map(Into::into)))?;
        }
        let kept: HashSet<u64> = opened?.kept.into_iter().collect();
        let recover = |key: &[u8], signature| self.receiver.target().recover(key, signature);
        let mut state = self.state.lock();
        state.ledger.restart(|id| kept.contains(&id), recover, Timestamp::now())?;
        state.ledger.unblock();
        (state.ledger.is_copying, state.is_open) = (!state.books.memory.copied, true);
        self.receiver.set_paused(self.is_paused(&state));
        self.commit(state)
    }

    /// Starts on a target that we have not written to. What is in it already is refused, or becomes ours.
    fn take_over(&self, source: String, target: Option<String>) -> Result<()> {
        let memory = self.state.lock().books.memory.clone();
        let existing = match self.settings.existing_rows {
            // A target that has moved to another disk need not be sent again.
            ExistingRows::Adopt if target != memory.target => ExistingRows::Adopt,
            _ if memory.recopy => ExistingRows::Replace,
            configured => configured,
        };
        let (mut taken, mut refused) = (Ledger::default(), Vec::new());
        self.receiver.target().list(&mut |key, stamp| {
            match existing {
                _ if !self.covers(key, stamp) => {}
                ExistingRows::Refuse if stamp.branch || refused.len() > NAMED => {}
                ExistingRows::Refuse => refused.push(show_key(key)),
                _ => taken.distrust(key, stamp.branch, existing == ExistingRows::Adopt),
            }
            taken.output.holdings.clear();
            Ok(())
        })?;
        if !refused.is_empty() {
            refused.sort();
            refused.get_mut(NAMED).into_iter().for_each(|last| *last = "and more".into());
            return Err(Error::transient(format!("the target already has files: {}", refused.join(", "))).with_remedy(
                "empty it, or set `existing_rows` (--existing-rows) to \"replace\", or to \"adopt\" to keep those that are equal",
            ));
        }
        let state = &mut *self.state.lock();
        state.ledger.replace(taken.inventory);
        // The old inventory must never be taken for the new target's, nor the new for the old one's.
        state.books.remember(|memory| memory.target = None)?;
        state.books.rewrite_inventory(&mut state.ledger)?;
        state.books.remember(|memory| {
            (memory.source, memory.target, memory.copied, memory.recopy) = (Some(source), target, false, false)
        })
    }
}
