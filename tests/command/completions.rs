//! `tailcut completions`.

use crate::user::{Ran, User, sorted};

/// What bash offers for the last word of `line`, which is empty after a space.
fn offers(user: &User, line: &str) -> Vec<String> {
    let complete = r#"
        . ./completions.bash
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _tailcut tailcut "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
        printf '%s\n' "${COMPREPLY[@]}"
    "#;
    let mut bash = user.command_of("/bin/bash".as_ref(), "--norc -c");
    bash.args([complete, "bash", "tailcut"]).args(line.split(' '));
    Ran::of(bash, b"").succeeds().stdout.split_whitespace().map(str::to_owned).collect()
}

fn user_of_bash() -> User {
    let user = User::new();
    user.write("completions.bash", user.run("completions bash").succeeds().stdout);
    user
}

#[test]
fn bash_completes_commands_and_options() {
    let user = user_of_bash();
    assert_eq!(offers(&user, "ep"), ["epoch"]);
    assert_eq!(offers(&user, "checkpoint fl"), ["flush"]);
    assert_eq!(offers(&user, "epoch --max"), ["--max-replace"]);
    assert_eq!(sorted(offers(&user, "checkpoint put --cache")), ["--cache-dir", "--cache-size"]);
}

#[test]
fn the_values_offered_are_those_that_an_option_takes() {
    let user = user_of_bash();
    for option in ["engine", "format", "on-late", "partition", "refresh", "shuffle"] {
        let refusal = user.run(&format!("epoch data --{option} x")).fails(2, &[option]).stderr;
        let (_, advice) = refusal.rsplit_once(';').unwrap();
        let taken = (advice.split([' ', ',', '\n']))
            .filter(|word| !["", "use", "one", "of", "or", "choose", "from"].contains(word));
        let offered = sorted(offers(&user, &format!("epoch --{option} ")));
        assert_eq!(offered, sorted(taken.collect()), "{option}");
    }
}

#[test]
fn every_shell_gets_a_script_without_the_hidden_options() {
    let user = User::new();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = user.run(&format!("completions {shell}")).succeeds().stdout;
        assert!(script.contains("hedge-budget") && !script.contains("speed"), "{shell}");
    }
    user.run("completions csh").fails(2, &["csh", "bash", "zsh"]);
    user.run("completions").fails(2, &["SHELL"]);
}
