//! Takes files that exist already into a draft.

use std::{
    fs::{self, File, Permissions},
    io::Read,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    area::{unreadable, unwritable},
    checksum::BackgroundHasher,
    draft_state::{DraftState, FILE_COST, MAX_FILES},
    file::{DraftFile, PIECE},
    layout,
    open_files::{FileId, OpenFiles, has_a_writer},
    staged::stamp,
};
use crate::{
    Error, ErrorKind, Result,
    format::stored::{
        bundle::{FILES, INCOMING},
        checkpoint,
    },
    source::{local_path, widest_mode},
    sys::{files::create_private_dir, removal::remove_scratch},
};

struct SourceFile {
    /// In the checkpoint.
    path: String,
    source: PathBuf,
    /// The same without links.
    real: PathBuf,
    id: FileId,
    size: u64,
    mode: u32,
}

/// Finds the files of a source. It follows links.
struct SourceWalk {
    /// Folders that no source may hold, each with what it is.
    own: Vec<(PathBuf, &'static str)>,
    /// The folders on the way here, so that a loop ends.
    above: Vec<FileId>,
    found: Vec<SourceFile>,
}

impl DraftState {
    /// Copies each file under its own name, and each folder's files under their paths within it.
    pub fn copy(self: &Arc<Self>, sources: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
        // A copy that fails half-way has left files out, or cut one short.
        copy_all(self, sources).inspect_err(|error| drop(self.fail(error)))
    }
}

fn copy_all(draft: &Arc<DraftState>, sources: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
    let mut walk = SourceWalk::new(draft);
    for source in sources {
        let source = local_path(source)?;
        let path = if source.is_dir() { String::new() } else { name_of(&source)? };
        walk.visit(&source, path, &source)?;
    }
    let (found, open) = (walk.found, OpenFiles::now());
    if let Some(file) = found.iter().find(|file| open.has_other_than_a_log(file.id)) {
        return Err(still_open(file));
    }
    // So that no samples are evicted for a checkpoint that will not fit anyway.
    let total = found.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size + FILE_COST));
    draft.make_room(0, total)?;
    found.iter().try_for_each(|file| copy(draft, file))
}

/// Moves in what was written to the draft's own folder.
pub(super) fn adopt(draft: &Arc<DraftState>) -> Result<()> {
    let Some(slot) = draft.folder.as_ref().filter(|slot| slot.join(INCOMING).exists()) else {
        return Ok(());
    };
    let (incoming, mut walk) = (slot.join(INCOMING), SourceWalk::new(draft));
    // That this folder is private says nothing of who may read the checkpoint.
    for entry in fs::read_dir(&incoming).map_err(|error| unreadable(&incoming, &error))? {
        let source = entry.map_err(|error| unreadable(&incoming, &error))?.path();
        walk.above = Vec::from_iter(incoming.metadata().map(|it| (it.dev(), it.ino())));
        walk.visit(&source, name_of(&source)?, &source)?;
    }
    let real = incoming.canonicalize().map_err(|error| unreadable(&incoming, &error))?;
    let (open, mut own, mut linked) = (OpenFiles::now(), Vec::new(), Vec::new());
    for file in &walk.found {
        let is_own = file.real == real.join(&file.path)
            && file.real.metadata().is_ok_and(|it| it.nlink() == 1);
        let is_open = if is_own { open.has(file.id) } else { open.has_other_than_a_log(file.id) };
        match if is_open { Some(true) } else { is_own.then(|| has_a_writer(&file.real)).flatten() }
        {
            Some(true) => return Err(still_open(file)),
            Some(false) => own.push(file),
            // A file that has a name elsewhere, or may have a writer, could still change.
            None => linked.push(file),
        }
    }
    // These go first, since a link may lead to a file that is about to move.
    linked.into_iter().try_for_each(|file| copy(draft, file))?;
    for file in own {
        if draft.make_room(file.size + FILE_COST, 0)? {
            move_in(draft, file, &slot.join(FILES).join(&file.path))?;
        } else {
            copy(draft, file)?;
        }
    }
    remove_scratch(&incoming).map_err(|error| unwritable(&incoming, &error))
}

fn still_open(file: &SourceFile) -> Error {
    Error::invalid(format_args!(
        "{} is still open for writing, and may lack its last bytes; close it first",
        file.path
    ))
}

