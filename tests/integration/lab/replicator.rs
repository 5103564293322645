//! The built binary, run as a user would run it, in a folder of its own.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::Value;
use tempfile::TempDir;

use super::process::{PROMPTLY, isolated, tail};
use super::{Certificate, Database, Outcome, Process, eventually, patience, patient_timeout, poll, scratch};

/// When a test fails, dropping this prints what the background process logged.
pub struct Replicator {
    background: Mutex<Background>,
    /// The arguments of `once` and `start`.
    job: Vec<String>,
    environment: Vec<(String, String)>,
    folder: TempDir,
    user: Option<u32>,
    /// The words before the binary's name.
    launcher: Vec<String>,
}

#[derive(Default)]
struct Background {
    process: Option<Process>,
    earlier_logs: String,
}

impl Replicator {
    /// `afterimage run`, in a folder that has no configuration yet.
    pub fn idle() -> Replicator {
        Replicator {
            background: Mutex::default(),
            job: vec!["run".into()],
            environment: Vec::new(),
            folder: scratch(),
            user: None,
            launcher: Vec::new(),
        }
    }

    /// `afterimage sync SOURCE TARGET`.
    pub fn sync(source: &dyn Database, target: &dyn Database) -> Replicator {
        Replicator::sync_urls(&source.url(), &target.url())
    }

    pub fn sync_urls(source: &str, target: &str) -> Replicator {
        Replicator::idle().with_job(&["sync", source, target])
    }

    pub fn with_job(mut self, arguments: &[&str]) -> Replicator {
        self.job.clear();
        self.with_arguments(arguments)
    }

    /// Has another program, which must not fork, run the binary.
    pub fn under(mut self, launcher: Vec<String>) -> Replicator {
        self.launcher = launcher;
        self
    }

    /// `afterimage run` with this configuration file.
    pub fn configured(toml: &str) -> Replicator {
        let replicator = Replicator::idle();
        replicator.configure(toml);
        replicator
    }

    /// The configuration of `configure_between`, from two addresses.
    pub fn config(source: &str, target: &str, more: &str) -> String {
        format!("[sources.source]\nurl = {source:?}\n[destinations.target]\nurl = {target:?}\n{more}\n")
    }

    /// `afterimage run` with the configuration of `configure_between`.
    pub fn between(source: &dyn Database, target: &dyn Database, more: &str) -> Replicator {
        let replicator = Replicator::idle();
        replicator.configure_between(source, target, more);
        replicator
    }

    pub fn with_arguments(mut self, arguments: &[&str]) -> Replicator {
        self.job.extend(arguments.iter().map(|word| word.to_string()));
        self
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Replicator {
        self.environment.push((name.into(), value.into()));
        self
    }

    pub fn trusting(self, certificate: &Certificate) -> Replicator {
        self.with_env("SSL_CERT_FILE", certificate.path.to_str().unwrap())
    }

    /// For root only. The user gets a copy of the binary, since the build folder may be closed to them.
    pub fn with_user(mut self, id: u32) -> Replicator {
        Process::run(isolated("cp").arg(self.command(&[]).get_program()).arg(self.folder().join("afterimage")), "")
            .ok();
        self.user = Some(id);
        self
    }

    pub fn configure(&self, toml: &str) {
        std::fs::write(self.folder().join("afterimage.toml"), toml).unwrap();
    }

    /// One source named `source` and one destination named `target`. `more` continues the destination's section.
    pub fn configure_between(&self, source: &dyn Database, target: &dyn Database, more: &str) {
        self.configure(&Self::config(&source.url(), &target.url(), more));
    }

    /// The working folder, which is also the home folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn state_folder(&self) -> PathBuf {
        self.folder().join(".afterimage")
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let built = || env!("CARGO_BIN_EXE_afterimage").into();
        let binary = std::path::absolute(std::env::var_os("AFTERIMAGE_BINARY").unwrap_or_else(built)).unwrap();
        let binary = if self.user.is_some() { self.folder().join("afterimage") } else { binary };
        let mut words = self.launcher.iter().map(PathBuf::from).chain([binary]);
        let mut command = isolated(words.next().unwrap());
        command.args(words);
        self.user.inspect(|&id| _ = command.uid(id).gid(id));
        command.args(arguments).current_dir(self.folder()).env("HOME", self.folder());
        command.envs(self.environment.iter().cloned());
        command
    }

    /// The command that replicates.
    pub fn job(&self) -> Command {
        let mut command = self.command(&[]);
        command.args(&self.job);
        command
    }

