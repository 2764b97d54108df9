//! Counters, histograms and gauges, for whichever recorder of the `metrics` crate is installed. Without
//! one, each costs a load and a call that does nothing. `docs/metrics.md` lists them.

use std::time::Duration;

use metrics::{Key, Level, Metadata, with_recorder};

static METADATA: Metadata<'static> = Metadata::new("tailcut", Level::INFO, None);

/// A count that only grows.
pub(crate) struct Counter(Key);

/// A histogram of times, in seconds.
pub(crate) struct Times(Key);

/// A time that rises and falls, in seconds.
pub(crate) struct Gauge(Key);

impl Gauge {
    pub fn set(&self, time: Duration) {
        with_recorder(|recorder| recorder.register_gauge(&self.0, &METADATA)).set(time);
    }
}

impl Counter {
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
        times { $($times:ident $times_name:literal $times_help:literal)* }
        gauges { $($gauge:ident $gauge_name:literal $gauge_help:literal)* }
    ) => {
        $(pub(crate) static $counter: Counter = Counter(Key::from_static_name($counter_name));)*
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
            $(metrics::describe_histogram!($times_name, metrics::Unit::Seconds, $times_help);)*
            $(metrics::describe_gauge!($gauge_name, metrics::Unit::Seconds, $gauge_help);)*
        }

        #[cfg(test)]
        const NAMES: &[&str] = &[$($counter_name,)* $($times_name,)* $($gauge_name,)*];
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
    times {
        READ "tailcut_store_read_seconds" "A read of a store, with its hedges and retries"
        WAIT "tailcut_step_wait_seconds" "A step's wait for its batch"
        STEP "tailcut_step_seconds" "A whole step, from asking for its batch to asking for the next"
        COMPUTE "tailcut_step_compute_seconds" "The compute that was marked in a step"
    }
    gauges {
        LEAD "tailcut_lead_seconds" "How long training could go on without its store"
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
