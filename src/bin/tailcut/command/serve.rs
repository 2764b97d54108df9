//! `tailcut serve`.

use std::time::Duration;

use tailcut::internal::parse_time;

use super::{failure::Outcome, options::Options, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Exit when no process has used the folder for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_time)]
    idle: Duration,

    /// Delete the cache folder on exit
    #[arg(long, hide = true)]
    remove: bool,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let served = options.cache_builder().serve(arguments.idle, arguments.remove)?;
    if !served {
        output::note("the cache folder has an owner already, so there is nothing to do");
    }
    if options.json { output::json(&serde_json::json!({ "served": served })) } else { Ok(()) }
}
