//! What the user has named like our own objects is replicated, or is said not to be.

use crate::lab::*;

#[test]
fn postgres_schemas_and_triggers_that_only_begin_like_ours_are_replicated() {
    let (source, target) = Postgres::pair(18);
    let create = |schema: &str| {
        source.script(&format!(
            "create schema {schema}; create table {schema}.t (id serial primary key); insert into {schema}.t default values;
             create function {schema}.f() returns trigger language plpgsql as 'begin return new; end';
             create trigger {schema} before insert on {schema}.t for each row execute function {schema}.f()"
        ))
    };
    let schemas = ["afterimage", "afterimage_target_app", "afterimages", "afterimage_old_2020"];
    schemas[..2].iter().for_each(|schema| create(schema));
    let replicator = Replicator::between(&source, &target, "read_only = true").following();
    assert!(replicator.ok(&["check"]).contains("2 tables are selected"));
    schemas[2..].iter().for_each(|schema| create(schema));
    schemas.iter().for_each(|schema| source.script(&format!("insert into {schema}.t default values")));
    replicator.wait();
    for schema in schemas {
        assert_eq!(
            target.rows(&format!("select id, last_value from {schema}.t, {schema}.t_id_seq order by 1")),
            ["1|2", "2|2"]
        );
        assert_eq!(target.number(&format!("select count(*) from pg_trigger where tgname = '{schema}'")), 1);
    }

    // The first replication's schema and the triggers of its stop are not the user's to a second one.
    replicator.cut_over(&[]);
    let other = Postgres::target(18);
    Replicator::sync(&source, &other).once();
    assert_eq!(other.number("select count(*) from pg_trigger where not tgisinternal"), 4);
    assert_eq!(other.number("select count(*) from pg_tables where tablename = 'settings'"), 0);
}

#[test]
fn check_names_a_table_that_is_left_out_for_its_name() {
    let sources: [&dyn Database; 2] = [&Sqlite::database(), &Mysql::source(Flavor::Mariadb)];
    for source in sources {
        source.script("create table t (id int primary key); create table _afterimage_notes (id int primary key)");
        let target = Sqlite::database();
        let replicator = Replicator::sync(source, &target).following();
        let said = replicator.ok(&["check"]);
        assert!(
            said.contains("_afterimage_notes is not replicated") && said.matches("not replicated").count() == 1,
            "{said}"
        );
    }
}
