//! Afterimage's vocabulary, and the traits that connectors implement. No I/O.

pub mod activity;
mod cascade;
mod change;
mod cutover;
mod destination;
mod error;
mod failpoint;
mod finding;
mod generation;
mod mark;
mod names;
mod position;
pub mod relay;
mod row;
mod selection;
mod source;
mod stream;
mod table;
mod thread;
mod value;
pub mod wire;

pub use cascade::Cascades;
pub use change::{Alter, Change, Object, Op, Record, RowsAfter};
pub use cutover::{Counter, Estate, Heir, Writes};
pub use destination::{
    Altered, Destination, Durability, Failure, LoadMode, Loader, Miss, Step, Stored, Unsettled, WENT_BACK, Writer,
    went_back,
};
pub use error::{Error, ErrorKind, Result};
pub use failpoint::failpoint;
pub use finding::{Finding, Severity};
pub use generation::{Front, Generations, Guise, Role, Swap, spare_schema};
pub use mark::Mark;
pub use names::{REPLICATION_PATTERN, reserved_table, starts_with_replication};
pub use position::{Commit, Position, Timestamp};
pub use row::{Cell, Cells, Row, Rows, RowsIter, push_cell, push_varint, take_varint};
pub use selection::{Glob, Rule, Selection};
pub use source::{Chunk, Part, Resume, Scanner, Schema, Sink, Snapshot, Source};
pub use stream::{Event, Message, Order, Origin, Outlet, Refusal, Stream};
pub use table::{Action, Column, ForeignKey, Index, Table, TableId, TableName};
pub use thread::joined;
pub use value::{Dialect, Kind, Value};
