use std::time::Duration;

use afterimage_core::ErrorKind;

use super::*;

const MUCH_LATER: Timestamp = Timestamp(i64::MAX);

#[test]
fn segments_stay_while_they_are_needed_held_or_young() {
    let (_, log) = create(Settings { keep: Some(Duration::from_secs(100)), ..small_segments() });
    write(&mut log.writer(true).unwrap(), 11..100);
    for (needed, held, now, kept_after) in [
        (99, None, 110, 10),
        (99, Some(30), 999, 30),
        (50, None, 999, 50),
        (99, None, 170, 70),
        (90, Some(95), 999, 90),
    ] {
        log.trim(Position(needed), held.map(Position), commit_at(now).time).unwrap();
        assert_eq!(positions_after(&log, kept_after), Some((kept_after + 1..100).collect()));
        assert_eq!(positions_after(&log, kept_after - 8), None);
    }
}

#[test]
fn the_parts_of_a_transaction_are_as_young_as_its_commit() {
    let (_, log) = create(Settings { keep: Some(Duration::from_secs(100)), ..small_segments() });
    let mut writer = log.writer(true).unwrap();
    write(&mut writer, 11..30);
    (0..5).for_each(|_| insert(&mut writer, &vec![1; 300_000]));
    write(&mut writer, 1000..1010);
    log.trim(log.end(), None, commit_at(1010).time).unwrap();
    assert_eq!(positions_after(&log, 10), None);
    assert_eq!(positions_after(&log, 29), Some((1000..1010).collect()));
}

#[test]
fn a_full_log_gives_up_age_and_holds_and_then_reads_the_archive() {
    let settings = Settings { keep: None, max_bytes: 8000, archive: Some("/archive".into()), ..Settings::default() };
    let (disk, log) = create(settings);
    write(&mut log.writer(true).unwrap(), 11..100);
    let mut overtaken = log.reader(Position(10)).unwrap().unwrap();
    log.trim(Position(10), None, MUCH_LATER).unwrap();
    assert!(log.is_full());
    log.trim(Position(99), Some(Position(10)), MUCH_LATER).unwrap();
    assert!(!log.is_full() && log.size_bytes() > 4000, "it deletes no more than it must");
    assert_eq!(read_all(&mut overtaken).unwrap().len(), 89);
    assert_eq!(positions_after(&log, 10), Some((11..100).collect()));
    assert!(inspect(&disk, "/archive").check().problems.is_empty());
    assert_eq!(positions_after(&reopen(&disk).unwrap(), 10), None, "without the archive");
}

#[test]
fn a_reader_that_trimming_overtakes_fails_and_skips_nothing() {
    let (_, log) = create(small_segments());
    write(&mut log.writer(true).unwrap(), 11..100);
    let mut reader = log.reader(Position(10)).unwrap().unwrap();
    reader.peek().unwrap();
    log.trim(Position(99), None, MUCH_LATER).unwrap();
    assert_eq!(read_all(&mut reader).unwrap_err().kind(), ErrorKind::Transient);
    assert!(reader.peek().is_err() && reader.through() < Position(20));
}

#[test]
fn a_transaction_larger_than_the_log_is_kept_until_applied_and_then_frees_it() {
    let (_, log) = create(Settings { max_bytes: 100, ..Settings::default() });
    let mut writer = log.writer(true).unwrap();
    for _ in 0..5 {
        insert(&mut writer, &vec![1; 300_000]);
        log.trim(log.end(), None, MUCH_LATER).unwrap();
    }
    write(&mut writer, [11]);
    log.trim(Position(10), None, MUCH_LATER).unwrap();
    assert_eq!(read_all(&mut log.reader(Position(10)).unwrap().unwrap()).unwrap()[0].1.len(), 6);
    assert!(log.is_full());
    log.trim(Position(11), None, MUCH_LATER).unwrap();
    assert!(!log.is_full());
    write(&mut writer, [12]);
    assert_eq!(positions_after(&log, 11), Some(vec![12]));
}

#[test]
fn a_full_disk_makes_room_from_what_only_age_protects() {
    let (disk, log) = create(Settings { keep: None, ..small_segments() });
    let mut writer = log.writer(false).unwrap();
    write(&mut writer, 11..40);
    disk.lock().fail_after = Some(0);
    insert(&mut writer, b"row");
    assert_eq!(writer.commit(commit_at(40)).and_then(|()| writer.flush()).unwrap_err().kind(), ErrorKind::Transient);
    drop(writer);
    disk.lock().fail_after = None;

    let segments = disk.files("segment").len();
    log.trim(Position(39), None, MUCH_LATER).unwrap();
    assert_eq!((disk.files("segment").len(), log.resume().position), (segments - 1, Position(39)));
}

#[test]
fn a_full_disk_makes_room_for_more_than_the_transaction_that_failed() {
    let (disk, log) = create(Settings { keep: None, ..small_segments() });
    let mut writer = log.writer(true).unwrap();
    write(&mut writer, 11..200);
    let size_before = log.size_bytes();
    for _ in 0..10 {
        insert(&mut writer, &[0; 500]);
        writer.suspend("large").and_then(|()| writer.resume("large")).unwrap();
    }
    writer.sync().unwrap();
    disk.lock().fail_after = Some(0);
    insert(&mut writer, b"row");
    assert!(writer.suspend("large").is_err());
    drop(writer);
    disk.lock().fail_after = None;

    log.trim(Position(199), None, MUCH_LATER).unwrap();
    assert!((size_before / 2..size_before - 5000).contains(&log.size_bytes()));
}

#[test]
fn a_segment_that_is_trimmed_while_it_is_checked_is_not_damaged() {
    // The check opens a segment for its preamble, for its frames, and again to read them.
    for opens in 0..3 {
        let (disk, log) = create(small_segments());
        write(&mut log.writer(true).unwrap(), 11..30);
        let inspector = inspect(&disk, FOLDER);
        let oldest = inspector.segments().unwrap().remove(0);
        disk.lock().vanishing = Some((oldest.path, opens));
        let checked = inspector.check();
        assert_eq!(checked.problems.first().map(ToString::to_string), None);
        assert_eq!(checked.transactions, 29 - oldest.through.0, "after {opens} opens");
    }
}
