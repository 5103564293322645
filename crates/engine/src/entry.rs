//! Table entries and checkpoints: what a destination stores in the same transaction as its rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use afterimage_core::{Error, Position, Result, Stored, Table, TableId, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::batch::Place;
use crate::status::{Conflicts, State};
use crate::witness::Witness;

const FORMAT: u32 = 1;

/// A stored value, under the version of its format.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    value: T,
}

pub fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(&Versioned { format: FORMAT, value }).expect("state is plain data")
}

pub fn decode<T: DeserializeOwned>(what: &str, text: &str) -> Result<T> {
    let damaged = |error| Error::fatal(format!("{what} is damaged: {error}")).with_remedy("restore it from a backup");
    let Versioned::<serde::de::IgnoredAny> { format, .. } = serde_json::from_str(text).map_err(damaged)?;
    if format > FORMAT {
        let cause = format!("{what} has format {format}, and this release reads up to {FORMAT}");
        return Err(Error::fatal(cause).with_remedy("run the newer release that wrote it"));
    }
    serde_json::from_str(text).map(|stored: Versioned<T>| stored.value).map_err(damaged)
}

/// One session has applied every transaction through `position` to its active tables.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The source's identity.
    pub source: String,
    pub position: Position,
    pub time: Option<Timestamp>,
    pub witness: Witness,
    /// Counts the session's commits, so that a backup differs from the present even at the same position.
    #[serde(default)]
    pub commits: u64,
}

impl Checkpoint {
    pub fn key(session: usize) -> String {
        format!("checkpoint/{session}")
    }
}

/// How a table's rows are brought in step with a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// The target has no rows that anyone relies on.
    Fresh,
    /// All rows are replaced in one transaction.
    Replace,
    /// Only the rows that differ are written.
    Mend,
}

/// The change that put a table on hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failing {
    pub place: Place,
    pub change: String,
}

/// How a table left the subscription.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Departure {
    Dropped,
    Renamed(Arc<Table>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The definition as of the table's position.
    pub source: Arc<Table>,
    /// The definition last applied. Until there is one, a target table of that name is not ours.
    #[serde(skip)]
    pub target: Option<Arc<Table>>,
    pub state: State,
    /// The rows match no position until they are copied in this way. Always set while `Copying`.
    pub copy: Option<Method>,
    /// The table has every change through this. While it is active, it also has all through the checkpoint.
    pub through: Position,
    pub session: usize,
    /// See [`Plan::fingerprint`](crate::plan::Plan::fingerprint).
    pub fingerprint: String,
    pub error: Option<Error>,
    pub failing: Option<Failing>,
    /// Changes that an operator chose to drop.
    pub skips: Vec<Place>,
    pub conflicts: Conflicts,
    #[serde(default)]
    pub substituted: u64,
    /// It left while its target was not to be touched. That is carried out in place of a copy, or by catching up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub departure: Option<Departure>,
}

/// The target's definition is most often the source's, and is then not stored twice.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredTarget {
    None,
    Same,
    Table(Arc<Table>),
}

impl Entry {
    pub fn new(source: Arc<Table>, session: usize, fingerprint: String) -> Self {
        Self {
            source,
            target: None,
            state: State::Copying,
            copy: Some(Method::Fresh),
            through: Position::default(),
            session,
            fingerprint,
            error: None,
            failing: None,
            skips: Vec::new(),
            conflicts: Conflicts::default(),
            substituted: 0,
            departure: None,
        }
    }

    pub fn key(id: TableId) -> String {
        format!("table/{}", id.0)
    }

    pub fn encode(&self) -> String {
        let target = match &self.target {
            None => StoredTarget::None,
            Some(target) if *target == self.source => StoredTarget::Same,
            Some(target) => StoredTarget::Table(target.clone()),
        };
        encode(&(self, target))
    }

    fn decode(what: &str, text: &str) -> Result<Self> {
        let (mut entry, target): (Self, _) = decode(what, text)?;
        entry.target = match target {
            StoredTarget::None => None,
            StoredTarget::Same => Some(entry.source.clone()),
            StoredTarget::Table(target) => Some(target),
        };
        Ok(entry)
    }

    /// How far the rows reach, given the session's checkpoint.
    pub fn position(&self, checkpoint: Position) -> Position {
        if self.state == State::Active { self.through.max(checkpoint) } else { self.through }
    }

