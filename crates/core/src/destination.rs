//! What a destination provides. Every call blocks.
//!
//! A destination sees only tables that [`Destination::place`] gave, and only rows in its own dialect.
//! Its triggers and foreign keys never act on replicated rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::activity::ObjectTarget;
use crate::{
    Change, Chunk, Dialect, Error, Finding, Object, Op, Outlet, Result, Row, Rows, Schema, Snapshot, Stream, Table,
};

/// The engine's checkpoints and table entries, which a destination keeps without reading them.
pub type Stored = BTreeMap<String, String>;

/// One destination, as fed by one source. Several of these can share a database.
pub trait Destination: Send + Sync {
    fn dialect(&self) -> &'static dyn Dialect;

    /// The stream, if this is one and not a database. It then gets messages, through [`Writer::outlet`], and no steps.
    fn stream(&self) -> Option<&dyn Stream> {
        None
    }

    /// Whether several transactions can write at once.
    fn concurrent(&self) -> bool;

    /// Whether two transactions that write different rows seldom wait for each other, each statement sees all that was
    /// committed before it, and [`Writer::is_in_the_way`] knows the answer.
    fn takes_head_starts(&self) -> bool {
        false
    }

    /// The table as it is here: the same id, columns and key, with this dialect's types and its usual schema.
    /// `renamed` says that the user chose `table.name`, so its schema is to be kept if that is possible.
    /// A table that cannot be represented is a `Data` error. No I/O.
    fn place(&self, table: &Table, renamed: bool) -> Result<Table>;

    /// Tests every prerequisite, and changes nothing.
    fn check(&self) -> Vec<Finding>;

    /// Tells this database from any other that is running now, a copy of it too, however its address is spelled.
    fn database(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Installs the control table if need be, and fences: from now on, no writer or loader from an earlier
    /// claim can commit, in this process or any other. Theirs fail with a `Fatal` error. Returns what is stored.
    fn claim(&self) -> Result<Stored>;

    /// What each other replication into this database has stored, where we may read it.
    fn neighbours(&self) -> Result<Vec<Stored>> {
        Ok(Vec::new())
    }

    fn writer(&self) -> Result<Box<dyn Writer>>;

    fn loader(&self) -> Result<Box<dyn Loader>>;

    /// For each table, whether it exists and has a row.
    fn has_rows(&self, tables: &[Arc<Table>]) -> Result<Vec<bool>>;

    /// Before a copy: creates those of the tables that are missing, with no indexes, and the objects that they need.
    /// The remaining objects wait for `settle`. Idempotent. A table that cannot be made is left to fail in its load.
    fn prepare(&self, schema: &Schema) -> Result<()>;

    /// When no table is being copied: creates what had to wait for the rows, such as foreign keys, triggers and
    /// views, and retries definitions that failed. `tables` are those that are in step. Quick when nothing waits.
    fn settle(&self, tables: &[Arc<Table>]) -> Result<Vec<Unsettled>>;

    /// Makes exactly these of the replicated tables refuse other users' writes.
    fn guard(&self, tables: &[Arc<Table>]) -> Result<()>;

    /// The present state of these tables, for verify. Its schema describes them as they really are, with the
    /// given ids, and leaves out those that do not exist. It is scanned with the given definitions.
    fn snapshot(&self, tables: &[Arc<Table>]) -> Result<Box<dyn Snapshot>>;

    /// For each table, how it differs from its `native` definition in what [`Table`] has no field for.
    fn compare_definitions(&self, tables: &[Arc<Table>]) -> Result<Vec<Vec<String>>> {
        Ok(vec![Vec::new(); tables.len()])
    }

    /// Where [`Source::objects`](crate::Source::objects) go. It is opened after `claim`, and fenced like a writer. No I/O.
    fn objects(&self) -> Option<Box<dyn ObjectTarget>> {
        None
    }

    /// `None` if it cannot take over from its source.
    fn heir(&self) -> Option<&dyn crate::Heir> {
        None
    }

    fn generations(&self) -> Option<&dyn crate::Generations> {
        None
    }

    /// Removes the control table and the guards, and leaves the user's rows. Idempotent.
    fn teardown(&self) -> Result<()>;
}

/// A definition that could not be applied yet.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Unsettled {
    pub label: String,
    pub error: String,
}

/// A session. A transaction begins with the first call after the last commit or rollback.
/// After any error the engine rolls back. It drops a writer that cannot, and then claims the destination again.
pub trait Writer: Send {
    /// For a stream, the outlet that flags whatever may have been sent before.
    fn outlet(&mut self) -> Option<&mut dyn Outlet> {
        None
    }

