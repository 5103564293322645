//! A cutover loses no acknowledged write, leaves a target that takes writes, and never leaves the source stuck.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use crate::lab::*;

const STOPPED: &str = "a cutover has stopped its writes";

fn create_shop(source: &dyn Database) {
    let key = match source.engine() {
        Engine::Postgres => "int generated always as identity primary key",
        Engine::Mysql => "int auto_increment primary key",
        Engine::Sqlite => "integer primary key autoincrement",
    };
    source.script(&format!(
        "create table sale (id {key}, n int); create table note (id int primary key); insert into note values (1);
         insert into sale (n) values (0), (0), (0); delete from sale where id = 3"
    ));
}

/// Sells until the source refuses, and gives the number of sales that it acknowledged.
fn while_selling(source: &dyn Database, cutover: impl FnOnce()) -> i64 {
    let sold = AtomicI64::new(0);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let (mut session, mut refusal) = (source.session(), None);
                poll(
                    |_| std::time::Duration::from_millis(3),
                    || {
                        refusal = session.try_run("insert into sale (n) values (1)").err();
                        sold.fetch_add(refusal.is_none().into(), SeqCst);
                        refusal.is_some()
                    },
                );
                assert!(refusal.as_ref().is_some_and(|refusal| refusal.contains(STOPPED)), "{refusal:?}");
            });
        }
        until("the first sales", || sold.load(SeqCst) > 10);
        cutover();
    });
    sold.into_inner()
}

fn moves_the_shop(source: &dyn Database, target: &dyn Database) -> Replicator {
    let replicator = Replicator::between(source, target, "read_only = true").following();
    assert!(target.try_script("insert into note values (2)").is_err());
    let sold = while_selling(source, || assert!(replicator.cut_over(&[]).contains("Writes were stopped for")));
    assert_eq!(target.number("select sum(n) from sale"), sold);
    replicator.ok(&["verify"]);
    let last = target.number("select max(id) from sale");
    target.script("insert into sale (n) values (7); insert into note values (2)");
    assert!(target.number("select id from sale where n = 7") > last);
    replicator
}

#[test]
fn under_pgbench_no_acknowledged_write_is_lost_and_no_key_collides() {
    let (source, target) = Postgres::pair(18);
    source.pgbench(&["--initialize", "--quiet", "--init-steps=dtp"]);
    source.script(
        "insert into pgbench_branches values (1, 0); insert into pgbench_tellers select g, 1, 0 from generate_series(1, 10) g;
         insert into pgbench_accounts select g, 1, 0 from generate_series(1, 100000, 20) g;
         alter table pgbench_history add id serial primary key; create sequence ticket; select setval('ticket', 500)",
    );
    let replicator = Replicator::between(&source, &target, "read_only = true").following();
    let traffic = source.start_pgbench(&["--no-vacuum", "--client=3", "--rate=300", "--time=600"]);
    target.until("select count(*) > 20 from pgbench_history", "t");
    let report = replicator.json(&["cutover", "--yes", &patient_timeout()]);
    assert!(report["stopped_seconds"].as_f64().is_some_and(|seconds| seconds > 0.0), "{report}");

    let traffic = traffic.finish().says(STOPPED).stdout;
    let acknowledged =
        traffic.lines().find_map(|line| line.strip_prefix("number of transactions actually processed: "));
    assert_eq!(Some(&target.value("select count(*) from pgbench_history")[..]), acknowledged);
    assert_same(&source, &target);
    target.pgbench(&["--no-vacuum", "--transactions=20"]);
    assert_eq!(target.number("select nextval('ticket')"), 501);
    for write in ["truncate pgbench_history", "set session_replication_role = replica; delete from pgbench_tellers"] {
        assert!(source.try_script(write).is_err_and(|error| error.contains(STOPPED)));
    }

    // Nothing reaches the target any more, after a restart either.
    replicator.kill();
    source.script("drop table pgbench_tellers; select setval('pgbench_history_id_seq', 1)");
    replicator.start();
    replicator.wait();
    replicator.run(&["resume", "target"]).failed(1).says("has taken over");
    replicator.run(&["cutover", "--yes"]).failed(1).says("has taken over");
    assert!(replicator.ok(&["status"]).contains("cut over"));
    target.pgbench(&["--no-vacuum", "--transactions=5"]);
    replicator.ok(&["teardown"]);
    source.script("delete from pgbench_history");
    assert_eq!(source.number("select count(*) from pg_trigger"), 0);
}

