//! `--mirror` and `tailcut mirror`.

use std::{fs, time::Duration};

use serde_json::Value;

use crate::{
    checkpoints::{RUN, state, state_in},
    support::{
        ACCESS_KEY, SECRET_KEY, bytes_of,
        minio::Minio,
        proxy::{Action, Faults, Proxy, Rule},
        store::Store,
    },
    user::{TRAIN, User, assert_fields, eventually, number, sorted, walk},
};

const RECORD: &str = "._tailcut-mirror";

/// A second store, at another endpoint.
struct Site {
    store: Store,
    proxy: Proxy,
    url: String,
}

impl Site {
    fn start() -> Self {
        let store = Store::start();
        let proxy = Proxy::start(store.address(), 0, Faults::default());
        let url = format!("s3://bucket/copy,endpoint={}", proxy.endpoint());
        Self { store, proxy, url }
    }

    /// Copies the samples by other means, and vouches for them.
    fn take(&mut self, keys: &[String]) {
        keys.iter().for_each(|key| self.store.put(format!("copy/{key}"), bytes_of(key, 300)));
        self.url += ",trusted";
    }
}

/// Runs a cold epoch, checks every byte, and says how many reads each copy answered.
#[track_caller]
fn epoch(user: &User, arguments: &str, keys: &[String]) -> Vec<u64> {
    let line = format!("epoch {arguments} --cache-size 0 --on-late wait --samples served");
    let report = user.json(&line);
    assert_eq!(sorted(user.served_keys("served")), keys);
    reads(&report)
}

fn reads(report: &Value) -> Vec<u64> {
    report["copies"].as_array().unwrap().iter().map(|copy| number(&copy["reads"])).collect()
}

#[test]
fn a_copy_with_other_versions_serves_listings_manifests_key_lists_and_warm() {
    let user = User::new();
    let keys = user.upload(30, 300);
    user.write("keys", keys.join("\n"));
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    assert_fields!(user.json(&format!("mirror {TRAIN} copy")), objects: 30, copied: 30, bytes: 9000);
    assert_eq!(user.run("ls copy").succeeds().lines(), keys);
    user.hold(&keys);
    // A key list's files are checked at the primary, unless it is down or the user vouches for them.
    let lists = ["--refresh never", "--timeout 5s"].map(|how| format!("{TRAIN} --keys keys {how}"));
    for dataset in [TRAIN, "manifest", &lists[0], &lists[1]] {
        assert_eq!(epoch(&user, &format!("{dataset} --mirror copy"), &keys), [0, 30]);
    }
    for mirror in ["copy", "copy/class1"] {
        let line = format!("get {TRAIN}/class1 0001.bin --mirror {mirror} --cache-size 0");
        let got = user.run(&line).succeeds();
        assert!(got.bytes == bytes_of("class1/0001.bin", 300));
    }
    let warmed = user.with("TAILCUT_MIRROR", "copy").json(&format!("warm {TRAIN}"));
    assert_eq!((number(&warmed["resident"]), reads(&warmed)), (30, vec![0, 30]));
}

#[test]
fn what_a_mirror_lacks_or_holds_in_an_older_version_comes_from_the_primary() {
    let user = User::new();
    let keys = user.upload(20, 300);
    keys[..4].iter().for_each(|key| user.store.put(format!("train/{key}"), vec![0; 300]));
    user.store.remove(&format!("train/{}", keys[4]));
    user.store.put("train/dropped", "soon");
    user.run(&format!("mirror {TRAIN} copy")).succeeds();
    user.upload(20, 300);
    user.store.remove("train/dropped");
    fs::remove_file(user.path(&format!("copy/{}", keys[5]))).unwrap();
    user.write(&format!("copy/{}", keys[6]), [1; 300]);
    user.write("copy/notes", "the user's own");

    user.hold(&keys[7..]);
    assert_eq!(epoch(&user, &format!("{TRAIN} --mirror copy"), &keys), [7, 13]);
    assert_eq!(epoch(&user, &format!("{TRAIN} --mirror copy --trust-mirror"), &keys), [7, 13]);
    let refreshed = user.json(&format!("mirror {TRAIN} copy --delete"));
    assert_fields!(refreshed, copied: 7, unchanged: 13, deleted: 1, failed: 0);
    assert!(user.path("copy/notes").exists() && !user.path("copy/dropped").exists());
    user.hold(&keys);
    assert_eq!(epoch(&user, &format!("{TRAIN} --mirror copy"), &keys), [0, 20]);
    assert_fields!(user.json(&format!("mirror {TRAIN} copy")), copied: 0, unchanged: 20);
}

