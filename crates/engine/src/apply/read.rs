//! Reading the log into batches.
//!
//! A batch is whatever whole transactions are there when the destination is ready for more, so there is no timer
//! to tune. Only a transaction too large for memory ends a batch midway, and such a batch is never committed by itself.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use afterimage_core::{Position, Timestamp};
use afterimage_log::{Log, PartsId, Reader, Transaction};

use super::select::{Members, Selector};
use super::trouble::Halt;
use super::write::Resolved;
use crate::batch::{Batch, Place};
use crate::plan::Plan;
use crate::route::Route;

/// Two batches are in memory at once: one is written while the next is read.
pub const BATCH_BYTES: usize = 48 << 20;

pub fn batch_bytes(plan: &Plan) -> usize {
    if plan.is_stream() { crate::stream::BATCH_BYTES } else { BATCH_BYTES }
}

pub struct Cursor {
    pub reader: Reader,
    /// The next record, while a transaction is partly read.
    within: Option<Place>,
}

/// Why a batch ends where it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum End {
    /// In the middle of a transaction.
    Within,
    /// It is large enough, or the destination is ready for it.
    Full,
    #[default]
    Tail,
    Limit,
    /// The next transaction is not due for this long.
    Delayed(Duration),
    /// The next transaction changes definitions.
    Definitions,
    /// The next transaction is the one that was begun while it was still open.
    Speculated,
}

#[derive(Default)]
pub struct Filled {
    pub batch: Batch,
    pub resolved: Vec<Resolved>,
    /// With this batch, every transaction through here is whole.
    pub through: Position,
    /// The last transaction that it has a part of.
    pub last: Option<(Position, Timestamp)>,
    pub end: End,
}

#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    pub log: &'a Log,
    pub limit: Position,
    /// A route whose gate is a further limit. It is read anew for each transaction.
    pub gate: Option<&'a Route>,
    pub delay: Duration,
    pub speculated: Option<PartsId>,
}

impl Bounds<'_> {
    pub fn limit(&self) -> Position {
        self.gate.map_or(self.limit, |route| route.gate().min(self.limit))
    }

    fn stops(&self, next: &Transaction) -> Option<End> {
        if next.commit.position > self.limit() {
            return Some(End::Limit);
        }
        if !self.delay.is_zero() {
            let age = Duration::from_micros(Timestamp::now().0.saturating_sub(next.commit.time.0).max(0) as u64);
            if age < self.delay {
                return Some(End::Delayed(self.delay - age));
            }
        }
        if next.has_definitions {
            return Some(End::Definitions);
        }
        (next.parts.is_some() && next.parts == self.speculated).then_some(End::Speculated)
    }
}

impl Cursor {
    pub fn new(reader: Reader) -> Self {
        Self { reader, within: None }
    }

    /// With `ready`, it waits at the log's end until that is set, and then returns as soon as it can.
    pub fn fill(
        &mut self,
        batch: Batch,
        selector: &mut Selector,
        members: Members<'_>,
        bounds: Bounds<'_>,
        ready: Option<&AtomicBool>,
    ) -> Result<Filled, Halt> {
        let mut filled = Filled { batch, ..Filled::default() };
        let is_ready = || ready.is_some_and(|ready| ready.load(SeqCst));
        let (mut next, full_bytes) = (None, batch_bytes(members.plan));
        filled.end = loop {
            let resumed = self.within.is_some();
            let seen = bounds.log.version();
            let Some(transaction) = self.reader.peek()? else {
                if ready.is_none() || is_ready() {
                    break End::Tail;
                }
                bounds.log.wait(seen, Duration::from_secs(1));
                continue;
            };
            let position = transaction.commit.position;
            if !resumed && let Some(end) = bounds.stops(&transaction) {
                next = Some(position);
                break end;
            }
            filled.last = Some((position, transaction.commit.time));
            if !resumed {
                selector.begin(transaction.commit);
            }
            // A transaction may take a batch a little past its size before it is split.
            if !self.read_transaction(position, selector, members, &mut filled, full_bytes + full_bytes / 12)? {
                break End::Within;
            }
            // A split transaction commits as soon as it ends, or a run of them would never commit.
            if resumed || filled.batch.size_bytes() >= full_bytes || is_ready() {
                break End::Full;
            }
        };
        let passed = next.filter(|_| filled.end == End::Limit).map_or(self.reader.through(), Position::previous);
        let whole = filled.last.filter(|_| filled.end != End::Within).map(|(position, _)| position);
        filled.through = passed.min(bounds.limit()).max(whole.unwrap_or_default());
        filled.batch.seal(members.plan.destination.dialect());
        Ok(filled)
    }

    /// False if the batch filled up first.
    fn read_transaction(
        &mut self,
        position: Position,
        selector: &mut Selector,
        members: Members<'_>,
        filled: &mut Filled,
        split_bytes: usize,
    ) -> Result<bool, Halt> {
        let mut place = self.within.take().unwrap_or(Place { position, ordinal: 0 });
        while let Some(record) = self.reader.next_record()? {
            selector.add(members, record, place, filled)?;
            place.ordinal += 1;
            if filled.batch.size_bytes() >= split_bytes {
                self.within = Some(place);
                return Ok(false);
            }
        }
        Ok(true)
    }
}
