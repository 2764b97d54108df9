//! Reads of single samples.

use std::time::Duration;

use tailcut::{ErrorKind, Refresh};

use crate::stage::{DEADLINE, NEVER, Stage, cache_only, eventually, wait_until_resident};

#[test]
fn a_sample_is_read_once_and_then_a_hit() {
    let stage = Stage::new(20, 100);
    for mmap in [false, true] {
        let data = stage.open_in(stage.cache().mmap(mmap));
        stage.check(&data.get(&stage.key(3)).unwrap());
        let samples = data.get_many(&[7, 3, 7, 19]).unwrap();
        samples.iter().for_each(|sample| stage.check(sample));
        assert_eq!(samples.iter().map(|sample| sample.index()).collect::<Vec<_>>(), [7, 3, 7, 19]);
        wait_until_resident(&data, 3);
    }
    assert_eq!(stage.reads(), 3);
}

#[tokio::test]
async fn callers_of_one_key_share_one_read() {
    let stage = Stage::new(4, 100);
    let cache =
        tailcut::Cache::builder(stage.folder.path()).hedge_budget(0.0).open().await.unwrap();
    let data = cache.dataset_from(stage.clone()).open().await.unwrap();
    stage.hold(&[1]);
    let get = |data: tailcut::Dataset| tokio::spawn(async move { data.get_index(1).await });
    let callers: Vec<_> = (0..50).map(|_| get(data.clone())).collect();
    tokio::time::sleep(Duration::from_millis(50)).await;
    stage.hold(&[]);
    for caller in callers {
        stage.check(&caller.await.unwrap().unwrap());
    }
    assert_eq!(stage.reads(), 1);
}

#[tokio::test]
async fn the_blocking_api_works_inside_a_runtime() {
    let stage = Stage::new(500, 10);
    assert_eq!(stage.serve(stage.open().loader().build().unwrap().epoch(0)).len(), 500);
}

#[test]
fn a_hedge_rescues_a_read_that_hangs() {
    let stage = Stage::new(4, 100);
    let key = stage.key(2);
    stage.script().first_hangs.insert(key.clone());
    stage.check(&stage.open_in(stage.cache().hedge_budget(0.05).timeout(NEVER)).get(&key).unwrap());
    assert_eq!(stage.reads(), 2);
}

#[test]
fn passing_errors_are_retried_and_final_ones_are_not() {
    let stage = Stage::new(4, 100);
    let failures =
        [(ErrorKind::Unavailable, 2), (ErrorKind::Throttled, 2), (ErrorKind::PermissionDenied, 1)];
    let failures =
        (0..).zip(failures).map(|(index, failure)| (stage.key(index), failure)).collect();
    stage.script().failures = failures;
    let data = stage.open();
    data.get_many(&[0, 1]).unwrap().iter().for_each(|sample| stage.check(sample));
    assert_eq!(data.get_index(2).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(stage.reads(), 7);
    stage.check(&data.get_index(2).unwrap());
}

#[test]
fn what_is_not_there_is_named() {
    let data = Stage::new(4, 100).open();
    for (error, name) in
        [(data.get("nope").unwrap_err(), "nope"), (data.get_index(4).unwrap_err(), "no sample 4")]
    {
        assert!(error.kind() == ErrorKind::NotFound && error.to_string().contains(name), "{error}");
    }
}

#[test]
fn a_missed_deadline_is_an_error_and_the_read_goes_on() {
    for capacity in [0, 8 << 20] {
        let stage = Stage::new(4, 100);
        let (data, key) = (stage.open_in(stage.cache().capacity(capacity)), stage.key(1));
        stage.hold(&[1]);
        assert_eq!(
            data.get_within(&key, Duration::from_millis(20)).unwrap_err().kind(),
            ErrorKind::Deadline
        );
        eventually("the store is asked", || stage.reads() == 1);
        stage.hold(&[]);
        // Without a disk its arrival cannot be seen, and asking before that does no harm.
        match capacity {
            0 => std::thread::sleep(Duration::from_millis(100)),
            _ => wait_until_resident(&data, 1),
        }
        stage.check(&data.get_within(&key, NEVER).unwrap());
        assert_eq!(stage.reads(), 1);
    }
}

#[test]
fn substitutes_stay_within_their_share_of_calls() {
    let stage = Stage::new(40, 100);
    let cache = stage.cache().timeout(Duration::from_secs(2)).open().unwrap();
    let data = cache
        .dataset_from(stage.clone())
        .max_replace(0.1)
        .replace_within_class(true)
        .open()
        .unwrap();
    stage.hold(&[0, 1]);
    for index in 6..15 {
        assert_eq!(
            data.get_or_substitute(&stage.key(index), Duration::from_secs(60))
                .unwrap()
                .instead_of(),
            None
        );
    }
    wait_until_resident(&data, 9);
    let served = data.get_or_substitute(&stage.key(0), DEADLINE).unwrap();
    stage.check(&served);
    assert_eq!(served.instead_of(), Some(&*stage.key(0)));
    assert!((6..10).contains(&served.index()));
    let error = data.get_or_substitute(&stage.key(1), DEADLINE).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Timeout && error.to_string().contains(&stage.key(1)),
        "{error}"
    );
}

