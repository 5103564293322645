//! Mending: a copy that writes only the rows that differ.
//!
//! Apply leaves a table alone while it is copied, and takes it up again at the snapshot's position.
//! So a mend is in order with the live changes, wherever the table stood before.

use std::sync::atomic::AtomicBool;

use afterimage_core::{Durability, Error, Op, Result, Step, TableId};

use super::diff::{Comparison, Difference, Scanners, Spool};
use super::{Gate, mapping_of};
use crate::copy::{Copier, Task};
use crate::entry::Method;
use crate::route::Route;
use crate::status::State;

const CHUNK_BYTES: usize = 8 << 20;

pub fn mend(copier: &Copier<'_>, task: &Task) -> Result<()> {
    let (mapping, table) = (&task.mapping, &task.mapping.target);
    let spool = || Spool::new(&copier.folder);
    let (mut deletes, mut updates, mut inserts) = (spool()?, spool()?, spool()?);
    // Unique values may have to pass from one row to another, which updates in any order cannot do.
    let values_move = table.indexes.iter().filter(|index| index.unique).count() > 1;
    {
        let target = copier.destination.snapshot(std::slice::from_ref(table))?;
        let comparison = Comparison::new(mapping, copier.snapshot, &*target, &copier.folder, &task.progress.rows)?;
        task.progress.estimated_rows.store(2 * comparison.estimated_rows, std::sync::atomic::Ordering::Relaxed);
        comparison.run(&mut Scanners::default(), &mut |difference| match difference {
            Difference::Missing(row) => inserts.push(row),
            Difference::Extra(row) => deletes.push(row),
            Difference::Changed { source, target } if values_move => deletes.push(target).and(inserts.push(source)),
            Difference::Changed { source, .. } => updates.push(source),
        })?;
    }
    let mut writer = copier.destination.writer()?;
    for (op, spool) in [(Op::Delete, deletes), (Op::Update, updates), (Op::Insert, inserts)] {
        spool.drain(CHUNK_BYTES, |rows| {
            let misses = writer
                .write(&[Step::Set { table, op, rows: rows.iter().collect() }])
                .map_err(|failure| failure.error)?;
            if misses.is_empty() { Ok(()) } else { Err(Error::data("a row that differs was not found by its key")) }
        })?;
    }
    writer.commit(None, &[], Durability::Lazy)
}

/// Mends one shard's rows of merged tables. The other shards' rows cannot be left behind, so the tables stay
/// active, and apply waits at the snapshot's point meanwhile.
pub fn mend_shard(route: &Route, tables: &[TableId], shard: &str) -> Result<()> {
    let (_gate, position, snapshot) = Gate::at_snapshot(route, &|table| tables.contains(&table.id))?;
    let (destination, cancelled) = (&*route.plan.destination, &AtomicBool::new(false));
    let copier = Copier { snapshot: &*snapshot, destination, cancelled, folder: route.folder.clone(), stream: None };
    for table in &snapshot.schema().tables {
        let failed = |error: Error| error.context(&table.name).with_remedy("recopy all of it, with no --source");
        if !route
            .board
            .lock()
            .tables
            .get(&table.id)
            .is_some_and(|entry| entry.state == State::Active && entry.through <= position)
        {
            return Err(failed(Error::data("it is not in step")));
        }
        let mapping = mapping_of(route, table, Some(shard))?.into();
        mend(&copier, &Task { mapping, before: None, method: Method::Mend, progress: Default::default() })
            .map_err(failed)?;
    }
    destination.writer()?.commit(None, &[], Durability::Durable)
}
