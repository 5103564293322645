//! Finding which of a source's sequences and large objects have changed.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use afterimage_core::activity::{Digest, Entry, Layout, ObjectSource, Outcome, Retriever, Stamp, Survey, Wake, Work};
use afterimage_core::{Error, Result, Selection, Table, TableName};
use parking_lot::Mutex;

use super::large_objects::{self, Method};
use super::sequences::{self, CHUNK, Sequence, Value};
use super::{LOCK_NOT_AVAILABLE, Name, Pool, SETTINGS, passing, setback};
use crate::client::{Config, Connection, ident, qualified};

const POLL: Duration = Duration::from_secs(1);
/// Each kind of look takes at most this part of the time. A full one at the sequences finds what a glance cannot:
/// new sequences, and values that changed with no write to the WAL.
const GLANCE_THRIFT: u32 = 50;
const FULL_THRIFT: u32 = 300;
const LARGE_THRIFT: u32 = 50;
const FULL_AT_LEAST: Duration = Duration::from_secs(2);

/// The first changes with nearly any write, and the second with any commit.
const PROGRESS: &str =
    "SELECT pg_current_wal_insert_lsn(), pg_current_snapshot(), has_table_privilege('pg_largeobject', 'SELECT'),
    EXISTS (SELECT FROM pg_largeobject_metadata), EXISTS (SELECT FROM pg_sequence)";

/// Each sequence, whether a column owns it, and the tables that own it or draw from it.
const SEQUENCES: &str = "
    SELECT c.oid, nspname, relname,
        EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND refobjsubid > 0),
        array_to_string(ARRAY(
            SELECT coalesce(leaf.relid::oid, used.id) FROM (
                SELECT refobjid FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND refobjsubid > 0
                UNION ALL SELECT (SELECT adrelid FROM pg_attrdef WHERE oid = objid) FROM pg_depend
                WHERE refclassid = c.tableoid AND refobjid = c.oid AND classid = 'pg_attrdef'::regclass) used(id)
            LEFT JOIN LATERAL (
                WITH RECURSIVE below(relid) AS (
                    SELECT used.id UNION SELECT inhrelid FROM pg_inherits JOIN below ON inhparent = relid)
                SELECT relid FROM below) leaf ON true), ' ')
    FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relpersistence <> 't' AND {users_schema}
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')";

pub struct SourceObjects {
    pool: Pool,
    role: String,
    /// Only a survey holds this for long.
    schedule: Mutex<Schedule>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Schedule {
    selection: Selection,
    sequences: Vec<Sequence>,
    wal: String,
    snapshot: String,
    full_due: Option<Instant>,
    large_due: Option<Instant>,
}

#[derive(Default)]
struct Known {
    sequences: HashMap<u32, Sequence>,
    reads_pages: bool,
    /// An entry wants another look at what it is about.
    hinted: bool,
    wake: Option<Wake>,
}

impl SourceObjects {
    pub fn new(config: &Config) -> Self {
        let (role, config) = (ident(config.user()), config.clone());
        let pool = Pool::new(move || config.connect_with(SETTINGS));
        Self { pool, role, schedule: Mutex::default(), known: Mutex::default() }
    }

    fn method(&self) -> Method {
        if self.known.lock().reads_pages { Method::Pages } else { Method::Content }
    }

