//! Reads the slot into the log: a backlog by peeking at it, and the present from a walsender.
//!
//! The slot is moved only to what the log has on disk, and each read starts exactly at the log's position.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use afterimage_core::{Error, Position, Result, Resume, Sink};

use super::backlog;
use super::decoder::Decoder;
use super::history;
use super::install::Installed;
use super::pacing::{Pacer, Way};
use super::pgoutput::Parser;
use super::site::{Site, code, retry};
use super::{rollbacks, slot, stream};
use crate::client::{Connection, Received};

/// The longest time between two looks at whether to stop.
pub const TICK: Duration = Duration::from_millis(50);
/// How long a stop waits for the server to take an acknowledgement. The server finishes it without us.
pub const STOP_PATIENCE: Duration = Duration::from_millis(200);
/// How long a start waits for the slot to be free. Its pauses are an eighth of this, so a stop is still noticed.
const SLOT_PATIENCE: Duration = Duration::from_millis(800);

pub struct Capture<'a> {
    pub site: &'a Site,
    pub decoder: Decoder<'a>,
    pub parser: Parser,
    pub pacer: Pacer,
    /// Whether a backlog may be read from copies of the slot.
    pub may_copy: bool,
    /// When the server whose history was verified had been started.
    started: String,
    session: Connection,
    /// The slot is known to be at least here.
    confirmed: Position,
}

pub fn run(site: &Arc<Site>, resume: Resume, sink: &mut dyn Sink) -> Result<()> {
    let mut session = site.connect()?;
    sink.sync()?;
    let (slot, token) = history::verify(site, &mut session, &resume)?;
    let installed = Installed::require(site, &mut session)?;
    let started = token.started.clone();
    let decoder =
        Decoder::new(site, &resume, token, (installed.control, installed.selection.unwrap_or_default()), sink)?;
    let (parser, pacer) = (Parser::default(), Pacer::default());
    let mut capture =
        Capture { site, decoder, parser, pacer, may_copy: true, started, session, confirmed: slot.confirmed };
    let mut may_be_in_use = slot.user.is_some();
    while !capture.decoder.should_stop() {
        if may_be_in_use && !capture.wait_for_slot()? {
            break;
        }
        rollbacks::pass(site, capture.decoder.reached());
        let end = capture.wal_end()?;
        let way = capture.pacer.choose(capture.decoder.reached(), end);
        may_be_in_use = way == Way::Stream;
        tracing::debug!("reading from {} by {way:?}, with the WAL's end at {end}", capture.decoder.reached());
        match way {
            Way::Stream => capture.follow(),
            Way::Peek(_) | Way::PeekRest => backlog::read(&mut capture, way),
        }
        .map_err(|error| match error.code() {
            Some(code::UNDEFINED_OBJECT) => history::gap(error.cause()),
            _ => slot::explain(error),
        })?;
    }
    Ok(())
}

