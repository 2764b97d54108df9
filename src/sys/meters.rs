//! Counters, histograms and gauges, for whichever recorder of the `metrics` crate is installed. Without
//! one, each costs a load and a call that does nothing. `docs/metrics.md` lists them.

use std::{
    sync::{Mutex, Weak},
    time::Duration,
};

use metrics::{Key, Label, Level, Metadata, with_recorder};

use super::{Lock, PerProcess};

static METADATA: Metadata<'static> = Metadata::new("tailcut", Level::INFO, None);
static WATCHED: PerProcess<Mutex<Vec<Weak<dyn Metered>>>> = PerProcess::new();

/// A count that only grows.
pub(crate) struct Counter(Key);

/// A histogram of times, in seconds.
pub(crate) struct Times(Key);

/// A value that rises and falls.
pub(crate) struct Gauge(Key);

/// Something whose gauges take work to read, and so are set only when they are asked for.
pub(crate) trait Metered: Send + Sync {
    /// This may block.
    fn refresh(&self);
}

pub(crate) fn watch(metered: Weak<dyn Metered>) {
    let mut watched = WATCHED.get().locked();
    watched.retain(|it| it.strong_count() > 0);
    watched.push(metered);
}

/// Sets the gauges of every open cache and store of checkpoints. This blocks.
///
/// [`serve_metrics`](crate::serve_metrics) does it for each scrape. Call it only with a recorder of
/// your own, before that exports.
pub fn refresh_metrics() {
    let watched = WATCHED.get().locked().clone();
    watched.iter().filter_map(Weak::upgrade).for_each(|metered| metered.refresh());
}

