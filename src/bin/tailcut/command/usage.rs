//! Reads the command line, and puts what is wrong with it in one line.

use std::{any::TypeId, error::Error as _, ffi::OsString, io::Write, path::PathBuf, str::FromStr};

use clap::{
    Arg, Command, Parser,
    builder::{PathBufValueParser, TypedValueParser},
    error::{ContextKind, ErrorKind},
};

use tailcut::internal::{local_path, parse_share, parse_size};

use super::{
    failure::{Failure, Outcome},
    unused_options,
};

pub fn parse<CommandLine: Parser>(
    args: impl IntoIterator<Item = OsString>,
) -> Outcome<CommandLine> {
    let mut command = adjust_all(CommandLine::command());
    let matches = command.try_get_matches_from_mut(args);
    if let Ok(matches) = &matches {
        unused_options::check(matches)?;
    }
    matches.and_then(|matches| CommandLine::from_arg_matches(&matches)).map_err(|error| {
        match error.kind() {
            ErrorKind::DisplayHelp
            | ErrorKind::DisplayVersion
            | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
                let _ = error.print();
                Failure::silent(if error.use_stderr() { 2 } else { 0 })
            }
            // With a variable set, clap does not see that there were no arguments.
            ErrorKind::MissingSubcommand => {
                let _ = write!(std::io::stderr(), "{}", command.render_help());
                Failure::silent(2)
            }
            _ => Failure::usage(explain(&error, &command)),
        }
    })
}

fn adjust_all(command: Command) -> Command {
    command.mut_args(with_parser).mut_args(adjust).mut_subcommands(adjust_all)
}

/// Sizes, shares, counts and paths are read the same way in every command.
fn with_parser(arg: Arg) -> Arg {
    let kind = arg.get_value_parser().type_id();
    match arg.get_value_names().and_then(<[_]>::first).map(|name| name.as_str()) {
        Some("SIZE") => arg.value_parser(parse_size),
        Some("SHARE") => arg.value_parser(parse_share),
        _ if kind == TypeId::of::<u64>() => arg.value_parser(whole_number::<u64>),
        _ if kind == TypeId::of::<usize>() => arg.value_parser(whole_number::<usize>),
        // A `PathBuf` must be on this machine, so a URL is refused.
        _ if kind == TypeId::of::<PathBuf>() => {
            arg.value_parser(PathBufValueParser::new().try_map(local_path))
        }
        _ => arg,
    }
}

fn whole_number<T: FromStr>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|_| {
        format!("\"{text}\" is not a whole number in range; write one like 0 or 256, in digits")
    })
}

fn adjust(arg: Arg) -> Arg {
    // Job scripts unset a variable by leaving it empty.
    let empty = arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    let arg = if empty { arg.env(None) } else { arg };

    // Or `--rank -1` would be reported as an unknown option.
    let takes_values = arg.get_action().takes_values();
    arg.allow_negative_numbers(takes_values).hide_env_values(true)
}

fn explain(error: &clap::Error, command: &Command) -> String {
    let context = |kind| error.get(kind).map(ToString::to_string);
    if let (Some(arg), Some(value), Some(cause)) =
        (context(ContextKind::InvalidArg), context(ContextKind::InvalidValue), error.source())
    {
        let option = arg.split(' ').next().unwrap_or_default();
        let variable = (command.get_arguments())
            .find(|arg| arg.get_long() == option.strip_prefix("--"))
            .and_then(Arg::get_env)
            .filter(|name| std::env::var_os(name).is_some_and(|set| set == *value));
        return format!("{}: {cause}", variable.and_then(|name| name.to_str()).unwrap_or(option));
    }
    let rendered = error.render().to_string();
    let paragraphs: Vec<String> = (rendered.trim_start_matches("error: ").split("\n\n"))
        .filter(|text| !text.starts_with("Usage:") && !text.starts_with("For more information"))
        .filter(|text| !text.trim_start().starts_with("tip: to pass"))
        .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ").replace("tip: ", ""))
        .collect();
    format!("{}; see --help", paragraphs.join("; "))
}
