//! How a definition's columns lie in the target table, and whether values fit them.
//!
//! The server rounds or cuts a value that it reads into a narrower type. So where a column's type is not the
//! definition's, each value is tested first, and where it cannot be tested the table is refused.

use std::sync::Arc;

use afterimage_core::{Cell, Column, Dialect, Error, Kind, Result, Row, Table};

use super::relation::{Attribute, Btree, Relation, only};
use crate::DIALECT;
use crate::client::{Connection, ident, idents, qualified};

pub(super) struct Layout {
    pub table: Arc<Table>,
    pub relation: Relation,
    /// For each of the definition's columns, its attribute.
    pub columns: Vec<Attribute>,
    /// The columns whose values are tested, as the target declares them.
    tested: Vec<(usize, Column)>,
    /// The columns that find a row: the key, or else all.
    pub lookup: Vec<usize>,
    /// Whether an index finds a row by those, with no scan.
    pub indexed: bool,
    /// Whether `ON CONFLICT` can name the key, and can set all the other columns.
    pub upserts: bool,
}

impl Layout {
    pub fn read(connection: &mut Connection, table: &Arc<Table>) -> Result<Self> {
        Self::new(table, Relation::read(connection, &table.name)?)
    }

    pub fn new(table: &Arc<Table>, relation: Relation) -> Result<Self> {
        if let Some(name) = &relation.unlogged {
            return Err(Error::data(format!("{name} is unlogged on the target, so a crash would empty it unnoticed"))
                .with_remedy(format!("ALTER TABLE {name} SET LOGGED;")));
        }
        let (mut columns, mut tested) = (Vec::new(), Vec::new());
        for (position, column) in table.columns.iter().enumerate() {
            let attribute =
                relation.attributes.iter().find(|attribute| attribute.name == column.name).ok_or_else(|| {
                    Error::data(format!("the target table has no column {}", ident(&column.name))).with_remedy(format!(
                        "ALTER TABLE {} ADD COLUMN {} {};",
                        qualified(&table.name),
                        ident(&column.name),
                        column.type_name
                    ))
                })?;
            tested.extend(column_to_test(table, column, attribute)?.map(|target| (position, target)));
            columns.push(attribute.clone());
        }
        let lookup = if table.key.is_empty() { (0..columns.len()).collect() } else { table.key.clone() };
        let mut layout =
            Self { table: table.clone(), relation, columns, tested, lookup, indexed: false, upserts: false };
        layout.indexed = layout.relation.indexes.iter().any(|index| layout.finds_rows(index));
        let is_key =
            |index: &Btree| index.keys.len() == table.key.len() && layout.leading(index).count() == table.key.len();
        let arbiters = || layout.relation.indexes.iter().filter(|index| index.unique && is_key(index));
        layout.upserts = arbiters().count() > 0
            && arbiters().all(|index| index.immediate)
            && (0..layout.columns.len())
                .all(|column| !layout.columns[column].always_identity || table.key.contains(&column));
        Ok(layout)
    }

    /// The index's first columns, for as long as they are lookup columns.
    fn leading(&self, index: &Btree) -> impl Iterator<Item = usize> {
        index
            .keys
            .iter()
            .map_while(|key| self.table.column(&key.as_ref()?.column).filter(|column| self.lookup.contains(column)))
    }

    fn finds_rows(&self, index: &Btree) -> bool {
        let keyed = !self.table.key.is_empty();
        let usable = self.leading(index).take_while(|&column| keyed || self.columns[column].not_null).count();
        (index.unique && usable == index.keys.len()) || (keyed && usable >= self.lookup.len())
    }

    /// The lookup columns with which an index begins.
    pub fn narrowing(&self) -> impl Iterator<Item = &str> {
        self.relation.indexes.iter().filter_map(|index| Some(&self.columns[self.leading(index).next()?].name[..]))
    }

