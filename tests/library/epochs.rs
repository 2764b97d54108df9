//! Epochs in which nothing is late.

use std::{collections::HashSet, time::Duration};

use tailcut::{ErrorKind, OnLate, Shuffle, blocking::Dataset};

use crate::stage::{NEVER, Stage, eventually, sorted, wait_until_resident};

#[test]
fn the_order_is_the_same_whatever_is_cached() {
    let stage = Stage::new(2000, 50);
    let data = stage.open();
    let epoch = |seed, epoch| {
        stage.serve(
            data.loader()
                .seed(seed)
                .batch_size(64)
                .deadline(NEVER)
                .epochs(1)
                .build()
                .unwrap()
                .epoch(epoch),
        )
    };
    data.get_many(&(0..2000).step_by(3).collect::<Vec<_>>()).unwrap();
    let first = epoch(7, 0);
    assert_eq!(first, stage.plan(0, |data| data.loader().seed(7)));
    assert_eq!(first, epoch(7, 0));
    assert!(first != epoch(7, 1) && first != epoch(8, 0));
    assert_eq!(sorted(first), (0..2000).collect::<Vec<_>>());
}

#[test]
fn ranks_pad_drop_or_keep_the_tail() {
    let stage = Stage::new(10, 50);
    let data = stage.open();
    let ranks = |loader: tailcut::LoaderBuilder<tailcut::blocking::Loader>| {
        [0, 1, 2].map(|rank| {
            stage.serve(
                loader
                    .clone()
                    .shuffle(Shuffle::None)
                    .batch_size(2)
                    .shard(rank, 3)
                    .build()
                    .unwrap()
                    .epoch(0),
            )
        })
    };
    assert_eq!(ranks(data.loader()), [[0, 3, 6, 9], [1, 4, 7, 0], [2, 5, 8, 1]]);
    assert_eq!(ranks(data.loader().drop_last(true)), [[0, 3], [1, 4], [2, 5]]);
    assert_eq!(ranks(data.loader().eval(true)), [vec![0, 3, 6, 9], vec![1, 4, 7], vec![2, 5, 8]]);
}

#[test]
fn a_given_order_or_subset_is_kept_to() {
    let stage = Stage::new(100, 50);
    let data = stage.open();
    let mut loader = data.loader().order([5, 5, 1]).deadline(NEVER).build().unwrap();
    assert_eq!((loader.samples(), stage.serve(loader.epoch(3))), (3, vec![5, 5, 1]));
    assert_eq!(stage.serve(loader.epoch_in_order(4, [9, 8])), [9, 8]);
    assert_eq!(
        loader.epoch_in_order(5, [100]).next().unwrap().unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        sorted(stage.serve(data.loader().subset([70, 20, 30]).build().unwrap().epoch(0))),
        [20, 30, 70]
    );
}

#[test]
fn the_second_epoch_is_all_hits() {
    // Reading ahead into it meets the first epoch's writes, at another point each time.
    for _ in 0..10 {
        let stage = Stage::new(300, 50);
        let data = stage.open();
        let mut loader = data.loader().batch_size(32).build().unwrap();
        stage.serve(loader.epoch(0));
        assert_eq!(
            (loader.stats().samples, loader.stats().bytes, loader.stats().hits),
            (300, 15_000, 0)
        );
        wait_until_resident(&data, 300);
        stage.serve(loader.epoch(1));
        assert_eq!((loader.stats().hits, stage.reads()), (300, 300));
    }
}

#[test]
fn what_was_read_ahead_for_an_epoch_is_no_hit_in_it() {
    let stage = Stage::new(100, 50);
    let data = stage.open();
    let mut loader = data.loader().shard(0, 2).deadline(NEVER).build().unwrap();
    let first = stage.serve(loader.epoch(0));
    let second = stage.plan(1, |data| data.loader().shard(0, 2));
    let again = second.iter().filter(|index| first.contains(index)).count() as u64;
    eventually("it has been read", || data.residency().unwrap().resident >= 100 - again);
    assert_eq!((stage.serve(loader.epoch(1)), loader.stats().hits), (second, again));
}

