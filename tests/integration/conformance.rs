//! What every pair of a source and a destination has to do. The SQL here is what all the engines accept.

use crate::lab::*;

/// Runs the whole suite as a module named `$pair`, with new databases for each test.
macro_rules! conforms {
    ($pair:ident: $source:expr => $target:expr) => {
        conforms!($pair: $source => $target;
            copies_and_streams, survives_kills, holds_and_releases, an_error_holds_one_table, recopies,
            verifies_and_repairs, refuses_existing_rows, adopts_existing_rows, replaces_existing_rows,
            resolves_conflicts, guards_the_target, filters_and_renames, tears_down);
    };
    ($pair:ident: $source:expr => $target:expr; $($test:ident),*) => {
        mod $pair {
            use super::*;
            $(#[test]
            fn $test() {
                super::$test(&$source, &$target);
            })*
        }
    };
}

conforms!(postgres_to_postgres: Postgres::source(15) => Postgres::target(18));
conforms!(postgres_to_sqlite: Postgres::source(18) => Sqlite::database());
conforms!(sqlite_to_postgres: Sqlite::database() => Postgres::target(15));
conforms!(mariadb_to_mysql: Mysql::source(Flavor::Mariadb) => Mysql::target(Flavor::Mysql8));
conforms!(mysql_to_mariadb: Mysql::source(Flavor::Mysql9) => Mysql::target(Flavor::Mariadb));
conforms!(mysql_to_postgres: Mysql::source(Flavor::Mysql8) => Postgres::target(18); copies_and_streams, recopies);
conforms!(mariadb_to_sqlite: Mysql::source(Flavor::Mariadb) => Sqlite::database(); copies_and_streams, recopies);
conforms!(postgres_to_mysql: Postgres::source(18) => Mysql::target(Flavor::Mysql9); copies_and_streams, verifies_and_repairs);
conforms!(sqlite_to_mariadb: Sqlite::database() => Mysql::target(Flavor::Mariadb); copies_and_streams, verifies_and_repairs);
conforms!(sent_postgres_to_postgres: Sent::new(Postgres::source(18)) => Postgres::target(18);
    copies_and_streams, survives_kills, recopies, verifies_and_repairs, filters_and_renames);
conforms!(sent_mariadb_to_sqlite: Sent::new(Mysql::source(Flavor::Mariadb)) => Sqlite::database(); copies_and_streams, recopies);
conforms!(sqlite_to_sqlite: Sqlite::database() => Sqlite::database());

fn create_shop(source: &dyn Database) {
    source.script(&format!(
        "create table item (id integer primary key, label varchar(40) unique, stock integer);
         create table note (id integer primary key, body varchar(40));
         insert into item values {}; insert into note values (1, 'first');",
        values(1..=50, |id| format!("{id}, 'item {id}', {id}")),
    ));
}

/// The shop, copied and being followed.
fn follow_shop(source: &dyn Database, target: &dyn Database, settings: &str) -> Replicator {
    create_shop(source);
    Replicator::between(source, target, settings).following()
}

/// A changed cell, a missing row and an extra row.
fn damage(target: &dyn Database) {
    target.script(
        "update item set stock = -1 where id = 17;
         delete from item where id = 23;
         insert into item values (777, 'stray', 0);",
    );
}

fn copies_and_streams(source: &dyn Database, target: &dyn Database) {
    create_shop(source);
    source.script(
        "create table pair (a integer not null, b varchar(9) not null, n bigint, primary key (b, a));
         create table tally (word varchar(9), n integer);
         create table unused (id integer primary key);
         insert into pair values (1, 'x', 9007199254740993), (2, 'x', null), (1, 'y', 0);
         insert into tally values ('w', 1), ('w', 1), ('w', 2), (null, null);",
    );
    let replicator = Replicator::sync(source, target);
    replicator.once();
    assert_same(source, target);

    source.script(
        "insert into item values (51, 'it''s \"é\" 😀', null), (52, '', 0), (53, null, 0), (54, 'brief', 0);
         update item set label = 'parked' where id = 1;
         update item set label = 'item 1' where id = 2;
         update item set label = 'item 2' where id = 1;
         update item set id = 60 where id = 4;
         update item set id = 4 where id = 3;
         delete from item where id in (5, 54);
         update pair set a = a + 10, n = -n where b = 'x';
         update tally set n = 3 where n = 1 or n is null;
         insert into tally values ('w', 2);",
    );
    replicator.once();
    assert_same(source, target);

    replicator.start();
    source.script(
        "begin; delete from item; rollback;
         begin; delete from note; insert into note values (1, 'again'); update item set stock = 0; commit;
         delete from tally where n = 2;",
    );
    replicator.wait();
    assert_same(source, target);
    assert_eq!(replicator.table("item")["name"], source.name_of("item"));
    replicator.stop();
}

