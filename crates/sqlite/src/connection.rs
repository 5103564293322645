//! Opens database files, names what we install in them, and sorts SQLite's errors into kinds.

use std::fmt;
use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use afterimage_core::{Error, ErrorKind, Result};
use rusqlite::config::DbConfig;
use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Params};

/// How the name of everything that we install begins.
pub const PREFIX: &str = "_afterimage";

/// How long a statement waits for another connection's lock.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// One database file, as one replication uses it.
#[derive(Clone, Debug)]
pub struct Database {
    pub path: PathBuf,
    pub replication: String,
}

impl Database {
    pub fn parse(address: &str, replication: &str) -> Result<Self> {
        let bad = || Error::usage(format!("`{address}` does not name an SQLite file")).with_remedy("write sqlite:PATH");
        let path = address.strip_prefix("sqlite:").ok_or_else(bad)?;
        let path = path.strip_prefix("//").unwrap_or(path);
        if path == ":memory:" {
            return Err(bad());
        }
        // An absolute path is never mistaken for a URI.
        Ok(Self { path: std::path::absolute(path).map_err(|_| bad())?, replication: replication.into() })
    }

    /// The unquoted name of one of this replication's objects.
    pub fn own(&self, what: impl fmt::Display) -> String {
        format!("{PREFIX}_{}_{what}", self.replication)
    }

    /// The names that [`Database::own`] gave for `{role}_{number}`, among the objects of one type.
    pub fn own_numbered(&self, connection: &Connection, kind: &str, roles: &[&str]) -> Result<Vec<String>> {
        let mut names: Vec<String> = connection.column("SELECT name FROM sqlite_schema WHERE type = ?1", [kind])?;
        let stems: Vec<_> = roles.iter().map(|role| self.own(format_args!("{role}_"))).collect();
        names.retain(|name| stems.iter().any(|stem| name.strip_prefix(stem).is_some_and(|n| n.parse::<u64>().is_ok())));
        Ok(names)
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// Of the file that has the path now.
    pub fn file_numbers(&self) -> Option<(u64, u64)> {
        self.path.metadata().ok().map(|file| (file.dev(), file.ino()))
    }

    /// The same by whatever links the file is reached. `None` if there is no file.
    pub fn file_identity(&self) -> Option<String> {
        // Two hosts that were made from one image can give a sender's file and a receiver's the same numbers.
        let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        self.file_numbers().map(|(device, inode)| format!("{}/{device}/{inode}", host.trim()))
    }

    /// Opens a file that has to exist.
    pub fn open(&self) -> Result<Connection> {
        if !self.exists() {
            return Err(Error::fatal(format!("the SQLite file {self} does not exist")).with_remedy("correct the path"));
        }
        self.open_with(OpenFlags::empty())
    }

    /// A new file is private, as it is to hold the source's rows.
    pub fn open_or_create(&self) -> Result<Connection> {
        let is_new = !self.exists();
        let connection = self.open_with(OpenFlags::SQLITE_OPEN_CREATE)?;
        if is_new {
            std::fs::set_permissions(&self.path, Permissions::from_mode(0o600))
                .map_err(|error| Error::fatal(format!("{self}: {error}")).with_remedy(WRITE_ACCESS))?;
        }
        Ok(connection)
    }

    fn open_with(&self, flags: OpenFlags) -> Result<Connection> {
        let open = || {
            let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let connection = Connection::open_with_flags(&self.path, flags)?;
            connection.busy_timeout(PATIENCE)?;
            connection.set_prepared_statement_cache_capacity(256);
            // Without the last of these, a quoted column that is missing would be read as a string.
            for setting in [
                DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER,
                DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY,
                DbConfig::SQLITE_DBCONFIG_DQS_DML,
            ] {
                connection.set_db_config(setting, false)?;
            }
            connection.execute_batch("PRAGMA synchronous = NORMAL")?;
            share_wal(&connection);
            Ok(connection)
        };
        open().sql().map_err(|error| error.context(self))
    }

    /// Puts the file in WAL mode, in which readers and the writer do not block each other. True if it was not.
    pub fn enter_wal(&self, connection: &Connection) -> Result<bool> {
        if in_wal(connection)? {
            return Ok(false);
        }
        if connection.one::<String>("PRAGMA journal_mode = WAL", [])? != "wal" {
            return Err(
                Error::fatal(format!("{self} cannot be put in WAL mode")).with_remedy("move it to a local file system")
            );
        }
        // The first read makes the WAL.
        connection.schema_version()?;
        share_wal(connection);
        Ok(true)
    }

    /// Fails unless the file opens as a database that we may write to.
    pub fn open_writable(&self) -> Result<Connection> {
        let connection = self.open()?;
        if connection.is_readonly(rusqlite::MAIN_DB).sql()? {
            return Err(Error::fatal(format!("{self} is read-only")).with_remedy(WRITE_ACCESS));
        }
        Ok(connection)
    }
}

const WRITE_ACCESS: &str = "check that the file's folder exists, and that this user can write to both";

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

/// SQLite gives the WAL's files the database's mode, but their maker's group. An application that runs as another
/// user could then not write, for as long as we keep them open. Files that others made are theirs to set.
fn share_wal(connection: &Connection) {
    let group_of = |path: &str| std::fs::metadata(path).ok().map(|file| file.gid());
    let path = connection.path().unwrap_or_default();
    let group = group_of(path);
    for file in ["-wal", "-shm"].map(|suffix| format!("{path}{suffix}")) {
        if group_of(&file).is_some_and(|own| Some(own) != group) {
            std::os::unix::fs::lchown(file, None, group).ok();
        }
    }
}

pub fn in_wal(connection: &Connection) -> Result<bool> {
    Ok(connection.one::<String>("PRAGMA journal_mode", [])? == "wal")
}

/// Whether a name is SQLite's or ours, and so never replicated.
pub fn is_reserved(name: &str) -> bool {
    ["sqlite_", PREFIX].iter().any(|prefix| name.get(..prefix.len()).is_some_and(|s| s.eq_ignore_ascii_case(prefix)))
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn join<T: AsRef<str>>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.as_ref().to_owned()).collect::<Vec<_>>().join(separator)
}

