//! A published log as a source.
//!
//! Positions are those of the database that it comes from. The reader's own log says where to go on, and each run says
//! which commit came before it, so nothing is applied twice, and nothing that retention took is passed over.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use afterimage_core::wire::Decoder;
use afterimage_core::{
    Commit, Dialect, Error, Finding, Position, Record, Result, Resume, Selection, Sink, Snapshot, Source, Table,
    TableId,
};
use parking_lot::Mutex;

use super::copies::{Wanted, objects_stay_behind};
use super::follower::Follower;
use super::runs::{Ends, Joined, Joiner, Label, Span};
use super::snapshot::Published;
use super::store::{LOG, Store};
use super::{LOG_TIMEOUT, Nats};
use crate::address::Address;

/// The address of a stream that holds a log.
pub struct PublishedLog {
    nats: Nats,
    skips_first_copy: bool,
}

impl PublishedLog {
    /// A bad address is a `Usage` error, which never repeats a secret.
    pub fn parse(address: &str) -> Result<Self> {
        let mut address = Address::parse(address);
        address.option("format", "log", |text| (text == "log").then_some(()))?;
        let is_new = |text: &str| ["first", "new"].contains(&text).then(|| text == "new");
        let skips_first_copy = address.option("copy", "first or new", is_new)?.unwrap_or(false);
        let nats = Nats::parse(&mut address, LOG_TIMEOUT)?;
        address.refuse_other_options().map(|()| Self { nats, skips_first_copy })
    }

    /// Asks the stream what kind of database its log comes from.
    pub fn dialect(&self) -> Result<String> {
        label(&Store::open(&self.nats, None)?).map(|label| label.dialect)
    }

    pub fn source(self, dialect: &'static dyn Dialect) -> Box<dyn Source> {
        let skips_first_copy = Arc::new(self.skips_first_copy.into());
        Box::new(LogSource { nats: self.nats, dialect, skips_first_copy, known: Mutex::default() })
    }
}

/// There is one as soon as the first copy has begun.
fn label(store: &Store) -> Result<Label> {
    let found = store.last(LOG)?.map_or_else(|| store.last("copy.>"), |message| Ok(Some(message)))?;
    Ok(found.map_or_else(|| store.end(), Ok)?.label)
}

struct LogSource {
    nats: Nats,
    dialect: &'static dyn Dialect,
    skips_first_copy: Arc<AtomicBool>,
    known: Mutex<Known>,
}

/// What the reader's own log holds.
#[derive(Default)]
struct Known {
    identity: Option<String>,
    /// Where it started, which can be ahead of what has been published.
    position: Position,
    tables: BTreeMap<TableId, Arc<Table>>,
}

impl LogSource {
    fn open(&self) -> Result<Store> {
        let identity = self.known.lock().identity.clone();
        Store::open(&self.nats, identity.as_deref())
    }

    fn know(&self, resume: &Resume) {
        let tables = resume.tables.iter().map(|table| (table.id, table.clone())).collect();
        *self.known.lock() = Known { identity: Some(resume.identity.clone()), position: resume.position, tables };
    }

    fn first_copy(&self) -> Result<Option<Published>> {
        if self.skips_first_copy.load(Relaxed) {
            return Ok(None);
        }
        Published::first(self.open()?, self.skips_first_copy.clone())
    }

    /// A consumer can be on a server that lacks what the stream's leader has, so only the leader's word makes a gap.
    fn missed(&self, store: &Store, position: Position) -> Result<()> {
        let found = store.find(position)?.ok_or_else(|| self.gap(position))?;
        let Span { committed, .. } = found.label.span;
        // It is the last message that the reader could go on from. Either it brings nothing new, or its run has a hole.
        let is_gap = match committed <= position {
            true => store.next(LOG, found.sequence + 1)?.is_some_and(|next| next.label.span.after > position),
            false => !store.read_run(LOG, found.run_start(), |_| Ok(()))?,
        };
        Err(if is_gap { self.gap(position) } else { store.failed("some of its log was not delivered") })
    }

    fn gap(&self, position: Position) -> Error {
        let stream = &self.nats.stream;
        Error::fatal(format!("the stream {stream} has a gap: it no longer holds all that came after {position}")).with_remedy(
            "raise the stream's limits, run `afterimage teardown`, and start again with existing_rows = \"replace\"",
        )
    }
}

