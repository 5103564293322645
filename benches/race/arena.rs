//! Two PostgreSQL servers, and the replicators that follow one into the other.

use std::cell::RefCell;
use std::time::Duration;

use crate::lab::*;
use crate::usage::{ended_cpu_seconds, server_cpu_seconds};
use crate::{Options, seconds};

/// Undoes the lab's shortcuts, and keeps checkpoints and vacuums from falling in one contender's turn.
const SETTINGS: &[(&str, &str)] = &[
    ("fsync", "on"),
    ("jit", "on"),
    ("logical_decoding_work_mem", "64MB"),
    ("shared_buffers", "2GB"),
    ("max_wal_size", "16GB"),
    ("checkpoint_timeout", "1h"),
    ("autovacuum", "off"),
];

pub struct Arena {
    pub source: PgDatabase,
    pub targets: Postgres,
}

impl Arena {
    /// The source starts with one table, `marker`, whose row shows how far a target has come.
    pub fn new(options: &Options) -> Arena {
        let [sources, targets] = [(); 2].map(|()| Postgres::start(options.postgres, SETTINGS));
        let source = sources.database();
        source.script("create table marker (n int primary key); insert into marker values (0)");
        Arena { source, targets }
    }

    /// pgbench's tables, at 100,000 accounts a unit.
    pub fn create_accounts(&self, units: u64) {
        self.source.pgbench(&["--initialize", "--quiet", &format!("--scale={units}")]);
    }

    /// `t1` and on, with 20 rows each.
    pub fn create_small_tables(&self, count: u64) {
        self.source.script(&format!(
            "set synchronous_commit = off;
             do $$ begin for n in 1..{count} loop
                 execute format('create table t%s (id int primary key, name text not null);
                                 insert into t%1$s select g, md5(g::text) from generate_series(1, 20) g', n);
                 commit;
             end loop; end $$;
             analyze pg_class, pg_attribute, pg_depend, pg_index, pg_constraint, pg_type"
        ));
    }

    /// Runs a pgbench script, or its own if that is empty, without waiting for the disk.
    pub fn transact(&self, transactions: u64, script: &str) {
        let mut pgbench = self.source.client("pgbench");
        pgbench.env("PGOPTIONS", "-c synchronous_commit=off").args(["--no-vacuum", "--protocol=prepared"]);
        pgbench.args(["--client=2", "--jobs=2", &format!("--transactions={}", transactions.div_ceil(2))]);
        if !script.is_empty() {
            pgbench.arg("--file=-");
        }
        Process::run(&mut pgbench, script).ok();
    }

    /// Commits a new marker, and gives the query that finds it.
    pub fn mark(&self) -> String {
        format!("select from marker where n = {}", self.source.value("update marker set n = n + 1 returning n"))
    }

    pub fn checkpoint(&self) {
        self.source.script("checkpoint");
        self.targets.admin().run("checkpoint");
    }

    /// Compares each table's row count and a digest of its rows, inside the servers.
    pub fn assert_equal(&self, target: &PgDatabase, except: Option<&str>) {
        let (mut source, mut target) = (self.source.session(), target.session());
        for table in self.source.tables().iter().filter(|table| Some(table.as_str()) != except) {
            let digest = format!("select count(*), sum(hashtextextended(whole::text, 0)) from {table} whole");
            let (expected, found) = std::thread::scope(|scope| {
                let expected = scope.spawn(|| source.run(&digest));
                let found = target.run(&digest);
                (expected.join().unwrap(), found)
            });
            assert_eq!(expected, found, "{table} differs");
        }
    }

    /// The product with these destination settings, stopped after its first copy.
    pub fn product(&self, settings: &str) -> Product<'_> {
        let target = self.targets.database();
        self.following(Replicator::between(&self.source, &target, settings), target)
    }

    pub fn following(&self, replicator: Replicator, target: PgDatabase) -> Product<'_> {
        replicator.once();
        target.script("vacuum analyze");
        Product { replicator, target, arena: self, loads: RefCell::default() }
    }

    /// Built-in replication, stopped after its first copy.
    pub fn built_in(&self) -> BuiltIn<'_> {
        let built_in = BuiltIn::copy(self, self.targets.database());
        built_in.stop();
        built_in.target.script("vacuum analyze");
        built_in
    }
}

