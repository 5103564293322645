//! Each table's definition as of the event that is being read.
//!
//! The catalog tells only the present, and the binlog only statements. A statement that is understood for certain is
//! followed on the definition, which is then *provisional*. The catalog is read at once, along with the end of the
//! binlog. If capture reaches that place with no further statement on the table, what was read is exact there, and
//! replaces the provisional definition. A statement that is not understood takes the catalog's definition straight
//! away and has the table copied again. That definition is *ahead* of the binlog, so no statement is followed on it
//! until capture has caught up. Every table map is compared with the definition, and a difference means a recopy too.

mod follow;

use std::collections::BTreeMap;
use std::sync::Arc;

use afterimage_core::{Alter, Error, Position, Record, Result, RowsAfter, Sink, Table, TableName};

use super::cursor::Cursor;
use super::ids::{Ids, Scope};
use crate::binlog::rows::Shape;
use crate::binlog::table_map::TableMap;
use crate::client::{Config, Connection};
use crate::ddl::Definition;

#[derive(Clone)]
pub struct Known {
    table: Arc<Table>,
    definition: Definition,
}

/// What the catalog said of a table when the binlog ended at `position`.
#[derive(Clone)]
pub struct Awaited {
    pub position: Position,
    definition: Option<Definition>,
}

pub struct Tables {
    pub scope: Scope,
    pub cursor: Cursor,
    /// There is none for files.
    catalog: Option<(Config, Connection)>,
    known: BTreeMap<TableName, Known>,
    awaited: BTreeMap<TableName, Awaited>,
    /// Through which position each table's definition is ahead, and through which any may be.
    ahead: BTreeMap<TableName, Position>,
    all_ahead: Position,
    /// The tables that the current transaction has had copied again, and why.
    recopied: BTreeMap<TableName, String>,
    indirect_names: Option<Vec<String>>,
    version: u64,
}

impl Known {
    /// The log's tables that are still selected and have been all along. The others are noted in the cursor.
    pub fn restore(tables: &[Arc<Table>], scope: &Scope, cursor: &mut Cursor) -> Result<BTreeMap<TableName, Known>> {
        let mut known = BTreeMap::new();
        for table in tables {
            match (cursor.lapsed.contains(&table.id), scope.wants(&table.name)) {
                (false, true) => {
                    known
                        .insert(table.name.clone(), Known { table: table.clone(), definition: Definition::of(table)? });
                }
                (false, false) => cursor.lapsed.push(table.id),
                (true, _) => {}
            }
        }
        Ok(known)
    }

    /// Whether the log needs a new definition, though no statement has changed the table.
    pub fn is_stale(&self, scope: &Scope, ids: &Ids) -> bool {
        let now = scope.table(&self.table.name, &self.definition, ids);
        let settings = |table: &Table| {
            let generated: Vec<_> = table.columns.iter().map(|column| column.generated).collect();
            (table.before_images, table.unsupported.clone(), table.foreign_keys.clone(), generated)
        };
        self.definition.provisional || settings(&now) != settings(&self.table)
    }
}

impl Awaited {
    pub fn read(connection: &mut Connection, name: &TableName, cursor: &Cursor) -> Result<Awaited> {
        let definition = connection.definition(name)?;
        Ok(Awaited { position: cursor.position_of(&connection.binlog_end()?), definition })
    }
}

impl Tables {
    /// With no catalog, tables are known only from the binlog itself.
    pub fn new(scope: Scope, cursor: Cursor) -> Tables {
        Tables {
            all_ahead: cursor.horizon,
            scope,
            cursor,
            catalog: None,
            known: BTreeMap::new(),
            awaited: BTreeMap::new(),
            ahead: BTreeMap::new(),
            recopied: BTreeMap::new(),
            indirect_names: None,
            version: 0,
        }
    }

    pub fn resume(
        scope: Scope,
        mut cursor: Cursor,
        logged: &[Arc<Table>],
        awaited: Vec<(TableName, Awaited)>,
        catalog: (Config, Connection),
    ) -> Result<Tables> {
        let known = Known::restore(logged, &scope, &mut cursor)?;
        let awaited = awaited.into_iter().collect();
        let mut tables = Tables { catalog: Some(catalog), known, awaited, ..Tables::new(scope, cursor) };
        let is_forgotten =
            |name: &TableName, known: &Known| known.definition.provisional && !tables.awaited.contains_key(name);
        for name in tables.names(is_forgotten) {
            tables.await_catalog(&name)?;
        }
        Ok(tables)
    }

