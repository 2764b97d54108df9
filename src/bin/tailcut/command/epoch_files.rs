//! What `tailcut epoch` writes beside its summary: the samples served, and the loader's state.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tailcut::{
    LoaderState, Sample,
    internal::{for_rank, write_atomically},
};

use super::failure::{Failure, Outcome};

const SAVE_EVERY: Duration = Duration::from_secs(1);

pub struct SamplesFile {
    /// `None` is standard output.
    file: Option<fs::File>,
    path: PathBuf,
}

#[derive(serde::Serialize)]
struct Line<'a> {
    epoch: u64,
    index: u64,
    key: &'a str,
    size: u64,
    blake3: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    instead_of: Option<&'a str>,
}

impl SamplesFile {
    /// A run that is resumed adds to its file.
    pub fn open(path: &Path, rank: u64, resumed: bool) -> Outcome<Self> {
        let path = for_rank(path, rank);
        if path != Path::new("-") && !resumed {
            super::output::check_is_ours(&path, "{\"epoch\":", "--samples")?;
        }
        let open = || {
            if !resumed {
                return fs::File::create(&path);
            }
            let mut file = OpenOptions::new().read(true).append(true).create(true).open(&path)?;
            let (length, mut last) = (file.metadata()?.len(), [0]);
            // A kill may have cut the last line short.
            if length > 0 && file.read_at(&mut last, length - 1)? == 1 && last != *b"\n" {
                file.write_all(b"\n")?;
            }
            Ok(file)
        };
        let file = (path != Path::new("-")).then(open).transpose();
        Ok(Self { file: file.map_err(|cause| Failure::file("write", &path, cause))?, path })
    }

    pub fn add(&mut self, epoch: u64, batch: &[Sample]) -> Outcome {
        let mut text = Vec::new();
        for sample in batch {
            let mut hasher = blake3::Hasher::new();
            for (_, bytes) in sample.fields() {
                hasher.update(&bytes);
            }
            let line = Line {
                epoch,
                index: sample.index(),
                key: sample.key(),
                size: sample.size(),
                blake3: &hasher.finalize().to_hex(),
                instead_of: sample.instead_of(),
            };
            serde_json::to_writer(&mut text, &line).map_err(Failure::new)?;
            text.push(b'\n');
        }
        let Some(file) = &mut self.file else { return super::output::bytes(&text) };
        file.write_all(&text).map_err(|cause| match cause.kind() {
            io::ErrorKind::BrokenPipe => Failure::stdout(cause),
            _ => Failure::file("write", &self.path, cause),
        })
    }
}

pub struct StateFile {
    path: PathBuf,
    saved: Instant,
}

impl StateFile {
    /// With the state that it holds, if it has been written before.
    pub fn open(path: &Path, rank: u64) -> Outcome<(Self, Option<LoaderState>)> {
        let path = for_rank(path, rank);
        let unfit = |cause: &dyn std::fmt::Display| {
            Failure::file(
                "resume from",
                &path,
                format_args!("{cause}; name a new file to start over"),
            )
        };
        // Saving replaces whatever is there, which must not be a device.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(unfit(&"it is not a plain file"));
        }
        let state = match fs::read_to_string(&path) {
            Ok(text) if text.is_empty() => None,
            Ok(text) => Some(LoaderState::from_json(&text).map_err(|cause| unfit(&cause))?),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            Err(cause) => return Err(unfit(&cause)),
        };
        Ok((Self { path, saved: Instant::now() }, state))
    }

    pub fn is_due(&self) -> bool {
        self.saved.elapsed() >= SAVE_EVERY
    }

    /// In one step, so that a kill leaves this state or the one before.
    pub fn save(&mut self, state: &LoaderState) -> Outcome {
        // Named like litter, so that a listing of this folder never takes it for a sample.
        let mut name = std::ffi::OsString::from("._");
        name.push(self.path.file_name().unwrap_or_default());
        let draft = self.path.with_file_name(name);
        let saved = write_atomically(&self.path, &draft, (state.to_json() + "\n").as_bytes());
        self.saved = Instant::now();
        saved.map_err(|cause| Failure::file("save the loader's state to", &self.path, cause))
    }
}