    /// Runs any command to its end.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Process::run(&mut self.command(arguments), "")
    }

    /// Runs a command that must succeed, and gives its standard output.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        self.run(arguments).ok()
    }

    /// Runs a command with `--json`. It may exit with 1, as a report of something wrong does.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let outcome = self.run(&[arguments, &["--json"]].concat());
        match serde_json::from_str(&outcome.stdout) {
            Ok(report) if matches!(outcome.code, Some(0 | 1)) => report,
            _ => panic!("expected a report, but {outcome}"),
        }
    }

    /// Applies everything committed so far.
    #[track_caller]
    pub fn once(&self) {
        self.try_once().ok();
    }

    #[track_caller]
    pub fn try_once(&self) -> Outcome {
        Process::run(self.job().arg("--once"), "")
    }

    /// Starts replicating in the background.
    pub fn start(&self) {
        self.start_with(&[]);
    }

    pub fn start_with(&self, environment: &[(&str, &str)]) {
        let mut background = self.background();
        assert!(background.process.is_none(), "it was started already");
        background.process = Some(Process::start(self.job().envs(environment.iter().copied())));
    }

    /// Starts, and waits for the first copy.
    #[track_caller]
    pub fn following(self) -> Replicator {
        self.start();
        self.wait();
        self
    }

    /// Waits until everything committed so far is applied.
    #[track_caller]
    pub fn wait(&self) {
        self.try_wait().ok();
    }

    #[track_caller]
    pub fn try_wait(&self) -> Outcome {
        let mut waiting = Process::start(&mut self.command(&["wait", &patient_timeout()]));
        poll(|_| PROMPTLY, || !waiting.is_running() || self.has_ended());
        assert!(!waiting.is_running() || !self.has_ended(), "the replicator ended while the test waited for it");
        waiting.finish()
    }

    /// Polls until `holds` is true. It fails at once if the background process ends first.
    #[track_caller]
    pub fn until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let mut held = false;
        let settled = eventually(|| {
            let ended = self.has_ended();
            held = holds();
            held || ended
        });
        assert!(settled, "gave up waiting for {what}");
        assert!(held, "the replicator ended while the test waited for {what}");
    }

    /// Waits until the background process takes commands, or has ended. Until then `status` shows what the last one
    /// saved, SIGTERM is not caught, and a command that steers gives it only a second.
    pub fn until_it_answers(&self) {
        super::until("the process to answer", || {
            let status = serde_json::from_str::<Value>(&self.run(&["status", "--json"]).stdout);
            status.is_ok_and(|status| status["running"] == true) || self.has_ended()
        });
    }

    /// Cuts over, with a time limit that allows for a loaded machine, and gives standard output.
    #[track_caller]
    pub fn cut_over(&self, options: &[&str]) -> String {
        self.ok(&[&["cutover", "--yes", &patient_timeout()], options].concat())
    }

    /// SIGKILL. The process must not have ended by itself.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        let outcome = self.exited();
        assert!(outcome.code.is_none(), "expected it to be running, but {outcome}");
    }

    /// SIGTERM, which must end it cleanly.
    #[track_caller]
    pub fn stop(&self) {
        self.signal(Signal::TERM);
        self.exited().ok();
    }

    pub fn signal(&self, signal: Signal) {
        self.background().process.as_mut().expect("it was not started").signal(signal);
    }

    /// Waits for the background process to end by itself.
    #[track_caller]
    pub fn exited(&self) -> Outcome {
        let process = self.background().process.take().expect("it was not started");
        let outcome = process.finish();
        self.background().earlier_logs += &outcome.stderr;
        outcome
    }

    pub fn is_running(&self) -> bool {
        self.background().process.as_mut().is_some_and(Process::is_running)
    }

    fn has_ended(&self) -> bool {
        self.background().process.as_mut().is_some_and(|process| !process.is_running())
    }

    pub fn pid(&self) -> u32 {
        self.background().process.as_ref().expect("it was not started").pid()
    }

    /// Has the background process's writes fail beyond this size of a file, as they do on a full disk.
    pub fn limit_files(&self, bytes: Option<u64>) {
        let usual = getrlimit(Resource::Fsize);
        let limit = Rlimit { current: bytes.or(usual.current), ..usual };
        prlimit(Pid::from_raw(self.pid() as i32), Resource::Fsize, limit).unwrap();
    }

    pub fn peak_memory_mib(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        peak.unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// Standard error of every background process so far.
    pub fn log(&self) -> String {
        let background = self.background();
        background.earlier_logs.clone() + &background.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    #[track_caller]
    pub fn until_log(&self, text: &str) {
        self.until(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    /// A table's entry in `status`, by its bare or full name. `Null` if there is none yet.
    pub fn table(&self, name: &str) -> Value {
        let status = serde_json::from_str(&self.run(&["status", "--json"]).stdout).unwrap_or(Value::Null);
        let named = |entry: &&Value| {
            entry["name"].as_str().is_some_and(|full| full == name || full.ends_with(&format!(".{name}")))
        };
        status["tables"].as_array().and_then(|tables| tables.iter().find(named)).cloned().unwrap_or_default()
    }

    /// Waits until a table is in a state such as `held-error`, and gives its entry.
    #[track_caller]
    pub fn until_state(&self, name: &str, state: &str) -> Value {
        if self.is_running() {
            self.until_it_answers();
        }
        let mut entry = Value::Null;
        self.until(&format!("{name} to be {state}"), || {
            entry = self.table(name);
            entry["state"] == state
        });
        entry
    }

    fn background(&self) -> MutexGuard<'_, Background> {
        self.background.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Replicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the replicator's log ---\n{}", tail(&self.log()));
            eprintln!("--- its status ---\n{}", tail(&self.run(&["status"]).stdout));
        }
    }
}
