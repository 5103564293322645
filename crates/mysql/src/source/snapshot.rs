//! Sessions that all see the state through one place in the binlog.
//!
//! The ways to get them are tried from the gentlest on:
//! 1. With no lock. MariaDB tells each session its own place, and those that agree are kept. On MySQL the binlog must
//!    stand still meanwhile, with no transaction logged but not yet visible.
//! 2. Under a read lock on the tables alone, held for the moment that it takes to start the sessions.
//! 3. Under the global read lock for that moment, which unlike the second way does not wait for open transactions.
//!
//! No lock is waited for longer than a second, since writers queue behind the wait.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use afterimage_core::{Error, Position, Result, Rule, Schema, Selection, Snapshot, Table, TableName};

use super::cursor::Cursor;
use super::ids::{Ids, Scope};
use crate::binlog::event::{self, Location};
use crate::binlog::gtid::Opening;
use crate::binlog::query::Query;
use crate::catalog::location;
use crate::client::{Config, Connection, Family, Fields, code, has_code};
use crate::ddl::{Statement, Tokens};
use crate::scan::{PART_ROWS, Pool, START_SNAPSHOT, Sessions, pin};
use crate::sql::qualified;

const READERS: usize = 4;
const GENTLE_TRIES: usize = 20;
const LAST_TRIES: usize = 500;
const RENAMED: &str = "renamed";
const TRIES_AFTER_RENAMES: usize = 5;

pub fn snapshot(
    config: &Config,
    scope: Option<Scope>,
    connect: impl Fn() -> Result<(Connection, Option<Cursor>)>,
    wanted: &dyn Fn(&Table) -> bool,
) -> Result<(Position, Box<dyn Snapshot>)> {
    let mut tries = 0;
    loop {
        let (holder, cursor) = connect()?;
        match attempt(config, holder, scope.clone(), cursor, wanted) {
            Err(error) if error.code() == Some(RENAMED) && tries < TRIES_AFTER_RENAMES => tries += 1,
            taken => return taken,
        }
    }
}

fn attempt(
    config: &Config,
    mut holder: Connection,
    scope: Option<Scope>,
    mut cursor: Option<Cursor>,
    wanted: &dyn Fn(&Table) -> bool,
) -> Result<(Position, Box<dyn Snapshot>)> {
    let scope = scope.map_or_else(|| Scope::read(&mut holder, Selection(vec![Rule::everything()])), Ok)?;
    let now = holder.binlog_end()?;
    let estimates: HashMap<_, _> = scope.tables(&mut holder, true)?.into_iter().collect();
    let ids = ids_at(config, &mut holder, &scope, cursor.as_mut(), &now)?;
    let mut names = Vec::new();
    for name in estimates.keys().filter(|name| scope.wants(name)) {
        if holder.definition(name)?.is_some_and(|definition| wanted(&scope.table(name, &definition, &ids))) {
            names.push(name.clone());
        }
    }
    names.sort();

    // From here on the definitions stand still.
    holder.execute("SET lock_wait_timeout = 5; START TRANSACTION READ ONLY")?;
    let changed = |error: Error| match has_code(&error, code::MISSING) {
        true => Error::transient("a table was dropped while the snapshot was being taken"),
        false => error,
    };
    pin(&mut holder, &names).map_err(changed)?;
    let definitions = names.iter().map(|name| Ok((name, holder.definition(name)?.unwrap_or_default())));
    let definitions = definitions.collect::<Result<Vec<_>>>()?;
    let (versioned, plain): (Vec<_>, Vec<_>) =
        definitions.iter().partition(|(_, definition)| definition.is_transactional());
    let [versioned, plain] =
        [versioned, plain].map(|some| some.iter().map(|(name, _)| (*name).clone()).collect::<Vec<_>>());
    let locker = if plain.is_empty() { None } else { Some(lock(config, &lock_tables(&plain))?) };

    let rows: u64 = versioned.iter().filter_map(|name| estimates.get(name)).sum();
    let count = if rows < PART_ROWS { 1 } else { READERS };
    let mut readers = (0..count).map(|_| config.connect()).collect::<Result<Vec<_>>>()?;
    let at = start(config, &mut readers, &versioned)?;
    for reader in &mut readers {
        reader.execute("SET lock_wait_timeout = 5")?;
        pin(reader, &versioned)?;
    }
    if ids_at(config, &mut holder, &scope, cursor.as_mut(), &at)? != ids {
        // The names were chosen before the definitions stood still, so a renamed table may be missing from them.
        return Err(Error::transient("something was renamed while the snapshot was being taken").with_code(RENAMED));
    }
    let tables = definitions.iter().map(|(name, definition)| Arc::new(scope.table(name, definition, &ids))).collect();
    let sessions = Sessions {
        schema: Schema { tables, objects: config.connect()?.objects(scope.database())? },
        estimates,
        planner: (readers.len() > 1).then(|| Pool::new(vec![holder])),
        readers: Pool::new(readers),
        locked: (plain, Pool::new(locker.into_iter().collect())),
    };
    Ok((cursor.unwrap_or_default().position_of(&at), Box::new(sessions)))
}

