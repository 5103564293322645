//! Marks travel as rows of a table of ours, which is made when the first one is written.
//!
//! An application is granted INSERT on the `event` column alone, so it can issue events and nothing else.

use std::sync::Arc;

use afterimage_core::{Cell, Error, Finding, Mark, Result, Row, TableName};
use parking_lot::Mutex;

use crate::OWN_PREFIX;
use crate::binlog::rows::Shape;
use crate::binlog::table_map::TableMap;
use crate::client::{Config, Connection, code, has_code};
use crate::sql::{ident, literal, qualified};

const PRIVILEGES: [&str; 5] = ["CREATE", "DROP", "INSERT", "DELETE", "SELECT"];

pub struct Marks {
    pub table: TableName,
    session: Mutex<Option<Connection>>,
}

impl Marks {
    pub fn new(config: &Config, replication: &str) -> Self {
        let table = TableName::new(&config.database, format!("{OWN_PREFIX}_{replication}_marks"));
        Self { table, session: Mutex::default() }
    }

    pub fn write(&self, config: &Config, mark: &Mark) -> Result<()> {
        let mut session = self.session.lock();
        let idle = session.take().and_then(|mut connection| connection.execute("DO 0").ok().map(|()| connection));
        let mut connection = idle.map_or_else(|| config.connect(), Ok)?;
        let table = qualified(&self.table);
        let values = mark.fields().map(|field| field.map_or("NULL".into(), |text| literal(&text))).join(", ");
        let write = format!(
            "START TRANSACTION; INSERT INTO {table} (event, round, kind, payload) VALUES ({values}); \
             SET @written = LAST_INSERT_ID(); DELETE FROM {table} WHERE id = @written; COMMIT"
        );
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {table} (id bigint unsigned AUTO_INCREMENT PRIMARY KEY, \
             event smallint CHECK (event BETWEEN 1 AND 128), round varbinary(20), kind varbinary(64), payload blob) \
             ENGINE = InnoDB"
        );
        match connection.execute(&write) {
            Err(error) if has_code(&error, code::MISSING) => connection.execute(&format!("{create}; {write}")),
            outcome => outcome,
        }
        .map_err(|error| self.explain(&mut connection, error))?;
        *session = Some(connection);
        Ok(())
    }

    fn explain(&self, connection: &mut Connection, error: Error) -> Error {
        match connection.account() {
            Ok(account) if has_code(&error, code::DENIED) => error.with_remedy(self.grant(&account)),
            _ => error,
        }
    }

    fn grant(&self, account: &str) -> String {
        format!("GRANT {} ON {} TO {account};", PRIVILEGES.join(", "), qualified(&self.table))
    }

    /// A grant on the table alone would do, and is not looked for, so this only warns.
    pub fn check(&self, connection: &mut Connection) -> Result<Option<Finding>> {
        if connection.lacking(&PRIVILEGES, &self.table.schema)?.is_empty() || self.exists(connection)? {
            return Ok(None);
        }
        let account = connection.account()?;
        Ok(Some(Finding::warning(format!("{account} may not be able to write events"), self.grant(&account))))
    }

    pub fn event_statements(&self, code: u8) -> Vec<String> {
        let table = qualified(&self.table);
        vec![
            format!("GRANT INSERT (event) ON {table} TO app;"),
            format!("INSERT INTO {table} (event) VALUES ({code});"),
        ]
    }

    fn exists(&self, connection: &mut Connection) -> Result<bool> {
        let (schema, name) = (ident(&self.table.schema), literal(&self.table.name));
        Ok(!connection.query(&format!("SHOW TABLES FROM {schema} LIKE {name}"))?.is_empty())
    }

    /// It asks first, since an account that never wrote a mark may have no right to drop a table.
    pub fn remove(&self, config: &Config) -> Result<()> {
        let mut connection = config.connect()?;
        if self.exists(&mut connection)? {
            let drop = format!("DROP TABLE {}", qualified(&self.table));
            connection.execute(&drop).map_err(|error| self.explain(&mut connection, error))?;
        }
        Ok(())
    }
}

/// How to read the table's rows. A column that an insert leaves out is NULL.
pub fn shape(map: TableMap) -> Shape {
    let defaults = vec![Some(None); map.layouts.len()];
    Shape { table: Arc::new(map.definition.table()), layouts: map.layouts, defaults, is_parent: false }
}

pub fn read(row: Row<'_>) -> Option<Mark> {
    let text = |column| if let Cell::Value(bytes) = row.cell(column) { str::from_utf8(bytes).ok() } else { None };
    Mark::from_fields([1, 2, 3, 4].map(text))
}
