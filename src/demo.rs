//! `demo`: a busy shop in one SQLite file, replicated into another by the real engine, in a temporary folder.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use afterimage_core::{Error, Result, joined};
use afterimage_engine::{Engine, Scope, State, VerifyOptions, VerifyProgress, VerifyReport};
use indicatif::HumanCount;
use rand::Rng;
use rusqlite::{Connection, TransactionBehavior};

use crate::config::{Job, SyncJob};
use crate::dashboard::Dashboard;
use crate::host::host;
use crate::output::tell;
use crate::state::{StateFolder, Tenure};

const CUSTOMERS: u32 = 2000;
const PRODUCTS: u32 = 500;

const SHOP: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, email TEXT NOT NULL UNIQUE);
    CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT NOT NULL, cents INTEGER NOT NULL, stock INTEGER NOT NULL);
    CREATE TABLE orders (
        id INTEGER PRIMARY KEY, customer INTEGER NOT NULL REFERENCES customers,
        placed DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP, state TEXT NOT NULL DEFAULT 'placed'
    );
    CREATE TABLE order_lines (
        order_id INTEGER NOT NULL REFERENCES orders ON DELETE CASCADE, product INTEGER NOT NULL REFERENCES products,
        quantity INTEGER NOT NULL, PRIMARY KEY (order_id, product)
    );
    CREATE INDEX orders_by_customer ON orders (customer);";

const MIGRATION: &str = "ALTER TABLE orders ADD COLUMN gift BOOLEAN NOT NULL DEFAULT 0";

/// What the thread that runs the shop shares with the one that watches.
#[derive(Default)]
struct Shop {
    orders: AtomicU64,
    migrate: AtomicBool,
    closed: AtomicBool,
}

/// Runs the shop for this many seconds, and returns the closing comparison.
pub fn run(seconds: u32, dashboard: Option<Dashboard>) -> Result<VerifyReport> {
    let folder = tempfile::Builder::new().prefix("afterimage-demo-").tempdir().map_err(failed)?;
    let [source, target] = ["shop.db", "replica.db"].map(|name| folder.path().join(name));
    let mut connection = open_shop(&source).map_err(failed)?;
    let [source, target] = [source, target].map(|path| format!("sqlite:{}", path.display()));
    tell(format!("A shop takes orders for {seconds} s. This does what the following command would:\n"));
    tell(format!("  afterimage sync {source} {target}\n"));

    let job = Job::Sync(SyncJob::between(source, target)?);
    let state = StateFolder(folder.path().join("state"));
    host(&state, &job, Tenure::Job, |engine| {
        dashboard.map(|dashboard| dashboard.serve(&state, &job, engine)).transpose()?;
        let shop = Shop::default();
        std::thread::scope(|scope| {
            let trading = scope.spawn(|| trade(&mut connection, &shop));
            let watched = watch(engine, &shop, seconds);
            shop.closed.store(true, Relaxed);
            joined(trading.join()).map_err(failed).and(watched)
        })?;
        // Whatever was paused or held from the dashboard has to catch up first.
        engine.resume("target")?;
        for table in engine.status().tables.iter().filter(|table| table.state == State::Held) {
            engine.release(&table.name, Scope::default(), false, false)?;
        }
        tell("\nThe shop has closed. `afterimage verify` compares the two files:\n");
        engine.verify(&VerifyOptions::default(), &VerifyProgress::default())
    })
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::fatal(format!("the demo's shop failed: {error}")).with_remedy("set TMPDIR to a local folder with free space")
}

fn open_shop(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path)?;
    connection.execute_batch(SHOP)?;
    let numbers = "WITH numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT ?1)";
    let customers = "INSERT INTO customers SELECT n, 'Customer ' || n, n || '@example.com' FROM numbers";
    let products = "INSERT INTO products SELECT n, 'Product ' || n, 99 + n * 37 % 5000, 10000 FROM numbers";
    connection.execute(&format!("{numbers} {customers}"), [CUSTOMERS])?;
    connection.execute(&format!("{numbers} {products}"), [PRODUCTS])?;
    Ok(connection)
}

/// Each transaction places an order, and ships or cancels an earlier one.
fn trade(connection: &mut Connection, shop: &Shop) -> rusqlite::Result<()> {
    let (mut random, opened) = (rand::rng(), Instant::now());
    while !shop.closed.load(Relaxed) {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if shop.migrate.swap(false, Relaxed) {
            transaction.execute_batch(MIGRATION)?;
        }
        let run =
            |sql: &str, values: &[i64]| transaction.prepare_cached(sql)?.execute(rusqlite::params_from_iter(values));
        run("INSERT INTO orders (customer) VALUES (?1)", &[random.random_range(1..=CUSTOMERS).into()])?;
        let order = transaction.last_insert_rowid();
        let lines = random.random_range(1..=4);
        for product in rand::seq::index::sample(&mut random, PRODUCTS as usize, lines) {
            let (product, quantity) = (product as i64 + 1, random.random_range(1..=3));
            run("INSERT INTO order_lines VALUES (?1, ?2, ?3)", &[order, product, quantity])?;
            run("UPDATE products SET stock = stock - ?2 WHERE id = ?1", &[product, quantity])?;
        }
        match random.random_ratio(1, 20) {
            true => run("DELETE FROM orders WHERE id = ?1", &[order - 100])?,
            false => run("UPDATE orders SET state = 'shipped' WHERE id = ?1", &[order - 100])?,
        };
        transaction.commit()?;
        shop.orders.fetch_add(1, Relaxed);
        // Customers come in waves.
        let lull = 1.0 - (opened.elapsed().as_secs_f64() / 7.0).cos();
        std::thread::sleep(Duration::from_secs_f64(0.0005 + 0.0005 * lull));
    }
    Ok(())
}

/// Prints a line of progress each second, and has the shop change its schema halfway.
fn watch(engine: &Engine, shop: &Shop, seconds: u32) -> Result<()> {
    engine.wait(None)?;
    let began = Instant::now();
    for second in 1..=seconds {
        if second == seconds / 2 + 1 {
            tell(format!("       the shop runs: {MIGRATION}"));
            shop.migrate.store(true, Relaxed);
        }
        std::thread::sleep(Duration::from_secs(second.into()).saturating_sub(began.elapsed()));
        let orders = HumanCount(shop.orders.load(Relaxed)).to_string();
        for replica in engine.status().destinations {
            let (changes, lag) = (HumanCount(replica.changes).to_string(), replica.lag_seconds * 1000.0);
            tell(format!("{second:>3} s  {orders:>7} orders  {changes:>8} changes applied  {lag:>4.0} ms behind"));
        }
        if engine.is_stopping() {
            return Err(Error::fatal("the demo was interrupted"));
        }
    }
    Ok(())
}