/// Polls closely enough to time what it waits for.
pub fn until_found(session: &mut dyn Session, query: &str, pause: Duration) {
    assert!(poll(|_| pause, || !session.run(query).is_empty()), "gave up waiting for: {query}");
}

pub const GLANCE: Duration = Duration::from_millis(10);

pub trait Follower {
    fn target(&self) -> &PgDatabase;

    /// Starts following, and returns once it has caught up.
    fn start(&self);

    fn stop(&self);
}

pub struct Product<'a> {
    pub replicator: Replicator,
    pub target: PgDatabase,
    arena: &'a Arena,
    /// For each catch-up, its time, and the seconds of CPU that the source, the target and the product spent in it.
    loads: RefCell<Vec<(f64, [f64; 3])>>,
}

impl Product<'_> {
    /// The time to apply the backlog, including start-up and shutdown.
    pub fn catch_up(&self) -> f64 {
        self.arena.checkpoint();
        let (source, target) = (&self.arena.source.server, &self.arena.targets);
        let used = || [server_cpu_seconds(source), server_cpu_seconds(target), ended_cpu_seconds()];
        let (before, time, after) = (used(), seconds(|| self.replicator.once()), used());
        self.loads.borrow_mut().push((time, std::array::from_fn(|at| after[at] - before[at])));
        self.arena.assert_equal(&self.target, None);
        time
    }

    /// For the median catch-up. No replicator that asks the same of the servers can go below their share.
    pub fn report_load(&self) {
        let mut loads = self.loads.take();
        loads.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (_, [source, target, own]) = loads[loads.len() / 2];
        println!(
            "    {:<20}{source:>9.2} s at the source, {target:.2} s at the target, {own:.2} s its own",
            "CPU in its turn"
        );
    }
}

impl Follower for Product<'_> {
    fn target(&self) -> &PgDatabase {
        &self.target
    }

    fn start(&self) {
        self.replicator.start();
        self.replicator.wait();
    }

    fn stop(&self) {
        self.replicator.stop();
    }
}

/// A subscription in binary format, which is its faster one.
pub struct BuiltIn<'a> {
    pub target: PgDatabase,
    arena: &'a Arena,
}

impl<'a> BuiltIn<'a> {
    /// Brings the schema over with pg_dump, subscribes, and waits for the rows.
    pub fn copy(arena: &'a Arena, target: PgDatabase) -> BuiltIn<'a> {
        let mut dump = arena.source.client("pg_dump");
        let schema = Process::run(dump.args(["--schema-only", "--table=public.*"]), "").ok();
        target.script(&schema);
        arena.source.script("create publication peer for tables in schema public");
        let url = arena.source.url();
        target.script(&format!("create subscription peer connection '{url}' publication peer with (binary)"));
        let copied = "select where not exists (select from pg_subscription_rel where srsubstate not in ('s', 'r'))";
        until_found(&mut *target.session(), copied, GLANCE);
        BuiltIn { target, arena }
    }

    /// The time until the backlog is visible.
    pub fn catch_up(&self) -> f64 {
        self.arena.checkpoint();
        let time = seconds(|| self.start());
        self.stop();
        self.arena.assert_equal(&self.target, None);
        time
    }

    pub fn remove(self) -> PgDatabase {
        self.target.script("drop subscription peer");
        self.arena.source.script("drop publication peer");
        self.target
    }
}

impl Follower for BuiltIn<'_> {
    fn target(&self) -> &PgDatabase {
        &self.target
    }

    fn start(&self) {
        let (marker, mut session) = (self.arena.mark(), self.target.session());
        session.run("alter subscription peer enable");
        until_found(&mut *session, &marker, GLANCE);
    }

    /// Waits for the slot to move first, or the next turn would decode this one's work again.
    fn stop(&self) {
        let source = &self.arena.source;
        let end = source.value("select pg_logical_emit_message(true, 'race', '')");
        self.target.script("checkpoint");
        let slot = |test: &str| format!("select {test} from pg_replication_slots where slot_name = 'peer'");
        source.until(&slot(&format!("confirmed_flush_lsn >= '{end}'")), "t");
        self.target.script("alter subscription peer disable");
        source.until(&slot("active"), "f");
    }
}
