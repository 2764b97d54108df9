//! Which commands use the shared options that pick data, so that none is ignored in silence.

use clap::{ArgMatches, parser::ValueSource};

use super::{
    failure::{Failure, Outcome},
    output,
};

/// These open a dataset, and use every option.
const READERS: [&str; 5] = ["index", "ls", "warm", "get", "epoch"];

struct DataOption {
    name: &'static str,
    /// The other commands that use it.
    used_by: &'static [&'static str],
    /// Without it, a command would take more than was meant.
    narrows: bool,
    /// Values that ask for what a command does anyway.
    defaults: &'static [&'static str],
}

const fn option(name: &'static str, used_by: &'static [&'static str]) -> DataOption {
    DataOption { name, used_by, narrows: false, defaults: &[] }
}

const DATA_OPTIONS: [DataOption; 12] = [
    DataOption { narrows: true, ..option("include", &["demo", "mirror", "fetch"]) },
    DataOption { narrows: true, ..option("exclude", &["demo", "mirror"]) },
    DataOption { narrows: true, defaults: &["all"], ..option("split", &["demo"]) },
    DataOption { narrows: true, ..option("columns", &["demo"]) },
    DataOption { defaults: &["auto", "files"], ..option("format", &["demo"]) },
    DataOption { defaults: &["auto", "always"], ..option("refresh", &["demo", "fetch"]) },
    option("dtype", &["demo"]),
    option("sequence_length", &["demo"]),
    option("stride", &["demo"]),
    option("mirror", &["demo", "fetch", "checkpoint get"]),
    option("trust_mirror", &["demo", "fetch", "checkpoint get"]),
    option("group", &["mirror", "fetch", "checkpoint get"]),
];

/// Refuses an option that would narrow what a command takes and cannot, and warns of one that has
/// no bearing. Variables are a whole job's, so they count only where data would be deleted.
pub fn check(matches: &ArgMatches) -> Outcome {
    let inner = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    let command = inner.map(|(name, _)| name).collect::<Vec<_>>().join(" ");
    if READERS.contains(&&*command) {
        return Ok(());
    }
    let mut unused = Vec::new();
    for option in DATA_OPTIONS.iter().filter(|option| !option.used_by.contains(&&*command)) {
        let given = match matches.value_source(option.name) {
            Some(ValueSource::CommandLine) => format!("--{}", option.name.replace('_', "-")),
            Some(ValueSource::EnvVariable) if option.narrows && command == "evict" => {
                format!("TAILCUT_{}", option.name.to_uppercase())
            }
            _ => continue,
        };
        let mut values = matches.get_raw(option.name).into_iter().flatten();
        if values.all(|value| option.defaults.iter().any(|same| value.eq_ignore_ascii_case(same))) {
            continue;
        }
        if option.narrows {
            return Err(Failure::usage(format_args!(
                "\"tailcut {command}\" cannot take only a part, as {given} asks; leave that out to take all"
            )));
        }
        unused.push(given);
    }
    if !unused.is_empty() {
        output::warning(format_args!("\"tailcut {command}\" has no use for {}", unused.join(", ")));
    }
    Ok(())
}
