//! `tailcut report`, on ledgers whose times the tests make up, and its page in a browser.

use std::{ops::Range, process::Command};

use serde_json::{Value, json};

use crate::user::{Ran, TRAIN, User, assert_fields};

const STEP: u64 = 100_000;
const HOSTILE: [&str; 6] = [
    "<script>document.title='run'</script>",
    "\"><img src=x onerror=\"document.title='run'\">",
    "</td></table></style></svg><!--",
    "&lt;b&gt; &amp; {verdict} 'quoted'",
    "ünï  çødé \u{202e}gpj.exe 😀",
    "line\nbreak\u{1b}[2J",
];

/// One rank's way through an epoch under an all-reduce.
#[derive(Clone)]
struct Pass {
    rank: u64,
    world_size: u64,
    epoch: u64,
    from: u64,
    began: u64,
    steps: u64,
}

/// A rank, the steps in which it is twice as slow, and whether by waiting.
type Slow = (u64, Range<u64>, bool);

fn pass(rank: u64, world_size: u64, steps: u64) -> Pass {
    Pass { rank, world_size, epoch: 0, from: 0, began: 1, steps }
}

impl Pass {
    fn lines(&self, slow: &[Slow]) -> String {
        let Self { rank, world_size, epoch, from, began, steps } = self;
        let pass = format!(
            r#""pass":{{"rank":{rank},"world_size":{world_size},"epoch":{epoch},"from":{from},"eval":false,"began_us":{}}}"#,
            began * 1_000_000 + rank
        );
        let [mut wait, mut busy, mut compute] = [const { Vec::new() }; 3];
        for step in 0..*steps {
            let mut now = slow.iter().filter(|slow| slow.1.contains(&step)).peekable();
            let whole = if now.peek().is_some() { 2 * STEP } else { STEP };
            let waits = now.find(|slow| slow.0 == *rank).map(|slow| slow.2);
            let waited = if waits == Some(true) { STEP } else { 0 };
            wait.push(waited);
            busy.push(whole - waited);
            compute.push(if waits == Some(false) { 2 * STEP } else { STEP });
        }
        format!(
            r#"{{"event":"epoch","version":1,"fingerprint":"00","seed":0,"shuffle":"full","rank":{rank},"world_size":{world_size},"tail":"pad","epoch":{epoch},"cursor":{from},"late":[],"stand_ins":[]}}
{{"event":"allowance",{pass},"allowed":10,"replaced":0}}
{{"event":"steps",{pass},"first":0,"wait_us":{wait:?},"busy_us":{busy:?},"compute_us":{compute:?}}}
"#
        )
    }
}

fn replacement(at: usize, key: &str) -> String {
    let line = json!({"event": "replace", "rank": 0, "epoch": 0, "at": at, "position": at,
        "index": 0, "key": key, "stand_in": 1, "stand_in_key": "cats/1"});
    format!("{line}\n")
}

fn accused(report: &Value) -> Value {
    let all = report["stragglers"].as_array().unwrap().iter();
    all.map(|found| json!([found["rank"], found["kind"], found["cause"]])).collect()
}

/// Four ranks, of which two are slow, and keys that must not be taken for anything but text.
fn hostile_job(user: &User) {
    let slow = [(1, 0..60, false), (3, 20..40, true)];
    for rank in 1..4 {
        user.write(&format!("job/{rank}.jsonl"), pass(rank, 4, 60).lines(&slow));
    }
    let slowest: Vec<_> = (HOSTILE.iter().zip(0..))
        .map(|(key, nth)| json!({"key": key, "us": 9_000_000 - nth, "answered": true}))
        .collect();
    let reads = json!({"event": "reads", "rank": 0, "hedges": 3, "failed": 0,
        "plain_us": [[30_000, 900], [50_000, 97]], "rescued_us": [[120_000, 3]], "slowest": slowest});
    let replaced = replacement(7, &format!("{}/1", HOSTILE[1]));
    user.write("job/0.jsonl", format!("{}{reads}\n{replaced}", pass(0, 4, 60).lines(&slow)));
}

