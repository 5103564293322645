//! A route's start: what the destination stored is brought in line with the configuration, and dealt to sessions.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use afterimage_core::{Durability, Error, ErrorKind, ForeignKey, Origin, Position, Result, Resume, TableId};
use afterimage_log::Log;
use tracing::{info, warn};

use crate::apply::Session;
use crate::entry::{self, Checkpoint, Departure, Entries, Entry, Loaded, Method};
use crate::plan::Plan;
use crate::progress::SessionProgress;
use crate::related;
use crate::route::Route;
use crate::status::State;
use crate::witness::{Witness, require_same_history};

/// None, if the engine stops meanwhile.
pub fn sessions(route: &Arc<Route>) -> Result<Vec<Session>> {
    let (plan, destination) = (&route.plan, &route.plan.destination);
    if route.remembered().is_none() {
        route.health.require(destination.check())?;
    }
    // Apply goes on while the source is away. A copy asks again before it writes.
    plan.refuse_loop(&*route.feed.source)
        .or_else(|error| if error.kind() == ErrorKind::Usage { Err(error) } else { Ok(()) })?;
    let Loaded { checkpoints, entries } = Loaded::new(&route.claim()?)?;
    let Some(log) = route.feed.await_log(checkpoints.is_empty()) else { return Ok(Vec::new()) };
    afterimage_core::failpoint("destination-claimed");
    let mut entries = Entries::new(entries);
    let first = match checkpoints.get(&0) {
        Some(stored) => resumed(route, log, stored)?,
        None => begin(route, log, &mut entries)?,
    };
    checkpoints.values().try_for_each(|checkpoint| require_same_history(route, log, checkpoint))?;
    plan.origin.get_or_init(|| Origin {
        name: route.feed.name.clone(),
        identity: first.source.clone(),
        dialect: plan.source_dialect,
    });
    // A session that is new starts where the first one is. Its tables carry their own positions.
    let dealt: Vec<Checkpoint> = (0..plan.sessions()).map(|n| checkpoints.get(&n).unwrap_or(&first).clone()).collect();
    follow_configuration(route, &mut entries);
    let passed = deal(plan, &mut entries, |n| checkpoints.get(&n).unwrap_or(&first).position, &dealt);
    passed.into_iter().try_for_each(|(position, ids)| note_departures(plan, log, &mut entries, position, &ids))?;

    let mut store: Vec<_> = entries.staged().map(|(id, entry)| (Entry::key(id), entry.map(Entry::encode))).collect();
    let sessions = 0..checkpoints.len().max(dealt.len());
    store.extend(sessions.map(|n| (Checkpoint::key(n), dealt.get(n).map(entry::encode))));
    // What was read may be a lazy commit. The log is trimmed by it, so it has to be durable.
    let mut writer = destination.writer()?;
    writer.commit(None, &store, Durability::Durable)?;
    if route.remembered().is_none_or(|remembered| remembered > first.position) {
        route.note_durable(first.position, true)?;
    }

    let (inboxes, receivers): (Vec<_>, Vec<_>) = dealt.iter().map(|_| mpsc::channel()).unzip();
    let mut board = route.board.lock();
    board.tables = entries.iter().map(|entry| (entry.source.id, entry.clone())).collect();
    board.owners = entries.iter().map(|entry| (entry.source.id, entry.session)).collect();
    board.sessions =
        dealt.iter().map(|c| SessionProgress { applied: c.position, time: c.time, ..Default::default() }).collect();
    board.inboxes = inboxes;
    board.doubted.clear();
    board.copies.clear();
    drop(board);

    let mut writer = Some(writer);
    let session = |(number, (checkpoint, inbox))| {
        let own = entries.iter().filter(|entry| entry.session == number).map(|entry| (entry.source.id, entry.clone()));
        let writer = writer.take().map_or_else(|| destination.writer(), Ok)?;
        Ok(Session::new(route.clone(), log.clone(), number, writer, checkpoint, Entries::new(own.collect()), inbox))
    };
    dealt.into_iter().zip(receivers).enumerate().map(session).collect()
}

fn resumed(route: &Route, log: &Log, stored: &Checkpoint) -> Result<Checkpoint> {
    if stored.source != log.resume().identity {
        return Err(Error::fatal(format!("its checkpoint is from another source ({})", stored.source))
            .with_remedy("run `afterimage teardown`, then start again with existing_rows = \"replace\""));
    }
    if let Some(remembered) = route.remembered().filter(|&remembered| remembered > stored.position) {
        warn!(
            "destination {}: its checkpoint went back from {remembered} to {}, so it was restored from a backup\n  \
             remedy: none if the log reaches back that far, as the changes are applied again; \
             otherwise `afterimage status` names the tables to recopy",
            route.name, stored.position
        );
    }
    Ok(stored.clone())
}

