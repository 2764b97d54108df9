//! URLs with queries, signatures and escapes, and servers that redirect.

use std::fs;

use crate::{
    support::web::Web,
    user::{TRAIN, User, assert_fields, walk},
};

const SIGNATURES: [&str; 5] = [
    "X-Amz-Algorithm=A&X-Amz-Credential=SECRET%2Fs3&X-Amz-Date=1&X-Amz-Signature=SECRET",
    "X-Goog-Credential=a%40SECRET&X-Goog-Expires=9&X-Goog-Signature=SECRET",
    "sv=2024&se=2030&sr=b&sp=r&sig=SECRET%3D",
    "Policy=SECRET&Signature=SECRET~_&Key-Pair-Id=SECRET",
    "token=SECRET",
];

#[track_caller]
fn get(user: &User, what: &str) -> String {
    user.run(&format!("get {what}")).succeeds().stdout
}

/// Of all that the user has, only these files hold a signature.
#[track_caller]
fn assert_secrets_only_in(user: &User, names: &[&str]) {
    let holds = |bytes: Vec<u8>| bytes.windows(6).any(|word| word == b"SECRET");
    let mut paths = walk(&user.path(""));
    paths.retain(|path| fs::read(path).is_ok_and(holds));
    assert_eq!(paths, names.iter().map(|name| user.path(name)).collect::<Vec<_>>());
}

#[test]
fn each_url_of_a_list_is_sent_as_written_also_from_its_manifest() {
    let (user, web) = (User::new(), Web::start());
    let cases = [
        ("img?id=2", "img?id=2"),
        ("img?id=1", "img?id=1"),
        ("a+b=(1).jpg", "a+b=(1).jpg"),
        ("a%2Bb=(1).jpg", "a%2Bb=(1).jpg"),
        ("caf%c3%a9%20%25.jpg", "café %.jpg"),
        ("x%2F%2Fy%ff", "x%2F%2Fy%ff"),
        ("from?url=http://b//c", "from?url=http://b//c"),
        ("from/http://b/c", "from%2Fhttp:%2F%2Fb%2Fc"),
        ("?id=3", "%2F?id=3"),
        ("img/?id=4", "img%2F?id=4"),
        ("sound?sr=8000&token=t", "sound?sr=8000"),
        ("sound?sr=16000&token=t", "sound?sr=16000"),
    ];
    let urls = cases.map(|(written, _)| web.put(&format!("/d/{written}"), written));
    user.write("list", urls.join("\n").replace(&urls[1], "img?id=1"));
    let root = web.url("/d");
    user.run(&format!("index {root} --keys list -o saved")).succeeds();
    for dataset in [format!("{root} --keys list"), "saved --cache-size 0".to_owned()] {
        let listed = user.run(&format!("ls {dataset}")).succeeds();
        assert_eq!(listed.lines(), cases.map(|(_, key)| key));
        // A manifest holds no token.
        let asked =
            cases.iter().filter(|case| dataset.contains("list") || !case.0.contains("token"));
        for (index, (written, _)) in asked.enumerate() {
            assert_eq!(get(&user, &format!("{dataset} --index {index}")), *written);
        }
    }
}

#[test]
fn urls_that_decode_alike_are_different_samples_in_either_order() {
    let (user, web) = (User::new(), Web::start());
    for names in [["a%2Bb", "a+b"], ["a+b", "a%2Bb"], ["a%2Fb", "a/b"], ["a/b", "a%2Fb"]] {
        user.write("list", names.map(|name| web.put(&format!("/d/{name}"), name)).join("\n"));
        let read =
            [0, 1].map(|at| get(&user, &format!("{} --keys list --index {at}", web.url("/d"))));
        assert_eq!(read, names);
    }
}

#[test]
fn a_signature_is_sent_and_never_stored_or_shown() {
    let (user, web) = (User::new(), Web::start());
    let sign = |round: &str| {
        web.site().files.clear();
        let url = |(nth, signature): (usize, &&str)| {
            let signature = signature.replace("SECRET", &format!("SECRET{round}"));
            web.put(&format!("/d/{nth}+.jpg?{signature}"), nth.to_string().repeat(100))
        };
        user.write("list", SIGNATURES.iter().enumerate().map(url).collect::<Vec<_>>().join("\n"));
    };
    let dataset = format!("{} --keys list", web.url("/d"));
    sign("a");
    let listed = user.run(&format!("ls {dataset}")).succeeds();
    assert_eq!(listed.lines(), ["0+.jpg", "1+.jpg", "2+.jpg", "3+.jpg", "4+.jpg"]);
    user.run(&format!("epoch {dataset} --ledger ledger --samples served")).succeeds();
    user.run(&format!("index {dataset} -o saved")).succeeds();

    sign("b");
    assert_fields!(user.json(&format!("warm {dataset}")), resident: 5, fetched: 0);
    assert_eq!(get(&user, &format!("{dataset} 3+.jpg")), "3".repeat(100));

    web.site().files.clear();
    let elsewhere = [TRAIN.to_owned(), web.url("/other")].map(|root| format!("{root} --keys list"));
    for dataset in [&dataset].into_iter().chain(&elsewhere) {
        let ran = user.run(&format!("get {dataset} --index 0"));
        assert!(ran.status != Some(0) && !ran.stderr.contains("SECRET"), "{}", ran.stderr);
    }
    assert_secrets_only_in(&user, &["list"]);
}

