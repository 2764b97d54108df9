//! `tailcut evict`.

use std::ffi::OsString;

use tailcut::internal::one_line;

use super::{failure::Outcome, options::Options, output, words};

#[derive(clap::Args)]
pub struct Arguments {
    /// The dataset or fetched URL, as it was opened or as "tailcut status" names it
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    dataset: Option<OsString>,
    /// Remove every dataset, local value and fetched file; staged checkpoints stay
    #[arg(long)]
    all: bool,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let cache = options.cache_on_disk()?;
    let before = cache.status()?.datasets;
    let freed = match &arguments.dataset {
        Some(dataset) => cache.evict(dataset)?,
        None => cache.evict_all()?,
    };
    if options.json {
        return output::json(&serde_json::json!({ "freed": freed }));
    }
    let name = (arguments.dataset.as_ref())
        .map(|dataset| one_line(&words::without_secrets(&dataset.to_string_lossy())));
    let after = cache.status()?;
    output::print(match (name, freed) {
        (None, 0) if !after.bundles.is_empty() => "nothing could be evicted".to_owned(),
        (None, _) if !after.bundles.is_empty() => {
            format!("evicted all that could be, which freed {}", words::size(freed))
        }
        (Some(name), 0)
            if after
                .bundles
                .iter()
                .any(|kept| one_line(&kept.name) == name.trim_end_matches('/')) =>
        {
            format!("{name} could not be evicted")
        }
        (None, 0) => "the cache is empty already".to_owned(),
        (Some(name), 0) => format!("{name} is not cached; \"tailcut status\" shows what is"),
        (name, _) => {
            // What went may be more than was named: a shard's folder, or a manifest's store.
            let after = after.datasets;
            let gone = before.iter().find(|old| after.iter().all(|new| new.name != old.name));
            let name = name.map(|name| gone.map_or(name, |gone| one_line(&gone.name)));
            let name = name.as_deref().unwrap_or("everything");
            format!("evicted {name}, which freed {}", words::size(freed))
        }
    })
}
