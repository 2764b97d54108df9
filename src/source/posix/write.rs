//! Writes to a folder: a temporary name, fsync, rename, and fsync of the folders.

use std::{
    fs::{self, File, Permissions},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, PoisonError, RwLock},
};

use futures::TryStreamExt;

use super::{
    FENCES, Fences, Posix,
    errors::failure,
    metadata::{self, version},
    temporary::{self, is_absent},
    walk,
};
use crate::{
    Error, ErrorKind, Result,
    source::{
        Object, Progress,
        pool::Pool,
        rules,
        sink::{
            Answer, Body, Children, Existing, NewObject, Sink, Time, UploadPart, Whole, new_mark,
            split_upload,
        },
    },
    sys::removal,
};

const RELISTINGS: usize = 16;

/// Where one key lies.
#[derive(Clone)]
struct Target {
    root: Arc<Path>,
    path: Arc<Path>,
    fences: Arc<Fences>,
    pool: Arc<Pool>,
}

type Abandoned<'a> = &'a dyn Fn() -> bool;

impl Target {
    async fn run<T: Send + 'static>(
        &self,
        verb: &'static str,
        job: impl FnOnce(&Self, Abandoned<'_>) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        (self.pool)
            .run(move |abandoned| job(&this, abandoned).map_err(|cause| this.error(verb, &cause)))
            .await
    }

