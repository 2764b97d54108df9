//! Datasets and models on the Hugging Face Hub.

use std::time::{Duration, Instant};

use crate::{
    checkpoints::state_in,
    support::{
        bytes_of,
        hub::{Files, Hub, TOKEN},
    },
    user::{User, keys, number, walk},
};

const TRAIN: &str = "hf://datasets/owner/name/train";

fn user_of(hub: &Hub) -> User {
    User::new().with("HF_ENDPOINT", &hub.front.endpoint()).with("TAILCUT_HEDGE_BUDGET", "0")
}

/// Small files and large ones, in several pages.
fn dataset() -> (Hub, User) {
    let hub = Hub::start("datasets/");
    let file = |(nth, key): (usize, String)| {
        (format!("train/{key}"), bytes_of(&key, 100 << (nth % 2 * 5)))
    };
    hub.push("main", keys(40).into_iter().enumerate().map(file));
    hub.repository().page_size = 7;
    let user = user_of(&hub);
    (hub, user)
}

fn model() -> (Hub, Files) {
    let (hub, weights) = (Hub::start(""), bytes_of("weights", 30 << 20));
    let files =
        Files::from([("config.json".into(), b"{}".into()), ("in a/model.bin".into(), weights)]);
    hub.push("main", files.clone());
    (hub, files)
}

fn fetched(user: &User, url: &str) -> Files {
    state_in(user.run(&format!("fetch {url}")).succeeds().stdout.trim().as_ref())
}

#[test]
fn a_run_and_a_manifest_stay_at_their_commit_and_the_next_run_reads_only_what_has_changed() {
    let (hub, user) = dataset();
    user.write("all", keys(40).join("\n"));
    user.write("two", keys(40)[..2].join("\n"));
    let manifests = [("listed", ""), ("many", "--keys all"), ("few", "--keys two")];
    for (name, keys) in manifests {
        user.run(&format!("index {TRAIN} -o {name}.manifest {keys}")).succeeds();
    }
    assert!(hub.front.asked("/resolve/") <= 4);
    let changed = format!("train/{}", keys(40)[1]);
    hub.push("main", [(changed.clone(), vec![7; 5000])]);
    for (name, _) in manifests {
        user.run(&format!("epoch {name}.manifest --samples served")).succeeds();
        assert_eq!(user.served("served").len(), if name == "few" { 2 } else { 40 });
    }
    let before = hub.front.asked("/resolve/");
    assert_eq!(number(&user.json(&format!("warm {TRAIN}"))["resident"]), 40);
    assert_eq!(hub.front.asked("/resolve/") - before, 1);
    assert!(user.run(&format!("get {TRAIN} {}", keys(40)[1])).succeeds().bytes == [7; 5000]);
}

#[test]
fn shards_are_read_by_range_with_one_resolution_each() {
    let hub = Hub::start("datasets/");
    let rows: String = (0..2000).map(|nth| format!("{{\"text\": \"{nth:0500}\"}}\n")).collect();
    hub.push(
        "refs/convert/rows",
        ["a", "b"].map(|it| (format!("data/{it}.jsonl"), rows.clone().into_bytes())),
    );
    let (user, url) = (user_of(&hub), "hf://datasets/owner/name@refs/convert/rows/data");
    user.run(&format!("index {url}/*.jsonl -o rows.manifest --cache-size 0")).succeeds();
    let before = hub.front.asked("/resolve/");
    let served = user.run("epoch rows.manifest --cache-size 0 --samples -").succeeds();
    assert_eq!(served.lines().len(), 4000);
    assert!(hub.front.asked("/resolve/") - before <= 2 && hub.content.asked("range: ") > 4);
}