#[test]
fn a_copy_made_another_way_is_read_only_if_the_user_vouches_for_it() {
    let (user, site) = (User::new(), Site::start());
    let keys = user.upload(20, 300);
    keys[1..].iter().for_each(|key| site.store.put(format!("copy/{key}"), bytes_of(key, 300)));
    site.store.put(format!("copy/{}", keys[1]), "cut short");
    user.hold(&keys);
    let waiting =
        user.start(&format!("get {TRAIN} {} --cache-size 0 --mirror {}", keys[2], site.url));
    eventually("it says why", || waiting.stderr().contains("--trust-mirror"));
    user.hold(&[]);
    assert!(waiting.finish().succeeds().bytes == bytes_of(&keys[2], 300));
    assert!(site.proxy.counts().by_key.keys().all(|key| key.ends_with(RECORD)));

    user.hold(&keys[2..]);
    let web = format!("{}/bucket/copy", site.proxy.endpoint());
    for vouched in [format!("{} --trust-mirror", site.url), format!("{web},trusted")] {
        assert_eq!(epoch(&user, &format!("{TRAIN} --mirror {vouched}"), &keys), [2, 18]);
    }
}

#[test]
fn a_mirror_that_is_killed_in_the_middle_of_an_epoch_costs_no_sample() {
    let (user, mut site) = (User::new(), Site::start());
    let keys = user.upload(120, 300);
    site.take(&keys);
    user.hold(&keys);
    site.proxy.change(|faults| {
        faults.held_keys = keys[60..].iter().map(|key| format!("copy/{key}")).collect();
    });
    site.proxy.reset();
    let options = "--shuffle none --batch-size 4 --window 16 --samples served --timeout 1h --json";
    let running = user.start(&format!("epoch {TRAIN} --mirror {} {options}", site.url));
    eventually("the mirror has served half", || {
        site.proxy.gets_of(&format!("copy/{}", keys[60])) > 0
    });
    drop(site);
    user.hold(&[]);
    let reads = reads(&running.finish().succeeds().json());
    assert_eq!(user.served_keys("served"), keys);
    assert!(reads[0] >= 60 && reads[1] >= 30, "{reads:?}");
}

#[test]
fn no_state_of_a_mirror_fails_a_run() {
    let (user, mut site) = (User::new(), Site::start());
    let keys = user.upload(20, 300);
    site.take(&keys);
    user.write(&format!("damaged/{RECORD}"), "TAILCUTC");
    for key in &keys {
        user.write(&format!("other/{key}"), [0; 300]);
    }
    user.run("mirror other of-other").succeeds();
    let none = format!("s3://b/c,profile=none,endpoint={}", site.proxy.endpoint());
    let others = format!("--mirror nowhere --mirror damaged --mirror of-other --mirror {none}");
    let line = format!("{TRAIN} --mirror {} {others}", site.url);
    let troubles: [fn(&mut Faults); 4] = [
        |faults| faults.silent = true,
        |faults| faults.refuse_bodies = true,
        |faults| faults.throttle_share = 1.0,
        |faults| faults.cut_share = 1.0,
    ];
    for trouble in troubles {
        site.proxy.set(Faults::default());
        site.proxy.change(trouble);
        assert_eq!(epoch(&user, &line, &keys), [20, 0, 0, 0, 0]);
    }
    user.run(&format!("ls {TRAIN} --mirror ftp://host/a")).fails(2, &["mirror", "ftp://"]);
}

#[test]
fn shards_are_indexed_and_read_from_a_mirror_and_its_damage_is_made_good() {
    let user = User::new();
    let shard = |nth: u64| {
        let mut tar = tar::Builder::new(Vec::new());
        for name in (0..10).map(|row| format!("{nth}{row}")) {
            let mut header = tar::Header::new_ustar();
            header.set_size(600);
            let bytes = bytes_of(&format!("{nth}.tar#{name}"), 600);
            tar.append_data(&mut header, format!("{name}.bin"), &bytes[..]).unwrap();
        }
        tar.into_inner().unwrap()
    };
    let names = ["0.tar", "1.tar"].map(String::from);
    (0..2).for_each(|nth| user.store.put(format!("train/{nth}.tar"), shard(nth)));
    let keys: Vec<_> = (0..20).map(|n| format!("{}.tar#{n:02}", n / 10)).collect();
    assert_fields!(user.json(&format!("mirror {TRAIN}/{{0..1}}.tar copy")), copied: 2);
    assert_fields!(user.json(&format!("mirror {TRAIN}/1.tar copy")), copied: 0, unchanged: 1);
    user.hold(&names);
    assert_eq!(epoch(&user, &format!("{TRAIN} --mirror copy"), &keys)[0], 0);

    user.hold(&[]);
    user.run(&format!("index {TRAIN} -o manifest --cache-size 0")).succeeds();
    names.iter().for_each(|name| user.write(&format!("bad/{name}"), vec![1; shard(0).len()]));
    user.proxy
        .change(|faults| faults.latency = Duration::from_millis(50)..Duration::from_millis(51));
    for dataset in [TRAIN, "manifest"] {
        epoch(&user, &format!("{dataset} --mirror bad,trusted"), &keys);
    }
}

