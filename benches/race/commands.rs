//! Each command, and idleness, with one table and with many.

use std::time::Duration;

use crate::arena::{Arena, Follower};
use crate::usage::{cpu_seconds, server_cpu_seconds, written_bytes};
use crate::{Contender, Options, seconds};

/// In an order that leaves the replication as it was.
const COMMANDS: &[&str] = &[
    "status",
    "check",
    "wait",
    "pause target",
    "resume target",
    "hold t1",
    "release t1",
    "recopy t1",
    "event 1",
    "verify",
    "cutover --dry-run",
    "generation list",
    "activity",
    "log list",
    "log show",
    "log check",
];
const IDLE: Duration = Duration::from_secs(10);

pub fn commands(options: &Options) {
    for count in [1, options.scaled(2000)] {
        let arena = Arena::new(options);
        arena.create_small_tables(count);
        let product = arena.product("");
        let (replicator, once) = (&product.replicator, || product.catch_up());
        options.measure(&format!("{count} table(s), with nothing to do"), "s", || {}, &[("run --once", &once)]);

        product.start();
        let time = |command: &str| seconds(|| drop(replicator.ok(&Vec::from_iter(command.split(' ')))));
        let turns = Vec::from_iter(COMMANDS.iter().map(|command| move || time(command)));
        let contenders = Vec::from_iter(COMMANDS.iter().zip(&turns).map(|(name, turn)| (*name, turn as _)));
        once_each(options, "beside the running process", &contenders);

        // The last commit becomes durable in this time.
        std::thread::sleep(IDLE);
        let pid = replicator.pid();
        let used = || {
            let servers = server_cpu_seconds(&arena.source.server) + server_cpu_seconds(&arena.targets);
            [cpu_seconds(pid), servers, written_bytes(pid) as f64]
        };
        let before = used();
        std::thread::sleep(IDLE);
        let after = used();
        let [own, servers, bytes] = std::array::from_fn(|at| after[at] - before[at]);
        println!("  idle for {IDLE:?}: {own:.2} s of CPU, {servers:.2} s in the servers, {bytes} bytes written");
        once_each(options, "at the end", &[("teardown", &|| time("teardown"))]);
    }
}

/// A second round would come in the opposite order.
fn once_each(options: &Options, title: &str, contenders: &[Contender]) {
    Options { rounds: 1, races: Vec::new(), ..*options }.measure(title, "s", || {}, contenders);
}
