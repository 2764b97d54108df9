//! `tailcut checkpoint`.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use tailcut::{
    Checkpoint, CheckpointState, CheckpointsBuilder, ErrorKind, LoadOptions, SaveOptions, Saved,
    blocking::{Cache, Checkpoints},
    internal::{one_line, parse_time},
};

use super::{
    failure::{Failure, Outcome},
    options::{Given, Options},
    output,
    words::{count, number, size},
};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Stage here and not in the cache folder, so that staged checkpoints outlive job scratch
    #[arg(long, global = true, env = "TAILCUT_STAGING_DIR", value_name = "FOLDER")]
    staging_dir: Option<PathBuf>,
    /// The most that uploads may send in a second
    #[arg(long, global = true, env = "TAILCUT_UPLOAD_RATE", value_name = "SIZE")]
    upload_rate: Option<u64>,
}

#[derive(Subcommand)]
enum Action {
    /// Save files and folders as a checkpoint, or as one rank's part of it
    Put(Put),
    /// Write a committed checkpoint's files into a folder
    Get(Get),
    /// Show the committed checkpoints and those staged on this node, oldest first
    List {
        /// A path or a file://, s3://, gs:// or az:// URL
        store: OsString,
    },
    /// Delete a committed checkpoint from the store
    Delete {
        /// A path or a file://, s3://, gs:// or az:// URL
        store: OsString,
        /// The checkpoint's name
        name: String,
    },
    /// Finish every staged upload
    Flush(Flush),
    /// Delete a staged checkpoint from this node without uploading it
    Discard {
        /// A path or a file://, s3://, gs:// or az:// URL
        store: OsString,
        /// The checkpoint's name
        name: String,
    },
}

#[derive(Args)]
struct Put {
    /// A path or a file://, s3://, gs:// or az:// URL
    store: OsString,
    /// The checkpoint's name, such as step-1000
    name: String,
    /// A file is stored under its own name, and a folder's files under their paths within it
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only stage it on the local disk; "tailcut checkpoint flush" uploads it
    #[arg(long)]
    no_wait: bool,
    /// Once it is committed, keep the newest N of those whose names differ only in their numbers
    #[arg(long, env = "TAILCUT_KEEP", value_name = "N")]
    keep: Option<u64>,
    /// Replace a committed checkpoint of this name
    #[arg(long)]
    overwrite: bool,
    /// This writer's number, from 0
    #[arg(long, value_name = "R", requires = "world_size")]
    rank: Option<u64>,
    /// The number of writers [default: 1]
    #[arg(long, value_name = "W", requires = "rank")]
    world_size: Option<u64>,
    /// The same on every rank, and new for each try at this name
    #[arg(long, value_name = "ID")]
    attempt: Option<String>,
    /// Names this start of the job, on every rank; parts of two starts never combine
    #[arg(long, value_name = "ID")]
    job: Option<String>,
}

#[derive(Args)]
struct Get {
    /// A path or a file://, s3://, gs:// or az:// URL
    store: OsString,
    /// A checkpoint's name, or latest
    name: String,
    /// Where to write its files
    folder: PathBuf,
    /// Write only the files that this rank saved
    #[arg(long, value_name = "R")]
    rank: Option<u64>,
    /// With latest: all who give this ID get the same checkpoint, even if one commits meanwhile
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Replace files in FOLDER that may be your own, and delete those that seem another checkpoint's
    #[arg(long)]
    overwrite: bool,
}

#[derive(Args)]
struct Flush {
    /// Only this store's, at its present endpoint even if they were staged for another
    store: Option<OsString>,
    /// Let them replace older committed checkpoints of the same name
    #[arg(long)]
    overwrite: bool,
    /// Once they are committed, keep the newest N of each one's series, as put does
    #[arg(long, env = "TAILCUT_KEEP", value_name = "N")]
    keep: Option<u64>,
    /// Give up after this time; what is left stays staged
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    within: Option<Duration>,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let cache = match arguments.action {
        Action::List { .. } | Action::Delete { .. } | Action::Discard { .. } => {
            options.cache_to_look_at()?
        }
        _ => options.cache()?,
    };
    let reader = |store| {
        let builder = arguments.builder(&cache, store).uploads(false);
        Ok::<_, Failure>(options.mirrors().fold(builder, CheckpointsBuilder::mirror).open()?)
    };
    match &arguments.action {
        Action::Put(put) => self::put(put, arguments, &cache, options),
        Action::Get(get) => self::get(get, &reader(&get.store)?, options),
        Action::List { store } => list(&reader(store)?, options),
        Action::Delete { store, name } => {
            let checkpoints = reader(store)?;
            checkpoints.delete(name)?;
            options.print(
                &json!({ "name": name }),
                &format!("deleted {name} from {}", checkpoints.store()),
            )
        }
        Action::Flush(flush) => self::flush(flush, arguments, &cache, options),
        Action::Discard { store, name } => discard(&reader(store)?, name, options),
    }
}