#[test]
fn a_refresh_that_is_killed_goes_on_where_it_was() {
    let user = User::new();
    let keys = user.upload(30, 300);
    user.hold(&keys[20..]);
    let running = user.start(&format!("mirror {TRAIN} copy --timeout 1h"));
    let record = user.path(&format!("copy/{RECORD}"));
    let length = 20 + format!("{TRAIN} at {}", user.proxy.endpoint()).len() as u64 + 20 * 28;
    eventually("twenty are recorded", || record.metadata().is_ok_and(|it| it.len() == length));
    running.kill();
    user.hold(&keys[..20]);
    assert_fields!(user.json(&format!("mirror {TRAIN} copy")), copied: 10, unchanged: 20);
}

#[test]
fn refreshes_that_race_leave_a_mirror_that_serves_the_right_bytes() {
    let user = User::new();
    let keys = user.upload(40, 300);
    let racing = [(); 3].map(|()| user.start(&format!("mirror {TRAIN} copy")));
    racing.into_iter().for_each(|running| drop(running.finish().succeeds()));
    epoch(&user, &format!("{TRAIN} --mirror copy"), &keys);
    assert_eq!(user.run("ls copy").succeeds().lines(), keys);
}

#[test]
fn a_large_object_is_copied_in_parts_and_what_a_kill_left_is_discarded() {
    let (user, size) = (User::new(), (17 << 20) + 5);
    user.store.put("train/large", bytes_of("large", size));
    user.store.put("train/empty", "");
    let mark = "0".repeat(32);
    user.write(&format!("copy/.tailcut-{mark}.part"), "half");
    let note = format!(r#"{{"version":1,"key":"large","upload":"{mark}-1"}}"#);
    user.write(&format!("copy/._tailcut-upload-{mark}"), note);
    assert_fields!(user.json(&format!("mirror {TRAIN} copy")), copied: 2, bytes: size);
    let left =
        ["copy", &format!("copy/{RECORD}"), "copy/empty", "copy/large"].map(|n| user.path(n));
    assert_eq!(walk(&user.path("copy")), left);
    user.hold(&["large".into()]);
    let got = user.run(&format!("get {TRAIN} large --mirror copy --cache-size 0")).succeeds();
    assert!(got.bytes == bytes_of("large", size));
}

#[test]
fn the_primary_and_other_mirrors_are_not_written_over() {
    let user = User::new();
    user.folder("data/train", 4, 10);
    user.upload(4, 10);
    std::os::unix::fs::symlink("data", user.path("link")).unwrap();
    user.run("mirror data/train copy").succeeds();
    let before = walk(&user.path(""));
    for (call, why) in [
        ("data/train link/train", "the primary itself"),
        ("data/train link/train/new/../a/b", "lies in the primary"),
        ("data/train data", "the primary lies in it"),
        ("copy data/train", "name the primary first"),
        ("copy/class0 data/train/class0", "name the primary first"),
        (&format!("{TRAIN} data/train"), "--overwrite"),
        (&format!("{TRAIN} copy"), "it mirrors"),
        (&format!("{TRAIN} {TRAIN}/copy"), "lies in the primary"),
        (&format!("{TRAIN} {}", user.web()), "can only be read"),
        ("data/train copy --delete --include class0/*", "whole folder"),
    ] {
        user.run(&format!("mirror {call}")).fails(2, &[why]);
    }
    assert_eq!(walk(&user.path("")), before);
    assert_fields!(user.json(&format!("mirror {TRAIN} data/train --overwrite")), copied: 4);
    assert_fields!(user.json(&format!("mirror {TRAIN} data/train")), unchanged: 4);
}

#[test]
fn an_old_manifest_deletes_nothing_that_the_primary_still_has() {
    let user = User::new();
    user.folder("data", 4, 10);
    user.run("index data -o old").succeeds();
    ["data/new", "data/empty", "data/brief"]
        .iter()
        .zip(["new", "", "x"])
        .for_each(|(name, text)| user.write(name, text));
    user.run("mirror data copy").succeeds();
    fs::remove_file(user.path("data/brief")).unwrap();
    assert_fields!(user.json("mirror old copy --delete"), deleted: 1);
    assert_fields!(user.json("mirror data copy"), copied: 0, unchanged: 6);
}

#[test]
fn what_the_primary_will_not_speak_of_stays_with_a_warning() {
    let user = User::new();
    user.upload(2, 10);
    user.run(&format!("index {TRAIN} -o old")).succeeds();
    user.store.put("train/newer", "x");
    user.run(&format!("mirror {TRAIN} copy --refresh always")).succeeds();
    user.proxy.add(Rule::new("GET", "newer", Action::Refuse(403, "AccessDenied")));
    let ran = user.run("mirror old copy --delete --json").warns(&["stay in the mirror", "newer"]);
    assert_fields!(ran.json(), deleted: 0);
    assert!(user.path("copy/newer").exists());
}

#[test]
#[ignore = "needs MinIO; run scripts/test"]
fn the_primary_is_known_at_another_endpoint_too() {
    let minio = Minio::start();
    let proxy = Proxy::start(minio.address(), 0, Faults::default());
    let user = (User::new().with("AWS_ENDPOINT_URL", &minio.endpoint()))
        .with("SITE_AWS_ACCESS_KEY_ID", ACCESS_KEY)
        .with("SITE_AWS_SECRET_ACCESS_KEY", SECRET_KEY);
    minio.put("train/a", "a");
    for alias in [TRAIN, &format!("{TRAIN}/copy")] {
        let line =
            format!("mirror --overwrite {TRAIN} {alias},env=SITE,endpoint={}", proxy.endpoint());
        user.run(&line).fails(2, &["by another name"]);
    }
    assert_fields!(user.json(&format!("ls {TRAIN}")), samples: 1, left_out: 0);
}

#[test]
#[ignore = "needs MinIO; run scripts/test"]
fn a_mirror_on_another_server_has_its_own_credentials_and_etags() {
    let minio = Minio::start();
    let user = (User::new().with("AWS_ACCESS_KEY_ID", "primary").with("AWS_CONFIG_FILE", ""))
        .with("SITE_AWS_ACCESS_KEY_ID", ACCESS_KEY)
        .with("SITE_AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        .with("SITE_AWS_ENDPOINT_URL", &minio.endpoint());
    user.store.change(|switches| switches.access_key = Some("primary".into()));
    let keys = format!("aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}");
    user.write(
        ".aws/config",
        format!("[profile site]\n{keys}\nendpoint_url = {}", minio.endpoint()),
    );
    let mut keys = user.upload(12, 300);
    user.store.put("train/large", bytes_of("large", 9 << 20));
    keys.push("large".into());
    assert_fields!(user.json(&format!("mirror {TRAIN} {TRAIN},profile=site")), copied: 13);
    assert_fields!(user.json(&format!("mirror {TRAIN} {TRAIN},env=SITE")), unchanged: 13);
    minio.put(format!("train/{}", keys[0]), vec![0; 300]);
    user.hold(&keys[1..]);
    for account in ["profile=site", "env=SITE"] {
        assert_eq!(epoch(&user, &format!("{TRAIN} --mirror {TRAIN},{account}"), &keys), [1, 12]);
    }
}

#[test]
fn fetch_takes_from_a_mirror_the_files_that_have_not_changed() {
    let user = User::new();
    let names = ["config", "weights"].map(String::from);
    user.store.put("train/config", "old");
    user.store.put("train/weights", bytes_of("weights", 5 << 20));
    user.run(&format!("mirror {TRAIN} copy")).succeeds();
    user.store.put("train/config", "new");
    user.hold(&names[1..]);
    let fetched = user.json(&format!("fetch {TRAIN} --mirror copy"));
    let folder = std::path::Path::new(fetched["path"].as_str().unwrap());
    assert_eq!(fs::read(folder.join("config")).unwrap(), b"new");
    assert!(fs::read(folder.join("weights")).unwrap() == bytes_of("weights", 5 << 20));
}

#[test]
fn a_checkpoints_files_may_come_from_a_mirror_but_latest_is_the_primarys() {
    let user = User::new();
    let get = |folder: &str| {
        let options = format!("--mirror copy --cache-dir cache-of-{folder}");
        user.run(&format!("checkpoint get {RUN} latest {folder} {options}")).succeeds();
        state_in(&user.path(folder))
    };
    let first = state(&user, "one", 5000);
    user.run(&format!("checkpoint put {RUN} one one")).succeeds();
    user.run(&format!("mirror {RUN} copy")).succeeds();
    let model =
        walk(&user.path("copy")).into_iter().find(|path| path.ends_with("model.pt")).unwrap();
    let key = format!("run/{}", model.strip_prefix(user.path("copy")).unwrap().display());
    user.proxy.change(|faults| faults.held_keys = [key].into());
    assert!(get("held") == first);
    user.hold(&[]);
    fs::write(model, [0; 5000]).unwrap();
    assert!(get("rotten") == first);
    let second = state(&user, "two", 5000);
    user.run(&format!("checkpoint put {RUN} two two")).succeeds();
    assert!(get("newer") == second);
}
