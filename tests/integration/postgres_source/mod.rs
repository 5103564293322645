//! PostgreSQL as a source, with no engine: what does the connector write to a real log?

mod definitions;
mod history;
mod install;
mod rows;
mod snapshots;
mod unwatched;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use afterimage_core::{
    Cell, Commit, Error, ErrorKind, Glob, Position, Record, Result, Row, RowsAfter, Rule, Selection, Sink, Source,
    Table,
};
use afterimage_log::{Log, Settings, Writer};
use tempfile::TempDir;

use crate::lab::*;

/// A source and its log.
struct Tap {
    /// Of what it installs.
    name: String,
    source: Box<dyn Source>,
    selection: Selection,
    log: Log,
    /// How far the log was shown.
    shown: Position,
    /// Capture waits while a test holds this, as it would for a slow disk.
    stall: Mutex<()>,
    _folder: TempDir,
}

impl Tap {
    fn on(database: &PgDatabase) -> Tap {
        Tap::with(&database.url(), vec![Rule::everything()])
    }

    fn with(address: &str, rules: Vec<Rule>) -> Tap {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let replication = format!("testingtap_{:08x}", COUNT.fetch_add(1, Ordering::Relaxed));
        let (source, selection) = (afterimage_postgres::source(address, &replication).unwrap(), Selection(rules));
        let (start, folder) = (retried(|| source.install(&selection, None)).unwrap(), scratch());
        let log = Log::create(folder.path(), Settings::default(), &start).unwrap();
        Tap {
            name: format!("afterimage_{replication}"),
            source,
            selection,
            log,
            shown: start.position,
            stall: Mutex::default(),
            _folder: folder,
        }
    }

    /// What a start of the process does before it captures.
    fn restart(&self) -> Result<()> {
        retried(|| self.source.install(&self.selection, Some(&self.log.resume()))).map(drop)
    }

    /// Why it can neither start nor capture.
    #[track_caller]
    fn refusal(&self) -> String {
        let errors = [self.restart(), self.capture(&AtomicU64::new(u64::MAX))].map(Result::unwrap_err);
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::Fatal && error.remedy().is_some()), "{errors:?}");
        assert_eq!(errors[0].cause(), errors[1].cause());
        errors[0].cause().into()
    }

    fn capture(&self, goal: &AtomicU64) -> Result<()> {
        retried(|| {
            let resume = self.log.resume();
            let mut sink =
                Until { position: resume.position, writer: self.log.writer(true)?, goal, stall: &self.stall };
            self.source.capture(resume, &mut sink)
        })
    }

    /// Captures all that is committed, and gives the new records about tables.
    fn catch_up(&mut self) -> Vec<String> {
        let barrier = retried(|| self.source.barrier()).unwrap();
        self.capture(&AtomicU64::new(barrier.0)).unwrap();
        self.news().into_iter().filter(|line| !line.starts_with("object")).collect()
    }

    /// Captures while `work` runs, and then all that is committed. Gives all the new records.
    fn during(&mut self, work: impl FnOnce(&Tap)) -> Vec<String> {
        struct StopOnPanic<'a>(&'a AtomicU64);
        impl Drop for StopOnPanic<'_> {
            fn drop(&mut self) {
                self.0.fetch_min(if std::thread::panicking() { 0 } else { u64::MAX }, Ordering::Relaxed);
            }
        }
        let goal = AtomicU64::new(u64::MAX);
        std::thread::scope(|scope| {
            let _stop = StopOnPanic(&goal);
            scope.spawn(|| self.capture(&goal).unwrap());
            work(self);
            goal.store(retried(|| self.source.barrier()).unwrap().0, Ordering::Relaxed);
        });
        self.news()
    }

    fn news(&mut self) -> Vec<String> {
        let (mut reader, mut lines) = (self.log.reader(self.shown).unwrap().unwrap(), Vec::new());
        while reader.peek().unwrap().is_some() {
            while let Some(record) = reader.next_record().unwrap() {
                lines.push(show(record));
            }
        }
        self.shown = reader.through();
        lines
    }

    /// The definitions at the log's end.
    fn tables(&self) -> Vec<String> {
        let mut tables: Vec<_> = self.log.resume().tables.iter().map(|table| show_table(table)).collect();
        tables.sort();
        tables
    }

    /// A query about its slot.
    fn slot(&self, columns: &str) -> String {
        format!("select {columns} from pg_replication_slots where slot_name = '{}'", self.name)
    }
}

fn only(include: &[&str], exclude: &[&str]) -> Rule {
    let globs = |patterns: &[&str]| patterns.iter().map(|pattern| Glob(pattern.to_string())).collect();
    Rule { include: globs(include), exclude: globs(exclude), ..Rule::everything() }
}

