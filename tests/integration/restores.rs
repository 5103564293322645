//! A target or a source that goes back to a backup, with or without our connection to it being lost.

use std::path::Path;

use crate::lab::*;

/// Keeps nothing in the log for longer than correctness demands.
const BRIEF_LOG: &str = "[log]\nsegment_size = '64KiB'\nkeep = '0s'";

/// Replicates, goes on for many segments, and then puts the target back to an earlier backup.
fn restore_target(log_settings: &str) -> (PgDatabase, PgDatabase, Replicator) {
    let (source, target) = (Postgres::source(15), Postgres::start(15, &[]).database());
    source.script("create table visit (n int, pad text); insert into visit values (0, '')");
    let replicator = Replicator::between(&source, &target, log_settings);
    replicator.once();
    let backup = target.server.backup();
    for _ in 0..4 {
        source.script("insert into visit select g, md5(g::text) from generate_series(1, 4000) g");
        replicator.once();
    }
    target.server.restore(&backup);
    source.script("insert into visit values (-1, 'after the restore')");
    (source, target, replicator)
}

#[test]
fn a_restored_target_catches_up_from_the_log() {
    let (source, target, replicator) = restore_target("[log]\nsegment_size = '64KiB'");
    let restored = target.versions();
    replicator.once();
    assert_same(&source, &target);
    assert_eq!(target.untouched_since(&restored).len(), 1);
}