    /// Rises when any definition changes.
    pub fn version(&self) -> u64 {
        self.version
    }

    fn names(&self, is_wanted: impl Fn(&TableName, &Known) -> bool) -> Vec<TableName> {
        self.known.iter().filter(|(name, known)| is_wanted(name, known)).map(|(name, _)| name.clone()).collect()
    }

    /// Asks the catalog, if there is one. Its session may have been idle for days, so it is opened again if need be.
    fn ask<T>(&mut self, question: impl Fn(&mut Connection, &Cursor) -> Result<T>) -> Result<Option<T>> {
        let Some((config, connection)) = &mut self.catalog else { return Ok(None) };
        if connection.execute("DO 0").is_err() {
            *connection = config.connect()?;
            if connection.server_identity()? != self.cursor.server {
                return Err(Error::transient("another server answers at the source's address"));
            }
        }
        question(connection, &self.cursor).map(Some)
    }

    fn await_catalog(&mut self, name: &TableName) -> Result<()> {
        let awaited = self.ask(|connection, cursor| Awaited::read(connection, name, cursor))?;
        self.awaited.extend(awaited.map(|awaited| (name.clone(), awaited)));
        Ok(())
    }

    /// `added` are new columns, which older rows get the defaults of.
    fn set(
        &mut self,
        name: &TableName,
        definition: Definition,
        added: &[String],
        mut rows: RowsAfter,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let mut table = self.scope.table(name, &definition, &self.cursor.ids);
        for (column, defined) in table.columns.iter_mut().zip(&definition.columns) {
            column.fill = added.contains(&column.name).then(|| defined.default_cell()).flatten().flatten();
        }
        match self.known.get(name).map(|known| &known.table) {
            Some(old) if old.id != table.id => self.remove(name, sink)?,
            Some(old) if old.unsupported.is_some() && matches!(rows, RowsAfter::Logged) => {
                rows = RowsAfter::Recopy("its changes could not be captured until now".into());
            }
            _ => {}
        }
        if let RowsAfter::Recopy(why) = &rows {
            self.recopied.insert(name.clone(), why.clone());
        }
        let table = Arc::new(table);
        self.cursor.lapsed.retain(|id| *id != table.id);
        self.known.insert(name.clone(), Known { table: table.clone(), definition });
        self.version += 1;
        sink.record(Record::Alter(&Alter { id: table.id, table: Some(table), rows }))
    }

    fn remove(&mut self, name: &TableName, sink: &mut dyn Sink) -> Result<()> {
        self.awaited.remove(name);
        self.version += 1;
        let Some(known) = self.known.remove(name) else { return Ok(()) };
        sink.record(Record::Alter(&Alter { id: known.table.id, table: None, rows: RowsAfter::Logged }))
    }

    /// Takes the table's definition from the catalog, and has it copied again.
    fn doubt(&mut self, name: &TableName, why: &str, sink: &mut dyn Sink) -> Result<()> {
        if !self.scope.wants(name) {
            return Ok(());
        }
        self.awaited.remove(name);
        let Some(found) = self.ask(|connection, cursor| Awaited::read(connection, name, cursor))? else {
            return self.recopy(name, why, sink);
        };
        self.ahead.insert(name.clone(), found.position);
        self.cursor.horizon = self.cursor.horizon.max(found.position);
        match found.definition {
            Some(definition) => self.set(name, definition, &[], RowsAfter::Recopy(why.into()), sink),
            // The statement that dropped or renamed it is yet to come.
            None => self.recopy(name, why, sink),
        }
    }

    /// Has the table copied again, with those that its changes cascade to.
    pub fn recopy(&mut self, name: &TableName, why: &str, sink: &mut dyn Sink) -> Result<()> {
        let mut pending = vec![name.clone()];
        while let Some(name) = pending.pop() {
            if let Some(Known { table, .. }) = self.known.get(&name).filter(|_| !self.recopied.contains_key(&name)) {
                let rows = RowsAfter::Recopy(why.into());
                sink.record(Record::Alter(&Alter { id: table.id, table: Some(table.clone()), rows }))?;
                pending.extend(self.names(|_, child| acts_on(child, &name)));
                self.recopied.insert(name, why.into());
            }
        }
        Ok(())
    }

