use afterimage_core::{Chunk, ErrorKind, LoadMode, Severity, Stored};

use super::*;

fn store(key: &str, value: Option<&str>) -> (String, Option<String>) {
    (key.into(), value.map(Into::into))
}

#[test]
fn a_new_claim_fences_the_old_one_out() {
    let target = Target::new(18, "create table t (k int primary key)");
    let (table, mut writer, mut idle) = (target.table("t", &[0]), target.writer(), target.writer());
    writer.commit(None, &[store("a", Some("1")), store("b", Some("2"))], Durability::Lazy).unwrap();
    writer.commit(None, &[store("a", Some("it's 3")), store("b", None)], Durability::Durable).unwrap();
    let mut loader = target.destination.loader().unwrap();
    loader.start(None, &table, LoadMode::Append).unwrap();
    loader.load(Chunk::Rows(&rows(["1"]))).unwrap();
    writer.write(&[set(&table, Op::Insert, &rows(["2"]))]).unwrap();

    let [second, neighbour] = [REPLICATION, "otherplace_00000000"]
        .map(|name| afterimage_postgres::destination(&target.database.url(), name).unwrap());
    assert_eq!(neighbour.claim().unwrap(), Stored::new());
    let expected = Stored::from([("a".into(), "it's 3".into())]);
    assert_eq!(second.claim().unwrap(), expected);
    for refused in [
        writer.commit(None, &[store("a", None)], Durability::Lazy),
        idle.commit(None, &[], Durability::Durable),
        loader.commit(),
    ] {
        let error = refused.unwrap_err();
        assert!(error.kind() == ErrorKind::Fatal && error.cause().contains("another instance"), "{error}");
    }
    assert_eq!((second.claim().unwrap(), target.database.number("select count(*) from t")), (expected, 0));

    let mut last = second.writer().unwrap();
    second.teardown().unwrap();
    second.teardown().unwrap();
    assert_eq!(last.commit(None, &[], Durability::Lazy).unwrap_err().kind(), ErrorKind::Fatal);
    neighbour.writer().unwrap().commit(None, &[], Durability::Lazy).unwrap();
}

#[test]
fn a_durable_commit_carries_the_lazy_ones_through_a_crash() {
    let server = Postgres::start(18, &[("synchronous_commit", "off"), ("wal_writer_delay", "10s")]);
    let target = Target::on(server.database(), "");
    let mut writer = target.writer();
    writer.commit(None, &[store("a", Some("1"))], Durability::Lazy).unwrap();
    writer.commit(None, &[], Durability::Durable).unwrap();
    server.crash();
    assert_eq!(writer.commit(None, &[], Durability::Lazy).unwrap_err().kind(), ErrorKind::Transient);
    server.boot();
    assert_eq!(target.destination.claim().unwrap()["a"], "1");
}

#[test]
fn guards_stop_every_write_but_ours() {
    let script = "create table parent (k int primary key) partition by list (k);
                  create table leaf partition of parent default;
                  create table free (k int); insert into leaf values (1)";
    let target = Target::new(14, script);
    let [leaf, free] = ["leaf", "free"].map(|name| target.table(name, &[0]));
    target.destination.guard(&[leaf.clone(), free]).unwrap();
    target.destination.guard(std::slice::from_ref(&leaf)).unwrap();
    target.database.script("insert into free values (1)");
    for write in ["insert into @ values (2)", "update @ set k = 2", "delete from @", "truncate @"] {
        for name in ["leaf", "parent"] {
            let error = target.database.session().try_run(&write.replace('@', name)).unwrap_err();
            assert!(error.contains("public.leaf is a read-only replica"), "{error}");
        }
    }
    apply(&mut *target.writer(), &[Step::Truncate(std::slice::from_ref(&leaf)), set(&leaf, Op::Insert, &rows(["5"]))]);
    target.destination.teardown().unwrap();
    assert_eq!(target.database.rows("insert into leaf values (6); table parent"), ["5", "6"]);
    assert_eq!(target.database.number("select count(*) from pg_namespace where nspname like 'afterimage%'"), 0);
}

#[test]
fn the_statements_that_check_prints_mend_the_target() {
    for version in [14, 18] {
        let database = Postgres::start(version, &[]).database();
        database.script(
            r#"create role "Ann" login; create table t (k int);
               create trigger noisy before update on t
               for each row execute function suppress_redundant_updates_trigger();
               alter table t enable always trigger noisy"#,
        );
        let destination = afterimage_postgres::destination(&database.url_as("Ann"), REPLICATION).unwrap();
        let faults =
            || destination.check().into_iter().filter(|finding| finding.severity != Severity::Ok).collect::<Vec<_>>();
        let found = faults();
        assert_eq!(found.iter().filter(|finding| finding.severity == Severity::Problem).count(), 2, "{found:?}");
        assert!(found.iter().any(|finding| finding.message.contains("trigger noisy on public.t")), "{found:?}");
        assert!(destination.claim().unwrap_err().remedy().unwrap().contains("session_replication_role"));

        found.iter().for_each(|finding| database.script(finding.remedy.as_ref().unwrap()));
        assert!(faults().is_empty(), "{:?}", faults());
        destination.claim().unwrap();
        destination.writer().unwrap().commit(None, &[store("a", Some("1"))], Durability::Durable).unwrap();
    }
}
