//! What a job's launcher says of this process.

use crate::{Error, Result};

/// The rank and world size that torchrun, MPI or Slurm gave this process, if one did.
pub fn rank_from_env() -> Result<Option<(u64, u64)>> {
    const LAUNCHERS: [(&str, &str); 5] = [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ];
    let text = |name: &str| std::env::var(name).ok().filter(|text| !text.is_empty());
    let number = |name: &str, text: String| {
        text.trim().parse().map_err(|_| {
            Error::invalid(format_args!("{name} is \"{text}\", but must be a whole number"))
        })
    };
    let found =
        LAUNCHERS.into_iter().find_map(|(rank, size)| Some((rank, text(rank)?, size, text(size)?)));
    found
        .map(|(rank, rank_text, size, size_text)| {
            Ok((number(rank, rank_text)?, number(size, size_text)?))
        })
        .transpose()
}