#[test]
fn urls_that_differ_only_in_what_may_be_a_secret_are_different_samples() {
    let (user, web) = (User::new(), Web::start());
    let queries = ["token=SECRET1", "token=SECRET2", "key=SECRET1", "key=SECRET2"];
    let put = |(query, bytes)| web.put(&format!("/d/img?{query}"), bytes) + "\n";
    user.write("list", queries.iter().zip(["a", "b", "c", "d"]).map(put).collect::<String>());
    let dataset = format!("{} --keys list", web.url("/d"));
    let read = [0, 1, 2, 3].map(|index| get(&user, &format!("{dataset} --index {index}")));
    assert_eq!(read, ["a", "b", "c", "d"]);
    user.run(&format!("index {dataset} -o saved")).succeeds();
    user.run("get saved --index 3").fails(1, &["img?key=withheld-", "from its URLs again"]);
    assert_secrets_only_in(&user, &["list"]);
}

#[test]
fn a_signed_shard_or_model_is_asked_for_as_written() {
    let (user, web) = (User::new(), Web::start());
    let signed = |name: &str| format!("/d/{name}?{}", SIGNATURES[3]);
    let shard = web.put(&signed("rows(1)+.jsonl"), "{\"a\":1}\n{\"a\":2}\n");
    assert_eq!(get(&user, &format!("{shard} --index 1")).trim(), "{\"a\":2}");
    user.write("list", web.put(&format!("{}&v=2", signed("b.jsonl")), "{\"b\":1}\n"));
    let listed = user.run(&format!("ls {} --keys list", web.url("/d"))).succeeds();
    assert_eq!(listed.lines(), ["b.jsonl?v=2#0"]);

    let model = web.put(&signed("net%2Bcu(1).pt"), "weights");
    let path = user.run(&format!("fetch {model}")).succeeds().stdout;
    assert!(path.trim().ends_with("/net+cu(1).pt"), "{path}");
    assert_eq!(user.read(path.trim()), "weights");
    assert_secrets_only_in(&user, &["list"]);
}

#[test]
fn a_query_is_part_of_the_name_and_a_token_is_not() {
    let (user, web) = (User::new(), Web::start());
    web.site().no_etags = true;
    user.write("list", "a.jpg");
    for rev in ["v1", "v2"] {
        let query = format!("?rev={rev}&token=SECRET");
        web.put(&format!("/d/a.jpg{query}"), rev);
        web.put(&format!("/d/a.jpg?rev={rev}"), rev);
        let dataset = format!("{} --keys list --refresh never", web.url(&format!("/d{query}")));
        assert_eq!(get(&user, &format!("{dataset} a.jpg")), rev);
        assert_eq!(get(&user, &format!("{} a.jpg", dataset.replace("SECRET", "other"))), rev);
        user.run(&format!("index {dataset} -o saved")).succeeds();
        assert_eq!(get(&user, "saved a.jpg --cache-dir other"), rev);

        let shard = web.put(&format!("/d/s.jsonl{query}"), format!("\"{rev}\"\n"));
        assert!(get(&user, &format!("{shard} --refresh never --index 0")).contains(rev));
        let model = web.put(&format!("/d/m.pt{query}"), rev);
        let path = user.run(&format!("fetch {model} --refresh never")).succeeds().stdout;
        assert_eq!(user.read(path.trim()), rev);
    }
    assert_secrets_only_in(&user, &[]);
}

#[test]
fn a_sign_in_page_is_an_error_that_says_where_it_is() {
    let pages = [
        ("/login", "text/html; charset=utf-8"),
        ("/gate", "text/html"),
        ("/a/b", "text/plain"),
        ("/gate/", "text/html"),
        ("/login/", "application/octet-stream"),
    ];
    for page in pages {
        let (user, web) = (User::new(), Web::start());
        web.site().sign_in = Some(page);
        user.write("list", "a.jpg\nb.html\nimg?id=1");
        let (root, led_to) = (web.url("/d"), web.url(page.0));
        let samples = [0, 1, 2].map(|index| format!("get {root} --keys list --index {index}"));
        let others =
            ["ls {}/s.tar", "ls {}/s{0..1}.jsonl", "ls {}/m.manifest", "ls {}/m", "fetch {}/m.pt"];
        for line in samples.into_iter().chain(others.map(|line| line.replace("{}", &root))) {
            let ran = user.run(&line);
            assert!(
                ran.status != Some(0) && ran.stderr.contains(&led_to),
                "{line}: {}",
                ran.stderr
            );
            assert!(
                ran.stderr.contains("sign-in") && !ran.stderr.contains("SECRET"),
                "{}",
                ran.stderr
            );
        }
        let is_page = |bytes: Vec<u8>| bytes.windows(7).any(|words| words == b"Who are");
        assert!(!walk(&user.cache()).iter().any(|path| fs::read(path).is_ok_and(is_page)));
    }
}

#[test]
fn a_redirect_to_the_file_under_another_name_is_followed() {
    let (user, web, cdn) = (User::new(), Web::start(), Web::start());
    cdn.site().no_etags = true;
    let names = ["a.jpg", "b.html", "c"];
    for (nth, name) in names.iter().enumerate() {
        let to = cdn.put(&format!("/blob?id={nth}&{}", SIGNATURES[0]), *name);
        web.site().redirects.insert(format!("/d/{name}"), to);
    }
    user.write("list", names.join("\n"));
    for name in names {
        assert_eq!(get(&user, &format!("{} --keys list {name}", web.url("/d"))), name);
    }
    let path = user.run(&format!("fetch {}", web.url("/d/c"))).succeeds().stdout;
    assert_eq!(user.read(path.trim()), "c");
    assert_secrets_only_in(&user, &[]);
}