fn installs_held_triggers(flavor: Flavor) {
    let (source, target) = (Mysql::source(flavor), Mysql::target(flavor));
    create_shop(&source);
    source.script(&format!(
        "create table stamp (id int auto_increment primary key, n int) auto_increment = 900;
         create trigger z_first before insert on {}.stamp for each row set new.n = new.n + 1;
         create trigger a_second before insert on stamp for each row set new.n = new.n * 10;
         create event tidy on schedule every 1 day disable do delete from stamp",
        source.name
    ));
    if flavor == Flavor::Mariadb {
        source.script("create sequence ticket nocache; do setval(ticket, 500)");
    }
    let replicator = moves_the_shop(&source, &target);
    target.script("insert into stamp (n) values (1)");
    assert_eq!(target.rows("select id, n from stamp"), ["900|20"]);
    assert_eq!(target.rows("show events").len(), 1);
    if flavor == Flavor::Mariadb {
        assert_eq!(target.number("select nextval(ticket)"), 501);
    }

    replicator.run(&["cutover", "--undo"]).failed(2).says("not carried back");
    assert!(source.try_script("delete from note").is_err());
    replicator.ok(&["cutover", "--undo", "--yes"]);
    source.script("insert into stamp values (5, 4)");
    replicator.wait();
    assert_eq!(target.number("select n from stamp where id = 5"), 50);
    assert!(target.try_script("delete from note").is_err());
    assert_eq!(source.rows("show triggers").len(), 2);
}

#[test]
fn mariadb_gets_its_triggers_and_counters_and_can_go_back() {
    installs_held_triggers(Flavor::Mariadb);
}

#[test]
fn mysql_gets_its_triggers_and_counters_and_can_go_back() {
    installs_held_triggers(Flavor::Mysql8);
}

#[test]
fn keys_go_on_counting_in_another_engine() {
    let mariadb = Flavor::Mariadb;
    let pairs: [(&dyn Database, &dyn Database); 5] = [
        (&Mysql::source(mariadb), &Postgres::target(18)),
        (&Postgres::source(18), &Mysql::target(mariadb)),
        (&Sqlite::database(), &Postgres::target(18)),
        (&Postgres::source(18), &Sqlite::database()),
        (&Sqlite::database(), &Sqlite::database()),
    ];
    for (source, target) in pairs {
        create_shop(source);
        moves_the_shop(source, target).ok(&["teardown"]);
        source.script("insert into sale (n) values (1)");
    }
}

#[test]
fn each_sequence_that_another_engine_does_not_get_is_named() {
    let (source, target) = (Postgres::source(18), Sqlite::database());
    create_shop(&source);
    source.script(
        "create sequence alone; create sequence code; create sequence down increment -1; create sequence low minvalue -9;
         create table a (id int primary key default nextval('down'), code text default 'c' || nextval('code'));
         create table b (id int primary key default nextval('low')); create table left_out (id serial)",
    );
    let replicator = Replicator::between(&source, &target, "[subscriptions.most]\nexclude = ['left_out']").following();
    let expected = ["alone", "code", "down", "low"]
        .map(|name| format!("the sequence public.{name} is not carried to another engine"));
    for option in ["--dry-run", "--yes"] {
        let report = replicator.json(&["cutover", option, &patient_timeout()]);
        let notes = report["notes"].as_array().unwrap().iter().map(|note| note.as_str().unwrap());
        assert_eq!(Vec::from_iter(notes.filter(|note| note.contains("sequence"))), expected);
    }
}

#[test]
fn a_drain_outlasts_a_slow_look_at_the_large_objects() {
    let (source, target) = Postgres::pair(18);
    create_shop(&source);
    // The survey's query fits this function better than the built-in one. It is slow only while writes are stopped.
    source.script(
        "select lo_from_bytea(7000, 'content');
         create function pg_catalog.hashtextextended(text, int) returns bigint language sql as $$
             select pg_sleep(1.5) from pg_locks join pg_database d on d.oid = database
             where locktype = 'advisory' and mode = 'ExclusiveLock' and objsubid = 1 and datname = current_database() limit 1;
             select hashtextextended($1, $2::bigint) $$",
    );
    let replicator = Replicator::sync(&source, &target).following();
    let report = replicator.json(&["cutover", "--yes", &patient_timeout()]);
    assert!(report["steps"]["drain"].as_f64().unwrap() >= 1.5, "{report}");
    assert_eq!(target.value("select encode(lo_get(7000), 'escape')"), "content");
}

