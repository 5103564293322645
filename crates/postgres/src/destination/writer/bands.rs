//! The order of a large set of updates. Only speed depends on it.
//!
//! In key order, each update lands anywhere in the table's other indexes, and misses the processor's caches and perhaps
//! the server's. In another index's order it lands anywhere in the table. So the rows are dealt into a few bands by
//! their place in that index, and each band is written in key order.

use afterimage_core::{Cell, Kind, Row};

use super::super::layout::Layout;

/// For a set that has every row in its range of keys. Each band goes over the table's pages again.
const MOST_BANDS: u64 = 16;
const LEAST_BAND_ROWS: usize = 16_384;
const SAMPLES_PER_BAND: usize = 16;

/// `None` where key order is as good.
pub(super) fn arrange<'r>(layout: &Layout, rows: &[Row<'r>]) -> Option<Vec<Row<'r>>> {
    let most = Some(rows.len() / LEAST_BAND_ROWS).filter(|&most| most > 1)?;
    let column = layout.other_indexed_column()?;
    let in_range = key_span(layout, rows).unwrap_or(layout.relation.rows).max(rows.len() as u64);
    let count = most.min((MOST_BANDS * rows.len() as u64 / in_range) as usize);
    (count > 1).then(|| deal(rows, column, matches!(layout.columns[column].kind(), Kind::Int { .. }), count))
}

/// How far apart the first key and the last are, if each is one whole number.
fn key_span(layout: &Layout, rows: &[Row<'_>]) -> Option<u64> {
    let [key] = layout.table.key[..] else { return None };
    let number = |row: &Row<'_>| match row.cell(key) {
        Cell::Value(text) => str::from_utf8(text).ok()?.parse::<i64>().ok(),
        Cell::Null | Cell::Unsent => None,
    };
    Some(number(rows.first()?)?.abs_diff(number(rows.last()?)?))
}

/// The bands, one after another.
fn deal<'r>(rows: &[Row<'r>], column: usize, is_integer: bool, count: usize) -> Vec<Row<'r>> {
    // Near enough to the index's order: values that are close in it are mostly close in this.
    let rank = |row: &Row<'r>| match row.cell(column) {
        Cell::Value(text) => (if is_integer { text.len() } else { 0 }, text),
        Cell::Null | Cell::Unsent => Default::default(),
    };
    let mut samples = Vec::from_iter(rows.iter().step_by(rows.len().div_ceil(count * SAMPLES_PER_BAND)).map(rank));
    samples.sort_unstable();
    let borders = Vec::from_iter((1..count).map(|band| samples[band * samples.len() / count]));
    let mut bands = vec![Vec::new(); count];
    for row in rows {
        let rank = rank(row);
        bands[borders.partition_point(|border| *border <= rank)].push(*row);
    }
    bands.concat()
}

#[cfg(test)]
mod tests {
    use afterimage_core::push_cell;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bands_have_every_row_once_and_do_not_overlap(
            values in prop::collection::vec(prop::option::of(0..2000u32), 1..600),
            count in 2..20usize,
        ) {
            let encode = |(key, value): (usize, &Option<u32>)| {
                let (mut row, text) = (Vec::new(), value.map(|value| value.to_string()));
                push_cell(&mut row, Cell::Value(format!("{key:03}").as_bytes()));
                push_cell(&mut row, text.as_ref().map_or(Cell::Null, |text| Cell::Value(text.as_bytes())));
                row
            };
            let encoded = Vec::from_iter(values.iter().enumerate().map(encode));
            let rows = Vec::from_iter(encoded.iter().map(|row| Row(row)));
            let place = |row: &Row<'_>| rows.binary_search_by_key(&row.0, |row| row.0).unwrap();
            let mut places = Vec::from_iter(deal(&rows, 1, true, count).iter().map(place));

            let runs = Vec::from_iter(places.chunk_by(|a, b| a < b).map(|run| run.iter().map(|&at| values[at])));
            prop_assert!(runs.len() <= count);
            prop_assert!(runs.windows(2).all(|pair| pair[0].clone().max() < pair[1].clone().min()));
            places.sort();
            prop_assert_eq!(places, Vec::from_iter(0..rows.len()));
        }
    }
}
