//! JSON lines, in a file or on standard output.
//!
//! A file is locked for each write, so a replay, a copy and other sources can share it. Whoever has the lock first
//! cuts off a line that a crash tore. The checkpoint was not past that line, so it comes again.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::num::NonZero;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use afterimage_core::{Error, Refusal, Result, joined};
use rustix::fs::{Advice, fadvise};

use crate::address::Address;
use crate::envelope::OPENINGS;
use crate::outlet::{Endpoint, Transport};
use crate::parcel::Parcel;

/// Once so much waits for a sync, one is begun on another thread, so that the disk works while more lines are made.
const EARLY_SYNC_BYTES: usize = 8 << 20;
/// Only about so much of a file's end stays in the page cache, for whoever follows it. The rest would push out the
/// database's pages, and fresh pages cost more than the writing that fills them.
const CACHED_BYTES: u64 = 32 << 20;

pub fn endpoint(address: &mut Address<'_>) -> Result<Box<dyn Endpoint>> {
    Ok(match address.whole.strip_prefix("jsonl:").unwrap_or_default() {
        "-" => Box::new(StandardOutput),
        path if path.is_empty() || path.ends_with('/') => return Err(Error::usage("the address names no file")),
        path => Box::new(Location { path: path.into(), rotate_bytes: address.size("rotate")?.unwrap_or(u64::MAX) }),
    })
}

struct StandardOutput;

impl Endpoint for StandardOutput {
    fn check(&self) -> Result<String> {
        Ok("lines go to standard output".into())
    }

    fn connect(&self, _: Option<&str>) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Self))
    }
}

impl Transport for StandardOutput {
    fn uses_keys(&self) -> bool {
        false
    }

    fn deliver(&mut self, parcel: &Parcel) -> Result<(), Refusal> {
        let mut out = io::stdout().lock();
        out.write_all(&parcel.lines).and_then(|()| out.flush()).map_err(|error| {
            let error = Error::fatal(format!("cannot write to standard output: {error}"));
            error.with_remedy("start again with a reader that stays: nothing after the checkpoint is lost").into()
        })
    }
}

#[derive(Clone)]
struct Location {
    path: PathBuf,
    rotate_bytes: u64,
}

impl Location {
    fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    fn failed(&self, error: io::Error) -> Error {
        Error::transient(format!("cannot write {}: {error}", self.path.display()))
            .with_remedy("name a file in a folder that exists, has room, and lets this user write")
    }

    /// A new file is private, as it holds the source's rows.
    fn open(&self) -> io::Result<File> {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(&self.path)?;
        if file.metadata()?.is_file() {
            File::open(self.folder())?.sync_all()?;
        }
        Ok(file)
    }

    /// The names of rotated files sort by age.
    fn rotate(&self) -> io::Result<()> {
        loop {
            let mut name = self.path.clone().into_os_string();
            name.push(jiff::Timestamp::now().strftime(".%Y%m%dT%H%M%S.%6fZ").to_string());
            if !fs::exists(&name)? {
                return fs::rename(&self.path, name);
            }
        }
    }
}

impl Endpoint for Location {
    fn check(&self) -> Result<String> {
        let tried = match fs::metadata(&self.path) {
            Ok(found) if found.is_file() || found.is_dir() => {
                OpenOptions::new().append(true).open(&self.path).map(drop)
            }
            // To open a pipe is to wait for its reader.
            Ok(_) => Ok(()),
            Err(_) => fs::read_dir(self.folder()).map(drop),
        };
        tried.map(|()| format!("lines go to {}", self.path.display())).map_err(|error| self.failed(error))
    }

    fn connect(&self, _: Option<&str>) -> Result<Box<dyn Transport>> {
        let file = self.open().map_err(|error| self.failed(error))?;
        let mut lines = Lines { file, at: self.clone(), unsynced_bytes: 0, early_sync: None };
        lines.append(&[]).map_err(|error| self.failed(error))?;
        Ok(Box::new(lines))
    }
}

struct Lines {
    at: Location,
    file: File,
    /// Written since the last sync began, early or not.
    unsynced_bytes: usize,
    /// The system reports a failed write only once, so its outcome counts as much as that of the sync that follows.
    early_sync: Option<JoinHandle<io::Result<()>>>,
}

