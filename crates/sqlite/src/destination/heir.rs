//! Taking over from the source. Triggers are here already, and a key that is the rowid counts on by itself.

use afterimage_core::{Counter, Destination, Estate, Heir, Result};

use super::{SqliteDestination, objects};
use crate::catalog::Native;

impl Heir for SqliteDestination {
    fn set_counters(&self, estate: &Estate, counters: &[Counter]) -> Result<Vec<String>> {
        self.in_transaction(|control| {
            let mut notes = Vec::new();
            for Counter { table: id, name, next } in counters {
                let Some((_, table)) = estate.tables.iter().find(|(source, _)| Some(source.id) == *id) else {
                    continue;
                };
                let Some(at) = table.column(name) else { continue };
                if Native::of(table)?.is_some_and(|native| native.autoincrement) {
                    objects::raise_counter(
                        control,
                        &table.name.name,
                        i64::try_from(next.saturating_sub(1)).unwrap_or(i64::MAX),
                    )?;
                } else if table.key != [at] || !table.columns[at].type_name.eq_ignore_ascii_case("integer") {
                    notes.push(format!("{}.{name} gets no values by itself: only an integer key does", table.name));
                }
            }
            Ok(notes)
        })
    }

    fn open(&self, _: &Estate) -> Result<Vec<String>> {
        self.guard(&[])?;
        self.session()?.sync().map(|()| Vec::new())
    }

    /// The guards are made again when replication goes on.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}
