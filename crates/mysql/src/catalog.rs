//! What a server says of itself now: its tables, its other objects, and the end of its binlog.

use afterimage_core::{Error, Object, Result, TableName};
use serde::{Deserialize, Serialize};

use crate::OWN_PREFIX;
use crate::binlog::event::Location;
use crate::charset::{self, UTF8};
use crate::client::{Connection, Family, Fields, code, has_code};
use crate::ddl::{Context, Definition, Mode, NewTable, Statement, Tokens, lex};
use crate::sql::{ident, literal, qualified};

/// Engines whose rows are kept, or changed, out of the binlog's sight.
const ENGINES_WITHOUT_ROWS: [&str; 5] = ["blackhole", "mrg_myisam", "federated", "connect", "spider"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ObjectKind {
    Sequence,
    Function,
    Procedure,
    View,
    Trigger,
    Event,
}

impl ObjectKind {
    const ALL: [ObjectKind; 6] =
        [Self::Sequence, Self::Function, Self::Procedure, Self::View, Self::Trigger, Self::Event];

    pub fn word(self) -> &'static str {
        ["sequence", "function", "procedure", "view", "trigger", "event"][self as usize]
    }

    pub fn named(word: &str) -> Option<ObjectKind> {
        Self::ALL.into_iter().find(|kind| kind.word().eq_ignore_ascii_case(word))
    }

    /// It would write to the target by itself.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Trigger | Self::Event)
    }
}

/// What `Object::native` holds, as JSON. The object's id is its kind, a space and its name.
#[derive(Serialize, Deserialize)]
pub struct ObjectSource {
    pub sql: String,
    pub sql_mode: String,
}

/// `None` if the statement fails for want of the object.
fn show(connection: &mut Connection, kind: &str, name: &TableName) -> Result<Option<Fields>> {
    match connection.query_one(&format!("SHOW CREATE {kind} {}", qualified(name))) {
        Err(error) if has_code(&error, code::MISSING) => Ok(None),
        row => row.map(Some),
    }
}

impl Connection {
    /// The user's tables, with a guess at how many rows each has if `counted`.
    pub(crate) fn tables(&mut self, database: &str, counted: bool) -> Result<Vec<(TableName, u64)>> {
        let mut tables = self.all_tables(database, counted)?;
        tables.retain(|(table, _)| !table.name.starts_with(OWN_PREFIX));
        Ok(tables)
    }

    /// With those whose names are reserved for us.
    pub(crate) fn all_tables(&mut self, database: &str, counted: bool) -> Result<Vec<(TableName, u64)>> {
        if counted && self.family == Family::Mysql {
            self.execute("SET information_schema_stats_expiry = 0")?;
        }
        let rows = self.query(&format!(
            "SELECT table_name, {} FROM information_schema.tables \
             WHERE table_schema = {} AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') ORDER BY 1",
            if counted { "table_rows" } else { "0" },
            literal(database)
        ))?;
        Ok(rows.iter().map(|row| (TableName::new(database, row.text(0)), row.parse(1).unwrap_or(0))).collect())
    }

    /// `None` if there is no such table.
    pub(crate) fn definition(&mut self, name: &TableName) -> Result<Option<Definition>> {
        // A view has more columns here.
        let Some(row) = show(self, "TABLE", name)?.filter(|row| row.0.len() == 2) else { return Ok(None) };
        let text = row.text(1);
        if text.ends_with(" SEQUENCE=1") {
            return Ok(None);
        }
        let context = Context { database: name.schema.clone(), family: self.family, folds_names: false };
        let tokens = lex(row.bytes(1), Mode::default());
        let parsed = match Statement::parse(Tokens(&tokens), &context) {
            Statement::Create { new: NewTable::Defined(body), .. } => {
                Definition::parse(body, name, &context, (UTF8, None))
            }
            _ => None,
        };
        let unreadable = Some("its definition has a feature that Afterimage does not know".into());
        let mut definition = parsed.unwrap_or(Definition { unsupported: unreadable, ..Definition::default() });
        // The sequence is beside the table, whatever the database is called at the target.
        for default in definition.columns.iter_mut().filter_map(|column| column.default.as_mut()) {
            *default = default.replace(&format!("nextval({}.", ident(&name.schema)), "nextval(");
        }
        if ENGINES_WITHOUT_ROWS.contains(&definition.engine.as_str()) {
            definition.unsupported =
                Some(format!("the binlog does not follow the rows of a {} table", definition.engine));
        } else if text.contains(") /* mariadb-5.3 */") {
            definition.unsupported =
                Some("it has times in MariaDB 5.3's format; ALTER TABLE … FORCE renews them".into());
        }
        Ok(Some(definition))
    }

    /// A database's character set and collation.
    pub(crate) fn defaults(&mut self, database: &str) -> Result<Option<(String, String)>> {
        let rows = self.query(&format!(
            "SELECT default_character_set_name, default_collation_name FROM information_schema.schemata \
             WHERE schema_name = {}",
            literal(database)
        ))?;
        Ok(rows.first().map(|row| (charset::canonical(&row.text(0)), charset::canonical(&row.text(1)))))
    }

