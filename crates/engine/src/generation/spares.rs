//! A destination's generations. The route itself writes the current one, and each spare has a route of its own.
//!
//! A swap changes the tables and the destination's note of which generation is current, and nothing else. All the rest
//! follows from that note at the route's next start, in steps that can be repeated. So a kill at any point is harmless.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use afterimage_core::{Durability, Error, Generations, Result, Stored};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::activity::activity_folder;
use crate::entry::{Entry, Loaded};
use crate::files;
use crate::plan::Plan;
use crate::route::Route;

/// Under this key the destination stores the generation that its table entries describe.
const DESCRIBED: &str = "generation";

/// The state folder has it, since the log has to be kept for the spares before the destination answers.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub current: u32,
    pub spares: BTreeSet<u32>,
}

#[derive(Default)]
pub struct Spares {
    /// `None` until generations are first used.
    roster: Mutex<Option<Roster>>,
    /// Each with whether its thread was started.
    routes: Mutex<BTreeMap<u32, (Arc<Route>, bool)>>,
}

fn roster_path(folder: &Path, source: &str, destination: &str) -> PathBuf {
    folder.join(format!("generations.{source}.{destination}.json"))
}

fn spare_name(destination: &str, generation: u32) -> String {
    format!("{destination}@{generation}")
}

fn forget_spare(folder: &Path, source: &str, name: &str) -> Result<()> {
    files::remove(&Route::memory_file(folder, source, name)).and(files::remove(&activity_folder(folder, source, name)))
}

/// Removes what the state folder has about a destination's generations.
pub fn forget_generations(folder: &Path, source: &str, destination: &str) -> Result<()> {
    let path = roster_path(folder, source, destination);
    let spares = files::load::<Roster>(&path)?.into_iter().flat_map(|roster| roster.spares);
    spares.map(|spare| spare_name(destination, spare)).try_for_each(|name| forget_spare(folder, source, &name))?;
    files::remove(&path)
}

impl Route {
    pub fn generations(&self) -> Result<&dyn Generations> {
        self.plan.destination.generations().ok_or_else(|| {
            Error::usage(format!("{} cannot have generations", self.name)).with_remedy(
                "they need PostgreSQL, MySQL or MariaDB; elsewhere, `afterimage recopy` replaces a table at once",
            )
        })
    }

    pub fn roster(&self) -> Roster {
        self.spares.roster.lock().clone().unwrap_or(Roster { current: 1, spares: BTreeSet::new() })
    }

    pub fn spare_routes(&self) -> Vec<Arc<Route>> {
        self.spares.routes.lock().values().map(|(route, _)| route.clone()).collect()
    }

    pub fn spare_route(&self, generation: u32) -> Option<Arc<Route>> {
        self.spares.routes.lock().get(&generation).map(|(route, _)| route.clone())
    }

    /// A generation that the configuration names is a new destination's first, and otherwise is made as a spare.
    pub fn open_spares(self: &Arc<Self>) -> Result<()> {
        *self.spares.roster.lock() = files::load(&roster_path(&self.folder, &self.feed.name, &self.name))?;
        let Some(named) = self.plan.settings.generation else { return self.muster(false) };
        self.generations()?;
        let mut roster = self.roster();
        if self.remembered().is_none() && roster.spares.is_empty() {
            roster.current = named;
        }
        roster.spares.extend(Some(named).filter(|&named| named != roster.current));
        self.set_roster(roster, false)
    }

    pub fn set_roster(self: &Arc<Self>, roster: Roster, start: bool) -> Result<()> {
        if self.spares.roster.lock().as_ref() != Some(&roster) {
            files::save(&roster_path(&self.folder, &self.feed.name, &self.name), &roster)?;
            files::sync_folder(&self.folder)?;
            *self.spares.roster.lock() = Some(roster);
        }
        self.muster(start)
    }

