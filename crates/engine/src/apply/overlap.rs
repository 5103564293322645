//! Reading the next batch while one is written.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use afterimage_log::Log;

use super::Session;
use super::lane::Turn;
use super::read::{Bounds, Busy, Filled, LEAST_HEAD_START_BYTES};
use super::select::Members;
use super::trouble::Halt;
use super::write::Resolved;
use crate::batch::Batch;
use crate::copy;

/// Below both of these, a batch is written sooner than a second thread would help.
const LEAST_CHANGES: u64 = 1000;
const LEAST_BYTES: usize = 1 << 20;

pub fn is_worth_overlap(batch: &Batch) -> bool {
    batch.changes() >= LEAST_CHANGES || batch.size_bytes() >= LEAST_BYTES
}

/// Runs both at once. When `write` ends, `read`'s flag is set and the log's readers are woken.
pub fn overlap<W: Send, R>(log: &Log, write: impl FnOnce() -> W + Send, read: impl FnOnce(&AtomicBool) -> R) -> (W, R) {
    let ready = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            let written = write();
            ready.store(true, SeqCst);
            log.wake();
            written
        });
        let read = read(&ready);
        (copy::join(writing), read)
    })
}

impl Session {
    /// Writes `filled`, and meanwhile reads into `next`. That may get a head start if `filled` is alone in its
    /// transaction, and no other transaction of ours is open.
    pub(super) fn write_and_read_on(
        &mut self,
        turn: &mut Turn,
        filled: &Filled,
        bounds: Bounds<'_>,
        next: Batch,
        is_alone: bool,
    ) -> (Result<Vec<Resolved>, Halt>, Result<Arc<Filled>, Halt>) {
        let (plan, entries) = (&self.route.plan, &self.entries);
        let members = Members { lane: turn.lane, entries, plan, behind: &turn.behind };
        let writer = self.head_starts.take_over(&mut self.writer);
        let has_room = is_alone && filled.batch.is_divisible() && self.head_starts.may_start(&*plan.destination);
        let read = |ready: &AtomicBool| {
            let busy = Busy { ready, has_room };
            let next = turn.cursor.fill(next, &mut self.selector, members, bounds, Some(busy)).map(Arc::new)?;
            if busy.can_start(&next.batch, LEAST_HEAD_START_BYTES) && !ready.load(SeqCst) {
                self.head_starts.start(&*plan.destination, filled, &next);
            }
            Ok(next)
        };
        overlap(bounds.log, || writer.write(plan, entries, filled), read)
    }
}
