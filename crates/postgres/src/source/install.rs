//! Installs and removes the schema, the publication, the event triggers and the slot.
//!
//! Every step is atomic and is skipped if already done, and the slot comes last, so a kill at any point loses nothing.

use std::time::Duration;

use afterimage_core::{Error, Result, Resume, Selection, Severity};

use super::control::{self, Definition};
use super::history::{self, Server, gap};
use super::site::{Site, code, retry};
use super::{check, slot, upkeep};
use crate::catalog;
use crate::client::{Connection, literal};

/// Of the tables in our schema.
const FORMAT: u32 = 1;
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

/// Starts a new history.
pub fn begin(site: &Site, selection: &Selection) -> Result<Resume> {
    // Under a name of another form, our schema would be taken for the user's, and replicated.
    if !site.name.strip_prefix("afterimage_").is_some_and(afterimage_core::starts_with_replication) {
        return Err(Error::usage(format!("{} does not have the form of a replication's name", site.name)));
    }
    let server = site.with_session(|session| {
        let server = Server::read(site, session)?;
        // Whatever an earlier attempt's slot holds, the new one's snapshot holds too.
        slot::drop(site, session)?;
        let mut findings = check::prerequisites(site, session)?.into_iter();
        if let Some(problem) = findings.find(|finding| finding.severity == Severity::Problem) {
            return Err(problem.remedy.into_iter().fold(Error::fatal(problem.message), Error::with_remedy));
        }
        if Installed::read(site, session)?.is_none() {
            session.execute(&expand(include_str!("sql/tables.sql"), site, session.major_version()))?;
        }
        let publication = "DROP PUBLICATION IF EXISTS {home};
            CREATE PUBLICATION {home} FOR TABLE {home}.control WITH ({publication_options});
            UPDATE {home}.settings SET publication = (SELECT oid FROM pg_publication WHERE pubname = '{home}')";
        if !Installed::read(site, session)?.is_some_and(|installed| installed.has_publication) {
            session.execute(&expand(publication, site, session.major_version()))?;
        }
        update(site, session, selection)?;
        Ok(server)
    })?;
    upkeep::complete(site, &[])?;

    let mut start = slot::create(site)?;
    let mut tables = Vec::new();
    for definition in control::read_all(site, &mut start.session, selection, true)? {
        if let Definition::Table { table, made_full, .. } = definition {
            if made_full {
                control::announce_full(&table);
            }
            tables.push(table);
        }
    }
    Ok(Resume { token: server.first_token().to_bytes(), identity: server.identity, position: start.position, tables })
}

/// A table that cannot be locked just now does not keep the others waiting: a later sweep publishes it.
pub fn resume(site: &Site, selection: &Selection, resume: &Resume) -> Result<()> {
    site.with_session(|session| {
        history::verify(site, session, resume)?;
        update(site, session, selection)
    })?;
    upkeep::sweep(site, &[]).map(drop)
}

/// What our schema says of itself.
pub struct Installed {
    code: String,
    pub selection: Option<Selection>,
    has_publication: bool,
    pub has_triggers: bool,
    /// The oid of the control table.
    pub control: u32,
}

impl Installed {
    pub fn read(site: &Site, session: &mut Connection) -> Result<Option<Self>> {
        // The owner of a schema that only looks like ours could have us run its code.
        let sql = "SELECT rolname, rolname = current_user OR rolsuper OR rolreplication
                   FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner WHERE nspname = $1";
        let Some(owner) = session.query(sql, &[&site.name])?.pop() else { return Ok(None) };
        if !owner.flag(1) {
            return Err(Error::fatal(format!("the schema {} belongs to the role {}", site.name, owner.text(0)))
                .with_remedy("connect as the role that installed it, or drop it if afterimage did not"));
        }
        let sql = "SELECT format, code, selection, EXISTS (SELECT FROM pg_publication WHERE oid = publication AND pubname = '{home}'),
                          (SELECT count(*) = 4 FROM pg_event_trigger
                           WHERE evtname IN ('{home}_start', '{home}_rewrite', '{home}_drop', '{home}_end')),
                          '{home}.control'::regclass::oid
                   FROM {home}.settings";
        let row = session.query_one(&sql.replace("{home}", &site.name), &[])?;
        if row.parse::<u32>(0)? != FORMAT {
            return Err(Error::fatal(format!("the schema {} has format {}", site.name, row.text(0)))
                .with_remedy("use the release of afterimage that installed it"));
        }
        Ok(Some(Self {
            code: row.text(1).into(),
            selection: serde_json::from_str(row.text(2)).ok(),
            has_publication: row.flag(3),
            has_triggers: row.flag(4),
            control: row.parse(5)?,
        }))
    }