    fn fence(&self) -> &RwLock<()> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.path);
        &self.fences.0[hash as usize % FENCES]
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

    async fn fill(&self, open: &Open, mut offset: u64, body: Body) -> Result<()> {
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
        self.run("write", move |_, _| file.sync_all()).await
    }

    fn error(&self, verb: &str, cause: &io::Error) -> Error {
        use io::ErrorKind::*;
        let (kind, remedy) = match cause.kind() {
            NotFound => (ErrorKind::NotFound, "check the path, and that nothing else removes it"),
            NotADirectory | IsADirectory | DirectoryNotEmpty => {
                (ErrorKind::InvalidInput, "a file and a folder cannot have the same name")
            }
            InvalidInput if cause.raw_os_error().is_none() => {
                (ErrorKind::InvalidInput, "remove the link, or name the folder that it leads to")
            }
            StorageFull | QuotaExceeded | FileTooLarge => (ErrorKind::Io, "make room there"),
            ReadOnlyFilesystem => (ErrorKind::PermissionDenied, "give a folder that takes writes"),
            _ => return failure(verb, &self.path, cause),
        };
        Error::new(kind, format_args!("cannot {verb} {}: {cause}; {remedy}", self.path.display()))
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
struct Open {
    file: Option<Arc<File>>,
    target: Target,
    /// Removed when this is dropped.
    leftover: Option<PathBuf>,
}

impl Open {
    fn file(&self) -> Arc<File> {
        self.file.clone().expect("only `drop` takes the file")
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let (file, root, leftover) =
            (self.file.take(), self.target.root.clone(), self.leftover.take());
        self.target.pool.detach(move || {
            drop(file);
            if let Some(path) = leftover {
                let _ = temporary::remove(&root, &path);
            }
        });
    }
}

impl Posix {
    fn target(&self, key: &str) -> Result<Target> {
        rules::check_key(key, format_args!("{}/{key}", self.root))?;
        let root = Path::new(&self.root);
        Ok(Target {
            root: root.into(),
            path: root.join(key).into(),
            fences: self.fences.clone(),
            pool: self.pool.clone(),
        })
    }

    fn folder(&self, folder: &str) -> Result<PathBuf> {
        Ok(if folder.is_empty() {
            (&self.root).into()
        } else {
            self.target(folder)?.path.to_path_buf()
        })
    }
}

impl Sink for Posix {
    fn wants_checksums(&self) -> bool {
        false
    }

    fn put<'a>(
        &'a self,
        NewObject { key, mode }: NewObject<'a>,
        body: Body,
        existing: Existing,
    ) -> Answer<'a, bool> {
        Box::pin(async move {
            let target = self.target(key)?;
            let path = temporary::beside(&target.path, &new_mark());
            let leftover = path.clone();
            let opened = target.run("write", move |this, _| {
                let file = Some(Arc::new(temporary::create(&this.root, &leftover, mode)?));
                Ok(Open { file, target: this.clone(), leftover: Some(leftover) })
            });
            let mut open = opened.await.map_err(overtaken)?;
            target.fill(&open, 0, body).await?;
            let named = target.run("write", move |this, abandoned| {
                let named = this.alone(abandoned, || match existing {
                    Existing::Replace => {
                        temporary::replace(&this.root, &path, &this.path).map(|()| true)
                    }
                    Existing::Keep => temporary::name_if_free(&path, &this.path),
                })?;
                if existing == Existing::Keep {
                    let _ =
                        removal::remove(&this.root, path.strip_prefix(&this.root).unwrap_or(&path));
                }
                temporary::sync_way(&this.root, &this.path).map(|()| named)
            });
            named.await.map_err(overtaken).inspect(|_| open.leftover = None)
        })
    }

    fn delete<'a>(&'a self, key: &'a str) -> Answer<'a, ()> {
        Box::pin(async move {
            let target = self.target(key)?;
            let removed = target.run("delete", |this, abandoned| {
                this.alone(abandoned, || temporary::remove(&this.root, &this.path))
            });
            removed.await
        })
    }

    fn tree<'a>(&'a self, folder: &'a str, progress: Progress) -> Answer<'a, Vec<Object>> {
        Box::pin(async move {
            let (path, mut objects) = (self.folder(folder)?, Vec::new());
            let (top, below_root) = (path.clone(), !folder.is_empty());
            let absent = move |found: io::Result<fs::Metadata>| {
                found.map_or_else(|cause| is_absent(&cause), |top| below_root && !top.is_dir())
            };
            if self.pool.run(move |_| Ok(absent(fs::metadata(top)))).await? {
                return Ok(objects);
            }
            let mut found = walk::walk(&self.pool, path, progress);
            while let Some(mut object) = found.try_next().await.map_err(overtaken)? {
                if below_root {
                    object.key = format!("{folder}/{}", object.key);
                }
                objects.extend(Some(object).filter(|object| !object.key.ends_with('/')));
            }
            Ok(objects)
        })
    }

    fn children<'a>(&'a self, folder: &'a str, progress: Progress) -> Answer<'a, Children> {
        Box::pin(async move {
            let path = self.folder(folder)?;
            let listed = self.pool.run(move |_| match children(&path, &progress) {
                Err(cause) if is_absent(&cause) => Ok(Children::default()),
                listed => listed.map_err(|cause| failure("list", &path, &cause)),
            });
            listed.await
        })
    }

    fn begin<'a>(&'a self, NewObject { key, mode }: NewObject<'a>) -> Answer<'a, String> {
        Box::pin(async move {
            let target = self.target(key)?;
            // Each part opens it again.
            let mode = mode.map(|mode| mode | 0o200);
            let begun = target.run("write", move |this, _| {
                let mark = new_mark();
                let path = temporary::beside(&this.path, &mark);
                let inode = temporary::create(&this.root, &path, mode)?.metadata()?.ino();
                temporary::sync_way(&this.root, &path).map(|()| format!("{mark}-{inode}"))
            });
            begun.await.map_err(overtaken)
        })
    }

    fn part<'a>(&'a self, part: UploadPart<'a>, body: Body) -> Answer<'a, String> {
        Box::pin(async move {
            let target = self.target(part.key)?;
            let (path, _) = target.upload(part.upload)?;
            let opened = target.run("write", move |this, _| {
                let file = Some(Arc::new(File::options().write(true).open(path)?));
                Ok(Open { file, target: this.clone(), leftover: None })
            });
            let (open, tag) = (opened.await?, body.len.to_string());
            target.fill(&open, part.offset, body).await.map(|()| tag)
        })
    }

    fn finish<'a>(&'a self, whole: Whole<'a>, _: Progress) -> Answer<'a, ()> {
        Box::pin(async move {
            let target = self.target(whole.key)?;
            let ((path, inode), Whole { size, mode, .. }) = (target.upload(whole.upload)?, whole);
            let finished = target.run("write", move |this, abandoned| {
                let done = this.alone(abandoned, || match fs::metadata(&path) {
                    Ok(file) if file.len() == size => {
                        if mode.is_some_and(|mode| mode & 0o200 == 0) {
                            // Some mounts have no permissions to set.
                            let _ = fs::set_permissions(
                                &path,
                                Permissions::from_mode(file.mode() & 0o466),
                            );
                        }
                        temporary::replace(&this.root, &path, &this.path).map(|()| true)
                    }
                    Err(cause) if !is_absent(&cause) => Err(cause),
                    _ => Ok(fs::metadata(&this.path)
                        .is_ok_and(|file| (file.ino(), file.len()) == (inode, size))),
                })?;
                temporary::sync_way(&this.root, &this.path).map(|()| done)
            });
            if finished.await? { Ok(()) } else { Err(rules::lost_upload(target.path.display())) }
        })
    }

    fn abort<'a>(&'a self, key: &'a str, upload: &'a str) -> Answer<'a, ()> {
        Box::pin(async move {
            let target = self.target(key)?;
            let Ok((path, _)) = target.upload(upload) else { return Ok(()) };
            let verb = "discard the upload of";
            target.run(verb, move |this, _| temporary::remove(&this.root, &path)).await
        })
    }

    fn time<'a>(&'a self, key: &'a str) -> Answer<'a, Option<Time>> {
        Box::pin(async move {
            let target = self.target(key)?;
            let time = target.run("write", |this, _| metadata::time(&this.root, &this.path));
            time.await.map(Some).map_err(overtaken)
        })
    }

    fn is_linked<'a>(&'a self, key: &'a str) -> Answer<'a, bool> {
        let (root, key) = (PathBuf::from(&self.root), key.to_owned());
        Box::pin(self.pool.run(move |_| Ok(removal::first_link(&root, key).is_some())))
    }

    fn link_targets(&self) -> Answer<'_, Vec<String>> {
        let root = PathBuf::from(&self.root);
        Box::pin(self.pool.run(move |_| {
            metadata::link_targets(&root).map_err(|cause| failure("list", &root, &cause))
        }))
    }

    fn mode<'a>(&'a self, key: &'a str) -> Answer<'a, Option<u32>> {
        Box::pin(async move {
            let target = self.target(key)?;
            let mode =
                target.run("read", |this, _| match metadata::widest_mode(&this.root, &this.path) {
                    Err(cause) if is_absent(&cause) => Ok(None),
                    mode => mode.map(Some),
                });
            mode.await
        })
    }
}

