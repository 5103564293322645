//! Our tables at the target, and the fence that lets only the latest claim commit.

use afterimage_core::{Error, Result, Stored, TableName};

use crate::OWN_PREFIX;
use crate::client::{Config, Connection, Family};
use crate::sql::{literal, qualified};

const FORMAT: &str = "1";

#[derive(Clone)]
pub struct Control {
    pub config: Config,
    pub replication: String,
    /// Values by kind and name: the `format`, the `claim`, what the engine has `stored`, and objects.
    pub values: String,
    /// The definition that each table was last given.
    pub tables: String,
    /// Always empty. See [`Control::flush_log`].
    flush: String,
    claim: u64,
}

impl Control {
    pub fn new(config: Config, replication: &str) -> Control {
        let table =
            |suffix: &str| qualified(&TableName::new(&config.database, format!("{OWN_PREFIX}_{replication}_{suffix}")));
        let [values, tables, flush] = ["values", "tables", "flush"].map(table);
        Control { values, tables, flush, config, replication: replication.into(), claim: 0 }
    }

    /// A session that the guards let through, and in which foreign keys and checks are left to the source.
    pub fn connect(&self) -> Result<Connection> {
        let mut connection = self.config.connect()?;
        connection.execute(
            "SET foreign_key_checks = 0, @afterimage = 1, sql_notes = 1 /*M! , check_constraint_checks = 0 */; \
             SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        )?;
        Ok(connection)
    }

    pub fn claim(&mut self) -> Result<Stored> {
        let (mut connection, values) = (self.connect()?, &self.values);
        connection.execute(&format!(
            "CREATE TABLE IF NOT EXISTS {values} (kind varbinary(16) NOT NULL, name varbinary(1024) NOT NULL, \
                 value longblob NOT NULL, PRIMARY KEY (kind, name)) ENGINE = InnoDB; \
             CREATE TABLE IF NOT EXISTS {} (id bigint unsigned PRIMARY KEY, `schema` varbinary(256) NOT NULL, \
                 name varbinary(256) NOT NULL, applied longblob NOT NULL, intent longblob, is_dropped bool NOT NULL DEFAULT 0, \
                 UNIQUE (`schema`, name)) ENGINE = InnoDB; \
             INSERT IGNORE INTO {values} VALUES ('format', '', '{FORMAT}')",
            self.tables
        ))?;
        if self.read(&mut connection, "format")?.get("").is_none_or(|format| format != FORMAT) {
            return Err(Error::fatal(format!("{values} was written by another version of Afterimage"))
                .with_remedy("run that version"));
        }
        self.claim = rand::random();
        // This waits for the commits that have passed the old fence.
        connection.execute(&self.store("claim", "", Some(&self.claim.to_string())))?;
        self.read(&mut connection, "stored")
    }

    pub fn neighbours(&self) -> Result<Vec<Stored>> {
        let mut connection = self.config.connect()?;
        let tables = connection.query(&format!("SHOW TABLES LIKE '{OWN_PREFIX}%values'"))?;
        let names = tables.iter().map(|row| row.text(0));
        let others = names.filter_map(|name| {
            let replication = name.strip_prefix(OWN_PREFIX)?.strip_prefix('_')?.strip_suffix("_values")?;
            (replication != self.replication).then(|| Control::new(self.config.clone(), replication))
        });
        // One that is closed to us, or is being torn down, is passed over.
        let is_closed = |error: &Error| error.kind() == afterimage_core::ErrorKind::Data;
        let stored = others.map(|other| other.read(&mut connection, "stored"));
        stored.filter(|stored| !stored.as_ref().is_err_and(is_closed)).collect()
    }

    pub fn read(&self, connection: &mut Connection, kind: &str) -> Result<Stored> {
        let rows = connection.query(&format!("SELECT name, value FROM {} WHERE kind = '{kind}'", self.values))?;
        Ok(rows.iter().map(|row| (row.text(0), row.text(1))).collect())
    }

    /// The statement that sets a value or removes it.
    pub fn store(&self, kind: &str, name: &str, value: Option<&str>) -> String {
        let (values, name) = (&self.values, literal(name));
        match value.map(literal) {
            Some(value) => format!("REPLACE INTO {values} VALUES ('{kind}', {name}, {value})"),
            None => format!("DELETE FROM {values} WHERE kind = '{kind}' AND name = {name}"),
        }
    }

    /// A statement that changes nothing, and finds a row if the engine has stored this value.
    pub fn find_stored(&self, name: &str, value: &str) -> String {
        let (values, name, value) = (&self.values, literal(name), literal(value));
        format!("UPDATE {values} SET value = value WHERE kind = 'stored' AND name = {name} AND value = {value}")
    }

    /// No later claim can be made until the session's transaction ends.
    pub fn pass_fence(&self, connection: &mut Connection) -> Result<()> {
        let query = format!("SELECT value FROM {} WHERE kind = 'claim' AND name = '' LOCK IN SHARE MODE", self.values);
        match connection.query(&query).map_err(crate::client::for_operator)?.first() {
            Some(row) if row.text(0) == self.claim.to_string() => Ok(()),
            _ => Err(Error::fatal(format!("another instance has taken over {}, or it was restored", self.config))
                .with_remedy("run one instance for each state folder; if no other runs, start this one again")),
        }
    }

    /// Puts all commits so far on disk, on a server that does not do so at each. MariaDB's FLUSH follows that same
    /// setting, but its DDL always waits for the disk.
    pub fn flush_log(&self, connection: &mut Connection) -> Result<()> {
        connection.execute(&match connection.family {
            Family::Mysql => "FLUSH NO_WRITE_TO_BINLOG ENGINE LOGS".into(),
            Family::Mariadb => {
                format!("CREATE TABLE IF NOT EXISTS {0} (n int) ENGINE = InnoDB; TRUNCATE {0}", self.flush)
            }
        })
    }

    pub fn remove(&self, connection: &mut Connection) -> Result<()> {
        connection.execute(&format!(
            "DROP TABLE IF EXISTS {}, {}, {}, {}",
            self.values,
            self.tables,
            self.flush,
            qualified(&self.trial_table())
        ))
    }
}
