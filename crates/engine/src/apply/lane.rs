//! One turn of a lane: batches are read and written side by side until there is something else to see to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use afterimage_core::{Durability, Position, Result, TableId};

use super::overlap::is_worth_overlap;
use super::read::{Bounds, Cursor, End, Filled};
use super::select::Members;
use super::trouble::{HOLD_LAPSED, Halt};
use super::write::Resolved;
use super::{Discovery, Session};
use crate::batch::Batch;
use crate::status::State;
use crate::witness::Witness;

/// How long the catch-up lane may keep the main lane waiting.
const CATCH_UP_TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Main,
    CatchUp,
}

/// A lane, for the length of one turn.
pub struct Turn {
    pub lane: Lane,
    /// The catch-up lane's tables, sorted.
    pub behind: Vec<TableId>,
    pub cursor: Cursor,
    began: Instant,
}

impl Session {
    /// False if the lane had nothing to do.
    pub(super) fn turn(&mut self, lane: Lane) -> Result<bool> {
        let waiting = |id: &TableId| lane == Lane::CatchUp && !self.job.as_ref().is_some_and(|job| job.has(*id));
        let behind: Vec<TableId> = self.census.releasing.iter().copied().filter(waiting).collect();
        let cursor = match lane {
            Lane::Main => self.main_cursor()?,
            Lane::CatchUp if behind.is_empty() => return Ok(false),
            Lane::CatchUp => self.catch_up_cursor(&behind)?,
        };
        let Some(cursor) = cursor else { return self.store_entries().map(|()| true) };
        let mut turn = Turn { lane, behind, cursor, began: Instant::now() };
        if lane == Lane::CatchUp {
            self.give_way();
            self.selector.reset();
        }
        let result = self.run_batches(&mut turn);
        match lane {
            Lane::Main => self.cursor = Some(turn.cursor),
            Lane::CatchUp => self.selector.reset(),
        }
        self.head_starts.end();
        match result {
            Ok(Some(busy)) => Ok(busy),
            Ok(None) => self.abandon().map(|()| true),
            Err(halt) => self.recover(halt).map(|()| true),
        }
    }

    /// `None` if the log no longer reaches back to the checkpoint.
    fn main_cursor(&mut self) -> Result<Option<Cursor>> {
        if self.cursor.is_none() {
            self.cursor = self.log.reader(self.checkpoint.position)?.map(Cursor::new);
        }
        if self.cursor.is_none() {
            let in_step: Vec<_> = self.entries.iter().filter(|e| e.copy.is_none()).map(|e| e.source.id).collect();
            self.lose(&in_step, "the destination is at a position that the log no longer holds");
            (self.checkpoint.position, self.discovery, self.job) = (self.log.end(), Discovery::Pending, None);
            (self.checkpoint.witness, self.passed_over) =
                (Witness::start(self.checkpoint.position), Default::default());
        }
        Ok(self.cursor.take())
    }

    /// `None` if the log no longer reaches back to the table that is furthest behind.
    fn catch_up_cursor(&mut self, behind: &[TableId]) -> Result<Option<Cursor>> {
        let positions = behind.iter().filter_map(|&id| Some((self.entries.get(id)?.through, id)));
        let Some((from, furthest)) = positions.min() else { return Ok(None) };
        let reader = self.log.reader(from)?;
        if reader.is_none() {
            self.lose(&[furthest], HOLD_LAPSED);
        }
        Ok(reader.map(Cursor::new))
    }

    /// The lane applies no transaction beyond this.
    pub(super) fn limit(&self, lane: Lane) -> Position {
        let state = if lane == Lane::Main { State::Active } else { State::Releasing };
        let in_lane = |id| self.entries.get(id).is_some_and(|entry| entry.state == state);
        let stops = self.stops.iter().filter(|stop| in_lane(stop.table)).map(|stop| stop.limit());
        let job = self.job.as_ref().map_or(Position::MAX, |job| job.limit());
        let own = match (lane, &self.discovery) {
            (Lane::CatchUp, _) | (_, Discovery::Pending) => self.checkpoint.position,
            // Going on without one table would tear the point.
            _ if self.route.plan.is_merged && self.census.has_failed => self.checkpoint.position,
            (_, Discovery::At(catalog)) => catalog.position.min(job),
            (_, Discovery::Done) => job,
        };
        stops.chain(self.replay_limit).fold(own, Position::min)
    }

    /// Whether to read the next batch while this one is written.
    fn may_go_on(&mut self, turn: &Turn) -> bool {
        let chores = match turn.lane {
            Lane::Main => !self.is_confirmable() && turn.began.elapsed() > CATCH_UP_TURN / 5,
            Lane::CatchUp => turn.began.elapsed() > CATCH_UP_TURN,
        };
        let chores = chores || !self.route.replays.lock().is_empty();
        !chores && self.stops.is_empty() && !self.has_requests() && !self.route.is_interrupted()
    }

