//! Datasets that are named key by key, and never listed.

use crate::{
    support::bytes_of,
    user::{Ran, TRAIN, User, assert_fields, sorted},
};

#[test]
fn a_list_is_read_however_it_was_saved() {
    let user = User::new();
    let keys = user.upload(4, 100);
    let [a, b, c, d] = &keys[..] else { unreachable!() };
    let text = format!("\u{feff}{d}\r\n\r\n./{b}\r\n  \r\n{TRAIN}/{c}\r\n{d}\n{a} \t");
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let given = [d, b, c, d, a];
    for bytes in [text.as_bytes(), &utf16] {
        user.write("list", bytes);
        assert_eq!(user.run(&format!("ls {TRAIN} --keys list")).succeeds().lines(), given);
        assert_fields!(user.json(&format!("warm {TRAIN} --keys list")), samples: 5, resident: 5);
    }
    assert_eq!(user.proxy.listings(), 0);
}

#[test]
fn a_list_keeps_its_order_in_a_manifest_a_selection_and_a_mirror() {
    let user = User::new();
    let keys = ["b/2.jpg", "b.manifest", "a/1.jpg", "._c.jpg", "b/2.jpg", "a/0.jpg"];
    keys.iter().for_each(|key| user.write(&format!("data/{key}"), bytes_of(key, 100)));
    user.write("list", keys.join("\n"));
    user.run("index data --keys list -o saved").succeeds();
    for dataset in ["data --keys list", "saved"] {
        assert_eq!(user.run(&format!("ls {dataset}")).succeeds().lines(), keys);
        user.run(&format!("epoch {dataset} --shuffle none --on-late wait --samples served"))
            .succeeds();
        assert_eq!(user.served_keys("served"), keys);
        let some = user.run(&format!("ls {dataset} --include *.jpg")).succeeds();
        assert_eq!(some.lines(), [keys[0], keys[2], keys[3], keys[4], keys[5]]);
    }
    assert_fields!(user.json("mirror data copy --keys list"), copied: 5, failed: 0);
}

#[test]
fn shards_are_in_the_order_of_their_list_or_braces() {
    let user = User::new();
    for name in ["9", "10", ".11"] {
        user.write(&format!("data/{name}.jsonl"), format!("{{\"of\":\"{name}\"}}\n").repeat(2));
    }
    let rows = |names: &[&str]| -> Vec<String> {
        names.iter().flat_map(|name| [0, 1].map(|row| format!("{name}.jsonl#{row}"))).collect()
    };
    assert_eq!(user.run("ls data/{9..10}.jsonl").succeeds().lines(), rows(&["9", "10"]));
    user.write("list", "9.jsonl\n.11.jsonl\n10.jsonl\n9.jsonl");
    user.run("index data --keys list -o saved").succeeds();
    for dataset in ["data --keys list", "saved"] {
        let listed = user.run(&format!("ls {dataset}")).succeeds();
        assert_eq!(listed.lines(), rows(&["9", ".11", "10", "9"]));
        for which in ["--index 5", "10.jsonl#1"] {
            assert_eq!(user.run(&format!("get {dataset} {which}")).succeeds().json()["of"], "10");
        }
    }
    assert_eq!(user.run("ls saved --include 9*").succeeds().lines(), rows(&["9", "9"]));
}

#[test]
fn a_list_may_come_on_standard_input_and_hold_full_paths() {
    let user = User::new();
    let keys = user.folder("data", 3, 100);
    let root = user.path("data").display().to_string();
    let list = format!("{root}/{}\nfile://{root}/{}\n", keys[0], keys[2]);
    let ran = Ran::of(user.command("ls data --keys -"), list.as_bytes()).succeeds();
    assert_eq!(ran.lines(), [&keys[0], &keys[2]]);
}

#[test]
fn what_a_list_caches_serves_the_listed_dataset_and_the_reverse() {
    let user = User::new();
    let keys = user.upload(40, 100);
    user.write("some", keys[..15].join("\n"));
    user.write("all", keys.join("\n"));
    user.run(&format!("warm {TRAIN} --keys some")).succeeds();
    assert_fields!(user.json(&format!("warm {TRAIN}")), resident: 40, fetched: 25);
    let report = user.json(&format!("epoch {TRAIN} --keys all --samples served"));
    assert_fields!(report["epochs"][0], hits: 40);
    assert_eq!(sorted(user.served_keys("served")), keys);
}

#[test]
fn a_web_server_is_read_through_a_list_or_the_manifest_made_of_one() {
    let user = User::new();
    let (keys, web) = (user.upload(12, 100), user.web());
    user.write("list", keys.iter().map(|key| format!("{web}/{key}\n")).collect::<String>());
    assert_fields!(user.json(&format!("index {web} --keys list -o manifest")), samples: 12);
    for dataset in [format!("{web} --keys list --cache-size 0"), "manifest".to_owned()] {
        user.run(&format!("epoch {dataset} --samples served")).succeeds();
        assert_eq!(sorted(user.served_keys("served")), keys);
    }
}

#[test]
fn get_takes_a_key_a_relative_path_or_a_full_url() {
    let user = User::new();
    let (keys, web) = (user.upload(3, 100), user.web());
    user.run(&format!("index {TRAIN} -o manifest")).succeeds();
    let key = &keys[1];
    for (dataset, root) in [(TRAIN, TRAIN), ("manifest", TRAIN), (&web, &web)] {
        for name in [key.clone(), format!("./{key}"), format!("{root}/{key}")] {
            assert_eq!(
                user.run(&format!("get {dataset} {name}")).succeeds().bytes,
                bytes_of(key, 100)
            );
        }
    }
    assert_eq!(user.run("get manifest --index 1").succeeds().bytes, bytes_of(key, 100));
    user.run(&format!("get {web} gone.bin")).fails(1, &["gone.bin", "does not exist"]);
}

#[test]
fn a_list_that_cannot_be_meant_is_refused() {
    let user = User::new();
    user.folder("data", 1, 100);
    let cases: [(&[u8], i32, &[&str]); 5] = [
        (b"s3://bucket/other/a", 2, &["s3://bucket/other/a", "not below"]),
        (b"../secret", 2, &["../secret"]),
        (b"a\ncaf\xe9\n", 2, &["list", "line 2", "UTF-8"]),
        (b"a\0b\0", 2, &["list", "one key a line"]),
        (b"\r\n", 1, &["key list is empty"]),
    ];
    for (bytes, status, words) in cases {
        user.write("list", bytes);
        user.run("warm data --keys list").fails(status, words);
    }
}
