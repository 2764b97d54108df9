//! `tailcut fetch`.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    time::{Duration, Instant},
};

use tailcut::{
    FetchOptions,
    internal::{one_line, parse_time},
};

use super::{
    failure::Outcome,
    options::{Given, Options},
    output, words,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A file or a folder: a path or a file://, s3://, gs://, az://, hf:// or http(s):// URL
    url: OsString,
    /// Read the files into the page cache too
    #[arg(long)]
    preload: bool,
    /// How long the copy is safe from being evicted for room, once this command has ended
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_time)]
    keep_for: Duration,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let cache = options.cache_on_disk()?;
    let (began, bar) = (Instant::now(), output::bar_of_bytes("fetching"));
    let shown = bar.downgrade();
    let how = (options.include.iter())
        .fold(FetchOptions::default(), |how, glob| how.include(glob))
        .given(options.refresh, FetchOptions::refresh)
        .preload(arguments.preload)
        .keep_for(arguments.keep_for)
        .on_progress(move |done, total| {
            if let Some(bar) = shown.upgrade() {
                bar.set_length(total);
                bar.set_position(done);
            }
        });
    let how = options.mirrors().fold(how, FetchOptions::mirror);
    let fetched = cache.fetch_with(&arguments.url, how)?;
    let seconds = began.elapsed().as_secs_f64();
    drop(bar);
    if options.json {
        return output::json(&serde_json::json!({
            "path": fetched.path().to_string_lossy(),
            "files": fetched.files(),
            "bytes": fetched.bytes(),
            "downloaded": fetched.downloaded(),
            "group_bytes": fetched.group_bytes(),
            "kept_seconds": arguments.keep_for.as_secs_f64(),
            "seconds": seconds,
        }));
    }
    if fetched.downloaded() > 0 {
        output::note(format_args!(
            "downloaded {} in {}; the copy is safe from eviction for {}",
            words::size(fetched.downloaded()),
            words::time(seconds),
            words::setting(arguments.keep_for)
        ));
    }
    // A path that is not UTF-8 is printed exactly, unless it could drive a terminal.
    match fetched.path().to_string_lossy() {
        text if text.contains(char::is_control) => output::print(one_line(&text)),
        _ => output::bytes(&[fetched.path().as_os_str().as_bytes(), b"\n"].concat()),
    }
}
