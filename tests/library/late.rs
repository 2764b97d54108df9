//! Swaps, stand-ins, waits and the ledger.

use std::{collections::HashSet, time::Duration};

use tailcut::{
    ErrorKind, LoaderBuilder, OnLate, Sample,
    blocking::{Dataset, Loader},
};

use crate::stage::{DEADLINE, NEVER, Stage, eventually, sorted, wait_until_resident};

/// The window is too small for one pause of the machine to pass for a store that is slow for all.
fn loader(data: &Dataset) -> LoaderBuilder<Loader> {
    data.loader().seed(3).batch_size(10).window(16).deadline(DEADLINE).epochs(1)
}

fn samples(loader: &mut Loader) -> Vec<Sample> {
    loader.epoch(0).flat_map(Result::unwrap).collect()
}

#[test]
fn a_late_sample_is_served_once_it_arrives() {
    let stage = Stage::new(200, 50);
    let plan = stage.plan(0, loader);
    let mut loader =
        loader(&stage.with_late(stage.cache(), &[plan[5]])).on_late(OnLate::Swap).build().unwrap();
    let mut batches = loader.epoch(0);
    let mut served = stage.serve(batches.by_ref().take(10));
    assert_eq!(
        served,
        [&plan[..5], &plan[6..101]].concat(),
        "far more than a window has passed it"
    );
    stage.hold(&[]);
    served.extend(stage.serve(batches));
    assert_eq!(sorted(served), (0..200).collect::<Vec<_>>());
    assert_eq!((loader.stats().swapped, loader.stats().replaced), (1, 0));
}

#[test]
fn stand_ins_are_resident_distinct_and_under_their_own_key() {
    for capacity in [0, 8 << 20] {
        let stage = Stage::new(200, 50);
        let late = [3, 60, 110, 170];
        stage.hold(&late);
        let data = stage.open_in(stage.cache().capacity(capacity));
        let mut loader =
            loader(&data).max_replace(0.02).replace_within_class(true).build().unwrap();
        let served = samples(&mut loader);
        served.iter().for_each(|sample| stage.check(sample));
        let stand_ins: Vec<_> = served
            .iter()
            .filter_map(|s| Some((data.index_of(s.instead_of()?)?, s.index())))
            .collect();
        assert_eq!(sorted(stand_ins.iter().map(|pair| pair.0).collect()), late);
        assert!(stand_ins.iter().all(|(late, stand_in)| late / 50 == stand_in / 50));
        assert_eq!(served[190..].iter().map(Sample::index).collect::<HashSet<_>>().len(), 10);
        assert_eq!((served.len(), loader.stats().replaced, loader.state().replaced()), (200, 4, 4));
    }
}

#[test]
fn stand_ins_come_from_the_subset_and_match_given_labels() {
    let stage = Stage::new(200, 50);
    let data = stage.with_late(stage.cache(), &[41]);
    for seed in 0..3 {
        let subset = loader(&data)
            .seed(seed)
            .batch_size(1)
            .subset(40..60)
            .labels((0..20).map(|item| item % 5));
        let served =
            samples(&mut subset.max_replace(0.05).replace_within_class(true).build().unwrap());
        assert!([46, 51, 56].contains(&served[19].index()) && served[19].instead_of().is_some());
    }
}

#[test]
fn a_replaced_sample_is_kept_when_it_arrives_even_in_a_full_cache() {
    let stage = Stage::new(400, 8192);
    stage.hold(&[7]);
    let data = stage.open_in(stage.cache().capacity(1 << 20));
    let mut loader = loader(&data).max_replace(0.003).build().unwrap();
    assert_eq!((samples(&mut loader).len(), loader.stats().replaced), (400, 1));
    stage.hold(&[]);
    data.get_index(7).unwrap();
    futures::executor::block_on(data.cache().close());
    let other = stage.open_in(stage.cache().capacity(1 << 20));
    stage.check(&other.get_index(7).unwrap());
    assert_eq!(stage.script().reads[&data.key(7).unwrap()], 1);
}

#[test]
fn past_the_allowance_or_in_evaluation_the_wait_ends_in_a_timeout() {
    let stage = Stage::new(200, 50);
    stage.hold(&[3, 4, 5]);
    let data = stage.open_in(stage.cache().timeout(Duration::from_secs(1)));
    for loader in [loader(&data).max_replace(0.01), loader(&data).max_replace(1.0).eval(true)] {
        let mut loader = loader.build().unwrap();
        let error = loader.epoch(0).find_map(Result::err).unwrap();
        assert!(
            error.kind() == ErrorKind::Timeout && error.to_string().contains(" in stage "),
            "{error}"
        );
        assert_eq!(loader.stats().replaced, 0);
    }
}

