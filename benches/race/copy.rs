//! Reading whole PostgreSQL tables: the first copy, `verify` and `cutover`.

use crate::arena::{Arena, BuiltIn, Follower};
use crate::lab::*;
use crate::{Options, seconds};

fn indexed_accounts(options: &Options) -> (Arena, u64) {
    let (arena, units) = (Arena::new(options), options.scaled(30));
    arena.create_accounts(units);
    arena.source.script("create index on pgbench_accounts (bid, abalance)");
    (arena, units * 100_000)
}

fn empty_target(arena: &Arena) -> PgDatabase {
    let target = arena.targets.database();
    arena.checkpoint();
    target
}

fn by_product(arena: &Arena) -> f64 {
    let target = empty_target(arena);
    let replicator = Replicator::sync(&arena.source, &target);
    let time = seconds(|| replicator.once());
    arena.assert_equal(&target, None);
    replicator.ok(&["teardown"]);
    time
}

fn by_subscription(arena: &Arena) -> f64 {
    let (target, mut subscription) = (empty_target(arena), None);
    let time = seconds(|| subscription = Some(BuiltIn::copy(arena, target)));
    arena.assert_equal(&subscription.unwrap().remove(), None);
    time
}

fn by_dump(arena: &Arena) -> f64 {
    let (target, folder) = (empty_target(arena), scratch());
    let (mut dump, mut restore) = (arena.source.client("pg_dump"), target.client("pg_restore"));
    dump.args(["--format=directory", "--compress=0", "--jobs=2", "--no-sync", "--file"]).arg(folder.path());
    restore.args(["--jobs=2", "--dbname", &target.name]).arg(folder.path());
    let time = seconds(|| {
        Process::run(&mut dump, "").ok();
        Process::run(&mut restore, "").ok();
    });
    arena.assert_equal(&target, None);
    time
}

pub fn copy(options: &Options) {
    let (arena, rows) = indexed_accounts(options);
    options.compare(
        &format!("copy the schema, {rows} rows and two indexes"),
        "s",
        || {},
        &[
            ("built-in", &|| by_subscription(&arena)),
            ("pg_dump, pg_restore", &|| by_dump(&arena)),
            ("afterimage", &|| by_product(&arena)),
        ],
    );
}

pub fn tables(options: &Options) {
    let (arena, count) = (Arena::new(options), options.scaled(5000));
    arena.create_small_tables(count);
    options.compare(
        &format!("copy {count} tables of 20 rows"),
        "s",
        || {},
        &[("pg_dump, pg_restore", &|| by_dump(&arena)), ("afterimage", &|| by_product(&arena))],
    );
}

pub fn verify(options: &Options) {
    let (arena, rows) = indexed_accounts(options);
    let product = arena.product("");
    let verify = || {
        product.replicator.once();
        seconds(|| drop(product.replicator.ok(&["verify"])))
    };
    options.compare(
        &format!("{rows} rows"),
        "s",
        || {},
        &[("first copy", &|| by_product(&arena)), ("verify", &verify)],
    );
}

/// Each turn is undone, so that one copy serves them all.
pub fn cutover(options: &Options) {
    let (arena, rows) = indexed_accounts(options);
    arena.source.script("alter table pgbench_history add id bigserial primary key");
    let product = arena.product("read_only = true");
    product.start();
    let stopped = || {
        let traffic = arena.source.start_pgbench(&["--no-vacuum", "--client=4", "--rate=1000", "--time=900"]);
        let report = product.replicator.json(&["cutover", "--yes"]);
        traffic.finish().says("a cutover has stopped its writes");
        arena.assert_equal(&product.target, None);
        product.replicator.ok(&["cutover", "--undo", "--yes"]);
        println!("    {}", report["steps"]);
        report["stopped_seconds"].as_f64().unwrap()
    };
    let title = format!("writes are stopped, with {rows} rows and 1,000 pgbench transactions a second");
    options.measure(&title, "s", || {}, &[("afterimage", &stopped)]);
}
