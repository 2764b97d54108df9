//! `tailcut report`.

use std::path::PathBuf;

use tailcut::{Report, internal::is_ledger};

use super::{
    failure::{Failure, Outcome},
    options::Options,
    output,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The ranks' ledgers: files, folders of them, or a name with {rank} in it
    #[arg(required = true, value_name = "LEDGER")]
    ledgers: Vec<PathBuf>,
    /// Also write the report to this file, as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Which of the runs that wrote to the ledgers, from 1 [default: the latest]
    #[arg(long, value_name = "N")]
    run: Option<u64>,
}

pub fn run(Arguments { ledgers, html, run }: &Arguments, options: &Options) -> Outcome {
    // As after `--html ledgers/*`.
    if let Some(path) = html.as_ref().filter(|path| is_ledger(path)) {
        return Err(Failure::usage(format_args!(
            "{} is a ledger, which the page would replace; give --html another name",
            path.display()
        )));
    }
    let report = Report::read_run(ledgers, *run)?;
    if let Some(path) = html {
        let page = report.to_html();
        let start = page.find("<title>").map_or(&*page, |end| &page[..end]);
        output::check_is_ours(path, start, "--html")?;
        std::fs::write(path, &page).map_err(|cause| Failure::file("write", path, cause))?;
    }
    if options.json { output::json(&report) } else { output::print(report) }
}