    /// A column outside the key with which an index begins.
    pub fn other_indexed_column(&self) -> Option<usize> {
        let first = |index: &Btree| self.table.column(&index.keys.first()?.as_ref()?.column);
        self.relation.indexes.iter().filter_map(first).find(|column| !self.lookup.contains(column))
    }

    /// The column's equality operator, if it has one that we know.
    pub fn equals(&self, column: usize) -> Option<&str> {
        let attribute = &self.columns[column];
        let mut keys = self.relation.indexes.iter().flat_map(|index| index.keys.iter().flatten());
        let indexed = keys.find(|key| key.column == attribute.name).and_then(|key| key.equals.as_deref());
        let built_in = attribute.is_enum || attribute.is_range || !matches!(attribute.kind(), Kind::Json | Kind::Other);
        indexed.or(built_in.then_some("="))
    }

    /// The table in a statement that reads, updates or deletes.
    pub fn only(&self) -> String {
        only(&self.table.name, self.relation.partitioned)
    }

    /// The table and its columns in a statement that adds rows.
    pub fn with_columns(&self) -> String {
        let (name, columns) = (qualified(&self.table.name), idents(self.columns.iter().map(|column| &column.name)));
        if columns.is_empty() { name } else { format!("{name} ({columns})") }
    }

    pub fn tests_values(&self) -> bool {
        !self.tested.is_empty()
    }

    /// A `Data` error if the target would not store one of the rows' values exactly.
    pub fn test<'a>(&self, rows: impl IntoIterator<Item = Row<'a>>) -> Result<()> {
        if !self.tests_values() {
            return Ok(());
        }
        let mut scratch = Vec::new();
        for row in rows {
            for (position, target) in &self.tested {
                let Cell::Value(bytes) = row.cell(*position) else { continue };
                let column = &self.table.columns[*position];
                scratch.clear();
                DIALECT.decode(column, bytes).and_then(|value| DIALECT.encode(target, &value, &mut scratch)).map_err(
                    |error| {
                        error
                            .context(format_args!("column {}", ident(&column.name)))
                            .with_remedy(retype(&self.table, column))
                    },
                )?;
            }
        }
        Ok(())
    }
}

fn column_to_test(table: &Table, column: &Column, attribute: &Attribute) -> Result<Option<Column>> {
    // An extension's type is the same type in whichever schema the extension is.
    fn unqualified(type_name: &str) -> &str {
        type_name.rsplit('.').next().unwrap_or(type_name)
    }
    let kind = attribute.kind();
    let same_name = unqualified(&column.type_name) == unqualified(&attribute.declared_type);
    if same_name && (!attribute.is_domain || column.kind == kind) {
        return Ok(None);
    }
    if column.kind != Kind::Any {
        // These keep any text exactly, or refuse it.
        if attribute.is_enum || attribute.base_type == "text" {
            return Ok(None);
        }
        if kind != Kind::Other && attribute.base_type != "jsonb" {
            return Ok(Some(Column { kind, type_name: attribute.base_type.clone(), ..Column::default() }));
        }
    }
    if column.type_name == attribute.base_type || column.type_name.split('(').next() == Some(&attribute.base_type) {
        return Ok(None);
    }
    Err(Error::data(format!(
        "column {} is {} on the target, which could change values of type {}",
        ident(&column.name),
        attribute.declared_type,
        column.type_name
    ))
    .with_remedy(retype(table, column)))
}

fn retype(table: &Table, column: &Column) -> String {
    let (table, name, type_name) = (qualified(&table.name), ident(&column.name), &column.type_name);
    format!("on the target: ALTER TABLE {table} ALTER COLUMN {name} TYPE {type_name} USING {name}::text::{type_name};")
}

/// The error for a row that lacks a cell which it must have.
pub(super) fn incomplete() -> Error {
    Error::data("the source did not send a value that is needed to write or find a row")
        .with_remedy("copy the table again with `afterimage recopy`")
}