fn survives_kills(source: &dyn Database, target: &dyn Database) {
    Bank::create(source);
    let replicator = Replicator::sync(source, target);
    Bank::while_busy(source, |load| {
        replicator.once();
        Bank::while_audited(target, || {
            for round in 0..8 {
                let applied = || target.number("select count(*) from history");
                let before = applied();
                replicator.start();
                if round % 2 == 0 {
                    replicator.until("more to be applied", || applied() > before);
                }
                load.advance(round * 3);
                replicator.kill();
            }
        });
    });
    replicator.once();
    assert_same(source, target);
}

fn holds_and_releases(source: &dyn Database, target: &dyn Database) {
    let replicator = follow_shop(source, target, "");
    replicator.ok(&["hold", "item"]);
    source.script("begin; update item set stock = 0; update note set body = 'flows'; commit;");
    target.until("select body from note", "flows");
    replicator.try_wait().failed(1).says(&source.name_of("item"));

    replicator.kill();
    source.script("delete from item where id > 40; update note set body = 'still flows';");
    replicator.start();
    target.until("select body from note", "still flows");
    replicator.until_state("item", "held");
    assert_eq!(target.number("select sum(stock) from item"), 1275);

    replicator.ok(&["release", "item"]);
    replicator.wait();
    assert_same(source, target);
}

fn an_error_holds_one_table(source: &dyn Database, target: &dyn Database) {
    let replicator = follow_shop(source, target, "");
    target.script("insert into item values (777, 'taken', 0)");
    source.script("insert into item values (51, 'taken', 1); update note set body = 'flows';");
    let entry = replicator.until_state("item", "held-error");
    assert!(entry["error"].to_string().contains("label"), "{entry}");
    target.until("select body from note", "flows");
    assert_eq!(target.rows("select id from item where id > 50"), ["777"]);

    source.script("update item set stock = 2 where id = 51");
    target.script("delete from item where id = 777");
    replicator.ok(&["release", "item"]);
    replicator.wait();
    assert_same(source, target);
}

fn recopies(source: &dyn Database, target: &dyn Database) {
    Bank::create(source);
    let replicator = follow_shop(source, target, "");
    damage(target);
    target.script("delete from history");
    Bank::while_busy(source, |load| {
        for table in ["item", "history", "account"] {
            replicator.ok(&["recopy", table]);
            load.advance(5);
        }
        replicator.wait();
    });
    replicator.wait();
    assert_same(source, target);
}

fn verifies_and_repairs(source: &dyn Database, target: &dyn Database) {
    Bank::create(source);
    let replicator = follow_shop(source, target, "");
    Bank::while_busy(source, |_| {
        replicator.ok(&["verify"]);
        damage(target);
        target.script("delete from history where amount = 0");
        replicator.run(&["verify"]).failed(1).says("17").says("stock").says("23").says("777").says("history");
        replicator.ok(&["verify", "--repair"]);
        replicator.ok(&["verify"]);
    });
    replicator.wait();
    assert_same(source, target);
}

/// Leaves the target with the shop's tables, and rows that are nearly right, from a replication that is gone.
fn leave_old_rows(source: &dyn Database, target: &dyn Database) {
    create_shop(source);
    let earlier = Replicator::sync(source, target);
    earlier.once();
    earlier.ok(&["teardown"]);
    damage(target);
}

fn refuses_existing_rows(source: &dyn Database, target: &dyn Database) {
    leave_old_rows(source, target);
    target.script("delete from note");
    let before = target.rows("select * from item order by id");
    let replicator = Replicator::sync(source, target);
    for _ in 0..2 {
        replicator.try_once().failed(1).says("item").says("existing_rows");
        assert_eq!(target.rows("select * from item order by id"), before);
    }
    target.script("delete from item");
    replicator.once();
    assert_same(source, target);
}

fn takes_over(source: &dyn Database, target: &dyn Database, existing_rows: &str) {
    leave_old_rows(source, target);
    let replicator = Replicator::between(source, target, &format!("existing_rows = '{existing_rows}'"));
    for change in ["delete from item where id = 1", "update item set stock = 0 where id = 23"] {
        source.script(change);
        replicator.once();
        assert_same(source, target);
    }
}

