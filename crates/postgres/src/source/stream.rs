//! Follows the slot through a walsender: eagerly while it is caught up, and in bulk while it is not.

use std::time::{Duration, Instant};

use afterimage_core::{Error, Position, Result, Timestamp};

use super::capture::{Capture, STOP_PATIENCE, TICK};
use super::pacing::{BULK_PAUSE, IDLE_STEP_BYTES, LATE, LOCAL_RECEIVE_BYTES, STREAM_MEMORY};
use super::pgoutput::{EPOCH_MICROS, Input};
use super::site::Site;
use super::{rollbacks, slot};
use crate::client::{Connection, Received};

/// Well within any `wal_sender_timeout` that a server could work with.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// How long a walsender is kept that is not to move the slot.
const UNREPORTED_LIFE: Duration = Duration::from_secs(10);

/// Returns when it is time to stop, to peek instead, or to start another walsender.
pub fn follow(capture: &mut Capture<'_>) -> Result<()> {
    let mut stream = Stream::start(capture)?;
    let (mut reported, mut measured, mut end) = (Instant::now(), None, None);
    let (began, first, mut is_spent) = (reported, capture.decoder.reached(), false);
    // One large commit can end a backlog, so this is asked anew between transactions.
    let is_behind = |capture: &Capture<'_>, stream: &Stream, end: Option<Position>| {
        let reached = capture.decoder.reached();
        // A peek would decode a large transaction again, so it has to gain more than that.
        let again_bytes = stream.after_large.map_or(0, |_| reached.0 - stream.before_large.0);
        end.is_some_and(|end| capture.pacer.should_leave_stream(reached, Position(end.0.saturating_sub(again_bytes))))
    };
    while !(capture.decoder.should_stop()
        || capture.decoder.is_idle() && (is_spent || is_behind(capture, &stream, end)))
    {
        // So that noticing a stop adds little even to a short run.
        let tick = || (began.elapsed() / 100).clamp(TICK / 25, TICK);
        let timeout =
            if stream.is_in_bulk(capture) || stream.connection.has_message() { Duration::ZERO } else { tick() };
        let is_drained = !stream.read(capture, timeout)?;
        if stream.connection.has_message() {
            continue;
        }
        let in_bulk = stream.is_in_bulk(capture);
        if is_drained || !in_bulk {
            capture.decoder.sink.flush()?;
        }
        if reported.elapsed() >= REPORT_INTERVAL {
            reported = Instant::now();
            capture.decoder.sweeper.check()?;
            if capture.decoder.unrecorded_bytes() >= IDLE_STEP_BYTES {
                capture.decoder.record_progress()?;
                capture.decoder.sink.flush()?;
            }
            stream.mind_silence(capture.site)?;
            let durable = capture.decoder.sink.durable();
            stream.report(capture, true)?;
            stream.leave_large_behind(capture, durable)?;
            is_spent |= rollbacks::pass(capture.site, capture.decoder.reached())
                || capture.must_not_report()
                    && began.elapsed() >= UNREPORTED_LIFE
                    && capture.decoder.sink.durable() > first;
        }
        if !stream.is_late(capture) || capture.decoder.has_large_messages() {
            end = None;
        } else if measured.is_none_or(|then: Instant| then.elapsed() >= REPORT_INTERVAL) {
            measured = Some(Instant::now());
            end = Some(capture.wal_end()?);
        }
        if is_drained && in_bulk {
            std::thread::sleep(BULK_PAUSE);
        }
    }
    capture.conclude()?;
    stream.end(capture).map(drop)
}

/// Starts a walsender only to tell it what the log has on disk. False if it may still have the slot.
pub fn acknowledge(capture: &Capture<'_>) -> Result<bool> {
    Stream::start(capture)?.end(capture)
}

struct Stream {
    connection: Connection,
    /// When the server sent the last change, by its own clock. `None` once it has said that it has no more.
    sent: Option<Timestamp>,
    /// When the first report went out that nothing has come after.
    unanswered_since: Option<Instant>,
    /// Where the reading stood at the first pause after a transaction that came in blocks, or `MAX` before that pause.
    after_large: Option<Position>,
    /// Where it stood when that began.
    before_large: Position,
}

impl Stream {
    fn start(capture: &Capture<'_>) -> Result<Self> {
        let site = capture.site;
        let mut connection = site.config.connect_replication()?;
        capture.require_same_server(&mut connection)?;
        if connection.query_one("SELECT inet_client_addr() = inet_server_addr()", &[])?.flag(0) {
            connection.set_receive_buffer(LOCAL_RECEIVE_BYTES)?;
        }
        connection.execute(&format!(
            "SELECT set_config('logical_decoding_work_mem', '{STREAM_MEMORY}', false)
             WHERE pg_size_bytes(current_setting('logical_decoding_work_mem')) > pg_size_bytes('{STREAM_MEMORY}')"
        ))?;
        let options = slot::options(site, connection.major_version());
        let options: Vec<_> = options.iter().map(|(name, value)| format!("{name} '{value}'")).collect();
        let (name, position, options) = (&site.name, capture.decoder.reached(), options.join(", "));
        connection.start_copy_both(&format!("START_REPLICATION SLOT {name} LOGICAL {position} ({options})"))?;
        Ok(Self { connection, sent: None, unanswered_since: None, after_large: None, before_large: position })
    }

