//! What a store says is committed.

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    AT_ONCE,
    layout::{self, Attempt},
};
use crate::{
    Error, ErrorKind, Object, Result,
    fetch::Outlet,
    format::checkpoint::{
        self, Head, LARGEST_RECORD, LAST_ORDER, LONGEST_LINE, RECORDS, Record, Summary,
    },
    policy::retention::{self, Save, Verdict},
};

/// How often a look is repeated because the store changed under it.
pub(super) const LOOKS: usize = 16;

/// The newest commit of a name.
#[derive(Debug, Clone)]
pub(super) struct Commit {
    pub key: String,
    pub size: u64,
    pub order: u64,
    pub attempt: String,
    /// Or how the record is damaged. The order and the attempt are then those of its parts.
    pub summary: Result<Summary>,
}

impl Commit {
    pub fn save(&self) -> Save<'_> {
        Save { order: self.order, attempt: &self.attempt }
    }
}

/// What the store holds under one name.
#[derive(Debug)]
pub(super) struct Named {
    pub name: String,
    /// It counts unless it is before the horizon.
    pub standing: Option<Commit>,
    /// Of all its commit records, in order.
    pub generations: Vec<u64>,
    pub attempts: Vec<String>,
}

impl Named {
    pub fn committed(&self, horizon: u64) -> Option<&Commit> {
        self.standing.as_ref().filter(|commit| commit.order >= horizon)
    }

    pub fn judge(&self, head: &Head, horizon: u64) -> Verdict {
        let standing = self.committed(horizon);
        // Whose a damaged commit is can only be guessed, so it holds the name and nothing more.
        let is_damaged = standing.is_some_and(|commit| commit.summary.is_err());
        let standing = standing.filter(|_| !is_damaged).map(Commit::save);
        match retention::judge(save_of(head), head.overwrite, standing, horizon) {
            Verdict::Open if is_damaged && !head.overwrite => Verdict::Taken,
            verdict => verdict,
        }
    }
}

#[derive(Debug)]
pub(super) struct Survey {
    pub names: Vec<Named>,
    pub horizon: u64,
}

impl Survey {
    /// Oldest first.
    pub fn committed(&self) -> Vec<(&str, &Commit)> {
        let mut all: Vec<_> = (self.names.iter())
            .filter_map(|named| Some((named.name.as_str(), named.committed(self.horizon)?)))
            .collect();
        all.sort_by_key(|&(name, commit)| (commit.save(), name));
        all
    }
}

pub(super) fn save_of(head: &Head) -> Save<'_> {
    Save { order: head.order, attempt: &head.attempt }
}

/// Every name. A pruner may delete all that a listing named while newer ones appear, so this
/// looks again if the horizon moved meanwhile.
pub(super) async fn survey(store: &Outlet) -> Result<Survey> {
    let mut before = horizon(store).await?;
    for _ in 0..LOOKS {
        let mut folders = store.children("").await?.folders;
        folders.retain(|name| checkpoint::check_name(name).is_ok());
        let names = stream::iter(folders)
            .map(|name| async move { named(store, &name).await })
            .buffer_unordered(AT_ONCE)
            .try_collect()
            .await?;
        let survey = Survey { names, horizon: horizon(store).await? };
        if survey.horizon == before || !survey.committed().is_empty() {
            return Ok(survey);
        }
        before = survey.horizon;
    }
    Err(restless(store))
}

/// One name, and the horizon as it was afterwards.
pub(super) async fn look_up(store: &Outlet, name: &str) -> Result<(Named, u64)> {
    Ok((named(store, name).await?, horizon(store).await?))
}

/// The marks that pruners have left. The last one counts.
pub(super) async fn horizons(store: &Outlet) -> Result<Vec<u64>> {
    let marks = store.children(RECORDS).await?.objects;
    let orders = marks.iter().filter_map(|mark| layout::horizon_of(&mark.key));
    Ok(orders.filter(|&order| order <= LAST_ORDER).collect())
}

async fn horizon(store: &Outlet) -> Result<u64> {
    Ok(horizons(store).await?.into_iter().max().unwrap_or(0))
}

async fn named(store: &Outlet, name: &str) -> Result<Named> {
    'again: for _ in 0..LOOKS {
        let found = store.children(&layout::records(name)).await?;
        let mut commits: Vec<_> = (found.objects.iter())
            .filter_map(|object| Some((layout::generation_of(&object.key)?, object.size)))
            .collect();
        commits.sort_unstable();
        let generations: Vec<_> = commits.iter().map(|&(generation, _)| generation).collect();
        let mut attempts = found.folders;
        attempts.retain(|attempt| checkpoint::check_attempt(attempt).is_ok());
        let mut standing: Option<Commit> = None;
        for (generation, size) in commits {
            let key = layout::commit(name, generation);
            let summary = match summary(store, &key, size).await {
                Ok(Some(summary)) => Ok(summary),
                // It was overwritten or pruned since the listing.
                Ok(None) => continue 'again,
                Err(error) if error.kind() != ErrorKind::Corrupt => return Err(error),
                Err(_) if generations.last() != Some(&generation) => continue,
                Err(damage) => Err(damage),
            };
            let (order, attempt) = match &summary {
                Ok(Summary { head, .. }) => (head.order, head.attempt.clone()),
                Err(_) => newest_attempt(store, name, &attempts).await?,
            };
            let commit = Commit { key, size, order, attempt, summary };
            standing = standing.filter(|other| other.save() > commit.save()).or(Some(commit));
        }
        return Ok(Named { name: name.to_owned(), standing, generations, attempts });
    }
    Err(restless(store))
}

/// The save that a damaged commit is likely of.
async fn newest_attempt(store: &Outlet, name: &str, attempts: &[String]) -> Result<(u64, String)> {
    let mut newest = (0, String::new());
    for id in attempts {
        let records = store.list(&Attempt { name, id }.records()).await?;
        if let Some(head) = any_head(store, &records, layout::part_rank_of).await? {
            newest = newest.max((head.order, id.clone()));
        }
    }
    Ok(newest)
}

/// The head of the first whole record among those whose key `rank_of` knows.
pub(super) async fn any_head(
    store: &Outlet,
    records: &[Object],
    rank_of: fn(&str) -> Option<u64>,
) -> Result<Option<Head>> {
    for record in records {
        if rank_of(&record.key).is_none() {
            continue;
        }
        match summary(store, &record.key, record.size).await {
            Ok(Some(summary)) => return Ok(Some(summary.head)),
            Err(error) if error.kind() != ErrorKind::Corrupt => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

async fn summary(store: &Outlet, key: &str, size: u64) -> Result<Option<Summary>> {
    let start = store.get(key, (size > LONGEST_LINE).then_some(0..LONGEST_LINE)).await?;
    start.map(|bytes| Summary::parse(&bytes).map_err(|error| about(key, &error))).transpose()
}

/// `size` is the one that was listed.
pub(super) async fn record(store: &Outlet, key: &str, size: u64) -> Result<Option<Record>> {
    if size > LARGEST_RECORD {
        return Err(about(key, &Error::corrupt("it is too large to be one")));
    }
    let bytes = store.get(key, None).await?;
    bytes.map(|bytes| Record::parse(&bytes).map_err(|error| about(key, &error))).transpose()
}

pub(super) fn about(key: &str, error: &Error) -> Error {
    Error::new(error.kind(), format_args!("the record {key} cannot be used: {error}"))
}

pub(super) fn restless(store: &Outlet) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format_args!(
            "the checkpoints in {} change faster than they can be read; try again, or keep more",
            store.name()
        ),
    )
}
