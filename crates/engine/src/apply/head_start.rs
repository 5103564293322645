//! A head start: while one batch is written, a second connection writes the part of the next that does not depend on it.
//!
//! The two still commit in order, so the destination shows only states that the source had. No database can see that
//! the later one waits for the earlier through us, so it gives way: to whatever waits for it, and at any lock
//! wait, error or miss of its own. Its batch is then written whole, like any other.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use afterimage_core::{Destination, Error, Result, Writer, joined};
use parking_lot::Mutex;

use super::read::Filled;
use super::trouble::Halt;
use super::write::{Resolved, write};
use crate::batch::{Footprint, Part, steps};
use crate::entry::Entries;
use crate::plan::Plan;

/// How often a head start that is done looks whether something waits for it.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// One that gave way was wasted work, so the next comes no sooner than this.
const PAUSE: Duration = Duration::from_secs(60);

/// The lock only hands a writer from one thread to the next.
pub type SharedWriter = Arc<Mutex<Box<dyn Writer>>>;

pub fn share(writer: Box<dyn Writer>) -> SharedWriter {
    Arc::new(Mutex::new(writer))
}

#[derive(Default)]
pub struct HeadStarts {
    /// The session's other connection, for the length of a turn.
    second: Option<SharedWriter>,
    /// One whose earlier batch has not committed. It gives way if the sender is dropped unused.
    waiting: Option<(HeadStart, Sender<()>)>,
    gave_way_at: Arc<Mutex<Option<Instant>>>,
}

/// It gives what its batch had to keep clear of, or `None` if it gave way.
type HeadStart = JoinHandle<Result<Option<Footprint>>>;

/// The connection that is to write a batch, with the head start that it may have on it.
pub struct BatchWriter {
    writer: SharedWriter,
    head_start: Option<HeadStart>,
}

impl BatchWriter {
    /// Writes whatever the head start has not.
    pub fn write(self, plan: &Plan, entries: &Entries, filled: &Filled) -> Result<Vec<Resolved>, Halt> {
        let footprint = self.head_start.map_or(Ok(None), |head_start| joined(head_start.join()))?;
        write(&mut **self.writer.lock(), plan, entries, filled, footprint.as_ref().map_or(Part::Whole, Part::Rest))
    }
}

impl HeadStarts {
    pub fn may_start(&self, destination: &dyn Destination) -> bool {
        destination.takes_head_starts() && self.gave_way_at.lock().is_none_or(|then| then.elapsed() >= PAUSE)
    }

    /// `earlier` is being written, and is all that its transaction writes. Both batches are divisible.
    pub fn start(&mut self, destination: &dyn Destination, earlier: &Filled, later: &Arc<Filled>) {
        let footprint = earlier.batch.footprint(&later.batch);
        if !footprint.lets_any_by(&later.batch) {
            return;
        }
        let gave_way_at = self.gave_way_at.clone();
        let give_way = move |error: Error| {
            tracing::debug!("a head start gave way: {}", error.cause());
            *gave_way_at.lock() = Some(Instant::now());
        };
        let writer = match self.second.clone().map_or_else(|| destination.writer().map(share), Ok) {
            Ok(writer) => self.second.insert(writer).clone(),
            Err(error) => return give_way(error),
        };
        let (later, (go_on, told)) = (later.clone(), channel());
        let head_start = std::thread::spawn(move || {
            let writer = &mut **writer.lock();
            let is_kept = write_early(writer, &later, &footprint, &told).map_err(give_way).is_ok();
            if !is_kept {
                writer.roll_back()?;
            }
            writer.set_impatient(false).map(|()| is_kept.then_some(footprint))
        });
        self.waiting = Some((head_start, go_on));
    }

    /// For the next batch, once the last has committed. A head start's connection becomes the session's own.
    pub fn take_over(&mut self, writer: &mut SharedWriter) -> BatchWriter {
        let head_start = self.waiting.take().zip(self.second.as_mut()).map(|((head_start, go_on), second)| {
            std::mem::swap(writer, second);
            _ = go_on.send(());
            head_start
        });
        BatchWriter { writer: writer.clone(), head_start }
    }

    /// Closes the second connection, and undoes a head start whose earlier batch has failed.
    pub fn end(&mut self) {
        self.second = None;
        if let Some((head_start, go_on)) = self.waiting.take() {
            drop(go_on);
            drop(joined(head_start.join()));
        }
    }
}

fn write_early(writer: &mut dyn Writer, later: &Filled, footprint: &Footprint, told: &Receiver<()>) -> Result<()> {
    let began = Instant::now();
    writer.set_impatient(true)?;
    let steps = Vec::from_iter(steps(later.batch.sections(), Part::Early(footprint)).map(|(_, step)| step));
    if !writer.write(&steps).map_err(|failure| failure.error)?.is_empty() {
        return Err(Error::data("it missed a row"));
    }
    tracing::debug!("a head start on {} changes took {:.0?}", later.batch.changes(), began.elapsed());
    loop {
        match told.recv_timeout(LOOK_EVERY) {
            Ok(()) => return Ok(()),
            Err(RecvTimeoutError::Timeout) if !writer.is_in_the_way()? => {}
            Err(RecvTimeoutError::Timeout) => return Err(Error::transient("another transaction waits for it")),
            Err(RecvTimeoutError::Disconnected) => return Err(Error::transient("the batch before it failed")),
        }
    }
}
