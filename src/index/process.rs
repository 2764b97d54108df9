//! What tells whether two processes belong to one start of a job.

use std::{
    collections::HashSet,
    env, fs,
    sync::Mutex,
    time::{Duration, SystemTime},
};

use super::recipe;
use crate::{
    policy::listing::{Member, Opening, Refresh},
    sys::{Lock, PerProcess},
};

/// What torchrun, Lightning, Slurm and MPI give all ranks of a job alike, and no job beside it.
const JOB: [&str; 8] = [
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
];
const RANK: [&str; 5] = ["RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];
/// Of the times in `/proc`, on every architecture that Rust builds for.
const TICK: Duration = Duration::from_millis(10);
const MAX_ASKED: u64 = 4096;

/// The time on a clock that the processes of a node share.
pub(super) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// This process opens the dataset of `recipe` now.
pub(super) fn opening(recipe: u64, refresh: Refresh) -> Opening {
    let called = now();
    let age = is_first(recipe).then(age).flatten();
    // An age may be a tick short, and ranks that were forked list within a tick.
    let started = age.and_then(|age| called.checked_sub(age + TICK));
    Opening { by: member(), refresh, called, started }
}

fn member() -> Member {
    fn values<const N: usize>(names: [&str; N]) -> Option<u64> {
        let values = names.map(|name| env::var(name).ok());
        values.iter().any(Option::is_some).then(|| recipe(&values.as_slice()))
    }
    // Containers that share a cache folder number their processes alike.
    let parent =
        || recipe(&(std::os::unix::process::parent_id(), fs::read_link("/proc/self/ns/pid").ok()));
    let rank = values(RANK);
    Member { job: rank.and(values(JOB)).unwrap_or_else(parent), rank }
}

/// How long this process has run. Only Linux says.
fn age() -> Option<Duration> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let ticks: u64 = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let uptime = Duration::try_from_secs_f64(uptime.split(' ').next()?.parse().ok()?).ok()?;
    uptime.checked_sub(Duration::try_from_secs_f64(ticks as f64 * TICK.as_secs_f64()).ok()?)
}

/// Whether this process has not asked about `recipe` before. It errs only towards no.
fn is_first(recipe: u64) -> bool {
    static ASKED: PerProcess<Mutex<HashSet<u64>>> = PerProcess::new();
    ASKED.get().locked().insert(recipe % MAX_ASKED)
}