/// Moves a copy of capture's cursor on to `at`, following only the renames, and gives its ids there.
fn ids_at(
    config: &Config,
    connection: &mut Connection,
    scope: &Scope,
    cursor: Option<&mut Cursor>,
    at: &Location,
) -> Result<Ids> {
    let Some(cursor) = cursor else { return Ok(Ids::default()) };
    if cursor.at.ordinal() < at.ordinal() {
        let (mut stream, mut opening) = (cursor.resume(config, connection)?, Opening::default());
        while stream.framing.at.ordinal() < at.ordinal() {
            let (event, framing) = stream.next()?;
            match event.kind {
                event::GTID | event::ANONYMOUS_GTID | event::TAGGED_GTID | event::MARIADB_GTID => {
                    opening = Opening::parse(&event)?;
                    cursor.gtids.take_if(|gtids| !gtids.add(&opening.gtid));
                }
                event::QUERY | event::COMPRESSED_QUERY if !opening.is_void => {
                    let query = Query::parse(&event)?;
                    cursor.ids.follow(
                        &Statement::parse(Tokens(&query.tokens), &scope.context(&query, framing.family)),
                        scope,
                    );
                }
                _ => {}
            }
        }
        (cursor.at, cursor.stamp) = (at.clone(), stream.framing.stamp);
    }
    Ok(cursor.ids.clone())
}

fn lock_tables(tables: &[TableName]) -> String {
    let tables: Vec<_> = tables.iter().map(|name| format!("{} READ", qualified(name))).collect();
    if tables.is_empty() { "DO 0".into() } else { format!("LOCK TABLES {}", tables.join(", ")) }
}

/// A session that holds a lock until it is dropped.
fn lock(config: &Config, statement: &str) -> Result<Connection> {
    let mut connection = config.connect()?;
    connection.execute(&format!("SET lock_wait_timeout = 1; {statement}"))?;
    Ok(connection)
}

/// Starts the readers' transactions, and may leave fewer readers than there were.
fn start(config: &Config, readers: &mut Vec<Connection>, tables: &[TableName]) -> Result<Location> {
    if let Some(at) = start_unlocked(readers, GENTLE_TRIES, true)? {
        return Ok(at);
    }
    for statement in [&lock_tables(tables), "FLUSH NO_WRITE_TO_BINLOG TABLES WITH READ LOCK"] {
        match lock(config, statement) {
            Ok(mut locker) => {
                start_together(readers, "DO 0", "DO 0")?;
                return locker.binlog_end();
            }
            Err(error) if has_code(&error, code::DENIED) || has_code(&error, code::LOCK_TIMEOUT) => {}
            Err(error) => return Err(error),
        }
    }
    readers.truncate(1);
    start_unlocked(readers, LAST_TRIES, false)?.ok_or_else(|| {
        let account = readers[0].account().unwrap_or_default();
        Error::transient("the source is too busy for a snapshot with no lock, and none could be taken")
            .with_remedy(format!("GRANT LOCK TABLES, RELOAD ON *.* TO {account};"))
    })
}

/// The rows of each reader's statements.
fn start_together(readers: &mut [Connection], before: &str, after: &str) -> Result<Vec<Vec<Fields>>> {
    let sql = format!("ROLLBACK; {before}; {START_SNAPSHOT}; {after}");
    readers.iter_mut().try_for_each(|reader| reader.send(sql.as_bytes()))?;
    readers.iter_mut().map(Connection::collect).collect()
}

/// `minds_xa` gives up while MariaDB has a prepared transaction, whose commit is logged a moment before it shows.
fn start_unlocked(readers: &mut [Connection], tries: usize, minds_xa: bool) -> Result<Option<Location>> {
    let (family, status) = (readers[0].family, readers[0].binlog_status());
    let (before, after) = match family {
        Family::Mariadb => {
            let prepared = if minds_xa { "XA RECOVER" } else { "DO 0" };
            (prepared.to_owned(), format!("SHOW STATUS LIKE 'binlog\\_snapshot\\_%'; {prepared}"))
        }
        // A transaction owns its GTID, or counts as anonymous, from before it is logged until it is visible.
        Family::Mysql => {
            let committing =
                "SELECT @@global.gtid_owned; SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";
            (format!("{status}; {committing}"), status.to_owned())
        }
    };
    let place = |rows: &Vec<Fields>| match (family, &rows[..]) {
        (Family::Mariadb, [file, offset]) => Some(Location { file: file.text(1), offset: offset.parse(1).ok()? }),
        (Family::Mysql, [first, owned, anonymous, last]) if owned.bytes(0).is_empty() && anonymous.bytes(1) == b"0" => {
            location(Some(first)).ok().filter(|first| location(Some(last)).is_ok_and(|last| last == *first))
        }
        _ => None,
    };
    // The log may already hold all that is logged now, so a state from before that is of no use.
    let logged = readers[0].binlog_end()?;
    for _ in 0..tries {
        let places: Vec<_> = start_together(readers, &before, &after)?.iter().map(place).collect();
        if let Some(Some(at)) = places.first().filter(|first| places.iter().all(|place| place == *first))
            && at.ordinal() >= logged.ordinal()
        {
            return Ok(Some(at.clone()));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(None)
}
