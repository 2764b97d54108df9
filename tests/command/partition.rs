//! `--partition node`, and warming one node's share.

use crate::user::{Ran, TRAIN, User, assert_fields, sorted};

#[test]
fn each_node_warms_its_share_and_its_ranks_find_it_whatever_the_seed() {
    let user = User::new();
    let (keys, mut served) = (user.upload(120, 100), Vec::new());
    for node in 0..2 {
        let common = format!("{TRAIN} --cache-dir node{node} --hedge-budget 0");
        let warm = format!("warm {common} --rank {node} --world-size 2");
        user.run(&format!("{warm} --check")).fails(1, &["60 samples of this node's share"]);
        user.proxy.reset();
        assert_fields!(user.json(&warm), samples: 60, resident: 60, fetched: 60, bytes: 6000);
        assert_eq!(user.proxy.gets(), 60);
        let mut later_hits = 0;
        for rank in [2 * node, 2 * node + 1] {
            let job = format!("--rank {rank} --world-size 4 --ranks-per-node 2 --partition node");
            let epoch = format!("epoch {common} {job} --seed 7 --exchange 20% --on-late wait");
            assert_fields!(user.json(&format!("warm {common} {job} --check")), complete: true);
            assert_fields!(user.json(&epoch)["epochs"][0], samples: 30, hits: 30);
            let later = user.json(&format!("{epoch} --epoch 5 --samples served"));
            later_hits += later["epochs"][0]["hits"].as_u64().unwrap();
            served.extend(user.served_keys("served"));
        }
        assert_eq!(later_hits, 48);
    }
    assert_eq!(sorted(served), keys);
}

#[test]
fn the_ranks_on_a_node_come_from_the_launcher() {
    let user = User::new();
    user.folder("data", 60, 10);
    let launched = |variables: &str, line: &str| {
        let mut command = user.command(line);
        command.envs(variables.split_whitespace().filter_map(|pair| pair.split_once('=')));
        Ran::of(command, b"")
    };
    let epoch = "epoch data --partition node --on-late wait --samples -";
    let given = |each| {
        launched("", &format!("{epoch} --rank 3 --world-size 6 --ranks-per-node {each}")).succeeds()
    };
    let (alone, in_pairs) = (given(1).stdout, given(2).stdout);
    assert_ne!(alone, in_pairs);
    let torchrun = "RANK=3 WORLD_SIZE=6";
    let slurm = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=6 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE";
    let per_node = "SLURM_PROCID=1 SLURM_NTASKS=3 SLURM_TASKS_PER_NODE=1(x3)";
    for (variables, expected) in [
        (format!("{torchrun} LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_WORLD_SIZE=3"), &in_pairs),
        (
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_SIZE=2".into(),
            &in_pairs,
        ),
        ("PMI_RANK=3 PMI_SIZE=6 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1".into(), &in_pairs),
        (format!("{slurm}=2(x3)"), &in_pairs),
        (format!("{torchrun} {slurm}=2(x3)"), &in_pairs),
        (format!("{torchrun} LOCAL_WORLD_SIZE=2 {per_node}"), &in_pairs),
        (format!("{torchrun} {per_node}"), &alone),
    ] {
        assert_eq!(launched(&variables, epoch).succeeds().stdout, *expected, "{variables}");
    }
    for (variables, words) in [
        (format!("{slurm}=2(x2),1(x2)"), "same number of ranks"),
        (format!("{torchrun} LOCAL_WORLD_SIZE=4"), "same number of ranks"),
        (format!("{torchrun} LOCAL_WORLD_SIZE=2 GROUP_WORLD_SIZE=2"), "same number of ranks"),
        (format!("{slurm}=3(x2)"), "numbered in a row"),
        (format!("{slurm}=many"), "whole number"),
    ] {
        launched(&variables, epoch).fails(2, &[words]);
    }
    let warmed = |line| launched(&format!("{slurm}=2(x3)"), line).succeeds().json();
    assert_fields!(warmed("warm data --partition node --json"), samples: 20);
    assert_fields!(warmed("warm data --json"), samples: 60);
}

#[test]
fn warming_a_share_with_no_rank_says_that_it_is_everything() {
    let user = User::new();
    user.folder("data", 6, 10);
    user.run("warm data --partition node").warns(&["share is everything", "--rank"]);
}
