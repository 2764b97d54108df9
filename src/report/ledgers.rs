//! Finds a job's ledgers, and reads their lines whatever a kill or an editor did to them.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use crate::{
    Error, Result,
    format::stored::ledger::{self, Line, MAX_LINE},
    message::spelling::option,
    source::local_path,
    sys::files::read_start,
};

/// Ledgers are read twice, so what comes through pipes is kept, up to this.
const MAX_PIPED: u64 = 1 << 30;

pub(super) struct Ledgers(Vec<(PathBuf, Option<Vec<u8>>)>);

#[derive(Clone, Copy)]
pub(super) struct LinePlace {
    pub file: usize,
    pub line: u64,
}

impl Ledgers {
    /// Each path is a ledger, a folder of them, or a name in which `{rank}` stands for any rank.
    pub fn find(paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self> {
        let (mut ledgers, mut seen, mut piped) = (Vec::new(), BTreeSet::new(), 0);
        for path in paths.into_iter().map(local_path).collect::<Result<Vec<_>>>()? {
            for path in expand(&path).map_err(|error| unreadable(&path, &error))? {
                let failed = |error| unreadable(&path, &error);
                let is_file = path.metadata().map_err(failed)?.is_file();
                if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
                    continue;
                }
                let kept = (!is_file).then(|| keep(&path, MAX_PIPED - piped)).transpose()?;
                piped += kept.as_ref().map_or(0, |bytes| bytes.len() as u64);
                ledgers.push((path, kept));
            }
        }
        ledgers.sort();
        Ok(Self(ledgers))
    }

    /// Hands over every line, and counts those that are cut short or damaged.
    pub fn each_line(&self, mut each: impl FnMut(LinePlace, Line) -> Result<()>) -> Result<u64> {
        let (mut damaged, mut text) = (0, Vec::new());
        for (nth, (path, kept)) in self.0.iter().enumerate() {
            let mut place = LinePlace { file: nth, line: 0 };
            let failed = |error| unreadable(path, &error);
            let mut file: Box<dyn BufRead> = match kept {
                Some(bytes) => Box::new(&bytes[..]),
                None => Box::new(BufReader::new(File::open(path).map_err(failed)?)),
            };
            check_start(path, &mut file)?;
            while (&mut file).take(MAX_LINE).read_until(b'\n', &mut text).map_err(failed)? > 0 {
                match Line::parse(&text) {
                    Ok(line) => {
                        line.check_version().map_err(|error| {
                            Error::new(error.kind(), format_args!("{} {error}", path.display()))
                        })?;
                        each(place, line)?;
                    }
                    Err(_) => damaged += 1,
                }
                text.clear();
                place.line += 1;
            }
        }
        Ok(damaged)
    }
}

/// Whether a file begins as a ledger does.
pub fn is_ledger(path: &Path) -> bool {
    path.is_file()
        && read_start(path, 256).is_some_and(|start| !start.is_empty() && ledger::may_begin(&start))
}

fn expand(path: &Path) -> io::Result<Vec<PathBuf>> {
    let text = path.to_string_lossy();
    let candidates = match text.split_once("{rank}").filter(|_| !path.exists()) {
        Some((before, after)) => {
            // The first name with a rank in it is listed, and what it shows fills in the others.
            let (folder, start) = before.split_at(before.rfind('/').map_or(0, |at| at + 1));
            let rank_in = |name: &str| {
                let digits =
                    name.strip_prefix(start)?.split(|c: char| !c.is_ascii_digit()).next()?;
                Some(format!("{before}{digits}{}", after.replace("{rank}", digits)))
                    .filter(|_| !digits.is_empty())
            };
            let names = list(Path::new(if folder.is_empty() { "." } else { folder }))?;
            names
                .iter()
                .filter_map(|path| Some(rank_in(path.file_name()?.to_str()?)?.into()))
                .collect()
        }
        None if path.is_dir() => list(path)?,
        None => return Ok(vec![path.to_owned()]),
    };
    let found: Vec<PathBuf> = candidates.into_iter().filter(|path| is_ledger(path)).collect();
    if found.is_empty() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "there is no ledger there"));
    }
    Ok(found)
}

fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn keep(pipe: &Path, room: u64) -> Result<Vec<u8>> {
    let failed = |error| unreadable(pipe, &error);
    let mut file = BufReader::new(File::open(pipe).map_err(failed)?);
    check_start(pipe, &mut file)?;
    let mut bytes = Vec::new();
    if file.take(room + 1).read_to_end(&mut bytes).map_err(failed)? as u64 > room {
        return Err(Error::invalid(format_args!(
            "{} is a pipe, and 1 GiB at most is read from pipes; write it to a file",
            pipe.display()
        )));
    }
    Ok(bytes)
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::io(format_args!("cannot read the ledger {}", path.display()), error)
}

/// Refuses a file that does not begin as a ledger does.
fn check_start(path: &Path, file: &mut impl BufRead) -> Result<()> {
    if ledger::may_begin(file.fill_buf().map_err(|error| unreadable(path, &error))?) {
        return Ok(());
    }
    let (path, option) = (path.display(), option("ledger"));
    Err(Error::invalid(format_args!("{path} is not a ledger; name the files that {option} wrote")))
}
