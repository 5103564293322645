//! Folding: one table's changes reduced to their net effect.
//!
//! Writing a fold's deletes, then its updates, then its inserts leaves the rows that applying the changes in order
//! would leave. Keys are compared as bytes, which is safe under any collation: a source reports a key that changes
//! only in its bytes as a key that moved, and moves are never folded.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use afterimage_core::{Cell, Change, Dialect, Op, Row, Table, Value};
use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// The net effect on one key, or in a table with no key on one distinct row.
#[derive(Clone, Copy)]
struct Net {
    start: usize,
    len: u32,
    hash: u32,
    /// With no key: how many such rows to add, or to remove if negative.
    count: i32,
    /// How the row that was there before goes: `Delete` or `Erase`.
    remove: Option<Op>,
    /// How the row that is there afterwards is written: `Insert`, `Update` or `Put`.
    write: Option<Op>,
}

impl Net {
    fn row<'a>(&self, bytes: &'a [u8]) -> Row<'a> {
        Row(&bytes[self.start..][..self.len as usize])
    }

    /// The effect of `op` after this one, or `None` if the source cannot have done that.
    fn then(&self, op: Op) -> Option<(Option<Op>, Option<Op>)> {
        Some(match (self.write, op) {
            (None, Op::Insert | Op::Put) => (self.remove, Some(Op::Insert)),
            (None, Op::Erase) => (self.remove, None),
            (None, Op::Update | Op::Delete) | (Some(_), Op::Insert) => return None,
            (Some(_), Op::Update | Op::Put) => (self.remove, self.write),
            (Some(Op::Update), Op::Delete | Op::Erase) => (Some(Op::Delete), None),
            (Some(Op::Put), Op::Delete | Op::Erase) => (Some(Op::Erase), None),
            (Some(_), Op::Delete | Op::Erase) => (self.remove, None),
        })
    }
}

/// A [`Net`], as others see it.
#[derive(Clone, Copy)]
pub struct Effect<'a> {
    fold: &'a Fold,
    at: usize,
}

impl<'a> Effect<'a> {
    pub fn row(self) -> Row<'a> {
        self.fold.nets[self.at].row(&self.fold.bytes)
    }

    pub fn hash(self) -> u32 {
        if self.at < self.fold.indexed { self.fold.nets[self.at].hash } else { self.fold.hash(self.row()) }
    }

    /// What is done with the row, in order. With no key, that can be the same many times.
    pub fn ops(self) -> impl Iterator<Item = Op> {
        let Net { remove, write, count, .. } = self.fold.nets[self.at];
        let (remove, write, times) = match count {
            _ if !self.fold.table.key.is_empty() => (remove, write, 1),
            ..0 => (None, Some(Op::Delete), count.unsigned_abs()),
            0.. => (None, Some(Op::Insert), count.unsigned_abs()),
        };
        remove.into_iter().chain((0..times).filter_map(move |_| write))
    }
}

/// One for all folds, so that a key has the same hash in each.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

pub struct Fold {
    table: Arc<Table>,
    bytes: Vec<u8>,
    nets: Vec<Net>,
    /// Finds `nets[..indexed]`. A leading run of inserts is not indexed until something else comes.
    index: HashTable<u32>,
    indexed: usize,
    merged: Vec<u8>,
    /// The places in `nets` by key, if they are not in that order themselves.
    order: Vec<u32>,
}

/// Whether an update gives its row another key.
pub fn moves_key(table: &Table, change: &Change<'_>) -> bool {
    change.old.is_some_and(|old| {
        table.key.iter().any(|&column| ![Cell::Unsent, old.cell(column)].contains(&change.row.cell(column)))
    })
}

