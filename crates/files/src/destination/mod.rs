//! A folder as a destination. A name shows a whole old file or a whole new one, also after a power cut.
//!
//! Entries are applied in groups, in this order: write each under a temporary name, sync, rename, sync, report.

mod cursor;
mod publish;
mod stage;

use std::fs::{File, TryLockError};
use std::io;

use afterimage_core::activity::{Delivery, Digest, Entry, Lister, ObjectTarget, Outcome, Stamp};
use afterimage_core::{Error, Result};
use parking_lot::Mutex;
use rustix::fs::{Access, FileType};
use rustix::io::Errno;

use self::cursor::Cursor;
use crate::attributes::{self, Attributes};
use crate::content;
use crate::tree::{self, Place, Top, errno, if_present, is_within, kind, split, stat, temporary_name};

/// More entries than this are synced with their file system, and not one by one.
const FEW: usize = 16;

pub struct FolderTarget {
    place: Place,
    /// Keeps another replication out of the folder.
    lock: Mutex<Option<File>>,
}

/// Why one entry was not applied.
enum Setback {
    /// The target lacks the content that the entry counts on.
    Stale,
    /// Something has the name that is not ours to replace.
    Occupied(&'static str),
    /// The name, or that of a folder above it, is spelled otherwise at the target.
    Alias,
    Failed(io::Error),
}

impl<E: Into<io::Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl From<Setback> for Outcome {
    fn from(setback: Setback) -> Self {
        let remedy = "move that away, or run `afterimage verify --repair` to have it replaced";
        let error = match setback {
            Setback::Stale => return Self::Stale,
            Setback::Occupied(cause) => return Self::Blocked(Error::data(cause).with_remedy(remedy)),
            Setback::Alias => {
                let error =
                    Error::data("the target's file system takes its path for another, which is spelled differently");
                return Self::Blocked(
                    error.with_remedy("rename one of the two, or use a file system that tells them apart"),
                );
            }
            Setback::Failed(error) => error,
        };
        let failed = Error::data(format!("it cannot be written: {error}"));
        match errno(&error) {
            Some(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => {
                Self::Busy(failed.with_remedy("make room at the target"))
            }
            Some(Errno::AGAIN | Errno::BUSY | Errno::INTR | Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                Self::Busy(failed)
            }
            Some(Errno::NOTDIR | Errno::LOOP) => {
                Setback::Occupied("the target has a file or a link where its folder should be").into()
            }
            Some(Errno::NOTEMPTY) => {
                Setback::Occupied("the target's folder of that name holds files that are not ours").into()
            }
            Some(Errno::NOENT | Errno::EXIST | Errno::ISDIR | Errno::ACCESS) => {
                Self::Blocked(failed.with_remedy("let this user write there"))
            }
            _ => Self::Failed(failed.with_remedy("mend that at the target, or leave the file out with `exclude`")),
        }
    }
}

impl FolderTarget {
    pub fn new(place: Place) -> Self {
        Self { place, lock: Mutex::default() }
    }

    fn list_under(&self, top: &Top, key: &[u8], folders: &mut Vec<Vec<u8>>, each: &mut Lister<'_>) -> Result<()> {
        let failed = |error: io::Error| self.place.failed(io::Error::other(format!("{}: {error}", key.escape_ascii())));
        let Some(folder) = if_present(top.descend(key)).map_err(failed)? else { return Ok(()) };
        for name in tree::list(&folder).map_err(failed)? {
            let name = name.map_err(failed)?;
            let under = tree::join(key, &name);
            let Some(found) = if_present(stat(&folder, &name)).map_err(failed)?.filter(|_| !top.hides(&under)) else {
                continue;
            };
            let branch = kind(&found) == FileType::Directory;
            // A folder that holds our state is not the source's to remove.
            if !top.hidden.as_ref().is_some_and(|hidden| is_within(hidden, &under)) {
                each(&under, Stamp { branch, ..Stamp::default() })?;
            }
            folders.extend(branch.then_some(under));
        }
        Ok(())
    }
}

impl ObjectTarget for FolderTarget {
    fn check(&self) -> Result<()> {
        let nearest = self.place.path.ancestors().find(|path| path.exists()).unwrap_or(&self.place.path);
        rustix::fs::access(nearest.join("."), Access::WRITE_OK | Access::EXEC_OK)
            .map_err(|error| self.place.failed(error))
    }

