//! Writes, schema changes, commands and faults in a seeded order. The target shows only whole transactions
//! throughout, and equals the source after each round.
//!
//! `AFTERIMAGE_TORTURE=1800` goes on with one seed after another for that many seconds. `AFTERIMAGE_SEED` is the first.

mod faults;
mod head_start;
mod side;
mod work;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use self::side::{Server, Side};
use self::work::Traffic;
use crate::lab::*;
use crate::streams::{assert_bank_follows, lines};

/// Keeps nothing in the log for longer than correctness demands.
const BRIEF_LOG: &str = "[log]\nsegment_size = '16KiB'\nkeep = '0s'\narchive = 'archive'";

#[derive(Clone, Copy, Debug)]
enum Step {
    Transaction,
    Hold,
    Release,
    Recopy,
    Replay,
    Generation,
    SourceGeneration,
    Kill,
    Failpoint,
    CrashSource,
    CrashTarget,
    Cut,
    Silence,
    Strand,
    Freeze,
    FullDisk,
    HeadStart,
}

/// How often each step comes in a round.
const ROUND: &[(Step, usize)] = &[
    (Step::Transaction, 9),
    (Step::Hold, 2),
    (Step::Release, 2),
    (Step::Recopy, 1),
    (Step::Replay, 1),
    (Step::Generation, 1),
    (Step::SourceGeneration, 3),
    (Step::Kill, 1),
    (Step::Failpoint, 3),
    (Step::CrashSource, 1),
    (Step::CrashTarget, 1),
    (Step::Cut, 2),
    (Step::Silence, 1),
    (Step::Strand, 1),
    (Step::Freeze, 1),
    (Step::FullDisk, 1),
    (Step::HeadStart, 2),
];

/// What a replication has besides its source and its target.
#[derive(Clone, Copy, PartialEq)]
enum Extra {
    None,
    /// A second destination, of JSON lines.
    Stream,
    /// A second generation at the source.
    Green,
}

/// A long run also takes the steps that wait for a timeout.
fn is_long() -> bool {
    setting("AFTERIMAGE_TORTURE").is_some()
}

struct Run<'a> {
    extra: Extra,
    source: &'a Side,
    target: &'a Side,
    traffic: &'a Traffic,
    load: &'a Repeater,
    replicator: &'a Replicator,
    random: StdRng,
    steps: u32,
    /// How many were seen.
    head_starts: u32,
    /// The bank's tables are left active and in one session, so the target owes whole transactions of them.
    is_audited: bool,
    story: &'a Story,
}

/// What was done, which is printed if the run fails.
#[derive(Default)]
struct Story(Mutex<Vec<String>>);

impl Drop for Story {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the steps ---\n{}", self.0.lock().unwrap().join("\n"));
        }
    }
}