    pub fn require(site: &Site, session: &mut Connection) -> Result<Self> {
        match Self::read(site, session)? {
            None => Err(gap(format!("the schema {} was dropped at the source", site.name))),
            Some(installed) if installed.has_publication => Ok(installed),
            Some(_) => Err(gap(format!("the publication {} was dropped or renamed", site.name))),
        }
    }
}

/// Brings the functions, the selection and the event triggers up to date. A change makes the next sweep a full one.
fn update(site: &Site, session: &mut Connection, selection: &Selection) -> Result<()> {
    let (installed, name) = (Installed::require(site, session)?, &site.name);
    let own = [
        include_str!("sql/publish.sql"),
        include_str!("sql/admit.sql"),
        include_str!("sql/upkeep.sql"),
        include_str!("sql/triggers.sql"),
        include_str!("sql/marks.sql"),
    ];
    let functions = catalog::functions(name) + &expand(&own.concat(), site, session.major_version());
    let code = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(functions.as_bytes()));
    if installed.code != code {
        session.execute(&format!("{functions}; UPDATE {name}.settings SET code = '{code}', swept = NULL"))?;
    }
    if installed.selection.as_ref() != Some(selection) {
        let selection = literal(&serde_json::to_string(selection).expect("a selection holds only text and flags"));
        session.execute(&format!("UPDATE {name}.settings SET selection = {selection}, swept = NULL"))?;
    }
    if !installed.has_triggers {
        // Hosted servers give this right in ways of their own, so only trying tells. The server logs nothing this way.
        let triggers = event_triggers(site);
        session.execute(&format!("DO $$ BEGIN {triggers} EXCEPTION WHEN insufficient_privilege THEN NULL; END $$"))?;
    }
    Ok(())
}

/// The statements that create the event triggers. They need a superuser.
pub fn event_triggers(site: &Site) -> String {
    let triggers = [
        ("start", "ddl_command_start WHEN TAG IN ('ALTER TABLE')", "before_alter"),
        ("rewrite", "table_rewrite", "before_rewrite"),
        ("drop", "sql_drop", "after_drop"),
        ("end", "ddl_command_end", "after_command"),
    ];
    let home = &site.name;
    let statements = triggers.map(|(suffix, event, function)| {
        let name = format!("{home}_{suffix}");
        format!(
            "DROP EVENT TRIGGER IF EXISTS {name}; CREATE EVENT TRIGGER {name} ON {event} \
             EXECUTE FUNCTION {home}.{function}(); ALTER EVENT TRIGGER {name} ENABLE ALWAYS;"
        )
    });
    statements.join("\n")
}

/// Fills in what differs between replications, and between versions of PostgreSQL.
fn expand(sql: &str, site: &Site, version: u32) -> String {
    let since = |first, text, older| if version >= first { text } else { older };
    let options = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false";
    // From 18 on, a FULL identity has to cover the generated columns, or updates fail.
    let options = options.to_owned() + since(18, ", publish_generated_columns = stored", "");
    crate::names::expand(sql)
        .replace("{publication_options}", &options)
        .replace("{sends_generated}", since(18, "pubgencols = 's'", "true"))
        .replace("{can_send_generated}", since(18, "true", "false"))
        .replace("{unfiltered}", since(15, "r.prqual IS NULL AND r.prattrs IS NULL", "true"))
        .replace("{triggers_on}", since(17, "AND current_setting('event_triggers')::boolean", ""))
        .replace("{settings}", catalog::SETTINGS)
        .replace("{sequence_options}", catalog::SEQUENCE_OPTIONS)
        .replace("{format}", &FORMAT.to_string())
        .replace("{home}", &site.name)
}

pub fn teardown(site: &Site) -> Result<()> {
    let (mut session, name) = (site.connect()?, &site.name);
    slot::drop(site, &mut session)?;
    if Installed::read(site, &mut session)?.is_none() {
        return Ok(());
    }
    super::stop::allow(&mut session, name)?;
    // First, so that nothing is published without an identity, and nothing publishes or writes meanwhile.
    session.execute(&format!(
        "DROP FUNCTION IF EXISTS {name}.before_alter, {name}.before_rewrite, {name}.after_drop, {name}.after_command CASCADE;
         UPDATE {name}.settings SET code = NULL;
         DROP PUBLICATION IF EXISTS {name}"
    ))?;
    for table in session.query(&format!("SELECT relation, relation::regclass FROM {name}.identities"), &[])? {
        let release = format!("SELECT {name}.release_identity({})", table.parse::<u32>(0)?);
        retry(&[code::LOCK_NOT_AVAILABLE], LOCK_PATIENCE, || session.execute(&release)).map_err(|error| {
            let error = error.context(format_args!("cannot put back the replica identity of {}", table.text(1)));
            error.with_remedy("run `afterimage teardown` again when no long transaction is using that table")
        })?;
    }
    session.execute(&format!("SET synchronous_commit = local; DROP SCHEMA {name} CASCADE")).map(drop)
}
