//! A session: queries and the three kinds of COPY.
//!
//! After an error from the server the session is ready for the next call, unless it [is broken](Connection::is_broken).

mod pipeline;

use std::io;
use std::str::FromStr;
use std::time::Duration;

use afterimage_core::{Error, Result};
use bytes::BufMut;
use postgres_protocol::message::frontend;

use super::error::{ends_session, from_server, unexpected};
use super::watch::Watch;
use super::wire::Wire;

const KEPT_QUERIES: usize = 64;

pub struct Connection {
    wire: Wire,
    major_version: u32,
    host: String,
    in_transaction: bool,
    broken: bool,
    /// The queries that stay prepared, each named after its place here.
    queries: Vec<String>,
}

/// One row of a query's result, as text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fields(Vec<Option<String>>);

#[derive(Debug)]
pub enum Received<'a> {
    Data(&'a [u8]),
    /// No whole message arrived in time.
    Idle,
    /// The server ended the stream.
    Done,
}

impl Fields {
    pub fn get(&self, field: usize) -> Option<&str> {
        self.0.get(field)?.as_deref()
    }

    /// Empty for NULL.
    pub fn text(&self, field: usize) -> &str {
        self.get(field).unwrap_or_default()
    }

    pub fn flag(&self, field: usize) -> bool {
        self.text(field) == "t"
    }

    pub fn parse<T: FromStr>(&self, field: usize) -> Result<T> {
        let text = self.text(field);
        text.parse().map_err(|_| unexpected(format_args!("{text:?} is no {}", std::any::type_name::<T>())))
    }

    fn read(body: &[u8]) -> Option<Self> {
        let (count, mut rest) = body.split_first_chunk()?;
        let fields = (0..u16::from_be_bytes(*count)).map(|_| {
            let length = i32::from_be_bytes(*rest.split_off(..4)?.first_chunk()?);
            let Ok(length) = usize::try_from(length) else { return Some(None) };
            Some(Some(String::from_utf8_lossy(rest.split_off(..length)?).into_owned()))
        });
        fields.collect::<Option<_>>().map(Self)
    }
}

impl Connection {
    pub(super) fn new(wire: Wire, major_version: u32, host: String) -> Self {
        Self { wire, major_version, host, in_transaction: false, broken: false, queries: Vec::new() }
    }

    pub(super) fn trade_deadline_for(&mut self, watch: Option<Watch>) {
        (self.wire.deadline, self.wire.watch) = (None, watch.map(Box::new));
    }

    pub fn major_version(&self) -> u32 {
        self.major_version
    }

    /// As of the last call that waited for the server. A failed transaction counts until it is rolled back.
    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    /// Whether every further call will fail.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Runs one or more statements, and gives the number of rows that the last one affected.
    pub fn execute(&mut self, sql: &str) -> Result<u64> {
        self.send_query(sql)?;
        self.finish(&mut Vec::new())
    }

    /// Parameters are text, and a query that has some stays prepared.
    /// With none, `sql` may be several statements or a replication command.
    pub fn query(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<Fields>> {
        let mut rows = Vec::new();
        if parameters.is_empty() {
            self.send_query(sql)?;
            return self.finish(&mut rows).map(|_| rows);
        }
        self.query_each(sql, [parameters], |found| rows = found).map(|()| rows)
    }

    /// Runs a query with each list of parameters, in one round trip. `each` gets their rows, until one fails.
    pub fn query_each<'a>(
        &mut self,
        sql: &str,
        lists: impl IntoIterator<Item = impl AsRef<[&'a str]>>,
        mut each: impl FnMut(Vec<Fields>),
    ) -> Result<()> {
        let known = self.queries.iter().position(|known| known == sql);
        let slot = known.unwrap_or(self.queries.len());
        let name = format!("q{slot}");
        if known.is_none() {
            self.queue_close(&name)?;
            self.queue_prepare(&name, sql)?;
        }
        for parameters in lists {
            self.queue_run(&name, parameters.as_ref().iter().map(|parameter| Some(parameter.as_bytes())))?;
        }
        self.sync()?;
        let mut rows = Vec::new();
        while self.reply(&mut rows)?.is_some() {
            each(std::mem::take(&mut rows));
        }
        if known.is_none() && slot < KEPT_QUERIES {
            self.queries.push(sql.to_owned());
        }
        Ok(())
    }

    /// The first row, which must be there.
    pub fn query_one(&mut self, sql: &str, parameters: &[&str]) -> Result<Fields> {
        self.query(sql, parameters)?.into_iter().next().ok_or_else(|| unexpected("a query returned no row"))
    }

    /// Runs a `COPY … TO STDOUT`, which gives one message for each row. If `each` fails, the connection is broken.
    pub fn copy_out(&mut self, sql: &str, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        self.send_query(sql)?;
        let mut count = 0;
        loop {
            match self.receive(None)? {
                Some(b'd') => each(self.wire.body()).inspect_err(|_| self.broken = true)?,
                Some(b'C') => count = self.count(),
                Some(b'Z') => return Ok(count),
                _ => {}
            }
        }
    }

    /// Runs a command that starts a stream in both directions.
    pub fn start_copy_both(&mut self, sql: &str) -> Result<()> {
        self.send_query(sql)?;
        loop {
            match self.receive(None)? {
                Some(b'W') => {
                    // It holds its slot as a transaction holds locks.
                    self.in_transaction = true;
                    return Ok(());
                }
                Some(b'Z') => return Err(unexpected("it did not start a stream")),
                _ => {}
            }
        }
    }

    #[inline]
    pub fn read_copy(&mut self, timeout: Duration) -> Result<Received<'_>> {
        loop {
            match self.receive(Some(timeout))? {
                Some(b'd') => return Ok(Received::Data(self.wire.body())),
                // A server that shuts down ends the command without ending the stream first.
                Some(b'c' | b'C') => return Ok(Received::Done),
                None => return Ok(Received::Idle),
                Some(_) => {}
            }
        }
    }