#[test]
fn the_epoch_command_writes_what_a_report_needs() {
    let user = User::new();
    user.upload(80, 50);
    for rank in 0..2 {
        let options = "--batch-size 4 --step 2ms --hedge-budget 0 --ledger ledger-{rank}";
        user.run(&format!("epoch {TRAIN} --rank {rank} --world-size 2 {options}")).succeeds();
    }
    let report = user.json("report ledger-0 ledger-1");
    assert_fields!(report, ranks: 2, steps: 10, compute_marked: true, notes: json!([]));
    assert_fields!(report["reads"], count: 80, hedges: 0, rescued: 0);
    assert!(report["by_rank"][1]["compute_seconds"].as_f64().unwrap() > 0.0019, "a sleep's least");
    assert_eq!(report["slowest_objects"].as_array().unwrap().len(), 10);
    assert_eq!(user.json("report ledger-{rank} ./ledger-1"), report);
}

#[test]
fn stragglers_and_what_they_cost_are_told_in_json_and_in_words() {
    let user = User::new();
    hostile_job(&user);
    user.write("job/train.log", "not a ledger");
    let report = user.json("report job");
    assert_eq!(
        accused(&report),
        json!([[1, "persistent", "compute"], [3, "transient", "storage"]])
    );
    assert_fields!(report["stragglers"][1], from: json!({"epoch": 0, "step": 20}));
    assert!((report["time_lost"]["seconds"].as_f64().unwrap() - 5.9).abs() < 1e-3);
    assert_fields!(report["replacements"], replaced: 1, allowed: 40);
    assert_fields!(report["slowest_objects"][5], key: HOSTILE[5]);

    let summary = user.run("report job").succeeds().stdout;
    for words in [
        "2 stragglers: ranks 1, 3",
        "rank 3: transient, storage; 100% slower, epoch 0, steps 20 to 39; lost 2.0 s",
        "Time lost: 5.9 s (49.2%)",
        "1 replaced of 40 allowed",
    ] {
        assert!(summary.contains(words), "{summary}");
    }
}

#[test]
fn a_resumed_job_with_damaged_and_missing_ledgers_is_still_judged() {
    let user = User::new();
    for rank in [0, 1, 2, 5] {
        // Killed, each at a step of its own, and resumed from a checkpoint before the replacement.
        let mut text = pass(rank, 8, 30 + rank).lines(&[]);
        text += &replacement(25, "dogs/1").repeat((rank == 0).into());
        text += "{\"event\":\"steps\",\"pass\":{\"ra\n";
        let resumed = Pass { from: 20, began: 2, ..pass(rank, 8, 50) };
        text += &resumed.lines(&[(2, 10..30, true)]);
        text += "\0\0\0\0";
        user.write(
            &format!("job/{rank}/ledger"),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        );
    }
    let report = user.json("report job/{rank}/ledger");
    assert_eq!(accused(&report), json!([[2, "transient", "storage"]]));
    assert_fields!(report, ranks: 4, steps: 85, damaged_lines: 8, missing_ranks: json!([3, 4, 6, 7]));
    assert_fields!(report["replacements"], replaced: 0);
    assert!(report["notes"][0].as_str().unwrap().contains("ranks 3-4, 6-7 of 8"));

    let piped =
        Ran::of(user.command("report /dev/stdin --json"), user.read("job/2/ledger").as_bytes());
    assert_fields!(piped.succeeds().json(), ranks: 1, steps: 82);
}

#[test]
fn a_long_run_of_2048_ranks_makes_a_small_page() {
    let user = User::new();
    let slow = [(1234, 0..40, false)];
    let mut text: String = (0..2048).map(|rank| pass(rank, 2048, 40).lines(&slow)).collect();
    text += &Pass { epoch: 1, began: 2, ..pass(0, 2048, 4000) }.lines(&[]);
    user.write("ledger", text);
    let report = user.json("report ledger --html page.html");
    assert_fields!(report, ranks: 2048, steps: 4040, resolution_steps: 2);
    assert_eq!(accused(&report), json!([[1234, "persistent", "compute"]]));
    assert!(user.read("page.html").len() < 100_000);
}

#[test]
fn absurd_numbers_make_a_report_like_any_other() {
    let user = User::new();
    let most = u64::MAX;
    let pass = json!({"rank": most, "world_size": most, "epoch": most, "from": most, "eval": false,
        "began_us": most});
    let steps = |first| {
        json!({"event": "steps", "pass": pass, "first": first,
        "wait_us": [most, 0, 0], "busy_us": [most, most], "compute_us": [0, most, 1, 1]})
    };
    let reads = json!({"event": "reads", "rank": 0, "hedges": most, "failed": most,
        "plain_us": [[0, most], [most, most]], "rescued_us": [[most, 1]], "slowest": []});
    let allowance = json!({"event": "allowance", "pass": pass, "allowed": most, "replaced": most});
    let start = self::pass(0, 1, 3).lines(&[]);
    user.write(
        "ledger",
        format!("{start}{}\n{}\n{reads}\n{reads}\n{allowance}\n", steps(0), steps(most)),
    );
    assert_fields!(user.json("report ledger --html page.html"), ranks: 2, damaged_lines: 0);
    user.run("report ledger").succeeds();
}

