//! Replay: its rate into JSON lines, finding a window, and reading binlog files.

#[path = "../../tests/integration/replay/written.rs"]
mod written;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;

use crate::arena::Arena;
use crate::lab::*;
use crate::{Options, seconds};

/// The time to replay into a file, which must then have this many lines.
fn into_file(replicator: &Replicator, arguments: &[&str], lines: u64) -> f64 {
    let arguments = [&["replay", "--into", "jsonl:replayed"], arguments].concat();
    let time = seconds(|| drop(replicator.ok(&arguments)));
    let path = replicator.folder().join("replayed");
    let found = std::io::BufRead::split(std::io::BufReader::new(File::open(&path).unwrap()), b'\n').count();
    assert_eq!(found as u64, lines);
    std::fs::remove_file(path).unwrap();
    time
}

/// JSON is several times the size of its rows, so a disk can be the limit. This time shows the rest.
fn into_nothing(replicator: &Replicator, arguments: &[&str]) -> f64 {
    seconds(|| drop(replicator.ok(&[&["replay", "--into", "jsonl:/dev/null"], arguments].concat())))
}

pub fn replay(options: &Options) {
    let (arena, transactions) = (Arena::new(options), options.scaled(250_000).next_multiple_of(2));
    arena.create_accounts(1);
    let product = arena.product("");
    arena.transact(transactions, "");
    product.replicator.once();
    let (changes, arguments) = (4 * transactions, ["--table", "pgbench_*"]);
    let to_file = || into_file(&product.replicator, &arguments, changes);
    let to_nowhere = || into_nothing(&product.replicator, &arguments);
    let title = format!("replay {changes} pgbench changes as JSON lines");
    let times = options.measure(&title, "s", || {}, &[("to a synced file", &to_file), ("to /dev/null", &to_nowhere)]);
    println!("    {:<20}{:>9.0} and {:.0}", "changes a second", changes as f64 / times[0], changes as f64 / times[1]);
}

pub fn seek(options: &Options) {
    const BODY_BYTES: u64 = 10_000;
    const SECOND: i64 = 1_000_000;
    let (replicator, count) = (Replicator::idle(), options.scaled(10_000_000_000 / BODY_BYTES).max(200) as i64);
    // Text that repeats only beyond the reach of compression.
    let text = Alphanumeric.sample_string(&mut SmallRng::seed_from_u64(1), 100 * BODY_BYTES as usize);
    let body = |n: i64| text[(n as usize % 100) * BODY_BYTES as usize..][..BODY_BYTES as usize].to_owned();
    written::write_log(&replicator.folder().join("log"), 64 << 20, (0..count).map(|n| (n * SECOND, body(n))));
    let [from, until] = [0, 60].map(|n| jiff::Timestamp::from_second(count * 2 / 3 + n).unwrap().to_string());
    let find = || into_file(&replicator, &["--log", "log", "--from", &from, "--until", &until], 60);
    let title = format!("find and send one minute of a log of {:.1} GB", count as f64 * BODY_BYTES as f64 / 1e9);
    options.measure(&title, "s", || {}, &[("afterimage", &find)]);
}

pub fn binlog(options: &Options) {
    let (server, replicator) = (Mysql::start(Flavor::Mariadb, &[]), Replicator::idle());
    let (source, thousands) = (server.database(), options.scaled(1000));
    source.script("create table visit (id serial primary key, at datetime(6), who int, body text)");
    let insert = "insert into visit (at, who, body) select now(6), seq, repeat(md5(seq), 3) from seq_1_to_1000;";
    source.script(&format!("{} flush binary logs", insert.repeat(thousands as usize)));
    let mut files: Vec<_> = server.binlogs().iter().map(|file| file.display().to_string()).collect();
    files.pop();
    let decode = |path: &Path| {
        let mut decode = Flavor::Mariadb.tool("", "mariadb-binlog");
        decode.args(["-v", "--base64-output=decode-rows"]).args(&files).arg("--result-file").arg(path);
        seconds(|| drop(Process::run(&mut decode, "").ok()))
    };
    let path = replicator.folder().join("decoded");
    let peer = || decode(&path) + seconds(|| File::open(&path).unwrap().sync_data().unwrap());
    let arguments: Vec<_> = files.iter().flat_map(|file| ["--log", file]).chain(["--table", "visit"]).collect();
    let ours = || into_file(&replicator, &arguments, 1000 * thousands);
    let title = format!("decode {} inserts from binlog files into a synced file", 1000 * thousands);
    options.compare(&title, "s", || {}, &[("mariadb-binlog -v", &peer), ("afterimage", &ours)]);
    let (peer, ours) = (|| decode(Path::new("/dev/null")), || into_nothing(&replicator, &arguments));
    options.compare("the same into /dev/null", "s", || {}, &[("mariadb-binlog -v", &peer), ("afterimage", &ours)]);

    replicator.ok(&[&["replay", "--into", "jsonl:lines"], &arguments[..]].concat());
    let lines = std::fs::read(replicator.folder().join("lines")).unwrap();
    let write = || {
        let file = File::create(&path).unwrap();
        seconds(|| (&file).write_all(&lines).and_then(|()| file.sync_data()).unwrap())
    };
    let title = format!("only write and sync those {} MB of JSON", lines.len() / 1_000_000);
    options.measure(&title, "s", || {}, &[("from memory", &write)]);
}
