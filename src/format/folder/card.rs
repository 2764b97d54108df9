//! A Hugging Face dataset card, whose `configs` say which files make each split.

use globset::{GlobBuilder, GlobSet};
use serde::{Deserialize, de::IgnoredAny};

use super::{Purpose, Step, names::Role, refuse, sieve::Sieve};
use crate::{spelling::option, words::some_of};

const CARD: &str = "README.md";
/// The longest cards, with thousands of configurations, have a few MiB before their text.
const MAX_HEAD: u64 = 16 << 20;

/// Each split's name, and which keys are in it.
pub(super) type Splits = Vec<(String, GlobSet)>;

#[derive(Deserialize)]
struct Card {
    configs: Vec<Config>,
}

#[derive(Deserialize)]
struct Config {
    config_name: Option<String>,
    #[serde(default)]
    default: bool,
    data_dir: Option<String>,
    data_files: Option<Several<DataFiles>>,
    #[serde(flatten)]
    settings: std::collections::BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Several<T> {
    Many(Vec<T>),
    One(T),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum DataFiles {
    Pattern(String),
    Split { split: serde_json::Value, path: Several<String> },
}

/// Settings of the readers of CSV, JSON and text that change what a sample is.
const UNHEEDED: [&str; 8] =
    ["names", "column_names", "header", "skiprows", "comment", "escapechar", "field", "sample_by"];

impl<T> Several<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::Many(all) => all,
            Self::One(one) => std::slice::from_ref(one),
        }
    }
}

impl Config {
    fn name(&self) -> &str {
        self.config_name.as_deref().unwrap_or("default")
    }

    /// With no `data_files` there is one split without a name, and the files' names tell theirs.
    fn splits(&self) -> Option<Splits> {
        let mut patterns: Vec<(String, Vec<&str>)> = Vec::new();
        for files in self.data_files.as_ref().map_or(&[][..], Several::all) {
            let (split, paths) = match files {
                DataFiles::Pattern(path) => ("train".to_owned(), std::slice::from_ref(path)),
                DataFiles::Split { split, path } => {
                    (split.as_str().map_or_else(|| split.to_string(), str::to_owned), path.all())
                }
            };
            let paths = paths.iter().map(String::as_str);
            match patterns.last_mut().filter(|(last, _)| *last == split) {
                Some((_, all)) => all.extend(paths),
                None => patterns.push((split, paths.collect())),
            }
        }
        if self.data_files.is_none() {
            patterns.push((String::new(), vec!["**"]));
        }
        let folder = self.data_dir.as_deref().unwrap_or_default();
        let compile = |(split, paths): (String, Vec<&str>)| {
            let mut globs = GlobSet::builder();
            for path in paths {
                let parts = folder.split('/').chain(path.split('/'));
                let path =
                    Vec::from_iter(parts.filter(|part| !matches!(*part, "" | "."))).join("/");
                // `**.csv` is in many cards, and means every folder.
                let path = path.replace("**.", "**/*.");
                globs.add(GlobBuilder::new(&path).literal_separator(true).build().ok()?);
            }
            Some((split, globs.build().ok()?))
        };
        patterns.into_iter().map(compile).collect()
    }
}

/// The configurations in the YAML between a card's first two lines of dashes.
fn parse(card: &[u8]) -> Result<Vec<Config>, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(card);
    let mut lines = text.trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return Ok(Vec::new());
    }
    // The rest, such as every feature of every configuration, can be far longer.
    let lines = lines.take_while(|line| line.trim_end() != "---");
    let mut lines = lines.skip_while(|line| !line.starts_with("configs:"));
    let Some(first) = lines.next() else { return Ok(Vec::new()) };
    let rest = lines.take_while(|line| !line.starts_with(char::is_alphabetic));
    let yaml = Vec::from_iter([first].into_iter().chain(rest)).join("\n");
    match serde_saphyr::from_str::<Card>(&yaml) {
        Ok(card) => Ok(card.configs),
        // Early cards have only a list of names there.
        Err(_) if !yaml.contains("data_files") && !yaml.contains("data_dir") => Ok(Vec::new()),
        Err(error) => Err(error.to_string().lines().next().unwrap_or_default().to_owned()),
    }
}

fn unusable<T>(why: impl std::fmt::Display) -> Step<T> {
    refuse(format_args!(
        "has a dataset card {why}. To read the files without it, leave out {CARD} with {}",
        option("exclude")
    ))
}

/// Whether there is a card with room for a configuration.
pub(super) fn is_there(folder: &Sieve<'_>) -> bool {
    folder.size_of(CARD) > Some("---\nconfigs:\n".len() as u64)
}

/// Leaves in only the files of the configuration that is meant, and gives its splits.
pub(super) fn follow(folder: &mut Sieve<'_>) -> Step<Option<Splits>> {
    let Some(listing) = folder.sight.listing.filter(|_| is_there(folder)) else {
        return Ok(None);
    };
    let configs = parse(&folder.starts(&[CARD], MAX_HEAD)?[0])
        .or_else(|why| unusable(format_args!("whose configs cannot be read: {why}")))?;
    let data: Vec<_> = folder.files_that(|role| role != Role::Side).collect();
    let data = data.iter();
    let has = |splits: &Splits, key: &str| splits.iter().any(|(_, globs)| globs.is_match(key));
    let mut present = Vec::new();
    for config in &configs {
        let Some(splits) = config.splits() else {
            return unusable(format_args!("with a wrong pattern under {}", config.name()));
        };
        if data.clone().any(|file| has(&splits, file.path)) {
            present.push((config, splits));
        }
    }
    let listed = || data.clone().filter(|file| present.iter().any(|(_, it)| has(it, file.path)));
    // A selection that lies within one configuration is meant whole.
    let is_meant = |(config, splits): &(&Config, Splits)| match listing.is_a_part {
        true => listed().all(|file| has(splits, file.path)),
        false => present.len() == 1 || config.default,
    };
    let by_name =
        || present.iter().position(|(it, _)| !listing.is_a_part && it.name() == "default");
    let wish = folder.sight.wish;
    if present.is_empty() {
        return Ok(None);
    }
    let Some(meant) = present.iter().position(is_meant).or_else(by_name) else {
        if wish.purpose == Purpose::Warming {
            folder.recognised.lenient = true;
            return Ok(None);
        }
        let example = data.clone().find(|file| has(&present[0].1, file.path)).map(|it| it.key);
        return unusable(format_args!(
            "with several configurations: {}; select the files of one, such as {}, with {}",
            some_of(present.iter().map(|(config, _)| config.name()), 12),
            example.unwrap_or_default(),
            option("include")
        ));
    };
    let (config, splits) = present.swap_remove(meant);
    if let Some(setting) = UNHEEDED.iter().find(|it| config.settings.contains_key(**it)) {
        return unusable(format_args!("that sets {setting}, which tailcut does not heed"));
    }
    folder.recognised.layout = Some(format!("Hugging Face Hub, configuration {}", config.name()));
    folder.is_a_part = !present.is_empty();
    folder.leave_out(|_, file| {
        (file.role != Role::Side && !has(&splits, file.path))
            .then_some("not named in the dataset card")
    });
    Ok(config.data_files.is_some().then_some(splits))
}
