//! The steps from the operator's yes to an open target, and the way back from any of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use afterimage_core::{Error, ErrorKind, Estate, Result, Table, TableId, Writes};

use super::{CutoverOptions, CutoverReport, Marks, Parties, at_source, carried_counters, heir, marks, sources};
use crate::engine::PATIENCE;
use crate::engine::wait::Goal;
use crate::route::{Cutover, Route};
use crate::status::State;
use crate::verify::VerifyProgress;

/// Writes are stopped only once catching up takes no longer than this, or has stopped getting quicker.
const NEAR: Duration = Duration::from_millis(200);
const SLICE: Duration = Duration::from_secs(1);

impl Parties<'_> {
    /// Compares the tables that have changed since they were `compared`, or `all`.
    fn compare(&self, compared: &mut [Marks], all: bool) -> Result<()> {
        for (route, compared) in self.routes.iter().zip(compared) {
            let now = marks(route);
            let is_due = |id: &TableId| all || now.get(id) != compared.get(id);
            if now.keys().any(is_due) {
                let reports =
                    crate::verify::route(route, &|table| is_due(&table.id), None, &VerifyProgress::default())?;
                if let Some((table, _)) = reports.iter().find(|(_, report)| report.differs() || report.error.is_some())
                {
                    return Err(Error::data(format!("{} is not equal at {}", table.name, self.name))
                        .with_remedy("see `afterimage verify`"));
                }
            }
            *compared = now;
        }
        Ok(())
    }

    /// Compares every table. That has no time limit, so writes go on as soon as nobody waits for it.
    fn compare_while(&self, compared: &mut [Marks], is_awaited: &dyn Fn() -> bool) -> Result<()> {
        std::thread::scope(|scope| {
            let comparing = scope.spawn(|| self.compare(compared, true));
            while !comparing.is_finished() {
                if !is_awaited() {
                    return self.undo().and(Err(Error::transient("the command was ended")));
                }
                std::thread::sleep(Duration::from_millis(20));
            }
            crate::copy::join(comparing)
        })
    }

    fn set_writes(&self, estates: &[Estate], step: Writes) -> Result<()> {
        let mut parts = self.routes.iter().zip(estates);
        parts.try_for_each(|(route, estate)| {
            route.feed.source.set_writes(&sources(estate), step).map_err(at_source(route))
        })
    }

    fn set_counters(&self, estates: &[Estate], report: &mut CutoverReport) -> Result<()> {
        (report.counters, report.notes) = (0, Vec::new());
        for (route, estate) in self.routes.iter().zip(estates) {
            let counters = carried_counters(route, estate, &mut report.notes)?;
            report.notes.extend(heir(route)?.set_counters(estate, &counters)?);
            report.counters += counters.len();
        }
        Ok(())
    }

    fn set_stage(&self, stage: Option<Cutover>) -> Result<()> {
        self.routes.iter().try_for_each(|route| route.set_cutover(stage))?;
        self.channels
            .iter()
            .try_for_each(|channel| channel.set_paused(channel.route.as_ref().is_some_and(|r| r.is_paused())))
    }

    pub(super) fn carry_out(
        &self,
        mut estates: Vec<Estate>,
        mut compared: Vec<Marks>,
        options: &CutoverOptions,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<CutoverReport> {
        let go_on = || if is_awaited() { Ok(()) } else { Err(Error::transient("the command was ended")) };
        let mut report = CutoverReport { destination: self.name.into(), ..Default::default() };
        self.compare(&mut compared, false)?;
        self.set_counters(&estates, &mut report)?;
        self.set_writes(&estates, Writes::Prepare)?;
        self.come_near()?;
        go_on()?;

        let (began, mut steps) = (Instant::now(), Vec::new());
        let left = || options.timeout.saturating_sub(began.elapsed());
        let mut last = began;
        let mut ended = |step: &str| {
            steps.push((step.to_owned(), std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64()))
        };
        // In slices, so that an operator who gives up is noticed.
        let keep_trying = |step: &mut dyn FnMut(Duration) -> Result<()>| loop {
            let (slice, tried) = (left().min(SLICE), Instant::now());
            match step(slice) {
                Err(error)
                    if error.kind() == ErrorKind::Transient && tried.elapsed() >= slice / 2 && !left().is_zero() =>
                {
                    go_on()?
                }
                outcome => return outcome,
            }
        };
        for (route, estate) in self.routes.iter().zip(&estates) {
            keep_trying(&mut |slice| route.feed.source.set_writes(&sources(estate), Writes::Stop(slice)))
                .map_err(at_source(route))?;
        }
        ended("stop");
        let mut goal = Goal::default();
        keep_trying(&mut |slice| self.engine.reach(&mut goal, &self.routes, &self.channels, Some(slice)))?;
        self.engine.refuse_problems(Some(self.name))?;
        ended("drain");
        for (route, estate) in self.routes.iter().zip(&mut estates) {
            let stopped = std::mem::replace(&mut estate.tables, route.placed_tables());
            let is_new = |(table, _): &&(Arc<Table>, _)| {
                stopped.iter().all(|(old, _)| (old.id, &old.name) != (table.id, &table.name))
            };
            if let Some((table, _)) = estate.tables.iter().find(is_new) {
                return Err(Error::transient(format!("{} was created or renamed just now", table.name))
                    .with_remedy("try again"));
            }
            report.tables += estate.tables.len();
        }
        if options.verify_stopped {
            self.compare_while(&mut compared, is_awaited)?;
        }
        go_on()?;
        self.set_stage(Some(Cutover::Sealed))?;
        for (route, compared) in self.routes.iter().zip(&compared) {
            if marks(route) != *compared {
                return Err(Error::transient("a table was altered or copied just now").with_remedy("try again"));
            }
        }
        ended("verify");
        self.set_counters(&estates, &mut report)?;
        ended("counters");
        self.set_writes(&estates, Writes::StayStopped)?;
        for (route, estate) in self.routes.iter().zip(&estates) {
            report.installed.extend(heir(route)?.open(estate)?);
        }
        self.set_stage(Some(Cutover::Done))?;
        ended("open");
        (report.stopped_seconds, report.steps) = (began.elapsed().as_secs_f64(), steps);
        tracing::info!(
            "destination {} has taken over; writes were stopped for {:.3} s",
            self.name,
            report.stopped_seconds
        );
        Ok(report)
    }

    fn come_near(&self) -> Result<()> {
        let mut before = Duration::MAX;
        loop {
            let began = Instant::now();
            self.catch_up()?;
            let took = began.elapsed();
            if took <= NEAR || took >= std::mem::replace(&mut before, took) {
                return Ok(());
            }
        }
    }

    /// Every source is tried. The stage is kept unless all of them take writes.
    pub(super) fn undo(&self) -> Result<()> {
        let allow = |route: &&Arc<Route>| route.feed.source.set_writes(&[], Writes::Allow).map_err(at_source(route));
        self.routes.iter().map(allow).collect::<Vec<_>>().into_iter().collect::<Result<()>>()?;
        if self.routes.iter().any(|route| route.cutover().is_some()) {
            let closed = self.routes.iter().try_for_each(|route| heir(route)?.close());
            closed.map_err(|error| {
                error.context(format_args!("the source takes writes, but {} is not closed", self.name))
            })?;
            self.set_stage(None)?;
            // This puts back the guards of `read_only`.
            let is_up = |route: &&Arc<Route>| route.board.lock().tables.values().all(|e| e.state != State::Copying);
            if self.routes.iter().all(is_up) {
                self.routes.iter().for_each(|route| drop(route.ask(0, crate::apply::Command::Settle, Vec::new())));
                drop(self.engine.catch_up(&self.routes, Some(PATIENCE)));
            }
        }
        Ok(())
    }
}
