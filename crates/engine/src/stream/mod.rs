//! A stream as a destination, so that sessions copy, hold, release and delay for it as they do for a database.
//!
//! A stream has no transactions, so two things are kept in its [`ledger`] in the state folder. Before messages leave,
//! how far each table will have been sent; after they have arrived, the checkpoint. Whatever is sent again from the
//! checkpoint, after a crash or a rollback, lies within those marks and is flagged.

mod copy;
mod events;
mod ledger;
mod messages;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use afterimage_core::{
    Altered, Destination, Dialect, Durability, Error, Event, Failure, Finding, Loader, Message, Miss, Object, Outlet,
    Refusal, Result, Row, Rows, Schema, Snapshot, Step, Stored, Stream, Table, TableId, Unsettled, Writer,
};
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};

pub use self::copy::copy;
pub use self::events::{EVENTS, event_row};
use self::ledger::{Ledger, Mark};
pub use self::messages::{Messages, Stamp, Tally};

/// A batch is in memory twice as rows and once encoded, and gains nothing from being large.
pub const BATCH_BYTES: usize = 4 << 20;

pub struct StreamDestination {
    stream: Box<dyn Stream>,
    dialect: &'static dyn Dialect,
    path: PathBuf,
    claim: Mutex<Option<Arc<Claim>>>,
}

/// The ledger, until the next claim takes it away. That waits for any send that is under way.
type Claim = RwLock<Option<Mutex<Ledger>>>;

impl StreamDestination {
    /// `dialect` is the source's. No I/O.
    pub fn new(stream: Box<dyn Stream>, dialect: &'static dyn Dialect, ledger: PathBuf) -> Self {
        Self { stream, dialect, path: ledger, claim: Mutex::default() }
    }

    pub fn ledger_path(folder: &Path, source: &str, destination: &str) -> PathBuf {
        folder.join(format!("stream.{source}.{destination}.jsonl"))
    }
}

fn holds_no_rows() -> Error {
    Error::fatal("a stream holds no rows: it only takes messages")
}

fn fenced() -> Error {
    Error::fatal("the stream is no longer this session's")
}

impl Destination for StreamDestination {
    fn dialect(&self) -> &'static dyn Dialect {
        self.dialect
    }

    fn stream(&self) -> Option<&dyn Stream> {
        Some(&*self.stream)
    }

    fn concurrent(&self) -> bool {
        true
    }

    fn place(&self, table: &Table, _: bool) -> Result<Table> {
        Ok(table.clone())
    }

    fn check(&self) -> Vec<Finding> {
        self.stream.check(self.dialect)
    }

    fn claim(&self) -> Result<Stored> {
        let mut claim = self.claim.lock();
        if let Some(earlier) = claim.take() {
            *earlier.write() = None;
        }
        let ledger = Ledger::open(&self.path)?;
        let stored = ledger.stored().clone();
        *claim = Some(Arc::new(RwLock::new(Some(Mutex::new(ledger)))));
        Ok(stored)
    }

    fn writer(&self) -> Result<Box<dyn Writer>> {
        let claim = self.claim.lock().clone().ok_or_else(fenced)?;
        Ok(Box::new(Sender {
            outlet: self.stream.outlet(None)?,
            claim,
            marks: HashMap::default(),
            repeats_copy: false,
            dropped: Vec::new(),
        }))
    }

    fn loader(&self) -> Result<Box<dyn Loader>> {
        Err(holds_no_rows())
    }

    fn has_rows(&self, tables: &[Arc<Table>]) -> Result<Vec<bool>> {
        Ok(vec![false; tables.len()])
    }

    fn prepare(&self, _: &Schema) -> Result<()> {
        Ok(())
    }

    fn settle(&self, _: &[Arc<Table>]) -> Result<Vec<Unsettled>> {
        Ok(Vec::new())
    }

    fn guard(&self, _: &[Arc<Table>]) -> Result<()> {
        Ok(())
    }

    fn snapshot(&self, _: &[Arc<Table>]) -> Result<Box<dyn Snapshot>> {
        Err(holds_no_rows())
    }

    /// Nothing is installed, and the ledger goes with the rest of the state folder.
    fn teardown(&self) -> Result<()> {
        Ok(())
    }
}

/// An outlet that keeps the ledger.
struct Sender {
    outlet: Box<dyn Outlet>,
    claim: Arc<Claim>,
    /// For each table with messages that have not been sent: the ledger's mark, and the last of them.
    marks: HashMap<TableId, (Option<Mark>, Mark)>,
    /// Something of the table that is being copied had been sent before the copy began.
    repeats_copy: bool,
    /// Since the last commit.
    dropped: Vec<TableId>,
}

impl Outlet for Sender {
    fn add(&mut self, message: &Message<'_>) -> Result<()> {
        let id = message.table.id;
        let sent = match self.marks.get(&id) {
            Some(&(sent, _)) => sent,
            None => self.claim.read().as_ref().ok_or_else(fenced)?.lock().mark(id),
        };
        let (mark, resend) = match message.event {
            Event::Reset => {
                self.repeats_copy = sent.is_some();
                // A copy that is the first thing sent of its table has nothing to replace.
                if !self.repeats_copy {
                    return Ok(());
                }
                (Mark::default(), true)
            }
            // A copy's mark comes before any change, and only says that something was sent.
            Event::Read(_) => (Mark::default(), self.repeats_copy),
            _ => {
                let mark = (message.commit.position, message.order.total);
                (mark, sent >= Some(mark))
            }
        };
        self.marks.insert(id, (sent, mark));
        self.outlet.add(&Message { resend, ..*message })
    }

    fn send(&mut self) -> Result<(), Refusal> {
        let claim = self.claim.read();
        let ledger = claim.as_ref().ok_or_else(fenced)?;
        let further = self.marks.drain().filter(|&(_, (sent, last))| sent < Some(last));
        ledger.lock().advance(further.map(|(id, (_, last))| (id, last)).collect())?;
        self.outlet.send()
    }

    fn discard(&mut self) {
        self.marks.clear();
        self.outlet.discard();
    }

    fn sync(&mut self) -> Result<()> {
        self.outlet.sync()
    }
}

impl Writer for Sender {
    fn outlet(&mut self) -> Option<&mut dyn Outlet> {
        Some(self)
    }

    fn write(&mut self, _: &[Step<'_>]) -> Result<Vec<Miss>, Failure> {
        Err(Failure { step: 0, change: None, error: holds_no_rows() })
    }

    fn find(&mut self, _: &Arc<Table>, _: Row<'_>, _: usize) -> Result<Rows> {
        Err(holds_no_rows())
    }

    /// Each message has the shape of its own time.
    fn alter(&mut self, before: Option<&Arc<Table>>, after: Option<&Arc<Table>>) -> Result<Altered> {
        self.dropped.extend(before.filter(|_| after.is_none()).map(|table| table.id));
        Ok(Altered::InPlace)
    }

    fn define(&mut self, _: &Object) -> Result<()> {
        Ok(())
    }

    /// The ledger is in the state folder, and goes back only with the log.
    fn commit(&mut self, _: Option<(&str, &str)>, store: &[(String, Option<String>)], _: Durability) -> Result<()> {
        self.outlet.sync()?;
        self.claim.read().as_ref().ok_or_else(fenced)?.lock().store(store, std::mem::take(&mut self.dropped))
    }

    fn roll_back(&mut self) -> Result<()> {
        self.dropped.clear();
        self.discard();
        Ok(())
    }

    fn ping(&mut self) -> Result<()> {
        Ok(())
    }

    fn set_impatient(&mut self, _: bool) -> Result<()> {
        Ok(())
    }
}
