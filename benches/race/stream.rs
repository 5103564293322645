//! Following a PostgreSQL source: backlogs, lag, memory, and the cost to schema changes.

use std::time::Duration;

use crate::arena::{Arena, Follower, until_found};
use crate::lab::*;
use crate::{Options, seconds};

const DISTANCE: Duration = Duration::from_millis(20);
pub const VISITS: &str = "create table visit (id bigserial primary key, at timestamptz, who int, body text)";
pub const THOUSAND_VISITS: &str =
    "insert into visit (at, who, body) select now(), g, repeat(md5(g::text), 3) from generate_series(1, 1000) g;";

/// Tables `stock_1` and on, each with two indexes, that share a million rows. Gives the rows in each.
pub fn create_stock(arena: &Arena, options: &Options, tables: u64) -> u64 {
    let rows = options.scaled(1_000_000 / tables);
    for table in 1..=tables {
        arena.source.script(&format!(
            "create table stock_{table} as
                 select g as id, (random() * 1e6)::int as shelf, repeat(md5(g::text), 3) as label, md5(g::text) as note
                 from generate_series(1, {rows}) g;
             alter table stock_{table} add primary key (id); create index on stock_{table} (shelf); vacuum analyze"
        ));
    }
    rows
}

/// 400,000 transactions that each update one random row of `create_stock`'s tables.
pub fn scatter_updates(arena: &Arena, options: &Options, tables: u64, rows: u64) {
    let update = |table| {
        format!(
            "\\set id random(1, {rows})\nupdate stock_{table} set shelf = shelf + 1, note = md5(note) where id = :id;\n"
        )
    };
    arena.transact(options.scaled(400_000 / tables), &(1..=tables).map(update).collect::<String>());
}

pub const HUGE_UPDATE: &str = "update stock_1 set shelf = shelf + 1";

pub fn backlog(options: &Options, arena: &Arena, title: &str, fill: impl Fn()) {
    let (built_in, product) = (arena.built_in(), arena.product(""));
    options.compare(title, "s", fill, &[("built-in", &|| built_in.catch_up()), ("afterimage", &|| product.catch_up())]);
    product.report_load();
}

pub fn small(options: &Options) {
    let (arena, count) = (Arena::new(options), options.scaled(200_000));
    arena.create_accounts(options.scaled(10));
    backlog(options, &arena, &format!("catch up {count} pgbench transactions"), || arena.transact(count, ""));
}

/// Afterimage runs beside the source, and built-in replication in the target, so each crosses the distance once.
pub fn distant(options: &Options) {
    let (arena, count) = (Arena::new(options), options.scaled(200_000));
    arena.create_accounts(options.scaled(10));
    let [to_source, to_target] =
        [&arena.source.server, &arena.targets].map(|server| Proxy::to(server.port()).with_round_trip(DISTANCE));
    let (built_in, target) = (arena.built_in(), arena.targets.database());
    built_in.target.script(&format!("alter subscription peer connection '{}'", arena.source.url_via(&to_source)));
    let product = arena.following(Replicator::sync_urls(&arena.source.url(), &target.url_via(&to_target)), target);
    options.compare(
        &format!("catch up {count} pgbench transactions, with a round trip of {DISTANCE:?} to the target"),
        "s",
        || arena.transact(count, ""),
        &[("built-in", &|| built_in.catch_up()), ("afterimage", &|| product.catch_up())],
    );
}

pub fn bulk(options: &Options) {
    let (arena, count) = (Arena::new(options), options.scaled(2000));
    arena.source.script(VISITS);
    let title = format!("catch up {count} transactions of 1,000 inserts");
    backlog(options, &arena, &title, || arena.transact(count, THOUSAND_VISITS));
}

pub fn scatter(options: &Options) {
    let arena = Arena::new(options);
    let rows = create_stock(&arena, options, 1);
    let title = format!("catch up {} single updates over {rows} rows", options.scaled(400_000));
    backlog(options, &arena, &title, || scatter_updates(&arena, options, 1, rows));
}

