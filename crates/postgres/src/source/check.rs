//! Tests what a source needs, and names the statement that mends each thing that is missing. Changes nothing.

use afterimage_core::{Finding, Result, Selection, Severity, Table, TableName};

use super::history::{self, Server};
use super::install::{self, Installed};
use super::site::{Site, code};
use crate::catalog::{self, Description, ItemKind};
use crate::client::{Connection, Fields, ident, qualified};

pub fn check(site: &Site, selection: &Selection) -> Vec<Finding> {
    let mut findings = Vec::new();
    let result = site.connect().and_then(|mut session| {
        findings.push(Finding::ok(format!("connected to PostgreSQL {} at {}", session.major_version(), site.config)));
        let server = Server::read(site, &mut session)?;
        findings.extend(prerequisites(site, &mut session)?);
        if server.slot.is_some_and(|slot| slot.is_lost) {
            findings.push(history::gap(format!("the source invalidated the replication slot {}", site.name)).into());
        }
        findings.extend(release_and_encoding(&mut session)?);
        findings.extend(failover(&mut session)?);
        findings.push(schema_changes(site, &mut session)?);
        findings.extend(tables(&mut session, selection)?);
        Ok(())
    });
    findings.extend(result.err().map(Finding::from));
    findings
}

/// What the server and the role need, whatever the tables are.
pub fn prerequisites(site: &Site, session: &mut Connection) -> Result<Vec<Finding>> {
    let sql = "SELECT current_setting('wal_level'), current_user, current_database(),
                      has_database_privilege(current_database(), 'CREATE'),
                      current_setting('max_replication_slots'),
                      (SELECT count(*) FROM pg_get_replication_slots() WHERE NOT starts_with(slot_name, $1)),
                      current_setting('max_wal_senders'),
                      (SELECT count(*) FROM pg_stat_get_wal_senders()
                       WHERE pid NOT IN (SELECT active_pid FROM pg_get_replication_slots()
                                         WHERE starts_with(slot_name, $1) AND active))";
    let facts = session.query_one(sql, &[&site.name])?;
    let (wal_level, role, database) = (facts.text(0), ident(facts.text(1)), ident(facts.text(2)));
    let mut findings = vec![
        if wal_level == "logical" {
            Finding::ok("wal_level is logical")
        } else {
            Finding::problem(format!("wal_level is {wal_level}, and has to be logical"), set("wal_level", "logical"))
        },
        room(&facts, 4, "max_replication_slots")?,
        room(&facts, 6, "max_wal_senders")?,
        if facts.flag(3) {
            Finding::ok(format!("the role {role} may create a schema and a publication"))
        } else {
            let remedy = format!("GRANT CREATE ON DATABASE {database} TO {role};");
            Finding::problem(format!("the role {role} may not create a schema and a publication"), remedy)
        },
    ];
    // Hosted servers give this right in ways of their own, so only trying tells.
    match site.config.connect_replication() {
        Ok(_) => findings.push(Finding::ok(format!("the role {role} may replicate"))),
        Err(error) if error.code() == Some(code::INSUFFICIENT_PRIVILEGE) => findings.push(Finding::problem(
            format!("the role {role} may not replicate"),
            format!("ALTER ROLE {role} REPLICATION;"),
        )),
        // No walsender is free either while one of the settings above is wrong.
        Err(error) if findings.iter().all(|finding| finding.severity == Severity::Ok) => return Err(error),
        Err(error) => findings.push(error.into()),
    }
    Ok(findings)
}

fn set(setting: &str, value: impl std::fmt::Display) -> String {
    format!("ALTER SYSTEM SET {setting} = {value}; -- then restart the server")
}

/// One is needed for the stream, and one for a moment before each copy. `at` has the limit, then what others use.
fn room(facts: &Fields, at: usize, setting: &str) -> Result<Finding> {
    let (limit, needed) = (facts.parse::<u32>(at)?, facts.parse::<u32>(at + 1)? + 2);
    Ok(if limit >= needed {
        Finding::ok(format!("{setting} leaves room"))
    } else {
        Finding::problem(format!("{setting} is {limit}, and has to be at least {needed}"), set(setting, needed + 8))
    })
}

/// The releases of May 2025 stopped decoding from losing changes around DDL, and `pg_replication_slot_advance` from
/// giving up catalog rows that later reads need. These, the next ones, bound the memory that the first fix takes.
const SOUND_RELEASES: [(u32, u32); 4] = [(14, 19), (15, 14), (16, 10), (17, 6)];

