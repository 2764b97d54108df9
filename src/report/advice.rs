//! What to do about each bottleneck.

use crate::{
    format::stored::timings::Served,
    message::words::{count, time},
    policy::bottleneck::{Bottleneck, Symptoms},
};

impl Bottleneck {
    pub(super) fn headline(self) -> &'static str {
        match self {
            Self::Training => "The data kept up",
            Self::Start => "Held back by the start of each epoch",
            Self::Workers => "Held back by the loader's workers",
            Self::Disk => "Held back by reading the cache",
            Self::Concurrency => "Held back by its concurrency",
            Self::Throttled => "Held back by a store that throttles",
            Self::Store => "Held back by the store or the network",
            Self::LateSamples => "Held back by a few slow samples",
            Self::Window => "Held back by reading too little ahead",
        }
    }
}

/// The options to change, and why. A report is read apart from the job, so they are named as
/// keywords are. `reads_again` says that samples were fetched which the cache had no room for.
pub(super) fn of(
    symptoms: &Symptoms,
    last: &Served,
    reads_again: bool,
) -> (Vec<&'static str>, String) {
    let (cause, copies) = (
        symptoms.bottleneck(),
        "Run \"tailcut warm\" before the job, or give it a group or a mirror nearby.",
    );
    let (mut settings, mut advice) = match cause {
        Bottleneck::Training => (vec![], "The time went to the steps themselves.".to_owned()),
        Bottleneck::Start => {
            let workers = (last.sampler && symptoms.passes > 1).then_some("persistent_workers");
            let keep = workers.map_or("", |_| " Give the DataLoader persistent_workers=True.");
            (Vec::from_iter(workers), format!("First batches took {}.{keep} {copies}", time(symptoms.starting)))
        }
        Bottleneck::Workers => (
            vec!["num_workers"],
            "The samples were in the cache in time, and decoding them took too long. Raise the DataLoader's num_workers, or lighten the transform. If your class opens files that the sampler was not given, select them for it."
                .to_owned(),
        ),
        Bottleneck::Disk => (
            vec!["cache_dir"],
            "The store kept up, and the time went to reading and decoding what was cached. Put cache_dir on a faster disk."
                .to_owned(),
        ),
        Bottleneck::Concurrency => (
            vec!["concurrency"],
            format!(
                "Reads queued for {}, since concurrency allows {} at a time. Raise concurrency to {} or more.",
                time(symptoms.at_ceiling),
                count(last.concurrency, "read"),
                symptoms.enough(last.concurrency)
            ),
        ),
        Bottleneck::Throttled => (
            vec!["group", "mirror"],
            format!("It asked {} for fewer requests. {copies} Shards take fewer requests than files.", count(symptoms.throttled, "time")),
        ),
        Bottleneck::Store => (vec!["group", "mirror"], format!("More reads at a time brought no more bytes. {copies}")),
        Bottleneck::LateSamples => {
            let (usual, slowest) = (time(symptoms.usual_read), time(symptoms.slowest_read));
            let (settings, remedy) = match last.waits {
                true => (vec!["on_late", "lookahead"], "Set on_late to swap or replace if the order may change, or raise lookahead"),
                false => (vec!["max_replace", "window"], "Raise max_replace or window"),
            };
            (settings, format!("A read usually took {usual}, and the slowest {slowest}. {remedy}, and check the slowest objects."))
        }
        Bottleneck::Window => (
            vec!["window", "window_bytes", "lookahead"],
            "The store could have taken more reads than were asked of it. Raise window and window_bytes, or lookahead."
                .to_owned(),
        ),
    };
    if reads_again
        && !matches!(
            cause,
            Bottleneck::Training | Bottleneck::Start | Bottleneck::Workers | Bottleneck::Disk
        )
    {
        settings.push("cache_size");
        advice +=
            " The data does not fit the cache, so each epoch reads the store: raise cache_size.";
    }
    (settings, advice)
}
