//! A route: one destination as fed by one source.
//!
//! Whatever goes wrong, a route starts over from what the destination has stored, under a new fence. So no other
//! part of apply has to know whether a commit that lost its connection took effect.

mod memory;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use afterimage_core::{Error, ForeignKey, Position, Result, Table, TableId};
use afterimage_log::Log;
use parking_lot::Mutex;

pub use self::memory::Cutover;
use self::memory::Memory;
use crate::activity::{Definitions, Ids, activity_folder};
use crate::apply::{Command, Request, Session};
use crate::feed::Feed;
use crate::generation::spares::Spares;
use crate::plan::Plan;
use crate::points::Group;
use crate::progress::Board;
use crate::replay::Leg;
use crate::retry::Health;
use crate::start;

/// What the routes into one destination share.
#[derive(Default)]
pub struct Site {
    pub boards: Vec<Arc<Mutex<Board>>>,
    /// Held to take over target tables, and to create or settle definitions outside apply's transactions.
    pub schema: Mutex<()>,
}

pub struct Route {
    /// The destination's.
    pub name: String,
    pub feed: Arc<Feed>,
    pub plan: Plan,
    /// The source as what it really is, if the plan is merged.
    pub group: OnceLock<Arc<Group>>,
    pub site: Arc<Site>,
    pub board: Arc<Mutex<Board>>,
    pub health: Health,
    pub folder: PathBuf,
    pub definitions: Definitions,
    /// The sessions apply no transaction beyond this position. Verify sets it.
    gate: AtomicU64,
    pub verifying: Mutex<()>,
    /// Each session does its share of these before any more live changes.
    pub replays: Mutex<Vec<Arc<Leg>>>,
    /// Someone waits for the sessions to confirm this position.
    wanted: Mutex<Option<Position>>,
    paused: AtomicBool,
    /// The sessions are to end, as when one of them has.
    restarting: AtomicBool,
    memory: Mutex<Memory>,
    pub spares: Spares,
    /// For a spare: the route of the current generation.
    leader: Weak<Route>,
    /// False if the configuration names another generation.
    is_written: AtomicBool,
    /// Held while sessions run, or by whoever keeps them from it.
    running: Mutex<()>,
    halting: AtomicBool,
    retired: AtomicBool,
    ids: Ids,
}

/// While it lasts, a route has no sessions. Afterwards it starts over from what the destination has stored.
pub struct Halt<'a> {
    route: &'a Route,
    _running: parking_lot::MutexGuard<'a, ()>,
}

impl Drop for Halt<'_> {
    fn drop(&mut self) {
        self.route.halting.store(false, SeqCst);
        self.route.feed.signals.event();
    }
}

impl Route {
    pub fn new(
        name: &str,
        feed: Arc<Feed>,
        plan: Plan,
        site: Arc<Site>,
        board: Arc<Mutex<Board>>,
        folder: &Path,
        ids: &Ids,
    ) -> Result<Self> {
        let route = Self {
            name: name.into(),
            health: Health::new(format!("destination {name}")),
            folder: folder.into(),
            definitions: Definitions::open(&activity_folder(folder, &feed.name, name), ids)?,
            gate: u64::MAX.into(),
            group: OnceLock::new(),
            verifying: Mutex::default(),
            replays: Mutex::default(),
            wanted: Mutex::default(),
            paused: false.into(),
            restarting: false.into(),
            memory: Memory::load(folder, &feed.name, name)?.into(),
            spares: Spares::default(),
            leader: Weak::new(),
            is_written: true.into(),
            running: Mutex::default(),
            halting: false.into(),
            retired: false.into(),
            ids: ids.clone(),
            feed,
            plan,
            site,
            board,
        };
        route.note_flags();
        route.refuse_after_cutover().unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(route)
    }

    /// A route for one of this destination's spares.
    pub fn follower(self: &Arc<Self>, name: &str, plan: Plan) -> Result<Self> {
        let board = Arc::<Mutex<Board>>::default();
        let site = Arc::new(Site { boards: vec![board.clone()], ..Site::default() });
        let route = Self::new(name, self.feed.clone(), plan, site, board, &self.folder, &self.ids)?;
        Ok(Self { leader: Arc::downgrade(self), ..route })
    }

    /// Whether the current generation has yet to make the types and functions that a spare needs at this position.
    pub fn awaits_leader(&self, position: Position) -> bool {
        let leader = self.leader.upgrade().filter(|leader| leader.is_written());
        leader.is_some_and(|leader| leader.board.lock().sessions.first().is_none_or(|first| first.applied < position))
    }

    /// A spare starts only once the current generation's route has.
    pub fn leader_failure(&self, patience: Option<Duration>) -> Option<Error> {
        self.leader.upgrade().filter(|leader| leader.started_spares().is_empty())?.health.failure(patience)
    }

    /// The tables that the destination has, each as it is at the source and there.
    pub fn placed_tables(&self) -> Vec<(Arc<Table>, Arc<Table>)> {
        let board = self.board.lock();
        board.tables.values().filter_map(|entry| Some((entry.source.clone(), entry.target.clone()?))).collect()
    }

