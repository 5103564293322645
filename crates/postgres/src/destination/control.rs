//! Our own schema on the target: what the engine stores there, and the fence.
//!
//! `claim` holds one token. A commit first runs an UPDATE of it, which fails if the token is no longer its own, and
//! whose table lock makes a new claim wait. So a new claim reads all that any older one will ever commit.

use afterimage_core::{Durability, Error, ErrorKind, Result, Stored, went_back};

use crate::client::{Connection, ident, literal};

const FORMAT: u32 = 1;
const PREFIX: &str = "afterimage_target_";

/// Makes this transaction's commit wait as the server's own setting says, and at least for the disk.
pub(super) const DURABLE: &str = "SELECT set_config('synchronous_commit', current_setting('afterimage.durable'), true)";

/// Makes a session's commits lazy, and keeps the setting for [`DURABLE`].
pub(super) const LAZY: &str =
    "SELECT set_config('afterimage.durable', replace(current_setting('synchronous_commit'), 'off', 'local'), false);
    SET synchronous_commit = off";

#[derive(Clone)]
pub(super) struct Control {
    /// Unquoted.
    pub schema: String,
}

impl Control {
    pub fn new(replication: &str) -> Self {
        Self { schema: format!("{PREFIX}{replication}") }
    }

    /// The quoted name of something in our schema.
    pub fn name(&self, name: &str) -> String {
        format!("{}.{}", ident(&self.schema), ident(name))
    }

    pub fn is_installed(&self, connection: &mut Connection) -> Result<bool> {
        Ok(!connection.query("SELECT FROM pg_namespace WHERE nspname = $1", &[&self.schema])?.is_empty())
    }

    /// Begins a transaction that no other claim or teardown of this replication overlaps.
    pub fn begin_alone(&self, connection: &mut Connection) -> Result<()> {
        connection
            .execute(&format!("BEGIN; SELECT pg_advisory_xact_lock(hashtextextended({}, 0))", literal(&self.schema)))?;
        Ok(())
    }

    /// Takes over, and gives the new token and what is stored. `also` installs the rest of our schema.
    pub fn claim(&self, connection: &mut Connection, also: &str) -> Result<(Fence, Stored)> {
        let (schema, claim, stored) = (ident(&self.schema), self.name("claim"), self.name("stored"));
        self.begin_alone(connection)?;
        if !self.is_installed(connection)? {
            connection.execute(&format!(
                "CREATE SCHEMA {schema};
                 CREATE TABLE {claim} (format integer PRIMARY KEY, token text NOT NULL);
                 CREATE TABLE {stored} (key text PRIMARY KEY, value text NOT NULL) WITH (fillfactor = 50);
                 INSERT INTO {claim} VALUES ({FORMAT}, '');
                 {also}"
            ))?;
        }
        let take = format!(
            "LOCK {claim} IN EXCLUSIVE MODE; UPDATE {claim} SET token = gen_random_uuid() RETURNING format, token"
        );
        let token = match &connection.query(&take, &[])?[..] {
            [row] if row.parse::<u32>(0)? == FORMAT => row.text(1).to_owned(),
            _ => {
                return Err(Error::fatal(format!("{claim} is damaged, or was written by a newer Afterimage"))
                    .with_remedy("run that version, or start over with `afterimage teardown`"));
            }
        };
        let values = read_stored(connection, &stored)?;
        // The engine may trim its log by what it reads here, so earlier lazy commits go to disk with this one.
        connection.execute(&format!("{DURABLE}; COMMIT"))?;
        let token = literal(&token);
        let fence = Fence {
            lazy: format!("UPDATE {claim} SET token = NULL WHERE token <> {token}"),
            durable: format!("UPDATE {claim} SET token = CASE WHEN token = {token} THEN token END"),
            require: format!("SELECT 1 / count(*) FROM {stored} WHERE key = $1 AND value = $2"),
            put: format!("INSERT INTO {stored} VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = excluded.value"),
            erase: format!("DELETE FROM {stored} WHERE key = $1"),
        };
        Ok((fence, values))
    }

    /// Reading a table can run its owner's code, so only those of our own role and of superusers are read.
    pub fn neighbours(&self, connection: &mut Connection) -> Result<Vec<Stored>> {
        let sql = "SELECT c.oid::regclass
            FROM pg_namespace n JOIN pg_class c ON relnamespace = n.oid JOIN pg_roles r ON r.oid = relowner
            WHERE starts_with(nspname, $1) AND nspname <> $2 AND relname = 'stored' AND relkind = 'r'
              AND (rolsuper OR rolname = current_user)
              AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')";
        let tables = connection.query(sql, &[PREFIX, &self.schema])?;
        // One that is being torn down stores nothing any more.
        let is_gone = |error: &Error| error.kind() == ErrorKind::Data;
        let stored = tables.iter().map(|table| read_stored(connection, table.text(0)));
        stored.filter(|stored| !stored.as_ref().is_err_and(is_gone)).collect()
    }
}

fn read_stored(connection: &mut Connection, table: &str) -> Result<Stored> {
    let rows = connection.query(&format!("SELECT key, value FROM {table}"), &[])?;
    Ok(rows.iter().map(|row| (row.text(0).to_owned(), row.text(1).to_owned())).collect())
}

/// The statements with which one claim commits.
pub(super) struct Fence {
    lazy: String,
    durable: String,
    /// Divides by zero unless a key has a value.
    pub require: String,
    pub put: String,
    pub erase: String,
}

impl Fence {
    /// The durable form always writes, since the server flushes nothing for a transaction that wrote nothing.
    pub fn check(&self, durability: Durability) -> &str {
        match durability {
            Durability::Lazy => &self.lazy,
            Durability::Durable => &self.durable,
        }
    }

    /// Explains an error of these statements, which is never about one of the user's tables.
    pub fn explain(error: Error) -> Error {
        match error.code() {
            Some("23502") => {
                Error::fatal("another instance of Afterimage has taken over this destination, or it was restored")
                    .with_remedy(
                        "run one instance for each destination; if the other has stopped, start this one again",
                    )
            }
            Some("22012") => went_back(),
            Some("42P01" | "3F000") => Error::fatal("Afterimage's control tables are gone from the destination")
                .with_remedy("if it was torn down or restored on purpose, start Afterimage again"),
            _ => not_about_a_table(error),
        }
    }
}

/// For work on the whole destination, where there is no table to hold.
pub(super) fn not_about_a_table(error: Error) -> Error {
    if error.kind() == ErrorKind::Data { error.with_kind(ErrorKind::Fatal) } else { error }
}
