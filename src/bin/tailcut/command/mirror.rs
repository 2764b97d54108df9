//! `tailcut mirror`.

use std::time::Instant;

use tailcut::{Mirror, Mirrored};

use super::{
    failure::{Failure, Outcome},
    options::{Options, Samples},
    output,
    words::{self, count, number, size},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    samples: Samples,
    /// The folder or prefix that takes the copy, with settings as for --mirror
    store: String,
    /// Delete what earlier runs copied and DATASET no longer has
    #[arg(long)]
    delete: bool,
    /// Replace what STORE holds under the dataset's keys although tailcut did not put it there
    #[arg(long)]
    overwrite: bool,
}

#[derive(serde::Serialize)]
struct MirrorReport<'a> {
    dataset: &'a str,
    #[serde(flatten)]
    mirrored: &'a Mirrored,
    seconds: f64,
    errors: Vec<String>,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let data = options.objects(&arguments.samples)?;
    let (began, bar) = (Instant::now(), output::bar("mirroring", data.objects(), "objects"));
    let progress = move |so_far: &Mirrored| {
        bar.set_length(so_far.objects - so_far.unchanged);
        bar.set_position(so_far.copied + so_far.failed);
        bar.set_message(format!("mirroring, {} sent", size(so_far.bytes)));
    };
    let refresh = data.mirror_to(Mirror::new(&arguments.store)).delete(arguments.delete);
    let mirrored = refresh.overwrite(arguments.overwrite).on_progress(progress).run()?;
    let report = MirrorReport {
        dataset: data.name(),
        mirrored: &mirrored,
        seconds: began.elapsed().as_secs_f64(),
        errors: mirrored.errors.iter().map(ToString::to_string).collect(),
    };
    let Mirrored { objects, unchanged, copied, bytes, deleted, failed, .. } = mirrored;
    let summary = format!(
        "{}: copied {} of {} ({}) in {}{}",
        mirrored.mirror,
        number(copied),
        count(objects, "object"),
        size(bytes),
        words::time(report.seconds),
        words::any_of(&[(unchanged, "unchanged"), (deleted, "deleted"), (failed, "failed")])
    );
    let printed = options.print(&report, &summary);
    if failed == 0 {
        return printed;
    }
    report.errors.iter().for_each(output::error);
    Err(Failure::new(format_args!(
        "the mirror lacks {}; put that right and run this again, which copies only what is missing",
        count(failed, "object")
    )))
}
