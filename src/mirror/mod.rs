//! Filling and refreshing a mirror.

mod copying;
mod prepare;
mod uploads;

use std::{
    collections::BTreeMap,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::StreamExt;
use tokio::time::Instant;

use self::copying::{Copier, InMirror, MEMORY};
use crate::{
    Dataset, Error, ErrorKind, Mirror, Object, Result,
    format::stored::mirror_record::{KEY, Record, Row},
    source::Location,
    store::{StoreClient, Uploader, read_record},
    sys::{Quota, Task, spawn, unblock},
};

const OBJECTS_AT_ONCE: usize = 128;
/// The record is saved this often, so a kill loses little, but for no more than a tenth of the time.
const SAVE_EVERY: Duration = Duration::from_secs(1);
const SAVE_SHARE: u32 = 10;
/// After this many objects in a row found a store that does not work, so would the rest.
const MAX_FAILURES_IN_A_ROW: u32 = 32;
const MAX_ERRORS: usize = 20;

/// What a refresh of a mirror has done.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Mirrored {
    /// The mirror's name, without credentials.
    pub mirror: String,
    /// Files or shards in the dataset.
    pub objects: u64,
    /// Those that the mirror held already, in the primary's version.
    pub unchanged: u64,
    /// Those that were missing or changed, and have been copied.
    pub copied: u64,
    /// Bytes sent to the mirror.
    pub bytes: u64,
    /// Objects that the primary no longer has, and that were deleted from the mirror.
    pub deleted: u64,
    /// Objects that could not be copied, or were not tried after too many others had failed.
    pub failed: u64,
    /// The first twenty errors.
    #[serde(skip)]
    pub errors: Vec<Error>,
}

/// The options of a refresh. See [`Dataset::mirror_to`].
#[must_use]
pub struct MirrorBuilder<D = Dataset> {
    data: Dataset,
    mirror: Mirror,
    delete: bool,
    overwrite: bool,
    progress: Box<dyn Fn(&Mirrored) + Send + Sync>,
    of: PhantomData<fn() -> D>,
}

impl Dataset {
    /// Starts to copy the dataset's missing and changed objects to another store, with a record
    /// that lets [`DatasetBuilder::mirror`](crate::DatasetBuilder::mirror) use them. Open the
    /// dataset as [`Format::Files`](crate::Format::Files) to copy shards without indexing them.
    pub fn mirror_to(&self, mirror: impl Into<Mirror>) -> MirrorBuilder {
        MirrorBuilder::new(self.clone(), mirror.into())
    }
}

impl<D> MirrorBuilder<D> {
    pub(crate) fn new(data: Dataset, mirror: Mirror) -> Self {
        let progress = Box::new(|_: &_| ());
        Self { data, mirror, delete: false, overwrite: false, progress, of: PhantomData }
    }

    /// Also deletes what earlier refreshes copied and the primary no longer has. The dataset must
    /// be the listing of a whole folder, as files.
    pub fn delete(mut self, delete: bool) -> Self {
        self.delete = delete;
        self
    }

    /// Replaces objects under the dataset's keys that no refresh has put there. Otherwise they
    /// stay, and a first refresh is refused, since such a store may be the real primary.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Has `progress` told the counts so far.
    pub fn on_progress(mut self, progress: impl Fn(&Mirrored) + Send + Sync + 'static) -> Self {
        self.progress = Box::new(progress);
        self
    }
}

impl MirrorBuilder {
    /// Copies. Objects that fail are counted, and are not an error. A store that is the primary,
    /// overlaps it or mirrors something else is one, and is left as it was.
    pub async fn run(self) -> Result<Mirrored> {
        spawn(self.refresh()).await
    }
}