impl Run<'_> {
    fn note(&self, what: impl std::fmt::Display) {
        self.story.0.lock().unwrap().push(format!("{} {what}", jiff::Timestamp::now().strftime("%T%.3f")));
    }

    fn table(&mut self) -> &'static str {
        if self.is_audited {
            "seat"
        } else {
            ["account", "branch", "history", "seat"].choose(&mut self.random).unwrap()
        }
    }

    /// A command may be refused, as when its table is being copied. It must never be taken and then go wrong.
    fn steer(&self, words: &[&str]) -> bool {
        let Outcome { code, stderr, .. } = self.replicator.run(words);
        self.note(format_args!("{words:?}: {code:?} {}", stderr.lines().next().unwrap_or_default()));
        assert!(matches!(code, Some(0..=2)), "{words:?} crashed: {stderr}");
        code == Some(0)
    }

    /// For the next start.
    fn configure(&mut self) {
        let most = if self.is_audited || self.target.engine() == Engine::Sqlite { 1 } else { 3 };
        let (source, target, sessions) = (&self.source.url, &self.target.url, self.random.random_range(1..=most));
        self.note(format_args!("{sessions} sessions"));
        let extra = match self.extra {
            Extra::None => "",
            Extra::Stream => "[destinations.lines]\nurl = 'jsonl:out?rotate=12KiB'",
            Extra::Green => "generations = { 1 = 'public', 2 = 'green' }",
        };
        self.replicator.configure(&format!(
            "[sources.source]\nurl = {source:?}\n{extra}\n[destinations.target]\nurl = {target:?}\nsessions = {sessions}\n{BRIEF_LOG}"
        ));
    }

    fn take(&mut self, step: Step) {
        self.steps += 1;
        self.note(format_args!("{}: {step:?}", self.steps));
        let table = self.table();
        match step {
            Step::Transaction => self.transact(),
            Step::Hold => _ = self.steer(&["hold", table]),
            Step::Release => _ = self.steer(&["release", table]),
            Step::Recopy => _ = self.steer(&["recopy", table]),
            Step::Replay => _ = self.steer(&["replay", "--table", table, "--from", "1s ago", "--into", "target"]),
            Step::Generation => self.switch_generation(),
            Step::SourceGeneration => self.switch_source(),
            Step::Kill => self.kill(),
            Step::Failpoint => self.die_at_failpoint(),
            Step::CrashSource => self.crash(self.source),
            Step::CrashTarget => self.crash(self.target),
            Step::Cut => self.cut(),
            Step::Silence => self.silence(),
            Step::Strand => self.strand(),
            Step::Freeze => self.freeze(),
            Step::FullDisk => self.fill_disk(),
            Step::HeadStart => self.fail_in_head_start(),
        }
        self.load.advance(self.random.random_range(0..10));
    }

    /// There are two, so one of each pair of commands is refused. The spare then stays until the round ends.
    fn switch_generation(&mut self) {
        if self.target.engine() == Engine::Sqlite {
            return;
        }
        self.replicator.until_it_answers();
        let [first, second] = ["1", "2"].map(|number| self.generation("create", number));
        let spare = if first || !second && self.random.random() { "1" } else { "2" };
        self.steer_or_kill(&["generation", "switch", spare, "--destination", "target"]);
    }

    fn switch_source(&mut self) {
        if self.extra == Extra::Green {
            self.replicator.until_it_answers();
            let number = *["1", "2"].choose(&mut self.random).unwrap();
            self.steer_or_kill(&["generation", "switch", number, "--source", "source", "--table", "history"]);
        }
    }

    fn steer_or_kill(&mut self, words: &[&str]) {
        if self.random.random() {
            self.steer(words);
        } else {
            let command = Process::start(&mut self.replicator.command(words));
            self.dawdle(800);
            drop(command);
            self.kill();
        }
    }

    fn generation(&self, verb: &str, number: &str) -> bool {
        self.steer(&["generation", verb, number, "--destination", "target"])
    }

    fn round(&mut self) {
        let mut steps: Vec<Step> = ROUND.iter().flat_map(|&(step, count)| vec![step; count]).collect();
        steps.shuffle(&mut self.random);
        let logged = self.replicator.log().len();
        self.traffic.audit(self.is_audited);
        steps.into_iter().for_each(|step| self.take(step));
        self.settle();
        let torn = self.traffic.audit(false);
        // An SQLite source has a table copied again when it cannot tell what the schema went through.
        let is_copied = |table| self.replicator.log()[logged..].contains(&format!("main.{table} is copied again"));
        let is_excused = ["account", "branch", "history"].into_iter().any(is_copied);
        assert!(torn.is_empty() || is_excused, "the target showed torn states: {torn:?}");
    }

    fn catch_up(&self) {
        self.replicator.until_it_answers();
        self.steer(&["resume", "target"]);
        // A table may have been held behind another, as when it took that one's name.
        self.replicator.until("every table to be active", || {
            self.steer(&["release", "*"]);
            self.replicator.try_wait().code == Some(0)
        });
    }

    fn settle(&mut self) {
        self.note("settling");
        self.proxies().iter().for_each(|proxy| proxy.mend());
        let _still = self.traffic.pause_load();
        self.catch_up();
        self.replicator.ok(&["verify"]);
        // A spare's tables would count as the target's own.
        if self.target.engine() != Engine::Sqlite {
            ["1", "2"].into_iter().for_each(|number| _ = self.generation("drop", number));
        }
        assert_same_without(&*self.source.database, &*self.target.database, &["green.history"]);
        if self.extra == Extra::Stream {
            assert_bank_follows(&lines(self.replicator), &*self.source.database);
        }
        self.replicator.ok(&["log", "check"]);
        let log = self.replicator.log();
        assert!(!log.contains("conflict:"), "a change was applied twice or not at all");
        assert!(!log.contains("panicked") && !log.contains("needs a recopy"), "it lost its way");
    }
}

