//! Writes to a folder: a temporary name, fsync, rename, and fsync of the folders.

use std::{
    fs::{self, File, Permissions},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, PoisonError, RwLock, atomic::Ordering},
    time::Duration,
};

use async_trait::async_trait;
use futures::{TryStreamExt, future::ready};

use super::{
    FENCES, Posix,
    errors::{failure, is_absent, retry_if_removed, write_failure},
    metadata::{self, version, widest_mode},
    temporary, walk,
};
use crate::{
    Error, Result,
    policy::request::upload::PartRule,
    source::{
        Body, Children, Existing, NewObject, Object, Progress, Sink, Time, UploadPart, Whole,
        rules,
        sink::{new_mark, split_upload},
    },
    sys::pool::Abandoned,
    sys::removal,
};

const RELISTINGS: usize = 16;
/// In bytes a second.
const SLOWEST_MOUNT: u64 = 1 << 20;

/// Where one key lies.
#[derive(Clone)]
struct FileWriter {
    store: Posix,
    path: Arc<Path>,
}

impl FileWriter {
    async fn run<T: Send + 'static>(
        &self,
        verb: &'static str,
        job: impl FnOnce(&Self, Abandoned<'_>) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let done = self.store.pool.run(move |abandoned| Ok(job(&this, abandoned))).await?;
        done.map_err(|cause| write_failure(verb, &self.path, &cause))
    }

    fn root(&self) -> &Path {
        self.store.root()
    }

    fn fence(&self) -> &RwLock<()> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.path);
        &self.store.fences[hash as usize % FENCES]
    }

    /// Changes what the key names.
    fn alone<T>(
        &self,
        abandoned: Abandoned<'_>,
        act: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let _fence = self.fence().write().unwrap_or_else(PoisonError::into_inner);
        if abandoned() { Err(io::ErrorKind::Interrupted.into()) } else { act() }
    }

    /// Gives the file `from` this key, in place of any file that has it.
    fn replace_with(&self, from: &Path) -> io::Result<()> {
        removal::replace(self.root(), temporary::below(self.root(), &self.path), from)
    }

    async fn fill(&self, open: &OpenFile, mut offset: u64, body: Body) -> Result<()> {
        let mut pieces = (body.pieces)();
        while let Some(piece) = pieces.try_next().await? {
            let (file, at) = (open.file(), offset);
            offset += piece.len() as u64;
            self.run("write", move |this, abandoned| {
                let _fence = this.fence().read().unwrap_or_else(PoisonError::into_inner);
                if abandoned() { Ok(()) } else { file.write_all_at(&piece, at) }
            })
            .await?;
        }
        let file = open.file();
        // A bucket's mount may only now upload the file, and says nothing until it has.
        let uploading = async {
            for _ in 0..if self.store.may_be_a_bucket { body.len / SLOWEST_MOUNT } else { 0 } {
                tokio::time::sleep(Duration::from_secs(1)).await;
                body.progress.advance(1);
            }
            std::future::pending().await
        };
        tokio::select! {
            synced = self.run("write", move |_, _| file.sync_all()) => synced,
            never = uploading => never,
        }
    }

    /// Notes that the mount has no renames, if that is why one failed. The next attempt does without.
    fn learn_from(&self, cause: io::Error) -> io::Error {
        if !self.store.may_be_a_bucket || !temporary::is_unsupported(&cause) {
            return cause;
        }
        self.store.cannot_rename.store(true, Ordering::Relaxed);
        io::Error::from_raw_os_error(libc::EAGAIN)
    }

    /// Writes the file under its own name. What a kill leaves of it has another size than recorded.
    async fn put_in_place(
        &self,
        mode: Option<u32>,
        body: Body,
        existing: Existing,
    ) -> Result<bool> {
        let opened = self.run("write", move |this, abandoned| {
            this.alone(abandoned, || {
                if existing == Existing::Replace && this.path.exists() {
                    temporary::remove(this.root(), &this.path)?;
                }
                let file = match temporary::create(this.root(), &this.path, mode) {
                    Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
                    file => Some(Arc::new(file?)),
                };
                Ok(Some(OpenFile { file, store: this.store.clone(), leftover: None }))
            })
        });
        let Some(mut open) = opened.await.map_err(retry_if_removed)? else { return Ok(false) };
        let (filled, file) = (self.fill(&open, 0, body).await, open.file.take());
        // Nobody may read or delete it while it is open.
        let is_whole = filled.is_ok();
        let closed = self.run("write", move |this, _| {
            drop(file);
            if is_whole { Ok(()) } else { temporary::remove(this.root(), &this.path) }
        });
        let closed = closed.await;
        filled.and(closed).map(|()| true)
    }

    /// An upload's temporary file, and the inode that it was given.
    fn upload(&self, upload: &str) -> Result<(PathBuf, u64)> {
        split_upload(upload)
            .and_then(|(mark, inode)| {
                Some((temporary::beside(&self.path, mark), inode.parse().ok()?))
            })
            .ok_or_else(|| rules::lost_upload(self.path.display()))
    }
}

