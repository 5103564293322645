//! What a process has used, as Linux counts it.

use std::fs::read_to_string;
use std::time::Duration;

use crate::lab::Postgres;

/// Its own, and that of its children that have ended.
fn counted_seconds(pid: u32) -> [f64; 2] {
    let Ok(stat) = read_to_string(format!("/proc/{pid}/stat")) else { return [0.0; 2] };
    let mut ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).map(|ticks| ticks.parse::<f64>().unwrap());
    [(); 2].map(|()| ticks.by_ref().take(2).sum::<f64>() / 100.0)
}

/// With that of its children, living or ended.
pub fn cpu_seconds(pid: u32) -> f64 {
    let children = read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let living = children.split_whitespace().map(|child| cpu_seconds(child.parse().unwrap()));
    living.chain(counted_seconds(pid)).sum()
}

/// Of the programs that were run to their end.
pub fn ended_cpu_seconds() -> f64 {
    counted_seconds(std::process::id())[1]
}

pub fn server_cpu_seconds(server: &Postgres) -> f64 {
    let file = read_to_string(server.data().join("postmaster.pid")).unwrap();
    let postmaster = file.lines().next().unwrap().parse().unwrap();
    // A session that has just ended is counted once the postmaster has reaped it.
    std::thread::sleep(Duration::from_millis(200));
    cpu_seconds(postmaster)
}

pub fn written_bytes(pid: u32) -> u64 {
    let counts = read_to_string(format!("/proc/{pid}/io")).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
}
