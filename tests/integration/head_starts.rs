//! A second connection starts on the next batch while one is written. A user's lock keeps that one waiting here.

use rustix::process::Signal;

use crate::lab::*;

/// The sessions that have written to `item` and not committed.
const WRITERS: &str = "from pg_stat_activity join pg_locks using (pid)
    where datname = current_database() and relation = 'item'::regclass and mode = 'RowExclusiveLock'";

/// Enough for a head start. It shares the rows from 901 to 1100 with the batch before.
const LATER: &str = "update item set n = n + 10, pad = repeat('y', 1000) where id between 901 and 7000";

struct Stalled {
    source: PgDatabase,
    target: PgDatabase,
    replicator: Replicator,
    user: Box<dyn Session>,
}

fn stall(at_target: &str, more: &str) -> Stalled {
    let target = Postgres::target(18);
    stall_in(&target.url(), target, |target| target.script(at_target), more)
}

/// Has apply commit row 7001, and then wait at row 1, in a batch that updates the rows through 1100 and does `more`.
/// `url` leads to `target`, and `before` is done once that has the first copy.
fn stall_in(url: &str, target: PgDatabase, before: impl FnOnce(&PgDatabase), more: &str) -> Stalled {
    let source = Postgres::source(18);
    source.script(
        "create table item (id int primary key, n int, code int unique, pad text); create table other (n int);
         insert into item select g, 0, g from generate_series(0, 7000) g",
    );
    let replicator = Replicator::configured(&Replicator::config(&source.url(), url, "commit = 'delayed'")).following();
    before(&target);
    source.script("insert into item values (7001, 0)");
    target.until("select count(*) from item where id = 7001", "1");
    let mut user = target.session();
    user.run("begin; select from item where id = 1 for update");
    source.script(&format!("begin; update item set n = 1 where id between 1 and 1100; {more}; commit"));
    target.until(&format!("select count(*) {WRITERS} and wait_event_type = 'Lock'"), "1");
    Stalled { source, target, replicator, user }
}

impl Stalled {
    /// Commits `LATER` and `more`, and gives the transaction of the head start once that has done its part.
    fn written(&self, more: &str) -> String {
        self.source.script(&format!("begin; {LATER}; {more}; commit"));
        let done = format!("{WRITERS} and query like '%pg_blocking_pids%'");
        self.target.until(&format!("select count(*) {done}"), "1");
        self.target.value(&format!("select backend_xid {done}"))
    }

    /// Commits `LATER`, and waits until a head start on it has been made and undone.
    fn given_way(&self) {
        self.source.script(&format!("begin; {LATER}; insert into other values (1); commit"));
        let patient_again = "datname = current_database() and query = $$SET lock_timeout = '0'$$";
        self.target.until(&format!("select count(*) from pg_stat_activity where {patient_again}"), "1");
    }

    fn ends_the_same(mut self) -> PgDatabase {
        self.user.run("rollback");
        self.replicator.wait();
        assert_same(&self.source, &self.target);
        assert!(!self.replicator.log().contains("WARN"), "{}", self.replicator.log());
        self.target
    }
}

#[test]
fn it_commits_after_the_batch_before_with_the_rows_that_had_to_wait() {
    let stalled = stall("select", "insert into other values (1); insert into item values (-1, 0)");
    let early =
        stalled.written("update item set n = 5 where id = -1; insert into item values (-2, 0); delete from other");
    assert_eq!(stalled.target.number("select sum(n) from item"), 0);
    let target = stalled.ends_the_same();
    assert_eq!(
        target.rows("select distinct xmin::text from item where id between 901 and 7000 or id < 0"),
        [early.as_str()]
    );
    assert_ne!(target.value("select distinct xmin::text from item where id between 1 and 900"), early);
}

#[test]
fn a_table_that_is_written_in_order_waits_whole() {
    let stalled = stall("select", "insert into other values (1)");
    stalled.source.script(&format!(
        "begin; {LATER}; update item set id = -1 where id = 7000; update item set id = 7000 where id = 6999;
         insert into other select generate_series(1, 10); commit"
    ));
    let writers = WRITERS.replace("'item'", "'other'");
    stalled.target.until(&format!("select count(*) {writers} and query like '%pg_blocking_pids%'"), "1");
    assert_eq!(stalled.target.number(&format!("select count(*) {WRITERS}")), 1);
    stalled.ends_the_same();
}

