//! A disk in memory that keeps, after a power cut, only what was synced and a random share of the rest.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rand::Rng;

use crate::disk::{Access, Disk, File};

#[derive(Clone, Default)]
pub struct SimulatedDisk(Arc<Mutex<Contents>>);

#[derive(Default)]
pub struct Contents {
    inodes: Vec<Inode>,
    names: BTreeMap<PathBuf, usize>,
    durable_names: BTreeMap<PathBuf, usize>,
    /// Every change fails after this many more.
    pub fail_after: Option<u32>,
    /// This file is removed once it has been opened so many more times.
    pub vanishing: Option<(PathBuf, u32)>,
    pub syncs: u64,
    pub writes: u64,
    pub bytes_read: u64,
}

#[derive(Default)]
struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Edit>,
}

enum Edit {
    Write(usize, Vec<u8>),
    Truncate(usize),
}

impl Edit {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(offset, new) => {
                bytes.resize(bytes.len().max(offset + new.len()), 0);
                bytes[*offset..][..new.len()].copy_from_slice(new);
            }
            Self::Truncate(size) => bytes.resize(*size, 0),
        }
    }
}

impl Contents {
    fn allow(&mut self) -> io::Result<()> {
        match &mut self.fail_after {
            Some(0) => return Err(ErrorKind::StorageFull.into()),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }

    fn edit(&mut self, inode: usize, edit: Edit) {
        edit.apply(&mut self.inodes[inode].cached);
        self.inodes[inode].unsynced.push(edit);
    }
}

impl SimulatedDisk {
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock()
    }

    pub fn shared(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    /// What a machine would find on this disk if it lost power now.
    pub fn after_power_cut(&self, rng: &mut impl Rng) -> Self {
        let (old, mut new) = (self.lock(), Contents::default());
        let mut names = old.durable_names.clone();
        names.retain(|path, _| old.names.contains_key(path) || rng.random());
        names.extend(old.names.clone().into_iter().filter(|_| rng.random()));
        for (path, inode) in names {
            let mut bytes = old.inodes[inode].durable.clone();
            for edit in &old.inodes[inode].unsynced {
                match (rng.random_range(0..6), edit) {
                    (0, _) => {}
                    (1, Edit::Write(offset, new)) => {
                        let from = rng.random_range(0..=new.len()) * rng.random_range(0..2);
                        Edit::Write(offset + from, new[from..rng.random_range(from..=new.len())].into())
                            .apply(&mut bytes);
                    }
                    _ => edit.apply(&mut bytes),
                }
            }
            new.names.insert(path, new.inodes.len());
            new.inodes.push(Inode { cached: bytes.clone(), durable: bytes, unsynced: Vec::new() });
        }
        new.durable_names = new.names.clone();
        Self(Arc::new(Mutex::new(new)))
    }

    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        self.lock().names.keys().filter(|path| path.extension().is_some_and(|own| own == extension)).cloned().collect()
    }

    pub fn tamper<T>(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut contents = self.lock();
        let inode = contents.names[path];
        change(&mut contents.inodes[inode].cached)
    }
}

impl Disk for SimulatedDisk {
    fn create_folder(&self, _: &Path) -> io::Result<()> {
        self.lock().allow()
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        Ok(self.lock().names.keys().filter_map(|path| Some(path.strip_prefix(folder).ok()?.to_str()?.into())).collect())
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        let mut contents = self.lock();
        contents.allow()?;
        let Contents { names, durable_names, .. } = &mut *contents;
        durable_names.retain(|path, _| !path.starts_with(folder));
        durable_names.extend(names.clone().into_iter().filter(|(path, _)| path.starts_with(folder)));
        Ok(())
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let mut contents = self.lock();
        if access == Access::Create {
            contents.allow()?;
            let fresh = contents.inodes.len();
            contents.inodes.push(Inode::default());
            let inode = *contents.names.entry(path.into()).or_insert(fresh);
            contents.edit(inode, Edit::Truncate(0));
        }
        let Contents { names, vanishing, .. } = &mut *contents;
        match vanishing {
            Some((doomed, 0)) => _ = names.remove(doomed),
            Some((doomed, left)) if doomed == path => *left -= 1,
            _ => {}
        }
        Ok(Arc::new(SimulatedFile(self.clone(), *names.get(path).ok_or(ErrorKind::NotFound)?)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut contents = self.lock();
        contents.allow()?;
        let inode = contents.names.remove(from).ok_or(ErrorKind::NotFound)?;
        contents.names.insert(to.into(), inode);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut contents = self.lock();
        contents.allow()?;
        contents.names.remove(path).map(drop).ok_or(ErrorKind::NotFound.into())
    }
}

struct SimulatedFile(SimulatedDisk, usize);

impl File for SimulatedFile {
    fn size_bytes(&self) -> io::Result<u64> {
        Ok(self.0.lock().inodes[self.1].cached.len() as u64)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut contents = self.0.lock();
        contents.bytes_read += buffer.len() as u64;
        let range = offset as usize..offset as usize + buffer.len();
        buffer.copy_from_slice(contents.inodes[self.1].cached.get(range).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    /// A write that fails still writes half.
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut contents = self.0.lock();
        contents.writes += 1;
        let allowed = contents.allow();
        let written = if allowed.is_ok() { bytes.len() } else { bytes.len() / 2 };
        contents.edit(self.1, Edit::Write(offset as usize, bytes[..written].into()));
        allowed
    }

    fn truncate(&self, size_bytes: u64) -> io::Result<()> {
        let mut contents = self.0.lock();
        contents.allow()?;
        contents.edit(self.1, Edit::Truncate(size_bytes as usize));
        Ok(())
    }

    /// As on Linux, the writes that a failed sync was for stay in the cache, and no later sync stores them.
    fn sync(&self) -> io::Result<()> {
        let mut contents = self.0.lock();
        contents.syncs += 1;
        let allowed = contents.allow();
        let Inode { durable, unsynced, .. } = &mut contents.inodes[self.1];
        if allowed.is_ok() {
            unsynced.drain(..).for_each(|edit| edit.apply(durable));
        }
        unsynced.retain(|edit| matches!(edit, Edit::Truncate(_)));
        allowed
    }
}
