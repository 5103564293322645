//! What a source provides. Every call blocks; the engine gives each long one a thread.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::activity::ObjectSource;
use crate::{Commit, Dialect, Error, Finding, Mark, Object, Position, Record, Result, Rows, Selection, Table};

pub trait Source: Send + Sync {
    fn dialect(&self) -> &'static dyn Dialect;

    /// Tests every prerequisite, and changes nothing.
    fn check(&self, selection: &Selection) -> Vec<Finding>;

    /// As [`Destination::database`](crate::Destination::database).
    fn database(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Makes the source record the selected tables' changes. It runs at every start, so it is idempotent, and quick
    /// when there is nothing to do. `resume` is what the log holds, and is `None` for a new log: only then may a
    /// new history begin. Otherwise a history that cannot continue from there is a `Fatal` error.
    ///
    /// Returns where a new log starts. Each selected table that the result (for a new log) or `resume` does not
    /// hold reaches the log as an [`Alter`](crate::Alter), at or before the position of any later snapshot.
    fn install(&self, selection: &Selection, resume: Option<&Resume>) -> Result<Resume>;

    /// Feeds `sink` every transaction after `resume`, in commit order, until the sink says to stop or an error comes.
    /// It is called again after either, and so checks each time that the history has no gap.
    fn capture(&self, resume: Resume, sink: &mut dyn Sink) -> Result<()>;

    /// Whether transactions that the log lost in a crash come again with the same positions and contents.
    /// If not, readers see only what the log has on disk.
    fn resends(&self) -> bool;

    /// A position at or after everything committed so far, which capture reaches promptly with no further writes.
    fn barrier(&self) -> Result<Position>;

    /// Commits a mark, after all that was committed before the call. Capture gives it as a [`Record::Mark`], at or
    /// before any later barrier. It needs an earlier `install`, in any process. After an error it may have been
    /// written all the same, and rarely one is written twice.
    fn mark(&self, _mark: &Mark) -> Result<()> {
        Err(Error::usage("this source cannot carry events"))
    }

    /// The statements by which an application comes to issue an event: any grant, and then the call. No I/O.
    fn event_statements(&self, _code: u8) -> Vec<String> {
        Vec::new()
    }

    /// Tests what a sync point needs beyond `check`, and changes nothing.
    fn check_as_shard(&self) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// The state through one position, which capture reaches promptly with no further writes. It holds the
    /// selected tables for which `wanted` is true, and keeps them from being rewritten while it is open.
    fn snapshot(&self, wanted: &dyn Fn(&Table) -> bool) -> Result<(Position, Box<dyn Snapshot>)>;

    /// A snapshot that was taken earlier and kept, for a source that cannot always take one. A new destination starts
    /// with it, if the log reaches back to its position.
    fn kept_snapshot(&self, _wanted: &dyn Fn(&Table) -> bool) -> Result<Option<(Position, Box<dyn Snapshot>)>> {
        Ok(None)
    }

    /// The objects whose changes this source's log does not carry, for one destination of its own dialect. No I/O.
    fn objects(&self) -> Option<Box<dyn ObjectSource>> {
        None
    }

    /// How much of its own log the source keeps for us, if it keeps any. It is asked every few seconds.
    fn retained_bytes(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Takes one step in stopping the writes to these tables.
    fn set_writes(&self, _tables: &[Arc<Table>], _step: crate::Writes) -> Result<()> {
        Err(crate::Error::usage("writes cannot be stopped at this kind of source")
            .with_remedy("stop the application, then run `afterimage wait` and `afterimage verify`"))
    }

    /// The counters that give these tables' columns their values, and the sequences that no column can stand for.
    fn counters(&self, _tables: &[Arc<Table>]) -> Result<Vec<crate::Counter>> {
        Ok(Vec::new())
    }

    /// Before `check` and `install`: has a source whose address names one schema read these too.
    fn add_schemas(&self, _schemas: &[String]) -> Result<()> {
        Ok(())
    }

    /// Removes all that `install` added and undoes what it changed. Idempotent.
    fn teardown(&self) -> Result<()>;
}

/// Where capture goes on from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    /// Tells this source's history from any other. It never changes for one log.
    pub identity: String,
    pub position: Position,
    /// Whatever else the source needs to continue from `position`, as it last gave it to [`Sink::set_token`].
    pub token: Vec<u8>,
    /// The definitions in force at `position`.
    pub tables: Vec<Arc<Table>>,
}

/// The log, as capture sees it. No call waits for apply, and a transaction of any size fits.
///
/// There is always a current transaction, which starts empty. Whatever is neither committed nor prepared when
/// [`Source::capture`] returns is dropped.
pub trait Sink {
    /// Adds to the current transaction.
    fn record(&mut self, record: Record<'_>) -> Result<()>;

    /// Commits the current transaction. An empty one only moves the position.
    fn commit(&mut self, commit: Commit) -> Result<()>;

    /// How many records the current transaction has been given, rolled back or not.
    fn savepoint(&self) -> u64;

    /// Voids the current transaction's records from this savepoint on.
    fn roll_back_to(&mut self, savepoint: u64) -> Result<()>;

    /// Drops the current transaction.
    fn abort(&mut self) -> Result<()>;

    /// Sets the current transaction aside under a name, while it is still open at the source.
    fn suspend(&mut self, name: &str) -> Result<()>;

    /// Sets the current transaction aside under its global id. The source will not send it again once
    /// its position is acknowledged, so the log keeps it across restarts. Where a source's names hold more than the
    /// global id, the rest follows it after a NUL.
    fn prepare(&mut self, name: &str, at: Commit) -> Result<()>;

    /// Makes a suspended or prepared transaction the current one. False if there is none of that name.
    fn resume(&mut self, name: &str) -> Result<bool>;

    /// Says, between transactions, that nothing else commits through `position`.
    fn advance(&mut self, position: Position) -> Result<()>;

    /// Sets the token that is stored with the next commit, prepare or advance, and with all after it.
    fn set_token(&mut self, token: &[u8]);

    /// Shows readers all that was committed. Call it whenever the source has nothing more at hand.
    /// It reaches the disk a moment later.
    fn flush(&mut self) -> Result<()>;

    /// Flushes, and waits for the disk.
    fn sync(&mut self) -> Result<()>;

    /// The most that may be acknowledged to the source.
    fn durable(&self) -> Position;

    /// Cheap. Ask between messages and at least every 100 ms. When it is true, sync, acknowledge and return.
    fn should_stop(&mut self) -> bool;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Schema {
    pub tables: Vec<Arc<Table>>,
    /// What the tables need and what stands on them, for a destination of the same dialect.
    pub objects: Vec<Object>,
}

/// One consistent state of a database, which several threads can read.
pub trait Snapshot: Send + Sync {
    /// The definitions as of the snapshot.
    fn schema(&self) -> &Schema;

    /// Splits a table into at most `most` parts that together hold each row once; at least one, and
    /// more only if the table is large. It is cheap, as it is asked of every table.
    fn parts(&self, table: &Table, most: usize) -> Result<Vec<Part>>;

    /// A reader for one thread.
    fn scanner(&self) -> Result<Box<dyn Scanner + '_>>;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Part {
    /// The connector's own bounds. Empty means the whole table.
    pub range: String,
    pub estimated_rows: u64,
}

pub trait Scanner: Send {
    /// Gives the part's rows in chunks of bounded size, with the cells that `table.columns` names.
    /// If `native` names a format that this connector can write for the table, the chunks may be in that.
    fn scan(
        &mut self,
        table: &Table,
        part: &Part,
        native: Option<&str>,
        each: &mut dyn FnMut(Chunk<'_>) -> Result<()>,
    ) -> Result<()>;
}

#[derive(Clone, Copy)]
pub enum Chunk<'a> {
    Rows(&'a Rows),
    /// The next bytes of the part, in the format that [`Loader::start`](crate::Loader::start) asked for.
    Native {
        bytes: &'a [u8],
        rows: u64,
    },
}
