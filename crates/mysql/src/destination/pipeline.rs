//! Sends many statements in each packet, builds the next packet while the server runs the last, and checks what every
//! statement did. A warning means that a value was changed on its way in, so it counts as an error.

use afterimage_core::{Cell, Error, Failure, Miss, Op, Result, Row};

use super::statements::Statements;
use crate::client::{Connection, LENIENT_MODE, MIND_SILENCE, NO_TIMEOUT, Outcome, set_strict_mode};

/// The code that we give a warning, which is none of the server's.
pub const WARNING: u16 = 0;
const PACKET_BYTES: usize = 128 << 10;
/// The rows of one statement, before they are written as SQL.
const STATEMENT_BYTES: usize = 96 << 10;
/// From 1,000 values on, MariaDB turns a list into a subquery.
const MAX_KEYS: usize = 900;
/// Up to this many rows with no key are deleted one at a time.
const FEW_ROWS: usize = 4;

#[derive(Clone, Copy)]
enum Count {
    /// It writes no values of the source's, so its warnings do not count either.
    Unchecked,
    Any,
    Rows(usize),
    /// This many of the inserted rows were there already.
    Duplicates(usize),
}

struct Expectation {
    origin: Miss,
    count: Count,
    warnings: u64,
}

pub struct Pipeline {
    pub connection: Connection,
    /// What the next statements are blamed on.
    pub origin: Miss,
    pub misses: Vec<Miss>,
    max_packet_bytes: usize,
    sql: Vec<u8>,
    unsent: Vec<Expectation>,
    sent: Vec<Expectation>,
    /// A failure may have come between the statement that made the session lenient and the one that undoes it.
    may_be_lenient: bool,
}

type Written = Result<(), Failure>;

fn blame(origin: Miss, error: Error) -> Failure {
    Failure { step: origin.step, change: origin.change, error }
}

/// Runs of rows that each fit in one statement. A row that `is_single` is a run by itself.
fn runs<'a, 'r>(
    rows: &'a [Row<'r>],
    most: usize,
    is_single: impl Fn(Row<'_>) -> bool,
) -> impl Iterator<Item = &'a [Row<'r>]> {
    let mut rest = rows;
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fits = |row: &&Row<'_>| {
            bytes += row.0.len();
            bytes <= STATEMENT_BYTES && !is_single(**row)
        };
        let length = rest.iter().take(most).take_while(fits).count();
        rest.split_off(..length.max(1))
    })
}

impl Pipeline {
    /// In its session a transaction begins with the first statement.
    pub fn new(mut connection: Connection) -> Result<Pipeline> {
        let max_packet_bytes = connection.query_one("SET autocommit = 0; SELECT @@max_allowed_packet")?.parse(0)?;
        let (origin, (misses, sql, unsent, sent)) = (Miss { step: 0, change: None }, Default::default());
        Ok(Pipeline { connection, origin, misses, max_packet_bytes, sql, unsent, sent, may_be_lenient: false })
    }

    pub fn begin(&mut self) -> Written {
        self.statement(MIND_SILENCE)
    }

    /// Runs a statement that leaves no transaction open.
    pub fn end(&mut self, statement: &str) -> Result<()> {
        self.connection.execute(&format!("{statement}; SET wait_timeout = {NO_TIMEOUT}"))
    }

    pub fn statement(&mut self, sql: &str) -> Written {
        self.add(Count::Unchecked, 0, |out| out.extend(sql.bytes()))
    }

    /// It is missed unless it finds exactly one row.
    pub fn statement_for_row(&mut self, sql: &str) -> Written {
        self.add(Count::Rows(1), 0, |out| out.extend(sql.bytes()))
    }