/// An open file. Closing it may stall too, so that is left to the pool.
struct OpenFile {
    file: Option<Arc<File>>,
    store: Posix,
    /// Removed when this is dropped.
    leftover: Option<PathBuf>,
}

impl OpenFile {
    fn file(&self) -> Arc<File> {
        self.file.clone().expect("the file is taken only after its last write")
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        let (file, leftover) = (self.file.take(), self.leftover.take());
        let root = self.store.root.clone();
        self.store.pool.detach(move || {
            drop(file);
            if let Some(path) = leftover {
                let _ = temporary::remove(Path::new(&*root), &path);
            }
        });
    }
}

impl Posix {
    fn target(&self, key: &str) -> Result<FileWriter> {
        if let Some(flaw) = rules::flaw(key) {
            return Err(rules::bad_key(format_args!("{}/{key}", self.root), flaw));
        }
        Ok(FileWriter { store: self.clone(), path: self.root().join(key).into() })
    }

    fn folder(&self, key: &str) -> Result<PathBuf> {
        Ok(if key.is_empty() { self.root().into() } else { self.target(key)?.path.to_path_buf() })
    }
}

#[async_trait]
impl Sink for Posix {
    fn parts(&self) -> PartRule {
        if self.may_be_a_bucket { PartRule::Avoided } else { PartRule::Any }
    }

    async fn put(&self, object: NewObject<'_>, body: Body, existing: Existing) -> Result<bool> {
        let (target, mode) = (self.target(object.key)?, object.mode);
        if self.cannot_rename.load(Ordering::Relaxed) {
            return target.put_in_place(mode, body, existing).await;
        }
        let path = temporary::beside(&target.path, &new_mark());
        let leftover = path.clone();
        let opened = target.run("write", move |this, _| {
            let file = Some(Arc::new(temporary::create(this.root(), &leftover, mode)?));
            Ok(OpenFile { file, store: this.store.clone(), leftover: Some(leftover) })
        });
        let mut open = opened.await.map_err(retry_if_removed)?;
        target.fill(&open, 0, body).await?;
        // A bucket's mount may neither rename nor delete a file that is open.
        let file = open.file.take();
        let named = target.run("write", move |this, abandoned| {
            drop(file);
            let named = this.alone(abandoned, || match existing {
                Existing::Replace => this.replace_with(&path).map(|()| true),
                _ => temporary::name_if_free(&path, &this.path),
            });
            let named = named.map_err(|cause| this.learn_from(cause))?;
            if existing != Existing::Replace {
                let _ = removal::remove(this.root(), temporary::below(this.root(), &path));
            }
            temporary::sync_way(this.root(), &this.path).map(|()| named)
        });
        named.await.map_err(retry_if_removed).inspect(|_| open.leftover = None)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let target = self.target(key)?;
        let removed = target.run("delete", |this, abandoned| {
            this.alone(abandoned, || temporary::remove(this.root(), &this.path))
        });
        removed.await
    }

    async fn tree(&self, folder: &str, progress: Progress) -> Result<Vec<Object>> {
        let path = self.folder(folder)?;
        let (top, below_root) = (path.clone(), !folder.is_empty());
        let absent = move |found: io::Result<fs::Metadata>| {
            found.map_or_else(|cause| is_absent(&cause), |top| below_root && !top.is_dir())
        };
        if self.pool.run(move |_| Ok(absent(fs::metadata(top)))).await? {
            return Ok(Vec::new());
        }
        let start = if below_root { format!("{folder}/") } else { String::new() };
        let files = walk::walk(&self.pool, path, progress)
            .try_filter(|object| ready(!object.key.ends_with('/')))
            .map_ok(|object| Object { key: start.clone() + &object.key, ..object });
        files.try_collect().await.map_err(retry_if_removed)
    }

    async fn children(&self, folder: &str, progress: Progress) -> Result<Children> {
        let path = self.folder(folder)?;
        let listed = self.pool.run(move |_| match children(&path, &progress, RELISTINGS) {
            Err(cause) if is_absent(&cause) => Ok(Children::default()),
            listed => listed.map_err(|cause| failure("list", &path, &cause)),
        });
        listed.await
    }

