//! What a job's launcher says of this process.

use std::io::{IsTerminal, stderr, stdin};

use crate::{Error, Result, message::spelling::option};

/// Slurm numbers a batch script, and the shell of `salloc`, above this.
const LAST_SLURM_STEP: u64 = 0xffff_fff0;

/// The names of a launcher's variables.
struct Launcher {
    rank: &'static str,
    world_size: &'static str,
    local_rank: &'static str,
    ranks_per_node: &'static str,
    /// Where each node is told only its own count of ranks, and this shows that they differ.
    nodes: Option<&'static str>,
}

const SLURM_RANK: &str = "SLURM_PROCID";
const SLURM_STEP: Launcher = Launcher {
    rank: SLURM_RANK,
    world_size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    ranks_per_node: "SLURM_STEP_TASKS_PER_NODE",
    nodes: None,
};

/// Innermost first, since torchrun and mpirun may themselves be started by Slurm.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        rank: "RANK",
        world_size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        ranks_per_node: "LOCAL_WORLD_SIZE",
        nodes: Some("GROUP_WORLD_SIZE"),
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        ranks_per_node: "OMPI_COMM_WORLD_LOCAL_SIZE",
        nodes: None,
    },
    Launcher {
        rank: "PMI_RANK",
        world_size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        ranks_per_node: "MPI_LOCALNRANKS",
        nodes: None,
    },
    SLURM_STEP,
    Launcher { world_size: "SLURM_NTASKS", ranks_per_node: "SLURM_TASKS_PER_NODE", ..SLURM_STEP },
];

/// The rank and world size that torchrun, MPI or Slurm gave this process, if one did.
///
/// Under Slurm only a job step, which `srun` starts, has ranks. A batch script is one process,
/// however many tasks its allocation has room for.
pub fn rank_from_env() -> Result<Option<(u64, u64)>> {
    for launcher in &LAUNCHERS {
        let Some((rank, world_size)) = launcher.shard()? else { continue };
        // `srun --pty bash` gives its terminal to task 0, and the other tasks' shells end at once.
        let has_terminal = || stdin().is_terminal() || stderr().is_terminal();
        let first_task = launcher.rank == SLURM_RANK && rank == 0 && world_size > 1;
        if first_task && text("SLURM_PTY_PORT").is_some() && has_terminal() {
            return Err(Error::invalid(format_args!(
                "this is the terminal of \"srun --pty\" with {world_size} tasks, and the others may not be running this program; set RANK=0 and WORLD_SIZE=1 to read all of the data, or start it with a plain srun"
            )));
        }
        return Ok(Some((rank, world_size)));
    }
    match number(SLURM_RANK)? {
        Some(rank @ 1..) => Err(Error::invalid(format_args!(
            "{SLURM_RANK} is {rank}, but no variable says how many tasks its step has; pass SLURM_STEP_NUM_TASKS on, or set RANK and WORLD_SIZE"
        ))),
        _ => Ok(None),
    }
}

/// How many ranks each node has, if a launcher started a job of this size and says so.
pub(crate) fn ranks_per_node(rank: u64, world_size: u64) -> Result<Option<u64>> {
    for launcher in &LAUNCHERS {
        let name = launcher.ranks_per_node;
        let Some(counts) = text(name) else { continue };
        // Chosen by what every rank sees alike, or they would disagree on the order.
        let Some((launched, _)) = launcher.shard()?.filter(|shard| shard.1 == world_size) else {
            continue;
        };
        let refuse = |why: &str| {
            Error::invalid(format_args!(
                "the data cannot be partitioned by node: {name} is \"{counts}\" in a job of {world_size} ranks, so {why}; launch it that way, or give {}, which suits any layout",
                option("ranks_per_node").number(1)
            ))
        };
        let unequal = || refuse("its nodes do not all have the same number of ranks");
        if counts.contains(',') {
            return Err(unequal());
        }
        // Slurm writes 8(x4) for four nodes of eight.
        let each = parse(name, counts.split('(').next().unwrap_or_default())?;
        let nodes = launcher.nodes.map_or(Ok(None), number)?;
        if world_size.checked_rem(each) != Some(0) || nodes.is_some_and(|n| n != world_size / each)
        {
            return Err(unequal());
        }
        if launched == rank && number(launcher.local_rank)?.is_some_and(|at| at != rank % each) {
            return Err(refuse(&format!(
                "rank {rank} should have {} {}, with each node's ranks numbered in a row",
                launcher.local_rank,
                rank % each
            )));
        }
        return Ok(Some(each));
    }
    Ok(None)
}

