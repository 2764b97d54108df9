//! Checkpoints on their way to an object store that stalls or refuses, and kills on that way.

use crate::{
    checkpoints::{RUN, listed, load, state},
    support::proxy::{Action, Rule},
    user::{TRAIN, User, eventually},
};

/// Three parts or more.
const LARGE: usize = 20 << 20;

fn unhedged() -> User {
    User::new().with("TAILCUT_HEDGE_BUDGET", "0")
}

/// Kills a command when the store has, or is about to have, the request that `rule` catches.
/// False if the command ends without making it.
fn kill_at(user: &User, line: &str, rule: Rule) -> bool {
    let (rule, mut command) = (user.proxy.add(rule), user.start(line));
    eventually("it gets that far, or ends", || rule.caught() > 0 || command.has_ended());
    let was_caught = rule.caught() > 0;
    if was_caught {
        drop(command);
    } else {
        command.finish().succeeds();
    }
    user.proxy.lift(&rule);
    was_caught
}

#[test]
fn a_kill_at_any_request_loses_nothing_and_shows_no_half() {
    for passed in 0.. {
        let user = unhedged();
        let (old, new) = (state(&user, "one", 100), state(&user, "two", 100));
        user.run(&format!("checkpoint put {RUN} step-1 one --cache-size 0")).succeeds();
        let rule = Rule::new("", "", Action::Hold).after(passed);
        let killed = kill_at(&user, &format!("checkpoint put {RUN} step-2 two --keep 1"), rule);
        assert!([&old, &new].contains(&&load(&user, RUN, "latest")), "after {passed}");
        user.run("checkpoint flush").succeeds();
        assert_eq!(load(&user, RUN, "latest"), new);
        // Whatever the kill has left of either goes with the next.
        user.run(&format!("checkpoint put {RUN} step-3 one --keep 1")).succeeds();
        let mut keys = user.store.keys();
        keys.retain(|key| !key.starts_with("run/step-3/"));
        assert!(
            matches!(&keys[..], [entry, history] if entry.ends_with("-step-3") && history.starts_with("run/_tailcut/pruned-")),
            "after {passed}: {keys:?}"
        );
        if !killed {
            return assert!(passed > 10);
        }
    }
}

#[test]
fn a_killed_upload_goes_on_without_sending_finished_files_or_parts_again() {
    let user = unhedged();
    let (old, new) = (state(&user, "one", 100), state(&user, "two", LARGE));
    user.run(&format!("checkpoint put {RUN} 1 one")).succeeds();
    let rule = user.proxy.add(Rule::new("POST", "model.pt?uploadId", Action::Hold));
    let put = user.start(&format!("checkpoint put {RUN} 2 two --keep 1 --attempt a"));
    let files = || user.store.keys().iter().filter(|key| key.starts_with("run/2/a/")).count();
    eventually("only the large file's end is left", || rule.caught() > 0 && files() == 2);
    put.kill();
    assert_eq!(listed(&user, RUN), "1:committed 2:staged");
    assert_eq!(load(&user, RUN, "latest"), old);
    user.proxy.lift(&rule);
    user.proxy.reset();
    user.run("checkpoint flush").succeeds();
    assert_eq!(user.proxy.writes("PUT", "run/2/a/"), 0);
    assert!(load(&user, RUN, "latest") == new && user.store.uploads().is_empty());
}

#[test]
fn pruning_aborts_the_multipart_uploads_of_a_node_that_is_lost() {
    let user = unhedged();
    state(&user, "large", LARGE);
    state(&user, "small", 100);
    let put = format!("checkpoint put {RUN} step-1 large --cache-dir lost");
    assert!(kill_at(&user, &put, Rule::new("PUT", "partNumber=2", Action::Hold)));
    assert_eq!(user.store.uploads().len(), 1);
    user.run(&format!("checkpoint put {RUN} step-2 small --keep 1")).succeeds();
    assert!(user.store.uploads().is_empty());
    assert!(!user.store.keys().iter().any(|key| key.starts_with("run/step-1/")));
}