    /// Stops the table where it stands.
    pub fn hold(&mut self, checkpoint: Position, state: State, error: Option<Error>) {
        self.through = self.position(checkpoint);
        (self.state, self.error, self.failing) = (state, error, None);
    }

    /// Lets the table go on, by whichever way it needs to rejoin the checkpoint.
    pub fn release(&mut self, checkpoint: Position) {
        (self.error, self.failing) = (None, None);
        self.state = match self.copy {
            Some(_) => State::Copying,
            None if self.through < checkpoint => State::Releasing,
            None => State::Active,
        };
    }

    /// Marks the rows as out of step. A table that was never loaded whole stays fresh.
    pub fn invalidate(&mut self, method: Method) {
        self.copy = Some(if self.copy == Some(Method::Fresh) { Method::Fresh } else { method });
        self.skips.clear();
    }

    pub fn recopy(&mut self, method: Method) {
        self.invalidate(method);
        self.release(Position::default());
    }

    /// Holds the table until an operator has it copied.
    pub fn lose(&mut self, error: Error) {
        self.invalidate(Method::Replace);
        (self.state, self.error, self.failing) = (State::NeedsRecopy, Some(error), None);
    }
}

/// All that a destination had stored.
#[derive(Default)]
pub struct Loaded {
    pub checkpoints: BTreeMap<usize, Checkpoint>,
    pub entries: BTreeMap<TableId, Entry>,
}

impl Loaded {
    pub fn new(stored: &Stored) -> Result<Self> {
        let mut loaded = Self::default();
        for (key, text) in stored {
            let what = format!("the destination's control record {key}");
            if let Some(session) = key.strip_prefix("checkpoint/").and_then(|n| n.parse().ok()) {
                loaded.checkpoints.insert(session, decode(&what, text)?);
            } else if key.starts_with("table/") {
                let entry = Entry::decode(&what, text)?;
                loaded.entries.insert(entry.source.id, entry);
            }
        }
        Ok(loaded)
    }
}

/// One session's entries. Edits are staged, and commit or roll back with the target's transaction.
#[derive(Default)]
pub struct Entries {
    entries: BTreeMap<TableId, Entry>,
    /// What each edited entry was at the last commit.
    undo: BTreeMap<TableId, Option<Entry>>,
    revision: u64,
}

impl Entries {
    pub fn new(entries: BTreeMap<TableId, Entry>) -> Self {
        Self { entries, undo: BTreeMap::new(), revision: 1 }
    }

    /// Changes whenever an entry may have, so that what is derived from them can be cached.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn get(&self, id: TableId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.values()
    }

    fn stage(&mut self, id: TableId) {
        self.revision += 1;
        self.undo.entry(id).or_insert_with(|| self.entries.get(&id).cloned());
    }

    pub fn edit(&mut self, id: TableId, edit: impl FnOnce(&mut Entry)) {
        self.stage(id);
        self.entries.get_mut(&id).map(edit);
    }

    pub fn insert(&mut self, entry: Entry) {
        self.stage(entry.source.id);
        self.entries.insert(entry.source.id, entry);
    }

    pub fn remove(&mut self, id: TableId) {
        self.stage(id);
        self.entries.remove(&id);
    }

    /// The edited entries as they are now; `None` for one that is gone.
    pub fn staged(&self) -> impl Iterator<Item = (TableId, Option<&Entry>)> {
        self.undo.keys().map(|&id| (id, self.get(id)))
    }

    /// The edited entries as they were at the last commit.
    pub fn originals(&self) -> impl Iterator<Item = &Entry> {
        self.undo.values().flatten()
    }

    pub fn commit(&mut self) {
        self.undo.clear();
    }

    pub fn roll_back(&mut self) {
        for (id, original) in std::mem::take(&mut self.undo) {
            self.revision += 1;
            match original {
                Some(entry) => self.entries.insert(id, entry),
                None => self.entries.remove(&id),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_reads_back_and_a_newer_format_is_refused() {
        let mut entry = Entry::new(Arc::new(crate::mapping::tests::table()), 0, String::new());
        for target in [None, Some(entry.source.clone()), Some(Arc::default())] {
            entry.target = target;
            assert_eq!(Entry::decode("entry", &entry.encode()).unwrap().target, entry.target);
        }
        let error = Entry::decode("entry", r#"{"format":2,"value":7}"#).unwrap_err();
        assert!(error.cause().contains("format 2"), "{error}");
    }
}
