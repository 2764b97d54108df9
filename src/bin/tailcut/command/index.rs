//! `tailcut index`.

use std::{ffi::OsString, path::Path};

use serde_json::json;
use tailcut::{
    Refresh,
    internal::{self, is_url, local_path, without_secrets},
};

use super::{
    failure::{Failure, Outcome},
    job::Ranks,
    options::{Options, Samples},
    output, recognised, words,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    samples: Samples,
    /// The manifest to write: a file, or an s3://, gs:// or az:// URL
    #[arg(short, long, value_name = "MANIFEST")]
    output: OsString,
    #[command(flatten)]
    ranks: Ranks,
}

pub fn run(Arguments { samples, output: target, ranks }: &Arguments, options: &Options) -> Outcome {
    let is_remote = target.to_str().is_some_and(|it| is_url(it) && !it.starts_with("file:"));
    let path = &if is_remote { target.into() } else { local_path(target)? };
    // A listing can take minutes, so these slips are caught before it.
    let name = without_secrets(&path.to_string_lossy());
    let is_absent = |folder: &Path| !folder.as_os_str().is_empty() && !folder.is_dir();
    if !is_remote && path.parent().is_some_and(is_absent) {
        return Err(Failure::file("write", path, "its folder does not exist; make it first"));
    }

    let cache = options.cache()?;
    let (keys, place) = (samples.read_keys()?, ranks.for_indexing()?);
    let data = internal::index(&cache, (samples.dataset.as_ref(), path), place, |builder| {
        options.open(builder, keys, Refresh::Always)
    })?;
    recognised::choice(&data, options.format()).iter().for_each(output::note);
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