pub fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::fatal(format!("cannot store a definition: {error}")))
}

pub fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        Error::fatal(format!("a stored SQLite definition cannot be read: {error}"))
            .with_remedy("use the version of Afterimage that wrote it, or run `afterimage teardown` and start again")
    })
}

pub trait SqlResult<T> {
    /// Gives SQLite's error its kind.
    fn sql(self) -> Result<T>;
}

impl<T> SqlResult<T> for rusqlite::Result<T> {
    #[inline]
    fn sql(self) -> Result<T> {
        self.map_err(classify)
    }
}

#[cold]
fn classify(error: rusqlite::Error) -> Error {
    use ErrorCode::*;
    let (code, cause) = match &error {
        rusqlite::Error::SqlInputError { error, msg, .. } => (Some(error.code), msg.clone()),
        other => (other.sqlite_error_code(), other.to_string()),
    };
    match code {
        None | Some(Unknown | ConstraintViolation | TypeMismatch | TooBig) => Error::data(cause),
        Some(DatabaseBusy | DatabaseLocked | FileLockingProtocolFailed | SchemaChanged) => Error::transient(cause),
        Some(DiskFull | SystemIoFailure | OutOfMemory) => Error::transient(cause),
        Some(ReadOnly | PermissionDenied | CannotOpen) => Error::fatal(cause).with_remedy(WRITE_ACCESS),
        Some(NotADatabase) => Error::fatal(cause).with_remedy("name an SQLite file that is not encrypted"),
        Some(_) => Error::fatal(cause).with_remedy("run PRAGMA integrity_check on the file"),
    }
}

/// Short forms for statements that are not on a hot path.
pub trait Query {
    fn run(&self, sql: &str) -> Result<()>;

    /// Returns the number of rows changed.
    fn change(&self, sql: &str, params: impl Params) -> Result<usize>;

    fn one<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<T>;

    fn maybe<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>>;

    fn all<T>(&self, sql: &str, params: impl Params, read: fn(&rusqlite::Row) -> rusqlite::Result<T>)
    -> Result<Vec<T>>;

    fn column<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        self.all(sql, params, |row| row.get(0))
    }

    fn has_table(&self, name: &str) -> Result<bool> {
        self.one(
            "SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?1 COLLATE NOCASE)",
            [name],
        )
    }

    fn count(&self, table: &str) -> Result<u64> {
        let sql = format!("SELECT count(*) FROM {}", quote(table));
        // The smallest index is the quickest to count, but it may have a collation that only the application knows.
        self.one(&sql, []).or_else(|_| self.one(&format!("{sql} NOT INDEXED"), []))
    }

    fn schema_version(&self) -> Result<i64> {
        self.one("PRAGMA schema_version", [])
    }

    /// Ends the transaction, if an error has not done so already.
    fn roll_back(&self) -> Result<()>;

    /// Runs `work` in a write transaction of its own.
    fn writing<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.run("BEGIN IMMEDIATE")?;
        let outcome = work().and_then(|value| self.run("COMMIT").map(|()| value));
        self.roll_back()?;
        outcome
    }

    /// Runs `work` within the open transaction. If it is refused, it is undone and the inner result says why.
    fn attempt<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Result<T>> {
        self.run("SAVEPOINT attempt")?;
        match work() {
            Ok(value) => self.run("RELEASE attempt").map(|()| Ok(value)),
            Err(error) if error.kind() == ErrorKind::Data => {
                self.run("ROLLBACK TO attempt; RELEASE attempt").map(|()| Err(error))
            }
            Err(error) => Err(error),
        }
    }
}

impl Query for Connection {
    fn run(&self, sql: &str) -> Result<()> {
        self.execute_batch(sql).sql()
    }

    fn change(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.prepare_cached(sql).sql()?.execute(params).sql()
    }

    fn one<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<T> {
        self.prepare_cached(sql).sql()?.query_row(params, |row| row.get(0)).sql()
    }

    fn maybe<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        self.prepare_cached(sql).sql()?.query_row(params, |row| row.get(0)).optional().sql()
    }

    fn all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: fn(&rusqlite::Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.prepare_cached(sql).sql()?.query_map(params, read).sql()?.collect::<rusqlite::Result<_>>().sql()
    }

    fn roll_back(&self) -> Result<()> {
        if self.is_autocommit() { Ok(()) } else { self.change("ROLLBACK", []).map(drop) }
    }
}
