//! Processes that share a cache folder are killed at random moments, and the folder is damaged
//! under them. Which moment a kill meets is up to the machine, and none may do harm.
//!
//! | variable | what it sets |
//! |---|---|
//! | `TAILCUT_TEST_KILLS` | kills on each engine |
//! | `TAILCUT_TEST_SEED` | the seed of the jobs, their lifespans and the damage |
//! | `TAILCUT_TEST_SMALL_DISK` | a file system of 32 MiB or so, which is filled up now and then |

mod checkpoints;
mod damage;
mod values;

use std::{
    collections::BTreeMap,
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use tailcut::internal::Random;

use crate::user::{
    PATIENCE, Ran, Running, User, assert_fields, check_samples, limit_file_size, sorted,
};

const SAMPLES: usize = 48;
/// The two datasets together do not quite fit.
const SIZE: usize = 24 << 10;
const CAPACITY: u64 = 2 << 20;

#[test]
fn kills_and_damage_cost_no_byte_and_need_no_repair_on_sled() {
    match env::var_os(values::FOLDER) {
        Some(folder) => values::work(folder.as_ref()),
        None => crash("sled"),
    }
}

#[test]
#[cfg(feature = "rocksdb")]
fn kills_and_damage_cost_no_byte_and_need_no_repair_on_rocksdb() {
    crash("rocksdb");
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Epochs,
    Warm,
    Evict,
    Verify,
    Values,
    Stage,
    Flush,
}

/// Each of these is one process at a time, which does any of its jobs.
const CREW: [&[Job]; 5] = [
    &[Job::Epochs],
    &[Job::Epochs, Job::Warm],
    &[Job::Evict, Job::Verify, Job::Flush],
    &[Job::Values],
    &[Job::Stage, Job::Flush],
];

struct Worker {
    job: Job,
    /// Which of the two datasets.
    data: u64,
    running: Running,
    began: Instant,
    lifespan: Duration,
}

struct Site {
    user: User,
    cache: PathBuf,
    random: Random,
    saves: checkpoints::Saves,
    /// How long each job took when it last ran to its end.
    usual: BTreeMap<Job, Duration>,
    /// Until then there are only kills, and every process that is left alone must succeed.
    damaging: bool,
    counts: BTreeMap<&'static str, u64>,
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn crash(engine: &str) {
    let (kills, seed) = (setting("TAILCUT_TEST_KILLS", 40), setting("TAILCUT_TEST_SEED", 0));
    let user = User::new();
    let disk = env::var_os("TAILCUT_TEST_SMALL_DISK").map(|at| tempfile::tempdir_in(at).unwrap());
    let cache = disk.as_ref().map_or(user.cache(), |disk| disk.path().join("cache"));
    let user = user
        .with("TAILCUT_ENGINE", engine)
        .with("TAILCUT_CACHE_DIR", cache.to_str().unwrap())
        .with("TAILCUT_CACHE_SIZE", &CAPACITY.to_string());
    std::fs::create_dir(user.path("saved")).unwrap();
    // The same keys with other sizes, so that a sample of the wrong dataset shows.
    user.folder("0", SAMPLES, SIZE);
    user.folder("1", SAMPLES, SIZE + 1);
    let (saves, usual, counts) = Default::default();
    let random = Random::new("crashes", &[seed]);
    let mut site = Site { user, cache, random, saves, usual, damaging: false, counts };

    site.kill(kills / 2, None);
    site.check_that_it_works();
    site.damaging = true;
    site.kill(kills - kills / 2, disk.as_ref().map(|disk| disk.path().join("ballast")));
    site.check_that_it_works();
    site.counts.insert("checkpoints checked", site.saves.checked());
    println!("{engine}, seed {seed}: {:?}", site.counts);
    assert!(site.counts["samples checked"] > 0 && site.counts["checkpoints checked"] > 0);
}

impl Site {
    fn kill(&mut self, kills: u64, ballast: Option<PathBuf>) {
        let mut crew = CREW.map(|jobs| self.start(jobs));
        let mut killed = 0;
        while killed < kills {
            std::thread::sleep(Duration::from_millis(2));
            for (worker, jobs) in crew.iter_mut().zip(CREW) {
                assert!(worker.began.elapsed() < PATIENCE, "{:?} hangs", worker.job);
                if killed == kills
                    || !worker.running.has_ended() && worker.began.elapsed() < worker.lifespan
                {
                    continue;
                }
                let was_killed = self.end(worker);
                killed += u64::from(was_killed);
                if was_killed && self.damaging {
                    let done = damage::strike(self, killed, ballast.as_deref());
                    self.count(done);
                }
                *worker = self.start(jobs);
            }
        }
        for worker in &mut crew {
            worker.running.wait();
            self.end(worker);
        }
        ballast.iter().for_each(|ballast| drop(std::fs::remove_file(ballast)));
    }

    fn start(&mut self, jobs: &[Job]) -> Worker {
        let job = jobs[self.random.below(jobs.len() as u64) as usize];
        let (data, seed) = (self.random.below(2), self.random.below(1000));
        let mut command = match job {
            Job::Epochs => self.user.command(&format!(
                "epoch {data} --seed {seed} --epochs 2 --batch-size 4 --window 8 --samples -"
            )),
            Job::Warm => self.user.command(&format!("warm {data}")),
            Job::Evict => self.user.command(&format!("evict {data}")),
            Job::Verify => self.user.command("verify"),
            Job::Values => values::command(self),
            Job::Stage => self.saves.begin(&self.user),
            Job::Flush => self.user.command("checkpoint flush"),
        };
        if self.damaging && self.random.below(8) == 0 {
            limit_file_size(&mut command, (32 + self.random.below(64)) << 10);
            self.count("processes that could not write");
        }
        // Lifespans follow the machine's speed, so that kills meet every part of a job.
        let share = self.random.below(1500) as f64 / 1000.0;
        let usual = self.usual.get(&job).filter(|_| share < 1.2);
        let lifespan = usual.map_or(Duration::MAX, |usual| usual.mul_f64(share));
        Worker { job, data, running: Running::of(command), began: Instant::now(), lifespan }
    }

    /// Kills the worker unless it has ended, checks what it did, and says whether it was killed.
    fn end(&mut self, worker: &mut Worker) -> bool {
        let (job, (ran, killed)) = (worker.job, worker.running.stop());
        self.count(if killed { "kills" } else { "jobs finished" });
        assert!(!ran.stderr.contains("panicked"), "{job:?}: {}", ran.stderr);
        if !killed {
            self.usual.insert(job, worker.began.elapsed().min(Duration::from_secs(2)));
            assert!(
                ran.status == Some(0) || self.excuses(job, &ran),
                "{job:?} ended with {:?}: {}",
                ran.status,
                ran.stderr
            );
        }
        if job == Job::Stage {
            self.saves.end(&ran.stdout);
        }
        if job == Job::Epochs {
            let whole_lines = ran.stdout.rfind('\n').unwrap_or(0);
            let lines = check_samples(&ran.stdout[..whole_lines]);
            *self.counts.entry("samples checked").or_default() += lines.len() as u64;
            assert!(lines.iter().all(|line| line["size"] == SIZE as u64 + worker.data));
            let indices = sorted(lines.iter().map(|line| line["index"].as_u64()).collect());
            assert!(killed || indices.into_iter().eq((0..2 * SAMPLES as u64).map(|n| Some(n / 2))));
        }
        killed
    }

    /// A job that cannot do without the folder reports one that is broken.
    fn excuses(&self, job: Job, ran: &Ran) -> bool {
        // A kill can tear the record being written, a starved owner is bypassed, and one job may
        // evict what another has warmed.
        let causes = ["damaged record", "does not answer", "left the cache"];
        let said = causes.iter().any(|cause| ran.stderr.contains(cause));
        !matches!(job, Job::Epochs | Job::Values)
            && ran.status == Some(1)
            && (self.damaging || said)
    }

    /// With nothing done to the folder but what tailcut does itself.
    fn check_that_it_works(&mut self) {
        let user = &self.user;
        self.saves.check(user);
        for data in 0..2 {
            user.run(&format!("epoch {data} --samples served")).succeeds();
            assert_eq!(user.served("served").len(), SAMPLES);
        }
        Ran::of(values::command(self), b"").succeeds();
        user.run("verify");
        assert_fields!(user.json("verify"), damaged: 0);
        assert_fields!(user.json("warm 0 --cache-size 8MiB"), resident: SAMPLES);
        user.run("epoch 0 --cache-size 8MiB").succeeds();
        assert_fields!(user.json("epoch 0 --cache-size 8MiB")["epochs"][0], hits: SAMPLES);
        user.run(&format!("evict --cache-size {CAPACITY}")).succeeds();
        assert!(user.json("status")["bytes"].as_u64().unwrap() <= CAPACITY);
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }
}
