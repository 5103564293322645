//! A session's commits: when they are made durable, what each requires of the destination, and who is told.

use std::time::{Duration, Instant};

use afterimage_core::{Durability, Position, Result, WENT_BACK};

use super::census::Census;
use super::{IDLE, Session};
use crate::entry::{self, Checkpoint, Entry};

/// How long lazy commits may stay off the destination's disk, and so keep their segments in the log.
const DURABLE_EVERY: Duration = Duration::from_secs(5);

pub struct LastCommit {
    pub position: Position,
    /// Its checkpoint, which the destination must still have for the next commit to follow on from it.
    text: String,
    /// The route has been paused since, so the destination may have been restored in good order.
    pub is_before_pause: bool,
}

impl LastCommit {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self { position: checkpoint.position, text: entry::encode(checkpoint), is_before_pause: false }
    }
}

impl Session {
    /// Makes the work so far durable when someone waits for that, and publishes it.
    pub(super) fn confirm(&mut self) -> Result<()> {
        if !self.route.is_paused() && self.route.board.lock().doubted.contains(&self.number) {
            self.commit(Durability::Lazy)?;
        }
        if let Some(since) = self.undurable_since {
            let wanted = self.route.wanted();
            let awaited = wanted > self.progress.confirmed && wanted <= Some(self.checkpoint.position);
            if (awaited && self.is_confirmable()) || self.log.is_full() || since.elapsed() >= DURABLE_EVERY {
                return self.commit(Durability::Durable);
            }
        }
        self.publish();
        Ok(())
    }

    /// So that a server that has restarted, perhaps from a backup, is noticed even with nothing to apply.
    pub(super) fn ping(&mut self) -> Result<()> {
        if self.heard.elapsed() >= IDLE && !self.route.is_paused() {
            self.writer.lock().ping()?;
            self.heard = Instant::now();
        }
        Ok(())
    }

    pub(super) fn is_confirmable(&self) -> bool {
        self.is_in_step() && self.unsettled_since.is_none()
    }

    pub(super) fn store_entries(&mut self) -> Result<()> {
        if self.entries.staged().next().is_some() { self.commit(Durability::Lazy) } else { Ok(()) }
    }

    pub(super) fn make_durable(&mut self) -> Result<()> {
        if self.undurable_since.is_some() { self.commit(Durability::Durable) } else { Ok(()) }
    }

    /// Commits the writer's transaction with the checkpoint and the edited entries.
    pub(super) fn commit(&mut self, durability: Durability) -> Result<()> {
        let entries = self.entries.staged().map(|(id, entry)| (Entry::key(id), entry.map(Entry::encode)));
        self.checkpoint.commits += 1;
        let (key, this) = (Checkpoint::key(self.number), LastCommit::new(&self.checkpoint));
        let store = Vec::from_iter(entries.chain([(key.clone(), Some(this.text.clone()))]));
        afterimage_core::failpoint("batch-written");
        let committed = self.writer.lock().commit(Some((&key, &self.last_commit.text)), &store, durability);
        if committed.as_ref().is_err_and(|error| error.code() == Some(WENT_BACK)) && !self.last_commit.is_before_pause {
            self.route.pause_for_restore()?;
        }
        committed?;
        afterimage_core::failpoint("batch-committed");
        (self.last_commit, self.heard) = (this, Instant::now());
        self.route.board.lock().doubted.remove(&self.number);
        self.undurable_since = self.undurable_since.or(Some(Instant::now())).filter(|_| durability == Durability::Lazy);
        if self.entries.staged().next().is_some() {
            self.census = Census::new(&self.entries);
            self.unsettled_since.get_or_insert_with(Instant::now);
        }
        self.publish();
        self.entries.commit();
        if durability == Durability::Durable && self.number == 0 && self.route.wanted() != self.progress.confirmed {
            self.route.note_durable(self.last_commit.position, false)?;
        }
        Ok(())
    }

    pub(super) fn publish(&mut self) {
        let needed = [Some(self.last_commit.position), self.census.releasing_from, self.copy_from];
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
