//! What the state folder remembers of a route, and whether the route is paused because of it.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use afterimage_core::{Error, Position, Result};
use serde::{Deserialize, Serialize};

use super::Route;
use crate::apply::Command;
use crate::files;
use crate::retry::Health;

/// How far a cutover has come, once it has ended apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cutover {
    /// The source may refuse writes, and the destination may not take them yet.
    Sealed,
    Done,
}

/// It is kept in the state folder, since the destination may be down or restored.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Memory {
    paused: bool,
    /// The pause is for a backup that may be half loaded, so the destination is not even claimed.
    #[serde(default)]
    restoring: bool,
    #[serde(default)]
    cutover: Option<Cutover>,
    /// The first session's checkpoint is known to have been durable at or after this.
    durable: Option<Position>,
    #[serde(skip)]
    saved: Option<Instant>,
}

impl Memory {
    pub(super) fn load(folder: &Path, source: &str, destination: &str) -> Result<Self> {
        Ok(files::load(&Route::memory_file(folder, source, destination))?.unwrap_or_default())
    }
}

impl Route {
    pub fn memory_file(folder: &Path, source: &str, destination: &str) -> PathBuf {
        folder.join(format!("route.{source}.{destination}.json"))
    }

    /// From the state folder alone: whether the destination is paused, and whether it has ever been reached.
    pub fn recall(folder: &Path, source: &str, destination: &str) -> Result<(bool, bool)> {
        Memory::load(folder, source, destination).map(|memory| (memory.paused, memory.durable.is_some()))
    }

    /// Makes a destination that has never been reached start out paused.
    pub fn pause_new(folder: &Path, source: &str, destination: &str) -> Result<()> {
        files::make_folder(folder)?;
        let memory = Memory { paused: true, ..Memory::load(folder, source, destination)? };
        files::save(&Self::memory_file(folder, source, destination), &memory)
    }

    fn remember(&self, edit: impl FnOnce(&mut Memory)) -> Result<()> {
        let mut memory = self.memory.lock();
        edit(&mut memory);
        memory.saved = Some(Instant::now());
        files::save(&Self::memory_file(&self.folder, &self.feed.name, &self.name), &*memory)
    }

    /// `None` if the destination has never been reached.
    pub fn remembered(&self) -> Option<Position> {
        self.memory.lock().durable
    }

    /// It only serves to notice a restored destination, so it is saved seldom unless `now` is set.
    pub fn note_durable(&self, position: Position, now: bool) -> Result<()> {
        let Memory { durable, saved, .. } = *self.memory.lock();
        let due = now || saved.is_none_or(|saved| saved.elapsed() > Duration::from_secs(60));
        if due && durable != Some(position) { self.remember(|memory| memory.durable = Some(position)) } else { Ok(()) }
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(SeqCst)
    }

    /// Returns once every connected session has taken notice.
    pub fn set_paused(&self, paused: bool) -> Result<()> {
        self.refuse_after_cutover()?;
        let ends_restore = !paused && self.memory.lock().restoring;
        self.remember(|memory| (memory.paused, memory.restoring) = (paused, paused && memory.restoring))?;
        if ends_restore {
            let spares = self.spare_routes();
            let healths = spares.iter().map(|spare| &spare.health).chain([&self.health]);
            healths.filter(|health| !health.has_ended()).for_each(Health::working);
        }
        self.notice_pause();
        Ok(())
    }

    /// A dump comes in a table at a time, so what we applied before its end could be written over.
    /// Called by a session, which is therefore not waited for, and ends with the error that this gives.
    pub fn pause_for_restore(&self) -> Result<()> {
        let leader = self.leader.upgrade();
        let route = leader.as_deref().unwrap_or(self);
        route.remember(|memory| (memory.paused, memory.restoring) = (true, true))?;
        route.note_flags();
        route.feed.wake_readers();
        route.refuse_while_restoring()
    }

    pub(super) fn refuse_while_restoring(&self) -> Result<()> {
        let leader = self.leader.upgrade();
        let route = leader.as_deref().unwrap_or(self);
        if !route.memory.lock().restoring {
            return Ok(());
        }
        Err(Error::transient("it is paused, since it has gone back, as when a dump is being loaded")
            .with_remedy(format!("when it is whole again, run `afterimage resume {}`", route.name)))
    }

    pub fn cutover(&self) -> Option<Cutover> {
        self.leader.upgrade().map_or_else(|| self.memory.lock().cutover, |leader| leader.cutover())
    }

    /// From the first stage on, the route is paused for good, and keeps nothing in the log.
    pub fn set_cutover(&self, stage: Option<Cutover>) -> Result<()> {
        self.remember(|memory| memory.cutover = stage)?;
        files::sync_folder(&self.folder)?;
        self.notice_pause();
        Ok(())
    }

    pub fn refuse_after_cutover(&self) -> Result<()> {
        let name = &self.name;
        match self.cutover() {
            None => Ok(()),
            Some(Cutover::Sealed) => {
                Err(Error::fatal(format!("a cutover to {name} has not ended, and the source may refuse writes"))
                    .with_remedy("unless it is still running, run `afterimage cutover --undo`"))
            }
            Some(Cutover::Done) => {
                Err(Error::fatal(format!("{name} has taken over, and nothing more is applied there")).with_remedy(
                    "end the replication with `afterimage teardown`, or go back with `afterimage cutover --undo`",
                ))
            }
        }
    }

    pub fn is_written(&self) -> bool {
        self.is_written.load(SeqCst)
    }

    /// Only while it has no sessions.
    pub fn set_written(&self, is_written: bool) {
        self.is_written.store(is_written, SeqCst);
        self.note_flags();
    }

    /// A spare is paused with its destination, or by itself.
    pub(super) fn note_flags(&self) {
        let is_idle = self.cutover().is_some() || !self.is_written();
        let with_leader = self.leader.upgrade().is_some_and(|leader| leader.memory.lock().paused);
        let by_itself = self.memory.lock().paused;
        self.paused.store(is_idle || with_leader || by_itself, SeqCst);
        self.board.lock().is_idle = is_idle;
    }

    fn notice_pause(&self) {
        self.note_flags();
        self.spare_routes().iter().for_each(|spare| spare.notice_pause());
        let sessions = self.board.lock().inboxes.len();
        // A session that is gone applies nothing, and reads the flag when it is back.
        (0..sessions).for_each(|session| drop(self.ask(session, Command::Notice, Vec::new())));
        self.doubt();
        self.feed.signals.event();
    }
}
