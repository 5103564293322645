//! `commit = "immediate"`: starting on a large transaction while it is still open at the source.
//!
//! It is written in a second target transaction, while committed work goes on in the first. No database can see that
//! the two wait for each other through us, so both are impatient. On any doubt the open one gives way: it is rolled
//! back, and applied after its commit like any other. No table is ever held for it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use afterimage_core::{Position, Record, Result, Writer};
use afterimage_log::{PartReader, PartsId};

use super::Session;
use super::lane::{Lane, Turn};
use super::overlap::overlap;
use super::read::{BATCH_BYTES, End, Filled};
use super::select::{Members, Selector};
use super::trouble::Halt;
use super::write::write;
use crate::batch::{Batch, Part, Place};
use crate::settings::CommitMode;

/// A smaller transaction is applied sooner than a second connection is made.
const LEAST_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Immediate {
    open: Option<Speculation>,
    /// The open transactions that have had their one try.
    tried: Vec<PartsId>,
}

struct Speculation {
    id: PartsId,
    parts: PartReader,
    writer: Box<dyn Writer>,
    /// Of the entries that chose its tables.
    revision: u64,
    changes: u64,
    /// What was read while the last batch was written. It is sealed if it is full.
    next: Filled,
    /// The last batch, for its memory.
    spent: Batch,
}

impl Immediate {
    pub fn open_id(&self) -> Option<PartsId> {
        self.open.as_ref().map(|open| open.id)
    }
}

impl Session {
    /// Rolls the open transaction back, by closing its connection. False if there was none.
    pub(super) fn give_way(&mut self) -> bool {
        let had = self.immediate.open.take().is_some();
        if had {
            tracing::debug!("destination {}: an open transaction gave way", self.route.name);
            // If the connection is lost, its next use says so.
            let mut writer = self.writer.lock();
            drop(writer.roll_back().and_then(|()| writer.set_impatient(false)));
        }
        had
    }

    /// Writes what has arrived of an open transaction. Called when the main lane has nothing to do.
    pub(super) fn speculate(&mut self) -> Result<bool> {
        let plan = &self.route.plan;
        if plan.settings.commit == CommitMode::Delayed
            || !plan.settings.delay.is_zero()
            || !plan.destination.concurrent()
        {
            return Ok(false);
        }
        let open = self.log.open_transactions();
        self.immediate.tried.retain(|id| open.iter().any(|transaction| transaction.id == *id));
        let Some(current) = &self.immediate.open else {
            let fits = |t: &&afterimage_log::OpenTransaction| {
                t.bytes >= LEAST_BYTES && !t.voided && !self.immediate.tried.contains(&t.id)
            };
            let Some(chosen) = open.iter().find(fits).filter(|_| self.is_confirmable()) else { return Ok(false) };
            self.immediate.tried.push(chosen.id);
            let Ok(mut writer) = plan.destination.writer() else { return Ok(false) };
            writer.set_impatient(true)?;
            self.writer.lock().set_impatient(true)?;
            let (parts, revision) = (self.log.follow(chosen.id)?, self.entries.revision());
            let (next, spent) = Default::default();
            self.immediate.open = Some(Speculation { id: chosen.id, parts, writer, revision, changes: 0, next, spent });
            return Ok(true);
        };
        match open.iter().find(|transaction| transaction.id == current.id) {
            Some(transaction) if !transaction.voided => {
                Ok(self.write_parts(self.checkpoint.position).unwrap_or_else(|| self.give_way()))
            }
            // It may have committed since the main lane last looked.
            None if self.log.end() > self.checkpoint.position && self.route.gate() == Position::MAX => Ok(true),
            _ => Ok(self.give_way()),
        }
    }

    /// One batch, of the parts that follow no commit beyond `applied`.
    /// False if there was nothing new, and `None` if the transaction has to give way.
    fn write_parts(&mut self, applied: Position) -> Option<bool> {
        let open = self.immediate.open.as_mut().filter(|open| open.revision == self.entries.revision())?;
        let members = Members { lane: Lane::Main, entries: &self.entries, plan: &self.route.plan, behind: &[] };
        let (mut filled, spent) = (std::mem::take(&mut open.next), std::mem::take(&mut open.spent));
        if filled.end != End::Full {
            read_parts(&mut open.parts, applied, &mut self.selector, members, &mut filled)?;
        }
        if filled.batch.is_empty() {
            return Some(false);
        }
        if filled.end != End::Full {
            filled.batch.seal(members.plan.destination.dialect());
        }
        open.changes += filled.batch.changes();
        open.next.batch = spent.reuse();
        let write = || write(&mut *open.writer, members.plan, members.entries, &filled, Part::Whole);
        let (resolved, read) = overlap(&self.log, write, |ready| {
            loop {
                let (seen, is_ready) = (self.log.version(), ready.load(SeqCst));
                read_parts(&mut open.parts, applied, &mut self.selector, members, &mut open.next)?;
                if is_ready || open.next.end == End::Full {
                    return Some(());
                }
                self.log.wait(seen, Duration::from_secs(1));
            }
        });
        open.spent = filled.batch;
        read.and(resolved.ok())?.is_empty().then_some(true)
    }

    /// The cursor is at the open transaction's commit: writes the rest, and commits it with the checkpoint.
    pub(super) fn finish_speculation(&mut self, turn: &mut Turn) -> Result<bool, Halt> {
        let Some(transaction) = turn.cursor.reader.peek()? else { return Ok(false) };
        let mut more = (!transaction.voided).then_some(true);
        while more == Some(true) && !self.route.is_interrupted() {
            more = self.write_parts(Position::MAX);
        }
        let Some(open) = self.immediate.open.take_if(|_| more == Some(false)) else { return Ok(self.give_way()) };
        *self.writer.lock() = open.writer;
        self.route.board.lock().meter.add(open.changes);
        turn.cursor.reader.skip()?;
        let (position, time) = (transaction.commit.position, transaction.commit.time);
        self.finish(turn, &Filled { through: position, last: Some((position, time)), ..Default::default() }, true)?;
        Ok(self.writer.lock().set_impatient(false).map(|()| true)?)
    }
}

/// Adds the parts that have arrived, and seals a batch that is full. `None` if the transaction has to give way.
fn read_parts(
    parts: &mut PartReader,
    applied: Position,
    selector: &mut Selector,
    members: Members<'_>,
    filled: &mut Filled,
) -> Option<()> {
    let place = Place { position: Position::MAX, ordinal: 0 };
    while filled.batch.size_bytes() < BATCH_BYTES {
        match parts.next_record(applied).ok()? {
            Some(Record::Alter(_) | Record::Object(_) | Record::Truncate(_) | Record::Mark(_)) => return None,
            Some(record) => selector.add(members, record, place, filled).ok()?,
            None => return Some(()),
        }
    }
    filled.end = End::Full;
    filled.batch.seal(members.plan.destination.dialect());
    Some(())
}