#[test]
fn the_window_bounds_what_is_read_ahead() {
    for (samples, bytes, expected) in [(20, 1 << 30, 20), (4096, 7000, 7), (4096, 1, 1)] {
        let stage = Stage::new(100, 1000);
        let mut loader = stage.open().loader().window(samples).window_bytes(bytes).build().unwrap();
        let batches = loader.epoch(0);
        eventually("the window is full", || stage.reads() >= expected);
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(stage.reads(), expected);
        assert_eq!(stage.serve(batches).len(), 100);
    }
}

#[test]
fn reading_ahead_crosses_into_the_next_epoch_but_not_past_the_last() {
    let stage = Stage::new(200, 50);
    let data = stage.open_in(stage.cache().capacity(0));
    let mut loader = data.loader().window(20).epochs(2).on_late(OnLate::Wait).build().unwrap();
    stage.serve(loader.epoch(0));
    eventually("the next epoch is being read", || stage.reads() > 210);
    stage.serve(loader.epoch(1));
    assert!(
        stage.reads() <= 400 && loader.stats().hits == 0,
        "{} {:?}",
        stage.reads(),
        loader.stats()
    );
}

#[test]
fn with_room_for_half_the_data_half_the_reads_hit() {
    let stage = Stage::new(2000, 8192);
    let mut loader = stage
        .open_in(stage.cache().capacity(8 << 20))
        .loader()
        .batch_size(32)
        .window(128)
        .deadline(NEVER)
        .build()
        .unwrap();
    (0..3).for_each(|epoch| drop(stage.serve(loader.epoch(epoch))));
    assert!((900..1024).contains(&loader.stats().hits), "{:?}", loader.stats());
}

#[test]
fn an_epoch_that_was_left_for_another_says_so() {
    let mut loader = Stage::new(10, 50).open().loader().build().unwrap();
    let (mut left, _current) = (loader.epoch(0), loader.epoch(1));
    assert!(left.next().unwrap().is_err() && left.next().is_none());
    assert_eq!((loader.state().epoch(), loader.state().served()), (1, 0));
}

#[test]
fn wrong_options_are_refused_by_name() {
    let data = Stage::new(10, 50).open();
    let cases = [
        (data.loader().shard(4, 4), "rank 4 is beyond the world size 4"),
        (data.loader().shard(0, 0), "world size is 0"),
        (data.loader().batch_size(0), "batch size is 0"),
        (data.loader().window(0), "window is 0"),
        (data.loader().max_replace(1.5), ".max_replace() must be a share from 0 to 1, not 1.5"),
        (data.loader().max_replace(f64::NAN), "not NaN"),
        (data.loader().labels([1, 2]), "2 labels for 10 samples"),
        (data.loader().subset([10]), "names sample 10"),
        (data.loader().eval(true).drop_last(true), "cannot drop"),
    ];
    for (loader, words) in cases {
        let error = loader.build().unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
            "{error}"
        );
    }
}

#[test]
fn the_window_holds_when_a_key_lists_samples_prove_larger_than_the_first() {
    let stage = Stage::new(2000, 10);
    let cache = stage.cache().capacity(0).concurrency(8).open().unwrap();
    let data = cache
        .dataset_from(stage.clone())
        .keys((0..2000).map(|index| stage.key(index)))
        .open()
        .unwrap();
    data.get_index(0).unwrap();
    stage.script().size = 10_000;
    let mut loader = data.loader().window_bytes(100_000).epochs(1).build().unwrap();
    let mut batches = loader.epoch(0);
    eventually("the window is full", || stage.reads() > 20);
    std::thread::sleep(Duration::from_millis(300));
    assert!(stage.reads() <= 1 + 21 + 8, "{}", stage.reads());
    assert_eq!(stage.serve(batches.by_ref().take(15)).len(), 15);
    eventually("the room of what was served is used again", || stage.reads() > 35);
    assert_eq!(stage.serve(batches).len(), 1985);
}

#[test]
fn short_epochs_are_read_several_ahead_and_each_sample_once_even_without_a_disk() {
    let stage = Stage::new(6400, 50);
    let of_rank =
        |data: &Dataset| data.loader().seed(1).shard(1, 640).on_late(OnLate::Wait).epochs(5);
    let plans: Vec<_> = (0..5).map(|epoch| stage.plan(epoch, of_rank)).collect();
    assert_eq!(plans.iter().flatten().collect::<HashSet<_>>().len(), 50, "no sample comes twice");
    let mut loader = of_rank(&stage.open_in(stage.cache().capacity(0))).build().unwrap();
    for (epoch, reads) in [(0, 20), (1, 40), (2, 50), (3, 50), (4, 50)] {
        let mut batches = loader.epoch(epoch);
        let mut served = stage.serve(batches.by_ref().take(10));
        eventually("the coming epochs are read", || stage.reads() >= reads);
        served.extend(stage.serve(batches));
        assert_eq!((&served, stage.reads()), (&plans[epoch as usize], reads));
    }
}

