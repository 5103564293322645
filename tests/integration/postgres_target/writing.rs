use std::collections::BTreeMap;

use afterimage_core::{Change, ErrorKind, Miss};

use super::*;

/// Sizes that take single statements, probed sets and joined sets.
const SIZES: [usize; 3] = [4, 60, 2400];

/// Every table has a key `k`, then `n` and `note`.
const KEYED: &str = r#"
    create extension citext;
    create domain short as varchar(9) not null;
    create table plain (k int primary key, n bigint, note text);
    create table folded (k citext primary key, n numeric(9), note varchar(20));
    create table typed (k short primary key, n int, note text, twice int generated always as (n * 2) stored);
    create table counted (k int generated always as identity primary key,
                          n int generated always as identity, note text);
    create table unindexed (k int, n int, note text);
    create table split (k int primary key, n int, note text) partition by hash (k);
    create table split_0 partition of split for values with (modulus 2, remainder 0);
    create table split_1 partition of split for values with (modulus 2, remainder 1);
    create table heir () inherits (plain);
    insert into heir values (1, 1, 'stays');
"#;

fn keyed_tables_follow_a_model(version: u32) {
    let target = Target::new(version, KEYED);
    let mut writer = target.writer();
    for name in ["plain", "folded", "typed", "counted", "unindexed", "split"] {
        let table = target.table(name, &[0]);
        for size in SIZES {
            let mut model = BTreeMap::new();
            let mut change = |op, every: usize, cells: &dyn Fn(usize) -> [String; 2]| {
                let keys = if op == Op::Put { size - 2..size + size.min(20) } else { 0..size };
                let lines = keys.step_by(every).map(|k| {
                    let row: &mut [String; 2] = model.entry(k).or_default();
                    row.iter_mut().zip(cells(k)).filter(|(_, new)| new != UNSENT).for_each(|(old, new)| *old = new);
                    if matches!(op, Op::Delete | Op::Erase) {
                        model.remove(&k);
                    }
                    format!("{k}|{}", cells(k).join("|"))
                });
                apply(&mut *writer, &[set(&table, op, &rows(lines))]);
                let from = if name == "split" { name.into() } else { format!("only {name}") };
                let found = target
                    .database
                    .rows(&format!("analyze {name}; select k, n, note from {from} order by k::text::int"));
                let expected: Vec<_> = model.iter().map(|(k, row)| format!("{k}|{}", row.join("|"))).collect();
                assert!(found == expected, "{name} differs after {op:?} of {size} rows");
            };
            let unsent = |_| [UNSENT; 2].map(String::from);
            change(Op::Insert, 1, &|k| [k.to_string(), "a\t\\N\n\"{,}".into()]);
            change(Op::Update, 1, &|k| [(k + k % 2).to_string(), ["NULL", UNSENT, "", "\\."][k % 4].into()]);
            change(Op::Update, 2, &unsent);
            change(Op::Put, 1, &|_| ["7".into(), "put".into()]);
            change(Op::Delete, 2, &unsent);
            change(Op::Erase, 1, &unsent);
            apply(&mut *writer, &[Step::Truncate(std::slice::from_ref(&table))]);
        }
    }
    assert_eq!(target.database.rows("table heir"), ["1|1|stays"]);
}

#[test]
fn keyed_tables_follow_a_model_on_14() {
    keyed_tables_follow_a_model(14);
}

#[test]
fn keyed_tables_follow_a_model_on_18() {
    keyed_tables_follow_a_model(18);
}

#[test]
fn a_keyless_delete_takes_one_exactly_equal_row() {
    let target = Target::new(
        18,
        "create table bare (k int, n numeric, j json);
         create table split (k int, n numeric, j json) partition by hash (k);
         create table split_0 partition of split for values with (modulus 2, remainder 0);
         create table split_1 partition of split for values with (modulus 2, remainder 1);
         create table deferred (k int primary key deferrable, n numeric, j json)",
    );
    let mut writer = target.writer();
    for name in ["bare", "split", "deferred"] {
        let table = target.table(name, &[]);
        for size in [2, 40] {
            let each_k =
                |cells: &[&str]| rows((0..size).flat_map(|k| cells.iter().map(move |cells| format!("{k}|{cells}"))));
            let all = each_k(&["1.0|{}", "1.00|{}", "1.00|{}", "1.00|{}", "1.00|{ }", "NULL|NULL"]);
            apply(&mut *writer, &[Step::Truncate(std::slice::from_ref(&table)), set(&table, Op::Insert, &all)]);
            apply(&mut *writer, &[set(&table, Op::Delete, &each_k(&["1.00|{}", "NULL|NULL", "1.00|{}"]))]);
            let left = target.database.rows(&format!(
                r#"select count(*), n::text collate "C", j::text from {name} group by 2, 3 order by 2, 3"#
            ));
            assert_eq!(left, ["1.0|{}", "1.00|{ }", "1.00|{}"].map(|cells| format!("{size}|{cells}")), "{name}");
            let missed = writer.write(&[set(&table, Op::Delete, &each_k(&["1.0|{}", "1.0|{}"]))]).unwrap();
            assert_eq!(missed, [Miss { step: 0, change: None }]);
            writer.roll_back().unwrap();
        }
    }
}

