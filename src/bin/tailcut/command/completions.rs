//! `tailcut completions`.

use clap::{Arg, Command, builder::PossibleValuesParser};
use clap_complete::Shell;

use super::{failure::Outcome, output};

/// These options have parsers of their own, so clap does not know what they take.
const CHOICES: [(&str, &str); 6] = [
    ("engine", "sled rocksdb"),
    (
        "format",
        "auto files webdataset tfrecord ffrecord arrow parquet mds jsonl csv text npy tokens zip",
    ),
    ("on-late", "wait swap replace"),
    ("partition", "node none"),
    ("refresh", "auto always never"),
    ("shuffle", "full blocks none"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(arguments: &Arguments, command: &Command) -> Outcome {
    let mut offered = offered(command).version(env!("CARGO_PKG_VERSION"));
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut offered, command.get_name(), &mut script);
    output::bytes(&script)
}

/// A copy without the hidden options, which the generator would offer too.
fn offered(command: &Command) -> Command {
    Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(command.get_arguments().filter(|arg| !arg.is_hide_set()).cloned().map(with_choices))
        .subcommands(command.get_subcommands().map(offered))
}

fn with_choices(arg: Arg) -> Arg {
    match CHOICES.iter().find(|(option, _)| arg.get_long() == Some(option)) {
        Some((_, choices)) => arg.value_parser(PossibleValuesParser::new(choices.split(' '))),
        None => arg,
    }
}
