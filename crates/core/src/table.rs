//! A table's definition, in terms that every engine shares.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Kind;

/// The source's identity for a table. It survives a rename wherever the source can tell one from a drop and a create.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId(pub u64);

/// Unquoted. The schema is `main` in SQLite and the database in MySQL.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

/// A table that holds rows. A partitioned parent holds none, and is an [`Object`](crate::Object).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Table {
    pub id: TableId,
    pub name: TableName,
    /// The [`Dialect`](crate::Dialect) that the types and values are written in.
    pub dialect: String,
    /// Exactly the cells of a row, in the same order for copy and stream.
    pub columns: Vec<Column>,
    /// The columns that find a row: never NULL, and unique after every single change.
    /// If there are none, a row is found by all of its cells, and equal rows are counted.
    pub key: Vec<usize>,
    /// The primary key and the other indexes that are on plain columns and cover every row.
    pub indexes: Vec<Index>,
    pub foreign_keys: Vec<ForeignKey>,
    /// The partitioned tables that this is a partition of, nearest first. Selecting one selects this table.
    pub parents: Vec<TableName>,
    /// Whether updates and deletes carry the whole old row.
    pub before_images: bool,
    /// Changes when the text of stored values does though no row was written, as when an enum's value is renamed.
    pub respellings: u32,
    /// Why this table's changes cannot be captured. Such a table is held.
    pub unsupported: Option<String>,
    /// The connector's own full description, for a destination of the same dialect. Where a subscription renames
    /// the table or leaves out columns, `name` and `columns` win over it. Empty if the table is from another dialect.
    pub native: String,
    /// Only the engine sets it, for a source that has generations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<crate::Role>,
}

impl Table {
    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Column {
    /// Survives a rename, and differs after a drop and an add.
    pub id: u32,
    pub name: String,
    pub kind: Kind,
    /// The type as the dialect's DDL spells it.
    pub type_name: String,
    pub not_null: bool,
    /// The source computes it, and sends its value. A destination of the same dialect computes it again,
    /// so the engine leaves it out for one; for any other it is an ordinary column.
    pub generated: bool,
    /// The value that older rows got when the column was added, if that was not NULL.
    pub fill: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Index {
    pub name: String,
    pub columns: Vec<String>,
    pub unique: bool,
    pub primary: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ForeignKey {
    pub columns: Vec<String>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    /// What the source does to this table's rows without logging it. Logged actions are `None` here.
    pub on_delete: Action,
    pub on_update: Action,
    /// An action that rewrites `columns` changes generated columns too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub recomputes: bool,
}

impl ForeignKey {
    /// Whether the source changes rows through this key without logging them.
    pub fn acts(&self) -> bool {
        self.on_delete != Action::None || self.on_update != Action::None
    }

    pub fn acts_from(&self, parent: &TableName) -> bool {
        self.acts() && self.parent == *parent
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    #[default]
    None,
    Cascade,
    SetNull,
}
