//! Setting a target's sequences and writing its large objects.
//!
//! A sequence is found through the definition that made it, so it has whatever name it has here. A large object keeps
//! its oid, and is recorded as ours in the transaction that writes it: no other is replaced unasked, or ever removed.

use std::collections::HashMap;

use afterimage_core::activity::{Delivery, Digest, Entry, Lister, ObjectTarget, Outcome, Stamp, Work};
use afterimage_core::{Error, Result, TableName};

use super::sequences::{self, CHUNK, Sequence, Value};
use super::{Name, Pool, SETTINGS, large_objects, passing, setback};
use crate::client::{Connection, text_array};

/// `owned` is the quoted name of the table that lists our large objects.
pub fn install_sql(owned: &str) -> String {
    format!("CREATE TABLE IF NOT EXISTS {owned} (id oid PRIMARY KEY, stamp bigint NOT NULL)")
}

pub struct TargetObjects {
    pool: Pool,
    owned: String,
    /// Gives the source's oid and the oid here of each sequence that was made, or only of those in `$1`.
    sequences_sql: String,
    /// Gives the statements that check the fence and commit durably.
    commit_sql: Box<dyn Fn() -> Result<String> + Send + Sync>,
}

impl TargetObjects {
    pub fn new(
        connect: impl Fn(&[(&str, &str)]) -> Result<Connection> + Send + Sync + 'static,
        owned: String,
        sequences_sql: String,
        commit_sql: impl Fn() -> Result<String> + Send + Sync + 'static,
    ) -> Self {
        Self { pool: Pool::new(move || connect(SETTINGS)), owned, sequences_sql, commit_sql: Box::new(commit_sql) }
    }

    /// By the source's oid. With no `oids`, all of them.
    fn find_sequences(&self, connection: &mut Connection, oids: Option<&[u32]>) -> Result<Vec<(u32, Sequence)>> {
        let ids = text_array(oids.into_iter().flatten().map(|oid| format!("pg_class:{oid}")));
        let sql = format!(
            "SELECT split_part(id, ':', 2), c.oid, nspname, relname FROM ({}) made(id, here)
             JOIN pg_class c ON c.oid = here AND relkind = 'S' JOIN pg_namespace n ON n.oid = relnamespace
             WHERE {} id = ANY ($1::text[])",
            self.sequences_sql,
            if oids.is_some() { "" } else { "true OR" }
        );
        let found = |row: &crate::client::Fields| {
            Ok((row.parse(0)?, Sequence { oid: row.parse(1)?, name: TableName::new(row.text(2), row.text(3)) }))
        };
        connection.query(&sql, &[&ids])?.iter().map(found).collect()
    }

    fn commit(&self, connection: &mut Connection) -> Result<()> {
        let lost = |error: Error| Error::transient(format!("cannot commit under this claim: {}", error.cause()));
        connection.execute(&(self.commit_sql)()?).map(drop).map_err(lost)
    }

    /// The inner error is about one of the sequences.
    fn set(&self, connection: &mut Connection, values: &[(u32, Value)]) -> Result<Result<()>> {
        let calls = values
            .iter()
            .map(|(oid, Value { last, is_called })| format!("SELECT setval({oid}::oid, '{last}', {is_called});"));
        match connection.execute(&format!("BEGIN; {}", String::from_iter(calls))) {
            Ok(_) => self.commit(connection).map(Ok),
            Err(error) => connection.execute("ROLLBACK").map(|_| Err(error)),
        }
    }

    fn set_sequences(
        &self,
        connection: &mut Connection,
        wanted: &[(usize, u32, Value)],
        outcomes: &mut [Outcome],
    ) -> Result<()> {
        let oids: Vec<u32> = wanted.iter().map(|(_, oid, _)| *oid).collect();
        let found: HashMap<u32, Sequence> = self.find_sequences(connection, Some(&oids))?.into_iter().collect();
        let (mut places, mut values) = (Vec::new(), Vec::new());
        for &(at, oid, value) in wanted {
            match found.get(&oid) {
                Some(sequence) => {
                    places.push(at);
                    values.push((sequence.oid, value));
                }
                None => outcomes[at] = Outcome::Unplaced(Error::data("the target does not have this sequence yet")),
            }
        }
        if values.is_empty() || self.set(connection, &values)?.is_ok() {
            return Ok(());
        }
        for (at, value) in places.into_iter().zip(values) {
            if let Err(error) = self.set(connection, &[value])? {
                outcomes[at] = setback(connection, error)?;
            }
        }
        Ok(())
    }

