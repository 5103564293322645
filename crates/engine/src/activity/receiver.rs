//! The destination side: it keeps entries and containers until they are due, applies them, and reports how that went.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use afterimage_core::activity::{Delivery, Entry, ObjectTarget, Outcome, Stage};
use afterimage_core::{Error, Result, Timestamp};
use parking_lot::{Condvar, Mutex};

use super::container::{Container, clear_staging};
use super::register::{Notes, Register};
use super::{WORKERS, until};
use crate::progress::spawn;

/// So many shipments are applied as one, and share the target's syncs.
const GROUP: usize = 8;
/// A sender waits while so many are due.
const MOST_DUE: usize = 12;

/// Retrieved entries, and the container that their parcels are in.
pub struct Shipment {
    pub entries: Vec<Entry>,
    pub container: Container,
}

pub struct Opened {
    /// As [`ObjectTarget::open`] gave it.
    pub identity: Option<String>,
    /// The entries that it still has, with their containers, and will apply.
    pub kept: Vec<u64>,
}

/// After any error the source side closes it and opens it again.
pub struct Receiver(Arc<Shared>);

struct Shared {
    target: Box<dyn ObjectTarget>,
    delay: Duration,
    register_path: PathBuf,
    staging: PathBuf,
    register: Mutex<Option<Register>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_open: bool,
    paused: bool,
    /// By when each is due, and its first entry.
    waiting: BTreeMap<(Timestamp, u64), Load>,
    applying: usize,
    statuses: Vec<(Entry, Outcome)>,
    failure: Option<Error>,
    workers: Vec<JoinHandle<()>>,
}

struct Load {
    entries: Vec<Entry>,
    container: Arc<Container>,
}

impl Receiver {
    pub fn new(target: Box<dyn ObjectTarget>, delay: Duration, folder: &Path) -> Self {
        Self(Arc::new(Shared {
            target,
            delay,
            register_path: folder.join("received"),
            staging: folder.join("staging").join("in"),
            register: Mutex::default(),
            state: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    fn enqueue(&self, entries: Vec<Entry>, container: Container) -> Result<()> {
        let (shared, container, now) = (&self.0, Arc::new(container), Timestamp::now());
        let (early, ripe): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| shared.due(entry) > now);
        let mut state = shared.state.lock();
        for entries in [early, ripe].into_iter().filter(|entries| !entries.is_empty()) {
            let due = entries.iter().map(|entry| shared.due(entry)).fold(now, Timestamp::max);
            state.waiting.insert((due, entries[0].id), Load { entries, container: container.clone() });
        }
        if state.is_open && state.workers.len() < WORKERS.min(state.applying + 1) {
            state.workers.push(spawn("apply objects", shared, |shared| shared.work())?);
        }
        shared.changed.notify_all();
        Ok(())
    }
}

impl Shared {
    /// Content is as old as its retrieval, and anything else as its entry.
    fn due(&self, entry: &Entry) -> Timestamp {
        let age = entry.parcel.and(entry.times.retrieved).unwrap_or(entry.times.sent);
        Timestamp(if entry.prompt || self.delay.is_zero() { 0 } else { age.0 + self.delay.as_micros() as i64 })
    }

    fn note<'a>(&self, entries: impl IntoIterator<Item = &'a Entry>, withdrawn: &[u64]) -> Result<()> {
        let mut notes = Notes::default();
        withdrawn.iter().for_each(|&id| notes.forget(id));
        entries.into_iter().for_each(|entry| notes.put(entry));
        self.register.lock().as_mut().map_or(Ok(()), |register| register.write(&mut notes))
    }

    fn work(&self) {
        while let Some(loads) = self.take() {
            let result = self.apply(loads);
            let mut state = self.state.lock();
            state.applying -= 1;
            match result {
                Ok(statuses) => state.statuses.extend(statuses),
                Err(error) => state.failure = Some(error),
            }
            self.changed.notify_all();
        }
    }

    /// `None` once it is closed. A large container goes alone, so that no small one waits for it.
    fn take(&self) -> Option<Vec<Load>> {
        let is_small = |load: &Load| load.container.size_bytes() < 4 * super::ledger::LARGE_BYTES;
        let mut state = self.state.lock();
        while state.is_open {
            let (mut loads, now, may_apply) = (Vec::new(), Timestamp::now(), !state.paused && state.failure.is_none());
            while may_apply
                && loads.len() < GROUP
                && let Some(first) = state.waiting.first_entry().filter(|first| first.key().0 <= now)
                && loads.first().is_none_or(|taken| is_small(taken) && is_small(first.get()))
            {
                loads.push(first.remove());
            }
            if !loads.is_empty() {
                state.applying += 1;
                self.changed.notify_all();
                return Some(loads);
            }
            let due = state.waiting.keys().next().filter(|_| may_apply).map(|(due, _)| *due);
            self.changed.wait_for(&mut state, until(due));
        }
        None
    }

    fn apply(&self, loads: Vec<Load>) -> Result<Vec<(Entry, Outcome)>> {
        let (mut deliveries, mut soundness) = (Vec::new(), Vec::new());
        for Load { entries, container } in &loads {
            for entry in entries {
                let is_sound = entry.parcel.is_none_or(|parcel| container.is_sound(parcel));
                soundness.push(is_sound);
                if is_sound {
                    let content = entry.parcel.map_or_else(|| Box::new(&[][..]) as _, |parcel| container.read(parcel));
                    deliveries.push(Delivery { entry, content });
                }
            }
        }
        let mut outcomes = self.target.apply(&mut deliveries)?.into_iter();
        drop(deliveries);
        let now = Timestamp::now();
        let status = |(mut entry, is_sound): (Entry, bool)| {
            let outcome = is_sound.then(|| outcomes.next()).flatten().unwrap_or(Outcome::Stale);
            entry.attributes = Vec::new();
            (entry.stage, entry.times.applied, entry.error) = match &outcome {
                Outcome::Done => (Stage::Completed, Some(now), None),
                Outcome::Stale => (Stage::PendingRetrieve, None, None),
                Outcome::Failed(error) => (Stage::Failed, None, Some(error.clone())),
                Outcome::Busy(error) | Outcome::Blocked(error) | Outcome::Unplaced(error) => {
                    (Stage::Delayed, None, Some(error.clone()))
                }
            };
            (entry, outcome)
        };
        let statuses: Vec<_> = loads.into_iter().flat_map(|load| load.entries).zip(soundness).map(status).collect();
        self.note(statuses.iter().map(|(entry, _)| entry), &[])?;
        Ok(statuses)
    }
}

impl Receiver {
    pub fn target(&self) -> &dyn ObjectTarget {
        &*self.0.target
    }

    /// `sent` are the entries that it had confirmed. It drops all others. It opens paused.
    /// `known` is for [`ObjectTarget::open`].
    pub fn open(&self, known: Option<&str>, sent: &[u64]) -> Result<Opened> {
        let shared = &self.0;
        let identity = shared.target.open(known)?;
        let (register, entries) = Register::open(shared.register_path.clone())?;
        *shared.register.lock() = Some(register);
        *shared.state.lock() = State { is_open: true, paused: true, ..State::default() };
        // Any other entry is retrieved again at no loss, but one that is early would start its delay anew.
        let sent: HashSet<_> = sent.iter().filter(|_| !shared.delay.is_zero()).collect();
        let (mut loads, mut kept, mut dropped) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), Vec::new());
        for entry in entries.into_iter().filter(|entry| entry.stage != Stage::Completed) {
            if entry.stage == Stage::PendingApply && sent.contains(&entry.id) && !entry.prompt {
                kept.push(entry.id);
                let place = entry.parcel.map(|parcel| parcel.container).ok_or(entry.times.container_sent);
                loads.entry(place).or_default().push(entry);
            } else {
                dropped.push(entry.id);
            }
        }
        shared.note([], &dropped)?;
        clear_staging(&shared.staging, |id| loads.contains_key(&Ok(id)))?;
        for (place, entries) in loads {
            self.enqueue(entries, place.ok().and_then(|id| Container::find(&shared.staging, id)).unwrap_or_default())?;
        }
        Ok(Opened { identity, kept })
    }

