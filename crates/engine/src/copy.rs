//! Loading tables from one snapshot. First copy, added table, recopy and repair all come here.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::ScopedJoinHandle;

use afterimage_core::{
    Chunk, Destination, Error, ErrorKind, LoadMode, Loader, Origin, Part, Position, Result, Rows, Scanner, Snapshot,
    Table, Writer, joined,
};

use crate::entry::Method;
use crate::mapping::{Mapping, Scratch};
use crate::progress::CopyProgress;
use crate::{stream, verify};

pub struct Task {
    pub mapping: Arc<Mapping>,
    /// The definition that was last applied to the target.
    pub before: Option<Arc<Table>>,
    pub method: Method,
    pub progress: Arc<CopyProgress>,
}

pub struct Copier<'a> {
    pub snapshot: &'a dyn Snapshot,
    pub destination: &'a dyn Destination,
    pub cancelled: &'a AtomicBool,
    /// For rows that do not fit in memory.
    pub folder: PathBuf,
    /// For a stream: where its messages come from, and the snapshot's position.
    pub stream: Option<(&'a Origin, Position)>,
}

pub fn workers() -> usize {
    std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8))
}

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    joined(thread.join())
}

/// Shares the items out among threads, each with a state of its own. The first error ends it.
pub fn in_parallel<I: Sync, S: Default>(
    items: &[I],
    threads: usize,
    work: impl Fn(&mut S, &I) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut state = S::default();
        let mut mine = std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed)));
        mine.try_for_each(|item| work(&mut state, item)).inspect_err(|_| next.store(items.len(), Relaxed))
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads.min(items.len())).map(|_| scope.spawn(worker)).collect();
        worker().and(others.into_iter().try_for_each(join))
    })
}

/// Makes the value on first use.
pub fn lazily<T>(slot: &mut Option<T>, make: impl FnOnce() -> Result<T>) -> Result<&mut T> {
    Ok(match slot {
        Some(value) => value,
        None => slot.insert(make()?),
    })
}

/// One thread's connections.
#[derive(Default)]
struct Worker<'a> {
    scanner: Option<Box<dyn Scanner + 'a>>,
    loader: Option<Box<dyn Loader>>,
    writer: Option<Box<dyn Writer>>,
}