#[test]
fn what_is_no_ledger_is_refused_and_no_ledger_is_overwritten() {
    let user = User::new();
    let ledger = pass(0, 1, 5).lines(&[]);
    user.write("ledger", &ledger);
    user.write("newer", ledger.replace("\"version\":1", "\"version\":2"));
    user.write("samples", "{\"epoch\":0,\"index\":3}\n");
    user.write("folder/empty", "");
    user.run("report ledger absent").fails(1, &["absent", "cannot read"]);
    user.run("report samples").fails(2, &["samples", "not a ledger"]);
    user.run("report /dev/zero").fails(2, &["not a ledger"]);
    user.run("report newer").fails(1, &["newer", "upgrade"]);
    user.run("report folder").fails(1, &["folder", "no ledger"]);
    user.run("report folder/empty").fails(1, &["empty"]);
    user.run("report ledger --html no/page").fails(1, &["no/page"]);
    user.run("report --html ledger newer").fails(2, &["is a ledger"]);
    assert_eq!(user.read("ledger"), ledger);
}

#[test]
#[ignore = "needs Chromium; run scripts/test"]
fn in_a_browser_keys_stay_text_and_the_charts_are_drawn() {
    let user = User::new();
    hostile_job(&user);
    user.run("report job --html page.html").succeeds();
    // The page forbids scripts. That would stop this one, and hide a key that had become one.
    let page = user.read("page.html").replace("Content-Security-Policy", "none");
    let probe = r#"<script>onload = () => {
        const all = (selector, of) => [...document.querySelectorAll(selector)].map(of);
        const box = selector => document.querySelector(selector).getBoundingClientRect();
        document.body.textContent = "@@" + encodeURIComponent(JSON.stringify({
            title: document.title,
            keys: all("td.key", cell => cell.textContent),
            active: all("body script, img, a, iframe, [src], [onerror]", node => node.tagName),
            fetched: performance.getEntriesByType("resource").length,
            drawn: all("svg", chart => chart.getBBox().width > 300 && chart.clientHeight > 50),
            slow: box("path.s3, path.s2").width / box("path.s0").width > 0.9,
            outlined: box("path.outline").height > 0,
            overflows: document.documentElement.scrollWidth > innerWidth,
        })) + "@@";
    }</script></head>"#;
    user.write("probe.html", page.replacen("</head>", probe, 1));

    let chromium = std::env::var_os("TAILCUT_TEST_CHROMIUM").unwrap_or("chromium".into());
    let mut browser = Command::new(chromium);
    browser
        .args(["--headless", "--dump-dom", "--disable-gpu", "--disable-quic", "--no-first-run"])
        .args(["--disable-background-networking", "--disable-component-update", "--disable-sync"])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"])
        .args(["--window-size=1200,900", "--disable-dev-shm-usage"])
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", user.path("profile").display()))
        .arg(format!("file://{}", user.path("probe.html").display()))
        .env("HOME", user.path(""))
        .env_remove("LD_LIBRARY_PATH");
    let dom = Ran::of(browser, b"").succeeds().stdout;
    let seen = percent_encoding::percent_decode_str(dom.rsplit("@@").nth(1).unwrap());
    let seen: Value = seen.decode_utf8().unwrap().parse().unwrap();
    let keys = [&HOSTILE[..5], &["line\\nbreak\\u{1b}[2J", HOSTILE[1], "cats"]].concat();
    assert_eq!(
        seen,
        json!({
            "title": "tailcut report: 2 stragglers: ranks 1, 3", "keys": keys, "active": [],
            "fetched": 0, "drawn": [true, true, true, true, true], "slow": true, "outlined": true,
            "overflows": false,
        })
    );
}

#[test]
fn epochs_of_one_step_count_towards_the_runs_length() {
    let user = User::new();
    let epochs = |rank| (0..8).map(move |epoch| Pass { epoch, ..pass(rank, 2, 1) }.lines(&[]));
    user.write("ledger", epochs(0).chain(epochs(1)).collect::<String>());
    let report = user.json("report ledger");
    assert!((report["seconds"].as_f64().unwrap() - 0.8).abs() < 1e-6, "{report}");
    assert!(report["notes"].to_string().contains("first step is not judged"), "{report}");
}
