//! Loader state.

use tailcut::{
    LoaderBuilder, LoaderState, OnLate,
    blocking::{Dataset, Loader},
};

use crate::stage::{DEADLINE, Stage, sorted};

fn loader(data: &Dataset) -> LoaderBuilder<Loader> {
    data.loader().seed(3).batch_size(10).deadline(DEADLINE)
}

fn saved(loader: &Loader) -> LoaderState {
    LoaderState::from_json(&loader.state().to_json()).unwrap()
}

#[test]
fn a_run_resumes_mid_epoch_with_its_late_samples_and_one_ledger() {
    let stage = Stage::new(200, 50);
    let (plan, ledger) = (stage.plan(2, loader), stage.folder.path().join("ledger"));
    stage.hold(&[plan[4], plan[61]]);
    let data = stage.open();
    let mut first = loader(&data).ledger(&ledger).build().unwrap();
    let mut batches = first.epoch(2);
    let mut served = stage.serve(batches.by_ref().take(5));
    let state = saved(&first);
    assert_eq!((state.epoch(), state.served()), (2, 50));
    // Trained on after the checkpoint, and lost.
    stage.serve(batches.take(4));

    stage.hold(&[]);
    served
        .extend(stage.serve(loader(&data).ledger(&ledger).resume(state).build().unwrap().epoch(2)));
    assert_eq!(stage.serve(data.loader().replay(&ledger).build().unwrap().epoch(2)), served);
    assert_eq!(sorted(served), (0..200).collect::<Vec<_>>());
}

#[test]
fn the_count_replaced_survives_a_resume() {
    let stage = Stage::new(100, 50);
    let data = stage.with_late(stage.cache().timeout(DEADLINE * 3), &[8]);
    let mut first = loader(&data).max_replace(0.005).epochs(2).build().unwrap();
    stage.serve(first.epoch(0));
    let mut second =
        loader(&data).max_replace(0.005).epochs(2).resume(saved(&first)).build().unwrap();
    assert_eq!(second.epoch(0).count(), 0);
    assert!(second.epoch(1).any(|batch| batch.is_err()));
    assert_eq!(second.state().replaced(), 1);
}

#[test]
fn another_world_size_serves_exactly_the_rest() {
    let stage = Stage::new(240, 50);
    stage.hold(&[stage.plan(0, loader)[7]]);
    let data = stage.open();
    let (mut served, mut states) = (Vec::new(), Vec::new());
    for rank in 0..3 {
        let mut loader = loader(&data).shard(rank, 3).build().unwrap();
        served.extend(stage.serve(loader.epoch(0).take(2)));
        states.push(saved(&loader));
    }
    stage.hold(&[]);
    let partial = loader(&data).shard(0, 2).resume_all(states[..2].to_vec()).build().unwrap_err();
    assert!(partial.to_string().contains("each of the 3"), "{partial}");
    for rank in 0..2 {
        let mut loader = loader(&data).shard(rank, 2).resume_all(states.clone()).build().unwrap();
        served.extend(stage.serve(loader.epoch(0)));
        assert_eq!((loader.stats().samples, stage.serve(loader.epoch(1)).len()), (90, 120));
    }
    assert_eq!(sorted(served), (0..240).collect::<Vec<_>>());
}

#[test]
fn another_ranks_state_will_do_only_if_nothing_can_be_owed() {
    let stage = Stage::new(100, 50);
    let data = stage.open();
    for (on_late, batches, accepted) in
        [(OnLate::Wait, 2, true), (OnLate::Swap, 2, false), (OnLate::Swap, 5, true)]
    {
        let mut zero = loader(&data).shard(0, 2).on_late(on_late).build().unwrap();
        stage.serve(zero.epoch(0).take(batches));
        let one = loader(&data).shard(1, 2).resume(saved(&zero)).build();
        assert_eq!(one.ok().map(|mut one| one.epoch(0).count()), accepted.then_some(5 - batches));
    }
}

#[test]
fn a_state_that_does_not_fit_is_refused() {
    let stage = Stage::new(100, 50);
    let data = stage.open();
    let mut first = loader(&data).build().unwrap();
    stage.serve(first.epoch(0).take(1));
    let json = first.state().to_json();
    let resume =
        |data: &Dataset, json: String| loader(data).resume(LoaderState::from_json(&json)?).build();
    let cases = [
        (resume(&Stage::new(101, 50).open(), json.clone()), "another dataset"),
        (resume(&data, json.replace("\"seed\":3", "\"seed\":4")), "seed 4"),
        (resume(&data, json.replace("\"cursor\":10", "\"cursor\":101")), "damaged"),
        (resume(&data, json.replace("\"late\":[]", "\"late\":[10]")), "damaged"),
        (resume(&data, json.replace("\"world_size\":1", "\"world_size\":0")), "damaged"),
        (resume(&data, json.replace("\"version\":1", "\"version\":9")), "version 9"),
        (resume(&data, json[..20].to_owned()), "not a tailcut loader state"),
    ];
    for (result, words) in cases {
        assert!(result.unwrap_err().to_string().contains(words), "{words}");
    }
}

#[test]
fn a_state_or_ledger_of_other_data_with_the_same_names_is_refused_and_a_copy_is_not() {
    let folder = crate::stage::scratch();
    let cache = tailcut::blocking::Cache::builder("").capacity(0).open().unwrap();
    let open = |name: &str, rows: &str| {
        let path = folder.path().join(name);
        std::fs::create_dir(&path).unwrap();
        std::fs::write(path.join("train.jsonl"), rows).unwrap();
        cache.dataset(path).open().unwrap().loader()
    };
    let ledger = folder.path().join("ledger");
    let mut loader = open("first", "1\n2\n3\n").ledger(&ledger).build().unwrap();
    loader.epoch(0).next().unwrap().unwrap();
    let copy = open("copy", "1\n2\n3\n");
    assert_eq!(copy.clone().resume(loader.state()).build().unwrap().epoch(0).count(), 2);
    assert_eq!(copy.replay(&ledger).build().unwrap().epoch(0).count(), 3);
    for other in [open("same size", "4\n5\n6\n"), open("longer", "1\n2\n33\n")] {
        for builder in [other.clone().resume(loader.state()), other.replay(&ledger)] {
            assert!(builder.build().unwrap_err().to_string().contains("another dataset"));
        }
    }
}