fn old_release(version_number: u32) -> Option<Finding> {
    let (major, minor) = (version_number / 10_000, version_number % 10_000);
    let (_, sound) = SOUND_RELEASES.into_iter().find(|&(version, sound)| version == major && minor < sound)?;
    Some(Finding::warning(
        format!("PostgreSQL {major}.{minor} has known faults in decoding changes that are made around DDL"),
        format!("update the server to {major}.{sound} or later"),
    ))
}

fn release_and_encoding(session: &mut Connection) -> Result<impl Iterator<Item = Finding> + use<>> {
    let sql = "SELECT current_setting('server_version_num'), getdatabaseencoding() = 'SQL_ASCII'";
    let facts = session.query_one(sql, &[])?;
    let unchecked = facts.flag(1).then(|| {
        Finding::warning(
            "the database's encoding is SQL_ASCII, so it takes text that is not UTF-8, and such text stops capture",
            "write only UTF-8, or move the data to a database that declares its encoding",
        )
    });
    Ok(old_release(facts.parse(0)?).into_iter().chain(unchecked))
}

/// What would stop capture after a standby's promotion, or stalls it now.
fn failover(session: &mut Connection) -> Result<Option<Finding>> {
    if session.major_version() < 17 {
        return Ok(None);
    }
    let sql = "SELECT awaited <> '',
            (SELECT min(name) FROM regexp_split_to_table(translate(awaited, '\" ', ''), ',') name
             WHERE name <> '' AND name NOT IN (SELECT slot_name FROM pg_get_replication_slots() WHERE active)),
            (SELECT string_agg(slot_name, ', ') FROM pg_get_replication_slots() WHERE slot_type = 'physical' AND active)
        FROM lower(current_setting('synchronized_standby_slots')) awaited";
    let facts = session.query_one(sql, &[])?;
    let set = |slots| format!("ALTER SYSTEM SET synchronized_standby_slots = '{slots}'; SELECT pg_reload_conf();");
    Ok(match (facts.flag(0), facts.get(1), facts.get(2)) {
        (_, Some(absent), present) => Some(Finding::warning(
            format!("the server holds changes back until a standby reads the slot {absent}, and none does"),
            format!("start that standby, or run {}", set(present.unwrap_or_default())),
        )),
        (false, _, Some(standbys)) => Some(Finding::warning(
            "capture can get ahead of the standbys, and cannot go on at one that is promoted then",
            set(standbys),
        )),
        _ => None,
    })
}

fn schema_changes(site: &Site, session: &mut Connection) -> Result<Finding> {
    let installed = Installed::read(site, session)?;
    let is_superuser = session.query_one("SELECT current_setting('is_superuser')::boolean", &[])?.flag(0);
    let is_watched = match &installed {
        Some(installed) if installed.has_triggers => {
            session.query_one(&format!("SELECT {}.triggers() IS NOT NULL", site.name), &[])?.flag(0)
        }
        _ => is_superuser,
    };
    if is_watched {
        return Ok(Finding::ok("event triggers carry schema changes in order with the rows"));
    }
    // The statements hold the replication's name, which is not settled before its first start.
    let remedy = match installed {
        Some(_) => format!("-- as a superuser:\n{}", install::event_triggers(site)),
        None => "after the first start, `afterimage check` prints the statements for a superuser to run".into(),
    };
    Ok(Finding::warning(
        "there are no event triggers, so a table whose columns change is held until `afterimage recopy`",
        remedy,
    ))
}

/// Each table, and whether it is clear that nothing is to be said of it. Describing one takes far longer.
const TABLES: &str = "SELECT c.oid, nspname, relname,
        relpersistence = 'p' AND relreplident = 'd' AND NOT relispartition AND NOT relrowsecurity
        AND {users_schema}
        AND pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'USAGE')
        AND c.oid IN (SELECT indrelid FROM pg_index WHERE indisprimary AND indisvalid AND indimmediate AND NOT indisexclusion)
        AND c.oid NOT IN (SELECT attrelid FROM pg_attribute WHERE attgenerated <> '')
        AND c.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND relpersistence <> 't' AND c.oid >= 16384 ORDER BY 1";

