//! A session's share of a replay. It is done between two live transactions, so live changes wait and then go on from
//! where it ends. A lost connection leaves it on the route, and the next session does it again.

use std::time::Duration;

use afterimage_core::{Durability, Error, ErrorKind, Position, Result};

use super::Session;
use super::lane::Lane;
use crate::replay::{Leg, Mend, Mode, Run, View};
use crate::status::State;

impl Session {
    pub(super) fn replay(&mut self) -> Result<()> {
        let (legs, number) = (self.route.replays.lock().clone(), self.number);
        for leg in legs.iter().filter(|leg| !leg.sessions.lock().0.contains(&number)) {
            // After a crash, the destination can be ahead of the log for a while.
            if self.log.end() < self.furthest() {
                return Ok(());
            }
            let _busy = leg.busy.read();
            self.give_way();
            self.commit(Durability::Durable)?;
            let outcome = self.replay_leg(leg);
            self.replay_limit = None;
            match outcome {
                Err(error) if error.kind() == ErrorKind::Transient && !leg.plan.is_stream() => return Err(error),
                Err(error) => {
                    leg.sessions.lock().1 = Some(error);
                    leg.sessions.lock().0.insert(self.number);
                    self.abandon()?;
                }
                Ok(()) => drop(leg.sessions.lock().0.insert(self.number)),
            }
            self.route.feed.signals.event();
        }
        Ok(())
    }

    fn furthest(&self) -> Position {
        self.entries.iter().map(|entry| entry.through).fold(self.checkpoint.position, Position::max)
    }

    fn replay_leg(&mut self, leg: &Leg) -> Result<()> {
        leg.go_on()?;
        let (view, asked, checkpoint) = (leg.input.to_present()?, leg.part.lock().run, self.checkpoint.position);
        let run = Run { through: self.furthest(), ..asked };
        for entry in self.entries.iter().filter(|entry| entry.copy.is_some() && leg.take(&entry.source).is_some()) {
            leg.part.lock().notes.insert(format!("{} was left out, since it awaits a copy", entry.source.name));
        }
        if leg.plan.is_stream() {
            return leg.send(&view, run, &|table| match self.entries.get(table) {
                Some(entry) if entry.copy.is_some() => Position::default(),
                Some(entry) => entry.position(checkpoint),
                None => checkpoint,
            });
        }
        let rolls_forward = leg.mode == Mode::ReplayOnly && asked.through > checkpoint;
        if rolls_forward && (self.job.is_some() || self.entries.iter().any(|entry| leg.take(&entry.source).is_none())) {
            return Err(Error::usage("the window ends beyond the checkpoint, where only all tables together can go")
                .with_remedy("choose every table, once none is being copied, or give an earlier --until"));
        }
        if leg.mode == Mode::Synchronized || leg.options.from.is_some() {
            self.mend(leg, &view, run)?;
        }
        if rolls_forward { self.roll_forward(leg, asked.through) } else { Ok(()) }
    }

    /// Writes each table from the run's start up to where it stands, or else has it copied.
    fn mend(&mut self, leg: &Leg, view: &View, run: Run) -> Result<()> {
        let known: Vec<_> = self.entries.iter().map(|entry| entry.source.clone()).collect();
        let mut mend = Mend::survey((leg, view, run), &known, |table| {
            let entry = self.entries.get(table.id).filter(|e| e.copy.is_none() && leg.take(&e.source).is_some());
            let Some(entry) = entry else { return Ok(None) };
            let mapping = self.selector.mapping(&self.route.plan, &entry.source)?;
            Ok(Some((mapping, entry.position(self.checkpoint.position))))
        })?;
        let counts = mend.write(&mut **self.writer.lock())?;
        mend.inexact.iter().for_each(|(&table, why)| self.recopy(table, why));
        self.commit(Durability::Durable)?;
        let mut part = leg.part.lock();
        part.counts.add(counts);
        let name = |table| self.entries.get(table).map(|entry| entry.source.name.to_string());
        part.recopied.extend(mend.inexact.into_iter().filter_map(|(table, why)| Some((name(table)?, why))));
        Ok(())
    }

    /// Applies a paused destination's own backlog, up to the window's end.
    fn roll_forward(&mut self, leg: &Leg, end: Position) -> Result<()> {
        self.replay_limit = Some(end);
        let applied = |session: &Self| session.route.board.lock().meter.count();
        let before = applied(self);
        while self.checkpoint.position < end {
            leg.go_on()?;
            if self.route.is_interrupted() {
                return Err(Error::transient("stopped before the end of the replay"));
            }
            let seen = self.log.version();
            if !(self.discover()? | self.turn(Lane::Main)?) && self.checkpoint.position < end {
                self.log.wait(seen, Duration::from_millis(20));
            }
            self.confirm()?;
        }
        self.commit(Durability::Durable)?;
        let changes = applied(self) - before;
        let mut part = leg.part.lock();
        if self.number == 0 {
            part.counts.changes += changes;
            part.counts.last_commit_time = self.checkpoint.time;
        }
        let behind = self.entries.iter().filter(|entry| entry.state != State::Active);
        part.notes.extend(behind.map(|e| format!("{} is {}, and not at the window's end", e.source.name, e.state)));
        Ok(())
    }
}
