//! Cutover: a destination takes over from its sources, with no acknowledged write left behind.
//!
//! The long comparison comes first, while writes go on. From there the target changes only by checked changes, so with
//! writes stopped it is enough to drain, and to see that no table was copied, altered or held meanwhile.
//! Until the routes are sealed, the stop ends with this process. From then on, `undo` ends it.

mod handover;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use afterimage_core::{Counter, Error, Estate, Heir, Object, Result, Table, TableId, Writes};
use serde::{Deserialize, Serialize};

use super::Engine;
use crate::activity::Channel;
use crate::entry::{self, Entry};
use crate::route::{Cutover, Route};
use crate::verify::{VerifyOptions, VerifyProgress, VerifyReport};

/// What the checks and the long comparison found.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rehearsal {
    pub destination: String,
    pub sources: Vec<String>,
    pub report: VerifyReport,
    /// What the operator should know before agreeing.
    pub notes: Vec<String>,
    /// For each source, the tables as they were when they were compared.
    compared: Vec<Marks>,
    /// For each source, its objects in their order, without their definitions.
    objects: Vec<Vec<Object>>,
}

/// For each table, a hash that changes if it is altered, copied, held or has a conflict.
type Marks = BTreeMap<TableId, u64>;

#[derive(Clone, Serialize, Deserialize)]
pub struct CutoverOptions {
    /// How long writes may stay stopped for open transactions to end and the log to drain.
    pub timeout: Duration,
    /// Compares every table again while writes are stopped.
    pub verify_stopped: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CutoverReport {
    pub destination: String,
    pub stopped_seconds: f64,
    /// The parts of that time, in order.
    pub steps: Vec<(String, f64)>,
    pub tables: usize,
    pub counters: usize,
    /// The triggers and events that had been held back.
    pub installed: Vec<String>,
    pub notes: Vec<String>,
}

/// The routes into one destination, and their channels.
struct Parties<'a> {
    engine: &'a Engine,
    name: &'a str,
    routes: Vec<&'a Arc<Route>>,
    channels: Vec<&'a Arc<Channel>>,
}

fn heir(route: &Route) -> Result<&dyn Heir> {
    route.plan.destination.heir().ok_or_else(|| Error::usage(format!("{} cannot take over from a source", route.name)))
}

fn marks(route: &Route) -> Marks {
    let mark = |entry: &Entry| {
        let facts = (&entry.source, entry.state, entry.through, entry.conflicts);
        (entry.source.id, xxhash_rust::xxh3::xxh3_64(entry::encode(&facts).as_bytes()))
    };
    route.board.lock().tables.values().map(mark).collect()
}

fn sources(estate: &Estate) -> Vec<Arc<Table>> {
    estate.tables.iter().map(|(source, _)| source.clone()).collect()
}

fn at_source(route: &Route) -> impl Fn(Error) -> Error {
    |error| error.context(format_args!("source {}", route.feed.name))
}

/// Each of the others gets a note.
fn carried_counters(route: &Route, estate: &Estate, notes: &mut Vec<String>) -> Result<Vec<Counter>> {
    let counters = route.feed.source.counters(&sources(estate)).map_err(at_source(route))?;
    let (carried, others): (Vec<_>, Vec<_>) =
        counters.into_iter().partition(|counter| counter.table.is_some() || route.plan.same_dialect());
    notes
        .extend(others.iter().map(|counter| format!("the sequence {} is not carried to another engine", counter.name)));
    Ok(carried)
}

impl Engine {
    /// Checks and compares, and stops nothing. With no `destination`, there has to be just one database.
    pub fn rehearse(&self, destination: Option<&str>, progress: &VerifyProgress) -> Result<Rehearsal> {
        let parties = self.parties(destination)?;
        let objects = |route: &&Arc<Route>| {
            let snapshot = route.plan.same_dialect().then(|| route.feed.source.snapshot(&|_| false)).transpose()?;
            let objects = snapshot.iter().flat_map(|(_, snapshot)| &snapshot.schema().objects);
            Ok(objects.map(|object| Object { native: None, ..object.clone() }).collect())
        };
        let estates = parties.check(&[])?;
        let objects = parties.routes.iter().map(objects).collect::<Result<_>>()?;
        let compared = parties.routes.iter().map(|route| marks(route)).collect();
        let report = self.verify_these(&parties.routes, &parties.channels, &VerifyOptions::default(), progress)?;
        let sources = parties.routes.iter().map(|route| route.feed.name.clone()).collect();
        Ok(Rehearsal {
            destination: parties.name.into(),
            sources,
            notes: parties.notes(&estates, &report)?,
            report,
            compared,
            objects,
        })
    }

