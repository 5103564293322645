//! The commands that steer and inspect, on a folder.

use std::fs;

use super::configuration;
use crate::activity::{entries, until_entry};
use crate::lab::*;

fn follow(files: &[&str], settings: &str) -> (Tree, Tree, Replicator) {
    let (source, target) = (Tree::with(files), Tree::empty());
    let replicator = Replicator::configured(&configuration(&source, &target, settings)).following();
    (source, target, replicator)
}

#[test]
fn a_hold_on_the_folder_or_a_path_survives_a_kill_and_loses_nothing() {
    for held in ["uploads", "photos"] {
        let (source, target, replicator) = follow(&["photos/a", "photos/b", "notes"], "");
        replicator.run(&["hold", "nothing"]).failed(2);
        replicator.ok(&["hold", held]);
        source.write("photos/a", "changed");
        source.rename("photos/b", "photos/c");
        source.write("notes", "changed");
        replicator.kill();
        replicator.start();
        replicator.try_wait().failed(1).says(&format!("afterimage release {held}"));
        assert_eq!(replicator.table(held)["state"], "held");
        assert_eq!(["photos/a", "photos/b"].map(|name| target.read(name).unwrap()), ["photos/a", "photos/b"]);
        assert_eq!(target.read("notes").unwrap() == "changed", held == "photos");
        replicator.ok(&["release", held]);
        replicator.wait();
        target.assert_same_as(&source);
    }
}

#[test]
fn while_paused_a_newer_entry_supersedes_the_one_that_waits() {
    let (source, target, replicator) = follow(&[], "");
    replicator.ok(&["pause", "mirror"]);
    source.write("draft", "first");
    let first = until_entry(&replicator, "draft", "pending-retrieve");
    source.write("draft", "second version");
    replicator.until("the entry to be superseded", || {
        entries(&replicator, "draft").iter().all(|entry| entry["id"] != first["id"])
    });
    replicator.kill();
    replicator.try_once().failed(1).says("paused");
    assert_eq!((target.read("draft"), entries(&replicator, "draft").len()), (None, 1));
    replicator.start();
    replicator.until_it_answers();
    replicator.ok(&["resume", "mirror"]);
    replicator.wait();
    target.assert_same_as(&source);
}

#[test]
fn under_a_delay_containers_wait_on_disk_across_a_kill_and_a_damaged_one_is_asked_for_again() {
    let (source, target, replicator) = follow(&["first copy"], "");
    replicator.configure(&configuration(&source, &target, "delay = '1h'"));
    let staging = replicator.state_folder().join("activity/uploads.mirror/staging/in");
    let containers = || Vec::from_iter(staging.read_dir().unwrap().map(|file| file.unwrap().path()));
    replicator.stop();
    source.write("late", "the content");
    fs::remove_file(source.path("first copy")).unwrap();
    replicator.start();
    let waiting = until_entry(&replicator, "late", "pending-apply");
    replicator.kill();
    replicator.start();
    replicator.until_it_answers();
    replicator.run(&["wait", "--timeout", "500ms"]).failed(1);
    assert_eq!((entries(&replicator, "late"), target.names()), (vec![waiting.clone()], vec!["first copy".into()]));
    replicator.stop();

    for container in containers() {
        let damaged = String::from_utf8(fs::read(&container).unwrap()).unwrap().replace("the content", "THE CONTENT");
        fs::write(container, damaged).unwrap();
    }
    replicator.configure(&configuration(&source, &target, "delay = '1ms'"));
    replicator.once();
    target.assert_same_as(&source);
    let is_fresh =
        |entry: &serde_json::Value| entry["bytes"] == waiting["bytes"] && entry["retrieved"] != waiting["retrieved"];
    assert!(entries(&replicator, "late").iter().any(is_fresh) && containers().is_empty());
}

#[test]
fn verify_names_what_was_done_to_the_target_and_mends_it() {
    let (source, target, replicator) = follow(&["missing", "content", "mode", "kind/inner", "fine"], "");
    fs::remove_file(target.path("missing")).unwrap();
    target.write("content", "CONTENT");
    target.chmod("mode", 0o700);
    target.write("extra/inner", "");
    fs::remove_dir_all(target.path("kind")).unwrap();
    target.write("kind", "");
    let report = replicator.run(&["verify"]).failed(1).stdout;
    for line in [
        "missing missing",
        "changed content: content",
        "changed mode: attributes",
        "extra   extra/inner",
        "changed kind",
    ] {
        assert!(report.contains(line), "{report}");
    }
    replicator.ok(&["verify", "--table", "fine"]);
    replicator.ok(&["verify", "--repair"]);
    target.assert_same_as(&source);
}

