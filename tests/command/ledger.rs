//! A ledger on a disk that fills up.

use crate::user::User;

#[test]
fn a_ledger_that_cannot_be_written_says_that_it_is_cut_short_and_the_run_goes_on() {
    let user = User::new();
    user.folder("data", 30, 50);
    let line = "epoch data --cache-size 0 --epochs 40 --ledger ledger --json";
    let ran = user.run_with_file_limit(line, 4096).succeeds();
    assert_eq!(ran.json()["epochs"].as_array().unwrap().len(), 40);
    let ran = ran.says("warning: ", &["ledger", "cut short", "too large"]);
    assert!(ran.stderr.contains("training goes on"));
    assert_eq!(user.read("ledger").matches(r#""cut_short":true"#).count(), 1);

    user.run("epoch data --replay ledger --epoch 0").succeeds();
    user.run("epoch data --replay ledger").fails(1, &["cut short"]);
    assert!(user.run("report ledger").succeeds().stdout.contains("is cut short"));
}
