//! Order, ranks, late samples, the ledger and resuming.

use std::time::Duration;

use serde_json::Value;

use crate::user::{TRAIN, User, assert_fields, eventually, number, sorted};

/// Leaves `slow` as the only samples to fetch, so that a busy machine cannot make others late.
fn warm_all_but(user: &User, keys: &[String], slow: &[String]) {
    let others: Vec<_> = keys.iter().filter(|key| !slow.contains(key)).cloned().collect();
    user.write("others", others.join("\n"));
    user.run(&format!("warm {TRAIN} --keys others")).succeeds();
}

fn order(user: &User, options: &str) -> Vec<String> {
    user.run(&format!("epoch data --on-late wait --samples served {options}")).succeeds();
    user.served_keys("served")
}

#[test]
fn the_order_depends_on_the_seed_and_the_epoch_alone() {
    let user = User::new();
    let keys = user.folder("data", 100, 50);
    let both = order(&user, "--seed 7 --epochs 2");
    assert_eq!(sorted(both[..100].to_vec()), keys);
    assert_ne!(both[..100], both[100..]);
    assert_eq!(order(&user, "--seed 7 --epoch 1 --batch-size 7 --window-bytes 1KiB"), both[100..]);
    assert_eq!(order(&user, "--seed 7 --cache-size 0 --window 3"), both[..100]);
    assert_ne!(order(&user, "--seed 8"), both[..100]);
    assert_eq!(order(&user, "--shuffle none"), keys);
    let lines = user.served("served");
    assert!((0..).zip(&lines).all(|(at, line)| line["index"] == at && line["epoch"] == 0));
}

