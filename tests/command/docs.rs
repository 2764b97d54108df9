//! The manual against the program.

use std::{fs, path::Path};

use crate::user::{User, walk};

/// The help of `command` and of every command below it, each with its name.
fn helps(user: &User, command: &str) -> Vec<(String, String)> {
    let help = user.run(&format!("{command} --help")).succeeds().stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let mut below: Vec<_> = (listed.take_while(|line| !line.is_empty()))
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .flat_map(|name| helps(user, &format!("{command} {name}")))
        .collect();
    below.push((command.trim().to_owned(), help));
    below
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
}

#[test]
fn the_reference_names_every_command_and_option() {
    let reference = include_str!("../../docs/commands.md");
    let helps = helps(&User::new(), "");
    assert!(helps.iter().any(|(command, _)| command == "checkpoint put"));
    for (command, help) in &helps {
        let options = words(help).filter(|w| w.starts_with("--") || w.starts_with("TAILCUT_"));
        for name in options.chain(command.split_whitespace()) {
            assert!(words(reference).any(|word| word == name), "{name} of {command}");
        }
    }
}

#[test]
fn troubleshooting_quotes_real_messages() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let source: String = (["src", "python/tailcut"].iter())
        .flat_map(|folder| walk(&root.join(folder)))
        .filter(|path| path.extension().is_some_and(|ending| ending == "rs" || ending == "py"))
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    let source =
        source.split("\\\n").map(str::trim_start).collect::<String>().replace("\\\"", "\"");
    let quotes: Vec<_> = (include_str!("../../docs/troubleshooting.md").lines())
        .filter_map(|row| row.strip_prefix("| “")?.split(" | ").next())
        .flat_map(|cell| cell.split('“').filter_map(|quote| quote.split('”').next()))
        .collect();
    assert!(quotes.len() > 20, "{quotes:?}");
    for part in quotes.iter().flat_map(|quote| quote.split('…')) {
        assert!(source.contains(part.trim()), "no message has {part:?}");
    }
}
