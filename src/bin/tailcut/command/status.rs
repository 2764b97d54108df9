//! `tailcut status`.

use tailcut::internal::one_line;

use super::{
    failure::Outcome,
    options::Options,
    output,
    words::{count, number, size},
};

pub fn run(options: &Options) -> Outcome {
    let status = match options.existing_cache_on_disk()? {
        Some(cache) => cache.status()?,
        None => options.cache_builder().status_of_none()?,
    };
    if let Some(given) = options.cache_size.filter(|&given| given != status.capacity) {
        output::warning(format_args!(
            "status changes nothing; \"tailcut evict --cache-size\" would set the limit to {}",
            size(given)
        ));
    }
    if options.json {
        return output::json(&status);
    }
    let mut lines = vec![format!(
        "{}: {} of {} used, on {}",
        status.path.display(),
        size(status.bytes),
        size(status.capacity),
        status.engine
    )];
    if let Some(bytes @ 1..) = status.evicted_bytes {
        lines.push(format!("{} have been evicted for room", size(bytes)));
    }
    if let pending @ 1.. = status.bundles.iter().filter(|bundle| bundle.staged).count() as u64 {
        lines.push(format!("{} to be uploaded", count(pending, "checkpoint")));
    }
    if ![0, std::process::id()].contains(&status.owner) {
        lines.push(format!("process {} owns it", status.owner));
    }
    lines.push(match status.datasets.is_empty() {
        true => "no datasets are cached".to_owned(),
        false => format!(
            "{:>12}  {:>10}  {:>10}  {:>12}  dataset",
            "samples", "size", "evicted", "last used"
        ),
    });
    lines.extend(status.datasets.iter().map(|dataset| {
        let (samples, bytes) = (number(dataset.samples), size(dataset.bytes));
        let in_use = if dataset.in_use { " (in use)" } else { "" };
        let evicted = dataset.evicted_bytes.filter(|&bytes| bytes > 0).map_or("-".to_owned(), size);
        let used = dataset.last_used.map_or("-".to_owned(), ago);
        format!("{samples:>12}  {bytes:>10}  {evicted:>10}  {used:>12}  {}{in_use}", dataset.name)
    }));
    if !status.bundles.is_empty() {
        lines.push(format!("{:>12}  {:>10}  files", "state", "size"));
    }
    lines.extend(status.bundles.iter().map(|bundle| {
        let state = match (bundle.staged, bundle.in_use) {
            (true, _) => "staged",
            (false, true) => "in use",
            (false, false) => "cached",
        };
        format!("{state:>12}  {:>10}  {}", size(bundle.bytes), bundle.name)
    }));
    lines.iter().try_for_each(|line| output::print(one_line(line)))
}

/// For a time in seconds since 1970.
fn ago(time: u64) -> String {
    let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    match now.saturating_sub(time) {
        0..60 => "just now".to_owned(),
        seconds @ 60..7200 => format!("{} min ago", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} days ago", seconds / 86_400),
    }
}