/// Another process removed a folder, or took a temporary file for a leftover, in mid-call.
fn overtaken(error: Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => Error::new(ErrorKind::Unavailable, error),
        _ => error,
    }
}

/// A file that vanishes during a listing may have been replaced by one that came too late for it.
fn children(folder: &Path, progress: &Progress) -> io::Result<Children> {
    for _ in 0..RELISTINGS {
        if let (children, true) = list_once(folder, progress)? {
            return Ok(children);
        }
    }
    list_once(folder, progress).map(|(children, _)| children)
}

/// With whether all that it named was still there.
fn list_once(folder: &Path, progress: &Progress) -> io::Result<(Children, bool)> {
    let (mut children, mut is_steady) = (Children::default(), true);
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        progress.advance(1);
        let Ok(name) = entry.file_name().into_string() else { continue };
        match fs::metadata(entry.path()) {
            Ok(child) if child.is_dir() => children.folders.push(name),
            Ok(child) if child.is_file() => {
                children.objects.push(Object::new(name, child.len(), version(&child)));
            }
            Err(cause) if !is_absent(&cause) && cause.raw_os_error() != Some(libc::ELOOP) => {
                return Err(cause);
            }
            Err(_) => is_steady &= temporary::is_temporary(&name) || entry.path().is_symlink(),
            Ok(_) => {}
        }
    }
    Ok((children, is_steady))
}