impl Arguments {
    fn builder(&self, cache: &Cache, store: &OsString) -> CheckpointsBuilder<Checkpoints> {
        (cache.checkpoints(store))
            .given(self.staging_dir.as_ref(), CheckpointsBuilder::staging_dir)
            .given(self.upload_rate, CheckpointsBuilder::upload_rate)
    }

    /// Where checkpoints are staged, with the option that leads there.
    fn staging(&self, cache: &Cache) -> (&'static str, PathBuf) {
        match &self.staging_dir {
            Some(folder) => ("--staging-dir", folder.clone()),
            None => ("--cache-dir", cache.path().map(ToOwned::to_owned).unwrap_or_default()),
        }
    }
}

fn put(put: &Put, arguments: &Arguments, cache: &Cache, options: &Options) -> Outcome {
    let builder = arguments.builder(cache, &put.store);
    let checkpoints =
        builder.given(put.keep, CheckpointsBuilder::keep).uploads(!put.no_wait).open()?;
    // An error here has been reported, and must not be waited for once more.
    checkpoints.detach();
    let save = SaveOptions::new(&put.name)
        .overwrite(put.overwrite)
        .given(put.rank.zip(put.world_size), |save, (rank, ranks)| save.rank(rank, ranks))
        .given(put.job.as_ref(), SaveOptions::job)
        .given(put.attempt.as_ref(), SaveOptions::attempt);
    let draft = checkpoints.save(save)?;
    let (name, attempt) = (&put.name, draft.attempt().to_owned());
    let spinner = output::spinner(format!("staging {name}"));
    draft.copy(&put.paths)?;
    let state = draft.stage()?;
    spinner.set_message(format!("uploading {name}"));
    if !put.no_wait {
        checkpoints.wait()?;
    }
    drop(spinner);
    let asks = !put.no_wait || state != Saved::Staged;
    let committed = match checkpoints.delivered(name, &attempt) {
        None if asks => checkpoints.committed(name)?,
        delivered => delivered,
    };
    let store = checkpoints.store();
    let (state, summary) = match committed.filter(|found| found.attempt == attempt) {
        Some(Checkpoint { files, bytes, .. }) => (
            "committed",
            format!("committed {name} in {store}: {}, {}", count(files, "file"), size(bytes)),
        ),
        None if !asks => {
            let (option, folder) = arguments.staging(cache);
            let keep = put.keep.map(|count| format!(" --keep {count}")).unwrap_or_default();
            let flush = format!("tailcut checkpoint flush {option} {}{keep}", folder.display());
            ("staged", format!("staged {name}; \"{flush}\" uploads it"))
        }
        None if put.world_size > Some(1) => (
            "uploaded",
            format!("this part of {name} is in {store}; the last rank's part commits it"),
        ),
        None => {
            return Err(Failure::new(format_args!(
                "{name} reached {store}, and another job has pruned or replaced it since; give each job a store, or names, of its own"
            )));
        }
    };
    options.print(&json!({ "name": name, "attempt": attempt, "state": state }), &summary)
}

fn get(get: &Get, checkpoints: &Checkpoints, options: &Options) -> Outcome {
    let name = match &get.job {
        Some(job) if get.name == "latest" => latest_for(job, checkpoints)?,
        _ => get.name.clone(),
    };
    let spinner = output::spinner(format!("loading {name}"));
    let load = LoadOptions::new(name).overwrite(get.overwrite).given(get.rank, LoadOptions::rank);
    let found = checkpoints.copy_to(load, &get.folder)?;
    drop(spinner);
    let part = get.rank.map(|rank| format!("rank {rank}'s part of ")).unwrap_or_default();
    let summary = format!("wrote {part}{} to {}", found.name, get.folder.display());
    options.print(&described(&found), &summary)
}

fn latest_for(job: &str, checkpoints: &Checkpoints) -> Outcome<String> {
    let store = checkpoints.store();
    Err(Failure::new(match checkpoints.latest_for(job)? {
        Some(name) if checkpoints.committed(&name)?.is_some() => return Ok(name),
        Some(name) => format!(
            "{name} was the latest when {job} began, and is gone now; give each start of a job a new --job"
        ),
        None => format!("{store} had no committed checkpoint when {job} began"),
    }))
}