#[test]
fn nothing_is_stopped_unless_all_is_well_and_the_answer_is_yes() {
    let (source, target) = Postgres::pair(18);
    create_shop(&source);
    let replicator = Replicator::sync(&source, &target).following();
    let answer = |text| Process::run(&mut replicator.command(&["cutover", &patient_timeout()]), text);
    answer("").failed(2).says("--yes");
    answer("n\n").failed(1).says("Stop all writes");
    replicator.ok(&["cutover", "--dry-run"]);
    replicator.ok(&["hold", "note"]);
    answer("y\n").failed(1).says("public.note is held");
    replicator.ok(&["release", "note"]);
    target.script("update sale set n = 9 where id = 2");
    answer("y\n").failed(1).says("id = 2").says("nothing was stopped");
    assert_eq!(source.number("select count(*) from pg_trigger"), 0);
    replicator.ok(&["verify", "--repair"]);

    replicator.stop();
    source.script("insert into sale (n) values (5)");
    answer("y\n").ok();
    assert_same(&source, &target);

    let stream = Replicator::sync_urls(&source.url(), "jsonl:out.jsonl");
    stream.once();
    stream.run(&["cutover", "--yes"]).failed(2).says("needs a database");
}

#[test]
fn a_trigger_that_would_fail_at_the_target_is_found_first() {
    let (source, target) = (Mysql::source(Flavor::Mariadb), Mysql::target(Flavor::Mariadb));
    create_shop(&source);
    source.script("create definer = nobody@nowhere trigger t before delete on note for each row set @a = 1");
    let replicator = Replicator::sync(&source, &target).following();
    replicator.run(&["cutover", "--yes"]).failed(1).says("nobody").says("create that account");
    assert_eq!((source.rows("show triggers").len(), target.rows("show triggers").len()), (1, 0));
}

/// Starts a cutover, and says yes once it has asked and `meanwhile` has run.
fn agree_after(replicator: &Replicator, options: &[&str], meanwhile: impl FnOnce()) -> Child {
    let mut command = replicator.command(&[&["cutover"], options].concat());
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    assert!(BufReader::new(child.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap().contains("[y/N]")));
    meanwhile();
    writeln!(child.stdin.take().unwrap(), "y").unwrap();
    child
}

/// `lock` keeps the last comparison from reading the target, and `probe` is a write that does not wait long.
fn survives_a_kill(source: &dyn Database, target: &dyn Database, lock: &str, probe: &str) -> Replicator {
    create_shop(source);
    let replicator = Replicator::sync(source, target).following();
    let (mut locker, mut writer) = (target.session(), source.session());
    let cutover = agree_after(&replicator, &["--verify-stopped", &patient_timeout()], || drop(locker.run(lock)));
    until("writes to stop", || writer.try_run(probe).is_err());
    replicator.kill();
    assert!(String::from_utf8_lossy(&cutover.wait_with_output().unwrap().stderr).contains("cutover --undo"));
    until("writes to go on by themselves", || writer.try_run(probe).is_ok());
    drop(locker);

    replicator.start();
    replicator.wait();
    replicator
}

fn survives_a_kill_and_an_open_transaction(source: &dyn Database, target: &dyn Database, lock: &str, probe: &str) {
    let (replicator, mut writer) = (survives_a_kill(source, target, lock, probe), source.session());
    let cutover =
        agree_after(&replicator, &["--timeout=200ms"], || drop(writer.run("begin; insert into sale (n) values (3)")));
    let said = String::from_utf8(cutover.wait_with_output().unwrap().stderr).unwrap();
    assert!(said.contains("still open") && said.contains("the source takes writes"), "{said}");
    source.script("insert into note values (2)");
    writer.run("commit");
    replicator.cut_over(&[]);
    assert_same(source, target);
}

#[test]
fn postgres_takes_writes_again_after_a_kill_or_a_timeout() {
    let (source, target) = Postgres::pair(15);
    survives_a_kill_and_an_open_transaction(&source, &target, "begin; lock note", "update sale set n = 1");
}

