//! A destination's settings for how and when changes are written: `commit`, `sessions`, `delay` and `read_only`.

use rustix::process::Signal;

use crate::lab::*;

const LARGE: &str = "insert into big select g, repeat('x', 100) from generate_series(1, 20000) g";

/// Whether an open transaction at the target has written to `big`.
const WRITING: &str = "select count(*) > 0 from pg_locks where relation = 'big'::regclass and mode = 'RowExclusiveLock'
                       and database = (select oid from pg_database where datname = current_database())";

/// The source has a server of its own, since these tests leave transactions open.
fn follow(settings: &str) -> (PgDatabase, PgDatabase, Replicator) {
    follow_into(Postgres::target(18), settings)
}

fn follow_into(target: PgDatabase, settings: &str) -> (PgDatabase, PgDatabase, Replicator) {
    let source = Postgres::start(18, &[]).database();
    source.script(
        "create table big (id int primary key, pad text); insert into big values (0, 'old');
         create table twins (n int); insert into twins values (1), (1);
         create table small (n int primary key)",
    );
    let replicator = Replicator::between(&source, &target, settings).following();
    (source, target, replicator)
}

/// Opens a transaction that is large enough to be streamed, and gets its WAL written so that it is.
fn open_large(source: &PgDatabase, first: &str) -> Box<dyn Session> {
    let mut open = source.session();
    open.run(&format!("begin; {first}; {LARGE}"));
    source.rows("select pg_switch_wal()");
    open
}

#[test]
fn immediate_starts_early_and_ends_as_the_source_does() {
    let (source, target, replicator) = follow("commit = 'immediate'");
    for (round, ending) in ["rollback", "rollback to early; commit", "commit"].into_iter().enumerate() {
        let mut open = open_large(&source, &format!("insert into small values ({round}); savepoint early"));
        target.until(WRITING, "t");
        source.script(&format!("insert into small values (100 + {round})"));
        replicator.wait();
        assert_same(&source, &target);

        open.run(ending);
        replicator.wait();
        assert_same(&source, &target);
        target.until(WRITING, "f");
    }
    assert_eq!(target.number("select count(*) from big"), 20001);
}

#[test]
fn immediate_takes_an_open_transaction_through_several_batches() {
    let (source, target, replicator) = follow("");
    let captured = || replicator.json(&["status"])["sources"][0]["changes"].as_u64().unwrap();
    // Apply is kept waiting until the log has two full batches, so the second is read while the first is written.
    let mut user = target.session();
    user.run("begin; insert into small values (1)");
    source.script("insert into small values (1)");
    target.until(
        "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'",
        "1",
    );
    let before = captured();
    let mut open =
        open_large(&source, "insert into big select -g, repeat('x', 1 << 20) from generate_series(1, 100) g");
    replicator.until("the wide rows to be captured", || captured() > before + 101);
    user.run("rollback");
    let writers = "from pg_stat_activity join pg_locks using (pid) where relation = 'big'::regclass
                   and datname = current_database() and mode = 'RowExclusiveLock' and backend_xid is not null";
    target.until(&format!("select count(*) {writers}"), "1");
    let early = target.value(&format!("select backend_xid {writers}"));
    open.run("update big set pad = 'new' where id in (-1, -60); delete from big where id in (-2, -99); commit");
    target.until("select count(*) from big where id = -1", "1");
    let summary = "select count(*), sum(id), sum(octet_length(pad)) from big";
    assert_eq!(target.rows(summary), source.rows(summary));
    assert_eq!(target.value("select distinct xmin::text from big where id <> 0"), early, "it never gave way");
}