fn list(checkpoints: &Checkpoints, options: &Options) -> Outcome {
    let all = checkpoints.list()?;
    if options.json {
        return output::json(&json!({ "checkpoints": Vec::from_iter(all.iter().map(described)) }));
    }
    if all.is_empty() {
        output::note(format_args!("{} has no checkpoints", checkpoints.store()));
        return Ok(());
    }
    let row = |[saved, state, files, size, name]: [&str; 5]| {
        output::print(one_line(&format!("{saved:<20}  {state:<9}  {files:>7}  {size:>10}  {name}")))
    };
    row(["saved", "state", "files", "size", "name"])?;
    all.iter().try_for_each(|it| {
        let state = match it.state {
            _ if it.damaged => "damaged",
            CheckpointState::Committed => "committed",
            _ => "staged",
        };
        row([&saved(it), state, &number(it.files), &size(it.bytes), &it.name])
    })
}

fn flush(flush: &Flush, arguments: &Arguments, cache: &Cache, options: &Options) -> Outcome {
    let (stores, mut errors) = match &flush.store {
        Some(store) => (vec![store.clone()], Vec::new()),
        None => {
            let (stores, errors) = cache.staged_stores(arguments.staging_dir.as_deref())?;
            (stores.into_iter().map(OsString::from).collect(), errors)
        }
    };
    let (began, spinner) = (std::time::Instant::now(), output::spinner("uploading"));
    // All are opened first, so that a store which is down does not hold up the others.
    let (mut opened, mut late) = (Vec::new(), Vec::new());
    for store in &stores {
        let builder = arguments.builder(cache, store).given(flush.keep, CheckpointsBuilder::keep);
        match builder.flush(flush.overwrite, flush.store.is_some()).open() {
            Ok(checkpoints) => opened.push(checkpoints),
            Err(error) => errors.push(error),
        }
    }
    for checkpoints in &opened {
        checkpoints.detach();
        let left = flush.within.map_or(Duration::MAX, |time| time.saturating_sub(began.elapsed()));
        match (checkpoints.wait_within(left), flush.within) {
            (Err(error), Some(time)) if error.kind() == ErrorKind::Deadline => late.push(format!(
                "after {}, {} had yet to reach {}; run this again on this node",
                humantime::format_duration(time),
                count(checkpoints.pending() as u64, "staged checkpoint"),
                checkpoints.store()
            )),
            (ended, _) => errors.extend(ended.err()),
        }
    }
    drop(spinner);
    if errors.is_empty() && late.is_empty() {
        let stores: Vec<_> = opened.iter().map(|checkpoints| checkpoints.store()).collect();
        let summary = match stores.is_empty() {
            true => format!("nothing is staged in {}", arguments.staging(cache).1.display()),
            false => format!("nothing is left to upload to {}", stores.join(", ")),
        };
        return options.print(&json!({ "stores": stores }), &summary);
    }
    // A damaged record is met twice if its store has other checkpoints staged.
    let mut messages: Vec<_> = errors.iter().map(ToString::to_string).chain(late).collect();
    messages.sort();
    messages.dedup();
    messages.iter().for_each(output::error);
    let is_usage_error =
        opened.is_empty() && flush.store.is_some() && errors[0].kind() == ErrorKind::InvalidInput;
    Err(Failure::silent(if is_usage_error { 2 } else { 1 }))
}

fn discard(checkpoints: &Checkpoints, name: &str, options: &Options) -> Outcome {
    match checkpoints.discard(name)? {
        0 => Err(Failure::new(format_args!(
            "no checkpoint {name} is staged for {} on this node",
            checkpoints.store()
        ))),
        parts => {
            options.print(&json!({ "name": name, "parts": parts }), &format!("discarded {name}"))
        }
    }
}

fn described(checkpoint: &Checkpoint) -> Value {
    let Checkpoint { name, state, attempt, world_size, files, bytes, damaged, .. } = checkpoint;
    json!({
        "name": name, "state": state, "attempt": attempt, "saved": saved(checkpoint),
        "world_size": world_size, "files": files, "bytes": bytes, "damaged": damaged,
    })
}

fn saved(checkpoint: &Checkpoint) -> String {
    humantime::format_rfc3339_seconds(checkpoint.saved).to_string()
}
