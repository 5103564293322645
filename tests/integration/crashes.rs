//! A killed first copy, and copies that compete.
//! Faults at any moment are in `torture`.

use std::time::Duration;

use crate::lab::*;

#[test]
fn a_killed_first_copy_keeps_its_finished_tables() {
    let (source, target) = Postgres::pair(18);
    for table in ["early", "stuck"] {
        source.script(&format!(
            "create table {table} (id int primary key, n int); insert into {table} select generate_series(1, 500), 0"
        ));
    }
    target.script("create table stuck (id int primary key, n int)");
    let mut blocker = target.session();
    blocker.run("begin; lock table stuck in share mode");
    let replicator = Replicator::sync(&source, &target);
    replicator.start();
    replicator.until_state("early", "active");
    assert_eq!(replicator.table("stuck")["state"], "copying");
    replicator.kill();
    blocker.run("commit");

    let finished = target.versions();
    source.script("update early set n = 1 where id <= 100; update stuck set n = 1 where id <= 100");
    replicator.once();
    assert_same(&source, &target);
    assert_eq!(target.untouched_since(&finished).len(), 400);
}

#[test]
fn a_first_copy_under_load_survives_kills_at_any_moment() {
    let (source, target) = (Postgres::source(18), Postgres::forgetful().database());
    Bank::create(&source);
    source.script(
        "create table parent (id int primary key, pad text unique);
         create table child (parent int references parent, pad text);
         create index on child (parent);
         create view family as select id, child.pad from parent join child on parent = id;
         insert into parent select g, md5(g::text) from generate_series(1, 20000) g;
         insert into child table parent",
    );
    let replicator = Replicator::sync(&source, &target).with_arguments(&["--once"]);
    Bank::while_busy(&source, |_| {
        // Each try lives a little longer than the last, until one ends by itself.
        for round in 1.. {
            let mut attempt = Process::start(&mut replicator.job());
            std::thread::sleep(Duration::from_secs_f64(0.02 * 1.2_f64.powi(round)));
            if !attempt.is_running() {
                attempt.finish().ok();
                break;
            }
            assert!(round < 45, "it never finished:\n{}", attempt.stderr());
            drop(attempt);
            if round % 4 == 0 {
                target.server.crash();
                target.server.boot();
            }
        }
    });
    target.server.crash();
    target.server.boot();
    Process::run(&mut replicator.job(), "").ok();
    assert_same(&source, &target);
    assert_same_schema(&source, &target);
}

#[test]
fn a_target_table_that_a_crash_would_empty_is_refused() {
    let (source, target) = Postgres::pair(18);
    source.script("create table t (id int primary key); insert into t values (1)");
    target.script("create unlogged table t (id int primary key)");
    let replicator = Replicator::sync(&source, &target);
    replicator.try_once().failed(1).says("ALTER TABLE public.t SET LOGGED");
    target.script("alter table t set logged");
    replicator.once();
    assert_same(&source, &target);
}

/// The first is stopped where it has found the table empty, and has yet to fill it.
fn assert_second_copy_is_refused(target: &dyn Database) {
    let [first, second] = [1, 2].map(|id| {
        let source = Sqlite::database();
        source.script(&format!("create table t (id integer primary key); insert into t values ({id})"));
        (Replicator::sync(&source, target), source)
    });
    Process::run(first.0.job().arg("--once").env("AFTERIMAGE_FAILPOINT", "copy-begun:1"), "");
    second.0.try_once().failed(1);
    first.0.once();
    assert_same(&first.1, target);
    assert!(second.0.table("t")["state"] != "active");
}

#[test]
fn two_replications_do_not_both_copy_into_one_empty_table() {
    assert_second_copy_is_refused(&Postgres::target(18));
    assert_second_copy_is_refused(&Mysql::target(Flavor::Mariadb));
    assert_second_copy_is_refused(&Sqlite::database());
}