    /// Returns once nothing is being applied.
    pub fn close(&self) {
        let workers = {
            let mut state = self.0.state.lock();
            state.is_open = false;
            std::mem::take(&mut state.workers)
        };
        self.0.changed.notify_all();
        workers.into_iter().for_each(|worker| drop(worker.join()));
        for load in std::mem::take(&mut self.0.state.lock().waiting).into_values() {
            if let Some(container) = Arc::into_inner(load.container).filter(|_| !self.0.delay.is_zero()) {
                container.keep();
            }
        }
        if let Some(Err(error)) = self.0.register.lock().take().map(|mut register| register.close()) {
            tracing::warn!("{error}");
        }
    }

    /// Returns once it has taken effect.
    pub fn set_paused(&self, paused: bool) {
        let mut state = self.0.state.lock();
        state.paused = paused;
        self.0.changed.notify_all();
        self.0.changed.wait_while(&mut state, |state| state.paused && state.applying > 0);
    }

    /// Stores entries in their present states, and drops the `withdrawn`. Returns the time of receipt.
    pub fn receive(&self, entries: &[Entry], withdrawn: &[u64]) -> Result<Timestamp> {
        self.0.note(entries, withdrawn).map(|()| Timestamp::now())
    }

    /// Takes the entries to be applied, and returns the time of confirmation. It waits while too many others do.
    pub fn send(&self, Shipment { mut entries, mut container }: Shipment) -> Result<Timestamp> {
        let shared = &self.0;
        let is_crowded = |state: &mut State| {
            let crowded = state.waiting.keys().nth(MOST_DUE - 1).is_some_and(|(due, _)| *due <= Timestamp::now());
            crowded && state.is_open
        };
        shared.changed.wait_while(&mut shared.state.lock(), is_crowded);
        let has_to_wait = entries.iter().any(|entry| shared.due(entry) > Timestamp::now());
        container.move_to(&shared.staging, has_to_wait)?;
        let now = Timestamp::now();
        entries
            .iter_mut()
            .for_each(|entry| (entry.stage, entry.times.container_sent) = (Stage::PendingApply, Some(now)));
        shared.note(&entries, &[])?;
        let sync = shared.register.lock().as_ref().filter(|_| has_to_wait).map(|register| register.journal.syncer());
        sync.map_or(Ok(()), |sync| sync())?;
        self.enqueue(entries, container).map(|()| now)
    }

    /// The entries that were applied or could not be, as soon as there are any.
    pub fn statuses(&self, patience: Duration) -> Result<Vec<(Entry, Outcome)>> {
        let mut state = self.0.state.lock();
        let is_quiet = |state: &mut State| state.is_open && state.statuses.is_empty() && state.failure.is_none();
        self.0.changed.wait_while_for(&mut state, is_quiet, patience);
        match &state.failure {
            Some(error) if state.statuses.is_empty() => Err(error.clone()),
            _ => Ok(std::mem::take(&mut state.statuses)),
        }
    }
}