    /// Sends one message of the stream at once.
    pub fn send_copy(&mut self, data: &[u8]) -> Result<()> {
        self.queue_copy_data(|out| out.put_slice(data))?;
        self.io(|wire| wire.flush().and_then(|()| wire.answered()))
    }

    /// Whether the next read needs nothing from the socket.
    pub fn has_message(&self) -> bool {
        self.wire.peek().is_some()
    }

    /// Fixes the size of the kernel's receive buffer, which otherwise adapts to the link.
    pub fn set_receive_buffer(&mut self, bytes: usize) -> Result<()> {
        self.io(|wire| wire.socket().set_recv_buffer_size(bytes))
    }

    fn send_query(&mut self, sql: &str) -> Result<()> {
        self.queue(|out| frontend::query(sql, out))?;
        self.flush()
    }

    fn io<T>(&mut self, work: impl FnOnce(&mut Wire) -> io::Result<T>) -> Result<T> {
        let result = if self.broken { Err(io::ErrorKind::NotConnected.into()) } else { work(&mut self.wire) };
        result.map_err(|error| {
            self.broken = true;
            Error::transient(format!("lost the connection to PostgreSQL at {}: {error}", self.host))
        })
    }

    /// The next message's tag. An error is returned once the server is ready again, or gone.
    #[inline]
    fn receive(&mut self, timeout: Option<Duration>) -> Result<Option<u8>> {
        let tag = self.io(|wire| wire.next(timeout))?;
        match tag {
            Some(b'E') => return Err(self.recover()),
            Some(b'Z') => {
                self.in_transaction = self.wire.body() != b"I";
                self.io(Wire::answered)?;
            }
            _ => {}
        }
        Ok(tag)
    }

    #[cold]
    fn recover(&mut self) -> Error {
        let error = from_server(self.wire.body());
        self.broken = ends_session(self.wire.body());
        while self.receive(None).is_ok_and(|tag| tag != Some(b'Z')) {}
        error
    }

    /// The number at the end of a CommandComplete.
    fn count(&self) -> u64 {
        let tag = str::from_utf8(self.wire.body()).unwrap_or_default().trim_end_matches('\0');
        tag.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0)
    }
}

impl Drop for Connection {
    /// Says goodbye if that needs no wait, so that the server logs no complaint.
    fn drop(&mut self) {
        let may_hold_locks = self.broken || self.in_transaction || self.wire.awaits_answer();
        if let Some(watch) = self.wire.watch.take().filter(|_| may_hold_locks) {
            watch.abandon();
        }
        if self.wire.output.is_empty() {
            frontend::terminate(&mut self.wire.output);
            self.wire.deadline = Some(std::time::Instant::now());
            let _ = self.flush();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_row_reads_back_only_when_whole(fields: Vec<Option<String>>, cut: prop::sample::Index) {
            let mut body = (fields.len() as u16).to_be_bytes().to_vec();
            for field in &fields {
                body.put_i32(field.as_ref().map_or(-1, |text| text.len() as i32));
                body.put_slice(field.as_deref().unwrap_or_default().as_bytes());
            }
            prop_assert_eq!(Fields::read(&body[..cut.index(body.len())]), None);
            prop_assert_eq!(Fields::read(&body), Some(Fields(fields)));
        }
    }
}