#[test]
fn immediate_survives_a_kill_while_the_transaction_is_open() {
    let (source, target, replicator) = follow("");
    let mut open = open_large(&source, "insert into twins values (2)");
    target.until(WRITING, "t");
    replicator.kill();
    replicator.start();
    replicator.wait();
    open.run("insert into twins values (3); commit");
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn immediate_notices_a_target_that_comes_back_without_its_last_commit() {
    let (source, target, replicator) = follow_into(Postgres::start(18, &[]).database(), "");
    let backup = target.server.backup();
    source.script("insert into small values (1)");
    let mut open = open_large(&source, "select");
    target.until(WRITING, "t");
    target.until("table small", "1");
    // Its next write fails while the transaction is still open, and only once the server is back.
    target
        .until("select count(*) from pg_stat_activity where state = 'active' and application_name like 'after%'", "0");
    replicator.signal(Signal::STOP);
    target.server.restore(&backup);
    source.script("insert into small values (2)");
    replicator.signal(Signal::CONT);
    replicator.wait();
    open.run("commit");
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn immediate_gives_way_to_committed_work_that_waits_for_its_locks() {
    let (source, target, replicator) = follow("");
    // The two deletes take different rows at the source. At the target both find the same one.
    let mut open = open_large(&source, "delete from twins where ctid = '(0,1)'");
    target.until(WRITING, "t");
    source.script("delete from twins where ctid = '(0,2)'");
    replicator.wait();
    assert_same(&source, &target);
    open.run("commit");
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn immediate_gives_way_when_it_meets_a_lock_or_an_error() {
    let (source, target, replicator) = follow("");
    let mut user = target.session();
    user.run("begin; select from big where id = 0 for update");
    let mut open = open_large(&source, "update big set pad = 'new'");
    source.script("insert into small values (1)");
    replicator.wait();
    open.run("commit");
    user.run("commit");
    replicator.wait();
    assert_same(&source, &target);

    source.script("delete from big");
    replicator.wait();
    target.script("alter table big add constraint fussy check (id <> 777)");
    let mut open = open_large(&source, "select");
    source.script("insert into small values (2)");
    replicator.wait();
    open.run("delete from big where id = 777; rollback");
    source.script("insert into big values (1, 'after')");
    replicator.wait();
    target.script("alter table big drop constraint fussy");
    assert_same(&source, &target);
}

#[test]
fn a_table_held_while_a_transaction_is_open_gets_none_of_it() {
    let (source, target, replicator) = follow("");
    let mut open = open_large(&source, "insert into small values (1)");
    target.until(WRITING, "t");
    replicator.ok(&["hold", "big"]);
    open.run("commit");
    target.until("table small", "1");
    assert_eq!(target.number("select count(*) from big"), 1);
    replicator.ok(&["release", "big"]);
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn delayed_leaves_the_target_alone_until_the_commit() {
    let (source, target, replicator) = follow("commit = 'delayed'");
    let mut open = open_large(&source, "select");
    source.script("insert into small values (1)");
    replicator.wait();
    assert_eq!(target.value(WRITING), "f");
    open.run("commit");
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn sessions_go_at_their_own_pace_and_keep_related_tables_together() {
    let (source, target) = Postgres::pair(15);
    source.script(
        "create table slow (id int primary key); create table quick (id int primary key);
         create table slow_child (parent int references slow)",
    );
    let settings = "sessions = 2
        [subscriptions.all]
        source = 'source'
        table = { 'public.slow'.session = 1, 'public.quick'.session = 2 }";
    let replicator = Replicator::between(&source, &target, settings).following();
    let mut user = target.session();
    user.run("begin; lock table slow in share mode");
    for id in 1..=2 {
        source.rows(&format!(
            "insert into slow values ({id}); insert into slow_child values ({id}); insert into quick values ({id})"
        ));
        target.until("select max(id) from quick", &id.to_string());
    }
    assert_eq!(target.number("select count(*) from slow_child"), 0);
    replicator.kill();
    user.run("commit");
    replicator.once();
    assert_same(&source, &target);
}

#[test]
fn the_number_of_sessions_can_change_after_a_kill() {
    let (source, target) = Postgres::pair(18);
    Bank::create(&source);
    let replicator = Replicator::idle();
    Bank::while_busy(&source, |load| {
        for sessions in [3, 2, 1, 3, 1] {
            replicator.configure_between(&source, &target, &format!("sessions = {sessions}"));
            replicator.start();
            replicator.wait();
            // One session falls behind, so that the checkpoints differ at the kill.
            let mut user = target.session();
            user.run("begin; lock table history in share mode");
            load.advance(20);
            replicator.kill();
        }
    });
    replicator.once();
    assert_same(&source, &target);
}

#[test]
fn delay_keeps_changes_back_until_they_are_old_enough() {
    let (source, target) = Postgres::pair(15);
    source.script("create table t (n int primary key, at timestamptz default clock_timestamp())");
    let replicator = Replicator::between(&source, &target, "");
    replicator.once();

    replicator.configure_between(&source, &target, "delay = '1h'");
    replicator.start();
    source.commit_and_await_capture("insert into t values (1)");
    // With its only table held, the destination still has to stay behind.
    for command in ["hold", "release"] {
        replicator.ok(&[command, "t"]);
        replicator.run(&["wait", "--timeout", "1s"]).failed(1);
    }
    assert_eq!(target.number("select count(*) from t"), 0);
    replicator.stop();

    replicator.configure_between(&source, &target, "delay = '2s'");
    replicator.start();
    source.script("insert into t values (2)");
    target.until("select count(*) from t", "2");
    assert_eq!(target.value("select clock_timestamp() - max(at) >= '2s' from t"), "t");
}

#[test]
fn read_only_refuses_a_tables_owner_and_can_be_set_per_table() {
    let (source, target) = (Postgres::source(18), Postgres::start(18, &[]).database());
    source.script(
        "create table locked (id int primary key) partition by list (id); create table part partition of locked default;
         create table free (id int primary key); insert into locked values (1)",
    );
    let settings = "read_only = true\n[subscriptions.all]\nsource = 'source'\ntable.'public.free'.read_only = false";
    let replicator = Replicator::between(&source, &target, settings).following();
    source.script("create table later (id int primary key); insert into locked values (2)");
    replicator.wait();
    target.script("create role keeper login");
    for table in ["locked", "part", "free", "later"] {
        target.script(&format!("alter table {table} owner to keeper"));
    }
    let mut owner = target.session_as("keeper");
    for table in ["locked", "part"] {
        for write in ["insert into _ values (9)", "update _ set id = -id", "delete from _", "truncate _"] {
            let refusal = owner.try_run(&write.replace('_', table)).expect_err(&format!("{table} took: {write}"));
            assert!(refusal.contains("read"), "{refusal}");
        }
    }
    assert!(owner.try_run("insert into later values (1)").is_err());
    assert_eq!(owner.run("insert into free values (1); table locked order by id"), ["1", "2"]);

    replicator.stop();
    replicator.configure_between(&source, &target, "");
    replicator.once();
    owner.run("delete from locked");
}

#[test]
fn a_large_update_is_written_in_bands_of_another_index() {
    let (source, target) = Postgres::pair(18);
    source.script(
        "create table stock as select g as id, nullif(g * 7919 % 40000, 7) as rank from generate_series(1, 40000) g;
         alter table stock add primary key (id); create index on stock (rank)",
    );
    let replicator = Replicator::between(&source, &target, "commit = 'delayed'");
    replicator.once();
    source.script("update stock set rank = rank + 1");
    replicator.once();
    assert_same(&source, &target);
    let written = "select rank from stock order by ctid limit 15000";
    assert!(
        target.number(&format!("select percentile_disc(0.95) within group (order by rank) from ({written})")) < 25000
    );
}

#[test]
fn a_held_table_is_dropped_though_it_moved_to_a_session_that_was_past_its_drop() {
    let (source, target) = Postgres::pair(18);
    source.script("create table a (id int primary key); create table b (like a); create table c (like a); create table d (like a)");
    source.script("insert into d values (1)");
    let replicator = Replicator::between(&source, &target, "sessions = 2").following();
    replicator.ok(&["hold", "b"]);
    // The second session has `b` and `d`, and is kept from the drop.
    let mut user = target.session();
    user.run("begin; lock d");
    source.script("delete from d; drop table b; insert into a values (1)");
    target.until("table a", "1");
    replicator.kill();
    drop(user);

    replicator.configure_between(&source, &target, "sessions = 1");
    replicator.start();
    replicator.until_state("b", "held");
    replicator.ok(&["recopy", "b"]);
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn a_new_cascade_brings_its_tables_into_one_session() {
    let (source, target) = (Mysql::source(Flavor::Mariadb), Mysql::target(Flavor::Mariadb));
    source.script(
        "create table a (id int primary key); create table b (id int primary key);
         insert into a values (1), (2), (3); insert into b values (1), (2), (3)",
    );
    let replicator = Replicator::between(&source, &target, "sessions = 2").following();
    for (id, link) in [
        (1, "create table c (id int, foreign key (id) references b (id) on delete cascade) select * from b"),
        (2, "alter table a add foreign key (id) references b (id) on delete cascade"),
    ] {
        source.script(&format!("delete from a where id = 1; {link}"));
        replicator.wait();
        source.script(&format!("delete from b where id = {id}"));
        replicator.wait();
        assert_same(&source, &target);
    }
}

#[test]
fn a_cascade_that_comes_with_a_copy_brings_its_tables_into_one_session() {
    let (source, target) = (Mysql::source(Flavor::Mariadb), Mysql::target(Flavor::Mariadb));
    source.script(
        "create table a (id int primary key); create table b (id int primary key);
         insert into a values (1), (2); insert into b values (1), (2)",
    );
    let replicator = Replicator::between(&source, &target, "sessions = 2").following();
    replicator.ok(&["hold", "a"]);
    source.script("alter table a add foreign key (id) references b (id) on delete cascade");
    replicator.try_wait().failed(1).says("is held");
    replicator.ok(&["recopy", "a"]);
    replicator.wait();
    source.script("delete from b where id = 1");
    replicator.wait();
    assert_same(&source, &target);
}
