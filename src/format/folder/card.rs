//! A Hugging Face dataset card, whose `configs` say which files make each split.

use globset::{GlobBuilder, GlobSet};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Intent, Outcome,
    names::Role,
    refuse,
    triage::{File, Triage},
};
use crate::message::{spelling::option, words::some_of};

/// The first has its YAML between two lines of dashes, and the second is nothing else.
pub(super) const CARDS: [&str; 2] = ["README.md", ".huggingface.yaml"];
/// The longest cards, with thousands of configurations, have a few MiB before their text.
const MAX_HEAD: u64 = 16 << 20;

pub(super) struct CardSplit {
    pub name: String,
    patterns: Vec<String>,
    globs: GlobSet,
}

pub(super) type Splits = Vec<CardSplit>;

impl CardSplit {
    pub fn has(&self, key: &str) -> bool {
        self.globs.is_match(key)
    }

    /// Refuses a folder that lacks a file which is named in full, and follows the patterns' order.
    pub fn apply(&self, folder: &mut Triage<'_>, is_alone: bool) -> Outcome<()> {
        let is_missing = |path: &&String| {
            !path.contains(['*', '?', '[', '{']) && !folder.exists(path) && folder.wants(path)
        };
        if let Some(path) = self.patterns.iter().find(is_missing) {
            return super::lacks("its dataset card", path);
        }
        if is_alone && self.patterns.len() > 1 {
            let place =
                |file: File<'_>| (self.globs.matches(file.path).first().copied(), file.number);
            let mut places: Vec<_> = folder.files().map(place).collect();
            places.sort_unstable();
            folder.order = places.into_iter().map(|(_, number)| number).collect();
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Card {
    configs: Vec<CardConfig>,
}

#[derive(Deserialize)]
struct CardConfig {
    config_name: Option<String>,
    #[serde(default)]
    default: bool,
    data_dir: Option<String>,
    data_files: Option<Several<DataFiles>>,
    #[serde(flatten)]
    settings: std::collections::BTreeMap<String, Value>,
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
    CardSplit { split: Value, path: Several<String> },
}

/// Whether a setting of the readers of tables and text changes what a sample is.
fn is_unheeded(name: &str, value: &Value) -> bool {
    let is_among =
        |usual: &[&str]| value.as_str().is_some_and(|it| usual.contains(&&*it.to_lowercase()));
    match name {
        _ if value.is_null() => false,
        "sep" | "delimiter" => !is_among(&[",", "\t", "\\t", ";", "|"]),
        "encoding" => !is_among(&["utf-8", "utf8", "utf-8-sig", "utf-16", "ascii"]),
        "quotechar" => !is_among(&["\""]),
        "quoting" => *value == 3,
        "header" => *value != 0 && *value != "infer",
        "sample_by" => *value != "line",
        "names" | "column_names" | "columns" | "usecols" | "index_col" | "filters" | "field" => {
            true
        }
        "skiprows" | "skipfooter" | "nrows" | "comment" | "escapechar" | "lineterminator" => true,
        _ => false,
    }
}

impl<T> Several<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::Many(all) => all,
            Self::One(one) => std::slice::from_ref(one),
        }
    }
}

impl CardConfig {
    fn name(&self) -> &str {
        self.config_name.as_deref().unwrap_or("default")
    }