    /// It gives up, as after any failure, if `is_awaited` is false before the point of no return.
    pub fn cut_over(
        &self,
        rehearsal: &Rehearsal,
        options: &CutoverOptions,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<CutoverReport> {
        let parties = self.parties(Some(&rehearsal.destination))?;
        let _alone = self.alone()?;
        if !rehearsal.report.is_clean() || rehearsal.compared.len() != parties.routes.len() {
            return Err(Error::data("the target is not known to equal the source").with_remedy("run the cutover again"));
        }
        let estates = parties.check(&rehearsal.objects)?;
        let mut report = parties.carry_out(estates, rehearsal.compared.clone(), options, is_awaited).map_err(
            |error| match parties.undo() {
                Ok(()) => error.context("the cutover was given up, and the source takes writes"),
                Err(undoing) => {
                    Error::fatal(format!("{}; and taking it back failed: {}", error.cause(), undoing.cause()))
                        .with_remedy("run `afterimage cutover --undo`")
                }
            },
        )?;
        for route in &parties.routes {
            let lifted = route.plan.destination.guard(&[]).err();
            report.notes.extend(lifted.map(|error| format!("`teardown` removes what is left idle: {}", error.cause())));
        }
        Ok(report)
    }

    /// Lets the sources take writes, and replication go on. A cutover that was completed is taken back only with
    /// `completed`. Returns whether it was one.
    pub fn undo_cutover(&self, destination: Option<&str>, completed: bool) -> Result<bool> {
        let parties = self.parties(destination)?;
        let _alone = self.alone()?;
        let was_completed = parties.routes.iter().all(|route| route.cutover() == Some(Cutover::Done));
        if completed || !was_completed {
            parties.undo()?;
        }
        Ok(was_completed)
    }

    /// For one cutover or one change of generations at a time.
    pub(super) fn alone(&self) -> Result<impl Drop> {
        self.switching.try_lock().ok_or_else(|| {
            Error::transient("another cutover or switch is under way")
                .with_remedy("try again when it has ended; if it hangs, stop the running process first")
        })
    }

    fn parties(&self, destination: Option<&str>) -> Result<Parties<'_>> {
        self.routes_to(destination)?;
        let is_meant = |route: &&Arc<Route>| destination.is_none_or(|name| route.name == name) && heir(route).is_ok();
        let routes: Vec<_> = self.routes.iter().filter(is_meant).collect();
        let Some(&first) = routes.first() else {
            return Err(Error::usage("a cutover needs a database as its destination")
                .with_remedy("for a stream or a folder, stop the application and run `afterimage wait`"));
        };
        if let Some(other) = routes.iter().find(|route| route.name != first.name) {
            return Err(Error::usage(format!("both {} and {} could take over", first.name, other.name))
                .with_remedy("name one with --destination"));
        }
        if first.plan.is_merged {
            return Err(Error::usage(format!(
                "{} is fed through a sync point, and so cannot be cut over to",
                first.name
            ))
            .with_remedy("stop the application, then run `afterimage wait` and `afterimage verify`"));
        }
        // A source's stop is one for all destinations, and is not another's to lift.
        let shares_source = |other: &&Arc<Route>| routes.iter().any(|route| Arc::ptr_eq(&route.feed, &other.feed));
        for other in self.routes.iter().filter(|other| other.name != first.name).filter(shares_source) {
            other.refuse_after_cutover()?;
        }
        let channels = self.channels.iter().filter(|channel| channel.destination_name == first.name).collect();
        Ok(Parties { engine: self, name: &first.name, routes, channels })
    }
}

impl Parties<'_> {
    fn check(&self, objects: &[Vec<Object>]) -> Result<Vec<Estate>> {
        let name = self.name;
        for route in &self.routes {
            route.refuse_after_cutover()?;
            if !route.is_written() {
                return Err(Error::usage(format!("{name} is written in a generation that is not current"))
                    .with_remedy("switch to that one first"));
            } else if !route.plan.settings.delay.is_zero() {
                return Err(Error::usage(format!("{name} has a `delay`")).with_remedy("remove it, and start again"));
            }
        }
        self.catch_up()?;
        let check = |(at, route): (usize, &&Arc<Route>)| {
            let estate =
                Estate { tables: route.placed_tables(), objects: objects.get(at).cloned().unwrap_or_default() };
            route.feed.source.set_writes(&sources(&estate), Writes::Check).map_err(at_source(route))?;
            heir(route)?.check(&estate).map_err(|error| error.context(format_args!("destination {name}")))?;
            Ok(estate)
        };
        self.routes.iter().enumerate().map(check).collect()
    }

    fn notes(&self, estates: &[Estate], report: &VerifyReport) -> Result<Vec<String>> {
        let mut notes = vec!["accounts and grants are not carried".to_owned()];
        if self.routes.iter().any(|route| !route.plan.same_dialect()) {
            notes.push("defaults, checks, triggers, views and routines are not carried to another engine".into());
        }
        for (route, estate) in self.routes.iter().zip(estates) {
            if !route.plan.same_dialect() {
                carried_counters(route, estate, &mut notes)?;
            }
            let is_partial = |table: &Arc<Table>| route.plan.is_partial(table);
            let partial = route.placed_tables().into_iter().map(|(source, _)| source).filter(is_partial);
            notes.extend(partial.map(|table| format!("the subscription takes only a part of {}", table.name)));
        }
        if report.tables.iter().any(|table| table.name == crate::activity::LARGE_OBJECTS) {
            notes.push("a write to a large object is stopped only if its transaction writes to a table too".into());
        }
        Ok(notes)
    }

    /// Also fails if a table is held, or a definition or an object could not be applied.
    fn catch_up(&self) -> Result<()> {
        self.engine.catch_up_all(&self.routes, &self.channels, None)?;
        self.engine.refuse_problems(Some(self.name))
    }
}