fn tables(session: &mut Connection, selection: &Selection) -> Result<Vec<Finding>> {
    let (mut findings, mut count, mut others) = (Vec::new(), 0, Vec::new());
    for row in session.query(&crate::names::expand(TABLES), &[])? {
        let named = Table { name: TableName::new(row.text(1), row.text(2)), ..Table::default() };
        if row.flag(3) && !selection.wants_before_images(&named) {
            count += usize::from(selection.wants(&named));
        } else {
            others.push(row.parse(0)?);
        }
    }
    for description in catalog::read_tables(session, &others)? {
        if let Some(table) = description.table().filter(|table| selection.wants(table)) {
            count += 1;
            findings.extend(rights(session, &table)?);
            findings.extend(identity(&description, &table, selection));
            findings.extend(unsent_column(&description, &table, session.major_version()));
        }
    }
    findings.push(match count {
        0 => Finding::warning("no table is selected", "check the database's name, and the patterns for tables"),
        1 => Finding::ok("1 table is selected"),
        _ => Finding::ok(format!("{count} tables are selected")),
    });
    Ok(findings)
}

fn rights(session: &mut Connection, table: &Table) -> Result<Option<Finding>> {
    let sql = "SELECT quote_ident(current_user), relowner::regrole, pg_has_role(relowner, 'USAGE'),
                      has_schema_privilege(relnamespace, 'USAGE'), row_security_active(oid)
               FROM pg_class WHERE oid = $1";
    let Some(facts) = session.query(sql, &[&table.id.0.to_string()])?.pop() else { return Ok(None) };
    let (name, role, owner) = (&table.name, facts.text(0), facts.text(1));
    Ok(if !facts.flag(2) {
        let remedy = format!("ALTER TABLE {} OWNER TO {role}; -- or: GRANT {owner} TO {role};", qualified(name));
        Some(Finding::problem(format!("only the owner of {name} can publish it"), remedy))
    } else if !facts.flag(3) {
        let remedy = format!("GRANT USAGE ON SCHEMA {} TO {role};", ident(&name.schema));
        Some(Finding::problem(format!("the role {role} may not use the schema of {name}"), remedy))
    } else if facts.flag(4) {
        let remedy = format!("ALTER ROLE {role} BYPASSRLS;");
        Some(Finding::problem(format!("row security would hide rows of {name} from its copy"), remedy))
    } else {
        None
    })
}

fn identity(description: &Description, table: &Table, selection: &Selection) -> Option<Finding> {
    let (main, name, quoted) = (description.main(), &table.name, qualified(&table.name));
    let has_virtual = main.columns.iter().any(|column| column.generated.as_ref().is_some_and(|it| !it.stored));
    let add_key = format!("ALTER TABLE {quoted} ADD PRIMARY KEY (…), REPLICA IDENTITY DEFAULT;");
    let (message, remedy) = if main.kind == ItemKind::Unlogged {
        ("is unlogged, so it is held", format!("ALTER TABLE {quoted} SET LOGGED; -- or exclude it"))
    } else if has_virtual && (table.key.is_empty() || table.before_images) {
        ("has a virtual generated column and is not identified by a key, so it is held", add_key)
    } else if table.before_images || has_virtual {
        return None;
    } else if table.key.is_empty() {
        ("has no usable key, so it gets REPLICA IDENTITY FULL until teardown", add_key)
    } else {
        let message = format!("{name} gets REPLICA IDENTITY FULL until teardown, for its before-images");
        return selection.wants_before_images(table).then(|| Finding::ok(message));
    };
    Some(Finding::warning(format!("{name} {message}"), remedy))
}

fn unsent_column(description: &Description, table: &Table, version: u32) -> Option<Finding> {
    let is_unsent = |how: &catalog::Generated| !how.stored || version < 18;
    let column = description.main().columns.iter().find(|column| column.generated.as_ref().is_some_and(is_unsent))?;
    Some(Finding::warning(
        format!("the server does not send the generated column {} of {}", column.name, table.name),
        "none for a PostgreSQL destination, which computes it; others get it only if it is STORED, from version 18 on",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_release_with_known_faults_is_warned_of() {
        assert_eq!(old_release(160_009).and_then(|it| it.remedy).unwrap(), "update the server to 16.10 or later");
        assert!([140_019, 160_010, 180_000].into_iter().all(|version| old_release(version).is_none()));
    }
}
