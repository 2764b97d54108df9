//! What nodes share through a group. A node is a cache folder of its own.

use std::{io::Write, sync::Barrier};

use serde_json::Value;
use tailcut::blocking::{Cache, Dataset};

use crate::{
    support::{
        bytes_of,
        certificates::Certificates,
        proxy::millis,
        valkey::{PASSWORD, PASSWORD_IN_URL, Valkey},
    },
    user::{Ran, TRAIN, User, assert_fields, eventually, number, walk},
};

pub const COUNT: usize = 40;
const SIZE: usize = 3000;

/// A user of this group, with [`COUNT`] samples. Without hedges, requests can be counted.
pub fn member(url: &str) -> User {
    let user = User::new().with("TAILCUT_GROUP", url).with("TAILCUT_HEDGE_BUDGET", "0");
    user.upload(COUNT, SIZE);
    user
}

/// An epoch on a node with nothing cached, its every byte checked.
pub fn epoch(user: &User, options: &str) -> Ran {
    let ran = user.run(&format!(
        "epoch {TRAIN} --cache-size 0 --on-late wait --samples served --json {options}"
    ));
    assert_eq!(ran.status, Some(0), "{}", ran.stderr);
    assert!(user.served("served").len() >= COUNT);
    std::fs::remove_file(user.path("served")).unwrap();
    ran
}

pub fn group_hits(ran: &Ran) -> usize {
    number(&ran.json()["epochs"][0]["group_hits"]) as usize
}

/// A node in this process, with no disk.
pub fn node(user: &User, url: &str, hedge_budget: f64) -> Dataset {
    let cache = Cache::builder("").capacity(0).group(url).hedge_budget(hedge_budget);
    let variables = user.proxy.variables().into_iter();
    let cache = variables.fold(cache, |cache, (name, value)| cache.store_option(name, value));
    cache.open().unwrap().dataset(TRAIN).open().unwrap()
}

