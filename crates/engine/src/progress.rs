//! What the threads publish, and how they wait for one another.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use afterimage_core::{Error, Position, Result, TableId, Timestamp, Unsettled};
use parking_lot::{Condvar, Mutex};

use crate::apply::Request;
use crate::entry::Entry;

/// Starts a named thread that works on its own share of `owner`.
pub fn spawn<T: Send + Sync + 'static>(name: &str, owner: &Arc<T>, work: fn(&Arc<T>)) -> Result<JoinHandle<()>> {
    let owner = owner.clone();
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || work(&owner));
    thread.map_err(|error| Error::transient(format!("cannot start a thread: {error}")))
}

#[derive(Default)]
pub struct Signal {
    count: Mutex<u64>,
    raised: Condvar,
}

impl Signal {
    pub fn raise(&self) {
        *self.count.lock() += 1;
        self.raised.notify_all();
    }

    /// Asks `ready` again after each raise, until it has an answer or the deadline passes.
    pub fn until<T>(&self, deadline: Option<Instant>, mut ready: impl FnMut() -> Option<T>) -> Option<T> {
        // A bound on one wait lets `ready` depend on the time.
        const RECHECK: Duration = Duration::from_secs(1);
        loop {
            let seen = *self.count.lock();
            let answer = ready();
            let now = Instant::now();
            if answer.is_some() || deadline.is_some_and(|deadline| now >= deadline) {
                return answer;
            }
            let until = deadline.map_or(now + RECHECK, |deadline| deadline.min(now + RECHECK));
            self.raised.wait_while_until(&mut self.count.lock(), |count| *count == seen, until);
        }
    }
}

#[derive(Default)]
pub struct Signals {
    stopping: AtomicBool,
    /// Raised by every commit, and by every event.
    pub progress: Signal,
    /// Raised only by rare things: a start, a failure, a stop.
    pub events: Signal,
}

impl Signals {
    pub fn event(&self) {
        self.events.raise();
        self.progress.raise();
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.event();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    /// Ends early at a stop.
    pub fn sleep(&self, time: Duration) {
        self.events.until(Some(Instant::now() + time), || self.is_stopping().then_some(()));
    }
}

/// A count of changes, and its recent rate.
#[derive(Default)]
pub struct Meter {
    count: AtomicU64,
    sample: Mutex<Option<(Instant, u64, f64)>>,
}

impl Meter {
    pub fn add(&self, changes: u64) {
        self.count.fetch_add(changes, Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub fn sample(&self, now: Instant) {
        let (mut sample, count) = (self.sample.lock(), self.count());
        match *sample {
            Some((then, ..)) if now - then < Duration::from_secs(1) => {}
            Some((then, before, _)) => {
                *sample = Some((now, count, (count - before) as f64 / (now - then).as_secs_f64()))
            }
            None => *sample = Some((now, count, 0.0)),
        }
    }

    pub fn per_second(&self) -> f64 {
        self.sample.lock().map_or(0.0, |(.., rate)| rate)
    }
}

/// What a route's sessions have committed. It outlasts a lost connection.
#[derive(Default)]
pub struct Board {
    /// Empty until the destination has answered.
    pub sessions: Vec<SessionProgress>,
    pub inboxes: Vec<Sender<Request>>,
    /// The sessions that owe a commit, as proof that the destination still has their last one.
    pub doubted: BTreeSet<usize>,
    pub tables: BTreeMap<TableId, Entry>,
    /// Each table's session. Whichever session meets a new table first decides for all.
    pub owners: HashMap<TableId, usize>,
    pub copies: HashMap<TableId, Arc<CopyProgress>>,
    pub unsettled: Vec<Unsettled>,
    pub meter: Meter,
    /// Nothing is applied until an operator says so, and the log is not to fill up meanwhile.
    pub is_idle: bool,
    /// The reader cannot move until the log holds more, however full that is.
    pub is_starved: bool,
    /// Those of the generations that are not current. They are locked after this one.
    pub spares: Vec<Arc<Mutex<Board>>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SessionProgress {
    pub applied: Position,
    pub time: Option<Timestamp>,
    /// Every table that is not held is in step through this, durably, and has all its definitions.
    pub confirmed: Option<Position>,
    /// The log must keep what comes after this, even if the destination crashes.
    pub needed: Position,
    /// The same for held tables, as long as there is room.
    pub held: Option<Position>,
}

impl Board {
    pub fn applied(&self) -> Option<Position> {
        self.sessions.iter().map(|session| session.applied).min()
    }

    pub fn confirmed(&self) -> Option<Position> {
        self.sessions.iter().map(|session| session.confirmed).min().flatten()
    }

    pub fn has_proved(&self, position: Position) -> bool {
        self.confirmed() >= Some(position) && self.doubted.is_empty()
    }

    /// All of the log, until the destination has said otherwise.
    pub fn needed(&self) -> Position {
        let own = self.sessions.iter().map(|session| session.needed).min().unwrap_or_default();
        self.spares
            .iter()
            .map(|spare| spare.lock().needed())
            .fold(if self.is_idle { Position::MAX } else { own }, Position::min)
    }

    pub fn held(&self) -> Option<Position> {
        let spares = self.spares.iter().filter_map(|spare| spare.lock().held());
        self.sessions.iter().filter_map(|session| session.held).chain(spares).min()
    }

    pub fn sample(&self, now: Instant) {
        self.meter.sample(now);
        self.spares.iter().for_each(|spare| spare.lock().sample(now));
    }
}

#[derive(Default)]
pub struct CopyProgress {
    pub rows: AtomicU64,
    pub estimated_rows: AtomicU64,
}
