//! Before a copy: makes the missing tables, with no indexes, and the objects that they need.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use afterimage_core::{Object, Result, Schema, Table, joined};

use super::Definitions;
use super::reconcile::Phase;
use super::session::Session;
use super::wanted::table_id;
use crate::catalog::ItemKind;
use crate::client::Connection;

/// Fewer tables are not worth a session of their own.
const TABLES_PER_SESSION: usize = 100;
const MOST_SESSIONS: usize = 4;

type Tables = Vec<Arc<Table>>;

impl Definitions {
    /// See [`Destination::prepare`](afterimage_core::Destination::prepare). Outside a transaction.
    /// Where there are many tables, `connect` gives more sessions to make them.
    pub fn prepare(
        &self,
        connection: &mut Connection,
        schema: &Schema,
        connect: impl Fn() -> Result<Connection> + Sync,
    ) -> Result<()> {
        let left = Session::alone(connection, &self.table, Phase::Empty, |session| {
            session.prepare_objects(schema)?;
            // A value that was added to an enum cannot be used before its commit.
            session.commit()?;
            if schema.tables.len() < 2 * TABLES_PER_SESSION {
                return session.prepare_tables(&schema.tables).map(|()| None);
            }
            session.set_apart(&schema.tables).map(Some)
        })?;
        let Some((apart, others)) = left else { return Ok(()) };
        let make = |connection: &mut Connection, tables: &[Arc<Table>]| {
            Session::alone(connection, &self.table, Phase::Empty, |session| {
                session.all()?;
                session.prepare_tables(tables)
            })
        };
        let sessions = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, MOST_SESSIONS));
        std::thread::scope(|scope| {
            let shares = apart.chunks(apart.len().div_ceil(sessions).max(TABLES_PER_SESSION));
            let makers: Vec<_> = shares.map(|share| scope.spawn(|| make(&mut connect()?, share))).collect();
            makers.into_iter().try_for_each(|maker| joined(maker.join()))
        })?;
        if others.is_empty() { Ok(()) } else { make(connection, &others) }
    }
}

impl Session<'_> {
    /// A snapshot holds all of the source's objects, so one that it lacks was dropped.
    fn prepare_objects(&mut self, schema: &Schema) -> Result<()> {
        let tables = schema.tables.iter().map(|table| table_id(table));
        let present: HashSet<String> = schema.objects.iter().map(|object| object.id.clone()).chain(tables).collect();
        for entry in self.all()? {
            if let Some(item) = entry.wanted.filter(|item| !schema.objects.is_empty() && !present.contains(&item.id)) {
                self.want_object(&Object { id: item.id.clone(), label: item.label(), native: None })?;
            }
        }
        schema.objects.iter().try_for_each(|object| self.want_object(object))?;
        // The source has values that break a check that is not valid, and a load would be held to it.
        for check in self.all()?.into_iter().filter_map(|entry| entry.applied) {
            if check.kind == ItemKind::DomainCheck && check.not_valid {
                self.attempt(|session| session.remove(&check.id))?.ok();
            }
        }
        self.drain()
    }

    fn prepare_tables(&mut self, tables: &[Arc<Table>]) -> Result<()> {
        let existing = self.names_in_use()?;
        let mut described = Vec::new();
        // A table that cannot be described, moved or made fails again in its load, which holds it.
        for table in tables {
            let Ok(items) = self.items_of(table) else { continue };
            let main = Rc::new(items[0].clone());
            if self.applied(&main.id)?.is_some() {
                self.change(&main.id, |entry| (entry.wanted, entry.untouched) = (Some(main.clone()), false))?;
            }
            described.push((table, main, items));
        }
        for (_, main, _) in &described {
            if let Some(old) = self.applied(&main.id)? {
                self.bring_needs(main)?;
                self.attempt(|session| session.relocate(&old, main))?.ok();
                self.pace()?;
            }
        }
        // In the order of their oids, a table nearly always comes after those whose row types it uses.
        described.sort_by_key(|(table, ..)| table.id);
        let mut created = Vec::new();
        for (table, main, items) in described {
            let is_new = self.applied(&main.id)?.is_none();
            let is_users = existing.contains(&table.name.to_string()) && self.holder(&main)?.is_none();
            if is_new && !is_users {
                self.bring_needs(&main)?;
                if self.attempt(|session| session.create_table(&main))?.is_ok() {
                    self.change(&main.id, |entry| {
                        (entry.wanted, entry.loading, entry.untouched) = (Some(main.clone()), true, true)
                    })?;
                    created.push((table, items));
                    self.pace()?;
                    continue;
                }
            }
            // Loads run side by side, so what two of them may need is made here.
            for item in items.iter().filter(|item| Phase::of(item) < Phase::InStep) {
                self.bring_needs(item)?;
            }
        }
        for (table, items) in created {
            // Only now can the foreign keys of a table from another engine be matched with their parents.
            let items = if table.native.is_empty() { self.items_of(table)? } else { items };
            self.want(items)?;
            self.drain()?;
        }
        Ok(())
    }

    fn names_in_use(&mut self) -> Result<HashSet<String>> {
        let sql = "SELECT format('%s.%s', nspname, relname) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace";
        Ok(self.ask(sql, &[])?.into_iter().collect())
    }

    /// Gives the tables that can be made side by side, and the others.
    fn set_apart(&mut self, tables: &[Arc<Table>]) -> Result<(Tables, Tables)> {
        let (existing, mut apart, mut others) = (self.names_in_use()?, Vec::new(), Vec::new());
        for table in tables {
            let is_apart = !existing.contains(&table.name.to_string()) && self.stands_apart(table)?;
            if is_apart { &mut apart } else { &mut others }.push(table.clone());
        }
        Ok((apart, others))
    }

    /// Whether making a table changes no entry that making another could: it is new, all that it needs is there, and
    /// only its own sequences wait for it.
    fn stands_apart(&mut self, table: &Table) -> Result<bool> {
        let Ok(items) = self.items_of(table) else { return Ok(false) };
        let (id, has_schema) = (&items[0].id, items[0].needs.iter().any(|(need, _)| need.starts_with("pg_namespace:")));
        if !has_schema || self.entry(id)?.item().is_some() {
            return Ok(false);
        }
        for (need, _) in items.iter().flat_map(|item| &item.needs).filter(|(need, _)| need != id) {
            if self.applied(need)?.is_none_or(|need| need.kind.is_table()) {
                return Ok(false);
            }
        }
        Ok(self.needing(id)?.iter().all(|entry| entry.item().is_some_and(|item| item.kind == ItemKind::OwnedBy)))
    }
}
