//! A source whose WAL does not continue the log is refused, and one whose WAL does is not.

use super::*;

fn fresh(version: u32, settings: &[(&str, &str)]) -> (Postgres, PgDatabase, Tap) {
    let server = Postgres::start(version, settings);
    let database = server.database();
    database.script("create table t (id int primary key)");
    let tap = Tap::on(&database);
    (server, database, tap)
}

#[track_caller]
fn assert_refused(tap: &Tap, words: &str) {
    let cause = tap.refusal();
    assert!(cause.contains(words), "{cause}");
}

#[test]
fn a_slot_that_was_read_dropped_made_again_or_invalidated_is_refused() {
    let (server, database, tap) = fresh(16, &[("max_slot_wal_keep_size", "1MB")]);
    let (read, replaced, lost) = (tap, Tap::on(&database), Tap::on(&database));
    database.script("insert into t values (1)");

    database.rows(&read.slot("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())"));
    assert_refused(&read, "ahead of the log");

    database.rows(&replaced.slot("pg_drop_replication_slot(slot_name)"));
    assert_refused(&replaced, "is gone");
    database.rows(&format!("select pg_create_logical_replication_slot('{}', 'pgoutput')", replaced.name));
    assert_refused(&replaced, "ahead of the log");

    database.script(&"select txid_current(), pg_switch_wal(); checkpoint;".repeat(3));
    assert_refused(&lost, "invalidated");

    let other = server.database();
    let elsewhere = Tap { source: afterimage_postgres::source(&other.url(), "otherplace_00000000").unwrap(), ..lost };
    assert_refused(&elsewhere, "another database");
}

#[test]
fn a_dropped_publication_is_refused() {
    let database = Postgres::source(18);
    let tap = Tap::on(&database);
    database.script(&format!("drop publication {0}; create publication {0}", tap.name));
    assert_refused(&tap, "publication");
}

#[test]
fn a_source_restored_with_its_slot_is_refused_even_after_it_has_written_more() {
    let (server, database, mut tap) = fresh(15, &[]);
    let (data, copy) = (server.data(), server.data().with_extension("copy"));
    server.stop();
    replace_folder(&data, &copy);
    server.boot();
    database.script("insert into t select generate_series(1, 100)");
    assert_eq!(tap.catch_up().len(), 100);

    // A crash takes the slot back as well, but not the WAL.
    server.crash();
    server.boot();
    tap.restart().unwrap();
    database.script("insert into t values (0)");
    assert_eq!(tap.catch_up(), ["Insert t 0"]);

    server.crash();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&copy, &data).unwrap();
    server.boot();
    assert_refused(&tap, "restored");
    database.script("insert into t select generate_series(1, 5000)");
    assert_refused(&tap, "no longer has the commit");
}

#[test]
fn a_promoted_standby_is_followed_only_if_it_has_all_that_the_log_has() {
    let (server, database, mut tap) = fresh(17, &[("hot_standby_feedback", "on")]);
    let (current, stale) = (server.standby(), server.standby());
    stale.promote();

    database.script("select pg_create_physical_replication_slot('standby'); insert into t values (1)");
    let conninfo = format!("host=127.0.0.1 port={} user=postgres dbname=postgres", server.port());
    current.admin().run(&format!("alter system set primary_conninfo = '{conninfo}'"));
    current.set("primary_slot_name", "standby");
    current.set("sync_replication_slots", "on");
    current.restart();
    let synced = tap.slot("synced and not temporary");
    let (mut records, mut standby) = (Vec::new(), current.admin());
    // The standby keeps the slot only once it has moved past what the standby no longer has.
    until("the slot to reach the standby", || {
        database.script("select txid_current(); select pg_log_standby_snapshot()");
        records.extend(tap.catch_up());
        standby.run(&synced) == ["t"]
    });
    assert_eq!(records, ["Insert t 1"]);
    let promoted = database.on(&current);
    promoted.until(&format!("select pg_last_wal_replay_lsn() >= '{}'", tap.log.end()), "t");
    current.promote();

    let replication = tap.name.replace("afterimage_", "");
    let at = |server: &Postgres| format!("postgres://postgres@127.0.0.1:{}/{}", server.port(), database.name);
    tap.source = afterimage_postgres::source(&at(&stale), &replication).unwrap();
    assert_refused(&tap, "promoted or restored");
    tap.source = afterimage_postgres::source(&at(&current), &replication).unwrap();
    tap.restart().unwrap();
    promoted.script("insert into t values (2)");
    assert_eq!(tap.catch_up(), ["Insert t 2"]);
}

#[test]
fn a_slot_that_is_in_use_is_waited_for() {
    let (_server, database, mut tap) = fresh(18, &[]);
    let (folder, goal) = (scratch(), AtomicU64::new(u64::MAX));
    tap.during(|tap| {
        // A peek has the slot too, but lets go of it.
        database.until(&tap.slot("active_pid in (select pid from pg_stat_replication)"), "t");
        let resume = tap.log.resume();
        let log = Log::create(folder.path(), Settings::default(), &resume).unwrap();
        let mut sink =
            Until { position: resume.position, writer: log.writer(true).unwrap(), goal: &goal, stall: &tap.stall };
        let error = tap.source.capture(resume, &mut sink).unwrap_err();
        assert!(error.kind() == ErrorKind::Transient && error.cause().contains("is active"), "{error}");
    });
}
