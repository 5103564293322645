//! Objects whose changes no log carries: sequences, large objects and files.
//!
//! A source only says which objects it has, each with a [`Stamp`]. Whatever differs from what the destination is known
//! to have becomes an [`Entry`], which is retrieved, sent and applied. So a lost hint, entry or container costs time,
//! and never a change.

use std::fmt;
use std::io::{BufRead, Write};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Selection, Table, Timestamp};

/// The code of an error which says that the source's host cannot be reached, and nothing about the source.
pub const AWAY: &str = "away";

/// Names an object at both ends. The objects under `a` are those that start with `a/`, and all are under the empty key.
pub type Key = Arc<[u8]>;

/// The key that `key` is directly under.
pub fn parent(key: &[u8]) -> Option<&[u8]> {
    (!key.is_empty()).then(|| &key[..key.iter().rposition(|&byte| byte == b'/').unwrap_or(0)])
}

/// One version of an object, in numbers that only its source can make. Zero means "not known".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The same for all the names of one object, past and present.
    pub identity: u64,
    /// If this differs, so does the content.
    pub content: u64,
    /// If this and the rest are equal, nothing has changed.
    pub attributes: u64,
    /// Other objects can be under this one. It is applied after them, and again whenever they come or go.
    pub branch: bool,
}

impl Stamp {
    /// The content of an object that we did not put there, which is worth comparing before it is sent.
    pub const ANY_CONTENT: u64 = u64::MAX;
    /// The engine's mark for a key under which it is about to put a first object. No source gives it.
    pub const CLAIMED: u64 = u64::MAX - 1;
    /// The content of a branch that is the top of another disk.
    pub const MOUNTED: u64 = 2;

    pub fn is_mount(self) -> bool {
        self.branch && self.content == Self::MOUNTED
    }

    /// Whether both are certainly of one version.
    pub fn is_same(self, other: Self) -> bool {
        self == other && self.attributes != 0
    }

    pub fn may_have_content_of(self, other: Self) -> bool {
        let is_alike =
            other.content == Self::ANY_CONTENT || (self.identity, self.content) == (other.identity, other.content);
        self.content != 0 && self.branch == other.branch && is_alike
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    #[default]
    PendingRetrieve,
    PendingSend,
    PendingApply,
    Completed,
    /// It is tried again by itself.
    Delayed,
    /// It is tried again when the object changes, or when someone asks.
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    /// Create or replace the object.
    #[default]
    Put,
    /// The target should have the content already.
    Attributes,
    /// The target should have the content under another key: certainly, if `exact`.
    Link {
        origin: Key,
        exact: bool,
    },
    Remove,
    /// A definition, which apply takes from the log.
    Define,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Put => "put",
            Self::Attributes => "attributes",
            Self::Link { .. } => "link",
            Self::Remove => "remove",
            Self::Define => "define",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    /// The source side made the entry.
    pub sent: Timestamp,
    /// The destination side had the entry.
    pub received: Option<Timestamp>,
    pub retrieved: Option<Timestamp>,
    /// The destination side confirmed the container, or that none is needed.
    pub container_sent: Option<Timestamp>,
    pub applied: Option<Timestamp>,
}

/// Where an entry's content is. One container serves many small entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parcel {
    pub container: u64,
    pub offset: u64,
    pub bytes: u64,
    pub checksum: u64,
}

/// One change to one object. Its fields, in this order, are a stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    pub id: u64,
    pub key: Key,
    /// For people, where the key says too little.
    pub label: Option<String>,
    pub stage: Stage,
    pub work: Work,
    pub stamp: Stamp,
    /// What the target has under this key is ours, or may be replaced.
    pub replaces: bool,
    /// The destination's `delay` does not apply, as in a first copy.
    pub prompt: bool,
    /// In the connector's own format, as is the content.
    pub attributes: Vec<u8>,
    pub parcel: Option<Parcel>,
    pub times: Times,
    pub error: Option<Error>,
}

impl Entry {
    pub fn object(&self) -> String {
        self.label.clone().unwrap_or_else(|| show_key(&self.key))
    }
}

/// Bytes that are not UTF-8 are shown as escapes.
pub fn show_key(key: &[u8]) -> String {
    let pieces = key.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()));
    if key.is_empty() { ".".into() } else { pieces.collect() }
}

/// How retrieving or applying one entry ended. Unless it is `Done`, the target's object is as it was.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// From a source: the object has gone, or come back. From a target: it needs a fresh container.
    Stale,
    /// The entry is delayed for as long as this lasts.
    Busy(Error),
    /// Another entry may be about to clear the way, so this one fails only after a few more tries.
    Blocked(Error),
    /// The target has no place for the object yet. The entry is delayed, and nobody waits for it.
    Unplaced(Error),
    Failed(Error),
}

/// What verify compares. Both ends make it in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub content: u128,
    pub attributes: u64,
}

/// Asks for a survey.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// Is given each key, with its stamp where that is known.
pub type Lister<'a> = dyn FnMut(&[u8], Stamp) -> Result<()> + 'a;

/// How a source's keys hang together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// The keys are paths, which the selection chooses among, and each object's parent is an object too.
    Tree,
    /// Only the objects that are directly under this key are ever removed.
    Flat { removable: Key },
}

