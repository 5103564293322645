//! What a source needs, and the statement that mends each lack.

use afterimage_core::{Finding, Result, Selection, Table, reserved_table};

use super::ids::{Ids, Scope};
use super::stream::Stream;
use crate::binlog::event::{FIRST_OFFSET, Location};
use crate::client::{Config, Connection, Family, code, has_code};
use crate::sql::{ident, qualified};

/// Capture can be down for a weekend.
const LEAST_RETENTION_SECONDS: u64 = 3 * 86_400;
const UNFILTER: &str = "remove binlog_do_db and binlog_ignore_db from the server's configuration, and restart it";

fn set(family: Family, name: &str, value: &str) -> String {
    match family {
        Family::Mysql => format!("SET PERSIST {name} = {value};"),
        Family::Mariadb => {
            format!("SET GLOBAL {name} = {value}; -- and put {name} = {value} in the server's configuration")
        }
    }
}

/// The server's settings. Capture does not start while one of them is a problem.
pub fn settings(connection: &mut Connection) -> Result<Vec<Finding>> {
    let family = connection.family;
    let mut findings = vec![match connection.setting("log_bin")?.as_deref() {
        Some("ON") => Finding::ok("the server keeps a binlog"),
        _ => Finding::problem(
            "the server keeps no binlog",
            "put log_bin = binlog in the server's configuration, and restart it",
        ),
    }];
    for (name, wanted) in [("binlog_format", "ROW"), ("binlog_row_metadata", "FULL")] {
        findings.push(match connection.setting(name)? {
            Some(value) if value == wanted => Finding::ok(format!("{name} is {wanted}")),
            Some(value) => {
                Finding::problem(format!("{name} is {value}, and has to be {wanted}"), set(family, name, wanted))
            }
            None => {
                Finding::problem(format!("the server has no {name}"), "use MySQL 8.4 or MariaDB 10.11, or a later one")
            }
        });
    }
    let database = connection.query_one("SELECT DATABASE()")?.text(0);
    let lists = |list: String| list.split(',').any(|name| name == database);
    if let Ok(Some(status)) = connection.query(connection.binlog_status()).map(|mut rows| rows.pop())
        && (lists(status.text(3)) || !(status.bytes(2).is_empty() || lists(status.text(2))))
    {
        findings.push(Finding::problem(format!("the binlog leaves out the database {database}"), UNFILTER));
    }
    Ok(findings)
}

fn advice(connection: &mut Connection) -> Result<Vec<Finding>> {
    let (family, mut findings) = (connection.family, Vec::new());
    let seconds = connection.setting("binlog_expire_logs_seconds")?.and_then(|text| text.parse().ok()).unwrap_or(0);
    if (1..LEAST_RETENTION_SECONDS).contains(&seconds) {
        findings.push(Finding::warning(
            format!("the binlog's retention is only {seconds} seconds: if capture is down for longer, every table has to be copied again"),
            set(family, "binlog_expire_logs_seconds", "604800"),
        ));
    }
    if let Some(image) = connection.setting("binlog_row_image")?.filter(|image| !image.starts_with("FULL")) {
        findings.push(Finding::warning(
            format!("binlog_row_image is {image}: there are no before-images, and an insert that leaves out a computed value has its table copied again"),
            set(family, "binlog_row_image", "FULL"),
        ));
    }
    for name in ["sync_binlog", "innodb_flush_log_at_trx_commit"] {
        if let Some(value) = connection.setting(name)?.filter(|value| value != "1") {
            findings.push(Finding::warning(
                format!("{name} is {value}, so after a loss of power the binlog and the tables can differ"),
                set(family, name, "1"),
            ));
        }
    }
    if let Ok(Some(status)) = connection.query(connection.binlog_status()).map(|mut rows| rows.pop())
        && !(status.bytes(2).is_empty() && status.bytes(3).is_empty())
    {
        findings.push(Finding::warning(
            "the binlog is filtered, so it can lack a TRUNCATE or an ALTER TABLE from a session that uses another database",
            UNFILTER,
        ));
    }
    if connection.setting("gtid_mode")?.is_some_and(|mode| mode != "ON") {
        findings.push(Finding::warning(
            "gtid_mode is not ON, so capture cannot move to a promoted replica",
            "put gtid_mode = ON and enforce_gtid_consistency = ON in the server's configuration, and restart it",
        ));
    }
    let is_replica = connection.query("SHOW REPLICA STATUS").is_ok_and(|rows| !rows.is_empty());
    if is_replica && connection.setting("log_slave_updates")?.is_some_and(|logs| logs == "OFF") {
        findings.push(Finding::problem(
            "the server is a replica, and does not log the changes that it applies",
            "put log_slave_updates = ON in the server's configuration, and restart it",
        ));
    }
    Ok(findings)
}