impl Capture<'_> {
    pub fn wal_end(&mut self) -> Result<Position> {
        self.session.query_one("SELECT pg_current_wal_flush_lsn() - '0/0'", &[])?.parse(0).map(Position)
    }

    /// Drops what is unfinished, and puts the rest on disk.
    pub fn conclude(&mut self) -> Result<()> {
        self.decoder.rewind()?;
        self.decoder.record_progress()?;
        self.decoder.sink.sync()
    }

    /// Under `synchronous_standby_names = '*'`, a walsender that reports what it has on disk counts as a standby: the
    /// application's commits would wait for us, and no longer for the real one. So ours then reports nothing of the
    /// kind, and the slot is moved between one walsender and the next.
    pub fn must_not_report(&self) -> bool {
        self.site.passes_for_standby.load(Ordering::Relaxed)
    }

    fn follow(&mut self) -> Result<()> {
        if self.must_not_report() && self.confirmed < self.decoder.reached() && !self.leave_behind()? {
            return Ok(());
        }
        let is_streaming = rollbacks::may_stream(self.site);
        match stream::follow(self) {
            // Part-way through a transaction, the server can take DDL that was rolled back for later DDL on the same
            // table, and then not find that table. It can decode the whole.
            Err(error) if is_streaming && error.code() == Some(code::INTERNAL_ERROR) => {
                rollbacks::read_whole_through(self.site, self.wal_end()?);
                let cause = error.cause();
                Err(Error::transient(format!("PostgreSQL failed to decode, so transactions are read whole: {cause}")))
            }
            other => other,
        }
    }

    /// A predecessor may still be moving the slot, but never beyond our log. False if it is time to stop instead.
    fn wait_for_slot(&mut self) -> Result<bool> {
        retry(&[code::OBJECT_IN_USE], SLOT_PATIENCE, || {
            let slot = history::Server::read(self.site, &mut self.session)?.slot;
            match slot.as_ref().map(|slot| (slot.user, slot.confirmed)) {
                _ if self.decoder.should_stop() => Ok(false),
                Some((None, confirmed)) if confirmed <= self.decoder.reached() => Ok(true),
                Some((Some(process), _)) => {
                    let cause = format!("the replication slot {} is active for process {process}", self.site.name);
                    Err(slot::explain(Error::transient(cause).with_code(code::OBJECT_IN_USE)))
                }
                _ => Err(Error::transient(format!(
                    "the replication slot {} was changed by someone else",
                    self.site.name
                ))),
            }
        })
    }

    /// Every read decodes the WAL again from the slot's restart point, which can only be at a record of the running
    /// transactions. The server writes one every 15 seconds, and one for each new slot: the only way to ask for
    /// it that every version gives to a role like ours. Gives the end of the WAL after that.
    pub fn offer_restart_point(&mut self) -> Result<Position> {
        let name = slot::temporary_name(self.site);
        attempt(&mut self.session, &format!(
            "SET LOCAL lock_timeout = 1; SET LOCAL statement_timeout = 100;
             SELECT pg_drop_replication_slot(slot_name) FROM pg_create_logical_replication_slot('{name}', 'pgoutput', true)"
        ))?;
        self.wal_end()
    }

    /// An address can lead to another server at any moment, whose history nobody has verified.
    pub fn require_same_server(&self, session: &mut Connection) -> Result<()> {
        if session.query_one(&format!("SELECT {}", history::STARTED), &[])?.text(0) == self.started {
            return Ok(());
        }
        Err(Error::transient(format!("the server at {} has just changed", self.site.config)))
    }

    pub fn unacknowledged_bytes(&self) -> u64 {
        self.decoder.reached().0.saturating_sub(self.confirmed.0)
    }

    /// Moves the slot to all that was read. False if it is time to stop, and the server is left to finish that.
    pub fn acknowledge(&mut self) -> Result<bool> {
        self.conclude()?;
        self.advance(1)
    }

    /// The same for the slot's restart point too. A pass over the WAL moves that only as far as was acknowledged
    /// before the pass began, and a walsender takes an acknowledgement without a pass.
    pub fn leave_behind(&mut self) -> Result<bool> {
        self.conclude()?;
        if self.must_not_report() {
            return self.advance(2);
        }
        let is_free = stream::acknowledge(self)? || self.wait_for_slot()?;
        Ok(is_free && self.advance(1)?)
    }

    fn advance(&mut self, passes: usize) -> Result<bool> {
        let position = self.decoder.reached();
        self.session.queue_sql(&format!("SELECT {}", vec![slot::advance(self.site, position); passes].join(", ")))?;
        self.session.sync()?;
        let start = Instant::now();
        while !matches!(self.session.read_copy(TICK)?, Received::Done) {
            if self.decoder.should_stop() && start.elapsed() >= STOP_PATIENCE {
                return Ok(false);
            }
        }
        self.session.finish(&mut Vec::new())?;
        self.confirmed = position;
        Ok(true)
    }
}

/// Runs what only makes things quicker, so the server may refuse it.
pub fn attempt(session: &mut Connection, sql: &str) -> Result<u64> {
    session.execute(sql).or_else(|error| if session.is_broken() { Err(error) } else { Ok(0) })
}