/// A new route starts at a kept snapshot, or else at the log's end, once the log knows every table that the source has now.
fn begin(route: &Route, log: &Log, entries: &mut Entries) -> Result<Checkpoint> {
    if route.remembered().is_some() {
        warn!("destination {}: it has no checkpoint, so it was restored or replaced, and is copied again", route.name);
    }
    let catalog = match kept_catalog(route, log)? {
        Some(kept) => kept,
        None => route.await_logged(log, route.feed.source.barrier()?).map(|()| log.resume())?,
    };
    for table in catalog.tables.iter().filter(|table| route.plan.wants(table)) {
        entries.insert(Entry::new(table.clone(), 0, route.plan.fingerprint(table)));
    }
    // With no table to copy, nothing else would bring the types, functions and sequences over.
    if entries.iter().next().is_none() && route.plan.takes_objects() {
        let source = &route.feed.source;
        let kept = source.kept_snapshot(&|_| false)?.filter(|(position, _)| *position == catalog.position);
        let (_, snapshot) = kept.map_or_else(|| source.snapshot(&|_| false), Ok)?;
        let _schema = route.site.schema.lock();
        route.plan.destination.prepare(snapshot.schema())?;
    }
    for glob in route.plan.unmatched(&catalog.tables) {
        warn!("destination {}: no table of source {} matches `{}` yet", route.name, route.feed.name, glob.0);
    }
    Ok(Checkpoint {
        commits: 0,
        source: catalog.identity,
        position: catalog.position,
        time: None,
        witness: Witness::start(catalog.position),
    })
}

fn kept_catalog(route: &Route, log: &Log) -> Result<Option<Resume>> {
    let Some((position, snapshot)) = route.feed.source.kept_snapshot(&|_| true)? else { return Ok(None) };
    route.await_logged(log, position)?;
    let tables = snapshot.schema().tables.clone();
    Ok(log.reader(position)?.map(|_| Resume { position, tables, ..log.resume() }))
}

/// Only the tables whose own settings changed are copied again.
fn follow_configuration(route: &Route, entries: &mut Entries) {
    let mut to_copy = Vec::new();
    for entry in entries.iter().cloned().collect::<Vec<_>>() {
        let (id, name, fingerprint) = (entry.source.id, &entry.source.name, route.plan.fingerprint(&entry.source));
        if !route.plan.wants(&entry.source) {
            info!("destination {}: {name} is no longer replicated, and its rows are left as they are", route.name);
            entries.remove(id);
        } else if fingerprint != entry.fingerprint {
            info!("destination {}: the settings of {name} changed, so it is copied again", route.name);
            entries.edit(id, |entry| entry.fingerprint = fingerprint);
            to_copy.push(id);
        } else if entry.copy.is_some() && matches!(entry.state, State::Copying | State::HeldError) {
            // A copy that failed gets another try, since the cause may have been in the configuration.
            to_copy.push(id);
        }
    }
    if to_copy.is_empty() {
        return;
    }
    for id in related::with_tied(&to_copy, entries.iter().map(|entry| &*entry.source), ForeignKey::acts) {
        entries.edit(id, |entry| {
            // An interrupted mend goes on as one, since replacing would empty the target's own columns.
            let method = entry.copy.unwrap_or(Method::Replace);
            if entry.state == State::Held { entry.invalidate(method) } else { entry.recopy(method) }
        });
    }
}

/// Deals groups of related tables round the sessions. A table that moves takes its position with it.
/// Gives the tables that moved to a later checkpoint, by that checkpoint.
fn deal(
    plan: &Plan,
    entries: &mut Entries,
    stored: impl Fn(usize) -> Position,
    dealt: &[Checkpoint],
) -> BTreeMap<Position, Vec<TableId>> {
    let mut sessions: BTreeMap<TableId, usize> = BTreeMap::new();
    let mut sizes = vec![0; dealt.len()];
    let assigned = |id: &TableId| entries.get(*id).and_then(|entry| plan.assigned_session(&entry.source));
    let mut groups = related::groups(entries.iter().map(|entry| &*entry.source), |_| true);
    groups.sort_by_key(|group| group.iter().find_map(assigned).is_none());
    for group in groups {
        let emptiest = (0..sizes.len()).min_by_key(|&n| sizes[n]).unwrap_or(0);
        let session = group.iter().find_map(assigned).unwrap_or(emptiest);
        sizes[session] += group.len();
        sessions.extend(group.into_iter().map(|id| (id, session)));
    }
    let mut passed = BTreeMap::<_, Vec<_>>::new();
    for (id, session) in sessions {
        if entries.get(id).is_some_and(|entry| entry.session != session) {
            entries.edit(id, |entry| {
                let (old, new) = (stored(entry.session), dealt[session].position);
                (entry.through, entry.session) = (entry.position(old), session);
                if entry.state == State::Active {
                    entry.release(new);
                }
                if old.max(entry.through) < new {
                    passed.entry(new).or_default().push(id);
                }
            });
        }
    }
    passed
}

/// The session of these tables is at `position`, and will not read that one of them left or came back before that.
/// One that left with no target is forgotten.
fn note_departures(plan: &Plan, log: &Log, entries: &mut Entries, position: Position, ids: &[TableId]) -> Result<()> {
    let Some(tables) = log.definitions_at(position)? else { return Ok(()) };
    for &id in ids {
        let table = tables.get(&id);
        if table.is_some_and(|table| plan.wants(table)) {
            entries.edit(id, |entry| entry.departure = None);
        } else if entries.get(id).is_some_and(|entry| entry.target.is_none()) {
            entries.remove(id);
        } else {
            let departure = table.cloned().map_or(Departure::Dropped, Departure::Renamed);
            entries.edit(id, |entry| _ = entry.departure.get_or_insert(departure));
        }
    }
    Ok(())
}