#[test]
fn misses_and_failures_name_their_change() {
    let target = Target::new(18, "create table t (k int primary key, u text unique); insert into t values (1, 'a')");
    let (table, mut writer) = (target.table("t", &[0]), target.writer());
    let each = |writer: &mut dyn Writer, ops: &[Op], lines: &[&str]| {
        let rows = rows(lines);
        let changes = ops.iter().zip(rows.iter()).map(|(&op, row)| Change::new(op, row)).collect();
        writer.write(&[Step::Each { table: &table, changes: Vec::new() }, Step::Each { table: &table, changes }])
    };
    let ops = [Op::Insert, Op::Insert, Op::Update, Op::Erase, Op::Delete];
    let missed = each(&mut *writer, &ops, &["1|x", "2|b", "3|c", "3|?", "3|?"]).unwrap();
    assert_eq!(missed, [0, 2, 4].map(|change| Miss { step: 1, change: Some(change) }));
    writer.commit(None, &[], Durability::Lazy).unwrap();

    for bad in ["4|a", "four|d", "4|?"] {
        let failure = each(&mut *writer, &[Op::Insert; 3], &["3|c", bad, "5|e"]).unwrap_err();
        assert_eq!((failure.step, failure.change, failure.error.kind()), (1, Some(1), ErrorKind::Data), "{bad}");
        writer.roll_back().unwrap();
        let many = rows((10..5000).map(|k| if k == 20 { bad.into() } else { format!("{k}|{k:0>200}") }));
        assert_eq!(writer.write(&[set(&table, Op::Insert, &many)]).unwrap_err().error.kind(), ErrorKind::Data);
        writer.roll_back().unwrap();
    }
    assert_eq!(target.database.rows("table t order by k"), ["1|a", "2|b"]);
}

#[test]
fn an_identity_key_moves_with_its_unsent_cells_and_cascades_nowhere() {
    let target = Target::new(
        18,
        "create table t (k int generated always as identity primary key, body text);
         create table child (k int references t on delete cascade);
         insert into t (body) values ('kept'); insert into child values (1)",
    );
    let table = target.table("t", &[0]);
    target.database.script("alter table t add local text; update t set local = 'ours'");
    let both = rows(["1|?", "9|?"]);
    let [old, row] = both.iter().collect::<Vec<_>>()[..] else { unreachable!() };
    let changes = vec![Change { old: Some(old), ..Change::new(Op::Update, row) }];
    apply(&mut *target.writer(), &[Step::Each { table: &table, changes }]);
    assert_eq!(target.database.rows("table t; table child"), ["9|kept|ours", "1"]);
}

#[test]
fn truncate_spares_a_table_that_refers_to_it() {
    let script = "create table t (k int primary key); create table child (k int references t on delete cascade);
                  insert into t values (1); insert into child values (1)";
    let target = Target::new(18, script);
    apply(&mut *target.writer(), &[Step::Truncate(&[target.table("t", &[0])])]);
    assert_eq!(target.database.value("select (select count(*) from t), (select count(*) from child)"), "0|1");
}

