//! The cached files of a key list are checked against the store, once in a run.

use crate::{
    support::web::Web,
    user::{TRAIN, User, assert_fields},
};

const EXACT: &str = "--hedge-budget 0 --on-late wait";

/// Twenty files of 1,000 bytes, and how to name them.
fn site(user: &User, web: &Web) -> String {
    let url = |nth: u8| web.put(&format!("/d/{nth}.jpg"), [nth; 1000]) + "\n";
    user.write("list", (0..20).map(url).collect::<String>());
    format!("{} --keys list", web.url("/d"))
}

#[test]
fn a_run_asks_once_for_each_version_and_reads_only_what_changed() {
    let (user, web) = (User::new(), Web::start());
    let dataset = site(&user, &web);
    user.run(&format!("ls {dataset}")).succeeds();
    assert_eq!(web.traffic(), (0, 0));
    user.run(&format!("epoch {dataset} --epochs 2 {EXACT}")).succeeds();
    assert_eq!(web.traffic(), (20, 20_000));

    web.put("/d/3.jpg", [b'n'; 1000]);
    assert_eq!(user.run(&format!("get {dataset} 3.jpg --refresh never")).bytes, [3; 1000]);
    assert_eq!(web.traffic(), (0, 0));
    let report = user.json(&format!("epoch {dataset} --epochs 3 {EXACT}"));
    assert_eq!(web.traffic(), (21, 1020));
    assert_fields!(report["epochs"][2], hits: 20);
    assert_eq!(user.run(&format!("get {dataset} 3.jpg --refresh never")).bytes, [b'n'; 1000]);

    web.site().files.remove("/d/4.jpg");
    user.run(&format!("get {dataset} 4.jpg")).fails(1, &["4.jpg", "does not exist"]);
}

#[test]
fn an_overwritten_file_is_read_anew_from_any_store_and_through_a_manifest() {
    let user = User::new();
    user.write("list", "a.jpg");
    for (nth, root) in ["data", TRAIN].into_iter().enumerate() {
        user.run(&format!("index {root} --keys list -o saved{nth}")).succeeds();
        for dataset in [format!("{root} --keys list"), format!("saved{nth}")] {
            for text in ["old", "", "newer"] {
                user.write("data/a.jpg", text);
                user.store.put("train/a.jpg", text);
                assert_eq!(user.run(&format!("get {dataset} a.jpg")).succeeds().stdout, text);
            }
        }
    }
}

#[test]
fn without_an_etag_a_settled_date_or_else_the_bytes_decide() {
    const EARLIER: &str = "Mon, 01 Jan 2024 10:00:00 GMT";
    const NOW: &str = "Mon, 01 Jan 2024 11:00:00 GMT";
    for dates in [None, Some([NOW, NOW])] {
        let (user, web) = (User::new(), Web::start());
        let dataset = site(&user, &web);
        web.site().no_etags = true;
        web.site().dates = dates;
        for text in ["1\n", "2\n"] {
            web.put("/d/0.jpg", text);
            assert_eq!(user.run(&format!("get {dataset} 0.jpg")).succeeds().stdout, text);
            let shard = web.put("/d/s.jsonl", text);
            assert_eq!(user.run(&format!("get {shard} --index 0")).succeeds().stdout, text.trim());
            let model = user.run(&format!("fetch {}", web.put("/m.pt", text))).succeeds().stdout;
            assert_eq!(user.read(model.trim()), text);
            user.run(&format!("mirror {dataset} copy")).succeeds();
            assert_eq!(user.read("copy/0.jpg"), text);
        }
        web.site().dates = Some([EARLIER, NOW]);
        user.run(&format!("warm {dataset}")).succeeds();
        assert_fields!(user.json(&format!("warm {dataset}")), resident: 20, fetched: 0);
    }
}

#[test]
fn a_copy_serves_unchecked_while_the_store_is_down() {
    let (user, web) = (User::new(), Web::start());
    let dataset = site(&user, &web);
    user.run(&format!("warm {dataset}")).succeeds();
    web.site().down = true;
    user.run(&format!("epoch {dataset} {EXACT}")).warns(&["is down", "unchecked"]);
    user.run(&format!("get {dataset} 1.jpg --refresh always --timeout 3s")).fails(1, &["502"]);
}

#[test]
fn a_store_that_fails_one_file_or_shard_is_not_down() {
    let (user, web) = (User::new(), Web::start());
    let dataset = site(&user, &web);
    let shards = web.url("/d/{a,b}.jsonl");
    ["a", "b"].iter().for_each(|name| _ = web.put(&format!("/d/{name}.jsonl"), "1\n"));
    user.run(&format!("warm {dataset}")).succeeds();
    user.run(&format!("warm {shards}")).succeeds();
    web.site().failing = ["/d/1.jpg", "/d/b.jsonl"].map(|name| (name.to_owned(), 500)).into();
    user.run(&format!("get {dataset} 1.jpg --timeout 3s")).fails(1, &["1.jpg", "500"]);
    user.run(&format!("ls {shards} --timeout 1s")).fails(1, &["b.jsonl", "500"]);
}

#[test]
fn a_mirror_serves_only_the_version_that_the_store_has() {
    let (user, web) = (User::new(), Web::start());
    let dataset = site(&user, &web);
    user.run(&format!("mirror {} copy --keys list", web.url("/d"))).succeeds();
    (0..20).for_each(|nth| _ = web.put(&format!("/d/{nth}.jpg"), "new"));
    user.run(&format!("epoch {dataset} --mirror copy --samples served")).succeeds();
    assert_eq!(user.read("served").matches(&blake3::hash(b"new").to_string()).count(), 20);
}