    pub fn gate(&self) -> Position {
        Position(self.gate.load(SeqCst))
    }

    pub fn set_gate(&self, position: Position) {
        self.gate.store(position.0, SeqCst);
        self.feed.wake_readers();
    }

    pub fn wanted(&self) -> Option<Position> {
        *self.wanted.lock()
    }

    pub fn want(&self, position: Position) {
        let mut wanted = self.wanted.lock();
        *wanted = Some(position).max(*wanted);
        // What could not be settled gets another try, since its cause may have been mended.
        let board = self.board.lock();
        if !board.unsettled.is_empty() {
            board.inboxes.iter().take(1).for_each(|inbox| drop(inbox.send(Request::settle())));
        }
        self.feed.wake_readers();
    }

    /// With nothing to apply, a session would not notice that the destination was restored.
    pub fn doubt(&self) {
        if self.plan.relay().is_none() {
            let mut board = self.board.lock();
            board.doubted = (0..board.sessions.len()).collect();
        }
        self.feed.wake_readers();
    }

    /// Ends the sessions. The tables are then dealt to new ones.
    pub fn start_over(&self) {
        self.restarting.store(true, SeqCst);
        self.feed.wake_readers();
    }

    pub fn is_interrupted(&self) -> bool {
        self.restarting.load(SeqCst) || self.halting.load(SeqCst) || self.is_over()
    }

    fn is_over(&self) -> bool {
        self.is_retired() || self.feed.signals.is_stopping()
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(SeqCst)
    }

    /// Returns once the sessions have ended, with their work durable.
    pub fn halt(&self) -> Halt<'_> {
        self.halting.store(true, SeqCst);
        self.feed.wake_readers();
        Halt { route: self, _running: self.running.lock() }
    }

    /// Halts it for good.
    pub fn retire(&self) {
        self.retired.store(true, SeqCst);
        drop(self.halt());
        self.definitions.close();
    }

    /// Has capture go on to a position, however full the log is, and waits for that.
    pub fn await_logged(&self, log: &Log, position: Position) -> Result<()> {
        self.feed.demand(position);
        loop {
            let seen = log.version();
            if log.end() >= position {
                return Ok(());
            }
            if self.is_interrupted() {
                return Err(Error::transient("stopped while waiting for capture"));
            }
            log.wait(seen, Duration::from_secs(1));
        }
    }

    /// The session that has this table. One that is new goes to the parent that cascades to it, or where it is assigned,
    /// or else to the first.
    pub fn owner(&self, table: &Table) -> usize {
        let Board { owners, tables, .. } = &mut *self.board.lock();
        *owners.entry(table.id).or_insert_with(|| {
            let parent_of = |key: &ForeignKey| tables.values().find(|entry| key.acts_from(&entry.source.name));
            let parent = table.foreign_keys.iter().filter(|key| key.acts()).find_map(parent_of);
            parent.map(|entry| entry.session).or_else(|| self.plan.assigned_session(table)).unwrap_or(0)
        })
    }

    /// Has a session carry out a command, and waits until it is stored.
    pub fn ask(&self, session: usize, command: Command, tables: Vec<TableId>) -> Result<()> {
        let (reply, answer) = mpsc::channel();
        let inbox = self.board.lock().inboxes.get(session).cloned();
        inbox.map(|inbox| inbox.send(Request { command, tables, reply }));
        self.feed.wake_readers();
        answer.recv().unwrap_or_else(|_| Err(self.unreachable()))
    }

    pub fn unreachable(&self) -> Error {
        let why = self.health.error().map_or(String::new(), |error| format!(": {}", error.cause()));
        Error::transient(format!("destination {} is not connected{why}", self.name))
            .with_remedy("try again when `afterimage status` shows no error for it")
    }

    pub fn run(self: &Arc<Self>) {
        let signals = &self.feed.signals;
        self.health.keep_trying(signals, || {
            loop {
                // A restore is waited out here, once the route's health says so.
                let is_restoring = || self.health.error().is_some() && self.refuse_while_restoring().is_err();
                let is_kept_out = || self.halting.load(SeqCst) || is_restoring();
                signals.events.until(None, || (!is_kept_out() || self.is_over()).then_some(()));
                let _running = self.running.lock();
                if self.is_over() {
                    return Ok(());
                }
                self.refuse_while_restoring()?;
                self.run_sessions()?;
            }
        });
    }

    fn run_sessions(self: &Arc<Self>) -> Result<()> {
        self.restarting.store(false, SeqCst);
        if let Some(relay) = self.plan.relay() {
            return crate::relay::run(self, relay);
        }
        let sessions = start::sessions(self)?;
        self.health.working();
        self.feed.signals.event();
        let run = |session: Session| {
            let result = session.run();
            self.start_over();
            result
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = sessions.into_iter().map(|session| scope.spawn(move || run(session))).collect();
            threads.into_iter().try_for_each(crate::copy::join)
        })
    }
}
