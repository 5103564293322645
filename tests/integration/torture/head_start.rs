//! Faults while a second connection has a head start, which the usual work is too small to bring about.

use std::time::{Duration, Instant};

use rand::Rng;

use super::{Run, Side};
use crate::lab::*;

const ROWS: i32 = 6000;

fn takes_head_starts(target: &Side) -> bool {
    target.engine() == Engine::Postgres
}

pub fn create_table(source: &Side, target: &Side) {
    if takes_head_starts(target) {
        let rows = values(0..ROWS, |id| format!("{id}, 0, ''"));
        source.database.script(&format!(
            "create table ballast (id integer primary key, n integer, pad text); insert into ballast values {rows};"
        ));
    }
}

impl Run<'_> {
    /// A user's lock keeps one batch waiting, and the next is large. The bank's transactions are in both.
    pub(super) fn fail_in_head_start(&mut self) {
        if !takes_head_starts(self.target) {
            return;
        }
        self.proxies().iter().for_each(|proxy| proxy.mend());
        self.catch_up();
        let mut user = self.target.database.session();
        user.run("begin; select from ballast where id = 1 for update");
        self.commit("update ballast set n = n + 1, pad = '' where id < 1100");
        let is_reached = self.target_shows("wait_event_type = 'Lock'") && {
            self.load.advance(3);
            self.commit("update ballast set n = n + 1, pad = repeat('#', 333) where id > 1000");
            self.target_shows("query like '%pg_blocking_pids%'")
        };
        self.head_starts += u32::from(is_reached);
        let fault = self.random.random_range(0..4);
        self.note(format_args!("fault {fault}, {} a head start", if is_reached { "in" } else { "without" }));
        // Half of them come as the two batches commit.
        let user = self.random.random::<bool>().then_some(user);
        self.dawdle(60);
        match fault {
            0 => self.kill(),
            1 => self.crash(self.target),
            2 => self.cut(),
            _ => {}
        }
        drop(user);
    }

    /// Whether another session soon meets the condition. A fault from an earlier step may keep it from that.
    fn target_shows(&self, condition: &str) -> bool {
        let sql = format!(
            "select count(*) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid() and {condition}"
        );
        let (start, is_met) = (Instant::now(), || self.target.database.number(&sql) > 0);
        eventually(|| is_met() || start.elapsed() > Duration::from_secs(3));
        is_met()
    }
}