fn adopts_existing_rows(source: &dyn Database, target: &dyn Database) {
    takes_over(source, target, "adopt");
}

fn replaces_existing_rows(source: &dyn Database, target: &dyn Database) {
    takes_over(source, target, "replace");
}

fn resolves_conflicts(source: &dyn Database, target: &dyn Database) {
    create_shop(source);
    let replicator = Replicator::between(source, target, "");
    replicator.once();
    for (id, policy) in [(1, "overwrite"), (11, "recopy")] {
        replicator.configure_between(source, target, &format!("on_conflict = '{policy}'"));
        let (updated, deleted, inserted) = (id, id + 1, id + 100);
        target.script(&format!(
            "delete from item where id in ({updated}, {deleted}); insert into item values ({inserted}, null, -1);"
        ));
        source.script(&format!(
            "update item set stock = 0 where id = {updated};
             delete from item where id = {deleted};
             insert into item values ({inserted}, '{policy}', 1);"
        ));
        replicator.once();
        assert_same(source, target);
    }
}

fn guards_the_target(source: &dyn Database, target: &dyn Database) {
    let replicator = follow_shop(source, target, "read_only = true");
    let writes = ["insert into note values (2, 'mine')", "update item set stock = 0", "delete from item"];
    // Our own writes pass the guards first, which must not leave them open.
    source.script("insert into note values (4, 'theirs'); update item set stock = 8 where id = 1");
    source.script("delete from item where id = 9");
    replicator.wait();
    for write in writes {
        assert!(target.try_script(write).is_err(), "the target took: {write}");
    }
    source.script("update item set stock = 7 where id < 9; delete from note; insert into note values (3, 'theirs');");
    replicator.ok(&["recopy", "note"]);
    replicator.wait();
    assert_same(source, target);
    replicator.stop();
    assert!(target.try_script(writes[0]).is_err(), "the guard has to outlast a recopy and a stop");

    replicator.ok(&["teardown"]);
    writes.iter().for_each(|write| target.script(write));
}

fn filters_and_renames(source: &dyn Database, target: &dyn Database) {
    let subscription = format!(
        "[subscriptions.low]
         source = 'source'
         exclude = ['no*']
         [subscriptions.low.table.'{}']
         target = '{}'
         columns = ['id', 'stock']
         where = 'stock < 10'",
        source.name_of("item"),
        target.name_of("scarce"),
    );
    let replicator = follow_shop(source, target, &subscription);
    let assert_filtered = || {
        let expected = source.rows("select id, stock from item where stock < 10 order by id");
        assert_eq!(target.rows("select * from scarce order by id"), expected);
        assert_eq!(target.tables().len(), 1);
        replicator.ok(&["verify"]);
    };
    assert_filtered();
    source.script(
        "update item set stock = 100 where id = 1;
         update item set stock = null where id = 2;
         update item set stock = 0 where id in (3, 30);
         update item set id = 400 where id = 4;
         update item set label = 'unseen' where id = 5;
         update item set stock = 41 where id = 40;
         delete from item where id in (6, 45);
         insert into item values (51, 'in', 1), (52, 'out', 99);",
    );
    replicator.wait();
    assert_filtered();
}

fn tears_down(source: &dyn Database, target: &dyn Database) {
    Bank::create(source);
    let replicator = follow_shop(source, target, "read_only = true");
    replicator.stop();
    for database in [source, target] {
        assert!(!installed(database).is_empty() || database.engine() == Engine::Mysql);
    }
    replicator.ok(&["teardown"]);
    for database in [source, target] {
        assert_eq!(installed(database), [""; 0]);
    }
    assert_same(source, target);
    source.script("update history set amount = 1; delete from item; drop table note;");
}

/// Whatever the product has put in a database.
fn installed(database: &dyn Database) -> Vec<String> {
    database.rows(match database.engine() {
        Engine::Postgres => {
            "select name from (
                 select nspname from pg_namespace union select relname from pg_class union select proname from pg_proc
                 union select tgname from pg_trigger union select evtname from pg_event_trigger
                 union select pubname from pg_publication
                 union select slot_name from pg_replication_slots where database = current_database()
             ) found (name) where name like 'afterimage%'"
        }
        Engine::Mysql => {
            "select table_name from information_schema.tables
             where table_schema = database() and table_name like '%afterimage%'
             union select trigger_name from information_schema.triggers
             where trigger_schema = database() and trigger_name like '%afterimage%'"
        }
        Engine::Sqlite => "select name from sqlite_schema where name like '%afterimage%'",
    })
}
