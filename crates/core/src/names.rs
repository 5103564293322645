//! The form of a replication's name, which is part of all that it installs.

use crate::Finding;

/// As a regular expression: a state folder's id and a hash of one end, or a replay's time and part.
pub const REPLICATION_PATTERN: &str = "[a-z0-9]{10}_[0-9a-f]{8}|replay[0-9a-f]{10,}_[0-9]+";

/// Whether the text is a name that fits [`REPLICATION_PATTERN`], alone or before a `_`.
pub fn starts_with_replication(text: &str) -> bool {
    let mut parts = text.split('_');
    let (first, second) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let is_within =
        |text: &str, last: u8| text.bytes().all(|byte| byte.is_ascii_digit() || (b'a'..=last).contains(&byte));
    match first.strip_prefix("replay").filter(|time| time.len() >= 10) {
        Some(time) => is_within(time, b'f') && !second.is_empty() && second.bytes().all(|byte| byte.is_ascii_digit()),
        None => (first.len(), second.len()) == (10, 8) && is_within(first, b'z') && is_within(second, b'f'),
    }
}

/// The warning for a table in an engine where `prefix` is kept for us, if it has that and no replication made it.
pub fn reserved_table(prefix: &str, table: &str) -> Option<Finding> {
    let (start, rest) = table.split_at_checked(prefix.len())?;
    let is_ours = rest.strip_prefix('_').is_some_and(starts_with_replication);
    (start.eq_ignore_ascii_case(prefix) && !is_ours).then(|| {
        let message = format!("table {table} is not replicated, because names that begin with {prefix} are reserved");
        Finding::warning(message, "rename it, or leave it out of the subscription")
    })
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use regex::Regex;

    use super::*;

    static WHOLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(&format!("^({REPLICATION_PATTERN})(_|$)")).unwrap());

    #[test]
    fn only_generated_names_are_a_replications() {
        for name in ["dcabuzwkra_5f19a416", "dcabuzwkra_5f19a416_g2_values", "replay6640ffbe11609_0_control"] {
            assert!(starts_with_replication(name), "{name}");
        }
        for name in ["", "app", "production_customer", "dcabuzwkra_5f19a4160", "replay_1", "replayed_1"] {
            assert!(!starts_with_replication(name), "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn the_function_agrees_with_the_pattern(name in "(replay)?[a-g0-2]{4,11}_[+]?([a-g0-2]{7,9}|[0-2]{0,22})(_x)?") {
            prop_assert_eq!(starts_with_replication(&name), WHOLE.is_match(&name));
        }
    }
}