    /// Leaves exactly the roster's spares with a route that is not retired, and with `start` has each running.
    pub fn muster(self: &Arc<Self>, start: bool) -> Result<()> {
        let (roster, mut routes) = (self.roster(), self.spares.routes.lock());
        let is_written = |generation| self.plan.settings.generation.is_none_or(|named| named == generation);
        routes.retain(|generation, (route, _)| roster.spares.contains(generation) && !route.is_retired());
        for &generation in &roster.spares {
            if let std::collections::btree_map::Entry::Vacant(place) = routes.entry(generation) {
                let plan = self.plan.for_spare(self.generations()?.spare(generation));
                let route = self.follower(&spare_name(&self.name, generation), plan)?;
                route.set_written(is_written(generation));
                place.insert((Arc::new(route), false));
            }
        }
        self.board.lock().spares = routes.values().map(|(route, _)| route.board.clone()).collect();
        self.set_written(is_written(roster.current));
        for (route, is_started) in routes.values_mut().filter(|(_, is_started)| start && !is_started) {
            crate::progress::spawn("apply", route, Route::run)?;
            *is_started = true;
        }
        Ok(())
    }

    pub fn started_spares(&self) -> Vec<Arc<Route>> {
        let routes = self.spares.routes.lock();
        routes.values().filter(|(_, is_started)| *is_started).map(|(route, _)| route.clone()).collect()
    }

    /// Claims the destination, finishes any swap, and then lets the spares run.
    pub fn claim(self: &Arc<Self>) -> Result<Stored> {
        let mut stored = self.plan.destination.claim()?;
        let Some(roster) = self.spares.roster.lock().clone() else { return Ok(stored) };
        let generations = self.generations()?;
        let described = stored.get(DESCRIBED).and_then(|text| text.parse().ok()).unwrap_or(roster.current);
        let current = generations.current()?.unwrap_or(described);
        if current != described {
            let former = self.plan.for_spare(generations.spare(described));
            stored.remove(DESCRIBED);
            hand_to(&former, &former.destination.claim()?, stored.clone())?;
            let mut arriving = generations.spare(current).claim()?;
            arriving.insert(DESCRIBED.into(), current.to_string());
            stored = hand_to(&self.plan, &stored, arriving)?;
        }
        if current == roster.current {
            return self.muster(true).map(|()| stored);
        }
        self.spare_route(current).inspect(|spare| spare.retire());
        self.remove_spare(current)?;
        // A command may have added or dropped a spare meanwhile.
        let mut roster = self.roster();
        roster.spares.remove(&current);
        roster.spares.insert(std::mem::replace(&mut roster.current, current));
        self.set_roster(roster, true).map(|()| stored)
    }

    /// Its records, that is. Its route is retired, and its tables have gone.
    pub fn remove_spare(&self, generation: u32) -> Result<()> {
        self.generations()?.spare(generation).teardown()?;
        forget_spare(&self.folder, &self.feed.name, &spare_name(&self.name, generation))
    }
}

/// Makes `stored` all that the plan's destination stores, with the tables as they are there. It has `before` now.
fn hand_to(plan: &Plan, before: &Stored, mut stored: Stored) -> Result<Stored> {
    let mut tables = Vec::new();
    for (id, mut entry) in Loaded::new(&stored)?.entries {
        let Some(target) = &entry.target else { continue };
        // The definition of a table that awaits a copy may have run ahead of its rows.
        let target = match plan.mapping(&entry.source).ok().filter(|_| entry.copy.is_none()) {
            Some(mapping) => mapping.target,
            None => Arc::new(plan.destination.place(target, true)?),
        };
        tables.push(target.clone());
        entry.target = Some(target);
        stored.insert(Entry::key(id), entry.encode());
    }
    plan.destination.generations().map_or(Ok(()), |generations| generations.assume(&tables))?;
    let gone = before.keys().filter(|key| !stored.contains_key(*key)).map(|key| (key.clone(), None));
    let store: Vec<_> = gone.chain(stored.iter().map(|(key, value)| (key.clone(), Some(value.clone())))).collect();
    plan.destination.writer()?.commit(None, &store, Durability::Durable).map(|()| stored)
}