    /// As it is now; dropped if it is gone, or if this user may not see its text.
    pub(crate) fn object(&mut self, kind: ObjectKind, name: &TableName) -> Result<Object> {
        let row = match show(self, kind.word(), name) {
            Err(error) if error.kind() == afterimage_core::ErrorKind::Data => {
                tracing::warn!("the {} {name} is left out: {}", kind.word(), error.cause());
                None
            }
            row => row?,
        };
        let source = row.map(|row| match kind {
            ObjectKind::View | ObjectKind::Sequence => ObjectSource { sql: row.text(1), sql_mode: String::new() },
            _ => ObjectSource { sql: row.text(if kind == ObjectKind::Event { 3 } else { 2 }), sql_mode: row.text(1) },
        });
        let source = source.filter(|source| !source.sql.is_empty());
        let is_caseless = !matches!(kind, ObjectKind::View | ObjectKind::Sequence | ObjectKind::Trigger);
        Ok(Object {
            id: format!("{} {}", kind.word(), if is_caseless { name.name.to_lowercase() } else { name.name.clone() }),
            label: format!("{} {name}", kind.word()),
            native: source.and_then(|source| serde_json::to_string(&source).ok()),
        })
    }

    pub(crate) fn objects(&mut self, database: &str) -> Result<Vec<Object>> {
        let schema = literal(database);
        let listed = self.query(&format!(
            "SELECT table_type, table_name FROM information_schema.tables WHERE table_schema = {schema}; \
             SELECT routine_type, routine_name FROM information_schema.routines WHERE routine_schema = {schema}; \
             SELECT 'trigger', trigger_name FROM information_schema.triggers WHERE trigger_schema = {schema} \
             ORDER BY action_order; \
             SELECT 'event', event_name FROM information_schema.events WHERE event_schema = {schema}"
        ))?;
        let named = listed.iter().filter_map(|row| Some((ObjectKind::named(&row.text(0))?, row.text(1))));
        let theirs = named.filter(|(_, name)| !name.starts_with(OWN_PREFIX));
        theirs.map(|(kind, name)| self.object(kind, &TableName::new(database, name))).collect()
    }

    /// The tables with triggers, the views and the routines through which a statement may write to this database's
    /// tables without naming them.
    pub(crate) fn indirect_names(&mut self, database: &str) -> Result<Vec<String>> {
        let name = literal(database);
        let query = |what: &str, from: &str, schema: &str, text: &str| {
            format!("SELECT {what} FROM information_schema.{from} WHERE {schema} = {name} OR INSTR({text}, {name})")
        };
        let queries = [
            query("event_object_table", "triggers", "trigger_schema", "action_statement"),
            query("table_name", "views", "table_schema", "view_definition"),
            query("routine_name", "routines", "routine_schema", "routine_definition"),
        ];
        Ok(self.query(&queries.join(";"))?.iter().map(|row| row.text(0)).collect())
    }

    pub(crate) fn binlog_status(&self) -> &'static str {
        let is_old = self.family == Family::Mariadb || self.version.starts_with("8.0");
        if is_old { "SHOW MASTER STATUS" } else { "SHOW BINARY LOG STATUS" }
    }

    pub(crate) fn binlog_end(&mut self) -> Result<Location> {
        location(self.query(self.binlog_status())?.first())
    }

    /// Tells the server from its replicas.
    pub(crate) fn server_identity(&mut self) -> Result<String> {
        let variable = if self.family == Family::Mysql { "server_uuid" } else { "server_id" };
        Ok(self.query_one(&format!("SELECT @@global.{variable}"))?.text(0))
    }

    /// Names the connection's database. MariaDB's servers often share an id, so the server's place is added.
    pub(crate) fn database_identity(&mut self) -> Result<String> {
        let place = self.query_one("SELECT CONCAT_WS('/', @@hostname, @@port, HEX(@@datadir), HEX(DATABASE()))")?;
        Ok(format!("{}/{}", self.server_identity()?, place.text(0)))
    }

    /// The name and the table of each trigger in a database.
    pub(crate) fn triggers(&mut self, database: &str) -> Result<Vec<(String, String)>> {
        let rows = self.query(&format!("SHOW TRIGGERS FROM {}", ident(database)))?;
        Ok(rows.iter().map(|row| (row.text(0), row.text(2))).collect())
    }

    /// The account as GRANT names it.
    pub(crate) fn account(&mut self) -> Result<String> {
        let account = self.query_one("SELECT CURRENT_USER()")?.text(0);
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        Ok(format!("{}@{}", literal(user), literal(host)))
    }

    /// Those of the privileges that SHOW GRANTS gives neither on the database nor on the whole server.
    pub(crate) fn lacking<'a>(&mut self, privileges: &[&'a str], database: &str) -> Result<Vec<&'a str>> {
        let mut held = Vec::new();
        for row in self.query("SHOW GRANTS")? {
            let grant = row.text(0);
            let Some((list, target)) = grant.strip_prefix("GRANT ").and_then(|rest| rest.split_once(" ON ")) else {
                continue;
            };
            let pattern = target.split_once(".* TO ").map_or("", |(pattern, _)| pattern.trim_matches('`'));
            let glob = afterimage_core::Glob(pattern.replace('\\', "").replace('%', "*"));
            if glob.matches_name(&TableName::new("", database)) {
                held.extend(list.split(',').map(|privilege| privilege.trim().to_owned()));
            }
        }
        let is_held = |privilege: &&str| held.iter().any(|one| one == privilege || one == "ALL PRIVILEGES");
        Ok(privileges.iter().copied().filter(|privilege| !is_held(privilege)).collect())
    }
}

/// From the row of `binlog_status`, which a server with no binlog does not give.
pub fn location(status: Option<&Fields>) -> Result<Location> {
    let off =
        || Error::fatal("the server keeps no binlog").with_remedy("set log_bin in its configuration and restart it");
    status.ok_or_else(off).and_then(|row| Ok(Location { file: row.text(0), offset: row.parse(1)? }))
}
