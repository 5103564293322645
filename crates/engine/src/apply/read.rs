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

/// Less than this is written sooner than a head start would help.
pub const LEAST_HEAD_START_BYTES: usize = 4 << 20;
/// A batch that has this much for a head start is cut there, so that two connections share the end of a backlog.
const FULL_HEAD_START_BYTES: usize = BATCH_BYTES / 2;
/// A log that has not grown for so long has given all that it will for now.
const QUIET: Duration = Duration::from_millis(10);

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

/// A destination that is writing the batch before.
#[derive(Clone, Copy)]
pub struct Busy<'a> {
    /// Set when it has.
    pub ready: &'a AtomicBool,
    /// Whether it can take a head start meanwhile.
    pub has_room: bool,
}

impl Busy<'_> {
    /// Whether it would take a head start of this size on the batch.
    pub fn can_start(self, batch: &Batch, bytes: usize) -> bool {
        self.has_room && batch.early_bytes() >= bytes
    }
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

    /// With `busy`, it waits at the log's end until the destination is ready, and then returns as soon as it can.
    /// It returns sooner with a batch that can have a head start.
    pub fn fill(
        &mut self,
        batch: Batch,
        selector: &mut Selector,
        members: Members<'_>,
        bounds: Bounds<'_>,
        busy: Option<Busy<'_>>,
    ) -> Result<Filled, Halt> {
        let mut filled = Filled { batch, ..Filled::default() };
        let is_ready = || busy.is_some_and(|busy| busy.ready.load(SeqCst));
        let can_start = |batch: &Batch, bytes| busy.is_some_and(|busy| busy.can_start(batch, bytes));
        let (mut next, full_bytes) = (None, batch_bytes(members.plan));
        filled.end = loop {
            let resumed = self.within.is_some();
            let seen = bounds.log.version();
            let Some(transaction) = self.reader.peek()? else {
                if busy.is_none() || is_ready() {
                    break End::Tail;
                }
                let can_start = can_start(&filled.batch, LEAST_HEAD_START_BYTES);
                bounds.log.wait(seen, if can_start { QUIET } else { Duration::from_secs(1) });
                if can_start && bounds.log.version() == seen {
                    break End::Tail;
                }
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
            if resumed
                || filled.batch.size_bytes() >= full_bytes
                || is_ready()
                || can_start(&filled.batch, FULL_HEAD_START_BYTES)
            {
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
