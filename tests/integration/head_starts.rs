//! A second connection starts on the next batch while one is written. A user's lock keeps that one waiting here.

use crate::lab::*;

/// The sessions that have written to `item` and not committed.
const WRITERS: &str = "from pg_stat_activity join pg_locks using (pid)
    where datname = current_database() and relation = 'item'::regclass and mode = 'RowExclusiveLock'";

/// Enough for a head start. It shares the rows from 901 to 1100 with the batch before.
const LATER: &str = "update item set n = n + 10, pad = repeat('y', 1000) where id > 900";

struct Stalled {
    source: PgDatabase,
    target: PgDatabase,
    replicator: Replicator,
    user: Box<dyn Session>,
}

/// Has apply wait at row 1, in a batch that updates the rows through 1100 and then does `more`.
fn stall(at_target: &str, more: &str) -> Stalled {
    let (source, target) = Postgres::pair(18);
    source.script(
        "create table item (id int primary key, n int, code int unique, pad text); create table other (n int);
         insert into item select g, 0, g from generate_series(0, 7000) g",
    );
    let replicator = Replicator::between(&source, &target, "commit = 'delayed'").following();
    target.script(at_target);
    let mut user = target.session();
    user.run("begin; select from item where id = 1 for update");
    source.script(&format!("begin; update item set n = 1 where id between 1 and 1100; {more}; commit"));
    target.until(&format!("select count(*) {WRITERS} and wait_event_type = 'Lock'"), "1");
    Stalled { source, target, replicator, user }
}

impl Stalled {
    /// Commits `LATER` and `more`, and gives the transaction of the head start once that is in this state.
    fn head_start(&self, more: &str, state: &str) -> String {
        let earlier = self.target.value(&format!("select pid {WRITERS}"));
        self.source.script(&format!("begin; {LATER}; {more}; commit"));
        let second = format!("{WRITERS} and pid <> {earlier} and {state}");
        let mut found = Vec::new();
        self.replicator.until("a head start", || {
            found = self.target.rows(&format!("select backend_xid {second} and backend_xid is not null"));
            !found.is_empty()
        });
        found.remove(0)
    }

    fn written(&self, more: &str) -> String {
        self.head_start(more, "query like '%pg_blocking_pids%'")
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
    assert_eq!(target.rows("select distinct xmin::text from item where id > 900 or id < 0"), [early.as_str()]);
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
    stalled.source.script(&format!("begin; {LATER}; insert into other values (1); commit"));
    // The miss leaves the second connection open, with nothing of its work.
    let rolled_back = "select count(*) from pg_stat_activity where datname = current_database() and query = 'ROLLBACK'";
    stalled.target.until(rolled_back, "1");
    stalled.user.run("rollback");
    stalled.replicator.until_state("item", "held-error");
    stalled.target.until("table other", "1");
    assert_eq!(stalled.target.value("select sum(n), count(pad) from item"), "1100|0");
}

#[test]
fn it_is_undone_with_a_batch_that_it_waits_for() {
    let earlier = "delete from item where id = 0; insert into other values (1)";
    let mut stalled = stall("delete from item where id = 500", earlier);
    stalled.head_start("update item set code = 0 where id = 5000", "wait_event_type = 'Lock'");
    stalled.user.run("rollback");
    stalled.replicator.until_state("item", "held-error");
    stalled.target.until("table other", "1");
    assert_eq!(stalled.target.value("select min(id), sum(n), count(pad) from item"), "0|0|0");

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
