//! Telling what any replication has installed from what the user has only named like it.

use afterimage_core::REPLICATION_PATTERN;

/// Fills in `{own_name}`, a quoted pattern for our schemas and triggers, and `{users_schema}`, a condition on `nspname`.
pub fn expand(sql: &str) -> String {
    sql.replace("{users_schema}", "nspname !~ '^(pg_|information_schema$)' AND nspname !~ {own_name}")
        .replace("{own_name}", &format!("'^afterimage_(target_|guard_)?({REPLICATION_PATTERN})(_|$)'"))
}
