//! A store that is down, dead, capped or behind a thin link.

use std::{io::Read, process::Stdio};

use crate::{
    support::{
        bytes_of,
        proxy::{Action, Faults, Proxy, Rule},
    },
    user::{Running, TRAIN, User, assert_fields, check_samples, eventually, number},
};

fn planned(user: &User) -> Vec<String> {
    user.run(&format!("epoch {TRAIN} --on-late wait --cache-size 0 --samples plan")).succeeds();
    user.proxy.reset();
    user.served_keys("plan")
}

#[test]
fn an_epoch_goes_on_in_its_order_after_an_outage_and_says_why_it_waits() {
    let user = User::new();
    user.upload(400, 100);
    let plan = planned(&user);
    user.proxy.change(|faults| faults.refuse_bodies = true);
    let epoch = user.start(&format!("epoch {TRAIN} --on-late wait --samples served"));
    eventually("it says why it waits", || epoch.said().contains("waiting for "));
    let while_down = user.proxy.gets();
    user.proxy.set(Faults::default());
    epoch.finish().warns(&[&plan[0], TRAIN, "10 s", "5m", "500"]);
    assert_eq!(user.served_keys("served"), plan);
    assert!(while_down < 400, "{while_down} requests to a store that was down");
}

#[test]
fn the_lead_serves_the_rest_of_an_epoch_whose_store_is_gone() {
    let user = User::new();
    user.upload(4000, 100);
    let plan = planned(&user);
    let line = format!("epoch {TRAIN} --on-late wait --window 64 --timeout 10s --samples -");
    let mut command = user.command(&format!("{line} --hedge-budget 0"));
    let mut epoch = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    // It stands still while its output is not read.
    let (mut output, mut served) = (epoch.stdout.take().unwrap(), vec![0; 200_000]);
    output.read_exact(&mut served).unwrap();
    eventually("all is on the disk", || {
        user.run(&format!("warm {TRAIN} --check")).status == Some(0)
    });
    user.proxy.change(|faults| faults.silent = true);
    output.read_to_end(&mut served).unwrap();
    assert!(epoch.wait().unwrap().success());
    let lines = check_samples(str::from_utf8(&served).unwrap());
    assert!(lines.iter().map(|line| &line["key"]).eq(&plan));
}

#[test]
fn a_store_that_dies_in_mid_epoch_ends_it_after_the_timeout() {
    let user = User::new();
    user.upload(4000, 100);
    for is_killed in [true, false] {
        let store = Proxy::start(user.store.address(), 0, Faults::default());
        let mut command = user.command(&format!(
            "epoch {TRAIN} --timeout 3s --concurrency 64 --window 64 --step 50ms --cache-dir {is_killed}"
        ));
        command.envs(store.variables());
        let epoch = Running::of(command);
        eventually("it is under way", || store.gets() > 200);
        store.change(|faults| faults.silent = true);
        let _silent = (!is_killed).then_some(store);
        epoch.finish().fails(1, &[TRAIN, "3s"]);
    }
}

#[test]
fn four_ranks_behind_a_thin_link_do_not_make_each_other_late() {
    let user = User::new();
    user.upload(256, 1_000_000);
    user.proxy.change(|faults| (faults.usual_latency, faults.link) = (true, Some(20_000_000)));
    let ranks = [0, 1, 2, 3].map(|rank| {
        user.start(&format!("epoch {TRAIN} --batch-size 8 --rank {rank} --world-size 4 --json"))
    });
    let epochs = ranks.map(|rank| rank.finish().succeeds().json()["epochs"][0].clone());
    let swapped: u64 = epochs.iter().map(|epoch| number(&epoch["swapped"])).sum();
    let bytes = user.proxy.counts().body_bytes;
    assert!(swapped * 100 < 3 * 256 && bytes < 256 * 1_100_000, "{swapped} swapped, {bytes} bytes");
}

#[test]
fn few_requests_are_refused_by_a_store_that_allows_half_of_what_the_job_asks_for() {
    let user = User::new();
    user.upload(4800, 100);
    user.proxy.change(|faults| (faults.usual_latency, faults.cap) = (true, Some(320)));
    let report = user.json(&format!("epoch {TRAIN} --step 50ms"));
    assert_fields!(report["epochs"][0], samples: 4800, replaced: 0);
    let counts = user.proxy.counts();
    assert!(counts.over_cap * 20 < counts.gets, "{} of {}", counts.over_cap, counts.gets);
}

#[test]
fn the_lead_waits_while_a_checkpoint_is_uploaded() {
    let user = User::new();
    user.upload(4000, 100);
    user.write("model/weights", bytes_of("weights", 1000));
    let held = user.proxy.add(Rule::new("PUT", "weights", Action::Hold));
    let upload = user.start("checkpoint put s3://bucket/run step-1 model");
    eventually("the upload is under way", || user.proxy.writes("PUT", "weights") > 0);
    let epoch = user.start(&format!("epoch {TRAIN} --window 64 --step 100ms --samples served"));
    let ahead = || {
        let (gets, served) = (user.proxy.gets(), std::fs::read_to_string(user.path("served")));
        let served = served.map_or(0, |text| text.lines().count() as u64);
        (gets.saturating_sub(served), served)
    };
    eventually("some steps have gone by", || ahead().1 > 400);
    assert!(ahead().0 < 300, "{:?}", ahead());
    user.proxy.lift(&held);
    upload.finish().succeeds();
    eventually("the lead is built", || ahead().0 > 1000);
    epoch.kill();
}

#[test]
fn the_ledger_and_the_report_have_the_lead() {
    let user = User::new();
    user.upload(640, 100);
    let epoch = user.json(&format!("epoch {TRAIN} --step 300ms --ledger ledger"));
    assert!(epoch["epochs"][0]["lead_seconds"].as_f64().unwrap() >= 120.0, "{epoch}");
    let lead = &user.json("report ledger")["lead"];
    assert!(
        lead["latest_seconds"].as_f64().unwrap() >= 120.0 && lead["latest_rank"] == 0,
        "{lead}"
    );
    assert!(user.run("report ledger").succeeds().stdout.contains("Lead over the store"));
}
