//! What is installed, whom it serves, and that nothing is left of it.

use afterimage_core::Severity;

use super::*;

const IDENTITIES: &str = "select string_agg(relname || '=' || relreplident::text, ' ' order by relname) from pg_class
                          where relkind = 'r' and relnamespace = 'public'::regnamespace";

#[test]
fn every_published_table_can_still_be_updated() {
    let database = Postgres::source(18);
    database.script(
        "create table keyed (id int primary key);
         create table keyless (id int);
         create table deferred (id int primary key deferrable);
         create table nothing (id int primary key); alter table nothing replica identity nothing;
         create table indexed (id int primary key, code int not null default 0 unique);
         alter table indexed replica identity using index indexed_code_key;
         create table computed (id int, k int generated always as (id + 1) stored primary key);
         create table virtual (id int, v int generated always as (id + 1) virtual);
         create unlogged table unlogged (id int);
         create table root (id int) partition by list (id); create table leaf partition of root default;
         alter table root replica identity full",
    );
    let before = database.schema();
    let tap = Tap::on(&database);
    let expected = "computed(id k) deferred(id) indexed(id code*) keyed(id*) keyless(id) leaf(id) nothing(id*) \
                    unlogged(id)! virtual(id)!";
    assert_eq!(tap.tables().join(" "), expected);
    let identities = "computed=f deferred=f indexed=i keyed=d keyless=f leaf=f nothing=f unlogged=d virtual=d";
    assert_eq!(database.value(IDENTITIES), identities);
    for table in database.tables() {
        database
            .script(&format!("insert into {table} (id) values (1); update {table} set id = 2; delete from {table}"));
    }

    tap.source.teardown().unwrap();
    tap.source.teardown().unwrap();
    assert_eq!(database.schema(), before);
    let leftovers = "select nspname from pg_namespace where nspname like 'afterimage%'
        union all select pubname from pg_publication union all select evtname from pg_event_trigger
        union all select slot_name from pg_replication_slots where database = current_database()";
    assert_eq!(database.rows(leftovers), [""; 0]);
}

#[test]
fn an_identity_stays_full_until_the_last_replication_that_needs_it_is_gone() {
    let database = Postgres::source(18);
    database.script(
        "create table keyless (id int); create table indexed (id int primary key, code int not null unique);
         alter table indexed replica identity using index indexed_code_key; insert into indexed values (1, 1)",
    );
    let before = database.schema();
    let first = Tap::with(&database.url(), vec![Rule { before_images: true, ..Rule::everything() }]);
    let mut second = Tap::on(&database);
    database.script("create table later (id int); delete from indexed");
    assert_eq!(database.value(IDENTITIES), "indexed=f keyless=f later=f");
    assert_eq!(second.catch_up().last().unwrap(), "Delete indexed 1|1");

    first.source.teardown().unwrap();
    assert_eq!(database.value(IDENTITIES), "indexed=i keyless=f later=f");
    database.script("insert into keyless values (1); delete from keyless");
    assert_eq!(second.catch_up(), ["Alter indexed(id code*)", "Insert keyless 1", "Delete keyless 1"]);
    second.source.teardown().unwrap();
    assert_eq!(database.value(IDENTITIES), "indexed=i keyless=d later=d");
    database.script("drop table later");
    assert_eq!(database.schema(), before);
}

#[test]
fn an_install_that_was_cut_short_is_finished_by_the_next() {
    let database = Postgres::start(15, &[]).database();
    database.script("create table busy (id int); create table t (id int)");
    let (source, selection) = (
        afterimage_postgres::source(&database.url(), "cutinstall_00000000").unwrap(),
        Selection(vec![Rule::everything()]),
    );
    let mut application = database.session();
    application.run("begin; select from busy");
    std::thread::scope(|scope| {
        let install = scope.spawn(|| retried(|| source.install(&selection, None)));
        database.until(IDENTITIES, "busy=d t=f");
        // It would never end if it queued behind a wait for the lock.
        database.script("select from busy");
        database.script("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'afterimage'");
        application.run("commit");
        assert_eq!(install.join().unwrap().unwrap().tables.len(), 2);
    });
    // The log was not created, so the slot is from an attempt too.
    assert_eq!(source.install(&selection, None).unwrap().tables.len(), 2);
    source.teardown().unwrap();
    assert_eq!(database.value(IDENTITIES), "busy=d t=d");
}