#[test]
fn a_model_is_fetched_at_any_revision_and_its_token_stays_with_the_hub() {
    let (hub, files) = model();
    let first = hub.push("v1", files.clone());
    hub.push("main", [("config.json".into(), b"{\"new\": 1}".into())]);
    let user = user_of(&hub).with("HF_TOKEN", TOKEN);
    for revision in ["v1", &first] {
        assert!(fetched(&user, &format!("hf://owner/name@{revision}")) == files);
    }
    assert_eq!((hub.front.asked("/model.bin"), hub.content.asked("GET")), (2, 16));
    assert_eq!(fetched(&user, "hf://owner/name")["config.json"], b"{\"new\": 1}");
    let one = user.run("fetch hf://models/owner/name@v1/config.json").succeeds().stdout;
    assert_eq!(std::fs::read(one.trim()).unwrap(), b"{}");
    assert_eq!((hub.front.asked(TOKEN), hub.content.asked(TOKEN)), (hub.front.asked(""), 0));
    let holds_it = |path: &_| {
        std::fs::read(path)
            .is_ok_and(|it| it.len() < 1 << 20 && String::from_utf8_lossy(&it).contains(TOKEN))
    };
    assert!(!walk(&user.cache()).iter().any(holds_it));

    let offline = user.with("HF_HUB_OFFLINE", "1");
    offline.run("fetch hf://owner/name@v1").warns(&["HF_HUB_OFFLINE", "earlier copy"]);
}

#[test]
fn a_signed_url_that_expires_is_renewed() {
    let (hub, files) = model();
    let settings = tailcut::internal::Settings { options: hub.variables(), ..Default::default() };
    let source =
        tailcut::internal::Location::parse("hf://owner/name").unwrap().open(&settings).unwrap();
    for resolved in [1, 2] {
        let read = |at: u64| {
            let mut request = tailcut::Request::new("in a/model.bin");
            request.range = Some(at..at + 1);
            source.read(request)
        };
        let parts =
            tailcut::internal::wait_for(futures::future::try_join_all((0..20).map(read))).unwrap();
        assert!(parts.iter().map(|it| &it.bytes[0]).eq(&files["in a/model.bin"][..20]));
        assert_eq!(hub.front.asked("/model.bin"), resolved);
        hub.repository().generation += 1;
    }
}

#[test]
fn each_refusal_names_its_cause_and_the_saved_login_opens_a_gated_repository() {
    let (hub, files) = model();
    let user = user_of(&hub);
    user.run("fetch hf://owner/other")
        .fails(1, &["owner/other", "does not exist", "hf://datasets/"]);
    user.run("fetch hf://owner/name@v9").fails(1, &["no branch, tag or commit v9"]);
    user.run("fetch hf://owner/name/nothing").fails(1, &["nothing", "does not exist"]);
    user.run("ls hf://owner/name/nothing").fails(1, &["nothing", "does not exist"]);
    user.run("checkpoint list hf://owner/name").fails(2, &["can only be read"]);
    hub.repository().is_gated = true;
    user.run("fetch hf://owner/name").fails(1, &["gated", "accept its terms", "HF_TOKEN"]);
    hub.repository().is_private = true;
    user.run("fetch hf://owner/name").fails(1, &["private", "hf auth login"]);
    user.write(".cache/huggingface/token", format!("\u{feff}{TOKEN}\r\n"));
    assert!(fetched(&user, "hf://owner/name") == files);
}

#[test]
fn the_rate_limit_is_waited_out_unless_a_timeout_is_given() {
    let (hub, user) = dataset();
    user.run(&format!("index {TRAIN} -o train.manifest")).succeeds();
    for (line, most) in
        [(format!("ls {TRAIN}"), 1), ("epoch train.manifest --concurrency 4".into(), 4)]
    {
        hub.repository().limited_until = Some(Instant::now() + Duration::from_secs(2));
        user.run(&line).succeeds();
        assert!(std::mem::take(&mut hub.repository().refusals) <= most);
    }
    hub.repository().limited_until = Some(Instant::now() + Duration::from_secs(290));
    user.run(&format!("ls {TRAIN} --timeout 1s --refresh always"))
        .fails(1, &["rate limit", "--timeout"]);
}

#[test]
fn pages_come_through_a_proxy_that_leaves_the_hubs_host_in_their_links() {
    let (hub, user) = dataset();
    let listed = user.run(&format!("ls {TRAIN}")).succeeds().stdout;
    hub.repository().is_behind_a_proxy = true;
    hub.repository().page_size = 2;
    assert_eq!(user.run(&format!("ls {TRAIN} --refresh always")).succeeds().stdout, listed);
    hub.repository().page_size = 0;
    assert!(
        user.run(&format!("ls {TRAIN} --refresh always")).stderr.contains("pages that go round")
    );
}
