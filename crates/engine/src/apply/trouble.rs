//! What a session does when a batch fails.
//!
//! The transaction is rolled back and read again. A fold that failed is tried in source order, which either works or
//! names the change. Then the lane runs up to that change's transaction, and the table is held exactly there.

use std::time::{Duration, Instant};

use afterimage_core::{Error, ErrorKind, Position, Result, TableId};
use tracing::{info, warn};

use super::Session;
use crate::batch::Place;
use crate::entry::{Entry, Failing, Method};
use crate::status::State;

pub const HOLD_LAPSED: &str = "the log was full and dropped the changes that it was held for, and there is no archive";
const HOLDS_CHECKED_EVERY: Duration = Duration::from_secs(1);

pub enum Halt {
    /// The route has to start over.
    Error(Error),
    /// The same, but nothing was committed.
    Write(Error),
    Unfold {
        tables: Vec<TableId>,
        through: Position,
    },
    Table(Box<Trouble>),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Trouble> for Halt {
    fn from(trouble: Trouble) -> Self {
        Self::Table(Box::new(trouble))
    }
}

pub struct Trouble {
    pub table: TableId,
    place: Place,
    error: Error,
    /// The change, for people, if skipping it would get past the trouble.
    change: Option<String>,
    recopy: bool,
    conflict: bool,
}

/// A hold that takes effect when its table has every transaction before the failing one.
pub type Stop = Trouble;

impl Trouble {
    pub fn hold(table: TableId, place: Place, error: Error, change: Option<String>) -> Self {
        Self { table, place, error, change, recopy: false, conflict: false }
    }

    pub fn recopy(table: TableId, place: Place, why: impl Into<String>) -> Self {
        Self { recopy: true, ..Self::hold(table, place, Error::data(why), None) }
    }

    /// Counts as a use of `on_conflict`.
    pub fn conflict(self) -> Self {
        Self { conflict: true, ..self }
    }

    pub fn limit(&self) -> Position {
        self.place.position.previous()
    }
}

impl Session {
    pub(super) fn recover(&mut self, halt: Halt) -> Result<()> {
        let speculated = self.give_way();
        let trouble = match halt {
            // It may have waited for a lock of the transaction that has just given way.
            Halt::Write(error) if speculated && error.kind() == ErrorKind::Transient => {
                return self.abandon().map_err(|_| error);
            }
            Halt::Error(error) | Halt::Write(error) => return Err(error),
            Halt::Unfold { tables, through } => {
                tables.into_iter().for_each(|table| self.selector.be_careful(table, through));
                None
            }
            Halt::Table(trouble) => Some(*trouble),
        };
        let staged =
            trouble.as_ref().and_then(|trouble| self.entries.get(trouble.table)).map(|entry| entry.source.clone());
        self.abandon()?;
        let Some(trouble) = trouble else { return Ok(()) };
        if let Some(table) = staged.filter(|_| self.entries.get(trouble.table).is_none()) {
            // The failing transaction made the table, so there is no earlier state to hold it at.
            self.entries.insert(Entry::new(table.clone(), self.number, self.route.plan.fingerprint(&table)));
        }
        match self.entries.get(trouble.table) {
            Some(entry) if entry.copy.is_some() => {
                // Its copy will reshape it, so the change of definition that failed is passed over.
                self.entries.edit(trouble.table, |entry| entry.through = trouble.place.position);
            }
            Some(_) if trouble.recopy => {
                self.entries.edit(trouble.table, |entry| entry.conflicts.recopied += u64::from(trouble.conflict));
                self.recopy(trouble.table, trouble.error.cause());
            }
            Some(_) => {
                self.stops.retain(|stop| stop.table != trouble.table);
                self.stops.push(trouble);
            }
            None => return Err(trouble.error.with_kind(ErrorKind::Fatal)),
        }
        self.store_entries()
    }

    /// Undoes all since the last commit. The lanes read on from there.
    pub(super) fn abandon(&mut self) -> Result<()> {
        self.entries.roll_back();
        self.cursor = None;
        self.writer.lock().roll_back()
    }

    /// A table that an operator holds stays held, and is copied when it is released.
    pub(super) fn recopy(&mut self, table: TableId, why: &str) {
        for id in self.with_linked(&[table]) {
            self.stops.retain(|stop| stop.table != id);
            let destination = &self.route.name;
            self.entries.edit(id, |entry| {
                if entry.copy.is_none() {
                    info!("destination {destination}: {} is copied again: {why}", entry.source.name);
                }
                if entry.state == State::Held {
                    entry.invalidate(Method::Replace)
                } else {
                    entry.recopy(Method::Replace)
                }
            });
        }
    }

    /// Stages the holds whose tables have come to their failing transaction.
    pub(super) fn hold_at_stops(&mut self) {
        let checkpoint = self.checkpoint.position;
        let entries = &self.entries;
        self.stops.retain(|stop| {
            entries.get(stop.table).is_some_and(|e| matches!(e.state, State::Active | State::Releasing))
        });
        let reached =
            |stop: &mut Stop| entries.get(stop.table).is_some_and(|entry| entry.position(checkpoint) >= stop.limit());
        for stop in self.stops.extract_if(.., reached).collect::<Vec<_>>() {
            self.hold(stop.table, stop.error);
            self.entries.edit(stop.table, |entry| {
                entry.conflicts.held += u64::from(stop.conflict);
                entry.failing = stop.change.map(|change| Failing { place: stop.place, change });
            });
        }
    }

    /// Holds a table for an error, with those that cascades link to it.
    pub(super) fn hold(&mut self, table: TableId, error: Error) {
        let Some(name) = self.entries.get(table).map(|entry| entry.source.name.clone()) else { return };
        warn!("destination {}: {name} is held: {error}", self.route.name);
        let checkpoint = self.checkpoint.position;
        let linked = Error::data(format!("a cascade links it to {name}, which is held"));
        for id in self.with_linked(&[table]) {
            let error = if id == table { error.clone() } else { linked.clone() };
            self.entries.edit(id, |entry| {
                if id == table || !entry.state.is_held() {
                    entry.hold(checkpoint, State::HeldError, Some(error));
                }
            });
        }
    }

    /// Says at once, rather than at their release, which held tables a full log has given up. With an archive nothing
    /// is given up here, since its files may be brought back.
    pub(super) fn notice_lapsed_holds(&mut self) -> Result<()> {
        if self.route.feed.archives() || self.holds_checked.elapsed() < HOLDS_CHECKED_EVERY {
            return Ok(());
        }
        self.holds_checked = Instant::now();
        let is_gone = |position| matches!(self.log.reader(position), Ok(None));
        if !self.census.held_from.is_some_and(is_gone) {
            return Ok(());
        }
        let lapsed = self.entries.iter().filter(|e| e.state.is_held() && e.copy.is_none() && is_gone(e.through));
        self.lose(&lapsed.map(|entry| entry.source.id).collect::<Vec<_>>(), HOLD_LAPSED);
        self.store_entries()
    }

    /// Holds tables whose changes after their position are in neither the log nor the archive.
    pub(super) fn lose(&mut self, tables: &[TableId], why: &str) {
        for id in self.with_linked(tables) {
            let destination = &self.route.name;
            self.entries.edit(id, |entry| {
                warn!("destination {destination}: {} needs a recopy: {why}", entry.source.name);
                entry.lose(Error::data(why));
            });
        }
    }
}