#[test]
fn a_commit_that_arrives_after_its_files_were_pruned_is_never_seen() {
    let user = unhedged();
    let old = state(&user, "one", 100);
    let new = state(&user, "two", 100);
    let rule = user.proxy.add(Rule::new("PUT", "1/_tailcut/commit", Action::Delay));
    let put = user.start(&format!("checkpoint put {RUN} 1 one --cache-dir lost"));
    eventually("the commit is on its way", || rule.caught() > 0);
    put.kill();
    user.run(&format!("checkpoint put {RUN} 2 two --keep 1")).succeeds();
    user.proxy.lift(&rule);
    eventually("it has arrived", || user.store.get("run/1/_tailcut/commit-1.jsonl").is_some());
    assert_eq!((listed(&user, RUN).as_str(), load(&user, RUN, "latest")), ("2:committed", new));
    user.run("checkpoint flush --cache-dir lost").succeeds();
    assert_eq!(load(&user, RUN, "1"), old);
}

#[test]
fn a_stalled_upload_outlasts_a_warm_up_that_overflows_the_cache() {
    let user = User::new().with("TAILCUT_CACHE_SIZE", "8MiB");
    user.upload(200, 64 << 10);
    let saved = state(&user, "one", 3 << 20);
    let rule = user.proxy.add(Rule::new("", "", Action::Hold));
    let put = user.start(&format!("checkpoint put {RUN} step one --timeout 1h"));
    eventually("the upload has stalled", || rule.caught() > 0);
    user.run(&format!("warm {TRAIN}")).succeeds();
    assert!(user.disk_use() <= 8 << 20);
    user.proxy.lift(&rule);
    put.finish().succeeds();
    assert!(load(&user, RUN, "step") == saved);
}

#[test]
fn a_store_that_refuses_writes_is_an_error_and_the_checkpoint_stays_staged() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    let rule = user.proxy.add(Rule::new("", "", Action::Refuse(403, "AccessDenied")));
    let ran = user.run(&format!("checkpoint put {RUN} step one"));
    ran.fails(1, &["step is not committed", "AccessDenied", "checkpoint flush"]);
    assert_eq!(listed(&user, RUN), "step:staged");
    user.proxy.lift(&rule);
    user.run("checkpoint flush").succeeds();
    assert_eq!(load(&user, RUN, "step"), saved);
}

#[test]
fn credentials_that_may_not_delete_still_commit() {
    let user = User::new();
    let saved = state(&user, "one", 100);
    user.run(&format!("checkpoint put {RUN} 1 one")).succeeds();
    user.proxy.add(Rule::new("DELETE", "", Action::Refuse(403, "AccessDenied")));
    user.run(&format!("checkpoint put {RUN} 2 one --keep 1")).warns(&["old checkpoints stay"]);
    assert_eq!((listed(&user, RUN).as_str(), load(&user, RUN, "2")), ("2:committed", saved));
}

#[test]
fn a_save_that_another_job_prunes_on_its_way_is_sent_again() {
    for held in ["1/a/model.pt", "index-v1/", "1/_tailcut/commit"] {
        let user = unhedged();
        let saved = state(&user, "one", 100);
        let rule = user.proxy.add(Rule::new("PUT", held, Action::Hold).times(1));
        let put = user
            .start(&format!("checkpoint put {RUN} 1 one --attempt a --keep 1 --cache-dir slow"));
        eventually("the others have arrived", || {
            rule.caught() > 0 && user.store.get("run/1/a/.empty").is_some()
        });
        user.run(&format!("checkpoint put {RUN} 2 one --keep 1")).succeeds();
        assert!(user.store.get("run/1/a/.empty").is_none());
        user.proxy.lift(&rule);
        put.finish().succeeds();
        assert_eq!(
            (listed(&user, RUN).as_str(), load(&user, RUN, "1")),
            ("1:committed 2:committed", saved)
        );
    }
}