#[test]
fn a_wider_selection_adds_tables_and_a_narrower_one_drops_none() {
    let database = Postgres::source(18);
    database.script(
        r#"create table a_1 (id int); create table ax1 (id int); create table "a%" (id int); create schema s;
           create table s.b (id int); create table s.c (id int);
           create table p (id int) partition by list (id); create table leaf partition of p default"#,
    );
    let mut tap = Tap::with(&database.url(), vec![only(&["a_?", "a%", "s.*", "public.p", "pu*"], &["c"])]);
    assert_eq!(tap.tables(), ["a%(id)", "a_1(id)", "b(id)", "leaf(id)"]);
    assert_eq!(database.value(IDENTITIES), "a%=f a_1=f ax1=d leaf=f");

    tap.selection = Selection(vec![only(&["a*"], &[]), only(&["b"], &[])]);
    tap.restart().unwrap();
    database.script("insert into p values (1); insert into ax1 values (1)");
    assert_eq!(tap.catch_up(), ["Recopy ax1(id)", "Alter leaf(id)!", "Insert ax1 1"]);
    assert_eq!(database.value(IDENTITIES), "a%=f a_1=f ax1=f leaf=d");
}

#[test]
fn the_statements_that_check_prints_mend_what_it_finds() {
    let server = Postgres::start(16, &[("wal_level", "replica"), ("max_replication_slots", "1")]);
    let database = server.database();
    database.script("create role app login; create table t (id int primary key)");
    let (source, selection) = (
        afterimage_postgres::source(&database.url_as("app"), "checkfirst_00000000").unwrap(),
        Selection(vec![Rule::everything()]),
    );
    let remedies = |severity| {
        let findings = source.check(&selection).into_iter().filter(|finding| finding.severity == severity);
        findings.map(|finding| finding.remedy.unwrap()).collect::<Vec<_>>()
    };
    let refusal = source.install(&selection, None).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Fatal && refusal.remedy().unwrap().contains("wal_level"), "{refusal}");
    let problems = remedies(Severity::Problem);
    assert_eq!(problems.len(), 5, "{problems:?}");
    problems.iter().for_each(|statement| database.script(statement));
    server.restart();
    assert_eq!(remedies(Severity::Problem), [""; 0]);

    source.install(&selection, None).unwrap();
    let [event_triggers] = &remedies(Severity::Warning)[..] else { panic!("expected one warning") };
    database.script(event_triggers);
    assert_eq!(remedies(Severity::Warning), [""; 0]);
    source.teardown().unwrap();
    assert_eq!(database.number("select count(*) from pg_event_trigger"), 0);
}

#[test]
fn a_user_can_run_ddl_and_cannot_forge_a_record() {
    let database = Postgres::source(18);
    let (_, user) = plain_role(&database);
    database.script(&format!(
        "alter role {user} noreplication; grant pg_write_all_data to {user};
         alter default privileges grant all on tables to {user}; alter default privileges grant all on schemas to {user}"
    ));
    let mut tap = Tap::on(&database);
    let (mut session, home) = (database.session_as(&user), tap.name.clone());
    for forgery in [
        format!("insert into {home}.control (catalog, object, number) values ('pg_class', 1, 1)"),
        format!("truncate {home}.control"),
        format!("select {home}.doubt(1259, 1)"),
        format!("select {home}.after_command()"),
        format!("select secret from {home}.settings"),
        format!("insert into {home}.identities values (1, 'n')"),
        format!("create table {home}.mine ()"),
    ] {
        assert!(session.try_run(&forgery).is_err(), "{forgery}");
    }
    session.run(&format!(
        "select pg_logical_emit_message(true, '{home}', 'drop'), pg_logical_emit_message(false, '{home}', 'drop');
         set {home}.running = 'guess'; create table mine (id int); insert into mine values (1); delete from mine"
    ));
    assert_eq!(tap.catch_up(), ["Alter mine(id)", "Insert mine 1", "Delete mine 1"]);
}