#[test]
fn a_target_restored_to_before_the_log_asks_for_a_recopy() {
    let (source, target, replicator) = restore_target(BRIEF_LOG);
    replicator.try_once().failed(1).says("recopy");
    assert_eq!(target.number("select count(*) from visit"), 1, "it went on across the gap");
    replicator.start();
    replicator.until_state("visit", "needs-recopy");
    replicator.ok(&["recopy", "visit"]);
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn a_source_and_a_state_folder_restored_together_are_refused() {
    let (source, target) = (Sqlite::database(), Sqlite::database());
    source.script("create table visit (id integer primary key, history text)");
    let (replicator, backup) = (Replicator::sync(&source, &target), scratch());
    let copy = |from: &Path, to: &Path| drop(Process::run(isolated("/bin/cp").arg("-aT").args([from, to]), "").ok());
    let write = |history: &str, rows| {
        (0..rows).for_each(|_| source.script(&format!("insert into visit (history) values ('{history}')")))
    };
    replicator.once();
    let host =
        [(source.path(), backup.path().join("source")), (replicator.state_folder(), backup.path().join("state"))];
    host.iter().for_each(|(live, saved)| copy(live, saved));
    write("lost", 10);
    replicator.once();
    // The new history ends before the checkpoint, at it, and beyond it.
    for rows in [1, 10, 20] {
        std::fs::remove_dir_all(replicator.state_folder()).unwrap();
        host.iter().for_each(|(live, saved)| copy(saved, live));
        write("new", rows);
        replicator.try_once().failed(1).says("restored from a backup").says("teardown");
        assert_eq!(target.number("select count(*) from visit where history = 'lost'"), 10);
        assert_eq!(target.number("select count(*) from visit"), 10);
    }
}

#[test]
fn a_target_restored_while_it_is_followed_catches_up() {
    let (source, target) = (Postgres::source(15), Postgres::start(15, &[]).database());
    Bank::create(&source);
    let replicator = Replicator::sync(&source, &target).following();
    Bank::while_busy(&source, |load| {
        let backup = target.server.backup();
        load.advance(20);
        replicator.wait();
        target.server.restore(&backup);
    });
    replicator.wait();
    assert_same(&source, &target);
}

/// An SQLite source's position moves only with a change, and not with a wait.
fn follow_an_idle_source(target: &dyn Database) -> (SqliteDatabase, Replicator) {
    let source = Sqlite::database();
    source.script("create table visit (id integer primary key); insert into visit values (1)");
    let replicator = Replicator::between(&source, target, "").following();
    (source, replicator)
}

#[track_caller]
fn assert_waits_for_resume(replicator: &Replicator) {
    replicator.until_it_answers();
    let wait = || replicator.run(&["wait", "--timeout=300ms"]).failed(1);
    replicator.until("a wait to name the pause", || wait().stderr.contains("afterimage resume target"));
}

/// `back_up` gives what restores the target, and leaves its connections open.
fn restore_in_use<R: FnOnce()>(target: &dyn Database, back_up: impl Fn() -> R) {
    let (source, replicator) = follow_an_idle_source(target);
    let rows = || target.number("select count(*) from visit");
    let back_up_before = |id: u32| {
        replicator.wait();
        let restore = back_up();
        source.script(&format!("insert into visit values ({id})"));
        replicator.wait();
        restore
    };

    back_up_before(2)();
    source.script("insert into visit values (3)");
    replicator.until_log("afterimage resume target");
    assert_eq!(rows(), 1, "something was applied, though more of the backup might have been on its way");
    replicator.ok(&["resume", "target"]);
    replicator.wait();
    assert_eq!(rows(), 3);

    back_up_before(4)();
    assert_waits_for_resume(&replicator);
    replicator.ok(&["resume", "target"]);
    replicator.wait();
    assert_eq!(rows(), 4);

    let restore = back_up_before(5);
    replicator.ok(&["pause", "target"]);
    restore();
    assert_eq!(rows(), 4);
    assert_waits_for_resume(&replicator);
    replicator.ok(&["resume", "target"]);
    target.until("select count(*) from visit", "5");

    // The backup then has the position of the last commit, and not its rows.
    replicator.ok(&["hold", "visit"]);
    source.script("insert into visit values (6)");
    replicator.try_wait().failed(1).says("visit is held");
    let restore = back_up();
    replicator.ok(&["release", "visit"]);
    replicator.wait();
    restore();
    assert_waits_for_resume(&replicator);
}

#[test]
fn a_dump_that_is_loaded_into_postgres_is_noticed() {
    let target = &Postgres::target(18);
    restore_in_use(target, || {
        let dump = Process::run(target.client("pg_dump").arg("--clean"), "").ok();
        move || drop(Process::run(target.client("psql").args(["-X", "--set=ON_ERROR_STOP=1"]), &dump).ok())
    });
}

#[test]
fn nothing_is_written_into_a_dump_that_is_half_loaded() {
    let target = Postgres::target(18);
    let (source, replicator) = follow_an_idle_source(&target);
    let dump = |options: &[&str]| Process::run(target.client("pg_dump").args(options), "").ok();
    let (rows, keys) = (dump(&["--clean", "--section=pre-data", "--section=data"]), dump(&["--section=post-data"]));
    source.script("insert into visit values (2)");
    replicator.wait();
    let load = |sql: &str| drop(Process::run(target.client("psql").args(["-X", "--set=ON_ERROR_STOP=1"]), sql).ok());
    load(&rows);
    assert_waits_for_resume(&replicator);
    replicator.kill();
    replicator.start();
    assert_waits_for_resume(&replicator);
    load(&keys);
    replicator.ok(&["resume", "target"]);
    replicator.wait();
    assert_same(&source, &target);
}

#[test]
fn a_dump_that_is_loaded_into_mysql_is_noticed() {
    for flavor in [Flavor::Mariadb, Flavor::Mysql8] {
        let target = &Mysql::target(flavor);
        restore_in_use(target, || {
            let dump = Process::run(&mut target.tool("mysqldump", "mariadb-dump"), "").ok();
            move || drop(Process::run(&mut target.tool("mysql", "mariadb"), &dump).ok())
        });
    }
}

fn sqlite_backup(database: &SqliteDatabase) -> SqliteDatabase {
    let backup = Sqlite::database();
    database.script(&format!("vacuum into '{}'", backup.path().display()));
    backup
}

#[test]
fn an_sqlite_file_that_is_written_over_is_noticed() {
    let target = &Sqlite::database();
    restore_in_use(target, || {
        let backup = sqlite_backup(target);
        let tables = target.rows("select name from sqlite_schema where type = 'table' and name not like 'sqlite%'");
        let refill = |table| format!("delete from main.{table}; insert into main.{table} select * from old.{table};");
        let refills: String = tables.iter().map(refill).collect();
        move || {
            target.script(&format!("attach '{}' as old; begin immediate; {refills} commit", backup.path().display()))
        }
    });
}

#[test]
fn an_sqlite_file_that_is_replaced_is_noticed() {
    let target = Sqlite::database();
    let (source, replicator) = follow_an_idle_source(&target);
    source.script("create table earlier (n integer)");
    replicator.wait();
    let backup = sqlite_backup(&target);
    source.script("insert into earlier values (1)");
    replicator.wait();
    // The WAL that is left has the latest checkpoint, and not that row.
    target.rows("pragma wal_checkpoint(truncate)");
    source.script("insert into visit values (2)");
    replicator.wait();
    std::fs::rename(backup.path(), target.path()).unwrap();
    replicator.wait();
    assert_eq!(target.value("select (select count(*) from earlier), count(*) from visit"), "1|2");
}

#[test]
fn a_wait_does_not_take_a_source_that_went_back_for_applied() {
    let (source, target) = (Mysql::start(Flavor::Mariadb, &[]).database(), Sqlite::database());
    source.script("create table visit (id int primary key); flush logs; insert into visit values (1)");
    // A second source keeps the process running.
    let (other, folder) = (Tree::empty(), Tree::empty());
    let (from, to) = (other.url(), folder.url());
    let more = format!(
        "[sources.files]\nurl = {from:?}\n[destinations.copy]\nurl = {to:?}\n\
         [subscriptions.rows]\nsource = 'source'\ndestinations = ['target']\n\
         [subscriptions.files]\nsource = 'files'\ndestinations = ['copy']"
    );
    let replicator = Replicator::between(&source, &target, &more).following();
    source.script("reset master; insert into visit values (2)");
    replicator.run(&["wait", "--timeout=3s"]).failed(1);
}

#[test]
fn a_target_that_is_restored_while_nothing_happens_catches_up() {
    let target = Postgres::start(18, &[]).database();
    let (source, replicator) = follow_an_idle_source(&target);
    let backup = target.server.backup();
    source.script("insert into visit values (2)");
    replicator.wait();
    target.server.restore(&backup);
    target.until("select count(*) from visit", "2");
}
