//! PostgreSQL as a source and a destination.

mod binary;
mod catalog;
pub mod client;
mod copy_text;
mod counters;
mod destination;
mod dialect;
mod guard;
mod names;
mod objects;
mod scan;
mod source;
mod types;

pub use destination::destination;
pub use dialect::DIALECT;
pub use source::source;