fn grants(config: &Config, connection: &mut Connection) -> Result<Vec<Finding>> {
    let (account, mut findings) = (connection.account()?, Vec::new());
    let start = connection.binlog_end().map(|end| Location { offset: FIRST_OFFSET, ..end });
    match start.and_then(|start| Stream::at(config, &start)) {
        Ok(_) => findings.push(Finding::ok(format!("{account} can read the binlog"))),
        Err(error) if has_code(&error, code::DENIED) || has_code(&error, &[1045]) => findings.push(Finding::problem(
            format!("{account} cannot read the binlog"),
            format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account};"),
        )),
        Err(error) => findings.push(error.into()),
    }
    for (privileges, harm) in [
        (&["SELECT"][..], "it copies only the tables that it can read"),
        (&["LOCK TABLES"], "a copy of a busy source may have to use one session, or wait for a quiet moment"),
        (&["SHOW VIEW", "TRIGGER"], "views and triggers are left out"),
    ] {
        let lacking = connection.lacking(privileges, &config.database)?.join(", ");
        if !lacking.is_empty() {
            let remedy = format!("GRANT {lacking} ON {}.* TO {account};", ident(&config.database));
            findings.push(Finding::warning(format!("{account} lacks {lacking}, so {harm}"), remedy));
        }
    }
    Ok(findings)
}

fn tables(connection: &mut Connection, selection: &Selection) -> Result<Vec<Finding>> {
    let (scope, mut findings) = (Scope::read(connection, selection.clone())?, Vec::new());
    let mut children = Vec::new();
    for (name, _) in &connection.all_tables(scope.database(), false)? {
        if !scope.wants(name) {
            let is_selected = selection.wants(&Table { name: name.clone(), ..Table::default() });
            findings.extend(reserved_table(crate::OWN_PREFIX, &name.name).filter(|_| is_selected));
            continue;
        }
        let definition = match connection.definition(name) {
            Err(error) if has_code(&error, code::DENIED) => {
                let remedy = format!("GRANT SELECT ON {} TO {};", qualified(name), connection.account()?);
                findings.push(Finding::problem(format!("{name} cannot be read"), remedy));
                continue;
            }
            definition => definition?.unwrap_or_default(),
        };
        let table = scope.table(name, &definition, &Ids::default());
        let acting = table.foreign_keys.iter().filter(|key| key.acts()).flat_map(|key| &key.columns);
        let is_text = |name: &&String| definition.column(name).is_some_and(|column| column.collation.is_some());
        if let Some(column) = acting.into_iter().find(is_text) {
            findings.push(Finding::warning(
                format!("at a target of another engine, each cascade through the text column {column} has {name} copied again"),
                "if that happens often, have the application change the children itself, or use a key that is not text",
            ));
        }
        children.extend(table.foreign_keys.iter().any(|key| key.acts()).then(|| name.name.clone()));
        if let Some(why) = table.unsupported {
            findings
                .push(Finding::warning(format!("{name} will be held: {why}"), "change that, or leave the table out"));
        } else if !definition.is_transactional() {
            findings.push(Finding::warning(
                format!("{name} has no transactions, so its writers wait while a copy or a verify runs"),
                format!("ALTER TABLE {} ENGINE = InnoDB;", qualified(name)),
            ));
        }
    }
    if !children.is_empty() {
        findings.push(Finding::warning(
            format!(
                "cascades to {} are not in the binlog: a database reproduces them, and a stream cannot",
                children.join(", ")
            ),
            "if a stream needs those changes, have the application make them itself",
        ));
    }
    Ok(findings)
}

pub fn check(config: &Config, selection: &Selection) -> Result<Vec<Finding>> {
    let connection = &mut config.connect()?;
    let connected = vec![Finding::ok(format!("connected to {config}, version {}", connection.version))];
    Ok([
        connected,
        settings(connection)?,
        grants(config, connection)?,
        advice(connection)?,
        tables(connection, selection)?,
    ]
    .concat())
}