    /// With no `data_files` there is one split without a name, and the files' names tell theirs.
    fn splits(&self) -> Option<Splits> {
        let mut patterns: Vec<(String, Vec<&str>)> = Vec::new();
        for files in self.data_files.as_ref().map_or(&[][..], Several::all) {
            let (split, paths) = match files {
                DataFiles::Pattern(path) => ("train".to_owned(), std::slice::from_ref(path)),
                DataFiles::CardSplit { split, path } => {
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
        let in_full = |path: &str| {
            let parts = folder.split('/').chain(path.split('/'));
            let path = Vec::from_iter(parts.filter(|part| !matches!(*part, "" | "."))).join("/");
            // `**.csv` is in many cards, and means every folder.
            path.replace("**.", "**/*.")
        };
        let compile = |(name, paths): (String, Vec<&str>)| {
            let (patterns, mut globs) =
                (Vec::from_iter(paths.into_iter().map(in_full)), GlobSet::builder());
            for pattern in &patterns {
                globs.add(GlobBuilder::new(pattern).literal_separator(true).build().ok()?);
            }
            Some(CardSplit { name, patterns, globs: globs.build().ok()? })
        };
        patterns.into_iter().map(compile).collect()
    }
}

fn parse(key: &str, card: &[u8]) -> Result<Vec<CardConfig>, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(card);
    let mut lines = text.trim_start().lines().peekable();
    if lines.next_if(|line| line.trim_end() == "---").is_none() && key == CARDS[0] {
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

fn unusable<T>(card: &str, why: impl std::fmt::Display) -> Outcome<T> {
    refuse(format_args!(
        "has a dataset card {why}. To read the files without it, leave out {card} with {}",
        option("exclude")
    ))
}

/// The card that has configurations, and those.
fn read(folder: &Triage<'_>) -> Outcome<Option<(&'static str, Vec<CardConfig>)>> {
    for card in CARDS.into_iter().rev() {
        if folder.size_of(card) > Some("configs:\n- ".len() as u64) {
            let configs = parse(card, &folder.starts(&[card], MAX_HEAD)?[0]).or_else(|why| {
                unusable(card, format_args!("whose configs cannot be read: {why}"))
            })?;
            if !configs.is_empty() {
                return Ok(Some((card, configs)));
            }
        }
    }
    Ok(None)
}

/// Leaves in only the files of the configuration that is meant, and gives its splits. A folder that
/// `looks_like_a_tree` stays whole if the card names ordinary files.
pub(super) fn follow(folder: &mut Triage<'_>, looks_like_a_tree: bool) -> Outcome<Option<Splits>> {
    let Some(listing) = folder.inputs.listing else { return Ok(None) };
    let Some((card, configs)) = read(folder)? else { return Ok(None) };
    let data: Vec<_> = folder.files_that(|role| role != Role::Side).collect();
    let has = |splits: &Splits, file: &File<'_>| splits.iter().any(|split| split.has(file.path));
    let mut present = Vec::new();
    for config in &configs {
        let Some(splits) = config.splits() else {
            return unusable(card, format_args!("with a wrong pattern under {}", config.name()));
        };
        if data.iter().any(|file| has(&splits, file)) {
            present.push((config, splits));
        }
    }
    let listed = || data.iter().filter(|file| present.iter().any(|(_, it)| has(it, file)));
    if present.is_empty() || looks_like_a_tree && listed().any(|file| file.role.is_media()) {
        return Ok(None);
    }
    let default = configs
        .iter()
        .find(|it| it.default)
        .or_else(|| configs.iter().find(|it| it.name() == "default"));
    let is_selected = listing.is_a_part || !folder.inputs.objects.about().complete;
    let by_default = present
        .iter()
        .position(|(it, _)| default.is_some_and(|default| default.name() == it.name()));
    // A selection that lies within one configuration is meant whole.
    let by_selection =
        || present.iter().position(|(_, splits)| listed().all(|file| has(splits, file)));
    let meant = match by_default {
        _ if listing.is_a_part => by_selection(),
        None if present.len() == 1 && (is_selected || default.is_none()) => Some(0),
        by_default => by_default,
    };
    let Some(meant) = meant else {
        if folder.inputs.request.purpose == Intent::Warming {
            folder.recognised.lenient = true;
            return Ok(None);
        }
        let absent = default.filter(|_| by_default.is_none() && !is_selected);
        let absent = absent.map(|it| format!(" (not its default, {})", it.name()));
        return unusable(
            card,
            format_args!(
                "with several configurations, of which it holds {}{}; select the files of one, such as {}, with {}",
                some_of(present.iter().map(|(config, _)| config.name()), 12),
                absent.unwrap_or_default(),
                listed().next().map(|file| file.key).unwrap_or_default(),
                option("include")
            ),
        );
    };
    let (config, splits) = present.swap_remove(meant);
    if let Some((setting, _)) =
        config.settings.iter().find(|(name, value)| is_unheeded(name, value))
    {
        return unusable(card, format_args!("that sets {setting}, which tailcut does not heed"));
    }
    folder.recognised.layout = Some(format!("Hugging Face Hub, configuration {}", config.name()));
    folder.is_a_part = !present.is_empty();
    folder.leave_out(|_, file| {
        (file.role != Role::Side && !has(&splits, file)).then_some("not named in the dataset card")
    });
    Ok(config.data_files.is_some().then_some(splits))
}
