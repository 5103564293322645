//! Decides how the source's log is read. No I/O and no clock.
//!
//! The walsender shows a commit at once, but pays for a packet with every message. A peek is several times faster,
//! but builds its whole result before it sends any, and starts again from the slot's restart point. So a backlog is
//! peeked at in chunks: a small one first, to give apply work, then ever larger ones, to bound what is read twice.

use std::time::Duration;

use afterimage_core::Position;

/// With less WAL than this to go, the walsender is started.
const BEHIND_BYTES: u64 = 4 << 20;
/// With more than this to go, a running walsender is given up.
const FALLEN_BEHIND_BYTES: u64 = 48 << 20;
const FIRST_CHUNK_BYTES: u64 = 4 << 20;
const GROWTH_PERCENT: u64 = 250;
/// A larger chunk leaves apply waiting and the server holding much, which pays only in a long backlog.
const USUAL_CHUNK_BYTES: u64 = 64 << 20;
/// Beyond that, a chunk has this share of all before it.
const SHARE_PERCENT: u64 = 75;
const LARGEST_CHUNK_BYTES: u64 = 1 << 30;
/// In a long backlog the slot is moved in steps of this size, since each reads the WAL again from its restart point.
pub const ACKNOWLEDGE_BYTES: u64 = 2 << 30;

/// The server's memory for the open transactions in a peek. The rest goes to its disk.
pub const PEEK_MEMORY: &str = "64MB";
/// The most that a walsender gathers of an open transaction before it sends that on, and apply can start on it.
pub const STREAM_MEMORY: &str = "8MB";

/// A walsender that sends a commit this long after it happened is read in bulk.
pub const LATE: Duration = Duration::from_millis(50);
/// The wait between bulk reads, in which the server's messages pile up into large packets.
pub const BULK_PAUSE: Duration = Duration::from_millis(25);
/// Messages of this mean size fill packets by themselves, so neither a pause nor a peek gains anything.
pub const LARGE_MESSAGE_BYTES: usize = 4 << 10;
/// Small messages pile up only behind a full receive buffer. One this small would throttle any link but a local one.
pub const LOCAL_RECEIVE_BYTES: usize = 128 << 10;

/// WAL that holds nothing for us is recorded only in steps of this size. Recording it can make a destination on the
/// same server write a checkpoint, which is WAL again.
pub const IDLE_STEP_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Stream,
    /// Peek at the WAL through this position.
    Peek(Position),
    /// Peek at all the WAL that there is.
    PeekRest,
}

/// How many records a peek gave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Yield {
    pub finished: u64,
    /// Of transactions that were still open at its end. The next read gets them all again.
    pub unfinished: u64,
    pub has_large_messages: bool,
}

#[derive(Debug)]
pub struct Pacer {
    chunk_bytes: u64,
    /// Of this backlog.
    peeked_bytes: u64,
    /// No peek starts before this position.
    peek_from: Position,
}

impl Default for Pacer {
    fn default() -> Self {
        Self { chunk_bytes: FIRST_CHUNK_BYTES, peeked_bytes: 0, peek_from: Position(0) }
    }
}

impl Pacer {
    /// `end` is where the source's WAL ends now.
    pub fn choose(&mut self, position: Position, end: Position) -> Way {
        let behind = end.0.saturating_sub(position.0);
        if behind < BEHIND_BYTES {
            *self = Self::default();
            Way::Stream
        } else if !self.may_peek(position) {
            Way::Stream
        } else if behind <= self.chunk_bytes + BEHIND_BYTES.max(self.chunk_bytes / 4) {
            Way::PeekRest
        } else {
            let upto = position.0 + self.chunk_bytes;
            self.peeked_bytes += self.chunk_bytes;
            let most = (self.peeked_bytes * SHARE_PERCENT / 100).clamp(USUAL_CHUNK_BYTES, LARGEST_CHUNK_BYTES);
            self.chunk_bytes = (self.chunk_bytes * GROWTH_PERCENT / 100).min(most);
            Way::Peek(Position(upto))
        }
    }

    pub fn may_peek(&self, position: Position) -> bool {
        position >= self.peek_from
    }

    /// A peek that failed yields nothing.
    pub fn peeked(&mut self, upto: Position, records: Yield) {
        // With few finished, it probably ended inside a large transaction, which only the walsender reads just once.
        if records.finished <= records.unfinished || records.has_large_messages {
            self.peek_from = Position(upto.0.saturating_add(self.chunk_bytes));
        }
    }

    /// Asked between transactions, while none is open.
    pub fn should_leave_stream(&self, position: Position, end: Position) -> bool {
        self.may_peek(position) && end.0.saturating_sub(position.0) > FALLEN_BEHIND_BYTES
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FRUITFUL: Yield = Yield { finished: 1, unfinished: 0, has_large_messages: false };

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Even if the slot's restart point never moves.
        #[test]
        fn a_backlog_is_read_at_most_four_times(start in 0..1u64 << 50, backlog in BEHIND_BYTES..LARGEST_CHUNK_BYTES) {
            let (mut pacer, mut position, end) = (Pacer::default(), Position(start), Position(start + backlog));
            let mut read = 0;
            loop {
                let upto = match pacer.choose(position, end) {
                    Way::Stream => break,
                    Way::Peek(upto) => upto,
                    Way::PeekRest => end,
                };
                prop_assert!(position < upto && upto <= end);
                pacer.peeked(upto, FRUITFUL);
                read += upto.0 - start;
                position = upto;
            }
            prop_assert_eq!(position, end);
            prop_assert!(read <= 4 * backlog);
        }

        #[test]
        fn chunks_are_bounded(peeks in 0..40) {
            let mut pacer = Pacer::default();
            (0..peeks).for_each(|_| _ = pacer.choose(Position(0), Position::MAX));
            let way = pacer.choose(Position(0), Position::MAX);
            prop_assert!(matches!(way, Way::Peek(upto) if upto.0 <= LARGEST_CHUNK_BYTES));
        }

        #[test]
        fn a_large_transaction_is_left_to_the_walsender(finished in 0..100u64, more in 0..100u64, upto in 0..1u64 << 50) {
            let mut pacer = Pacer::default();
            pacer.peeked(Position(upto), Yield { finished, unfinished: finished + more, ..FRUITFUL });
            prop_assert_eq!(pacer.choose(Position(upto), Position::MAX), Way::Stream);
            prop_assert!(!pacer.should_leave_stream(Position(upto + 1), Position::MAX));
            prop_assert!(pacer.should_leave_stream(Position(upto + LARGEST_CHUNK_BYTES), Position::MAX));
        }

        #[test]
        fn the_walsender_is_left_only_for_a_peek(position in 0..1u64 << 28, end in 0..1u64 << 29, finished in 0..2u64) {
            let (mut pacer, position, end) = (Pacer::default(), Position(position), Position(end));
            pacer.peeked(Position(1 << 26), Yield { finished, ..FRUITFUL });
            prop_assert!(!pacer.should_leave_stream(position, end) || pacer.choose(position, end) != Way::Stream);
        }
    }
}
