//! The source's prerequisites.

use afterimage_core::{Finding, Result, Selection, reserved_table};

use super::install;
use crate::catalog::{self, Entry, EntryKind, Layout};
use crate::connection::{Database, PREFIX, Query, in_wal};

pub fn check(database: &Database, selection: &Selection) -> Result<Vec<Finding>> {
    let connection = database.open_writable()?;
    let mut findings = vec![Finding::ok(format!("{database} is an SQLite database that can be written"))];
    findings.push(match in_wal(&connection)? {
        true => Finding::ok("it is in WAL mode"),
        false => Finding::warning("it will be put in WAL mode when replication starts", "PRAGMA journal_mode = WAL;"),
    });
    connection.run("BEGIN")?;
    let entries = catalog::entries(&connection)?;
    findings.extend(virtual_tables(&entries, selection));
    let selected =
        entries.iter().filter(|entry| entry.kind == EntryKind::Table && selection.wants(&catalog::named(&entry.name)));
    findings.extend(selected.filter_map(|entry| reserved_table(PREFIX, &entry.name)));
    for entry in entries.iter().filter(|entry| entry.is_user_table() && selection.wants(&catalog::named(&entry.name))) {
        let table = catalog::describe(&connection, &entries, entry, &|at| at as u32 + 1)?;
        let unreadable = install::unreadable(&connection, &table, &Layout::new(&table)?)?;
        if let Some(reason) = table.unsupported.as_ref().or(unreadable.as_ref()) {
            let message = format!("table {} will be held, because {reason}", table.name);
            findings.push(Finding::warning(message, "change the table, or leave it out of the subscription"));
        }
    }
    Ok(findings)
}

pub fn virtual_tables(entries: &[Entry], selection: &Selection) -> Vec<Finding> {
    let wanted = |entry: &&Entry| entry.kind == EntryKind::Virtual && selection.wants(&catalog::named(&entry.name));
    let finding = |entry: &Entry| {
        let is_own = |other: &&Entry| other.kind == EntryKind::Shadow && other.name.starts_with(&entry.name);
        let shadows: Vec<_> = entries.iter().filter(is_own).map(|shadow| shadow.name.as_str()).collect();
        let rest = if shadows.is_empty() { String::new() } else { format!(", nor are {}", shadows.join(", ")) };
        let message = format!("virtual table {} is not replicated{rest}", entry.name);
        Finding::warning(message, format!("if the target needs it, create and fill it there: {};", entry.sql))
    };
    entries.iter().filter(wanted).map(finding).collect()
}