fn run(source: &Side, target: &Side, extra: Extra, seed: u64) {
    let (story, replicator) = (Story::default(), Replicator::idle());
    story.0.lock().unwrap().push(format!("AFTERIMAGE_SEED={seed}"));
    work::create_tables(&*source.database);
    head_start::create_table(source, target);
    if extra == Extra::Green {
        source.database.script(work::GREEN);
    }
    Traffic::beside(source, target, |traffic, load| {
        let (replicator, story, random) = (&replicator, &story, StdRng::seed_from_u64(seed));
        let mut run = Run {
            extra,
            source,
            target,
            traffic,
            load,
            replicator,
            random,
            steps: 0,
            head_starts: 0,
            is_audited: true,
            story,
        };
        run.configure();
        run.die_in_first_copy();
        run.round();
        run.is_audited = false;
        run.round();
        eprintln!(
            "{}: seed {seed} passed, with {} head starts",
            std::thread::current().name().unwrap_or_default(),
            run.head_starts
        );
    });
    replicator.stop();
}

fn torture(source: Server, target: Server, extra: Extra, first_seed: u64) {
    let (start, length) = (Instant::now(), Duration::from_secs(setting("AFTERIMAGE_TORTURE").unwrap_or(0)));
    for seed in setting("AFTERIMAGE_SEED").unwrap_or(first_seed).. {
        run(&Side::on(&source), &Side::on(&target), extra, seed);
        if start.elapsed() >= length {
            break;
        }
    }
}

#[test]
fn postgres_to_postgres() {
    torture(Server::postgres(18), Server::forgetful_postgres(), Extra::None, 1);
}

#[test]
fn postgres_to_sqlite() {
    torture(Server::postgres(15), Server::None, Extra::Stream, 2);
}

#[test]
fn sqlite_to_sqlite() {
    torture(Server::None, Server::None, Extra::None, 3);
}

#[test]
fn mariadb_to_mariadb() {
    torture(Server::mysql(Flavor::Mariadb), Server::forgetful_mysql(Flavor::Mariadb), Extra::None, 4);
}

#[test]
fn mysql_to_postgres() {
    torture(Server::mysql(Flavor::Mysql8), Server::forgetful_postgres(), Extra::None, 5);
}

#[test]
#[ignore = "for long runs"]
fn blue_and_green_postgres_to_postgres() {
    torture(Server::postgres(17), Server::forgetful_postgres(), Extra::Green, 6);
}

#[test]
#[ignore = "for long runs"]
fn mariadb_to_mysql_and_a_stream() {
    torture(Server::mysql(Flavor::Mariadb), Server::forgetful_mysql(Flavor::Mysql8), Extra::Stream, 7);
}

#[test]
#[ignore = "for long runs"]
fn mysql_to_mysql() {
    torture(Server::mysql(Flavor::Mysql9), Server::forgetful_mysql(Flavor::Mysql9), Extra::None, 8);
}