    /// For rows that cannot be read. Files have no source to copy from, so they cannot go on.
    pub fn recopy_unread(&mut self, name: &TableName, why: &str, sink: &mut dyn Sink) -> Result<()> {
        if self.catalog.is_none() {
            return Err(Error::fatal(format!("{name}: {why}")).with_remedy("leave the table out"));
        }
        self.recopy(name, why, sink)
    }

    pub fn recopy_all(&mut self, why: &str, sink: &mut dyn Sink) -> Result<()> {
        self.names(|_, _| true).iter().try_for_each(|name| self.recopy(name, why, sink))
    }

    /// A rollback may have voided our own records too, and it does not undo what was done to `lasting`.
    pub fn after_rollback(&mut self, lasting: &[TableName], sink: &mut dyn Sink) -> Result<()> {
        std::mem::take(&mut self.recopied).iter().try_for_each(|(name, why)| self.recopy(name, why, sink))?;
        lasting.iter().try_for_each(|name| self.recopy(name, "it has no transactions, and one was rolled back", sink))
    }

    pub fn end_transaction(&mut self) {
        self.recopied.clear();
    }

    pub fn is_due(&self, position: Position) -> bool {
        self.awaited.values().any(|awaited| awaited.position <= position)
    }

    /// Records what the catalog said of the tables that are due.
    pub fn confirm(&mut self, position: Position, sink: &mut dyn Sink) -> Result<()> {
        let due: Vec<_> = self.awaited.extract_if(.., |_, awaited| awaited.position <= position).collect();
        for (name, Awaited { definition, .. }) in due {
            match (definition, self.known.get(&name)) {
                (Some(exact), Some(known)) if known.definition.agrees_with(&exact) => {
                    self.set(&name, exact, &[], RowsAfter::Logged, sink)?;
                }
                (Some(exact), known) => {
                    let why =
                        if known.is_some() { "its definition is not what its statements implied" } else { "it is new" };
                    self.set(&name, exact, &[], RowsAfter::Recopy(why.into()), sink)?;
                }
                (None, Some(Known { table, .. })) => {
                    let lost = Error::data("the table is gone from the source, and the binlog does not say so");
                    sink.record(Record::Alter(&Alter {
                        id: table.id,
                        table: Some(table.clone()),
                        rows: RowsAfter::Lost(lost),
                    }))?;
                }
                (None, None) => {}
            }
        }
        self.ahead.retain(|_, through| *through > position);
        self.end_transaction();
        Ok(())
    }

    /// How to read the rows that follow a table map, and whether their table has transactions.
    /// `None` if they are not to be captured.
    pub fn shape(&mut self, name: &TableName, map: TableMap, sink: &mut dyn Sink) -> Result<Option<(Shape, bool)>> {
        const CHANGED: &str = "its definition changed in a way that could not be followed";
        let fits = |this: &Tables| {
            this.known
                .get(name)
                .is_some_and(|known| known.definition.unsupported.is_some() || map.matches(&known.definition))
        };
        if map.is_sequence() {
            return Ok(None);
        }
        if !fits(self) {
            self.doubt(name, CHANGED, sink)?;
        }
        if !fits(self) {
            let is_first = self.catalog.is_none() && !self.known.contains_key(name);
            let rows = if is_first { RowsAfter::Logged } else { RowsAfter::Recopy(CHANGED.into()) };
            self.set(name, map.definition.clone(), &[], rows, sink)?;
            self.await_catalog(name)?;
        }
        let Some(Known { table, definition }) = self.known.get(name).filter(|known| known.table.unsupported.is_none())
        else {
            return Ok(None);
        };
        // A definition that a table map gave knows no defaults.
        let knows_defaults = *definition != map.definition;
        let shape = Shape {
            table: table.clone(),
            layouts: map.layouts_for(definition),
            defaults: definition
                .columns
                .iter()
                .map(|column| column.default_cell().filter(|_| knows_defaults))
                .collect(),
            is_parent: self.known.values().any(|child| acts_on(child, name)),
        };
        Ok(Some((shape, definition.is_transactional())))
    }
}

fn acts_on(child: &Known, parent: &TableName) -> bool {
    child.definition.references.iter().any(|reference| reference.key.acts_from(parent))
}