impl<'a> Copier<'a> {
    /// Tells `done` of each table, with its `Data` error if it had one. Any other error ends the whole run.
    pub fn run(&self, tasks: &[Task], done: &(dyn Fn(&Task, Result<()>) + Sync)) -> Result<()> {
        let threads = if self.destination.concurrent() { workers() } else { 1 };
        let mut plans = Vec::new();
        for task in tasks {
            // Only a table that nobody reads yet may be loaded in several transactions.
            // A part keeps a process busy at each end, so it pays only with two cores to itself.
            let most = if task.method == Method::Fresh && self.stream.is_none() { (threads / 2).max(1) } else { 1 };
            let parts = self.snapshot.parts(&task.mapping.source, most)?;
            task.progress.estimated_rows.store(parts.iter().map(|part| part.estimated_rows).sum(), Relaxed);
            plans.push((task, parts));
        }
        plans.sort_by_key(|(task, parts)| std::cmp::Reverse((parts.len(), task.progress.estimated_rows.load(Relaxed))));
        let copy = |worker: &mut Worker<'a>, (task, parts): &(&Task, Vec<Part>)| {
            let result = self.table(worker, task, parts);
            if let Err(error) = &result {
                *worker = Worker::default();
                if error.kind() != ErrorKind::Data {
                    return result.map_err(|error| error.context(format_args!("copying {}", task.mapping.source.name)));
                }
            }
            done(task, result);
            Ok(())
        };
        let (split, whole) = plans.split_at(plans.partition_point(|(_, parts)| parts.len() > 1));
        in_parallel(split, 1, copy)?;
        in_parallel(whole, threads, copy)
    }

    fn table(&self, worker: &mut Worker<'a>, task: &Task, parts: &[Part]) -> Result<()> {
        if let Some(stream) = self.stream
            && let Some(outlet) = lazily(&mut worker.writer, || self.destination.writer())?.outlet()
        {
            let scanner = lazily(&mut worker.scanner, || self.snapshot.scanner())?;
            return stream::copy(&mut **scanner, outlet, &task.mapping, stream, |chunk| self.count(task, chunk));
        }
        let target = &task.mapping.target;
        match (task.method, parts) {
            (Method::Mend, _) => return self.mend(worker, task),
            (Method::Replace, _) => self.load(worker, task, LoadMode::Replace, Some(&Part::default()))?,
            (Method::Fresh, [whole]) => self.load(worker, task, LoadMode::Fresh, Some(whole))?,
            (Method::Fresh, _) => {
                self.load(worker, task, LoadMode::Fresh, None)?;
                in_parallel(parts, parts.len(), |worker, part| self.load(worker, task, LoadMode::Append, Some(part)))?;
            }
        }
        afterimage_core::failpoint("table-loaded");
        lazily(&mut worker.loader, || self.destination.loader())?.index(target)
    }

    /// If the differences cannot be written one by one, as when the target has a key twice, all rows are replaced.
    fn mend(&self, worker: &mut Worker<'a>, task: &Task) -> Result<()> {
        self.load(worker, task, LoadMode::Keep, None)?;
        let indexed = lazily(&mut worker.loader, || self.destination.loader())?.index(&task.mapping.target);
        match indexed.and_then(|()| verify::mend(self, task)) {
            Err(error) if error.kind() == ErrorKind::Data => {
                tracing::info!(
                    "{}: all its rows are replaced, as mending failed: {}",
                    task.mapping.source.name,
                    error.cause()
                );
                *worker = Worker::default();
                let before = Some(task.mapping.target.clone());
                let replace = Task {
                    method: Method::Replace,
                    before,
                    mapping: task.mapping.clone(),
                    progress: task.progress.clone(),
                };
                self.table(worker, &replace, &[])
            }
            other => other,
        }
    }

    /// One transaction at the target.
    fn load(&self, worker: &mut Worker<'a>, task: &Task, mode: LoadMode, part: Option<&Part>) -> Result<()> {
        let mapping = &task.mapping;
        let loader = lazily(&mut worker.loader, || self.destination.loader())?;
        let native = loader.start(task.before.as_deref(), &mapping.target, mode)?.filter(|_| mapping.is_identity());
        let Some(part) = part else { return loader.commit() };
        let (mut mapped, mut scratch) = (Rows::default(), Scratch::default());
        let scanner = lazily(&mut worker.scanner, || self.snapshot.scanner())?;
        scanner.scan(&mapping.source, part, native.as_deref(), &mut |chunk| {
            self.count(task, chunk)?;
            match chunk {
                Chunk::Rows(rows) if !mapping.is_identity() => {
                    mapped.clear();
                    for row in rows.iter() {
                        if let Some(row) = mapping.row(row, &mut scratch)? {
                            mapped.push(row);
                        }
                    }
                    mapping.substituted.fetch_add(scratch.take_substituted().unwrap_or(0), Relaxed);
                    loader.load(Chunk::Rows(&mapped))
                }
                _ => loader.load(chunk),
            }
        })?;
        loader.commit()
    }

    fn count(&self, task: &Task, chunk: Chunk<'_>) -> Result<()> {
        let rows = match chunk {
            Chunk::Rows(rows) => rows.len() as u64,
            Chunk::Native { rows, .. } => rows,
        };
        task.progress.rows.fetch_add(rows, Relaxed);
        afterimage_core::failpoint("chunk-read");
        if self.cancelled.load(Relaxed) { Err(Error::transient("the copy was cancelled")) } else { Ok(()) }
    }
}