    fn look(&self, connection: &mut Connection, thorough: bool, survey: &mut dyn Survey) -> Result<Duration> {
        let (schedule, began) = (&mut *self.schedule.lock(), Instant::now());
        let progress = connection.query_one(PROGRESS, &[])?;
        let thorough = thorough | std::mem::take(&mut self.known.lock().hinted);
        self.known.lock().reads_pages = progress.flag(2);
        let is_due = |due: Option<Instant>| thorough || due.is_none_or(|due| began >= due);
        let has_written = std::mem::replace(&mut schedule.wal, progress.text(0).into()) != progress.text(0);

        let mut pause = POLL;
        if is_due(schedule.full_due) {
            schedule.sequences = if progress.flag(4) {
                list_sequences(connection, &schedule.selection, &survey.tables())?
            } else {
                Vec::new()
            };
            self.known.lock().sequences =
                schedule.sequences.iter().map(|sequence| (sequence.oid, sequence.clone())).collect();
            self.read_sequences(connection, &schedule.sequences, survey)?;
            schedule.full_due = Some(began + (began.elapsed() * FULL_THRIFT).max(FULL_AT_LEAST));
        } else if has_written {
            for chunk in schedule.sequences.chunks(CHUNK) {
                for (oid, value) in sequences::glance(connection, chunk)? {
                    survey.found(&Name::Sequence(oid).key(), value.stamp(), 0)?;
                }
            }
            pause = pause.max(began.elapsed() * GLANCE_THRIFT);
        }

        if is_due(schedule.large_due) && (thorough || schedule.snapshot != progress.text(1)) {
            let began = Instant::now();
            if wants_large_objects(&schedule.selection, || survey.tables()) {
                if progress.flag(3) {
                    self.list_large_objects(connection, survey)?;
                }
                survey.complete(Name::LARGE_OBJECTS);
            }
            (schedule.snapshot, schedule.large_due) =
                (progress.text(1).into(), Some(began + began.elapsed() * LARGE_THRIFT));
        }
        Ok(pause)
    }

    fn read_sequences(&self, connection: &mut Connection, all: &[Sequence], survey: &mut dyn Survey) -> Result<()> {
        for chunk in all.chunks(CHUNK) {
            for (sequence, value) in chunk.iter().zip(sequences::read(connection, chunk)?) {
                let key = Name::Sequence(sequence.oid).key();
                match value {
                    Ok(Some(value)) => survey.found(&key, value.stamp(), 0)?,
                    Err(error) if error.code() != Some(LOCK_NOT_AVAILABLE) => {
                        let grant = format!("GRANT SELECT ON SEQUENCE {} TO {};", qualified(&sequence.name), self.role);
                        survey.refuse(&key, error.with_remedy(grant))?;
                    }
                    // It is locked or was just renamed, so its entry has to read it.
                    _ => survey.found(&key, Stamp::default(), 0)?,
                }
            }
        }
        survey.complete(Name::SEQUENCES);
        Ok(())
    }

    fn list_large_objects(&self, connection: &mut Connection, survey: &mut dyn Survey) -> Result<()> {
        large_objects::list(connection, self.method(), |oid, version| match version {
            Some((stamp, bytes)) => survey.found(&Name::Large(oid).key(), stamp, bytes),
            None => {
                let remedy = format!(
                    "GRANT SELECT ON LARGE OBJECT {oid} TO {}; or leave all of them out with exclude = [\"pg_largeobject\"]",
                    self.role
                );
                survey.refuse(&Name::Large(oid).key(), Error::data("our role may not read it").with_remedy(remedy))
            }
        })
    }