/// Spreads a stored hash over the bits that the hash table looks at.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Fold {
    pub fn new(table: Arc<Table>) -> Self {
        let (bytes, nets, index, merged, order) = Default::default();
        Self { table, bytes, nets, index, indexed: 0, merged, order }
    }

    /// An empty fold that has this one's memory.
    pub fn reuse(mut self, table: Arc<Table>) -> Self {
        self.bytes.clear();
        self.nets.clear();
        Self { bytes: self.bytes, nets: self.nets, index: HashTable::with_capacity(self.indexed), ..Self::new(table) }
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// With what sorting and writing it will take.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len() + self.nets.len() * (size_of::<Net>() + 24)
    }

    /// Adds a change whose key cells are sent in its row. If it cannot be folded, nothing is added and the result
    /// is false: it must then be applied by itself, after this fold.
    pub fn add(&mut self, change: Change<'_>) -> bool {
        let Change { op, row, old, .. } = change;
        if op == Op::Insert && self.indexed == 0 {
            self.append(row, 0, op);
            return true;
        }
        self.index_inserts();
        if !self.table.key.is_empty() {
            return !moves_key(&self.table, &change) && self.add_keyed(op, row);
        }
        match (op, old) {
            (Op::Insert, _) => self.count(row, Op::Insert),
            (Op::Delete, _) => self.count(row, Op::Delete),
            (Op::Update, Some(old)) => {
                self.count(old, Op::Delete);
                self.count(row, Op::Insert);
            }
            _ => return false,
        }
        true
    }

    fn add_keyed(&mut self, op: Op, row: Row<'_>) -> bool {
        let Some(at) = self.find_or_append(op, row) else { return true };
        let net = &mut self.nets[at];
        let Some((remove, write)) = net.then(op) else { return false };
        (net.remove, net.write) = (remove, write);
        if write.is_none() {
            return true;
        }
        let newest = if row.is_complete() {
            row.0
        } else {
            self.merged.clear();
            row.merge_over(net.row(&self.bytes), &mut self.merged);
            &self.merged
        };
        if newest.len() <= net.len as usize {
            self.bytes[net.start..][..newest.len()].copy_from_slice(newest);
        } else {
            net.start = self.bytes.len();
            self.bytes.extend_from_slice(newest);
        }
        net.len = newest.len() as u32;
        true
    }

    fn count(&mut self, row: Row<'_>, op: Op) {
        if let Some(at) = self.find_or_append(op, row) {
            self.nets[at].count += if op == Op::Insert { 1 } else { -1 };
        }
    }

    fn find_or_append(&mut self, op: Op, row: Row<'_>) -> Option<usize> {
        let hash = self.hash(row);
        let found = self.find(row, hash);
        if found.is_none() {
            self.append(row, hash, op);
            self.index_next();
        }
        found
    }

    fn append(&mut self, row: Row<'_>, hash: u32, op: Op) {
        let removes = matches!(op, Op::Delete | Op::Erase);
        let (remove, write, count) = if removes { (Some(op), None, -1) } else { (None, Some(op), 1) };
        self.nets.push(Net { start: self.bytes.len(), len: row.0.len() as u32, hash, count, remove, write });
        self.bytes.extend_from_slice(row.0);
    }

    fn index_inserts(&mut self) {
        while let Some(net) = self.nets.get(self.indexed) {
            let row = net.row(&self.bytes);
            let hash = self.hash(row);
            match self.find(row, hash).filter(|_| self.table.key.is_empty()) {
                Some(equal) => {
                    self.nets[equal].count += 1;
                    self.nets[self.indexed].count = 0;
                    self.indexed += 1;
                }
                None => {
                    self.nets[self.indexed].hash = hash;
                    self.index_next();
                }
            }
        }
    }

    fn index_next(&mut self) {
        let hash_of = |at: &u32| spread(self.nets[*at as usize].hash);
        let at = self.indexed as u32;
        self.index.insert_unique(hash_of(&at), at, hash_of);
        self.indexed += 1;
    }

    fn hash(&self, row: Row<'_>) -> u32 {
        let mut hasher = HASHER.build_hasher();
        if self.table.key.is_empty() {
            row.hash(&mut hasher);
        }
        for &column in &self.table.key {
            if let Cell::Value(bytes) = row.cell(column) {
                hasher.write(bytes);
            }
        }
        hasher.finish() as u32
    }

    fn find(&self, row: Row<'_>, hash: u32) -> Option<usize> {
        let same = |net: &Net| match &self.table.key[..] {
            _ if net.hash != hash => false,
            [] => net.row(&self.bytes) == row,
            key => key.iter().all(|&column| net.row(&self.bytes).cell(column) == row.cell(column)),
        };
        self.index.find(spread(hash), |&at| same(&self.nets[at as usize])).map(|&at| at as usize)
    }

    /// Puts the rows in key order, so that the destination walks its index once. Nothing can be added afterwards.
    pub fn seal(&mut self, dialect: &dyn Dialect) {
        self.index = HashTable::new();
        // Reused memory that was not needed would count towards no limit.
        self.bytes.shrink_to_fit();
        self.nets.shrink_to_fit();
        if self.table.key.is_empty() || self.nets.len() < 2 {
            return;
        }
        let keys = self.nets.iter().map(|net| sort_key(&self.table, dialect, net.row(&self.bytes)));
        let mut keys: Vec<(_, u32)> = keys.zip(0..).collect();
        if !keys.is_sorted() {
            // This sort profits from the long runs that a few writers with a sequence leave.
            keys.sort();
            self.order = keys.iter().map(|&(_, at)| at).collect();
        }
    }

    /// One for each key that was touched, in key order once it is sealed.
    pub fn effects(&self) -> impl Iterator<Item = Effect<'_>> {
        (0..self.nets.len()).map(|at| Effect { fold: self, at: self.order.get(at).map_or(at, |&at| at as usize) })
    }

    /// The operations that write the chosen effects, in this order, each with its rows.
    pub fn sets<F: Fn(Effect<'_>) -> bool>(&self, is_chosen: F) -> impl Iterator<Item = (Op, Vec<Row<'_>>)> {
        let mut sets = [Op::Delete, Op::Erase, Op::Update, Op::Put, Op::Insert].map(|op| (op, Vec::new()));
        for effect in self.effects().filter(|&effect| is_chosen(effect)) {
            for op in effect.ops() {
                sets.iter_mut().filter(|set| set.0 == op).for_each(|(_, rows)| rows.push(effect.row()));
            }
        }
        sets.into_iter().filter(|(_, rows)| !rows.is_empty())
    }
}

/// The first 16 bytes of a form of the key that sorts nearly as the destination does. Only speed depends on it.
fn sort_key(table: &Table, dialect: &dyn Dialect, row: Row<'_>) -> (u64, u64) {
    let mut key = [0; 16];
    let mut rest = &mut key[..];
    for &column in &table.key {
        let Cell::Value(bytes) = row.cell(column) else { break };
        let number = |n: i64| (n as u64 ^ 1 << 63).to_be_bytes();
        let part = match dialect.decode(&table.columns[column], bytes) {
            Ok(Value::Int(n)) => &number(n as i64)[..],
            _ => bytes,
        };
        let Some(room) = rest.split_off_mut(..part.len().min(rest.len())) else { break };
        room.copy_from_slice(&part[..room.len()]);
    }
    let key = u128::from_be_bytes(key);
    ((key >> 64) as u64, key as u64)
}