    fn open(&self, known: Option<&str>) -> Result<Option<String>> {
        let mut lock = self.lock.lock();
        *lock = None;
        // Where a target's disk is not mounted, a new copy would fill the disk beneath.
        let remedy = "mount it or put it back, and nothing is lost; or to have what is at that path now made equal to \
                      the source, run `afterimage recopy` with the source's name";
        if known.is_none() {
            std::fs::create_dir_all(&self.place.path).map_err(|error| self.place.failed(error))?;
        } else if matches!(self.place.path.try_exists(), Ok(false)) {
            return Err(self.place.failed(Errno::NOENT).with_remedy(remedy));
        }
        let (top, identity) = self.place.identify()?;
        if known.is_some_and(|known| known != identity) {
            return Err(self.place.swapped().with_remedy(remedy));
        }
        // Some network file systems cannot lock a folder at all.
        if matches!(top.folder.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Error::transient(format!("another replication is writing to {}", self.place.path.display()))
                .with_remedy("stop it, or give each a folder of its own"));
        }
        self.place.pin(&identity);
        *lock = Some(top.folder);
        Ok(Some(identity))
    }

    fn list(&self, each: &mut Lister<'_>) -> Result<()> {
        let (top, mut folders) = (self.place.open()?, vec![Vec::new()]);
        while let Some(key) = folders.pop() {
            self.list_under(&top, &key, &mut folders, each)?;
        }
        Ok(())
    }

    fn basis(&self, key: &[u8]) -> Result<Vec<u8>> {
        let (top, (above, name)) = (self.place.open()?, split(key));
        let basis = || {
            let (file, found) = stage::open_regular(&top.descend(above)?, name)?;
            content::basis(&file, found.stx_size)
        };
        Ok(tree::is_plain(key).then(basis).and_then(Result::ok).unwrap_or_default())
    }

    fn apply(&self, deliveries: &mut [Delivery<'_>]) -> Result<Vec<Outcome>> {
        let top = self.place.open()?;
        let mut cursor = Cursor::new(&top, deliveries.len() <= FEW);
        let (mut outcomes, mut staged) = (vec![Outcome::Done; deliveries.len()], Vec::new());
        // A folder is made before what goes in it, and gets its attributes or is removed afterwards.
        let mut order: Vec<usize> = (0..deliveries.len()).collect();
        order.sort_unstable_by_key(|&at| &deliveries[at].entry.key);
        for at in order {
            match stage::stage(&mut cursor, &mut deliveries[at]) {
                Ok(step) => staged.push((at, step)),
                Err(setback) => outcomes[at] = setback.into(),
            }
        }
        cursor.sync().map_err(|error| self.place.failed(error))?;
        for (at, step) in staged.into_iter().rev() {
            if let Err(setback) = publish::publish(&mut cursor, deliveries[at].entry, step) {
                outcomes[at] = setback.into();
            }
        }
        cursor.sync_folders().and_then(|()| cursor.sync()).map_err(|error| self.place.failed(error))?;
        Ok(outcomes)
    }

    fn signature(&self, entry: &Entry) -> u64 {
        Attributes::decode(&entry.attributes).map_or(0, |attributes| attributes.signature())
    }

    fn recover(&self, key: &[u8], signature: u64) -> Result<bool> {
        let (top, (above, name)) = (self.place.open()?, split(key));
        let Some(Ok(folder)) = top.reaches(key).then(|| top.descend(above)) else { return Ok(false) };
        stage::discard(&folder, &temporary_name(name));
        Ok(stat(&folder, name).is_ok_and(|found| Attributes::of(&found).bear(signature)))
    }

    fn digest(&self, key: &[u8]) -> Result<Option<Digest>> {
        attributes::digest(&self.place.open()?, key)
    }
}
