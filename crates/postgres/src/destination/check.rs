//! What a target must allow, and what on it would change replicated rows.

use afterimage_core::{Finding, Result};

use super::control::Control;
use super::session;
use crate::client::{Config, Connection, ident};

pub(super) fn check(config: &Config, control: &Control) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(error) = examine(config, control, &mut findings) {
        findings.push(error.into());
    }
    findings
}

fn examine(config: &Config, control: &Control, findings: &mut Vec<Finding>) -> Result<()> {
    let mut connection = config.connect()?;
    findings.push(Finding::ok(format!("connected to PostgreSQL {} at {config}", connection.major_version())));
    let (role, database) = (ident(config.user()), ident(config.database()));
    let server = connection.query_one(
        "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::bool,
            has_database_privilege(current_database(), 'CREATE'), current_setting('server_encoding'),
            EXISTS (SELECT FROM pg_namespace WHERE nspname = 'public' AND NOT has_schema_privilege(oid, 'CREATE'))",
        &[],
    )?;
    findings.push(if server.flag(0) {
        Finding::problem("the target is a standby", "point the address at its primary, or run SELECT pg_promote();")
    } else if server.flag(1) {
        let remedy = format!("ALTER ROLE {role} IN DATABASE {database} SET default_transaction_read_only = off;");
        Finding::problem("the target is read-only", remedy)
    } else {
        Finding::ok("the target takes writes")
    });
    let silenced = session::act_as_replica(config, &mut connection);
    findings.push(
        silenced.map_or_else(Finding::from, |()| Finding::ok("the target's triggers and foreign keys can be silenced")),
    );
    findings.push(if server.flag(2) || control.is_installed(&mut connection)? {
        Finding::ok("the control tables can be installed")
    } else {
        let remedy = format!("GRANT CREATE ON DATABASE {database} TO {role};");
        Finding::problem(format!("role {role} may not create the schema for the control tables"), remedy)
    });
    if server.flag(4) {
        let remedy = format!("GRANT USAGE, CREATE ON SCHEMA public TO {role};");
        findings.push(Finding::warning(format!("role {role} may not create tables in schema public"), remedy));
    }
    if server.text(3) != "UTF8" {
        let message = format!("the target's encoding is {}, so some text may not fit", server.text(3));
        findings.push(Finding::warning(message, "use a database made with ENCODING 'UTF8' TEMPLATE template0"));
    }
    still_firing(&mut connection, findings)
}

fn still_firing(connection: &mut Connection, findings: &mut Vec<Finding>) -> Result<()> {
    let sql = "SELECT kind, quote_ident(name), relation::regclass FROM (
            SELECT 'trigger', tgname, tgrelid FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgparentid = 0
            UNION ALL SELECT 'rule', rulename, ev_class FROM pg_rewrite WHERE ev_enabled IN ('A', 'R')
        ) firing (kind, name, relation) WHERE name !~ {own_name} ORDER BY 3, 2";
    findings.extend(connection.query(&crate::names::expand(sql), &[])?.iter().map(|row| {
        let (kind, name, table) = (row.text(0), row.text(1), row.text(2));
        Finding::warning(
            format!("{kind} {name} on {table} also fires for replicated rows"),
            format!("ALTER TABLE {table} ENABLE {} {name};", kind.to_uppercase()),
        )
    }));
    Ok(())
}