    /// Runs the steps in order, with as few round trips as it can, and returns what was missed.
    fn write(&mut self, steps: &[Step<'_>]) -> Result<Vec<Miss>, Failure>;

    /// Up to `most` whole rows that have the values which `pattern` sends, as this transaction sees them.
    fn find(&mut self, table: &Arc<Table>, pattern: Row<'_>, most: usize) -> Result<Rows>;

    /// Creates, reshapes or drops a table, keeping its rows. A `Data` error holds the table.
    fn alter(&mut self, before: Option<&Arc<Table>>, after: Option<&Arc<Table>>) -> Result<Altered>;

    /// Applies the definition of an object of this dialect. One that fails is kept for `settle` to retry,
    /// and leaves the transaction usable.
    fn define(&mut self, object: &Object) -> Result<()>;

    /// Stores values (`None` removes one), checks the fence and commits, all as one. If the fence is passed and the
    /// key in `after` lacks that value, it fails with [`went_back`].
    fn commit(
        &mut self,
        after: Option<(&str, &str)>,
        store: &[(String, Option<String>)],
        durability: Durability,
    ) -> Result<()>;

    fn roll_back(&mut self) -> Result<()>;

    /// Between transactions: fails if the connection is lost. It writes nothing.
    fn ping(&mut self) -> Result<()>;

    /// While impatient, a statement that waits for a lock fails after a moment with a `Transient` error.
    /// Called only on a concurrent destination, and only between transactions unless that takes head starts.
    fn set_impatient(&mut self, impatient: bool) -> Result<()>;

    /// Whether another session may be waiting for one of this transaction's locks.
    fn is_in_the_way(&mut self) -> Result<bool> {
        Ok(true)
    }
}

/// The code of [`went_back`].
pub const WENT_BACK: &str = "went-back";

/// The fence cannot tell this, since a backup or a standby has the claim too.
pub fn went_back() -> Error {
    Error::transient("it no longer has the checkpoint that was last committed, so it was restored or replaced")
        .with_code(WENT_BACK)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// A crash of the destination may undo the commit, as a whole. The log keeps its transactions.
    Lazy,
    /// This commit and all before it are on disk when it returns.
    Durable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Altered {
    InPlace,
    /// The rows here no longer equal the source's. The table is copied, and its loader reshapes it.
    NeedsCopy,
}

pub enum Step<'a> {
    /// One operation on many rows, sorted by key, to be written with set-based statements. Keys are distinct and no
    /// update changes one; updates may differ in which cells are sent. In a table with no key there are only
    /// inserts and deletes, and each delete removes one equal row.
    Set { table: &'a Arc<Table>, op: Op, rows: Vec<Row<'a>> },
    /// Changes to write one at a time, in order. An insert whose key exists, and an update or delete
    /// that finds no row, do nothing and are reported as missed.
    Each { table: &'a Arc<Table>, changes: Vec<Change<'a>> },
    /// Empties exactly these tables, whatever else refers to them or inherits from them.
    Truncate(&'a [Arc<Table>]),
}

/// A step did not affect the rows that it should have. `Put` and `Erase` never miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Miss {
    pub step: usize,
    /// Which change, in [`Step::Each`].
    pub change: Option<usize>,
}

#[derive(Debug)]
pub struct Failure {
    pub step: usize,
    /// Which change, in [`Step::Each`].
    pub change: Option<usize>,
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadMode {
    /// The table has no rows worth keeping and this load is its only one, so it may be emptied by the fastest means.
    Fresh,
    /// Readers see the old rows until the commit, and the new ones after it.
    Replace,
    /// One of several loads that run side by side, after an empty `Fresh` one.
    Append,
    /// Only the shape is brought in line. The rows stay, if they can, for verify to mend.
    Keep,
}

/// A session that copies tables in, each part in one transaction. After an error it is dropped.
pub trait Loader: Send {
    /// Begins a load. Except in `Append`, it first creates or reshapes the table; `before` is the definition that
    /// was last applied, if any. Returns the name of a native format that it would rather have than rows.
    fn start(&mut self, before: Option<&Table>, table: &Arc<Table>, mode: LoadMode) -> Result<Option<String>>;

    fn load(&mut self, chunk: Chunk<'_>) -> Result<()>;

    /// Checks the fence and commits. The next durable commit of a writer makes it durable.
    fn commit(&mut self) -> Result<()>;

    /// After a table's last load: builds the keys and indexes that it lacks, and gathers its statistics.
    fn index(&mut self, table: &Arc<Table>) -> Result<()>;
}
