//! Folders, beside rsync and lsyncd. Every copy is made durable inside its time.

use std::cell::{Cell, RefCell};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use crate::lab::*;
use crate::{Options, seconds};

const FILES_IN_A_FOLDER: u64 = 500;

fn run(command: &str, arguments: &[&str]) -> String {
    Process::run(isolated(program(command, &["/usr/bin", "/bin"], command)).args(arguments), "").ok()
}

fn rsync(source: &Tree, target: &Tree, options: &[&str]) -> String {
    let paths = [source, target].map(|tree| format!("{}/", tree.top().display()));
    run("rsync", &[&["-a"], options, &[&paths[0], &paths[1]]].concat())
}

fn sync() {
    rustix::fs::sync();
}

fn filled(files: u64, bytes: usize) -> Tree {
    let source = Tree::empty();
    let name = |n| format!("uploads/{:03}/{:04}/attachment-{n:08}.bin", n / 50_000, n / FILES_IN_A_FOLDER);
    (0..files).for_each(|n| source.write(name(n), noise(n, bytes)));
    source
}

pub fn first_copy(options: &Options) {
    let files = options.scaled(50_000);
    // The copies stay until the end, since a file system is slow to reuse what was just deleted.
    let (source, copies) = (filled(files, 4096), RefCell::new(Vec::new()));
    let turn = |copy: &dyn Fn(&Tree)| {
        let target = Tree::empty();
        sync();
        let time = seconds(|| copy(&target));
        target.assert_same_as(&source);
        copies.borrow_mut().push(target);
        time
    };
    // By default, rsync leaves a folder's time alone if it is in the right second.
    let with_rsync = || turn(&|target| (drop(rsync(&source, target, &["--modify-window=-1"])), sync()).1);
    let with_product = || turn(&|target| source.sync_to(target).once());
    let title = format!("first copy of {files} files of 4 KiB");
    options.compare(&title, "s", || {}, &[("rsync, then sync", &with_rsync), ("afterimage", &with_product)]);

    // The file system's own work, with no name changed and nothing recorded.
    let with_cp = || {
        let target = Tree::empty();
        let script = "printf '%s\\0' \"$0\"/uploads/*/* | xargs -0 -P2 -n10 cp -a -t \"$1\"";
        let [from, to] = [&source, &target].map(|tree| tree.top().display().to_string());
        sync();
        let time = seconds(|| (drop(run("sh", &["-c", script, &from, &to])), sync()).1);
        copies.borrow_mut().push(target);
        time
    };
    options.measure("their bare copy", "s", || {}, &[("two cp, then sync", &with_cp)]);
}

/// The median time from the start of a write to a file until the target shows it.
fn arrival(source: &Tree, target: &Tree, changes: u64) -> f64 {
    let change = |n: u64| {
        std::thread::sleep(Duration::from_millis(50));
        // Each has another size, or rsync would pass over a change within the same second.
        let (content, began) = ("x".repeat(4096 + n as usize), Instant::now());
        source.write("changed", &content);
        assert!(poll(|_| Duration::from_micros(100), || target.read("changed").as_ref() == Some(&content)));
        began.elapsed().as_secs_f64() * 1000.0
    };
    // The first shows that the contender has started.
    let mut times: Vec<f64> = (0..=changes).map(change).collect::<Vec<_>>().split_off(1);
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

pub fn lag(options: &Options) {
    let changes = options.scaled(100);
    let with_lsyncd = || {
        let (source, target) = (filled(100, 4096), Tree::empty());
        let (from, to, settings) = (source.top(), target.top(), source.outside().join("lsyncd.lua"));
        let text = format!(
            "sync {{ default.rsync, source = {from:?}, target = {to:?}, delay = 0, rsync = {{ archive = true }} }}"
        );
        std::fs::write(&settings, text).unwrap();
        let _lsyncd =
            Process::start(isolated(program("lsyncd", &["/usr/bin"], "lsyncd")).arg("-nodaemon").arg(settings));
        arrival(&source, &target, changes)
    };
    let with_product = || {
        let (source, target) = (filled(100, 4096), Tree::empty());
        let _replicator = source.sync_to(&target).following();
        arrival(&source, &target, changes)
    };
    options.compare("one changed file arrives", "ms", sync, &[("lsyncd", &with_lsyncd), ("afterimage", &with_product)]);
}

pub fn write_at(source: &Tree, bytes: &[u8], offset: u64) {
    let file = std::fs::File::options().write(true).create(true).truncate(false).open(source.path("large"));
    file.and_then(|file| file.write_all_at(bytes, offset)).unwrap();
}

/// A tree with one file, `large`.
pub fn large_file(megabytes: u64) -> Tree {
    let source = Tree::empty();
    (0..megabytes).for_each(|n| write_at(&source, &noise(n, 1_000_000), n * 1_000_000));
    source
}

pub fn delta(options: &Options) {
    let (ours, theirs, megabytes) = (Tree::empty(), Tree::empty(), options.scaled(1000));
    let source = large_file(megabytes);
    let replicator = source.sync_to(&ours);
    replicator.once();
    rsync(&source, &theirs, &[]);
    let round = Cell::new(0);
    let change = || {
        round.set(round.get() + 1);
        write_at(&source, &noise(round.get(), 1024), megabytes * 1_000_000 / (round.get() + 1));
    };
    let with_rsync = || {
        let report = rsync(&source, &theirs, &["--no-whole-file", "--ignore-times", "--stats"]);
        let sent = report.lines().find_map(|line| line.strip_prefix("Total bytes sent: ")).unwrap();
        sent.replace(',', "").parse::<f64>().unwrap() / 1000.0
    };
    let with_product = || {
        replicator.once();
        run("cmp", &[&source.path("large").to_string_lossy(), &ours.path("large").to_string_lossy()]);
        let entries = replicator.json(&["activity"])["entries"].as_array().unwrap().clone();
        entries.iter().rfind(|entry| entry["object"] == "large" && entry["work"] == "put").unwrap()["bytes"]
            .as_f64()
            .unwrap()
            / 1000.0
    };
    let title = format!("sent to the target for a change of 1 KiB in a file of {megabytes} MB");
    options.compare(&title, "kB", change, &[("rsync", &with_rsync), ("afterimage", &with_product)]);
    let (with_rsync, with_product) = (|| seconds(|| (with_rsync(), sync()).1), || seconds(|| replicator.once()));
    options.compare(
        "the time that takes",
        "s",
        || (change(), sync()).1,
        &[("rsync, then sync", &with_rsync), ("afterimage", &with_product)],
    );
}

pub fn tree(options: &Options) {
    let files = options.scaled(1_000_000);
    let (source, target) = (filled(files, 0), Tree::empty());
    let replicator = source.sync_to(&target);
    println!("  a tree of {files} files");
    for step in ["first copy", "restart and scan"] {
        let time = seconds(|| (replicator.start(), replicator.wait()).1);
        let status = std::fs::read_to_string(format!("/proc/{}/status", replicator.pid())).unwrap();
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<f64>().ok());
        println!("    {step:<20}{time:>9.3} s, in at most {:.0} MiB", peak.unwrap() / 1024.0);
        replicator.stop();
    }
    assert_eq!(rsync(&source, &target, &["--dry-run", "--delete", "--itemize-changes"]), "");
}