impl<D> MirrorBuilder<D> {
    /// Must run on tailcut's runtime.
    pub(crate) async fn refresh(self) -> Result<Mirrored> {
        let (primary, manifest) = (&self.data.fetcher().store, &self.data.fetcher().manifest);
        if self.delete && !(manifest.about().complete && manifest.reading().is_none()) {
            return Err(Error::invalid(format_args!(
                "only a listing of all of {} shows what it no longer has; name the whole folder, or delete nothing",
                primary.name()
            )));
        }
        let (settings, limits) = (self.data.cache().settings(), self.data.cache().limits());
        let (settings, mirror) = (self.mirror.settings(settings), self.mirror.clone());
        let location = unblock(move || prepare::resolve(mirror.location()?)).await??;
        let open = |at: &Location| Uploader::open(at, &settings, limits, None, Arc::new(|| false));
        let uploader = open(&location)?;
        let store = Arc::new(StoreClient::new(location.open(&settings)?, limits));
        let protected = (!self.overwrite).then_some(manifest);
        let record = prepare::check_and_mark(primary, &store, &uploader, protected).await?;
        let held = uploader.list("").await?;
        uploads::clear_leftovers(&uploader, &held).await;

        let mut report = Mirrored {
            mirror: store.name().to_owned(),
            objects: manifest.objects(),
            ..Mirrored::default()
        };
        let mut plan = tokio::task::block_in_place(|| RefreshPlan::of(&self, record, held));
        let wanted = std::mem::take(&mut plan.wanted);
        report.unchanged = report.objects - wanted.len() as u64;
        (self.progress)(&report);

        let folder = Location::parse(&manifest.about().root)
            .ok()
            .filter(|root| root.as_path().is_some() && root.as_str() == primary.name());
        let folder = folder.as_ref().map(open).transpose()?;
        let copier = Arc::new(Copier {
            primary: primary.clone(),
            folder,
            manifest: manifest.clone(),
            mirror: store.clone(),
            uploader: uploader.clone(),
            memory: Quota::new(MEMORY),
            bytes: AtomicU64::new(0),
        });
        let gone = plan.find_gone(&copier).await;
        uploader.delete(&gone).await?;
        report.deleted = gone.len() as u64;

        let start = |(object, held): (u64, InMirror)| {
            let copier = copier.clone();
            Task(tokio::spawn(async move { copier.copy(object, held).await })).join()
        };
        let mut copies =
            futures::stream::iter(wanted).map(start).buffer_unordered(OBJECTS_AT_ONCE).boxed();
        let mut save_at = Instant::now() + SAVE_EVERY;
        let (mut unsaved, mut in_a_row) = (false, 0);
        while in_a_row < MAX_FAILURES_IN_A_ROW {
            tokio::select! {
                copy = copies.next() => match copy.map(|copy| copy?) {
                    None => break,
                    Some(Ok(None)) => report.unchanged += 1,
                    Some(Ok(Some(row))) => {
                        plan.rows.insert(row.key, row);
                        (report.copied, unsaved, in_a_row) = (report.copied + 1, true, 0);
                    }
                    Some(Err(error)) => {
                        // One object's absence, or its name, says nothing of the next.
                        let its_own = error.is_absent()
                            || matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::AlreadyExists);
                        (report.failed, in_a_row) = (report.failed + 1, in_a_row + u32::from(!its_own));
                        if report.errors.len() < MAX_ERRORS {
                            report.errors.push(error);
                        }
                    }
                },
                () = tokio::time::sleep_until(save_at) => {
                    let began = Instant::now();
                    if std::mem::take(&mut unsaved) {
                        plan.save(&copier).await?;
                    }
                    save_at = Instant::now() + SAVE_EVERY.max(began.elapsed() * SAVE_SHARE);
                }
            }
            report.bytes = copier.bytes.load(Ordering::Relaxed);
            (self.progress)(&report);
        }
        drop(copies);
        report.failed = report.objects - report.unchanged - report.copied;
        plan.save(&copier).await?;
        Ok(report)
    }
}

/// What a refresh has to do.
struct RefreshPlan {
    /// The record as this refresh last read or wrote it.
    saved: Record,
    /// The rows of what the mirror still holds, by their keys' digests. Readers pass over an object
    /// that has changed since, and its row says that it may be replaced.
    rows: BTreeMap<u64, Row>,
    /// The numbers of the objects to copy, each with what the mirror has under its key.
    wanted: Vec<(u64, InMirror)>,
    /// What is to be deleted, as the dataset does not list it.
    unlisted: Vec<(String, Row)>,
}