#[test]
fn a_read_that_timed_out_long_before_the_end_can_still_be_replaced() {
    let stage = Stage::new(100, 50);
    let first = stage.plan(0, loader)[0];
    let data = stage.with_late(stage.cache().timeout(Duration::from_secs(1)), &[first]);
    let mut loader = loader(&data).max_replace(0.01).build().unwrap();
    let slowly = loader.epoch(0).inspect(|_| std::thread::sleep(Duration::from_millis(200)));
    assert_eq!((stage.serve(slowly).len(), loader.stats().replaced), (100, 1));
}

#[test]
fn a_missing_or_forbidden_sample_is_never_replaced() {
    for kind in [ErrorKind::NotFound, ErrorKind::PermissionDenied] {
        let stage = Stage::new(100, 50);
        let key = stage.key(9);
        stage.script().failures.insert(key, (kind, u32::MAX));
        let data = stage.open();
        assert_eq!(
            loader(&data)
                .max_replace(1.0)
                .deadline(NEVER)
                .build()
                .unwrap()
                .epoch(0)
                .find_map(Result::err)
                .unwrap()
                .kind(),
            kind
        );

        // Nor does it go unreported if the store takes its time to say so.
        stage.hold(&[9]);
        let mut loader = loader(&data).max_replace(1.0).build().unwrap();
        assert_eq!(samples(&mut loader).len(), 100);
        stage.hold(&[]);
        eventually("it is reported", || {
            loader
                .epoch_in_order(1, [0])
                .any(|batch| batch.is_err_and(|error| error.kind() == kind))
        });
    }
}

#[test]
fn a_ledger_replays_the_same_order_on_other_storage() {
    let stage = Stage::new(200, 50);
    let (plan, ledger) =
        (stage.plan(0, |data| loader(data).shard(1, 2)), stage.folder.path().join("ledger-{rank}"));
    let data = stage.with_late(stage.cache(), &[plan[2], plan[3], plan[40]]);
    let mut recorded = loader(&data).shard(1, 2).max_replace(0.02).ledger(&ledger).build().unwrap();
    let mut batches = recorded.epoch(0);
    let mut served: Vec<_> = batches.by_ref().take(2).flat_map(Result::unwrap).collect();
    stage.hold(&[plan[2], plan[40]]);
    wait_until_resident(&data, 198);
    served.extend(batches.flat_map(Result::unwrap));
    assert_eq!((recorded.stats().swapped, recorded.stats().replaced), (1, 2));

    stage.hold(&[]);
    let mut replayed =
        stage.named("elsewhere").open().loader().shard(1, 2).replay(&ledger).build().unwrap();
    assert_eq!(samples(&mut replayed), served);
    assert_eq!((replayed.recorded_epochs(), replayed.stats().replaced), (vec![0], 2));
    assert!(replayed.epoch(1).next().unwrap().unwrap_err().to_string().contains("no epoch 1"));
    let other =
        Stage::new(201, 50).open().loader().shard(1, 2).replay(&ledger).build().unwrap_err();
    assert!(other.to_string().contains("another dataset"), "{other}");
}

#[test]
fn a_file_that_is_no_ledger_is_neither_replayed_nor_written_to() {
    let stage = Stage::new(10, 50);
    let (data, notes) = (stage.open(), stage.folder.path().join("notes"));
    std::fs::write(&notes, "mine").unwrap();
    assert!(
        data.loader().ledger(&notes).build().is_err()
            && data.loader().replay(&notes).build().is_err()
    );
    assert_eq!(std::fs::read_to_string(notes).unwrap(), "mine");
}

#[test]
fn a_read_that_timed_out_during_a_pause_in_training_is_tried_again() {
    let stage = Stage::new(20, 50);
    let data = stage.with_late(stage.cache().timeout(Duration::from_secs(1)), &[15]);
    let mut loader = loader(&data).shuffle(tailcut::Shuffle::None).build().unwrap();
    let mut batches = loader.epoch(0);
    stage.serve(batches.by_ref().take(1));
    // This joins the loader's read, and so ends with it.
    assert_eq!(data.get_index(15).unwrap_err().kind(), ErrorKind::Timeout);
    stage.hold(&[]);
    assert_eq!(stage.serve(batches), Vec::from_iter(10..20));
}

#[test]
fn runs_that_share_a_ledger_are_told_apart() {
    let stage = Stage::new(20, 50);
    let (data, ledger) = (stage.open(), stage.folder.path().join("ledger"));
    let run = |builder: LoaderBuilder<Loader>, epochs| {
        let mut loader = builder.ledger(&ledger).build().unwrap();
        (0..epochs).map(|epoch| stage.serve(loader.epoch(epoch))).collect::<Vec<_>>()
    };
    run(loader(&data), 2);
    let trained = run(loader(&data), 1);
    assert!(data.loader().eval(true).replay(&ledger).build().is_err());
    run(data.loader().eval(true), 3);
    run(data.loader().subset(0..5), 2);
    let mut replayed = data.loader().replay(&ledger).build().unwrap();
    assert_eq!(
        (replayed.recorded_epochs(), stage.serve(replayed.epoch(0))),
        (vec![0], trained[0].clone())
    );
}