impl Source for LogSource {
    fn dialect(&self) -> &'static dyn Dialect {
        self.dialect
    }

    fn check(&self, _: &Selection) -> Vec<Finding> {
        let found = self.open().and_then(|store| label(&store));
        let found = found.map(|label| format!("the stream {} holds a log of {}", self.nats.stream, label.dialect));
        let objects = (self.dialect.name() == "postgres").then(objects_stay_behind);
        [found.map_or_else(Finding::from, Finding::ok)].into_iter().chain(objects).collect()
    }

    /// Every published table is logged, whatever the selection, so a subscription can grow with no more to arrange.
    fn install(&self, _: &Selection, resume: Option<&Resume>) -> Result<Resume> {
        if let Some(resume) = resume {
            self.know(resume);
            return Ok(resume.clone());
        }
        let Label { log, dialect, .. } = self.open()?.end()?.label;
        if dialect != self.dialect.name() {
            return Err(Error::fatal(format!("the stream now holds a log of {dialect}"))
                .with_remedy("run `afterimage teardown`"));
        }
        self.known.lock().identity = Some(log.clone());
        let copy = self.first_copy()?.map_or_else(|| Published::ask(self.open()?, Wanted::Definitions), Ok)?;
        let (position, tables) = (copy.manifest.position, copy.manifest.schema.tables.clone());
        let start = Resume { identity: log, position, token: Vec::new(), tables };
        self.know(&start);
        Ok(start)
    }

    fn capture(&self, resume: Resume, sink: &mut dyn Sink) -> Result<()> {
        self.know(&resume);
        let store = self.open()?;
        let start = store.find(resume.position)?.ok_or_else(|| self.gap(resume.position))?;
        let mut follower = Follower::start(&store, start.run_start())?;
        let (mut joiner, mut decoder) = (Joiner::default(), Decoder::default());
        let mut intake = Intake { sink, known: &self.known, position: resume.position };
        while !intake.sink.should_stop() {
            let message = match follower.next(Duration::ZERO)? {
                None => intake.sink.flush().and_then(|()| follower.next(Duration::from_millis(100)))?,
                at_hand => at_hand,
            };
            let Some(message) = message else { continue };
            let Label { part, ends, span, .. } = message.label;
            if part == 0 {
                // The publisher may have been killed within the last run.
                intake.abort()?;
                decoder = Decoder::default();
            }
            match joiner.join(&message)? {
                _ if span.after > intake.position => return self.missed(&store, intake.position),
                Joined::Stray if span.committed > intake.position => return self.missed(&store, intake.position),
                Joined::Stray => intake.abort()?,
                Joined::Piece => {}
                Joined::Frame(frame) => decoder.play(&frame, &mut intake)?,
            }
            if ends == Ends::Run {
                intake.advance(span.through)?;
            }
        }
        intake.sink.sync()
    }

    fn resends(&self) -> bool {
        true
    }

    /// What the publisher has not published yet is beyond it.
    fn barrier(&self) -> Result<Position> {
        let published = self.open()?.end()?.label.span.through;
        Ok(published.max(self.known.lock().position))
    }

    fn snapshot(&self, wanted: &dyn Fn(&Table) -> bool) -> Result<(Position, Box<dyn Snapshot>)> {
        let tables: Vec<_> = self.known.lock().tables.values().cloned().collect();
        let ids = tables.iter().filter(|table| wanted(table)).map(|table| table.id).collect();
        Ok(Published::ask(self.open()?, Wanted::Tables(ids))?.into_snapshot(wanted))
    }

    fn kept_snapshot(&self, wanted: &dyn Fn(&Table) -> bool) -> Result<Option<(Position, Box<dyn Snapshot>)>> {
        Ok(self.first_copy()?.map(|copy| copy.into_snapshot(wanted)))
    }

    fn teardown(&self) -> Result<()> {
        Ok(())
    }
}

/// Passes on what the log does not have yet.
struct Intake<'a> {
    sink: &'a mut dyn Sink,
    known: &'a Mutex<Known>,
    position: Position,
}

fn only_commits<T>() -> Result<T> {
    Err(Error::fatal("the stream holds a transaction that is not committed"))
}

impl Sink for Intake<'_> {
    #[inline]
    fn record(&mut self, record: Record<'_>) -> Result<()> {
        if let Record::Alter(alter) = record {
            let tables = &mut self.known.lock().tables;
            tables.remove(&alter.id);
            tables.extend(alter.table.clone().map(|table| (alter.id, table)));
        }
        self.sink.record(record)
    }

    fn commit(&mut self, commit: Commit) -> Result<()> {
        if commit.position <= self.position {
            return self.sink.abort();
        }
        self.position = commit.position;
        self.sink.commit(commit)
    }

    fn savepoint(&self) -> u64 {
        self.sink.savepoint()
    }

    fn roll_back_to(&mut self, _: u64) -> Result<()> {
        only_commits()
    }

    fn abort(&mut self) -> Result<()> {
        self.sink.abort()
    }

    fn suspend(&mut self, _: &str) -> Result<()> {
        only_commits()
    }

    fn prepare(&mut self, _: &str, _: Commit) -> Result<()> {
        only_commits()
    }

    fn resume(&mut self, _: &str) -> Result<bool> {
        only_commits()
    }

    fn advance(&mut self, position: Position) -> Result<()> {
        if position <= self.position {
            return Ok(());
        }
        self.position = position;
        self.sink.advance(position)
    }

    fn set_token(&mut self, _: &[u8]) {}

    fn flush(&mut self) -> Result<()> {
        self.sink.flush()
    }

    fn sync(&mut self) -> Result<()> {
        self.sink.sync()
    }

    fn durable(&self) -> Position {
        self.sink.durable()
    }

    fn should_stop(&mut self) -> bool {
        self.sink.should_stop()
    }
}
