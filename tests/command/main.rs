//! The `tailcut` command, end to end.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod capacity;
#[cfg(target_os = "linux")]
mod checkpoint_crashes;
mod checkpoint_folders;
mod checkpoint_habits;
mod checkpoint_model;
mod checkpoint_uploads;
mod checkpoints;
mod completions;
mod crashes;
mod demo;
mod docs;
mod epochs;
mod fetch;
#[cfg(feature = "group")]
mod group;
#[cfg(feature = "group")]
mod group_faults;
mod key_checks;
mod key_lists;
mod launchers;
mod ledger;
mod listings;
#[cfg(feature = "prometheus")]
mod manifests;
mod metrics;
mod mirrors;
mod output;
mod own_files;
mod partition;
mod report;
mod spelling;
#[cfg(target_os = "linux")]
mod stepping;
mod stored;
mod stores;
mod todays_data;
mod upkeep;
mod urls;
mod user;
mod warm_up;
