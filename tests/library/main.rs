//! The crate's API, against a store in memory whose reads each test can hold back or break.

mod broken;
mod checkpoints;
mod epochs;
mod exact;
mod key_lists;
mod late;
mod lead;
mod ledger;
mod lumps;
mod mirrors;
mod partition;
mod report;
mod resume;
mod shards;
mod stage;
mod stored;
mod streams;
