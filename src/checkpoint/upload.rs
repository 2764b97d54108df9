//! Sends a part's files, leaving out what an earlier try has sent.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::Path,
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use serde::{Deserialize, Serialize};

use super::{
    area::unreadable,
    checksum,
    delete::OpenUpload,
    layout::Attempt,
    scan::{self, MAX_IN_FLIGHT},
    staged::{StagedPart, stamp},
};
use crate::{
    Error, Result,
    format::stored::{
        bundle::JOURNAL,
        checkpoint::{self, FileSum, Head},
    },
    policy::request::upload::Parts,
    source::NewObject,
    store::{Journal, Unfinished, Uploader},
    sys::{files::private, may_block, unblock},
};

/// A line of the local journal of multipart uploads: an upload's start, or one of its parts. The
/// journal only saves work, so it is never synced.
#[derive(Serialize, Deserialize)]
struct JournalLine {
    path: String,
    upload: Option<String>,
    part: Option<(u32, String)>,
    /// The upload began before the file's size was known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    early: bool,
}

/// Each file's upload, and whether it began early.
type Journaled = BTreeMap<String, (Unfinished, bool)>;

/// Notes one file's upload: its start in the store for pruners, and every step on the local disk.
pub(super) struct UploadNotes {
    pub store: Arc<Uploader>,
    pub head: Head,
    pub path: String,
    pub journal: Option<Arc<File>>,
    pub is_early: bool,
}

impl UploadNotes {
    /// Names the file in the store, for pruners, with its multipart upload if that is not empty.
    pub async fn announce(&self, upload: &str) -> Result<()> {
        let open = OpenUpload { path: self.path.clone(), upload: upload.to_owned() };
        let id = if upload.is_empty() { &self.path } else { upload };
        let key = Attempt::of(&self.head).upload(self.head.rank, id);
        self.store.put(&key, checkpoint::seal(&open).into()).await
    }

    fn note(&self, upload: Option<&str>, part: Option<(u32, String)>) {
        let (path, early) = (self.path.clone(), self.is_early);
        let step = JournalLine { path, upload: upload.map(str::to_owned), part, early };
        if let Some(mut journal) = self.journal.as_deref() {
            // After a line that was torn, the next one must still start a line.
            let line = format!("\n{}", checkpoint::seal(&step));
            let _ = may_block(|| journal.write_all(line.as_bytes()));
        }
    }
}

impl Journal for UploadNotes {
    fn begun<'a>(&'a self, upload: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            self.note(Some(upload), None);
            self.announce(upload).await
        })
    }

    fn sent(&self, part: u32, tag: &str) {
        self.note(None, Some((part, tag.to_owned())));
    }
}

/// On the first try nothing of the part is in the store. Says whether it has sent every file.
pub(super) async fn send_files(
    store: &Arc<Uploader>,
    part: &Arc<StagedPart>,
    head: &Head,
    is_own: bool,
    first_try: bool,
) -> Result<bool> {
    let mut missing = part.record.files.clone();
    if !first_try {
        let stored = scan::stored_files(store, Attempt::of(head)).await?;
        missing.retain(|file| stored.get(&file.path) != Some(&file.size));
    }
    let path = part.slot.path().join(JOURNAL);
    let (journal, mut unfinished) = unblock(move || open_journal(&path)).await?;
    let send = |file: FileSum| {
        let fits =
            |(_, is_early): &(_, bool)| !first_try && (!is_early || Parts::are_usual(file.size));
        let resume = unfinished.remove(&file.path).filter(fits).map(|(upload, _)| upload);
        let (path, journal) = (file.path.clone(), journal.clone());
        let notes = UploadNotes {
            store: store.clone(),
            head: head.clone(),
            path,
            journal,
            is_early: false,
        };
        send_file(part.clone(), file, is_own, resume, notes)
    };
    let are_all = missing.len() == part.record.files.len();
    stream::iter(missing).map(send).buffer_unordered(MAX_IN_FLIGHT).try_collect::<()>().await?;
    Ok(are_all)
}

/// A damaged copy must not be committed: pruning would then delete the last checkpoint that loads.
async fn send_file(
    staged: Arc<StagedPart>,
    file: FileSum,
    is_own: bool,
    resume: Option<Unfinished>,
    notes: UploadNotes,
) -> Result<()> {
    let (path, size, mode) = (staged.file(&file.path), file.size, file.mode);
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::corrupt(format_args!("its staged file {} is damaged: {cause}", path.display()))
    };
    let opened = unblock(move || {
        let opened = File::open(staged.file(&file.path))?;
        let before = stamp(&opened)?;
        let whole = (is_own && staged.is_untouched(&file))
            || (before.0 == file.size && checksum::sum(&opened, file.size)? == file.blake3.0);
        std::io::Result::Ok(whole.then(|| (Arc::new(opened), before)))
    });
    let (opened, before) = match opened.await? {
        Ok(Some(found)) => found,
        Ok(None) => return Err(damaged(&"it is not what was saved")),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Err(damaged(&error)),
        Err(error) => return Err(unreadable(&path, &error)),
    };
    let (store, key) = (notes.store.clone(), Attempt::of(&notes.head).file(&notes.path));
    store
        .send(NewObject { key: &key, mode }, opened.clone(), size, resume, Arc::new(notes))
        .await?;
    if unblock(move || stamp(&opened)).await?.ok() != Some(before) {
        store.delete(&[key]).await?;
        return Err(damaged(&"it was written to during the upload"));
    }
    Ok(())
}

/// With each file's last upload, and whether that was early.
fn open_journal(path: &Path) -> (Option<Arc<File>>, Journaled) {
    let mut uploads = Journaled::new();
    let lines = fs::read(path).unwrap_or_default();
    for step in lines.split(|&byte| byte == b'\n').flat_map(checkpoint::unseal::<JournalLine>) {
        if let Some(upload) = step.upload {
            uploads.insert(step.path, (Unfinished { upload, parts: Vec::new() }, step.early));
        } else if let Some((known, _)) = uploads.get_mut(&step.path) {
            known.parts.extend(step.part);
        }
    }
    (private().append(true).create(true).open(path).ok().map(Arc::new), uploads)
}