/// Tries again after `Transient` errors, as the engine does.
fn retried<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut result = Err(Error::transient("not tried"));
    eventually(|| {
        result = attempt();
        !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Transient)
    });
    result
}

/// Makes a role that has what the manual asks for and no more, and gives its address.
fn plain_role(database: &PgDatabase) -> (String, String) {
    let (role, name) = (format!("{}_owner", database.name), &database.name);
    database.script(&format!(
        "create role {role} login replication; grant create on database {name} to {role}; grant all on schema public to {role}"
    ));
    (database.url_as(&role), role)
}

fn show(record: Record<'_>) -> String {
    match record {
        Record::Change(table, change) => {
            let old = change.old.map_or(String::new(), |old| format!(" from {}", show_row(old)));
            format!("{:?} {} {}{old}", change.op, table.name.name, show_row(change.row))
        }
        Record::Truncate(tables) => {
            format!("Truncate {}", Vec::from_iter(tables.iter().map(|it| &*it.name.name)).join(" "))
        }
        Record::Alter(alter) => match (&alter.table, &alter.rows) {
            (None, _) => "Drop".into(),
            (Some(table), RowsAfter::Logged) => format!("Alter {}", show_table(table)),
            (Some(table), RowsAfter::Recopy(_)) => format!("Recopy {}", show_table(table)),
            (Some(table), RowsAfter::Lost(error)) => {
                assert_eq!(error.remedy(), Some(&*format!("afterimage recopy {}", table.name)));
                format!("Lost {}", show_table(table))
            }
        },
        Record::Mark(mark) => format!("{mark:?}"),
        Record::Object(object) => {
            format!("object {}{}", object.label, if object.native.is_none() { " dropped" } else { "" })
        }
    }
}

/// `*` marks the key, `=` a column's fill and `!` a table that cannot be captured.
fn show_table(table: &Table) -> String {
    let columns = table.columns.iter().enumerate().map(|(at, column)| {
        let fill = column.fill.as_ref().map_or(String::new(), |fill| format!("={}", fill.escape_ascii()));
        format!("{}{}{fill}", column.name, if table.key.contains(&at) { "*" } else { "" })
    });
    let held = if table.unsupported.is_some() { "!" } else { "" };
    format!("{}({}){held}", table.name.name, Vec::from_iter(columns).join(" "))
}

/// `?` is a cell that was not sent. A long value shows as its length.
fn show_row(row: Row<'_>) -> String {
    let cells = row.cells().map(|cell| match cell {
        Cell::Null => "NULL".into(),
        Cell::Unsent => "?".into(),
        Cell::Value(bytes) if bytes.len() > 40 => format!("<{}>", bytes.len()),
        Cell::Value(bytes) => String::from_utf8_lossy(bytes).into_owned(),
    });
    Vec::from_iter(cells).join("|")
}

/// A sink that says to stop once it has reached a position.
struct Until<'a> {
    writer: Writer,
    position: Position,
    goal: &'a AtomicU64,
    stall: &'a Mutex<()>,
}

impl Sink for Until<'_> {
    fn record(&mut self, record: Record<'_>) -> Result<()> {
        self.writer.record(record)
    }

    fn commit(&mut self, commit: Commit) -> Result<()> {
        drop(self.stall.lock());
        self.position = commit.position;
        self.writer.commit(commit)
    }

    fn savepoint(&self) -> u64 {
        self.writer.savepoint()
    }

    fn roll_back_to(&mut self, savepoint: u64) -> Result<()> {
        self.writer.roll_back_to(savepoint)
    }

    fn abort(&mut self) -> Result<()> {
        self.writer.abort()
    }

    fn suspend(&mut self, name: &str) -> Result<()> {
        self.writer.suspend(name)
    }

    fn prepare(&mut self, name: &str, at: Commit) -> Result<()> {
        self.writer.prepare(name, at)
    }

    fn resume(&mut self, name: &str) -> Result<bool> {
        self.writer.resume(name)
    }

    fn advance(&mut self, position: Position) -> Result<()> {
        assert!(position > self.position, "an advance has to move forwards");
        self.position = position;
        self.writer.advance(position)
    }

    fn set_token(&mut self, token: &[u8]) {
        self.writer.set_token(token);
    }

    fn flush(&mut self) -> Result<()> {
        self.writer.flush()
    }

    fn sync(&mut self) -> Result<()> {
        self.writer.sync()
    }

    fn durable(&self) -> Position {
        self.writer.durable()
    }

    fn should_stop(&mut self) -> bool {
        self.position.0 >= self.goal.load(Ordering::Relaxed)
    }
}
