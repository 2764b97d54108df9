//! `tailcut index`.

use std::path::PathBuf;

use serde_json::json;
use tailcut::Refresh;

use super::{
    failure::{Failure, Outcome},
    options::{Options, Samples},
    output, recognised, words,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    samples: Samples,
    /// The manifest file to write
    #[arg(short, long, value_name = "MANIFEST")]
    output: PathBuf,
}

pub fn run(Arguments { samples, output: path }: &Arguments, options: &Options) -> Outcome {
    // A listing can take minutes, so this slip is caught before it.
    let name = path.to_string_lossy();
    if path.parent().is_some_and(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        return Err(Failure::file("write", path, "its folder does not exist; make it first"));
    }

    let cache = options.cache()?;
    let data =
        options.open(cache.dataset(&samples.dataset), samples.read_keys()?, Refresh::Always)?;
    recognised::choice(&data, options.format()).iter().for_each(output::note);
    data.save_manifest(path)?;
    let bytes = data.total_size();
    let json = json!({
            "dataset": data.name(),
            "manifest": name,
            "samples": data.len(),
            "bytes": bytes,
            "format": data.format(),
            "objects": data.objects(),
            "left_out": data.left_out(),
            "fingerprint": data.fingerprint()});
    let summary = format!(
        "indexed {}{} of {} into {name}{}",
        words::count(data.len(), "sample"),
        bytes.map(|bytes| format!(" ({})", words::size(bytes))).unwrap_or_default(),
        data.name(),
        recognised::litter(&data).map(|text| format!("; {text}")).unwrap_or_default()
    );
    options.print(&json, &summary)
}
