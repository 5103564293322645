//! The capture loop: one read transaction of the source becomes one transaction of the log.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use afterimage_core::{
    Alter, Commit, Error, ErrorKind, Record, Result, Resume, RowsAfter, Sink, Table, TableId, Timestamp,
};
use rusqlite::Connection;

use super::keys::{self, KnownKeys};
use super::retrieve::{Plan, Retrieval};
use super::{Anchor, SqliteSource, State, order};
use crate::connection::{Query, SqlResult};

/// The pause between looks grows from the first to the second as the source stays idle.
const BUSY_PAUSE: Duration = Duration::from_millis(1);
const IDLE_PAUSE: Duration = Duration::from_millis(50);

/// Looking for evicted rows takes time that grows with the table, so capture then rests this many times as long.
const REST_FACTOR: u32 = 4;

/// A purge takes the write lock. It waits until it is worthwhile, and then deletes a few milliseconds' worth at a time.
const PURGE_EVERY: Duration = Duration::from_secs(10);
const PURGE_AT_LEAST: i64 = 1000;
/// While the application is busy writing, it waits for this many rows.
const PURGE_WHILE_BUSY: i64 = 200_000;
const QUIET: Duration = Duration::from_secs(1);
const PURGE_STEP: i64 = 20_000;
const PURGE_PAUSE: Duration = Duration::from_millis(10);

struct Capture<'a> {
    source: &'a SqliteSource,
    sink: &'a mut dyn Sink,
    logged: Anchor,
    /// The revision of the manifest that `plans` and `known` were made for.
    revision: Option<i64>,
    plans: HashMap<TableId, Plan>,
    known: Option<KnownKeys>,
    /// The rows of the change table before this one are no longer needed.
    purgeable: i64,
    next_purge: Instant,
    last_change: Instant,
    rest_until: Instant,
}

pub fn run(source: &SqliteSource, resume: &Resume, sink: &mut dyn Sink) -> Result<()> {
    let opened = source.database.file_numbers();
    let connection = source.database.open_writable()?;
    // An application's SQLite from before 3.51.3 can lose a commit if we empty the WAL and write as it checkpoints.
    connection.run("PRAGMA wal_autocheckpoint = 0")?;
    let logged = Anchor::new(resume)?;
    source.shared.lock().anchor = Some(logged.clone());
    let now = Instant::now();
    let mut capture = Capture {
        source,
        sink,
        logged,
        revision: None,
        plans: HashMap::new(),
        known: None,
        purgeable: 0,
        next_purge: now + PURGE_EVERY,
        last_change: now,
        rest_until: now,
    };
    while !capture.sink.should_stop() {
        if source.database.file_numbers() != opened {
            return Err(Error::transient(format!("{} was moved or replaced", source.database)));
        }
        if !capture.look(&connection)? {
            return capture.sink.sync();
        }
        if Instant::now() >= capture.next_purge {
            let is_busy = capture.last_change.elapsed() < QUIET;
            let more = capture.purge(&connection, if is_busy { PURGE_WHILE_BUSY } else { PURGE_AT_LEAST })?;
            capture.next_purge = Instant::now() + if more { PURGE_PAUSE } else { PURGE_EVERY };
        }
        capture.pause();
    }
    capture.checkpoint()?;
    // A process that never runs for long would otherwise never purge.
    while capture.purge(&connection, PURGE_AT_LEAST)? {
        std::thread::sleep(BUSY_PAUSE);
    }
    Ok(())
}

