//! Times the binary beside its peers, on the same work in the same run. `docs/testing.md` describes each race.
//!
//! Contenders take turns in alternating order, and a time counts only if the result equals the source.

#[path = "../../tests/integration/lab/mod.rs"]
mod lab;

mod arena;
mod commands;
mod control;
mod copy;
mod files;
mod link;
mod mariadb;
mod replay;
mod shapes;
mod sqlite;
mod stream;
mod streams;
mod sync_point;
mod usage;

use std::time::Instant;

use clap::Parser;
use clap::builder::PossibleValuesParser;

type Race = fn(&Options);

const RACES: &[(&str, Race)] = &[
    ("small", stream::small),
    ("bulk", stream::bulk),
    ("scatter", stream::scatter),
    ("huge", stream::huge),
    ("shapes", shapes::shapes),
    ("distant", stream::distant),
    ("lag", stream::lag),
    ("memory", stream::memory),
    ("ddl", stream::ddl),
    ("copy", copy::copy),
    ("tables", copy::tables),
    ("verify", copy::verify),
    ("cutover", copy::cutover),
    ("commands", commands::commands),
    ("release", control::release),
    ("hold", control::hold),
    ("commit-modes", control::commit_modes),
    ("sessions", control::sessions),
    ("replay", replay::replay),
    ("replay-seek", replay::seek),
    ("replay-binlog", replay::binlog),
    ("sync-point", sync_point::backlog),
    ("sync-point-lag", sync_point::lag),
    ("sqlite", sqlite::sqlite),
    ("files", files::first_copy),
    ("file-lag", files::lag),
    ("file-delta", files::delta),
    ("file-tree", files::tree),
    ("link", link::catch_up),
    ("link-delta", link::delta),
    ("jsonl", streams::jsonl),
    ("webhook", streams::webhook),
    ("nats", streams::nats),
    #[cfg(feature = "kafka")]
    ("kafka", streams::kafka),
    ("fan-out", streams::fan_out),
    ("mariadb", mariadb::backlog),
    ("mariadb-copy", mariadb::copy),
    ("mysql-postgres", mariadb::to_postgres),
];

/// Set AFTERIMAGE_BINARY to time a binary that is already built.
#[derive(Parser)]
#[command(name = "race")]
pub struct Options {
    /// The races to run; by default, all
    #[arg(value_parser = PossibleValuesParser::new(RACES.iter().map(|(name, _)| name)))]
    races: Vec<String>,
    /// Turns for each contender, of which the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Multiplies the amount of work
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// PostgreSQL's major version, 15 or later
    #[arg(long, default_value_t = 18)]
    postgres: u32,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// A name, and one turn that gives a figure. Less is better.
pub type Contender<'a> = (&'a str, &'a dyn Fn() -> f64);

impl Options {
    pub fn scaled(&self, amount: u64) -> u64 {
        ((amount as f64 * self.scale) as u64).max(1)
    }

    /// Runs `prepare` and then each contender, once a round. Prints and returns their medians.
    pub fn measure(&self, title: &str, unit: &str, prepare: impl Fn(), contenders: &[Contender]) -> Vec<f64> {
        let mut figures = vec![Vec::new(); contenders.len()];
        let mut order: Vec<_> = (0..contenders.len()).collect();
        for _ in 0..self.rounds {
            prepare();
            order.iter().for_each(|&turn| figures[turn].push(contenders[turn].1()));
            order.reverse();
        }
        println!("  {title}");
        let report = |((name, _), mut figures): (&Contender, Vec<f64>)| {
            figures.sort_by(f64::total_cmp);
            let last = figures.len() - 1;
            let median = figures[last / 2].midpoint(figures[last.div_ceil(2)]);
            println!("    {name:<20}{median:>9.3} {unit}   ({:.3} to {:.3})", figures[0], figures[last]);
            median
        };
        contenders.iter().zip(figures).map(report).collect()
    }

    /// As `measure`, and also prints the best of the others' figures divided by the last contender's.
    pub fn compare(&self, title: &str, unit: &str, prepare: impl Fn(), contenders: &[Contender]) {
        let mut medians = self.measure(title, unit, prepare, contenders);
        let last = medians.pop().unwrap();
        println!("    {:<20}{:>9.2} x", "ratio", medians.into_iter().fold(f64::INFINITY, f64::min) / last);
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn main() {
    let options = Options::parse();
    lab::set_patience(900);
    for (name, race) in RACES {
        if options.races.is_empty() || options.races.iter().any(|chosen| chosen == name) {
            println!("{name}");
            race(&options);
        }
    }
}
