//! Ids for tables and columns that survive a rename, though the server has none to offer.
//!
//! Each name starts with its hash for an id, and a rename makes two names trade ids. So no two names ever share one,
//! and the ids at any place follow from the statements alone: a snapshot works out the same ones as capture does.

use std::collections::BTreeMap;

use afterimage_core::{Action, Result, Selection, Table, TableId, TableName};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::OWN_PREFIX;
use crate::binlog::query::Query;
use crate::client::{Connection, Family};
use crate::ddl::{Clause, Context, Definition, Statement};

const SYSTEM_DATABASES: [&str; 4] = ["mysql", "sys", "information_schema", "performance_schema"];

/// Which tables are captured, and how the server treats them.
#[derive(Clone, Default)]
pub struct Scope {
    /// `None` is every database of the user's.
    pub database: Option<String>,
    /// Those that are read besides, as generations of its tables.
    pub others: Vec<String>,
    pub selection: Selection,
    pub folds_names: bool,
    /// The server logs what foreign keys do, as MySQL does from 9.6 on.
    pub logs_actions: bool,
    /// The application's sessions are not in UTC, as ours are.
    pub has_local_zone: bool,
}

fn named(name: &TableName) -> Table {
    Table { name: name.clone(), ..Table::default() }
}

impl Scope {
    pub fn read(connection: &mut Connection, selection: Selection) -> Result<Scope> {
        let row = connection.query_one(
            "SELECT DATABASE(), @@lower_case_table_names, \
             IF(@@global.time_zone = 'SYSTEM', @@system_time_zone, @@global.time_zone)",
        )?;
        let logs_actions = connection.setting("innodb_native_foreign_keys")?.is_some_and(|native| native == "OFF");
        Ok(Scope {
            database: Some(row.text(0)),
            others: Vec::new(),
            selection,
            folds_names: row.text(1) == "1",
            logs_actions,
            has_local_zone: !["UTC", "Etc/UTC", "+00:00"].contains(&row.text(2).as_str()),
        })
    }

    pub fn database(&self) -> &str {
        self.database.as_deref().unwrap_or_default()
    }

    pub fn databases(&self) -> impl Iterator<Item = &String> {
        self.database.iter().chain(&self.others)
    }

    /// As [`Connection::tables`].
    pub fn tables(&self, connection: &mut Connection, counted: bool) -> Result<Vec<(TableName, u64)>> {
        self.databases()
            .map(|database| connection.tables(database, counted))
            .collect::<Result<Vec<_>>>()
            .map(|lists| lists.concat())
    }

    pub fn context(&self, query: &Query, family: Family) -> Context {
        Context { database: query.database.clone(), family, folds_names: self.folds_names }
    }

    pub fn covers(&self, name: &TableName) -> bool {
        let is_users = || !SYSTEM_DATABASES.contains(&name.schema.as_str());
        (self.database.as_ref().map_or_else(is_users, |database| *database == name.schema)
            || self.others.contains(&name.schema))
            && !name.name.starts_with(OWN_PREFIX)
    }

    pub fn wants(&self, name: &TableName) -> bool {
        self.covers(name) && self.selection.wants(&named(name))
    }

    pub fn table(&self, name: &TableName, definition: &Definition, ids: &Ids) -> Table {
        let id = ids.table(name);
        let mut table = Table { id, name: name.clone(), ..definition.table() };
        table.before_images = self.selection.wants_before_images(&table);
        table.columns.iter_mut().for_each(|column| column.id = ids.column(id, &column.name));
        // A target would compute other values, so it gets ordinary columns.
        for zoned in definition.zoned_columns().filter(|_| self.has_local_zone) {
            table.columns.iter_mut().for_each(|column| column.generated &= column.name != zoned.name);
        }
        for key in &mut table.foreign_keys {
            if self.logs_actions {
                (key.on_delete, key.on_update, key.recomputes) = (Action::None, Action::None, false);
            } else if key.acts() && !self.wants(&key.parent) {
                let parent = &key.parent;
                let why =
                    format!("changes to {parent} cascade to it without being logged, and {parent} is not replicated");
                table.unsupported.get_or_insert(why);
            }
        }
        table
    }
}

/// From the hash of a name to its id, where the two differ.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Trades(BTreeMap<u64, u64>);

impl Trades {
    fn id(&self, hash: u64) -> u64 {
        self.0.get(&hash).copied().unwrap_or(hash)
    }

    fn trade(&mut self, a: u64, b: u64) {
        self.0.extend([(a, self.id(b)), (b, self.id(a))]);
        self.0.retain(|hash, id| hash != id);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    tables: Trades,
    /// By table id.
    columns: BTreeMap<u64, Trades>,
}

/// Of 53 bits, which any reader of JSON keeps.
fn table_hash(name: &TableName) -> u64 {
    xxh3_64(format!("{}\0{}", name.schema, name.name).as_bytes()) >> 11
}

fn column_hash(name: &str) -> u64 {
    xxh3_64(name.to_lowercase().as_bytes()) >> 32
}

impl Ids {
    pub fn table(&self, name: &TableName) -> TableId {
        TableId(self.tables.id(table_hash(name)))
    }

    fn column(&self, table: TableId, name: &str) -> u32 {
        let hash = column_hash(name);
        self.columns.get(&table.0).map_or(hash, |trades| trades.id(hash)) as u32
    }

    /// Says whether the table keeps its id, which it does if it stays within the scope.
    pub fn rename_table(&mut self, old: &TableName, new: &TableName, scope: &Scope) -> bool {
        let stays = scope.wants(old) && scope.wants(new);
        if stays {
            self.tables.trade(table_hash(old), table_hash(new));
        }
        stays
    }

    pub fn rename_columns(&mut self, table: &TableName, clauses: &[Clause], scope: &Scope) {
        if scope.wants(table) && !Clause::chain_names(clauses) {
            for (old, new) in clauses.iter().filter_map(Clause::renames) {
                self.columns.entry(self.table(table).0).or_default().trade(column_hash(old), column_hash(new));
            }
        }
    }

    /// Does to the ids what capture does.
    pub fn follow(&mut self, statement: &Statement<'_>, scope: &Scope) {
        if let Statement::Alter(table, clauses) = statement {
            self.rename_columns(table, clauses, scope);
        }
        for (old, new) in statement.renamed_tables() {
            self.rename_table(&old, &new, scope);
        }
    }
}