#[track_caller]
fn assert_shares(user: &User, options: &str) {
    user.proxy.reset();
    let (first, second) = (epoch(user, options), epoch(user, &format!("{options} --seed 1")));
    assert_eq!((first.stderr.as_str(), second.stderr.as_str()), ("", ""));
    assert_eq!((group_hits(&first), group_hits(&second)), (0, COUNT));
    assert_eq!(user.proxy.gets(), COUNT as u64);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn what_one_node_fetched_serves_the_others_and_is_kept_on_their_disks() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    assert_fields!(user.json(&format!("warm {TRAIN} --cache-dir a")), fetched: COUNT, group_hits: 0);
    let warmed = user.json(&format!("warm {TRAIN} --cache-dir b"));
    assert_fields!(warmed, fetched: 0, group_hits: COUNT, resident: COUNT);
    let line = format!("epoch {TRAIN} --on-late wait --cache-dir c");
    assert_fields!(user.json(&line)["epochs"][0], samples: COUNT, hits: 0, group_hits: COUNT);
    assert_fields!(user.json(&line)["epochs"][0], hits: COUNT, group_hits: 0);
    let said = user.run(&format!("{line}2")).succeeds().stdout;
    assert!(said.contains("0 hits, 40 group hits"), "{said}");
    assert_eq!(user.proxy.gets(), COUNT as u64);
    let expires = |key: &String| valkey.ask::<i64>(&format!("TTL {key}")) > 86_400;
    assert!(valkey.values().len() == COUNT && valkey.values().iter().all(expires));
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn nodes_that_want_the_same_samples_at_once_read_them_about_once() {
    let valkey = Valkey::start("");
    let (user, start) = (member(&valkey.url()), Barrier::new(4));
    user.proxy.change(|faults| faults.latency = millis(100..150));
    let (all, nodes) =
        (Vec::from_iter(0..COUNT as u64), [(); 4].map(|()| node(&user, &valkey.url(), 0.0)));
    std::thread::scope(|scope| {
        for data in &nodes {
            scope.spawn(|| {
                start.wait();
                for sample in data.get_many(&all).unwrap() {
                    assert!(*sample.data() == bytes_of(sample.key(), SIZE));
                }
            });
        }
    });
    assert!(user.proxy.gets() <= 2 * COUNT as u64, "{} reads", user.proxy.gets());
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn the_lease_of_a_node_that_was_killed_runs_out() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    user.proxy.change(|faults| faults.silent = true);
    let holder = user.start("get manifest --index 0 --cache-size 0");
    eventually("the lease is renewed", || {
        valkey.ask::<String>("INFO commandstats").contains("cmdstat_pexpire")
    });
    holder.kill();
    for lease in valkey.ask::<Vec<String>>("KEYS *:lease") {
        assert!(matches!(valkey.ask(&format!("PTTL {lease}")), -2 | 0..=2000_i64));
    }
    user.proxy.change(|faults| faults.silent = false);
    let got = user.run("get manifest --index 0 --cache-size 0").succeeds();
    assert_eq!((got.bytes.len(), valkey.values().len()), (SIZE, 1));
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn shards_are_shared_between_nodes_that_read_them_in_different_ranges() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    for (name, width, rows) in
        [("short.jsonl", 90, 900), ("long.jsonl", 5000, 60), ("block.jsonl.gz", 90, 900)]
    {
        let line = |row: usize| format!("\"{}{row:>width$}\"\n", blake3::hash(&row.to_le_bytes()));
        let mut shard = (0..rows).map(line).collect::<String>().into_bytes();
        if name.ends_with(".gz") {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(&shard).unwrap();
            shard = encoder.finish().unwrap();
        }
        user.store.put(format!("shards/{name}"), shard);
        user.run(&format!("index s3://bucket/shards/{name} -o {name}.index --cache-size 0"))
            .succeeds();
        let serve = |options: &str| {
            user.proxy.reset();
            let line = format!("epoch {name}.index --cache-size 0 --on-late wait --samples served");
            let report = user.json(&format!("{line} {options}"))["epochs"][0].clone();
            for served in user.read("served").lines().map(|text| text.parse::<Value>().unwrap()) {
                let row = number(&served["index"]) as usize;
                let text = format!("\"{}{row:>width$}\"", blake3::hash(&row.to_le_bytes()));
                assert_eq!(served["blake3"], blake3::hash(text.as_bytes()).to_string());
            }
            std::fs::remove_file(user.path("served")).unwrap();
            (number(&report["group_hits"]), user.proxy.gets())
        };
        // Scattered rows, then long ranges that the group has parts of, then both from the group.
        assert!(serve("--rank 0 --world-size 30").1 > 0);
        serve("--shuffle none");
        for options in ["--shuffle none", "--seed 3 --window 16"] {
            let (hits, reads) = serve(options);
            assert!(hits > 0 && reads == 0, "{name} {options}: {hits} hits, {reads} reads");
        }
    }
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_large_file_is_kept_in_parts_and_only_a_lost_part_is_read_again() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    let large = bytes_of("large", 5 << 20);
    user.store.put("train/large", large.clone());
    let get = || {
        user.proxy.reset();
        assert!(user.run(&format!("get {TRAIN} large --cache-size 0")).succeeds().bytes == large);
        user.proxy.counts().body_bytes
    };
    assert_eq!((get(), get(), valkey.values().len()), (5 << 20, 0, 6));
    valkey.ask::<()>(&format!("DEL {}", valkey.values()[1]));
    assert!((1..1 << 20).contains(&get()));
    assert_eq!(get(), 0);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_model_that_one_node_fetched_serves_the_next_until_it_changes() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    for version in ["first", "second"] {
        let weights = bytes_of(version, 9 << 20);
        user.store.put("model/weights", weights.clone());
        for (node, from_group) in [("a", 0), ("b", weights.len())] {
            let fetched = user.json(&format!("fetch s3://bucket/model --cache-dir {node}"));
            assert_fields!(fetched, downloaded: weights.len() - from_group, group_bytes: from_group);
            let folder = user.path(fetched["path"].as_str().unwrap());
            assert!(std::fs::read(folder.join("weights")).unwrap() == weights);
        }
    }
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn versions_stores_namespaces_and_key_lists_are_kept_apart() {
    let valkey = Valkey::start("");
    let (user, elsewhere) = (member(&valkey.url()), member(&valkey.url()));
    let get = |user: &User, options: &str| {
        user.write("keys", "one\n");
        user.run(&format!("get {TRAIN} one --cache-size 0 {options}")).succeeds().stdout
    };
    user.store.put("train/one", "old");
    elsewhere.store.put("train/one", "odd");
    let each = |user| ["", "--keys keys", "--keys keys --refresh never"].map(|how| get(user, how));
    assert_eq!(each(&user), ["old"; 3]);
    assert_eq!(each(&elsewhere), ["odd"; 3]);
    user.store.put("train/one", "new");
    // Files that the user vouches for are taken as immutable, for a day at most.
    assert_eq!(each(&user), ["new", "new", "old"]);
    let checked = user.json(&format!("epoch {TRAIN} --keys keys --cache-size 0"));
    assert_fields!(checked["epochs"][0], group_hits: 1);
    let listed = valkey.ask::<Vec<String>>("KEYS *:0:0+0");
    assert!(listed.len() == 2 && valkey.ask::<i64>(&format!("TTL {}", listed[0])) <= 86_400);
    let own =
        format!("--keys keys --refresh never --group {}?namespace=second&ttl=1h", valkey.url());
    assert_eq!(get(&user, &own), "new");
    let named = valkey.values().pop().unwrap();
    assert!(named.starts_with("tailcut:second:1:"));
    assert!(valkey.ask::<i64>(&format!("TTL {named}")) <= 3600);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn an_unchecked_key_list_on_a_path_is_shared_only_within_a_namespace() {
    let valkey = Valkey::start("");
    let user = member(&valkey.url());
    user.write("keys", user.folder("data", 3, 10).join("\n"));
    let line = "epoch data --keys keys --refresh never --cache-size 0 --on-late wait";
    user.run(line).warns(&["key list", "namespace=NAME"]);
    assert!(valkey.values().is_empty());
    let line = format!("{line} --group {}?namespace=lustre", valkey.url());
    assert_fields!(user.json(&line)["epochs"][0], group_hits: 0);
    assert_fields!(user.json(&line)["epochs"][0], group_hits: 3);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn passwords_and_users_log_in_and_show_nowhere() {
    let valkey = Valkey::start(&format!("--requirepass {PASSWORD}"));
    let address = valkey.address();
    let user = member(&format!("redis://:{PASSWORD_IN_URL}@{address}/2"));
    assert_shares(&user, "");
    user.run(&format!("epoch {TRAIN} --ledger ledger --state state")).succeeds();
    let mut seen = user.run("epoch --help").succeeds().bytes;
    seen.extend(walk(&user.path("")).iter().flat_map(std::fs::read).flatten());

    // The least that docs/group.md says a user needs.
    let rules = "~tailcut:team:* +get +set +del +pexpire +exists +cluster|slots";
    valkey.ask::<()>(&format!("ACL SETUSER ann on >hush-ann {rules}"));
    let user = user.with("TAILCUT_GROUP_PASSWORD", "hush-ann");
    assert_shares(&user, &format!("--group redis://ann@{address}?namespace=team"));
    for (login, word) in [("ann:hush-wrong@", "login"), (":hush-wrong@", "login"), ("ann@", "ACL")]
    {
        let refused = epoch(&user, &format!("--group redis://{login}{address}")).warns(&[word]);
        seen.extend(refused.stderr.bytes().chain(refused.bytes));
    }
    let user = user.with("TAILCUT_GROUP_PASSWORD", "");
    epoch(&user, &format!("--group {}", valkey.url())).warns(&["TAILCUT_GROUP_PASSWORD"]);
    let unescaped = user.run(&format!("ls {TRAIN} --group redis://:{PASSWORD}@{address}"));
    seen.extend(unescaped.fails(2, &["the group's URL", "percent-encode"]).stderr.bytes());
    assert!(memchr::memmem::find(&seen, b"hush").is_none());
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn tls_takes_a_private_authority_and_no_other() {
    let certificates = Certificates::make();
    let valkey = Valkey::with_tls("--tls-auth-clients no", &certificates);
    let url = format!("rediss://{}", valkey.address());
    let user = member(&format!("{url}?ca={}", certificates.path("ca.pem")));
    assert_shares(&user, "");
    let other = Certificates::make();
    for url in [url.clone(), format!("{url}?ca={}", other.path("ca.pem"))] {
        let refused = epoch(&user, &format!("--group {url}")).warns(&["cannot be used"]);
        assert_eq!(group_hits(&refused), 0);
    }
    user.write("notes", "no certificate");
    for name in ["absent", "notes"] {
        user.run(&format!("ls {TRAIN} --group {url}?ca={name}")).fails(2, &[name, "PEM"]);
    }
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_cluster_is_found_from_one_node_and_may_lose_another() {
    let certificates = Certificates::make();
    let mut nodes = Valkey::cluster(&format!("--requirepass {PASSWORD}"), Some(&certificates));
    let files = ["ca", "cert", "key"]
        .map(|name| format!("{name}={}", certificates.path(&format!("{name}.pem"))));
    let url = format!("rediss://:{PASSWORD_IN_URL}@{}?{}", nodes[0].address(), files.join("&"));
    let user = member(&url);
    assert_shares(&user, "");
    let held: Vec<usize> = nodes.iter().map(|node| node.values().len()).collect();
    assert!(held.iter().sum::<usize>() == COUNT && !held.contains(&COUNT), "{held:?}");

    // Its parts lie in several slots.
    let large = bytes_of("large", 9 << 20);
    user.store.put("other/large", large.clone());
    user.proxy.reset();
    for _ in 0..2 {
        assert!(user.run("get s3://bucket/other large --cache-size 0").succeeds().bytes == large);
    }
    assert!(user.proxy.counts().body_bytes < 10 << 20);

    let lost = if held[1] > held[2] { 1 } else { 2 };
    nodes[lost].kill();
    assert!(group_hits(&epoch(&user, "").warns(&["cannot be used"])) <= COUNT - held[lost]);
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn what_came_on_one_users_word_reaches_no_node_that_did_not_give_it() {
    let valkey = Valkey::start("");
    let (user, key) = (member(&valkey.url()), crate::user::keys(1).remove(0));
    user.write(&format!("stale/{key}"), [0; SIZE]);
    let get = |options| user.run(&format!("get {TRAIN} {key} --cache-size 0 {options}")).succeeds();
    user.hold(std::slice::from_ref(&key));
    assert!(get("--mirror stale,trusted --hedge-budget 5%").bytes == [0; SIZE]);
    assert_eq!(valkey.values().len(), 1);
    user.hold(&[]);
    assert!(get("").bytes == bytes_of(&key, SIZE));
}

#[test]
#[ignore = "needs Valkey; run scripts/test"]
fn a_cluster_that_announces_addresses_is_checked_against_the_name_in_the_url() {
    let certificates = Certificates::of_localhost();
    let nodes = Valkey::cluster("--tls-auth-clients no", Some(&certificates));
    let (port, authority) = (nodes[0].address().port(), certificates.path("ca.pem"));
    assert_shares(&member(&format!("rediss://localhost:{port}?ca={authority}")), "");
    assert!(nodes.iter().all(|node| !node.values().is_empty()));
}