    fn retrieve_sequence(&self, connection: &mut Connection, oid: u32) -> Result<Option<Stamp>> {
        let sql =
            "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1";
        let Some(row) = connection.query(sql, &[&oid.to_string()])?.pop() else { return Ok(None) };
        let sequence = Sequence { oid, name: TableName::new(row.text(0), row.text(1)) };
        Ok(sequences::read(connection, &[sequence])?.remove(0)?.map(Value::stamp))
    }
}

/// What belongs to no table goes where every table does, unless a pattern leaves it out by its name.
fn wants_unowned(selection: &Selection, name: &TableName) -> bool {
    let takes_all =
        |glob: &afterimage_core::Glob| glob.0.ends_with('*') && glob.matches_name(&TableName::new(&name.schema, ""));
    let named = |glob: &afterimage_core::Glob| {
        takes_all(glob) || (!glob.0.contains(['*', '?']) && name.schema == "pg_catalog" && glob.matches_name(name))
    };
    selection
        .0
        .iter()
        .any(|rule| rule.include.iter().any(named) && !rule.exclude.iter().any(|glob| glob.matches_name(name)))
}

/// Nothing says which large objects a table refers to, so a table that can refer to any takes them all.
fn wants_large_objects(selection: &Selection, tables: impl FnOnce() -> Vec<Arc<Table>>) -> bool {
    let name = TableName::new("pg_catalog", "pg_largeobject");
    let is_left_out = selection.0.iter().any(|rule| rule.exclude.iter().any(|glob| glob.matches_name(&name)));
    let refers = |table: &Arc<Table>| {
        table
            .columns
            .iter()
            .any(|column| matches!(column.type_name.trim_end_matches("[]").rsplit('.').next(), Some("oid" | "lo")))
    };
    wants_unowned(selection, &name) || (!is_left_out && tables().iter().any(refers))
}

fn list_sequences(connection: &mut Connection, selection: &Selection, tables: &[Arc<Table>]) -> Result<Vec<Sequence>> {
    let replicated: HashSet<u64> = tables.iter().map(|table| table.id.0).collect();
    let mut sequences = Vec::new();
    for row in connection.query(&crate::names::expand(SEQUENCES), &[])? {
        let name = TableName::new(row.text(1), row.text(2));
        let is_used = row.text(4).split(' ').any(|oid| oid.parse().is_ok_and(|oid| replicated.contains(&oid)));
        if is_used || (!row.flag(3) && wants_unowned(selection, &name)) {
            sequences.push(Sequence { oid: row.parse(0)?, name });
        }
    }
    Ok(sequences)
}

impl ObjectSource for SourceObjects {
    /// A sequence is dropped with its definition.
    fn layout(&self) -> Layout {
        Layout::Flat { removable: Name::LARGE_OBJECTS.into() }
    }

    /// Capture makes sure that it is the same database.
    fn open(&self, _: Option<&str>, selection: &Selection, wake: Wake) -> Result<String> {
        *self.schedule.lock() = Schedule { selection: selection.clone(), ..Schedule::default() };
        self.known.lock().wake = Some(wake);
        self.pool.reset().map(|()| String::new()).map_err(passing)
    }

    fn survey(&self, thorough: bool, survey: &mut dyn Survey) -> Result<Duration> {
        self.pool.with(|connection| self.look(connection, thorough, survey)).map_err(passing)
    }

    fn hint(&self, _: &[u8]) {
        let mut known = self.known.lock();
        known.hinted = true;
        let wake = known.wake.clone();
        drop(known);
        wake.inspect(|wake| wake());
    }

    fn label(&self, key: &[u8]) -> Option<String> {
        match Name::of(key).ok()? {
            Name::Sequence(oid) => Some(format!("value of sequence {}", self.known.lock().sequences.get(&oid)?.name)),
            Name::Large(oid) => Some(format!("large object {oid}")),
        }
    }

    fn retriever(&self) -> Result<Box<dyn Retriever + '_>> {
        Ok(Box::new(self))
    }

    fn digest(&self, key: &[u8]) -> Result<Option<Digest>> {
        let Name::Large(oid) = Name::of(key)? else { return Ok(None) };
        self.pool.with(|connection| large_objects::digest(connection, oid))
    }
}

impl Retriever for &SourceObjects {
    fn retrieve(
        &mut self,
        entry: &mut Entry,
        _: &dyn Fn() -> Result<Vec<u8>>,
        content: &mut dyn Write,
    ) -> Result<Outcome> {
        if entry.work == Work::Remove {
            return Ok(Outcome::Done);
        }
        let name = Name::of(&entry.key)?;
        entry.work = if matches!(name, Name::Large(_)) { Work::Put } else { Work::Attributes };
        if entry.work == Work::Attributes && Value::of(entry.stamp).is_some() {
            return Ok(Outcome::Done);
        }
        let retrieved = self.pool.with(|connection| {
            let stamp = match name {
                Name::Sequence(oid) => self.retrieve_sequence(connection, oid),
                Name::Large(oid) => large_objects::pack(connection, self.method(), oid, content),
            };
            match stamp {
                Ok(Some(stamp)) => entry.stamp = stamp,
                Ok(None) => return Ok(Outcome::Stale),
                Err(error) => return setback(connection, error),
            }
            Ok(Outcome::Done)
        });
        retrieved.map_err(passing)
    }
}