impl RefreshPlan {
    fn of<D>(options: &MirrorBuilder<D>, saved: Record, held: Vec<Object>) -> Self {
        let MirrorBuilder { delete, overwrite, ref data, .. } = *options;
        let manifest = &data.fetcher().manifest;
        let (mut rows, mut unlisted, mut doubtful) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
        for Object { key, version, size } in held {
            let Some(row) = saved.find(&key) else {
                doubtful
                    .extend((!overwrite).then(|| (Row::key_of(&key), InMirror::Unrecorded(size))));
                continue;
            };
            if !row.is(&key, &version) {
                doubtful.insert(row.key, InMirror::Nothing);
            } else if delete && manifest.find_object(&key).is_none() {
                unlisted.push((key, row));
                continue;
            }
            rows.insert(row.key, row);
        }
        let to_do = |object| {
            let Some(entry) = manifest.entry(object) else {
                return Some((object, InMirror::Nothing));
            };
            if manifest.about().unsorted && manifest.find_object(entry.key) != Some(object) {
                return None;
            }
            let key = Row::key_of(entry.key);
            let held = doubtful.get(&key).copied().or(rows.get(&key).copied().map(InMirror::Copy));
            // An object that was named and not listed has yet to be asked for its version.
            let is_unchanged = entry.size.is_some()
                && matches!(held, Some(InMirror::Copy(row)) if row.copies(entry.key, entry.version));
            (!is_unchanged).then(|| (object, held.unwrap_or(InMirror::Nothing)))
        };
        let wanted = (0..manifest.objects()).filter_map(to_do).collect();
        Self { saved, rows, wanted, unlisted }
    }

    /// The keys that the primary says it lacks, since a manifest may be older than the mirror. The rows
    /// of the others, and of what lies behind a link, go back to `rows`.
    async fn find_gone(&mut self, Copier { primary, uploader, .. }: &Copier) -> Vec<String> {
        let ask = |(key, row): (String, Row)| async move {
            let answer = match uploader.is_linked(&key).await {
                Ok(false) => primary.describe(key.clone()).await.map(drop),
                linked => linked.map(drop),
            };
            (key, row, answer)
        };
        let unlisted = std::mem::take(&mut self.unlisted);
        let mut answers =
            futures::stream::iter(unlisted).map(ask).buffer_unordered(OBJECTS_AT_ONCE).boxed();
        let (mut gone, mut first_error) = (Vec::new(), None);
        while let Some((key, row, answer)) = answers.next().await {
            match answer {
                Err(error) if error.is_absent() => gone.push(key),
                other => {
                    first_error = first_error.or(other.err());
                    self.rows.insert(row.key, row);
                }
            }
        }
        if let Some(error) = first_error {
            tracing::warn!(
                "objects that the primary may no longer have stay in the mirror: {error}"
            );
        }
        gone
    }

    /// Replaces the record in one step. It takes over the rows that another refresh has added since
    /// this one read or wrote `saved`.
    async fn save(&mut self, Copier { mirror, uploader, .. }: &Copier) -> Result<()> {
        let Self { rows, saved, .. } = self;
        let stored = read_record(mirror).await?;
        *saved = tokio::task::block_in_place(|| {
            if let Some(stored) = stored.as_ref().filter(|it| it.bytes() != saved.bytes()) {
                for row in stored.rows() {
                    let (before, ours) = (saved.find_digest(row.key), rows.get(&row.key));
                    if before != Some(row) && ours.is_none_or(|ours| before == Some(*ours)) {
                        rows.insert(row.key, row);
                    }
                }
            }
            Record::new(saved.primary(), rows.values())
        });
        if stored.is_none_or(|stored| stored.bytes() != saved.bytes()) {
            uploader.put(KEY, saved.bytes().clone()).await?;
        }
        Ok(())
    }
}