    async fn begin(&self, object: NewObject<'_>) -> Result<String> {
        if self.cannot_rename.load(Ordering::Relaxed) {
            return Err(Error::invalid(format_args!(
                "cannot write {}/{}: its mount takes a large file only from a local copy; make room to stage it, or give the bucket's own URL",
                self.root, object.key
            )));
        }
        // Each part opens it again.
        let mode = object.mode.map(|mode| mode | 0o200);
        let target = self.target(object.key)?;
        let begun = target.run("write", move |this, _| {
            let mark = new_mark();
            let path = temporary::beside(&this.path, &mark);
            let inode = temporary::create(this.root(), &path, mode)?.metadata()?.ino();
            temporary::sync_way(this.root(), &path).map(|()| format!("{mark}-{inode}"))
        });
        begun.await.map_err(retry_if_removed)
    }

    async fn part(&self, part: UploadPart<'_>, body: Body) -> Result<String> {
        let target = self.target(part.key)?;
        let (path, _) = target.upload(part.upload)?;
        let opened = target.run("write", move |this, _| {
            let file = Some(Arc::new(File::options().write(true).open(path)?));
            Ok(OpenFile { file, store: this.store.clone(), leftover: None })
        });
        let (open, tag) = (opened.await?, body.len.to_string());
        target.fill(&open, part.offset, body).await.map(|()| tag)
    }

    async fn finish(&self, whole: Whole<'_>, _: Progress) -> Result<()> {
        let target = self.target(whole.key)?;
        let ((path, inode), Whole { size, mode, .. }) = (target.upload(whole.upload)?, whole);
        let finished = target.run("write", move |this, abandoned| {
            let done = this.alone(abandoned, || match fs::metadata(&path) {
                Ok(file) if file.len() == size => {
                    if mode.is_some_and(|mode| mode & 0o200 == 0) {
                        // Some mounts have no permissions to set.
                        let _ =
                            fs::set_permissions(&path, Permissions::from_mode(file.mode() & 0o466));
                    }
                    this.replace_with(&path).map(|()| true)
                }
                Err(cause) if !is_absent(&cause) => Err(cause),
                _ => Ok(fs::metadata(&this.path)
                    .is_ok_and(|file| (file.ino(), file.len()) == (inode, size))),
            })?;
            temporary::sync_way(this.root(), &this.path).map(|()| done)
        });
        if finished.await? { Ok(()) } else { Err(rules::lost_upload(target.path.display())) }
    }

    async fn abort(&self, key: &str, upload: &str) -> Result<()> {
        let target = self.target(key)?;
        let Ok((path, _)) = target.upload(upload) else { return Ok(()) };
        let verb = "discard the upload of";
        target.run(verb, move |this, _| temporary::remove(this.root(), &path)).await
    }

    async fn time(&self, key: &str) -> Result<Option<Time>> {
        // A file there has the node's time until it is uploaded.
        if self.may_be_a_bucket {
            return Ok(None);
        }
        let target = self.target(key)?;
        let time = target.run("write", |this, _| metadata::time(this.root(), &this.path));
        time.await.map(Some).map_err(retry_if_removed)
    }

    async fn is_linked(&self, key: &str) -> Result<bool> {
        let (root, key) = (self.root().to_owned(), key.to_owned());
        self.pool.run(move |_| Ok(removal::first_link(&root, key).is_some())).await
    }

    async fn link_targets(&self) -> Result<Vec<String>> {
        let root = self.root().to_owned();
        let targets = self.pool.run(move |_| Ok(metadata::link_targets(&root))).await?;
        targets.map_err(|cause| failure("list", self.root(), &cause))
    }

    async fn mode(&self, key: &str) -> Result<Option<u32>> {
        let target = self.target(key)?;
        let mode = target.run("read", |this, _| match widest_mode(this.root(), &this.path) {
            Err(cause) if is_absent(&cause) => Ok(None),
            mode => mode.map(Some),
        });
        mode.await
    }
}

/// A file that vanishes during a listing may have been replaced by one that came too late for it.
fn children(folder: &Path, progress: &Progress, relistings: usize) -> io::Result<Children> {
    let (mut found, mut is_steady) = (Children::default(), true);
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        progress.advance(1);
        let Ok(name) = entry.file_name().into_string() else { continue };
        match fs::metadata(entry.path()) {
            Ok(child) if child.is_dir() => found.folders.push(name),
            Ok(child) if child.is_file() => {
                found.objects.push(Object::new(name, child.len(), version(&child)));
            }
            Err(cause) if !is_absent(&cause) && cause.raw_os_error() != Some(libc::ELOOP) => {
                return Err(cause);
            }
            Err(_) => is_steady &= temporary::is_temporary(&name) || entry.path().is_symlink(),
            Ok(_) => {}
        }
    }
    if is_steady || relistings == 0 {
        return Ok(found);
    }
    drop(found);
    children(folder, progress, relistings - 1)
}
