//! What a cutover asks of a source and of a destination.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Object, Result, Table, TableId};

/// The steps by which a source stops taking writes to some tables, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Writes {
    /// Tests that they could be stopped, and changes nothing.
    Check,
    /// Installs what stops them. They go on.
    Prepare,
    /// Returns once no write can commit any more, or fails after this long. Writes go on again when this process ends.
    Stop(Duration),
    /// Makes the stop last, durably. It fails unless the stop has held without a break.
    StayStopped,
    /// Lets every table take writes, and removes what was installed. It may follow any step, in any process.
    Allow,
}

/// Where a sequence or an auto-increment stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    /// `None` for a sequence that is an object by itself. Only a destination of the same dialect is given those.
    pub table: Option<TableId>,
    /// The column's or the sequence's.
    pub name: String,
    /// No value from this one up has been given out. It is 0 for a sequence whose value travels as an activity entry.
    pub next: u64,
}

/// What a destination takes over from one source.
#[derive(Clone, Default)]
pub struct Estate {
    /// Each table as the source has it, and as it is here.
    pub tables: Vec<(Arc<Table>, Arc<Table>)>,
    /// The source's objects in its own order, if it is of this dialect.
    pub objects: Vec<Object>,
}

/// A destination's part in a cutover. Each method is idempotent.
pub trait Heir {
    /// Tests that [`Heir::open`] would work, and leaves no change.
    fn check(&self, _estate: &Estate) -> Result<()> {
        Ok(())
    }

    /// Moves counters forward, never back, and gives one to a column that has none. That may take long, so it is also
    /// called before writes stop. Returns a note for each counter that has no place here.
    fn set_counters(&self, estate: &Estate, counters: &[Counter]) -> Result<Vec<String>>;

    /// Moves forward the counters that these tables' columns have, and changes no definition. Only a destination whose
    /// counters do not follow the rows that it is given has to, and that one has [`objects`](crate::Destination::objects).
    fn raise_counters(&self, _estate: &Estate, _counters: &[Counter]) -> Result<()> {
        Ok(())
    }

    /// Creates the objects that were held back, and lets other users write. Returns those objects' labels.
    fn open(&self, estate: &Estate) -> Result<Vec<String>>;

    /// Takes back as much of `open` as was done, so that replication can go on.
    fn close(&self) -> Result<()>;
}
