//! Folding equals applying in order.

use afterimage_core::{Cell, Column, Kind, push_cell};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::mapping::tests::Plain;

fn steps_of<'a>(batch: &'a Batch, part: Part<'_>) -> impl Iterator<Item = Step<'a>> {
    steps(batch.sections(), part).map(|(_, step)| step)
}

type Values = Vec<Option<Vec<u8>>>;

/// A table of three columns, which refuses whatever a real one would report as a conflict.
#[derive(Clone, Debug, Default)]
struct Model {
    keyed: bool,
    rows: Vec<Values>,
}

impl Model {
    fn find(&self, row: Row<'_>) -> Option<usize> {
        let width = if self.keyed { 1 } else { 3 };
        self.rows.iter().position(|values| cells(values).take(width).eq(row.cells().take(width)))
    }

    fn apply(&mut self, change: Change<'_>) {
        let found = self.find(change.lookup());
        let at = match (change.op, found) {
            (Op::Delete | Op::Erase, Some(at)) => return drop(self.rows.remove(at)),
            (Op::Erase, None) => return,
            (Op::Update | Op::Put, Some(at)) => at,
            (Op::Insert | Op::Put, _) if found.is_none() || !self.keyed => {
                assert!(change.row.is_complete(), "an insert lost a cell");
                self.rows.push(vec![None; 3]);
                self.rows.len() - 1
            }
            _ => panic!("{change:?} conflicts with {self:?}"),
        };
        for (value, cell) in self.rows[at].iter_mut().zip(change.row.cells()) {
            match cell {
                Cell::Unsent => {}
                Cell::Null => *value = None,
                Cell::Value(bytes) => *value = Some(bytes.to_vec()),
            }
        }
    }

    fn write(&mut self, batch: &Batch, part: Part<'_>) {
        for step in steps_of(batch, part) {
            match step {
                Step::Set { op, rows, .. } => {
                    let key = |row: &Row<'_>| format!("{:?}", row.cell(0)).len();
                    assert!(!self.keyed || rows.is_sorted_by_key(key), "9 sorts before 10");
                    rows.into_iter().for_each(|row| self.apply(Change::new(op, row)));
                }
                Step::Each { changes, .. } => changes.into_iter().for_each(|change| self.apply(change)),
                Step::Truncate(_) => self.rows.clear(),
            }
        }
    }

    fn sorted(mut self) -> Vec<Values> {
        self.rows.sort();
        self.rows
    }
}

fn table(keyed: bool) -> Arc<Table> {
    let column = Column { kind: Kind::Int { bytes: 4, unsigned: false }, ..Default::default() };
    Arc::new(Table { columns: vec![column; 3], key: if keyed { vec![0] } else { vec![] }, ..Default::default() })
}

fn cells(values: &Values) -> impl Iterator<Item = Cell<'_>> {
    values.iter().map(|value| value.as_deref().map_or(Cell::Null, Cell::Value))
}

/// Leaves out the cells whose bit in `unsent` is set.
fn encode(values: &Values, unsent: u8) -> Vec<u8> {
    let mut row = Vec::new();
    for (column, cell) in cells(values).enumerate() {
        push_cell(&mut row, if unsent >> column & 1 == 1 { Cell::Unsent } else { cell });
    }
    row
}

fn values() -> impl Strategy<Value = Values> {
    let cell = || prop::option::of("[ab]{0,2}".prop_map(String::into_bytes));
    (8..14u8, cell(), cell()).prop_map(|(key, a, b)| vec![Some(key.to_string().into_bytes()), a, b])
}

