//! What a process has used, as Linux counts it.

use std::fs::read_to_string;
use std::time::Duration;

use crate::lab::Postgres;

/// With that of its children, living or ended.
pub fn cpu_seconds(pid: u32) -> f64 {
    let Ok(stat) = read_to_string(format!("/proc/{pid}/stat")) else { return 0.0 };
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(4);
    let ticks: f64 = times.map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    let children = read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    ticks / 100.0 + children.split_whitespace().map(|child| cpu_seconds(child.parse().unwrap())).sum::<f64>()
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