#[test]
fn a_sharded_order_is_dealt_by_stride_and_resumes_on_another_world_size() {
    let stage = Stage::new(20, 50);
    let (data, order) = (stage.open(), [9, 9, 3, 0, 17, 3, 5, 11, 2, 8, 19]);
    let loader = |rank, world_size| {
        let sharded = data.loader().order(order).shard_order(true).shard(rank, world_size);
        sharded.batch_size(2).on_late(OnLate::Wait)
    };
    let serve = |builder: tailcut::LoaderBuilder<tailcut::blocking::Loader>| {
        stage.serve(builder.build().unwrap().epoch(0))
    };
    assert_eq!(
        [0, 1].map(|rank| serve(loader(rank, 2))),
        [[9, 3, 17, 5, 2, 19], [9, 0, 3, 11, 8, 9]]
    );
    assert_eq!(serve(loader(1, 2).drop_last(true)), [9, 0, 3, 11]);
    assert_eq!(serve(loader(1, 2).eval(true)), [9, 0, 3, 11, 8]);

    let states = [0, 1].map(|rank| {
        let mut loader = loader(rank, 2).build().unwrap();
        stage.serve(loader.epoch(0).take(1));
        loader.state()
    });
    assert_eq!(serve(loader(0, 1).resume_all(states.clone())), order[4..]);
    for other in [loader(0, 1).order([1; 11]), loader(0, 1).shard_order(false)] {
        let mut other = other.resume_all(states.clone()).build().unwrap();
        assert!(other.epoch(0).next().unwrap().unwrap_err().to_string().contains("another order"));
    }
}

#[test]
fn ranks_that_may_share_a_given_order_keep_it_by_default() {
    let stage = Stage::new(20, 50);
    let data = stage.with_late(stage.cache().timeout(Duration::from_secs(1)), &[0]);
    let builder = data.loader().order(0..20).shard(0, 2).deadline(crate::stage::DEADLINE);
    let first =
        |shard_order| builder.clone().shard_order(shard_order).build().unwrap().epoch(0).next();
    assert_eq!(first(false).unwrap().unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(first(true).unwrap().unwrap()[0].index(), 2);
}

#[test]
fn a_source_may_read_a_dataset_whose_name_is_like_its_own() {
    struct Wrapper(tailcut::Dataset);

    impl tailcut::Source for Wrapper {
        fn name(&self) -> &str {
            "s3://bucket/decrypted"
        }

        fn read(
            &self,
            request: tailcut::Request,
        ) -> tailcut::BoxFuture<'_, tailcut::Result<tailcut::Content>> {
            Box::pin(async move {
                Ok(tailcut::Content::new(self.0.get(&request.key).await?.data().clone()))
            })
        }
    }

    let stage = Stage::new(500, 50).named("s3://bucket/encrypted");
    let cache = || stage.cache().capacity(0).concurrency(4).timeout(Duration::from_secs(20));
    let inner = Wrapper((*stage.open_in(cache())).clone());
    let keys = (0..500).map(|index| stage.key(index));
    let data = cache().open().unwrap().dataset_from(inner).keys(keys).open().unwrap();
    assert_eq!(stage.serve(data.loader().batch_size(32).build().unwrap().epoch(0)).len(), 500);
}

#[test]
fn the_first_batch_is_asked_for_first() {
    let stage = Stage::new(400, 1_000_000);
    stage.hold(&Vec::from_iter(0..400));
    for _ in 0..10 {
        stage.script().reads.clear();
        let data = stage.open_in(stage.cache().timeout(NEVER));
        let mut loader = data.loader().shuffle(Shuffle::None).batch_size(8).build().unwrap();
        let _batches = loader.epoch(0);
        eventually("it reads", || stage.reads() >= 8);
        assert!(
            (0..8).map(|index| stage.key(index)).all(|key| stage.script().reads.contains_key(&key))
        );
    }
}