/// Turns random numbers into an operation, a new row and an old row that are legal for `source` as it stands.
fn legal(source: &Model, kind: u8, pick: usize, new: &Values, unsent: u8) -> Option<(Op, Vec<u8>, Option<Vec<u8>>)> {
    let taken = source.keyed && source.find(Row(&encode(new, 0))).is_some();
    let existing = source.rows.get(pick % source.rows.len().max(1));
    let old = |values| encode(values, if source.keyed { 0b110 } else { 0 });
    match kind {
        0..=2 if !taken => Some((Op::Insert, encode(new, 0), None)),
        3 | 4 if taken => Some((Op::Update, encode(new, unsent & 0b110), None)),
        3..=5 if !taken => Some((Op::Update, encode(new, unsent), Some(old(existing?)))),
        6 => Some((Op::Delete, old(existing?), None)),
        7 if source.keyed => Some((Op::Put, encode(new, 0), None)),
        8 if source.keyed => Some((Op::Erase, old(new), None)),
        _ => None,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn folding_equals_applying_in_order(
        keyed: bool,
        already_applied in 0..20usize,
        actions in prop::collection::vec((0..9u8, any::<usize>(), values(), 0..8u8, 0..40u8), 0..60),
    ) {
        let (table, mut source) = (table(keyed), Model { keyed, rows: vec![] });
        let (mut target, mut batch) = (source.clone(), Batch::default());
        for (n, (kind, pick, new, unsent, rare)) in actions.iter().enumerate() {
            if n == already_applied {
                (target, batch) = (source.clone(), Batch::default());
            }
            if *rare == 0 {
                source.rows.clear();
                batch.truncate(vec![table.clone()], Place::default());
            } else if let Some((op, row, old)) = legal(&source, *kind, *pick, new, *unsent) {
                let change = Change { old: old.as_deref().map(Row), ..Change::new(op, Row(&row)) };
                source.apply(change);
                batch.add(&table, change, Place::default(), Manner { ordered: *rare == 1, ..Default::default() });
            }
        }
        batch.seal(&Plain);
        target.write(&batch, Part::Whole);
        prop_assert_eq!(target.sorted(), source.sorted());
    }

    #[test]
    fn an_early_part_can_go_before_the_batch_before(
        keyed: bool,
        lengths in [0..20usize, 0..8, 0..8],
        actions in prop::collection::vec((0..9u8, any::<usize>(), values(), 0..8u8), 36),
    ) {
        let (table, mut source, mut actions) = (table(keyed), Model { keyed, rows: vec![] }, actions.iter());
        let [(_, mut target), (earlier, _), (later, _)] = lengths.map(|length| {
            let mut batch = Batch::default();
            for (kind, pick, new, unsent) in actions.by_ref().take(length) {
                let Some((op, row, old)) = legal(&source, *kind, *pick, new, *unsent) else { continue };
                let change = Change { old: old.as_deref().map(Row), ..Change::new(op, Row(&row)) };
                source.apply(change);
                batch.add(&table, change, Place::default(), Manner::default());
            }
            batch.seal(&Plain);
            (batch, source.clone())
        });
        let footprint = earlier.footprint(&later);
        target.write(&later, Part::Early(&footprint));
        target.write(&earlier, Part::Whole);
        target.write(&later, Part::Rest(&footprint));
        prop_assert_eq!(target.sorted(), source.sorted());
    }
}

#[test]
fn only_counted_changes_of_other_rows_go_early() {
    let batch = |changes: &[(Op, &str, usize)]| {
        let mut batch = Batch::default();
        for &(op, key, bytes) in changes {
            let row = encode(&vec![Some(key.into()), Some(vec![b'x'; bytes]), None], 0);
            batch.add(&table(true), Change::new(op, Row(&row)), Place::default(), Manner::default());
        }
        batch
    };
    let earlier = batch(&[(Op::Insert, "1", 1), (Op::Insert, "2", 1)]);
    let early_keys = |later: &Batch| {
        let footprint = earlier.footprint(later);
        let rows = steps_of(later, Part::Early(&footprint)).flat_map(|step| match step {
            Step::Set { rows, .. } => rows,
            _ => panic!("everything folds"),
        });
        String::from_iter(rows.map(|row| char::from(row.0[1])))
    };
    let waiting = [(Op::Update, "1", 1), (Op::Delete, "2", 1), (Op::Insert, "3", 1)];
    let free = [(Op::Delete, "6", 1), (Op::Update, "7", 1), (Op::Insert, "8", 2000)];
    let mut later = batch(&[waiting, free].concat());
    assert_eq!(early_keys(&later), "678");
    for uncounted in [Op::Put, Op::Erase] {
        assert_eq!(early_keys(&batch(&[&free[..], &[(uncounted, "4", 1)]].concat())), "");
    }

    later.truncate(vec![table(true)], Place::default());
    assert_eq!((later.is_divisible(), later.early_bytes()), (false, 0));
}

#[test]
fn a_cascade_is_a_barrier_for_linked_tables() {
    let table =
        |id| Arc::new(Table { id: TableId(id), columns: vec![Column::default()], key: vec![0], ..Default::default() });
    let (parent, child, row) = (table(1), table(2), encode(&vec![Some(b"1".to_vec())], 0));
    let (place, manner) = (Place::default(), Manner { linked: true, ..Default::default() });
    let mut batch = Batch::default();
    batch.add(&child, Change::new(Op::Insert, Row(&row)), place, manner);
    batch.add(&parent, Change { cascades: true, ..Change::new(Op::Delete, Row(&row)) }, place, manner);
    batch.add(&child, Change::new(Op::Insert, Row(&row)), place, manner);
    assert!(matches!(batch.sections(), [Section::Fold(_), Section::Ordered(_), Section::Fold(_)]));
    assert!(!batch.is_divisible());
}

#[test]
fn a_later_point_does_not_fold_away_a_merged_tables_insert() {
    let table = Arc::new(Table { columns: vec![Column::default()], key: vec![0], ..Default::default() });
    let row = encode(&vec![Some(b"1".to_vec())], 0);
    let steps = |merged, deleted_at| {
        let mut batch = Batch::default();
        for (op, position) in [(Op::Insert, Position(1)), (Op::Delete, Position(deleted_at))] {
            let manner = Manner { merged, ..Default::default() };
            batch.add(&table, Change::new(op, Row(&row)), Place { position, ordinal: 0 }, manner);
        }
        steps_of(&batch, Part::Whole).count()
    };
    assert_eq!([steps(true, 2), steps(true, 1), steps(false, 2)], [2, 0, 0]);
}

#[test]
fn a_reused_batch_gives_the_steps_of_a_fresh_one() {
    let table = |key: &[usize]| {
        Arc::new(Table { columns: vec![Column::default(); 2], key: key.to_vec(), ..Default::default() })
    };
    // Keys that come out of order, and some of them twice.
    let fill = |mut batch: Batch, table: &Arc<Table>, count: u32| {
        for (op, every) in [(Op::Insert, 1), (Op::Delete, 3)] {
            for n in (0..count).step_by(every) {
                let values = [n * 7919 % count, count - n].map(|value| Some(format!("{value:<100}").into_bytes()));
                let row = encode(&values.into(), 0);
                batch.add(table, Change::new(op, Row(&row)), Place::default(), Manner::default());
            }
        }
        assert!(batch.spent.is_empty(), "the earlier fold was taken");
        batch.seal(&Plain);
        batch
    };
    let contents = |batch: &Batch| {
        let set = |step: Step<'_>| match step {
            Step::Set { table, op, rows } => {
                (Arc::as_ptr(table), op, rows.iter().map(|row| row.0.to_vec()).collect::<Vec<_>>())
            }
            _ => panic!("everything folds"),
        };
        (steps_of(batch, Part::Whole).map(set).collect::<Vec<_>>(), batch.size_bytes(), batch.changes())
    };
    // The table's definition may change from one batch to the next.
    for (key, count) in [(&[0][..], 3000), (&[0], 2), (&[1], 500), (&[], 500)] {
        let reused = fill(Batch::default(), &table(&[0]), 2000).reuse();
        assert!(reused.is_empty() && reused.spent.len() == 1);
        let table = table(key);
        assert!(contents(&fill(reused, &table, count)) == contents(&fill(Batch::default(), &table, count)), "{key:?}");
    }
}