    fn add(&mut self, count: Count, warnings: u64, build: impl FnOnce(&mut Vec<u8>)) -> Written {
        if warnings > 0 {
            self.may_be_lenient = true;
            self.statement(&format!("SET sql_mode = '{LENIENT_MODE}'"))?;
        }
        let start = self.sql.len();
        build(&mut self.sql);
        self.sql.push(b';');
        if self.sql.len() >= self.max_packet_bytes {
            let statement = self.sql.split_off(start);
            self.finish()?;
            if statement.len() >= self.max_packet_bytes {
                let error = Error::data(format!(
                    "a row takes {} bytes, which is over the target's max_allowed_packet",
                    statement.len()
                ));
                return Err(blame(
                    self.origin,
                    error.with_remedy("SET GLOBAL max_allowed_packet = 1073741824; then restart Afterimage"),
                ));
            }
            self.sql = statement;
        }
        self.unsent.push(Expectation { origin: self.origin, count, warnings });
        if warnings > 0 {
            self.statement(&set_strict_mode())?;
        }
        if self.sql.len() >= PACKET_BYTES { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Written {
        self.receive()?;
        if self.sql.pop().is_some() {
            self.connection.send(&self.sql).map_err(|error| blame(self.origin, error))?;
            self.sql.clear();
            self.sql.shrink_to(4 * PACKET_BYTES);
            std::mem::swap(&mut self.sent, &mut self.unsent);
        }
        Ok(())
    }

    fn receive(&mut self) -> Written {
        for Expectation { origin, count, warnings } in self.sent.drain(..) {
            let outcome = self.connection.next_result(&mut |_| Ok(())).map_err(|error| blame(origin, error))?;
            let is_hit = match (count, outcome) {
                (Count::Unchecked | Count::Any, _) => true,
                (Count::Rows(expected), Outcome { rows, .. }) => rows == expected as u64,
                (Count::Duplicates(expected), Outcome { duplicates, .. }) => duplicates == Some(expected as u64),
            };
            if outcome.warnings > warnings && !matches!(count, Count::Unchecked) {
                let error = Error::data("the target gave a warning, so it may not have stored a value as it was sent")
                    .with_code(WARNING.to_string());
                return Err(blame(
                    origin,
                    error.with_remedy("make the target's columns like the source's, or run `afterimage recopy`"),
                ));
            } else if !is_hit && self.misses.last() != Some(&origin) {
                self.misses.push(origin);
            }
        }
        Ok(())
    }

    /// Waits until all the statements have run.
    pub fn finish(&mut self) -> Written {
        self.send().and_then(|()| self.receive())
    }

    /// After a failure: forgets the statements that have not run.
    pub fn reset(&mut self) -> Result<()> {
        self.sql.clear();
        self.unsent.clear();
        self.sent.clear();
        self.connection.collect().ok();
        if std::mem::take(&mut self.may_be_lenient) { self.connection.execute(&set_strict_mode()) } else { Ok(()) }
    }

    /// One operation on rows whose keys differ.
    pub fn set(&mut self, table: &Statements, op: Op, rows: &[Row<'_>]) -> Written {
        let is_keyless = table.table.key.is_empty();
        let has_voids = |row: Row<'_>| table.voids(row) > 0;
        if is_keyless || !matches!(op, Op::Delete | Op::Erase) {
            table.require_writable(rows).map_err(|error| blame(self.origin, error))?;
        }
        match op {
            Op::Insert => runs(rows, usize::MAX, has_voids).try_for_each(|run| {
                self.add(Count::Rows(run.len()), table.voids(run[0]), |out| table.insert(out, run))
            }),
            Op::Delete if is_keyless && rows.len() > FEW_ROWS => self.delete_keyless(table, rows),
            Op::Delete | Op::Erase => runs(rows, MAX_KEYS, |_| is_keyless).try_for_each(|run| {
                let count = if op == Op::Delete { Count::Rows(run.len()) } else { Count::Any };
                self.add(count, 0, |out| table.delete(out, run))
            }),
            // A new row that collides on another unique index must not overwrite the row that it collides with.
            Op::Put if table.has_other_unique => {
                self.set(table, Op::Erase, rows).and_then(|()| self.set(table, Op::Insert, rows))
            }
            Op::Put => runs(rows, usize::MAX, has_voids)
                .try_for_each(|run| self.add(Count::Any, table.voids(run[0]), |out| table.overwrite(out, run))),
            Op::Update => {
                let is_single = |row: Row<'_>| has_voids(row) || row.cells().any(|cell| cell == Cell::Unsent);
                runs(rows, MAX_KEYS, is_single).try_for_each(|run| self.update_whole(table, run))
            }
        }
    }

    /// A statement for each row could scan the table each time. So the rows are counted first, and all that are to go
    /// with every copy go in one statement. Equal ones come together.
    fn delete_keyless(&mut self, table: &Statements, rows: &[Row<'_>]) -> Written {
        let (distinct, copies): (Vec<_>, Vec<_>) =
            rows.chunk_by(|a, b| a == b).map(|same| (same[0], same.len())).unzip();
        let mut copies = copies.into_iter();
        for run in runs(&distinct, MAX_KEYS, |_| false) {
            let (mut whole, mut total) = (Vec::new(), 0);
            for ((&row, found), copies) in run.iter().zip(self.count_equal(table, run)?).zip(&mut copies) {
                if found == copies {
                    whole.push(row);
                    total += copies;
                } else {
                    self.add(Count::Rows(copies), 0, |out| table.delete_equal(out, &[row], copies))?;
                }
            }
            if total > 0 {
                // One more would show a row that someone has added since.
                self.add(Count::Rows(total), 0, |out| table.delete_equal(out, &whole, total + 1))?;
            }
        }
        Ok(())
    }

    /// All zero if the server would not take so long a query.
    fn count_equal(&mut self, table: &Statements, rows: &[Row<'_>]) -> Result<Vec<usize>, Failure> {
        let (mut sql, mut counts) = (Vec::new(), vec![0; rows.len()]);
        table.count_equal(&mut sql, rows);
        if sql.len() + 1 < self.max_packet_bytes {
            self.finish()?;
            let found = self.connection.send(&sql).and_then(|()| self.connection.collect());
            for row in found.map_err(|error| blame(self.origin, error))? {
                if let Some(count) = row.parse(0).ok().and_then(|at: usize| counts.get_mut(at)) {
                    *count = row.parse(1).unwrap_or(0);
                }
            }
        }
        Ok(counts)
    }

    /// An insert that finds each row there is the fastest update of many rows.
    fn update_whole(&mut self, table: &Statements, rows: &[Row<'_>]) -> Written {
        if let [row] = *rows {
            return self.update(table, row, row);
        } else if table.has_other_unique {
            self.add(Count::Rows(rows.len()), 0, |out| table.probe(out, rows))?;
        }
        self.add(Count::Duplicates(rows.len()), 0, |out| table.overwrite(out, rows))
    }

    pub fn update(&mut self, table: &Statements, old: Row<'_>, new: Row<'_>) -> Written {
        table.require_writable(&[new]).map_err(|error| blame(self.origin, error))?;
        self.add(Count::Rows(1), table.voids(new), |out| table.update(out, old, new))
    }
}