fn move_in(draft: &DraftState, found: &SourceFile, path: &Path) -> Result<()> {
    draft.opened(&found.path)?;
    let moved = || {
        path.parent().map_or(Ok(()), create_private_dir)?;
        let (file, mut hasher) =
            (Arc::new(File::open(&found.source)?), BackgroundHasher::default());
        file.set_permissions(Permissions::from_mode(0o400))?;
        fs::rename(&found.source, path)?;
        hasher.wrote(&file, found.size, 0);
        file.sync_all()?;
        hasher.finish(&file, found.size)
    };
    let sum = moved().map_err(|error| unwritable(path, &error))?;
    draft.closed(&found.path, found.size, sum, Some(found.mode));
    Ok(())
}

fn copy(draft: &Arc<DraftState>, found: &SourceFile) -> Result<()> {
    let failed = |error| unreadable(&found.source, &error);
    let source = File::open(&found.source).map_err(failed)?;
    let before = stamp(&source).map_err(failed)?;
    let mut file = DraftFile::create(draft, &found.path, Some(found.mode))?;
    let (mut rest, mut piece) = ((&source).take(before.0), Vec::new());
    while (&mut rest).take(PIECE as u64 / 4).read_to_end(&mut piece).map_err(failed)? > 0 {
        file.append(&piece)?;
        piece.clear();
    }
    if rest.limit() > 0 || stamp(&source).map_err(failed)? != before {
        return Err(Error::changed(format_args!(
            "{} changed while it was read; wait until it is written",
            found.source.display()
        )));
    }
    file.close()
}

impl SourceWalk {
    fn new(draft: &DraftState) -> Self {
        let context = &draft.context;
        let records =
            context.location.as_path().map(|store| store.join(layout::records(&draft.head.name)));
        let own = [
            (context.location.as_path(), "the store"),
            (context.area.root(), "the folder that checkpoints are staged in"),
            (records.as_deref().filter(|records| records.exists()), "the checkpoint itself"),
        ];
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let own = own.into_iter().filter_map(|(path, what)| Some((real(path?), what))).collect();
        Self { own, above: Vec::new(), found: Vec::new() }
    }

    /// `top` is the source that the caller named.
    fn visit(&mut self, source: &Path, path: String, top: &Path) -> Result<()> {
        let failed = |error| unreadable(source, &error);
        let refuse = |kind, cause: &str| {
            Err(Error::new(kind, format_args!("cannot save {}: {cause}", source.display())))
        };
        if source.is_symlink() && !source.exists() {
            return refuse(ErrorKind::NotFound, "it is a link that leads nowhere; remove it");
        }
        let (kind, real) =
            (source.metadata().map_err(failed)?, source.canonicalize().map_err(failed)?);
        if !path.is_empty() {
            checkpoint::check_path(&path)?;
        }
        let id = (kind.dev(), kind.ino());
        let refuse = |cause: &str| refuse(ErrorKind::InvalidInput, cause);
        if kind.is_file() {
            if self.found.len() == MAX_FILES {
                return refuse("a rank may save 100,000 files; pack them into fewer");
            }
            let mode = widest_mode(top, source).map_err(failed)?;
            let (source, size) = (source.to_owned(), kind.len());
            self.found.push(SourceFile { path, source, real, id, size, mode });
            return Ok(());
        }
        if !kind.is_dir() {
            return refuse("it is neither a file nor a folder; leave it out");
        }
        if self.above.contains(&id) {
            return Ok(());
        }
        if let Some((own, what)) = self.own.iter().find(|(own, _)| own.starts_with(&real)) {
            return refuse(&format!(
                "{what}, {}, lies inside it, so each checkpoint would hold all before it; move that out, or name the files to save",
                own.display()
            ));
        }
        self.above.push(id);
        for entry in fs::read_dir(source).map_err(failed)? {
            let inner = entry.map_err(failed)?.path();
            let separator = if path.is_empty() { "" } else { "/" };
            self.visit(&inner, format!("{path}{separator}{}", name_of(&inner)?), top)?;
        }
        self.above.pop();
        Ok(())
    }
}

fn name_of(source: &Path) -> Result<String> {
    source.file_name().and_then(|name| name.to_str()).map(str::to_owned).ok_or_else(|| {
        Error::invalid(format_args!("\"{}\" has no name in UTF-8; rename it", source.display()))
    })
}