impl Capture<'_> {
    /// Logs what changed up to the oldest snapshot that waits, or else up to now. False if told to stop halfway.
    fn look(&mut self, own: &Connection) -> Result<bool> {
        let mut shared = self.source.shared.lock();
        if let Some((connection, state)) = shared.pins.pop_front() {
            drop(shared);
            let outcome = self.log_through(&connection, &state);
            if !matches!(outcome, Ok(true)) && !connection.is_autocommit() {
                self.source.shared.lock().pins.push_front((connection, state));
            }
            return outcome;
        }
        shared.awaited = false;
        let state = self.source.begin(own, &mut shared)?;
        drop(shared);
        let finished = self.log_through(own, &state)?;
        own.roll_back().map(|()| finished)
    }

    fn log_through(&mut self, connection: &Connection, state: &State) -> Result<bool> {
        let after = self.logged.mark.seq;
        let is_new_schema = self.revision != Some(state.manifest.revision);
        if state.head.seq < after || (state.head.seq == after && !is_new_schema) {
            return Ok(true);
        }
        let time = Timestamp::now();
        self.known.iter_mut().for_each(|known| known.begin(state.head.seq));
        let recopied = if is_new_schema { self.log_definitions(connection, state)? } else { Vec::new() };
        if state.head.seq > after {
            let changes = &self.source.changes;
            let retrieval = Retrieval { connection, changes, state, after, plans: &self.plans, recopied: &recopied };
            let Some(searching) = retrieval.run(self.known.as_mut(), self.sink)? else { return Ok(false) };
            for mark in changes.marks(connection, after, state.head.seq)? {
                self.sink.record(Record::Mark(&mark))?;
            }
            if let Some(known) = self.known.as_mut().filter(|known| known.is_exact()) {
                known.commit(state.head, after.min(self.sink.durable().0 as i64))?;
                afterimage_core::failpoint("keys-committed");
            }
            self.sink.set_token(&state.head.token());
            self.sink.commit(Commit { position: state.head.position(), time, xid: 0 })?;
            self.sink.flush()?;
            self.logged.mark = state.head;
            self.source.shared.lock().anchor = Some(self.logged.clone());
            self.last_change = Instant::now();
            self.rest_until = self.last_change + searching * REST_FACTOR;
        }
        if is_new_schema && self.known.is_some() {
            self.checkpoint()?;
        }
        Ok(true)
    }

    /// Logs how the manifest differs from the log, and returns the tables that are to be copied again.
    fn log_definitions(&mut self, connection: &Connection, state: &State) -> Result<Vec<TableId>> {
        let (manifest, after) = (&state.manifest, self.logged.mark.seq);
        self.revision = Some(manifest.revision);
        let plan = |table: &Arc<Table>| Ok((table.id, Plan::new(table.clone())?));
        self.plans = manifest.selected().map(|tracked| plan(&tracked.table)).collect::<Result<_>>()?;
        let unknown = self.refresh_keys(connection, state)?;
        if state.head.seq == after {
            return Ok(Vec::new());
        }

        let before = self.logged.tables.clone();
        let dropped = before.iter().filter(|table| manifest.table(table.id).is_none());
        let mut alters: Vec<_> =
            dropped.map(|table| Alter { id: table.id, table: None, rows: RowsAfter::Logged }).collect();
        let mut tables = Vec::new();
        for tracked in &manifest.tables {
            let table = &tracked.table;
            let old = before.iter().find(|old| old.id == table.id);
            let rows = match old {
                None if !tracked.selected => continue,
                Some(old) if !tracked.selected && old.name == table.name => None,
                _ if old.is_none() || tracked.since > after => Some(RowsAfter::Recopy(tracked.reason.clone())),
                _ if unknown.contains(&table.id) => Some(RowsAfter::Recopy("the file of its keys was lost".into())),
                _ => (old != Some(table)).then_some(RowsAfter::Logged),
            };
            tables.push(old.filter(|_| rows.is_none()).unwrap_or(table).clone());
            alters.extend(rows.map(|rows| Alter { id: table.id, table: Some(table.clone()), rows }));
        }
        // Only these have had their keys read anew. Any that the ordering adds still need their changes for that.
        let is_recopied = |alter: &&Alter| matches!(alter.rows, RowsAfter::Recopy(_));
        let recopied = alters.iter().filter(is_recopied).map(|alter| alter.id).collect();
        let alters = order::by_free_name(&before, alters);
        self.logged.tables = tables.into();

        // An object can stand in the way of a change to its table, or need that change.
        let objects = manifest.objects.iter().filter(|(since, _)| *since > after).map(|(_, object)| object);
        let (gone, defined): (Vec<_>, Vec<_>) = objects.partition(|object| object.native.is_none());
        let records = gone.into_iter().map(Record::Object).chain(alters.iter().map(Record::Alter));
        records.chain(defined.into_iter().map(Record::Object)).try_for_each(|record| self.sink.record(record))?;
        Ok(recopied)
    }

    /// Reads the keys of the tables that need it. Returns those from which rows may have been evicted unnoticed.
    fn refresh_keys(&mut self, connection: &Connection, state: &State) -> Result<Vec<TableId>> {
        let (tables, after) = (keys::needed(state)?, self.logged.mark.seq);
        let known = match &mut self.known {
            Some(known) => known,
            None if tables.is_empty() => return Ok(Vec::new()),
            none => none.insert(KnownKeys::open(&self.source.database, connection, state, after)?),
        };
        known.retain(|id| tables.iter().any(|(tracked, _)| tracked.table.id == id))?;
        let mut unknown = Vec::new();
        for (tracked, layout) in &tables {
            if !known.knows(tracked) {
                known.read(connection, tracked, layout)?;
                let id = tracked.table.id;
                unknown.extend(self.source.changes.touches(connection, id, after)?.then_some(id));
            }
        }
        Ok(unknown)
    }

    /// Puts the log on disk, and then the keys that go with it.
    fn checkpoint(&mut self) -> Result<()> {
        self.sink.sync()?;
        if self.revision.is_some() && self.sink.durable() >= self.logged.mark.position() {
            self.known.as_mut().map_or(Ok(()), |known| known.commit(self.logged.mark, self.logged.mark.seq))?;
            self.purgeable = self.logged.mark.seq;
        }
        Ok(())
    }

    /// Deletes some rows of the change table, if it has `at_least` so many. True if more should follow soon.
    fn purge(&mut self, connection: &Connection, at_least: i64) -> Result<bool> {
        let changes = &self.source.changes;
        let first = changes.first(connection)?;
        if first >= self.purgeable {
            if self.logged.mark.seq - first < at_least {
                return Ok(false);
            }
            self.checkpoint()?;
        }
        connection.busy_timeout(PURGE_PAUSE * 5).sql()?;
        let purged = connection.writing(|| match changes.holds(connection, self.logged.mark)? {
            true => changes.purge_before(connection, self.purgeable.min(first + PURGE_STEP)).map(|()| true),
            false => Ok(false),
        });
        connection.busy_timeout(crate::connection::PATIENCE).sql()?;
        match purged {
            Ok(purged) => Ok(purged && first + PURGE_STEP < self.purgeable),
            Err(error) if error.kind() == ErrorKind::Transient => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn pause(&mut self) {
        loop {
            let rest = self.rest_until.saturating_duration_since(Instant::now());
            let pause = (self.last_change.elapsed() / 32).max(rest).clamp(BUSY_PAUSE, IDLE_PAUSE);
            let mut shared = self.source.shared.lock();
            if !shared.awaited && shared.pins.is_empty() {
                self.source.wake.wait_for(&mut shared, pause);
            }
            if shared.awaited || !shared.pins.is_empty() || rest <= pause {
                return;
            }
            drop(shared);
            if self.sink.should_stop() {
                return;
            }
        }
    }
}