    #[inline]
    fn is_late(&self, capture: &Capture<'_>) -> bool {
        self.sent.is_some_and(|sent| sent.0.saturating_sub(capture.decoder.commit_time.0) > LATE.as_micros() as i64)
    }

    #[inline]
    fn is_in_bulk(&self, capture: &Capture<'_>) -> bool {
        (self.is_late(capture) || capture.decoder.is_in_block()) && !capture.decoder.has_large_messages()
    }

    /// Takes one message. False if none came in time.
    #[inline]
    fn read(&mut self, capture: &mut Capture<'_>, timeout: Duration) -> Result<bool> {
        let mut input = match self.connection.read_copy(timeout)? {
            Received::Data(bytes) => Input(bytes),
            Received::Idle => return Ok(false),
            Received::Done => {
                return Err(Error::transient("PostgreSQL ended the stream of changes, as it is shutting down"));
            }
        };
        self.unanswered_since = None;
        let unreadable = || Error::fatal("PostgreSQL sent a replication message that cannot be read");
        match input.u8() {
            Some(b'w') => {
                self.sent = Some(input.skip(16).and_then(Input::time).ok_or_else(unreadable)?);
                capture.decoder.decode(&mut capture.parser, input.0)?;
                if capture.decoder.is_in_block() && self.after_large.replace(Position::MAX).is_none() {
                    self.before_large = capture.decoder.reached();
                }
            }
            Some(b'k') => {
                let (end, wants_reply) =
                    input.position().zip(input.skip(8).and_then(Input::u8)).ok_or_else(unreadable)?;
                self.sent = None;
                capture.decoder.reach(end);
                // A server that is shutting down waits until all that it has is acknowledged.
                if wants_reply == 1 {
                    capture.decoder.record_progress()?;
                    capture.decoder.sink.sync()?;
                    self.report(capture, false)?;
                }
            }
            _ => return Err(unreadable()),
        }
        Ok(true)
    }

    /// Lets the slot's restart point pass a large transaction, which every later read would otherwise decode again.
    /// The server considers a new point only once it has been told that we have all before the last one.
    fn leave_large_behind(&mut self, capture: &mut Capture<'_>, reported: Position) -> Result<()> {
        match self.after_large {
            Some(Position::MAX) if capture.decoder.is_idle() => {
                self.after_large = Some(capture.decoder.reached());
                capture.decoder.record_progress()?;
                capture.decoder.sink.flush()
            }
            Some(position) if position <= reported => {
                self.after_large = None;
                capture.offer_restart_point().map(drop)
            }
            _ => Ok(()),
        }
    }

    /// TCP notices nothing where a proxy keeps the connection open after the server has gone.
    /// A walsender that is busy inside one transaction, or waits for a lock, does not answer either.
    fn mind_silence(&mut self, site: &Site) -> Result<()> {
        let silence = self.unanswered_since.get_or_insert_with(Instant::now).elapsed();
        let Some(limit) = site.config.user_timeout.filter(|&limit| silence > limit) else { return Ok(()) };
        if !slot::is_user_busy(site) {
            return Err(Error::transient(format!("the source has not answered for {limit:?}")));
        }
        self.unanswered_since = None;
        Ok(())
    }

    /// The server's reply says how far it has read, even while it finds nothing to send.
    fn report(&mut self, capture: &Capture<'_>, wants_reply: bool) -> Result<()> {
        let (Position(received), Position(durable)) = (capture.decoder.reached(), capture.decoder.sink.durable());
        let durable = if capture.must_not_report() { 0 } else { durable };
        let numbers = [received, durable, durable, (Timestamp::now().0 - EPOCH_MICROS).cast_unsigned()];
        self.connection.send_copy(&[b"r", numbers.map(u64::to_be_bytes).as_flattened(), &[wants_reply.into()]].concat())
    }

    /// Gives the server a moment to read a last report and let go of the slot, and says whether it did.
    fn end(mut self, capture: &Capture<'_>) -> Result<bool> {
        self.report(capture, false)?;
        self.connection.queue_copy_done();
        let (start, mut replies) = (Instant::now(), 0);
        let mut is_open = self.connection.flush().is_ok();
        // It ends its side of the stream, and then the command.
        while is_open && replies < 2 && start.elapsed() < STOP_PATIENCE {
            let received = self.connection.read_copy(TICK);
            is_open = received.is_ok();
            replies += u32::from(matches!(received, Ok(Received::Done)));
        }
        Ok(replies == 2)
    }
}
