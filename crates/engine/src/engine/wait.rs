//! Waiting until all that the sources have committed is applied.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use afterimage_core::{Error, ErrorKind, Position, Result};
use afterimage_log::Log;

use super::{Engine, PATIENCE, failure};
use crate::activity::Channel;
use crate::route::{Cutover, Route};
use crate::status::{State, TableStatus};

/// How many tables a message names.
const NAMED: usize = 20;

/// How far a wait has to get, as its first attempt fixed that. Attempts that each asked anew would never end if the
/// answer took longer than one of them.
#[derive(Default)]
pub(super) struct Goal {
    /// By source.
    barriers: BTreeMap<String, Position>,
    /// For a survey, by the channel's place among those that are waited for.
    requests: BTreeMap<usize, u64>,
}

impl Engine {
    /// Returns once the first copy is done and all that was committed before the call is applied, durably.
    /// It fails, naming them, if tables are held. With no timeout it gives up on a database that stays away.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.catch_up_all(&Vec::from_iter(&self.known_routes()), &Vec::from_iter(&self.channels), timeout)?;
        self.refuse_problems(None)
    }

    /// Names the held tables and the definitions that failed, at one destination or at all.
    pub(super) fn refuse_problems(&self, destination: Option<&str>) -> Result<()> {
        let mut status = self.status();
        status.tables.retain(|table| destination.is_none_or(|name| table.destination == name));
        status.destinations.retain(|one| destination.is_none_or(|name| one.name == name));
        let held = status.tables.iter().filter(|table| table.state.is_held()).map(|table| {
            let why = table.error.as_ref().map_or(String::new(), |error| format!(": {error}"));
            let remedy = table.remedy.as_deref().unwrap_or_default();
            format!("{} is {} at {}{why}\n    {remedy}", table.name, table.state, table.destination)
        });
        let unsettled = status.destinations.iter().flat_map(|destination| {
            destination
                .unsettled
                .iter()
                .map(|u| format!("{} could not be applied at {}: {}", u.label, destination.name, u.error))
        });
        let problems: Vec<String> = held.chain(unsettled).collect();
        if problems.is_empty() {
            return Ok(());
        }
        let more =
            problems.len().checked_sub(NAMED + 1).map(|n| format!("and {} more: see `afterimage status`", n + 1));
        let lines: Vec<String> = problems.into_iter().take(NAMED).chain(more).collect();
        Err(Error::data(format!("all is applied, except that:\n  {}", lines.join("\n  "))))
    }

    /// Objects travel side by side with the rows. The routes must include those of the channels.
    pub(super) fn catch_up_all(
        &self,
        routes: &[&Arc<Route>],
        channels: &[&Arc<Channel>],
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.reach(&mut Goal::default(), routes, channels, timeout)
    }

    /// One attempt at [`Self::catch_up_all`]. All attempts at a goal take the same routes and channels.
    pub(super) fn reach(
        &self,
        goal: &mut Goal,
        routes: &[&Arc<Route>],
        channels: &[&Arc<Channel>],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (deadline, patience) =
            (timeout.map(|timeout| Instant::now() + timeout), timeout.is_none().then_some(PATIENCE));
        let followed = channels.iter().enumerate().filter(|(_, channel)| channel.is_followed());
        let requests: Vec<_> = followed
            .map(|(at, channel)| (channel, *goal.requests.entry(at).or_insert_with(|| channel.ask())))
            .collect();
        let mut groups = routes.iter().filter_map(|route| route.group.get());
        let mut outcome = self
            .reach_barriers(goal, routes, timeout)
            .and_then(|()| groups.try_for_each(|one| one.carry_sequences(&mut Vec::new())));
        for (channel, request) in requests {
            let is_stuck = |route: &Arc<Route>| self.obstacle(route, patience).is_some() || route.is_paused();
            if outcome.is_ok() || !channel.route.as_ref().is_some_and(is_stuck) {
                outcome = outcome.and(channel.catch_up(request, deadline, patience));
            }
        }
        outcome
    }

    /// A route that cannot catch up does not keep the others from it: its error is given when they are done.
    pub(crate) fn catch_up(&self, routes: &[&Arc<Route>], timeout: Option<Duration>) -> Result<()> {
        self.reach_barriers(&mut Goal::default(), routes, timeout)
    }

    fn reach_barriers(&self, goal: &mut Goal, routes: &[&Arc<Route>], timeout: Option<Duration>) -> Result<()> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let patience = timeout.is_none().then_some(PATIENCE);
        let (mut first_error, mut waiting, is_first_attempt) = (None, Vec::new(), goal.barriers.is_empty());
        for &route in routes.iter().filter(|route| route.is_written() && route.cutover() != Some(Cutover::Done)) {
            let known = goal.barriers.get(&route.feed.name).copied();
            match known.map_or_else(|| self.barrier(route, deadline, patience), Ok) {
                Ok(barrier) => {
                    goal.barriers.insert(route.feed.name.clone(), barrier);
                    route.want(barrier);
                    if is_first_attempt {
                        route.doubt();
                    }
                    waiting.push((route, barrier));
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        for (route, barrier) in waiting {
            let outcome = self.signals.progress.until(deadline, || {
                let done = route.board.lock().has_proved(barrier);
                let paused = route.is_paused() && timeout.is_none();
                if done {
                    // Where capture has stopped for good, the barrier may be of another history.
                    Some(route.feed.health.failure(None).map_or(Ok(()), Err))
                } else {
                    self.obstacle(route, patience)
                        .or_else(|| held_whole(route))
                        .or_else(|| paused.then(|| behind(route)))
                        .map(Err)
                }
            });
            first_error = first_error.or(outcome.unwrap_or_else(|| Err(behind(route).context("timed out"))).err());
        }
        first_error.map_or(Ok(()), Err).inspect(|()| self.rounds.settle())
    }

    pub(super) fn obstacle(&self, route: &Route, patience: Option<Duration>) -> Option<Error> {
        (route.refuse_after_cutover().err())
            .or_else(|| {
                route.is_retired().then(|| Error::transient(format!("{} was switched to or dropped", route.name)))
            })
            .or_else(|| failure(route, patience))
            .or_else(|| self.signals.is_stopping().then(|| Error::transient("stopped before all was applied")))
    }

    fn barrier(&self, route: &Route, deadline: Option<Instant>, patience: Option<Duration>) -> Result<Position> {
        let feed = &route.feed;
        let siblings = || self.routes.iter().filter(|other| Arc::ptr_eq(&other.feed, feed));
        let installed = self.signals.events.until(deadline, || {
            let stuck = siblings().all(|other| self.obstacle(other, patience).is_some());
            if feed.is_installed() { Some(Ok(())) } else { self.obstacle(route, patience).filter(|_| stuck).map(Err) }
        });
        installed.unwrap_or_else(|| Err(behind(route).context("timed out")))?;
        let give_up = deadline.unwrap_or_else(|| Instant::now() + PATIENCE);
        loop {
            let logged = feed.log().map(Log::end);
            let too_short = || Error::transient("its log ends before ours, as after a restore or a failover");
            match feed
                .source
                .barrier()
                .and_then(|barrier| if Some(barrier) < logged { Err(too_short()) } else { Ok(barrier) })
            {
                Err(error) if error.kind() == ErrorKind::Transient && Instant::now() < give_up => {
                    self.obstacle(route, patience).map_or(Ok(()), Err)?;
                    self.signals.sleep(Duration::from_millis(100));
                }
                result => return result.map_err(|error| error.context(format_args!("source {}", feed.name))),
            }
        }
    }
}

/// The error that holds all of a sync point's tables.
pub(crate) fn held_whole(route: &Route) -> Option<Error> {
    let board = route.plan.is_merged.then(|| route.board.lock())?;
    let held = board.tables.values().find(|entry| entry.state.is_failed())?;
    let TableStatus { name, state, error, remedy, .. } = crate::report::table_status(route, &board, held);
    let cause =
        format!("the sync point is held at {}, as {name} is {state}: {}", route.name, error.unwrap_or_default());
    Some(Error::data(cause).with_remedy(remedy.unwrap_or_default()))
}

/// Why a route has not caught up.
fn behind(route: &Route) -> Error {
    let name = &route.name;
    if route.is_paused() {
        return Error::transient(format!("destination {name} is paused"))
            .with_remedy(format!("run `afterimage resume {name}`"));
    }
    if let Some(error) = failure(route, Some(Duration::ZERO)) {
        return error;
    }
    let board = route.board.lock();
    let moving = board.tables.values().filter(|entry| matches!(entry.state, State::Copying | State::Releasing));
    let tables: String =
        moving.take(NAMED).map(|entry| format!(", {} is {}", entry.source.name, entry.state)).collect();
    Error::transient(format!("destination {name} is still catching up{tables}"))
        .with_remedy("wait longer, or see `afterimage status`")
}
