//! Reads a backlog by peeking at it, one chunk after another.
//!
//! The server builds a chunk whole before it sends any of it, and a peek cannot be told where to start. So where the
//! server has slots to spare, a chunk is taken from a temporary copy of the slot, which that leaves at the chunk's end.
//! The next chunk is then built from a copy of that copy while this one is sent. The slot itself moves only as ever.

use afterimage_core::{Error, Position, Result};

use super::capture::{Capture, TICK, attempt};
use super::decoder::RESENT_PREPARE;
use super::pacing::{ACKNOWLEDGE_BYTES, PEEK_MEMORY, Way};
use super::pgoutput::Input;
use super::site::code;
use super::slot;
use crate::binary::COPY_HEADER;
use crate::client::{Connection, Received};

/// A peek that is under way. Dropping it ends its session, and so the peek and the copy.
struct Chunk {
    session: Connection,
    upto: Position,
    is_last: bool,
    /// The temporary slot that it is taken from.
    copy: Option<String>,
}

/// Returns when the next read has to start from the slot itself.
pub fn read(capture: &mut Capture<'_>, way: Way) -> Result<()> {
    if capture.unacknowledged_bytes() > 0 && !capture.acknowledge()? {
        return Ok(());
    }
    let mut session = open(capture)?;
    let is_worth_a_copy = capture.may_copy && way != Way::PeekRest;
    let copy = if is_worth_a_copy { slot::copy(capture.site, &mut session, &capture.site.name)? } else { None };
    let mut next = Some(Chunk::start(capture, session, copy, way)?);
    while let Some(mut chunk) = next.take() {
        if capture.unacknowledged_bytes() > ACKNOWLEDGE_BYTES && !capture.leave_behind()? {
            return Ok(());
        }
        let is_whole = chunk.take(capture, &mut next)?;
        let records = capture.decoder.rewind()?;
        tracing::debug!("the peek gave {records:?}");
        capture.pacer.peeked(chunk.upto, records);
        capture.decoder.sink.flush()?;
        capture.decoder.sweeper.check()?;
        next = next.filter(|_| is_whole && capture.pacer.may_peek(capture.decoder.reached()));
    }
    if capture.unacknowledged_bytes() > 0 {
        capture.leave_behind()?;
    }
    Ok(())
}

fn open(capture: &Capture<'_>) -> Result<Connection> {
    let mut session = capture.site.connect()?;
    capture.require_same_server(&mut session)?;
    session.execute(&format!("SET logical_decoding_work_mem = '{PEEK_MEMORY}'"))?;
    // Not every operating system lets the server notice that we are gone while it works.
    attempt(&mut session, "SET client_connection_check_interval = 100")?;
    Ok(session)
}

impl Chunk {
    fn start(capture: &mut Capture<'_>, mut session: Connection, copy: Option<String>, way: Way) -> Result<Self> {
        let (upto, is_last) = match way {
            Way::Peek(upto) => (upto, false),
            Way::PeekRest | Way::Stream => (capture.offer_restart_point()?, true),
        };
        let messages = slot::peek(capture.site, copy.as_deref(), session.major_version(), upto);
        session.queue_sql(&format!("COPY (SELECT data FROM {messages}) TO STDOUT (FORMAT binary)"))?;
        session.sync()?;
        Ok(Self { session, upto, is_last, copy })
    }

    /// Starts the chunk after this one, which the server has finished building.
    fn follower(&self, capture: &mut Capture<'_>) -> Result<Option<Self>> {
        let Some(origin) = self.copy.as_ref().filter(|_| !self.is_last) else { return Ok(None) };
        let end = capture.wal_end()?;
        let way = capture.pacer.choose(self.upto, end);
        if way == Way::Stream {
            return Ok(None);
        }
        // A server with no connection to spare only makes this slower.
        let Ok(mut session) = open(capture) else { return Ok(None) };
        let Some(copy) = slot::copy(capture.site, &mut session, origin)? else { return Ok(None) };
        tracing::debug!("reading on from {} by {way:?}", self.upto);
        Self::start(capture, session, Some(copy), way).map(Some)
    }

    /// False if it was cut short.
    fn take(&mut self, capture: &mut Capture<'_>, next: &mut Option<Self>) -> Result<bool> {
        let start = capture.decoder.reached();
        capture.decoder.reads_copy = self.copy.is_some();
        let taken = self.decode(capture, next);
        capture.decoder.reads_copy = false;
        match taken {
            // With no commit, it may have ended inside a transaction, which the server would then have to spill.
            Ok(true) if capture.decoder.reached() == start && !self.is_last => Ok(false),
            Ok(true) => {
                // The server stopped after the record that reaches `upto`. If that was a commit, we have it.
                capture.decoder.reach(self.upto);
                Ok(true)
            }
            Err(error) if error.code() == Some(RESENT_PREPARE) => {
                capture.may_copy = false;
                Ok(false)
            }
            other => other,
        }
    }

    fn decode(&mut self, capture: &mut Capture<'_>, next: &mut Option<Self>) -> Result<bool> {
        let mut header_bytes = COPY_HEADER.len();
        while !capture.decoder.should_stop() {
            match self.session.read_copy(TICK) {
                Ok(Received::Data(row)) => {
                    let skipped = std::mem::take(&mut header_bytes);
                    let Some(message) = only_field(row, skipped)? else { continue };
                    capture.decoder.decode(&mut capture.parser, message)?;
                    if skipped > 0 {
                        *next = self.follower(capture)?;
                    }
                }
                Ok(Received::Idle) => {}
                Ok(Received::Done) => return self.session.finish(&mut Vec::new()).map(|_| true),
                // Such as too little room for the result. The walsender needs none, and meets any other cause again.
                Err(error)
                    if error.code().is_some_and(|code| code != code::OBJECT_IN_USE && !code.starts_with("57")) =>
                {
                    tracing::debug!("a peek at the slot failed: {error}");
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }
}

/// The value in a row of a binary COPY with one column, or `None` for the row that ends it.
#[inline]
fn only_field(row: &[u8], header_bytes: usize) -> Result<Option<&[u8]>> {
    let mut input = Input(row);
    match input.skip(header_bytes).and_then(Input::u16).map(|fields| (fields, input.counted())) {
        Some((1, Some(value))) if input.0.is_empty() => Ok(Some(value)),
        Some((u16::MAX, None)) => Ok(None),
        _ => Err(Error::fatal("PostgreSQL sent a row of a binary COPY that cannot be read")),
    }
}