    /// Whether there was anything to do, or `None` if the engine stopped in the middle of a transaction.
    fn run_batches(&mut self, turn: &mut Turn) -> Result<Option<bool>, Halt> {
        let (route, log) = (self.route.clone(), self.log.clone());
        let main = turn.lane == Lane::Main;
        let follows_delay = main && self.census.has_copied_tables() && self.replay_limit.is_none();
        let bounds = Bounds {
            log: &log,
            limit: self.limit(turn.lane),
            gate: main.then_some(&route),
            delay: if follows_delay { route.plan.settings.delay } else { Duration::ZERO },
            speculated: self.immediate.open_id(),
        };
        let (mut next, mut busy, mut written) = (None, false, false);
        let mut spent = Batch::default();
        loop {
            let members = Members { lane: turn.lane, entries: &self.entries, plan: &route.plan, behind: &turn.behind };
            let fill = || turn.cursor.fill(Batch::default(), &mut self.selector, members, bounds, None).map(Arc::new);
            let filled = next.take().unwrap_or_else(fill)?;
            let is_large = matches!(filled.end, End::Full | End::Tail) && is_worth_overlap(&filled.batch);
            let resolved = if filled.end == End::Within || (is_large && self.may_go_on(turn)) {
                let is_alone = !written && filled.end != End::Within && bounds.speculated.is_none();
                let (resolved, read) = self.write_and_read_on(turn, &filled, bounds, spent.reuse(), is_alone);
                next = Some(read);
                resolved?
            } else {
                self.head_starts.take_over(&mut self.writer).write(&self.route.plan, &self.entries, &filled)?
            };
            let mut filled = Arc::into_inner(filled).expect("its head start has ended");
            filled.resolved.extend(resolved);
            self.account(&mut filled)?;
            written |= !filled.batch.is_empty();
            if filled.end == End::Within {
                if route.is_interrupted() {
                    return Ok(None);
                }
                spent = filled.batch;
                continue;
            }
            busy |= self.finish(turn, &filled, std::mem::take(&mut written))?;
            match filled.end {
                _ if next.is_some() => self.confirm()?,
                End::Delayed(time) => self.idle = self.idle.min(time),
                End::Definitions if self.limit(turn.lane) == bounds.limit => busy |= self.apply_definitions(turn)?,
                End::Speculated => busy |= self.finish_speculation(turn)?,
                _ => {}
            }
            if next.is_none() {
                // At the log's end there is no more to find, so the session can go straight to its wait.
                return Ok(Some(busy && (filled.end != End::Tail || !self.is_confirmable())));
            }
            spent = filled.batch;
        }
    }

    /// Counts a written batch's changes and conflicts, and records what was skipped before that can commit.
    pub(super) fn account(&mut self, filled: &mut Filled) -> Result<()> {
        if !filled.batch.is_empty() {
            self.route.board.lock().meter.add(filled.batch.changes());
        }
        let mut lines = Vec::new();
        for resolved in filled.resolved.drain(..) {
            match resolved {
                Resolved::Overwritten(id) => self.entries.edit(id, |entry| entry.conflicts.overwritten += 1),
                Resolved::Substituted(id, count) => self.entries.edit(id, |entry| entry.substituted += count),
                Resolved::Skipped(id, place, line) => {
                    self.entries.edit(id, |entry| entry.conflicts.skipped += 1);
                    lines.push((place, line));
                }
            }
        }
        if lines.is_empty() {
            return Ok(());
        }
        self.skipped.add(&self.route.folder.join(format!("skipped.{}.jsonl", self.route.name)), &lines)
    }

    /// Moves the lane's tables to the batch's end, and commits if there is anything to store.
    /// False if nothing moved.
    pub(super) fn finish(&mut self, turn: &Turn, filled: &Filled, written: bool) -> Result<bool> {
        let before = self.checkpoint.position;
        if turn.lane == Lane::Main {
            self.checkpoint.position = before.max(filled.through);
            if let Some((position, time)) = filled.last {
                (self.checkpoint.time, self.checkpoint.witness) = (Some(time), Witness::commit(position, time));
            }
        }
        for &id in &turn.behind {
            let moves = |entry: &crate::entry::Entry| entry.through < filled.through || entry.through >= before;
            if self.entries.get(id).is_some_and(|entry| entry.state == State::Releasing && moves(entry)) {
                self.entries.edit(id, |entry| {
                    entry.through = entry.through.max(filled.through);
                    entry.skips.retain(|skip| skip.position > filled.through);
                    entry.release(before);
                });
            }
        }
        self.hold_at_stops();
        if written || self.entries.staged().next().is_some() {
            return self.commit(Durability::Lazy).map(|()| true);
        }
        if filled.last.is_some() {
            self.undurable_since.get_or_insert_with(Instant::now);
        }
        Ok(self.checkpoint.position > before)
    }
}
