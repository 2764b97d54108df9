//! Which of a launcher's variables make a process a rank.

use crate::user::{Ran, User};

fn launched(variables: &str) -> Ran {
    let user = User::new();
    user.folder("data", 8, 10);
    let mut command = user.command("epoch data --on-late wait --samples -");
    command.envs(variables.split_whitespace().filter_map(|pair| pair.split_once('=')));
    Ran::of(command, b"")
}

#[test]
fn only_a_slurm_job_step_has_ranks() {
    let batch_script = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4";
    for (variables, samples) in [
        ("", 8),
        ("SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1", 8),
        ("SLURM_STEP_ID=4294967290", 8),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", 8),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", 4),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=40000", 4),
        ("SLURM_STEP_ID=3", 2),
        ("RANK=1 WORLD_SIZE=8", 1),
    ] {
        let served = launched(&format!("{batch_script} {variables}")).succeeds();
        assert_eq!(served.lines().len(), samples, "{variables}");
    }
}

#[test]
fn a_slurm_task_that_is_not_told_the_size_of_its_step_is_refused() {
    launched("SLURM_PROCID=1 SLURM_NTASKS=4").fails(2, &["SLURM_STEP_NUM_TASKS"]);
}