#[test]
fn a_narrower_column_takes_what_fits_and_refuses_the_rest() {
    let target = Target::new(18, "create table t (k int primary key, v text)");
    for (defined, actual, fits, lossy) in [
        ("numeric", "numeric(5,2)", "1.5", "1.005"),
        ("text", "varchar(2)", "ab", "ab "),
        ("float8", "float4", "0.5", "0.1"),
        ("timestamp", "timestamp(0)", "2026-01-01 10:00:00", "2026-01-01 10:00:00.5"),
        ("timestamp", "date", "2026-01-01 00:00:00", "2026-01-01 10:00:00"),
    ] {
        let retype =
            |name| target.database.script(&format!("delete from t; alter table t alter v type {name} using null"));
        retype(defined);
        let (table, mut writer) = (target.table("t", &[0]), target.writer());
        let [fits, lossy] = [fits, lossy].map(|value| rows([format!("1|{value}")]));
        apply(&mut *writer, &[set(&table, Op::Insert, &lossy)]);

        // Even a writer that has its statements prepared notices.
        retype(actual);
        assert_eq!(writer.write(&[set(&table, Op::Insert, &lossy)]).unwrap_err().error.kind(), ErrorKind::Transient);
        drop(writer);
        let mut writer = target.writer();
        apply(&mut *writer, &[set(&table, Op::Insert, &fits)]);
        let error = writer.write(&[set(&table, Op::Update, &lossy)]).unwrap_err().error;
        assert!(error.kind() == ErrorKind::Data && error.to_string().contains("ALTER COLUMN \"v\""), "{error}");
    }
}

#[test]
fn no_batch_scans_a_table_that_the_planner_thinks_empty() {
    let target = Target::new(
        18,
        "create table t (k int primary key, n int) with (autovacuum_enabled = off, vacuum_truncate = off);
         insert into t select generate_series(1, 20000); delete from t; vacuum analyze t",
    );
    let (table, mut writer) = (target.table("t", &[0]), target.writer());
    let keys = |count: usize| rows((0..count).map(|k| format!("{k}|{count}")));
    let updates: Vec<_> = SIZES.iter().map(|&size| keys(size)).collect();
    let all = keys(20_000);
    let mut steps = vec![set(&table, Op::Erase, &updates[1]), set(&table, Op::Insert, &all)];
    steps.extend(updates.iter().map(|rows| set(&table, Op::Update, rows)));
    let read = "select seq_tup_read + idx_tup_fetch from pg_stat_user_tables where relname = 't'";
    let before = target.database.number(read);
    apply(&mut *writer, &steps);
    drop(writer);
    let total: usize = SIZES.iter().sum();
    target.database.until("select n_tup_upd from pg_stat_user_tables where relname = 't'", &total.to_string());
    assert!(target.database.number(read) - before <= 2 * total as i64);
}

#[test]
fn a_keyless_table_is_searched_by_an_index_only_where_that_narrows_the_search() {
    for (column, most_rows_read) in [("n", 1000), ("parity", 2 * 20_000)] {
        let target = Target::new(
            18,
            &format!(
                "create table t as select g as n, g % 2 as parity from generate_series(1, 20000) g;
                 create index on t ({column}); analyze t; select pg_stat_force_next_flush()"
            ),
        );
        let (table, mut writer) = (target.table("t", &[]), target.writer());
        let read = "select seq_tup_read + idx_tup_fetch from pg_stat_user_tables where relname = 't'";
        let before = target.database.number(read);
        apply(&mut *writer, &[set(&table, Op::Delete, &rows((19_000..19_100).map(|n| format!("{n}|{}", n % 2))))]);
        drop(writer);
        target.database.until("select n_tup_del from pg_stat_user_tables where relname = 't'", "100");
        assert!(target.database.number(read) - before <= most_rows_read, "{column}");
    }
}

#[test]
fn among_tables_that_are_read_together_a_failure_names_its_own() {
    let target =
        Target::new(18, "create table a (k int primary key); create table b (like a); create table c (like a)");
    let (tables, row) = (["a", "b", "c"].map(|name| target.table(name, &[0])), rows(["1"]));
    let steps = tables.each_ref().map(|table| set(table, Op::Insert, &row));
    let (mut locker, mut writer) = (target.database.session(), target.writer());
    writer.set_impatient(true).unwrap();
    locker.run("begin; lock b");
    assert_eq!(writer.write(&steps).unwrap_err().step, 1);
    locker.run("drop table c; commit");
    writer.roll_back().unwrap();
    assert_eq!(writer.write(&steps).unwrap_err().step, 2);
}

#[test]
fn an_impatient_writer_gives_way_to_a_lock() {
    let target = Target::new(18, "create table t (k int primary key); insert into t values (1)");
    let (table, mut writer, mut other) = (target.table("t", &[0]), target.writer(), target.database.session());
    other.run("begin; select from t for update");
    writer.set_impatient(true).unwrap();
    assert_eq!(writer.write(&[set(&table, Op::Delete, &rows(["1"]))]).unwrap_err().error.kind(), ErrorKind::Transient);
}
