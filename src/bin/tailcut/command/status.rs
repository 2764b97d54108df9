//! `tailcut status`.

use tailcut::internal::one_line;

use super::{
    failure::Outcome,
    options::Options,
    output,
    words::{number, size},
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
    if ![0, std::process::id()].contains(&status.owner) {
        lines.push(format!("process {} owns it", status.owner));
    }
    lines.push(match status.datasets.is_empty() {
        true => "no datasets are cached".to_owned(),
        false => format!("{:>12}  {:>10}  dataset", "samples", "size"),
    });
    lines.extend(status.datasets.iter().map(|dataset| {
        let (samples, bytes) = (number(dataset.samples), size(dataset.bytes));
        let in_use = if dataset.in_use { " (in use)" } else { "" };
        format!("{samples:>12}  {bytes:>10}  {}{in_use}", dataset.name)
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