impl Layout {
    /// Whether the target should lose this object if a survey does not find it.
    pub fn covers(&self, selection: &Selection, key: &[u8], stamp: Stamp) -> bool {
        match self {
            Self::Tree => {
                selection.wants_path(key) || (stamp.branch && stamp.content != 0 && !selection.excludes_path(key))
            }
            Self::Flat { removable } => parent(key) == Some(removable),
        }
    }
}

/// A source's objects, as read for one destination. After an error it is closed and opened again.
pub trait ObjectSource: Send + Sync {
    /// No I/O.
    fn layout(&self) -> Layout;

    /// Tests the prerequisites that [`Source::check`](crate::Source::check) does not, and changes nothing.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Returns what tells this source from any other in its place. `known` is what it returned before, if the
    /// destination has objects from that time: another source is then an error.
    fn open(&self, known: Option<&str>, selection: &Selection, wake: Wake) -> Result<String>;

    /// Reports what may have changed, and if `thorough` all that has. Returns the time until the next survey.
    fn survey(&self, thorough: bool, survey: &mut dyn Survey) -> Result<Duration>;

    /// Has a survey look at this key soon.
    fn hint(&self, key: &[u8]);

    fn label(&self, key: &[u8]) -> Option<String>;

    /// A reader for one thread and one batch of entries.
    fn retriever(&self) -> Result<Box<dyn Retriever + '_>>;

    /// `None` if there is no such object, or it is of a kind that is not compared. A `Data` error is about this object.
    fn digest(&self, key: &[u8]) -> Result<Option<Digest>>;

    /// The same for each key, in one round trip if the source is on another host.
    fn digests(&self, keys: &[Key]) -> Result<Vec<Result<Option<Digest>>>> {
        Ok(keys.iter().map(|key| self.digest(key)).collect())
    }

    /// Is told what becomes of the entries, in the engine's own format, so that a source on another host can keep them
    /// too. It must not wait. The first notes after `open` hold every entry that is open.
    fn witness(&self, _destination: &str, _notes: &[u8]) {}

    fn close(&self) {}
}

/// Takes a survey's findings. Its calls wait while too many entries do.
pub trait Survey {
    /// `bytes` is roughly the size of the content.
    fn found(&mut self, key: &[u8], stamp: Stamp, bytes: u64) -> Result<()>;

    /// The object cannot be read. Its entry fails, and the target keeps all that it has under this key.
    fn refuse(&mut self, key: &[u8], error: Error) -> Result<()>;

    /// Whatever this survey does not find at or under this key is gone.
    fn complete(&mut self, key: &[u8]);

    /// What is under this branch comes next. The branch itself is `found` after that, if it is wanted.
    fn enter(&mut self, key: &[u8], stamp: Stamp) -> Result<()>;

    /// The branches that were the tops of other disks when the target got them.
    fn mounts(&self) -> Vec<Key>;

    /// The tables that go to the same destination.
    fn tables(&self) -> Vec<Arc<Table>>;
}

pub trait Retriever {
    /// Names the entries that are retrieved next, in their order, each with whether its `basis` is worth asking for.
    fn expect(&mut self, _entries: &mut dyn Iterator<Item = (&Entry, bool)>) -> Result<()> {
        Ok(())
    }

    /// Sets the entry's attributes and stamp from one consistent reading, and writes the content if the work is `Put`.
    /// It makes that the work if the content has changed since the survey. `basis` gives what
    /// [`ObjectTarget::basis`] does, or nothing. For `Remove` it only confirms that the object is gone.
    /// An error is about the whole source.
    fn retrieve(
        &mut self,
        entry: &mut Entry,
        basis: &dyn Fn() -> Result<Vec<u8>>,
        content: &mut dyn Write,
    ) -> Result<Outcome>;
}

/// An entry with its content, whose checksum was right.
pub struct Delivery<'a> {
    pub entry: &'a Entry,
    pub content: Box<dyn BufRead + 'a>,
}

/// A destination's objects, as fed by one source. After an error it is opened again.
pub trait ObjectTarget: Send + Sync {
    /// As [`ObjectSource::check`].
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Returns what tells this target from any other in its place, so that the engine can remember what it holds.
    /// `None` if the target remembers that itself, and lists only our objects, with their stamps.
    /// `known` is what it returned before, if that target is still meant: any other, or none, is then an error.
    fn open(&self, known: Option<&str>) -> Result<Option<String>>;

    fn list(&self, each: &mut Lister<'_>) -> Result<()>;

    /// Describes the content that the target has under this key, so that a container can leave that out.
    fn basis(&self, key: &[u8]) -> Result<Vec<u8>>;

    /// Applies entries of distinct keys, each wholly or not at all, and durably. Several threads call it at once.
    /// An entry may come again after it was applied. An error is about the whole target.
    fn apply(&self, deliveries: &mut [Delivery<'_>]) -> Result<Vec<Outcome>>;

    /// For a target that does not keep its own list: a number, other than zero, that tells the object which this entry
    /// makes from one that someone else has put under its key. No I/O.
    fn signature(&self, _entry: &Entry) -> u64 {
        0
    }

    /// Clears away what an interrupted entry has left, and says whether it had made its object.
    fn recover(&self, _key: &[u8], _signature: u64) -> Result<bool> {
        Ok(false)
    }

    /// As [`ObjectSource::digest`].
    fn digest(&self, key: &[u8]) -> Result<Option<Digest>>;
}
