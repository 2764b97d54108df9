//! Which commands heed the shared options that pick data, so that none is ignored in silence.

use clap::{ArgMatches, parser::ValueSource};

use super::{
    failure::{Failure, Outcome},
    output,
};

/// These open a dataset, and heed every option.
const READERS: [&str; 5] = ["index", "ls", "warm", "get", "epoch"];

struct Shared {
    name: &'static str,
    /// The other commands that heed it.
    heeded_by: &'static [&'static str],
    /// Without it, a command would take more than was meant.
    narrows: bool,
    /// Values that ask for what a command does anyway.
    as_always: &'static [&'static str],
}

const fn shared(name: &'static str, heeded_by: &'static [&'static str]) -> Shared {
    Shared { name, heeded_by, narrows: false, as_always: &[] }
}

const SHARED: [Shared; 11] = [
    Shared { narrows: true, ..shared("include", &["demo", "mirror", "fetch"]) },
    Shared { narrows: true, ..shared("exclude", &["demo", "mirror"]) },
    Shared { narrows: true, as_always: &["all"], ..shared("split", &["demo"]) },
    Shared { narrows: true, ..shared("columns", &["demo"]) },
    Shared { as_always: &["auto", "files"], ..shared("format", &["demo"]) },
    Shared { as_always: &["auto", "always"], ..shared("refresh", &["demo", "fetch"]) },
    shared("dtype", &["demo"]),
    shared("sequence_length", &["demo"]),
    shared("mirror", &["demo", "fetch", "checkpoint get"]),
    shared("trust_mirror", &["demo", "fetch", "checkpoint get"]),
    shared("group", &["mirror", "fetch", "checkpoint get"]),
];

/// Refuses an option that would narrow what a command takes and cannot, and warns of one that has
/// no bearing. Variables are a whole job's, so they count only where data would be deleted.
pub fn check(matches: &ArgMatches) -> Outcome {
    let inner = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    let command = inner.map(|(name, _)| name).collect::<Vec<_>>().join(" ");
    if READERS.contains(&&*command) {
        return Ok(());
    }
    let mut idle = Vec::new();
    for option in SHARED.iter().filter(|option| !option.heeded_by.contains(&&*command)) {
        let given = match matches.value_source(option.name) {
            Some(ValueSource::CommandLine) => format!("--{}", option.name.replace('_', "-")),
            Some(ValueSource::EnvVariable) if option.narrows && command == "evict" => {
                format!("TAILCUT_{}", option.name.to_uppercase())
            }
            _ => continue,
        };
        let mut values = matches.get_raw(option.name).into_iter().flatten();
        if values.all(|value| option.as_always.iter().any(|same| value.eq_ignore_ascii_case(same)))
        {
            continue;
        }
        if option.narrows {
            return Err(Failure::wrong_call(format_args!(
                "\"tailcut {command}\" cannot take only a part, as {given} asks; leave that out to take all"
            )));
        }
        idle.push(given);
    }
    if !idle.is_empty() {
        output::warning(format_args!("\"tailcut {command}\" has no use for {}", idle.join(", ")));
    }
    Ok(())
}