#[test]
fn a_file_that_the_user_put_in_the_target_fails_only_its_entry() {
    let (source, target, replicator) = follow(&["shared/ours"], "");
    ["clash", "shared/theirs"].iter().for_each(|name| target.write(name, "the user's"));
    ["clash", "free"].iter().for_each(|name| source.write(name, "the source's"));
    fs::remove_dir_all(source.path("shared")).unwrap();
    replicator.try_wait().failed(1).says("clash").says("shared");
    replicator.kill();
    replicator.start();
    replicator.try_wait().failed(1).says("clash");
    assert_eq!(target.names(), ["clash", "free", "shared", "shared/theirs"]);
    assert_eq!(target.read("clash").unwrap(), "the user's");
    for (failed, theirs) in [("clash", "clash"), ("shared", "shared/theirs")] {
        let id = until_entry(&replicator, failed, "failed")["id"].to_string();
        fs::remove_file(target.path(theirs)).unwrap();
        replicator.ok(&["activity", "retry", &id]);
    }
    until("the retries to mend it", || target.is_same_as(&source));
}

#[test]
fn a_kill_while_an_entry_is_on_its_way_to_a_name_of_the_users_never_makes_that_file_ours() {
    let (source, target, replicator) = follow(&[], "");
    replicator.stop();
    let names = ["stays", "goes", "was a folder"];
    names.iter().for_each(|name| target.write(name, "the user's"));
    ["stays", "goes", "was a folder/inner"].iter().for_each(|name| source.write(name, "the source's"));
    // The delay keeps the entries under way until the kill.
    replicator.configure(&configuration(&source, &target, "delay = '1h'"));
    replicator.start();
    ["stays", "goes", "inner"].iter().for_each(|name| drop(until_entry(&replicator, name, "pending-apply")));
    replicator.kill();
    fs::remove_file(source.path("goes")).and_then(|()| fs::remove_dir_all(source.path("was a folder"))).unwrap();
    source.write("was a folder", "the source's");
    replicator.configure(&configuration(&source, &target, ""));
    replicator.try_once().failed(1).says("stays").says("was a folder").says("of its own");
    assert_eq!(names.map(|name| target.read(name).unwrap()), ["the user's"; 3]);
}

#[test]
fn a_target_that_is_gone_is_waited_for_and_copied_again_only_on_request() {
    let (source, target, replicator) = follow(&["a/b"], "");
    let aside = target.outside().join("aside");
    fs::rename(target.top(), &aside).unwrap();
    source.write("c", "");
    replicator.try_wait().failed(1);
    replicator.until("the remedy", || replicator.run(&["status"]).stdout.contains("afterimage recopy"));
    assert!(!target.top().exists());

    // What an unmounted disk leaves behind.
    replicator.stop();
    fs::create_dir(target.top()).unwrap();
    replicator.try_once().failed(1).says("is not the folder that it was").says("afterimage recopy");
    assert_eq!(target.names(), [""; 0]);
    replicator.start();
    replicator.try_wait().failed(1);
    fs::rename(&aside, target.top()).unwrap();
    replicator.wait();
    target.assert_same_as(&source);

    fs::rename(target.top(), &aside).unwrap();
    replicator.ok(&["recopy", "*"]);
    replicator.wait();
    target.assert_same_as(&source);
}

#[test]
fn a_recopy_adopts_the_files_of_a_target_that_was_moved_to_another_disk() {
    let (source, target, replicator) = follow(&["kept"], "existing_rows = 'adopt'");
    replicator.stop();
    let aside = target.outside().join("aside");
    fs::rename(target.top(), &aside).and_then(|()| fs::create_dir(target.top())).unwrap();
    fs::copy(aside.join("kept"), target.path("kept")).unwrap();
    let inode = || std::os::unix::fs::MetadataExt::ino(&target.path("kept").metadata().unwrap());
    let before = inode();
    replicator.try_once().failed(1).says("afterimage recopy");
    replicator.ok(&["recopy", "*"]);
    replicator.once();
    target.assert_same_as(&source);
    assert_eq!(inode(), before);
}
