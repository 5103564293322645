//! MySQL and MariaDB servers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::process::Signal;
use tempfile::TempDir;

use super::process::{isolated, tail};
use super::{Database, MysqlDatabase, Port, Process, Session, program, scratch, until};

const DEFAULTS: &[&str] = &[
    "--bind-address=127.0.0.1",
    "--log-bin=binlog",
    "--binlog-format=ROW",
    "--binlog-row-metadata=FULL",
    "--character-set-server=utf8mb4",
    "--sync-binlog=0",
    "--innodb-flush-log-at-trx-commit=2",
    "--max-connections=500",
    "--skip-name-resolve",
];
const MYSQL_DEFAULTS: &[&str] =
    &["--mysqlx=OFF", "--gtid-mode=ON", "--enforce-gtid-consistency=ON", "--performance-schema=OFF"];
/// For every server that is not timed.
const HASTE: &[&str] = &["--innodb-flush-method=nosync", "--innodb-doublewrite=0", "--innodb-use-native-aio=0"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavor {
    Mariadb,
    Mysql8,
    Mysql9,
}

impl Flavor {
    /// `name` is MySQL's for the program, and `other` MariaDB's.
    pub fn tool(self, name: &str, other: &str) -> Command {
        let mut command = isolated(match self {
            Flavor::Mariadb => program("mariadb", &["/usr/sbin", "/usr/bin"], other),
            Flavor::Mysql8 => program("mysql-8.4", &[], name),
            Flavor::Mysql9 => program("mysql-9", &[], name),
        });
        command.arg("--no-defaults");
        command
    }
}

/// A server, which stops when the last handle to it or to one of its databases is dropped.
#[derive(Clone)]
pub struct Mysql(Arc<Server>);

struct Server {
    flavor: Flavor,
    options: Vec<String>,
    process: Mutex<Option<Process>>,
    port: Port,
    folder: TempDir,
}

impl Mysql {
    /// A new database on a server that tests share. A test needs a server of its own to stop it, to change its
    /// settings or its binlog, or to leave a transaction prepared.
    pub fn source(flavor: Flavor) -> MysqlDatabase {
        Mysql::shared(flavor, &["--default-time-zone=+05:30"]).database()
    }

    /// With one table cache, each session runs the triggers that another has prepared, and not only one in sixteen.
    pub fn target(flavor: Flavor) -> MysqlDatabase {
        Mysql::shared(flavor, &["--default-time-zone=-08:00", "--skip-log-bin", "--table-open-cache-instances=1"])
            .database()
    }

    fn shared(flavor: Flavor, options: &'static [&'static str]) -> Mysql {
        static SERVERS: Mutex<BTreeMap<(Flavor, &[&str]), Mysql>> = Mutex::new(BTreeMap::new());
        let mut servers = SERVERS.lock().unwrap_or_else(PoisonError::into_inner);
        servers.entry((flavor, options)).or_insert_with(|| Mysql::start(flavor, options)).clone()
    }

    /// A server that does not wait for its disk. Its `root` has no password.
    pub fn start(flavor: Flavor, options: &[&str]) -> Mysql {
        Mysql::durable(flavor, &[HASTE, options].concat())
    }

    pub fn durable(flavor: Flavor, options: &[&str]) -> Mysql {
        let own = if flavor == Flavor::Mariadb { &[] } else { MYSQL_DEFAULTS };
        let options = [DEFAULTS, own, options].concat().into_iter().map(String::from).collect();
        let server = Server { flavor, options, process: Mutex::new(None), port: Port::reserve(), folder: scratch() };
        let server = Mysql(Arc::new(server));
        let mut install = server.on_data(flavor.tool("mysqld", "mariadb-install-db"));
        install.args(HASTE).args(match flavor {
            Flavor::Mariadb => ["--auth-root-authentication-method=normal", "--skip-test-db"],
            _ => ["--initialize-insecure", "--innodb-redo-log-capacity=8M"],
        });
        Process::run(&mut install, "").ok();
        server.boot();
        let root = "create user if not exists root@'127.0.0.1'; grant all on *.* to root@'127.0.0.1' with grant option";
        server.admin().run(&format!("set sql_log_bin = 0; {root}"));
        server
    }

    fn on_data(&self, mut command: Command) -> Command {
        command
            .arg(format!("--datadir={}", self.data().display()))
            .arg(format!("--tmpdir={}", self.0.folder.path().display()));
        command.args(rustix::process::geteuid().is_root().then_some("--user=root"));
        command
    }

    pub fn flavor(&self) -> Flavor {
        self.0.flavor
    }

    pub fn port(&self) -> u16 {
        self.0.port.number
    }

    pub fn data(&self) -> PathBuf {
        self.0.folder.path().join("data")
    }

    pub fn socket(&self) -> PathBuf {
        self.0.folder.path().join("socket")
    }

    pub fn database(&self) -> MysqlDatabase {
        MysqlDatabase::create(self)
    }

    pub fn admin(&self) -> Box<dyn Session> {
        MysqlDatabase::existing(self, "mysql").session()
    }

    /// Starts a stopped server, and waits until it answers.
    pub fn boot(&self) {
        let mut command = self.on_data(self.flavor().tool("mysqld", "mariadbd"));
        command.args([format!("--port={}", self.port()), format!("--server-id={}", self.port())]);
        command.arg(format!("--socket={}", self.socket().display())).args(&self.0.options);
        let mut process = Process::start(&mut command);
        until("the server to start", || {
            assert!(process.is_running(), "{:?} did not start:\n{}", self.flavor(), tail(&process.stderr()));
            process.stderr().contains("ready for connections")
        });
        *self.0.process.lock().unwrap() = Some(process);
    }

    pub fn crash(&self) {
        if let Some(mut process) = self.0.process.lock().unwrap().take() {
            process.signal(Signal::KILL);
            process.finish();
        }
    }

    /// Makes this server a replica of the other, by GTID.
    pub fn follow(&self, source: &Mysql) {
        let port = source.port();
        self.admin().run(&match self.flavor() {
            Flavor::Mariadb => format!(
                "change master to master_host = '127.0.0.1', master_port = {port}, master_user = 'root', \
                 master_use_gtid = slave_pos; start replica"
            ),
            _ => format!(
                "change replication source to source_host = '127.0.0.1', source_port = {port}, source_user = 'root', \
                 source_auto_position = 1; start replica"
            ),
        });
    }

    /// Waits until this replica has applied all that its source has logged.
    pub fn catch_up(&self, source: &Mysql) {
        let (variable, function) = match self.flavor() {
            Flavor::Mariadb => ("gtid_binlog_pos", "master_gtid_wait"),
            _ => ("gtid_executed", "wait_for_executed_gtid_set"),
        };
        let end = source.admin().run(&format!("select @@global.{variable}")).concat();
        assert_eq!(self.admin().run(&format!("select {function}('{end}', {})", super::patience().as_secs())), ["0"]);
    }

    /// The binlog's files, oldest first.
    pub fn binlogs(&self) -> Vec<PathBuf> {
        let rows = self.admin().cells("show binary logs").unwrap();
        rows.iter().map(|row| self.data().join(row[0].as_ref().unwrap())).collect()
    }
}