#[test]
fn a_source_behind_a_sender_takes_writes_again_after_a_kill_unless_the_cutover_was_complete() {
    let (source, target) = (Sent::new(Postgres::source(15)), Postgres::target(15));
    let replicator = survives_a_kill(&source, &target, "begin; lock note", "update sale set n = 1");
    replicator.cut_over(&[]);
    assert_same(&source, &target);
    replicator.kill();
    source.0.host.until("the sender to miss its receiver", || source.0.host.ok(&["status"]).contains("is away"));
    assert!(source.try_script("insert into note values (3)").is_err_and(|error| error.contains(STOPPED)));
}

#[test]
fn mariadb_takes_writes_again_after_a_kill_or_a_timeout() {
    let (source, target) = (Mysql::source(Flavor::Mariadb), Mysql::target(Flavor::Mariadb));
    let probe = "set innodb_lock_wait_timeout = 1; update sale set n = 1";
    survives_a_kill_and_an_open_transaction(&source, &target, "lock tables note write", probe);
}

#[test]
fn one_command_ends_a_cutover_that_was_killed_at_its_last_step() {
    let (source, target) = Postgres::pair(15);
    create_shop(&source);
    let replicator = Replicator::between(&source, &target, "read_only = true").following();
    let (function, mut locker) =
        (target.value("select oid::regproc from pg_proc where proname = 'refuse_write'"), target.session());
    let mut cutover = agree_after(&replicator, &[&patient_timeout()], || {
        drop(locker.run(&format!("begin; alter function {function} cost 7")))
    });
    let opening = "from pg_stat_activity where wait_event = 'transactionid' and datname = current_database()";
    target.until(&format!("select count(*) {opening}"), "1");
    replicator.kill();
    cutover.wait().unwrap();
    target.script(&format!("select pg_terminate_backend(pid) {opening}"));
    drop(locker);
    assert!(source.try_script("insert into note values (2)").is_err_and(|error| error.contains("cutover --undo")));
    replicator.try_once().failed(1).says("cutover --undo");

    replicator.ok(&["cutover", "--undo"]);
    source.script("insert into note values (2)");
    replicator.once();
    assert_same(&source, &target);
    assert!(target.try_script("delete from note").is_err());
}

#[test]
fn one_command_ends_a_mariadb_cutover_that_was_killed_among_its_triggers() {
    let (source, target) = (Mysql::source(Flavor::Mariadb), Mysql::target(Flavor::Mariadb));
    create_shop(&source);
    source.script("create trigger a before insert on sale for each row set new.n = new.n + 1; create trigger b before delete on note for each row set @b = 1");
    let replicator = Replicator::sync(&source, &target).following();
    let mut locker = target.session();
    let mut cutover = agree_after(&replicator, &[&patient_timeout()], || drop(locker.run("begin; select * from note")));
    let waiting =
        "select count(*) from information_schema.processlist where db = database() and state like '%metadata lock'";
    target.until(waiting, "1");
    replicator.kill();
    cutover.wait().unwrap();
    drop(locker);
    assert!(source.try_script("delete from note").is_err_and(|error| error.contains(STOPPED)));
    replicator.ok(&["cutover", "--undo"]);
    source.script("insert into sale (n) values (1)");
    replicator.once();
    assert_same(&source, &target);
    assert_eq!(target.rows("show triggers").len(), 0);
}

#[test]
fn all_sources_stop_together_and_only_for_one_destination() {
    let databases = [(); 4].map(|()| Sqlite::database());
    let [north, south, new, other] = &databases;
    north.script("create table a (id integer primary key)");
    south.script("create table b (id integer primary key)");
    let sections = ["sources.north", "sources.south", "destinations.new", "destinations.other"].iter().zip(&databases);
    let toml: String = sections.map(|(name, database)| format!("[{name}]\nurl = {:?}\n", database.url())).collect();
    let replicator = Replicator::configured(&toml).following();
    replicator.run(&["cutover", "--yes"]).failed(2).says("--destination");
    south.script("insert into b values (1)");
    replicator.cut_over(&["--destination=new"]);
    replicator.run(&["cutover", "--undo", "--destination=other"]).failed(1).says("new has taken over");
    replicator.wait();
    assert!(north.try_script("insert into a values (1)").is_err() && south.try_script("delete from b").is_err());
    assert_eq!([new, other].map(|target| target.number("select count(*) from b")), [1, 1]);
}
