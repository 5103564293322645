//! An operator's commands. Each is durable at the destination before it is answered.

use std::sync::mpsc::Sender;
use std::time::Instant;

use afterimage_core::{Durability, Error, ForeignKey, Result, TableId};

use super::Session;
use crate::entry::{Entry, Method};
use crate::related;
use crate::status::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Hold,
    Release {
        skip: bool,
    },
    Recopy(Method),
    /// The answer shows that the session's work is durable, and that it has seen the route's flags.
    Notice,
    Settle,
}

pub struct Request {
    pub command: Command,
    pub tables: Vec<TableId>,
    pub reply: Sender<Result<()>>,
}

impl Request {
    pub fn settle() -> Self {
        Self { command: Command::Settle, tables: Vec::new(), reply: std::sync::mpsc::channel().0 }
    }
}

impl Session {
    pub(super) fn has_requests(&mut self) -> bool {
        self.requests.extend(self.inbox.try_iter());
        !self.requests.is_empty()
    }

    pub(super) fn obey(&mut self) -> Result<()> {
        self.has_requests();
        while let Some(Request { command, tables, reply }) = self.requests.pop_front() {
            self.give_way();
            let answer = self.refusal(command, &tables).map_or(Ok(()), Err);
            if answer.is_ok() {
                self.carry_out(command, &tables)?;
            }
            // Whoever asked may have gone.
            drop(reply.send(answer));
        }
        Ok(())
    }

    /// These tables and those that unlogged cascades link to them, which only move together.
    pub(super) fn with_linked(&self, ids: &[TableId]) -> Vec<TableId> {
        related::with_tied(ids, self.entries.iter().map(|entry| &*entry.source), ForeignKey::acts)
    }

    fn refusal(&self, command: Command, tables: &[TableId]) -> Option<Error> {
        let Command::Release { skip } = command else { return None };
        let entries: Vec<&Entry> = tables.iter().filter_map(|&id| self.entries.get(id)).collect();
        if let Some(entry) = entries.iter().find(|entry| entry.state == State::NeedsRecopy) {
            let name = &entry.source.name;
            return Some(
                Error::data(format!("{name} cannot catch up from the log"))
                    .with_remedy(format!("run `afterimage recopy {name}`")),
            );
        }
        let first = entries.first().filter(|_| skip && entries.iter().all(|entry| entry.failing.is_none()))?;
        let cause = format!("{} has no failing change that can be skipped", first.source.name);
        Some(Error::data(cause).with_remedy("release it without --skip, or recopy it"))
    }

    fn carry_out(&mut self, command: Command, tables: &[TableId]) -> Result<()> {
        match command {
            Command::Notice => {
                self.pause_copy();
                // Once a pause has returned, the destination is left alone.
                self.make_durable()?;
            }
            Command::Settle => self.unsettled_since = Some(Instant::now()),
            _ => return self.steer(command, tables),
        }
        Ok(())
    }

    fn steer(&mut self, command: Command, tables: &[TableId]) -> Result<()> {
        let checkpoint = self.checkpoint.position;
        for id in self.with_linked(tables) {
            self.stops.retain(|stop| stop.table != id || matches!(command, Command::Release { .. }));
            if let (Command::Recopy(_), Some(job)) = (command, &mut self.job) {
                job.disown(id);
            }
            self.entries.edit(id, |entry| match command {
                Command::Hold if !entry.state.is_held() => entry.hold(checkpoint, State::Held, None),
                Command::Release { skip } if entry.state.is_held() => {
                    entry.skips.extend(entry.failing.as_ref().filter(|_| skip).map(|failing| failing.place));
                    entry.release(checkpoint);
                }
                Command::Recopy(method) => entry.recopy(method),
                _ => {}
            });
        }
        self.commit(Durability::Durable)
    }
}
