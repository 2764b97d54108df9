//! The command line: one file a subcommand, which parses, calls the library and prints.
//!
//! The Python package includes this module as it is. So nothing here names its place in a crate,
//! ends the process or asks which program is running.

mod accelerator;
mod checkpoint;
mod completions;
mod demo;
mod epoch;
mod epoch_files;
mod evict;
mod failure;
mod fetch;
mod get;
mod index;
mod job;
mod ls;
mod mirror;
pub(crate) mod options;
pub(crate) mod output;
mod recognised;
mod report;
mod serve;
mod status;
mod unused_options;
mod usage;
mod verify;
mod warm;
mod words;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use tailcut::internal::Caller;

use self::{failure::Outcome, options::Options};

/// Keeps training fed while shared storage stalls.
#[derive(Parser)]
#[command(name = "tailcut", bin_name = "tailcut", version, max_term_width = 100)]
#[command(after_help = "Sizes read as 500GiB or 1.5TB, times as 250ms, shares as 0.01% or 0.0001.")]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run the same epoch with and without tailcut, under injected stalls
    Demo(demo::Arguments),
    /// List a dataset once and write a manifest, which opens without a listing
    Index(index::Arguments),
    /// Print a dataset's keys, one a line, in index order
    Ls(options::Samples),
    /// Read a dataset into the cache, going on where an earlier run stopped
    Warm(warm::Arguments),
    /// Write one sample's bytes to standard output
    Get(get::Arguments),
    /// Serve epochs to a simulated accelerator, and report how busy it was kept
    Epoch(Box<epoch::Arguments>),
    /// Copy a dataset's missing and changed objects to another store, for --mirror
    Mirror(mirror::Arguments),
    /// Bring a model's file or folder to the local disk, and print its path
    Fetch(fetch::Arguments),
    /// Find the stragglers and the time lost in a job's ledgers
    Report(report::Arguments),
    /// Show what the cache folder holds
    Status,
    /// Check every cached record and file, and evict what is damaged
    Verify(verify::Arguments),
    /// Remove a dataset, fetched files, everything, or what exceeds --cache-size, from the cache
    Evict(evict::Arguments),
    /// Own the cache folder for other processes, until they have all gone
    Serve(serve::Arguments),
    /// Save, load and list checkpoints, which are whole or absent
    Checkpoint(checkpoint::Arguments),
    /// Print a script that completes commands and options in a shell
    Completions(completions::Arguments),
}

/// Runs a command line, whose first word is the program's name, and returns its exit status.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    Caller::Command.address();
    output::on_warning(output::show_or_hold);
    // The usual soft limit of 1,024 would lower the ceiling on reads in flight.
    let _ = rlimit::increase_nofile_limit(65_536);
    let Err(failure) = usage::parse(args).and_then(dispatch) else { return 0 };
    failure.message.iter().for_each(output::error);
    failure.status
}

fn dispatch(CommandLine { command, options }: CommandLine) -> Outcome {
    // A server inherits the variables of the rank that starts it, and must not take a rank's port.
    if !matches!(command, Command::Serve(_) | Command::Report(_) | Command::Completions(_)) {
        options.serve_metrics()?;
    }
    match command {
        Command::Demo(arguments) => demo::run(&arguments, &options),
        Command::Index(arguments) => index::run(&arguments, &options),
        Command::Ls(samples) => ls::run(&samples, &options),
        Command::Warm(arguments) => warm::run(&arguments, &options),
        Command::Get(arguments) => get::run(&arguments, &options),
        Command::Epoch(arguments) => epoch::run(&arguments, &options),
        Command::Mirror(arguments) => mirror::run(&arguments, &options),
        Command::Fetch(arguments) => fetch::run(&arguments, &options),
        Command::Report(arguments) => report::run(&arguments, &options),
        Command::Status => status::run(&options),
        Command::Verify(arguments) => verify::run(&arguments, &options),
        Command::Evict(arguments) => evict::run(&arguments, &options),
        Command::Serve(arguments) => serve::run(&arguments, &options),
        Command::Checkpoint(arguments) => checkpoint::run(&arguments, &options),
        Command::Completions(arguments) => completions::run(&arguments, &CommandLine::command()),
    }
}