/// What names this start of the job, as far as its scheduler and its launcher say. It has only what
/// every rank is sure to be told alike.
pub(crate) fn job_start() -> Option<String> {
    // The tasks of an array may be the ranks, and are restarted one by one.
    let job = match text("SLURM_ARRAY_JOB_ID") {
        Some(array) => [Some(array), None],
        None => [text("SLURM_JOB_ID"), text("SLURM_RESTART_COUNT")],
    };
    joined(job.into_iter().chain([slurm_step().map(|(_, step)| step), launchers_start()]))
}

/// The same from the launcher alone, if it has started a job of just this size.
pub(crate) fn start_of_launch(world_size: u64) -> Option<String> {
    rank_from_env().ok()?.filter(|&(_, ranks)| ranks == world_size)?;
    let step = slurm_step().filter(|&(tasks, _)| tasks == world_size);
    joined([step.map(|(_, step)| step), launchers_start()])
}

/// The tasks of a job step that has several, and its name.
fn slurm_step() -> Option<(u64, String)> {
    let (_, tasks) = SLURM_STEP.shard().ok()?.filter(|&(_, tasks)| tasks > 1)?;
    Some((tasks, joined(["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"].map(text))?))
}

fn launchers_start() -> Option<String> {
    let mut said = vec![text("TORCHELASTIC_RUN_ID")];
    // Where each of Open MPI's jobs is one node's torchrun, the ranks are in several.
    said.push(
        text("PMIX_NAMESPACE")
            .filter(|_| text("OMPI_COMM_WORLD_SIZE").is_some() && text("RANK").is_none()),
    );
    // Each node's torchrun counts its own restarts, and has its own `LOGS/attempt_N/RANK/error.json`.
    if text("GROUP_WORLD_SIZE").is_none_or(|nodes| nodes == "1") {
        let logs = |file: String| Some(file.rsplitn(3, '/').nth(2)?.to_owned());
        said.push(text("TORCHELASTIC_RESTART_COUNT"));
        said.push(text("TORCHELASTIC_ERROR_FILE").and_then(logs));
    }
    joined(said)
}

fn joined(texts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    let texts: Vec<_> = texts.into_iter().map(Option::unwrap_or_default).collect();
    texts.iter().any(|text| !text.is_empty()).then(|| texts.join("\n"))
}

impl Launcher {
    fn shard(&self) -> Result<Option<(u64, u64)>> {
        let Some((rank, size)) = text(self.rank).zip(text(self.world_size)) else {
            return Ok(None);
        };
        if self.rank == SLURM_RANK && !is_slurm_step()? {
            return Ok(None);
        }
        Ok(Some((parse(self.rank, &rank)?, parse(self.world_size, &size)?)))
    }
}

fn is_slurm_step() -> Result<bool> {
    Ok(match number("SLURM_STEP_ID")? {
        Some(step) => step <= LAST_SLURM_STEP,
        None => text(SLURM_STEP.world_size).is_some(),
    })
}

fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.is_empty())
}

fn number(name: &str) -> Result<Option<u64>> {
    text(name).map(|text| parse(name, &text)).transpose()
}

fn parse(name: &str, text: &str) -> Result<u64> {
    text.trim().parse().map_err(|_| {
        Error::invalid(format_args!("{name} is \"{text}\", but must be a whole number"))
    })
}
