//! Pipelines: queue any number of statements, [`sync`](Connection::sync), then read one reply for each.
//! After an error the server skips the rest.

use std::io;

use afterimage_core::{Error, Result};
use bytes::{BufMut, BytesMut};
use postgres_protocol::message::frontend;

use super::{Connection, Fields};
use crate::client::error::unexpected;
use crate::client::wire::Wire;

/// A pipeline is sent on whenever this much of it is waiting, so that the server works while the rest is written.
const SEND_BYTES: usize = 128 << 10;
/// The server takes no longer message.
const MAX_MESSAGE_BYTES: usize = (1 << 30) - 2;

impl Connection {
    /// Prepares a statement. The empty name lasts until it is used again.
    pub fn queue_prepare(&mut self, name: &str, sql: &str) -> Result<()> {
        self.queue(|out| frontend::parse(name, sql, [], out))
    }

    pub fn queue_close(&mut self, name: &str) -> Result<()> {
        self.queue(|out| frontend::close(b'S', name, out))
    }

    /// Runs a prepared statement with parameters in text form.
    pub fn queue_run<'a>(&mut self, name: &str, parameters: impl Iterator<Item = Option<&'a [u8]>>) -> Result<()> {
        self.queue_bind(name, 0, parameters)
    }

    /// Runs a prepared statement with parameters in binary form.
    pub fn queue_run_binary<'a>(&mut self, name: &str, parameters: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        self.queue_bind(name, 1, parameters.map(Some))
    }

    /// Runs one statement that has no parameters.
    pub fn queue_sql(&mut self, sql: &str) -> Result<()> {
        self.queue_prepare("", sql)?;
        self.queue_run("", std::iter::empty())
    }

    /// Feeds the `COPY … FROM STDIN` that was queued last.
    pub fn queue_copy_data(&mut self, write: impl FnOnce(&mut BytesMut)) -> Result<()> {
        self.queue(|out| frame(out, b'd', write))
    }

    /// Feeds it the rows before the first that `push` refuses, and gives their number.
    pub fn queue_copy_rows<R>(
        &mut self,
        rows: impl Iterator<Item = R>,
        push: impl Fn(&mut BytesMut, R) -> bool,
    ) -> Result<usize> {
        let (mut rows, mut count, mut is_refused) = (rows.peekable(), 0, false);
        while !is_refused && rows.peek().is_some() {
            self.queue_copy_data(|out| {
                let full = out.len() + SEND_BYTES / 2;
                while !is_refused
                    && out.len() < full
                    && let Some(row) = rows.next()
                {
                    is_refused = !push(out, row);
                    count += usize::from(!is_refused);
                }
            })?;
        }
        Ok(count)
    }

    pub fn queue_copy_done(&mut self) {
        frontend::copy_done(&mut self.wire.output);
    }

    /// Whether the server has already refused something in the pipeline. Drops the replies before that.
    pub fn pipeline_failed(&mut self) -> Result<bool> {
        self.io(Wire::read_some)?;
        while let Some(tag) = self.wire.peek() {
            if tag == b'E' {
                return Ok(true);
            }
            self.receive(None)?;
        }
        Ok(false)
    }

    /// Ends the pipeline and sends what is left of it.
    pub fn sync(&mut self) -> Result<()> {
        frontend::sync(&mut self.wire.output);
        self.flush()
    }

    pub fn flush(&mut self) -> Result<()> {
        self.io(Wire::flush)
    }

    /// The next statement's count of rows, or `None` after the last. The rows that it returns are added to `rows`.
    pub fn reply(&mut self, rows: &mut Vec<Fields>) -> Result<Option<u64>> {
        loop {
            match self.receive(None)? {
                Some(b'D') => rows.push(Fields::read(self.wire.body()).ok_or_else(|| {
                    self.broken = true;
                    unexpected("a row is cut short")
                })?),
                Some(b'C') => return Ok(Some(self.count())),
                Some(b'Z') => return Ok(None),
                _ => {}
            }
        }
    }

    /// Reads all remaining replies, and gives the last one's count.
    pub fn finish(&mut self, rows: &mut Vec<Fields>) -> Result<u64> {
        let mut last = 0;
        while let Some(count) = self.reply(rows)? {
            last = count;
        }
        Ok(last)
    }

    fn queue_bind<'a>(
        &mut self,
        name: &str,
        format: u16,
        values: impl Iterator<Item = Option<&'a [u8]>>,
    ) -> Result<()> {
        self.queue(|out| {
            frame(out, b'B', |out| {
                out.put_u8(0);
                out.put_slice(name.as_bytes());
                out.put_slice(&[0, 0, 1]);
                out.put_u16(format);
                let (count_at, mut count) = (out.len(), 0u16);
                out.put_u16(0);
                for value in values {
                    out.put_i32(value.map_or(-1, |value| value.len() as i32));
                    out.put_slice(value.unwrap_or_default());
                    count += 1;
                }
                out[count_at..count_at + 2].copy_from_slice(&count.to_be_bytes());
                out.put_u16(0);
            })?;
            frontend::execute("", 0, out)
        })
    }

    /// Adds whole messages, or nothing.
    pub(super) fn queue(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let start = self.wire.output.len();
        if let Err(error) = write(&mut self.wire.output) {
            self.wire.output.truncate(start);
            return Err(Error::data(format!("cannot send this to PostgreSQL: {error}")));
        }
        if self.wire.output.len() >= SEND_BYTES { self.flush() } else { Ok(()) }
    }
}

fn frame(out: &mut BytesMut, tag: u8, write: impl FnOnce(&mut BytesMut)) -> io::Result<()> {
    out.put_u8(tag);
    let start = out.len();
    out.put_u32(0);
    write(out);
    let length = out.len() - start;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("it is larger than 1 GB"));
    }
    out[start..start + 4].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(())
}
