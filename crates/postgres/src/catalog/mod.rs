//! The one reader of PostgreSQL's catalogs, for versions 14 to 18.
//!
//! The same SQL describes an object for a snapshot, for the event trigger and for the destination, so the three
//! cannot disagree. It must run with no schema of the user's in the search path: then every name comes out qualified.

mod description;
mod disguise;
mod item;
mod text;

use std::sync::LazyLock;

use afterimage_core::{Object, Result};
pub use description::Description;
pub use disguise::disguise;
pub use item::{Attribute, Generated, IndexFacts, Item, ItemKind, Reference, compact};
pub use text::tokens;

use crate::client::{Connection, ident, text_array};

/// The `SET` clauses for a function that calls those of [`functions`]: they fix the text that comes out, and the plans.
pub const SETTINGS: &str = "SET search_path = pg_catalog, pg_temp SET DateStyle = 'ISO, MDY' \
    SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3 SET bytea_output = hex \
    SET lc_monetary = 'C' SET standard_conforming_strings = on SET quote_all_identifiers = off \
    SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off";

/// An expression for the options of the sequence `s`.
pub const SEQUENCE_OPTIONS: &str = include_str!("sql/sequence_options.sql");

/// Each catalog of described objects, with the query for an object's items.
const CLASSES: [(&str, &str); 10] = [
    ("pg_class", include_str!("sql/relation.sql")),
    ("pg_namespace", include_str!("sql/schema.sql")),
    ("pg_extension", include_str!("sql/extension.sql")),
    ("pg_type", include_str!("sql/type.sql")),
    ("pg_proc", include_str!("sql/routine.sql")),
    ("pg_collation", include_str!("sql/collation.sql")),
    ("pg_operator", include_str!("sql/operator.sql")),
    ("pg_cast", include_str!("sql/cast.sql")),
    ("pg_ts_dict", include_str!("sql/dictionary.sql")),
    ("pg_ts_config", include_str!("sql/search_configuration.sql")),
];

/// For each of [`CLASSES`], the query that describes the object `$1`.
static QUERIES: LazyLock<[String; 10]> =
    LazyLock::new(|| CLASSES.map(|(_, items)| assemble(items).replace("[[", "").replace("]]", "")));

fn code(sql: &str) -> String {
    sql.lines().filter(|line| !line.trim_start().starts_with("--")).collect::<Vec<_>>().join("\n")
}

/// The query for a table that passes `plain.sql`. Starting a query costs more than running it for one object, and
/// the server starts even the parts that it will not run.
fn plain_query() -> String {
    assemble(CLASSES[0].1).split("[[").map(|piece| piece.split_once("]]").map_or(piece, |(_, kept)| kept)).collect()
}

fn assemble(items: &str) -> String {
    let mut items = code(items)
        .replace("{columns}", &code(include_str!("sql/columns.sql")))
        .replace("{sequence_options}", &code(SEQUENCE_OPTIONS));
    if let Some((before, rest)) = items.split_once("{carried ") {
        let (arguments, after) = rest.split_once('}').expect("a closing brace");
        let (class, schema) = arguments.split_once(' ').expect("a catalog and a schema");
        let carried = code(include_str!("sql/carried.sql")).replace("{class}", class).replace("{schema}", schema);
        items = format!("{before}{carried}{after}");
    }
    code(include_str!("sql/describe.sql")).replace("{items}", &crate::names::expand(&items))
}

/// The statements that create the functions of `functions.sql` in a schema.
pub fn functions(schema: &str) -> String {
    let branches = CLASSES.iter().zip(QUERIES.iter()).map(|((class, _), query)| {
        format!("IF $1 = '{class}'::regclass THEN RETURN ({}); END IF;\n", query.replace("$1", "$2"))
    });
    include_str!("sql/functions.sql")
        .replace("{is_plain}", &code(include_str!("sql/plain.sql")))
        .replace("{describe_plain}", &plain_query())
        .replace("{describe}", &branches.collect::<String>())
        .replace("{home}", &ident(schema))
}

/// Names the connection's database. A copy of a server has its system identifier, but not its time of start.
pub fn database(connection: &mut Connection) -> Result<String> {
    let sql = "SELECT concat_ws('/', extract(epoch FROM pg_postmaster_start_time()), current_database())";
    Ok(connection.query_one(sql, &[])?.text(0).into())
}

/// The record of an object that was dropped. `class` is its catalog's name.
pub fn dropped(class: &str, oid: u32, label: impl Into<String>) -> Object {
    Object { id: format!("{class}:{oid}"), label: label.into(), native: None }
}

/// Describes those of the given relations that exist.
pub fn read_tables(connection: &mut Connection, oids: &[u32]) -> Result<Vec<Description>> {
    describe(connection, "pg_class", "SELECT unnest($1::oid[])", &[&text_array(oids.iter().map(u32::to_string))])
}

/// Describes the objects of one catalog whose oids a query gives. Outside a transaction, JIT must already be off.
pub fn describe(connection: &mut Connection, class: &str, objects: &str, with: &[&str]) -> Result<Vec<Description>> {
    let Some(at) = CLASSES.iter().position(|(name, _)| *name == class) else { return Ok(Vec::new()) };
    if connection.in_transaction() {
        // Compiling this query would take far longer than running it.
        connection.execute("SET LOCAL jit = off")?;
    }
    let query = format!("SELECT ({}) FROM ({objects}) listed(id)", QUERIES[at].replace("$1", "listed.id"));
    connection.query(&query, with)?.iter().filter_map(|row| row.get(0)).map(Description::parse).collect()
}