    /// Inside a transaction.
    fn write_large(&self, connection: &mut Connection, oid: u32, delivery: &mut Delivery<'_>) -> Result<()> {
        let (owned, Entry { work, replaces, stamp, .. }) = (&self.owned, delivery.entry);
        let exists = format!("EXISTS (SELECT FROM pg_largeobject_metadata WHERE oid = {oid})");
        let found = connection.query_one(
            &format!(
                "WITH ours AS (DELETE FROM {owned} WHERE id = {oid} RETURNING id) SELECT {exists}, EXISTS (TABLE ours)"
            ),
            &[],
        )?;
        match (work, found.flag(0), found.flag(1)) {
            (Work::Remove, true, true) => connection.execute(&format!("SELECT lo_unlink({oid})"))?,
            (Work::Remove, ..) => 0,
            (_, true, false) if !replaces => {
                return Err(Error::data("the target has a large object of its own with this oid").with_remedy(format!(
                    "run `SELECT lo_unlink({oid})` there, or set `existing_rows` to \"replace\", to have it replaced"
                )));
            }
            // Emptying it keeps what was granted on it here.
            (_, true, _) => connection.execute(&format!("SELECT lo_truncate(lo_open({oid}, x'20000'::int), 0)"))?,
            (_, false, _) => connection.execute(&format!("SELECT lo_create({oid})"))?,
        };
        if *work != Work::Remove {
            large_objects::unpack(connection, oid, &mut *delivery.content)?;
            connection.execute(&format!("INSERT INTO {owned} VALUES ({oid}, '{}')", stamp.content.cast_signed()))?;
        }
        Ok(())
    }

    fn apply_all(&self, connection: &mut Connection, deliveries: &mut [Delivery<'_>]) -> Result<Vec<Outcome>> {
        let (mut outcomes, mut values, mut large) = (vec![Outcome::Done; deliveries.len()], Vec::new(), Vec::new());
        for (at, Delivery { entry, .. }) in deliveries.iter().enumerate() {
            match Name::of(&entry.key)? {
                Name::Sequence(oid) => values.extend(Value::of(entry.stamp).map(|value| (at, oid, value))),
                Name::Large(oid) => large.push((at, oid)),
            }
        }
        values.chunks(CHUNK).try_for_each(|chunk| self.set_sequences(connection, chunk, &mut outcomes))?;
        // More than 64 subtransactions would slow the target's other sessions.
        for chunk in large.chunks(50) {
            connection.execute("BEGIN")?;
            for &(at, oid) in chunk {
                connection.execute("SAVEPOINT object")?;
                if let Err(error) = self.write_large(connection, oid, &mut deliveries[at]) {
                    outcomes[at] = setback(connection, error)?;
                    connection.execute("ROLLBACK TO object")?;
                }
            }
            self.commit(connection)?;
        }
        Ok(outcomes)
    }

    fn list_all(&self, connection: &mut Connection, each: &mut Lister<'_>) -> Result<()> {
        for chunk in self.find_sequences(connection, None)?.chunks(CHUNK) {
            let (oids, here): (Vec<_>, Vec<_>) = chunk.iter().cloned().unzip();
            for (oid, value) in oids.into_iter().zip(sequences::read(connection, &here)?) {
                value.ok().flatten().map_or(Ok(()), |value| each(&Name::Sequence(oid).key(), value.stamp()))?;
            }
        }
        let sql = format!(
            "COPY (SELECT id, stamp FROM {} JOIN pg_largeobject_metadata m ON m.oid = id) TO STDOUT",
            self.owned
        );
        let mut each_row = |row: &[u8]| {
            let fields = str::from_utf8(row).ok().and_then(|row| row.trim_end().split_once('\t'));
            let parsed = fields.and_then(|(oid, stamp)| Some((oid.parse().ok()?, stamp.parse::<i64>().ok()?)));
            let (oid, content) = parsed.ok_or_else(|| Error::fatal(format!("{} is damaged", self.owned)))?;
            each(&Name::Large(oid).key(), Stamp { content: content.cast_unsigned(), attributes: 1, ..Stamp::default() })
        };
        connection.copy_out(&sql, &mut each_row).map(drop)
    }
}

impl ObjectTarget for TargetObjects {
    fn open(&self, _: Option<&str>) -> Result<Option<String>> {
        self.pool.reset().map(|()| None).map_err(passing)
    }

    fn list(&self, each: &mut Lister<'_>) -> Result<()> {
        self.pool.with(|connection| self.list_all(connection, each)).map_err(passing)
    }

    /// A large object is always sent whole.
    fn basis(&self, _: &[u8]) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn apply(&self, deliveries: &mut [Delivery<'_>]) -> Result<Vec<Outcome>> {
        self.pool.with(|connection| self.apply_all(connection, deliveries)).map_err(passing)
    }

    fn digest(&self, key: &[u8]) -> Result<Option<Digest>> {
        let Name::Large(oid) = Name::of(key)? else { return Ok(None) };
        self.pool.with(|connection| large_objects::digest(connection, oid))
    }
}