impl Lines {
    /// After an error the file is dropped, and its lock with it.
    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        loop {
            self.file.lock()?;
            let own = self.file.metadata()?;
            if !own.is_file() {
                break;
            }
            // Another writer may have rotated it, or a tool such as logrotate.
            if fs::metadata(&self.at.path).is_ok_and(|named| (named.dev(), named.ino()) == (own.dev(), own.ino())) {
                self.mend_last_line(own.len())?;
                if own.len() < self.at.rotate_bytes || lines.is_empty() {
                    self.unsynced_bytes += lines.len();
                    self.uncache(own.len(), lines.len());
                    break;
                }
                self.at.rotate()?;
            }
            self.end_early_sync()?;
            self.file.sync_data()?;
            self.file.unlock()?;
            self.file = self.at.open()?;
        }
        self.file.write_all(lines)?;
        self.file.unlock()?;
        if self.unsynced_bytes >= EARLY_SYNC_BYTES && self.early_sync.as_ref().is_none_or(JoinHandle::is_finished) {
            self.end_early_sync()?;
            let file = self.file.try_clone()?;
            self.early_sync = Some(thread::Builder::new().name("sync lines".into()).spawn(move || file.sync_data())?);
            self.unsynced_bytes = 0;
        }
        Ok(())
    }

    /// Lets go of what the added bytes leave behind, in whole steps. It is only advice.
    fn uncache(&self, length: u64, added: usize) {
        let behind = |length: u64| (length / CACHED_BYTES).saturating_sub(1) * CACHED_BYTES;
        if let Some(bytes) = NonZero::new(behind(length + added as u64) - behind(length)) {
            _ = fadvise(&self.file, behind(length), Some(bytes), Advice::DontNeed);
        }
    }

    fn end_early_sync(&mut self) -> io::Result<()> {
        self.early_sync.take().map_or(Ok(()), |sync| joined(sync.join()))
    }

    /// A last line that is not one of ours is ended, not cut off.
    fn mend_last_line(&mut self, length: u64) -> io::Result<()> {
        let reader = File::open(&self.at.path)?;
        let (mut start, mut block) = (length, [0; 4096]);
        while start > 0 {
            let block = &mut block[..start.min(4096) as usize];
            reader.read_exact_at(block, start - block.len() as u64)?;
            let newline = block.iter().rposition(|&byte| byte == b'\n');
            start -= (block.len() - newline.map_or(0, |at| at + 1)) as u64;
            if newline.is_some() {
                break;
            }
        }
        if start == length {
            return Ok(());
        }
        let head = &mut block[..(length - start).min(OPENINGS[0].len() as u64) as usize];
        reader.read_exact_at(head, start)?;
        // A power cut can leave zeros in place of what was written.
        let head = head.split(|&byte| byte == 0).next().unwrap_or_default();
        if !OPENINGS.iter().any(|opening| opening.starts_with(head)) {
            return self.file.write_all(b"\n");
        }
        tracing::info!("{}: a torn last line is cut off, and will be sent again", self.at.path.display());
        self.file.set_len(start)
    }
}

impl Transport for Lines {
    fn uses_keys(&self) -> bool {
        false
    }

    fn deliver(&mut self, parcel: &Parcel) -> Result<(), Refusal> {
        self.append(&parcel.lines).map_err(|error| self.at.failed(error).into())
    }

    fn sync(&mut self) -> Result<()> {
        self.end_early_sync().map_err(|error| self.at.failed(error))?;
        if std::mem::take(&mut self.unsynced_bytes) > 0 {
            self.file.sync_data().map_err(|error| self.at.failed(error))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_torn_line_of_ours_is_cut_off() {
        let folder = tempfile::tempdir().unwrap();
        let at = Location { path: folder.path().join("out"), rotate_bytes: u64::MAX };
        let long = format!("{{\"before\":\"{}", "x".repeat(10_000));
        let cases =
            [("{\"bef", ""), (&long, ""), ("{\"status\":\"E", ""), ("\0\0\0", ""), ("notes", "notes\n"), ("", "")];
        for earlier in ["", "{}\n"] {
            for (last, kept) in cases {
                fs::write(&at.path, [earlier, last].concat()).unwrap();
                at.connect(None).unwrap();
                assert_eq!(fs::read_to_string(&at.path).unwrap(), [earlier, kept].concat());
            }
        }
    }

    #[test]
    fn a_sync_fails_if_an_early_one_did() {
        let folder = tempfile::tempdir().unwrap();
        let at = Location { path: folder.path().join("out"), rotate_bytes: u64::MAX };
        let mut lines = Lines { file: at.open().unwrap(), at, unsynced_bytes: EARLY_SYNC_BYTES, early_sync: None };
        lines.append(b"{}\n").unwrap();
        assert!(lines.early_sync.is_some());
        lines.sync().unwrap();
        lines.early_sync = Some(thread::spawn(|| Err(io::Error::other("lost"))));
        assert!(lines.sync().unwrap_err().cause().contains("lost"));
    }

    #[test]
    fn writers_that_share_a_rotating_file_keep_their_order() {
        let folder = tempfile::tempdir().unwrap();
        let at = Location { path: folder.path().join("out"), rotate_bytes: 5 };
        let mut writers = [at.connect(None).unwrap(), at.connect(None).unwrap()];
        for n in 0..7 {
            writers[n % 2].deliver(&Parcel { lines: format!("{n}\n").into(), ..Parcel::default() }).unwrap();
        }
        let mut names: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()).collect();
        names.sort();
        let contents: Vec<_> = names.iter().map(|name| fs::read_to_string(name).unwrap()).collect();
        assert_eq!(contents, ["6\n", "0\n1\n2\n", "3\n4\n5\n"]);
    }
}
