//! What a checkpoint is saved as.

use std::time::SystemTime;

use crate::{
    Error, Result,
    format::stored::checkpoint::{self, Head, MAX_WORLD_SIZE, digest},
    message::spelling::option,
    source::new_mark,
    sys::launcher::{job_start, rank_from_env, start_of_launch},
};

/// How much of an attempt leaves room for a job's digest.
const BEFORE_JOB: usize = 119;

/// What to save as. A name alone converts into this.
#[derive(Clone, derive_more::Debug)]
#[debug("SaveOptions {{ name: {name:?}, .. }}")]
#[must_use]
pub struct SaveOptions {
    name: String,
    overwrite: bool,
    /// The rank and the world size.
    part: Option<(u64, u64)>,
    attempt: Option<String>,
    attempt_is_new: bool,
    job: Option<String>,
    process_rank: Option<u64>,
}

impl SaveOptions {
    /// A checkpoint with one writer. Its name has at most 128 bytes and no `/`.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            name,
            overwrite: false,
            part: None,
            attempt: None,
            attempt_is_new: false,
            job: None,
            process_rank: None,
        }
    }

    /// Replaces a committed checkpoint of this name, which stays whole until this one commits.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Saves one part of a checkpoint that commits when all `world_size` ranks have saved theirs.
    /// That needs an [`attempt`](Self::attempt).
    ///
    /// Without this, two ranks of a launcher's job that save one name are refused. `rank(0, 1)` says
    /// that each has the whole checkpoint.
    pub fn rank(mut self, rank: u64, world_size: u64) -> Self {
        self.part = Some((rank, world_size));
        self
    }

    /// Names this try. Every rank gives the same, and no other try at this name may have it.
    pub fn attempt(mut self, attempt: impl Into<String>) -> Self {
        self.attempt = Some(attempt.into());
        self
    }

    /// Names this start of the job, for all its ranks alike. Parts of two starts never combine, even
    /// under one attempt, as each start's attempt is given an ending of its own. Without this, a
    /// start is what Slurm, Open MPI or torchrun says, and an attempt that another start has used is
    /// an error.
    pub fn job(mut self, job: impl Into<String>) -> Self {
        self.job = Some(job.into());
        self
    }

    /// Vouches that the attempt is never given again, not even after a draft that was given up.
    #[doc(hidden)]
    pub fn attempt_is_new(mut self, is_new: bool) -> Self {
        self.attempt_is_new = is_new;
        self
    }

    /// This process's rank among several, in place of the launcher's.
    #[doc(hidden)]
    pub fn process_rank(mut self, rank: u64) -> Self {
        self.process_rank = Some(rank);
        self
    }

    /// With an order of 0.
    pub(super) fn head(&self, store: String) -> Head {
        let writer = new_mark()[..16].to_owned();
        let (rank, world_size) = self.part.unwrap_or((0, 1));
        let launch = start_of_launch(world_size).unwrap_or_default();
        let attempt = match (&self.attempt, &self.job) {
            (Some(attempt), Some(job))
                if world_size > 1 && !attempt.starts_with(&format!("{job}-")) =>
            {
                let end = (0..=BEFORE_JOB).rfind(|&at| attempt.is_char_boundary(at)).unwrap_or(0);
                format!("{}-{}", &attempt[..end], &digest(&[attempt, job, &launch])[..8])
            }
            (Some(attempt), _) => attempt.clone(),
            (None, _) => {
                let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
                format!("{}-{}", time.replace(['-', ':'], ""), &writer[..8])
            }
        };
        let job = self.job.as_ref().map(|job| digest(&[job, &launch]));
        let launched =
            || rank_from_env().ok()?.filter(|&(_, ranks)| ranks > 1).map(|(rank, _)| rank);
        Head {
            name: self.name.clone(),
            attempt,
            order: 0,
            world_size,
            rank,
            writer,
            overwrite: self.overwrite,
            store: Some(store),
            job: job.or_else(|| Some(digest(&[&job_start()?]))),
            lone_rank: self.process_rank.or_else(launched).filter(|_| self.part.is_none()),
        }
    }

    /// Whether no later try can have its attempt, and so meet what a draft has left in the store.
    pub(super) fn has_its_own_attempt(&self) -> bool {
        self.attempt.is_none() || self.attempt_is_new
    }

    pub(super) fn check(&self) -> Result<()> {
        let (rank, world_size) = &self.part.unwrap_or((0, 1));
        checkpoint::check_name(&self.name)?;
        if rank >= world_size || *world_size > MAX_WORLD_SIZE {
            return Err(Error::invalid(format_args!(
                "rank {rank} of {world_size} is wrong: ranks count from 0, and there may be {MAX_WORLD_SIZE}"
            )));
        }
        self.job.as_deref().map_or(Ok(()), checkpoint::check_job)?;
        match &self.attempt {
            Some(attempt) => checkpoint::check_attempt(attempt),
            None if *world_size == 1 => Ok(()),
            None => Err(Error::invalid(format_args!(
                "checkpoint {} has {world_size} writers, so it needs an attempt; give every rank the same {}, and a new one for each try",
                self.name,
                option("attempt")
            ))),
        }
    }
}

impl<Name: AsRef<str>> From<Name> for SaveOptions {
    fn from(name: Name) -> Self {
        Self::new(name.as_ref())
    }
}