#[test]
fn the_report_accounts_for_each_epochs_time() {
    let user = User::new();
    user.folder("data", 100, 50);
    let report = user.json("epoch data --epoch 3 --epochs 2 --step 20ms");
    let [first, second] = &report["epochs"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_fields!(first, epoch: 3, samples: 100, bytes: 5000, hits: 0, replaced: 0);
    assert_fields!(second, epoch: 4, samples: 100, hedges: 0);
    let figure = |name: &str| first[name].as_f64().unwrap();
    let in_steps = figure("utilisation") * figure("seconds");
    assert!(in_steps >= 4.0 * 0.02 && figure("utilisation") <= 1.0, "{first}");
    assert!(figure("longest_wait_seconds") <= figure("seconds") - in_steps + 1e-6, "{first}");
    assert!(figure("first_batch_seconds") > 0.0);
    assert!(user.run("epoch data --step 1ms").stdout.starts_with("epoch 0: 100 samples"));
}

#[test]
fn ranks_share_an_epoch_with_padding_without_it_or_cut_short() {
    let user = User::new();
    let keys = user.folder("data", 101, 50);
    let shares = |options: &str| -> Vec<_> {
        (0..3)
            .map(|rank| order(&user, &format!("--rank {rank} --world-size 3 {options}")))
            .collect()
    };
    let lengths = |shares: &[Vec<String>]| shares.iter().map(Vec::len).collect::<Vec<_>>();
    let (padded, exact, cut) = (shares(""), shares("--eval"), shares("--drop-last --batch-size 8"));
    assert_eq!([&padded, &exact, &cut].map(|s| lengths(s)), [[34; 3], [34, 34, 33], [32; 3]]);
    assert_eq!(sorted(exact.concat()), keys);
    let mut distinct = sorted(padded.concat());
    distinct.dedup();
    assert_eq!(distinct, keys);
}

#[test]
fn a_launchers_variables_give_the_rank_unless_options_do() {
    for (rank, world_size) in [
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ] {
        let user = User::new().with(rank, "1").with(world_size, "4");
        let keys = user.folder("data", 8, 50);
        assert_eq!(order(&user, "--shuffle none"), [&*keys[1], &keys[5]]);
        assert_eq!(order(&user, "--shuffle none --rank 0 --world-size 1"), keys);
    }
}

#[test]
fn a_late_sample_is_swapped_by_default_and_waited_for_in_evaluation() {
    for (options, swapped) in [("", 1), ("--on-late wait", 0), ("--eval --on-late replace", 0)] {
        let user = User::new();
        let keys = user.upload(60, 50);
        user.folder("data", 60, 50);
        let planned = order(&user, "");
        warm_all_but(&user, &keys, &planned[..1]);
        user.hold(&planned[..1]);
        let epoch =
            user.start(&format!("epoch {TRAIN} --deadline 10ms --samples out --json {options}"));
        eventually("it is asked for", || user.proxy.gets_of(&format!("train/{}", planned[0])) > 0);
        match swapped {
            0 => std::thread::sleep(Duration::from_millis(500)),
            _ => eventually("others pass it", || {
                user.path("out").metadata().is_ok_and(|out| out.len() > 0)
            }),
        }
        user.hold(&[]);
        let report = epoch.finish().succeeds().json();
        assert_fields!(report["epochs"][0], samples: 60, swapped: swapped, replaced: 0);
        let served = user.served_keys("out");
        assert_eq!(served == planned, swapped == 0);
        assert_eq!(sorted(served), keys);
    }
}

#[test]
fn stand_ins_are_marked_and_the_ledger_replays_them_on_another_store() {
    let user = User::new();
    let keys = user.upload(200, 50);
    user.folder("copy", 200, 50);
    let sick = [keys[10].clone(), keys[160].clone()];
    warm_all_but(&user, &keys, &sick);
    user.hold(&sick);
    let report = user.json(&format!(
        "epoch {TRAIN} --seed 5 --epoch 2 --epochs 2 --deadline 50ms --max-replace 1% \
         --replace-within-class --ledger ledger --samples first"
    ));
    assert_fields!(report["epochs"][1], samples: 200, replaced: 2);
    let lines = user.served("first");
    let stand_ins: Vec<_> = lines.iter().filter(|line| line.get("instead_of").is_some()).collect();
    assert_eq!(stand_ins.len(), 4);
    for line in stand_ins {
        let [key, late] = ["key", "instead_of"].map(|name| line[name].as_str().unwrap().to_owned());
        assert!(sick.contains(&late) && !sick.contains(&key) && key[..6] == late[..6], "{line}");
        assert_eq!(keys[number(&line["index"]) as usize], key);
    }

    user.run("epoch copy --replay ledger --samples second").succeeds();
    assert_eq!(user.served("second"), lines);
    user.run("epoch copy --replay ledger --epoch 3 --samples second").succeeds();
    assert_eq!(user.served("second"), lines[200..]);
    user.run("epoch copy --replay ledger --epoch 0").fails(2, &["no epoch 0", "2, 3"]);
    user.run("epoch copy --replay ledger --include class0/*").fails(2, &["another dataset"]);
}

#[test]
fn a_ledger_of_one_rank_is_replayed_without_naming_the_rank() {
    let user = User::new();
    user.folder("data", 30, 50);
    let first = order(&user, "--rank 2 --world-size 3 --seed 9 --ledger ledger{rank}");
    assert_eq!(order(&user, "--replay ledger2"), first);
}

#[test]
fn a_sample_that_is_gone_is_an_error_and_is_not_replaced() {
    let user = User::new();
    let keys = user.upload(50, 50);
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    user.store.remove(&format!("train/{}", keys[7]));
    user.run("epoch manifest --max-replace 100% --deadline 1m").fails(1, &[&keys[7], "not exist"]);
}

#[test]
fn a_run_that_failed_goes_on_exactly_where_it_stopped() {
    let user = User::new();
    user.folder("data", 100, 50);
    let planned = order(&user, "--epochs 2");
    user.upload(100, 50);
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    let line =
        "epoch manifest --epochs 2 --batch-size 10 --on-late wait --state state --samples out";
    user.store.remove(&format!("train/{}", planned[55]));
    user.run(line).fails(1, &[&planned[55]]);
    assert_eq!(user.served_keys("out"), planned[..50]);

    user.upload(100, 50);
    assert_fields!(user.json(line)["epochs"][0], epoch: 0, samples: 50);
    assert_eq!(user.served_keys("out"), planned);
    let finished = user.run(&format!("{line} --json")).succeeds().says("the saved state", &[]);
    assert_eq!(finished.json()["epochs"], Value::Array(Vec::new()));
    user.run(&format!("{line} --seed 1")).fails(2, &["seed"]);
}

#[test]
fn a_run_that_was_killed_goes_on_from_its_last_saved_state() {
    let user = User::new();
    user.folder("data", 400, 50);
    let planned = order(&user, "");
    let line = "epoch data --batch-size 1 --on-late wait --state state";
    let running = user.start(&format!("{line} --step 500ms --samples first"));
    eventually("a state is saved", || user.path("state").exists());
    running.kill();
    user.run(&format!("{line} --samples second")).succeeds();
    let (first, second) = (user.served_keys("first"), user.served_keys("second"));
    assert!(planned.starts_with(&first) && planned.ends_with(&second));
    assert!(second.len() < 400 && first.len() + second.len() >= 400);
}

#[test]
fn a_folder_that_hangs_is_named_and_its_stand_ins_come_in_no_lump() {
    let user = User::new();
    let keys = user.upload(1200, 50);
    let hung = &keys[..120];
    user.hold(hung);
    let line = "--deadline 2s --max-replace 10% --replace-within-class --samples out";
    user.run(&format!("epoch {TRAIN} {line}")).warns(&["late samples", "in class0/"]);
    let stood_in: Vec<_> =
        user.served("out").iter().map(|s| s.get("instead_of").is_some()).collect();
    let count = |stretch: &[bool]| stretch.iter().filter(|&&stood_in| stood_in).count();
    assert_eq!(count(&stood_in), 120);
    assert!(stood_in.windows(64).all(|stretch| count(stretch) <= 24));
}

#[test]
fn a_process_whose_launcher_started_more_ranks_than_its_world_size_keeps_the_order() {
    let user = User::new().with("RANK", "1").with("WORLD_SIZE", "2");
    let keys = user.upload(60, 50);
    warm_all_but(&user, &keys, &keys[..1]);
    user.hold(&keys[..1]);
    let line = format!("epoch {TRAIN} --rank 0 --world-size 1 --timeout 1s --deadline 10ms");
    user.run(&format!("{line} --max-replace 100%")).fails(1, &[&keys[0]]);
    user.run(&format!("{line} --max-replace 100% --on-late replace")).succeeds();
}

#[test]
fn with_lanes_the_ranks_of_any_world_size_deal_out_one_order_of_strided_rows() {
    let user = User::new();
    (0..4).for_each(|nth| user.write(&format!("data/{nth}.bin"), vec![nth; 2002]));
    let tokens = "--format tokens --dtype uint16";
    let rows = format!("{tokens} --sequence-length 11 --stride 10 --shuffle blocks --lanes 6");
    let serve = |options: &str| -> Vec<Value> {
        let ran = user.run(&format!("epoch data {rows} --samples - {options}")).succeeds();
        ran.lines().into_iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let (whole, own) = (serve(""), serve("--rank 1 --world-size 2"));
    assert_eq!((whole.len(), &whole[0]["size"]), (400, &22.into()));
    assert!(own.iter().eq(whole.iter().skip(1).step_by(2)));
    user.run(&format!("epoch data {rows} --rank 1 --world-size 4")).warns(&["does not divide"]);
    let unshuffled = format!("epoch data {tokens} --sequence-length 11 --lanes 6");
    user.run(&unshuffled).fails(2, &["--shuffle"]);
    user.run(&format!("epoch data {tokens} --stride 10")).fails(2, &["--sequence-length"]);
}

#[test]
fn a_missing_sample_is_replaced_only_when_asked_and_within_the_allowance() {
    let user = User::new();
    let keys = user.folder("data", 100, 50);
    user.write("keys", keys.join("\n"));
    std::fs::remove_file(user.path(&format!("data/{}", keys[7]))).unwrap();
    user.run("epoch data --keys keys --max-replace 1%").fails(1, &[&keys[7]]);
    user.run("epoch data --keys keys --on-error replace").fails(1, &[&keys[7], "--max-replace"]);
    let served = order(&user, "--keys keys --on-error replace --max-replace 1%");
    let stand_ins = user.served("served").into_iter().filter(|it| !it["instead_of"].is_null());
    assert_eq!(Vec::from_iter(stand_ins.map(|it| it["instead_of"].clone())), [&*keys[7]]);
    assert!(served.len() == 100 && !served.contains(&keys[7]));
}
