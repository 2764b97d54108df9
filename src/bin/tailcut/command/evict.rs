//! `tailcut evict`.

use std::ffi::OsString;

use serde_json::json;
use tailcut::internal::{one_line, printable};

use super::{failure::Outcome, options::Options, output, words};

#[derive(clap::Args)]
pub struct Arguments {
    /// The dataset or fetched URL, as it was opened or as "tailcut status" names it
    #[arg(required_unless_present_any = ["all", "cache_size"], conflicts_with = "all")]
    dataset: Option<OsString>,
    /// Remove every dataset, local value and fetched file; staged checkpoints stay
    #[arg(long)]
    all: bool,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let Some(cache) = options.existing_cache_on_disk()? else {
        return options.print(&json!({ "freed": 0 }), "the cache is empty already");
    };
    let before = cache.status()?;
    let freed = match &arguments.dataset {
        Some(dataset) => cache.evict(dataset)?,
        None if arguments.all => cache.evict_all()?,
        None => before.bytes.saturating_sub(options.cache_on_disk()?.status()?.bytes),
    };
    // Last, so that room is not made by evicting what was not named.
    if options.cache_size.is_some_and(|size| size > 0) {
        options.cache_on_disk()?;
    }
    if options.json {
        return output::json(&json!({ "freed": freed }));
    }
    let name = (arguments.dataset.as_ref()).map(|dataset| printable(&dataset.to_string_lossy()));
    let (after, size) = (cache.status()?, words::size(freed));
    let is_kept = |name: &str| {
        after.bundles.iter().any(|it| one_line(&it.name) == name.trim_end_matches('/'))
    };
    output::print(match (name, freed) {
        (None, _) if !arguments.all => {
            format!("the limit is {}, which freed {size}", words::size(after.capacity))
        }
        (None, 0) if !after.bundles.is_empty() => "nothing could be evicted".to_owned(),
        (None, _) if !after.bundles.is_empty() => {
            format!("evicted all that could be, which freed {size}")
        }
        (Some(name), 0) if is_kept(&name) => format!("{name} could not be evicted"),
        (None, 0) => "the cache is empty already".to_owned(),
        (Some(name), 0) => format!(
            "{name} is not cached as a dataset or a fetched file; \"tailcut status\" shows what is"
        ),
        (name, _) => {
            // What went may be more than was named: a shard's folder, or a manifest's store.
            let gone = before.datasets.iter().map(|old| &old.name);
            let gone: Vec<_> =
                gone.filter(|&old| after.datasets.iter().all(|it| it.name != *old)).collect();
            let name = name.map(|name| match gone[..] {
                [] => name,
                [only] => one_line(only),
                _ => format!("{} below {name}", words::count(gone.len() as u64, "dataset")),
            });
            let name = name.as_deref().unwrap_or("everything");
            format!("evicted {name}, which freed {size}")
        }
    })
}