#[test]
fn it_gives_way_when_the_batch_before_waits_for_it() {
    let stalled = stall("select", "update item set code = -1 where id = 1000");
    let early = stalled.written("update item set code = -2 where id = 1000; update item set code = -1 where id = 5000");
    assert_ne!(stalled.ends_the_same().value("select xmin::text from item where id = 5000"), early);
}

#[test]
fn it_gives_way_to_a_user_who_waits_for_it() {
    let stalled = stall("select", "insert into other values (1)");
    stalled.written("insert into other values (2)");
    stalled.target.rows("select from item where id = 5000 for update");
    stalled.ends_the_same();
}

#[test]
fn its_own_conflict_holds_the_table_after_the_batch_before() {
    let mut stalled = stall("delete from item where id = 5000", "select");
    stalled.given_way();
    stalled.user.run("rollback");
    stalled.replicator.until_state("item", "held-error");
    stalled.target.until("table other", "1");
    assert_eq!(stalled.target.value("select sum(n), count(pad) from item"), "1100|0");
}

#[test]
fn it_gives_way_when_it_meets_a_lock() {
    let mut stalled = stall("select", "select");
    stalled.user.run("select from item where id = 5000 for update");
    stalled.given_way();
    stalled.ends_the_same();
}

#[test]
fn it_is_undone_when_the_batch_before_fails() {
    let mut stalled = stall("delete from item where id = 500", "insert into other values (1)");
    stalled.written("select");
    stalled.user.run("rollback");
    stalled.replicator.until_state("item", "held-error");
    stalled.target.until("table other", "1");
    assert_eq!(stalled.target.value("select sum(n), count(pad) from item"), "0|0");

    stalled.target.script("insert into item values (500, 0, 500)");
    stalled.replicator.ok(&["release", "item"]);
    stalled.replicator.wait();
    assert_same(&stalled.source, &stalled.target);
}

#[test]
fn a_kill_leaves_nothing_of_it() {
    let stalled = stall("select", "insert into other values (1)");
    stalled.written("insert into other values (2)");
    stalled.replicator.kill();
    assert_eq!(stalled.target.number("select count(*) from other"), 0);
    stalled.replicator.start();
    stalled.ends_the_same();
}

#[test]
fn the_loss_of_its_connection_loses_nothing() {
    let mut stalled = stall("select", "insert into other values (1)");
    let early = stalled.written("insert into other values (2)");
    stalled.target.rows(&format!("select pg_terminate_backend(pid) {WRITERS} and backend_xid = '{early}'"));
    stalled.user.run("rollback");
    stalled.replicator.wait();
    assert_same(&stalled.source, &stalled.target);
}

#[test]
fn a_target_that_comes_back_without_its_last_commit_gets_that_again() {
    let (target, mut backup) = (Postgres::start(18, &[]).database(), None);
    let stalled = stall_in(&target.url(), target, |target| backup = Some(target.server.backup()), "select");
    stalled.written("select");
    let Stalled { source, target, replicator, .. } = &stalled;
    // It then hears of the crash only when the server is back.
    replicator.signal(Signal::STOP);
    target.server.restore(&backup.unwrap());
    replicator.signal(Signal::CONT);
    replicator.wait();
    assert_same(source, target);
}

#[test]
fn it_does_not_commit_on_a_server_that_lacks_the_batch_before() {
    let (target, mut promoted) = (Postgres::start(18, &[]).database(), None);
    let proxy = Proxy::to(target.server.port());
    let promote = |target: &PgDatabase| promoted.insert(target.server.standby()).promote();
    let mut stalled = stall_in(&target.url_via(&proxy), target, promote, "select");
    let promoted = promoted.unwrap();
    proxy.redirect(promoted.port());
    stalled.source.script(LATER);
    let other = stalled.target.on(&promoted);
    other.until(&format!("select count(*) {WRITERS} and query like '%pg_blocking_pids%'"), "1");
    proxy.redirect(stalled.target.server.port());
    stalled.user.run("rollback");
    stalled.replicator.until_log("afterimage resume target");
    stalled.replicator.ok(&["resume", "target"]);
    stalled.replicator.wait();
    assert_same(&stalled.source, &stalled.target);
    assert_eq!(other.number("select count(pad) from item"), 0);
}