fn labelled(key: &Key, labels: &[(&'static str, &str)]) -> Key {
    key.with_extra_labels(
        labels.iter().map(|&(name, value)| Label::new(name, value.to_owned())).collect(),
    )
}

impl Gauge {
    pub fn with(&self, labels: &[(&'static str, &str)]) -> Self {
        Self(labelled(&self.0, labels))
    }

    pub fn set(&self, value: impl metrics::IntoF64) {
        self.handle().set(value);
    }

    /// Of the recorder that is installed now.
    pub fn handle(&self) -> metrics::Gauge {
        with_recorder(|recorder| recorder.register_gauge(&self.0, &METADATA))
    }
}

impl Counter {
    pub fn with(&self, labels: &[(&'static str, &str)]) -> Self {
        Self(labelled(&self.0, labels))
    }

    /// For a count that is kept elsewhere.
    pub fn absolute(&self, count: u64) {
        with_recorder(|recorder| recorder.register_counter(&self.0, &METADATA)).absolute(count);
    }

    pub fn add(&self, count: u64) {
        if count > 0 {
            with_recorder(|recorder| recorder.register_counter(&self.0, &METADATA))
                .increment(count);
        }
    }
}

impl Times {
    pub fn record(&self, time: Duration) {
        with_recorder(|recorder| recorder.register_histogram(&self.0, &METADATA)).record(time);
    }
}

macro_rules! meters {
    (
        counters { $($counter:ident $counter_name:literal $counter_help:literal)* }
        labelled_counters { $($labelled:ident $labelled_name:literal $labelled_help:literal)* }
        times { $($times:ident $times_name:literal $times_help:literal)* }
        gauges { $($gauge:ident $gauge_name:literal $gauge_help:literal)* }
    ) => {
        $(pub(crate) static $counter: Counter = Counter(Key::from_static_name($counter_name));)*
        $(pub(crate) static $labelled: Counter = Counter(Key::from_static_name($labelled_name));)*
        $(pub(crate) static $times: Times = Times(Key::from_static_name($times_name));)*
        $(pub(crate) static $gauge: Gauge = Gauge(Key::from_static_name($gauge_name));)*

        /// Tells the installed recorder what each metric means. Counters start at zero, or the
        /// first event of each would be missing from its rate.
        pub(crate) fn describe() {
            $(
                metrics::describe_counter!($counter_name, $counter_help);
                with_recorder(|recorder| recorder.register_counter(&$counter.0, &METADATA))
                    .increment(0);
            )*
            $(metrics::describe_counter!($labelled_name, $labelled_help);)*
            $(metrics::describe_histogram!($times_name, metrics::Unit::Seconds, $times_help);)*
            $(metrics::describe_gauge!($gauge_name, $gauge_help);)*
        }

        #[cfg(test)]
        const NAMES: &[&str] = &[$($counter_name,)* $($labelled_name,)* $($times_name,)* $($gauge_name,)*];
    };
}

meters! {
    counters {
        DISK_READS "tailcut_disk_reads_total" "Samples read from the local tier"
        DISK_BYTES "tailcut_disk_read_bytes_total" "Their bytes"
        DAMAGED "tailcut_disk_damaged_total" "Cached samples that failed their check"
        STORE_READS "tailcut_store_reads_total" "Reads that a store answered"
        STORE_BYTES "tailcut_store_read_bytes_total" "Their bytes"
        STORE_FAILURES "tailcut_store_failures_total" "Reads that failed or timed out for good"
        RETRIES "tailcut_store_retries_total" "Requests sent again after an error or a silence"
        HEDGES "tailcut_hedges_total" "Extra requests for slow reads"
        HEDGES_WON "tailcut_hedges_won_total" "Reads that a hedge answered first"
        GROUP_HITS "tailcut_group_hits_total" "Reads that the group answered whole"
        GROUP_BYTES "tailcut_group_hit_bytes_total" "Their bytes"
        GROUP_MISSES "tailcut_group_misses_total" "Reads that asked the group and needed the store"
        GROUP_SLOW "tailcut_group_slow_total" "Misses that the store answered before the group did"
        GROUP_RESTS "tailcut_group_rests_total" "Times that the group was set aside as unusable"
        MIRROR_READS "tailcut_mirror_reads_total" "Reads of a store that a mirror answered"
        MIRROR_ERRORS "tailcut_mirror_errors_total" "Requests to a mirror that failed"
        STAGED "tailcut_checkpoints_staged_total" "Checkpoints that this process staged"
        COMMITTED "tailcut_checkpoints_committed_total" "Uploads that ended with a commit"
        SAMPLES "tailcut_samples_total" "Samples that loaders served"
        SAMPLE_BYTES "tailcut_sample_bytes_total" "Their bytes"
        HITS "tailcut_hits_total" "Samples served that were resident before the store was asked"
        SWAPPED "tailcut_swapped_total" "Late samples that were served out of order"
        REPLACED "tailcut_replaced_total" "Late samples that another stood in for"
    }
    labelled_counters {
        EVICTED "tailcut_cache_evicted_bytes_total" "Bytes that the cache folder has evicted for room"
        DATASET_EVICTED "tailcut_dataset_evicted_bytes_total" "Those of one dataset"
        DATASET_SAMPLES "tailcut_dataset_samples_total" "Samples of one dataset that loaders served"
        DATASET_HITS "tailcut_dataset_hits_total" "Those that were resident"
        DATASET_READS "tailcut_dataset_store_reads_total" "Reads that one dataset's store answered"
        DATASET_READ_BYTES "tailcut_dataset_store_read_bytes_total" "Their bytes"
    }
    times {
        READ "tailcut_store_read_seconds" "A read of a store, with its hedges and retries"
        WAIT "tailcut_step_wait_seconds" "A step's wait for its batch"
        STEP "tailcut_step_seconds" "A whole step, from asking for its batch to asking for the next"
        COMPUTE "tailcut_step_compute_seconds" "The compute that was marked in a step"
    }
    gauges {
        LEAD "tailcut_lead_seconds" "How long training could go on without its store"
        IN_FLIGHT "tailcut_reads_in_flight" "Reads of a store that have been sent and have not ended"
        CACHE_BYTES "tailcut_cache_bytes" "What the cache folder holds"
        CAPACITY "tailcut_cache_capacity_bytes" "What it may hold"
        DATASET_BYTES "tailcut_dataset_cache_bytes" "What it holds of one dataset"
        LAST_USED "tailcut_dataset_last_used_seconds" "When that was last read, since 1970"
        PENDING "tailcut_checkpoints_pending" "Staged checkpoints that this process has yet to upload"
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_metric_is_documented() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/metrics.md");
        let page = std::fs::read_to_string(page).unwrap();
        for name in super::NAMES {
            assert!(page.contains(&format!("`{name}`")), "{name}");
        }
    }
}
