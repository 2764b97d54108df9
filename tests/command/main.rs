//! The `tailcut` command, end to end.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod bottlenecks;
mod capacity;
mod checkpoint_costs;
#[cfg(target_os = "linux")]
mod checkpoint_crashes;
mod checkpoint_folders;
mod checkpoint_model;
mod checkpoint_retention;
mod checkpoint_uploads;
mod checkpoints;
mod clouds;
mod completions;
#[cfg(target_os = "linux")]
mod crash_points;
mod crashes;
mod demo;
mod docs;
mod epochs;
mod fetch;
mod freshness;
#[cfg(feature = "group")]
mod group;
#[cfg(feature = "group")]
mod group_faults;
mod hub;
mod indexing;
mod key_checks;
mod key_lists;
mod launchers;
mod ledger;
mod listings;
mod maintenance;
mod manifests;
#[cfg(feature = "prometheus")]
mod metrics;
mod mirrors;
mod nested_folders;
mod output;
mod partition;
mod report;
#[cfg(target_os = "linux")]
mod sick_machines;
mod spelling;
mod stalls;
mod stored;
mod stores;
mod urls;
mod user;
mod user_files;
mod warm_up;