#[test]
fn prefetched_samples_become_resident() {
    let stage = Stage::new(100, 100);
    let data = stage.open();
    data.prefetch((0..50).chain([1000]));
    wait_until_resident(&data, 50);
    data.get_many(&(0..50).collect::<Vec<_>>()).unwrap();
    assert_eq!(stage.reads(), 50);
}

#[test]
fn an_overwritten_object_is_an_error_until_it_is_listed_again() {
    let stage = Stage::new(4, 100);
    let data = stage.open();
    cache_only(&data, [0, 1]);
    for key in [stage.key(1), stage.key(2)] {
        stage.script().objects.insert(key, 1);
    }
    assert_eq!(data.get_index(2).unwrap_err().kind(), ErrorKind::Changed);
    stage.script().reads.clear();
    stage.open().get_many(&[0, 1, 2]).unwrap().iter().for_each(|sample| stage.check(sample));
    assert_eq!(stage.reads(), 2);
}

#[test]
fn a_key_list_lists_nothing_and_shares_what_is_cached() {
    let stage = Stage::new(8, 100);
    let cache = stage.cache().open().unwrap();
    let keys = [stage.key(5), format!("./{}", stage.key(2))];
    let listed = cache.dataset_from(stage.clone()).keys(keys).open().unwrap();
    assert_eq!((listed.len(), listed.left_out(), listed.key(0)), (2, 0, Some(stage.key(5))));
    assert!(listed.warm().unwrap().is_complete());
    assert_eq!(stage.script().listings, 0);
    assert_eq!(stage.open().residency().unwrap().resident, 2);
}

#[test]
fn the_saved_listing_serves_when_asked_for_or_when_the_store_is_down() {
    let stage = Stage::new(8, 100);
    let open =
        |refresh| stage.cache().open().unwrap().dataset_from(stage.clone()).refresh(refresh).open();
    open(Refresh::Never).unwrap();
    stage.script().objects.insert("new".into(), 0);
    assert_eq!([Refresh::Never, Refresh::Auto].map(|refresh| open(refresh).unwrap().len()), [8, 9]);
    stage.script().down = true;
    assert_eq!(open(Refresh::Auto).unwrap().len(), 9);
    assert_eq!(open(Refresh::Always).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn a_cache_inside_the_dataset_is_no_part_of_it() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a"), "1").unwrap();
    let cache = tailcut::blocking::Cache::builder(folder.path().join("cache")).open().unwrap();
    assert_eq!(cache.dataset(folder.path()).open().unwrap().len(), 1);
}

#[test]
fn warming_gets_past_forbidden_samples_and_says_when_it_gives_up() {
    for (forbidden, gives_up) in [(100, false), (3000, true)] {
        let stage = Stage::new(3000, 10);
        let failures = (0..forbidden)
            .map(|index| (stage.key(index), (ErrorKind::PermissionDenied, 1)))
            .collect();
        stage.script().failures = failures;
        let warmed = stage.open().warm().unwrap();
        assert_eq!(warmed.resident, 3000 - forbidden);
        assert_eq!(warmed.errors.last().unwrap().to_string().contains("were not tried"), gives_up);
    }
}