pub fn huge(options: &Options) {
    let arena = Arena::new(options);
    let rows = create_stock(&arena, options, 1);
    backlog(options, &arena, &format!("catch up one update of {rows} rows"), || arena.source.script(HUGE_UPDATE));
}

pub fn lag(options: &Options) {
    let arena = Arena::new(options);
    arena.create_accounts(options.scaled(10));
    let (built_in, product) = (arena.built_in(), arena.product(""));
    let duration = format!("--time={}", options.scaled(12));
    let sample = |follower: &dyn Follower| {
        follower.start();
        let (mut writer, mut reader) = (arena.source.session(), follower.target().session());
        let mut traffic = arena.source.start_pgbench(&["-n", "--protocol=prepared", "-c2", "--rate=1000", &duration]);
        let mut delays = Vec::new();
        // The last marker follows all the traffic, so the target is complete once that one is seen.
        let mut running = true;
        while running {
            std::thread::sleep(Duration::from_millis(10));
            running = traffic.is_running();
            let marker = writer.run("update marker set n = n + 1 returning n").remove(0);
            let query = format!("select from marker where n = {marker}");
            delays.push(seconds(|| until_found(&mut *reader, &query, Duration::from_micros(200))));
        }
        traffic.finish().ok();
        follower.stop();
        arena.assert_equal(follower.target(), None);
        delays.sort_by(f64::total_cmp);
        delays[delays.len() * 99 / 100] * 1000.0
    };
    let title = "from commit to visible at 1,000 transactions a second, 99th percentile";
    options.compare(title, "ms", || {}, &[("built-in", &|| sample(&built_in)), ("afterimage", &|| sample(&product))]);
}

pub fn memory(options: &Options) {
    let (arena, rows) = (Arena::new(options), options.scaled(1_000_000));
    arena.source.script("create table blob (id int primary key, body text)");
    let product = arena.product("[log]\nkeep = '0s'");
    let fill = || {
        arena.source.script(&format!(
            "truncate blob; insert into blob select g, repeat(md5(g::text), 32) from generate_series(1, {rows}) g"
        ));
    };
    let peak = |before_start: &dyn Fn(), while_running: &dyn Fn()| {
        before_start();
        product.start();
        while_running();
        product.replicator.wait();
        let peak = product.replicator.peak_memory_mib();
        product.stop();
        arena.assert_equal(&product.target, None);
        peak
    };
    let idle = || std::thread::sleep(Duration::from_secs(2));
    options.measure(
        &format!("peak resident memory, idle and with one transaction of {rows} rows of 1 KiB"),
        "MiB",
        || {},
        &[("idle", &|| peak(&|| {}, &idle)), ("live", &|| peak(&|| {}, &fill)), ("backlog", &|| peak(&fill, &|| {}))],
    );
}

pub fn ddl(options: &Options) {
    let (arena, count) = (Arena::new(options), options.scaled(1000));
    let statements = (0..count).map(|n| format!("create table t{n} (id int primary key, name text not null);\n"));
    let script = format!("set synchronous_commit = off;\n{}", statements.collect::<String>());
    let alone = || {
        let source = arena.source.server.database();
        seconds(|| source.script(&script))
    };
    let pair = || {
        let source = arena.source.server.database();
        source.script("create table first (id int primary key)");
        (source, arena.targets.database())
    };
    // The event triggers alone, with no replicator or target to share the cores with.
    let recorded = || {
        let (source, target) = pair();
        let replicator = Replicator::sync(&source, &target);
        replicator.once();
        let time = seconds(|| source.script(&script));
        replicator.once();
        assert_same_schema(&source, &target);
        time
    };
    let followed = |until_applied: bool| {
        let (source, target) = pair();
        let replicator = Replicator::sync(&source, &target).following();
        let (at_source, after) = (seconds(|| source.script(&script)), seconds(|| replicator.wait()));
        assert_same_schema(&source, &target);
        if until_applied { at_source + after } else { at_source }
    };
    options.measure(
        &format!("{count} CREATE TABLE statements"),
        "s",
        || {},
        &[
            ("not replicated", &alone),
            ("only recorded", &recorded),
            ("replicated", &|| followed(false)),
            ("until on the target", &|| followed(true)),
        ],
    );
}
