//! The format of a folder, where the user named none. If two readings are plausible, it asks.

use super::{
    Outcome, card, json, layouts,
    names::{self, Role},
    partitions, refuse, strays,
    triage::{File, Triage},
};
use crate::{
    Format::{self, Csv, Files, JsonLines, Npy, Text, Tokens, Zip},
    format::shard::magic,
    message::spelling::option,
};

/// More files than lie beside shards by chance, such as previews and label lists.
const STRAYS: u64 = 16;
const MANY_STRAYS: usize = 1000;
/// A table this large does not just label so few files.
const LARGE_TABLE: u64 = 64 << 10;
/// Files that average less are of the size of samples, and over the second of the size of shards.
const SMALL: u64 = 1 << 20;
const LARGE: u64 = 32 << 20;
/// Too few to be a dataset's samples, if they can be anything else.
const FEW: u64 = 16;

/// The files of one role.
#[derive(Clone, Copy)]
struct Tally<'a> {
    role: Role,
    count: u64,
    bytes: u64,
    largest: File<'a>,
    several_folders: bool,
}

impl Tally<'_> {
    fn mean(&self) -> u64 {
        self.bytes / self.count
    }

    fn is_textual(&self) -> bool {
        matches!(self.role, Role::Shard(Csv | Text) | Role::Json)
    }

    /// Small files in several folders.
    fn is_scattered(&self) -> bool {
        self.several_folders && self.mean() < SMALL
    }
}

fn tallies<'a>(folder: &Triage<'a>) -> Vec<Tally<'a>> {
    let mut all: Vec<Tally<'a>> = Vec::new();
    for file in folder.files_that(|role| role != Role::Side) {
        let (role, bytes) = (file.role, file.size.unwrap_or(1));
        let Some(tally) = all.iter_mut().find(|tally| tally.role == role) else {
            all.push(Tally { role, count: 1, bytes, largest: file, several_folders: false });
            continue;
        };
        tally.several_folders = tally.several_folders || file.folder() != tally.largest.folder();
        (tally.count, tally.bytes) = (tally.count + 1, tally.bytes.saturating_add(bytes));
        if file.size > tally.largest.size {
            tally.largest = file;
        }
    }
    all
}

/// How many files there are, and their bytes.
fn sum<'a>(tallies: impl IntoIterator<Item = &'a Tally<'a>>) -> (u64, u64) {
    let add =
        |(count, bytes): (u64, u64), it: &Tally| (count + it.count, bytes.saturating_add(it.bytes));
    tallies.into_iter().fold((0, 0), add)
}

/// Whether most are named as parts of a whole are, and not as samples.
fn are_named_as_shards(folder: &Triage<'_>, tally: &Tally<'_>) -> bool {
    let is_one = |file: &File<'_>| {
        let (name, stem) = (file.name(), names::stem_and_ending(file.path).0);
        let names_a_whole = names::has_word(name, &["corpus", "tokens"])
            || names::words(name).any(|word| names::split_word(word).is_some());
        super::series::member(name).is_some()
            || names::has_digits(stem) && names::has_word(stem, &["shard", "part", "chunk"])
            // `train_17.npy` may well be a sample.
            || names_a_whole && (!names::has_digits(stem) || tally.mean() >= SMALL)
            || matches!(tally.role, Role::Shard(Csv) | Role::Json | Role::Unknown) && partitions::in_key(file.path).next().is_some()
    };
    2 * folder.files_that(|role| role == tally.role).filter(is_one).count() as u64 > tally.count
}

/// Settles the format, and leaves in only what is read in it. Gives the splits that a dataset card
/// declares too.
pub(super) fn settle(folder: &mut Triage<'_>) -> Outcome<(Format, Option<card::Splits>)> {
    let (format, splits) = match folder.inputs.request.format {
        Some(Files) => (Files, None),
        None if are_archives(folder) => {
            strays::keep(folder, Zip, None)?;
            (Zip, None)
        }
        Some(format) => {
            strays::keep(folder, format, None)?;
            (format, card::follow(folder, false)?)
        }
        None => detect(folder)?,
    };
    folder.recognised.partitions = partitions::of(format, folder.files().map(|file| file.path));
    Ok((format, splits))
}

/// Whether it holds zip archives of samples and at most their labels, and not a zip for each sample.
fn are_archives(folder: &Triage<'_>) -> bool {
    let is_an_archive = |file: File<'_>| names::is_an_archive(file.path);
    if !folder.files_that(|role| role == Role::Sample).all(is_an_archive) {
        return false;
    }
    let all = tallies(folder);
    let Some(zips) = all.iter().find(|it| it.role == Role::Sample) else { return false };
    let are_labels =
        |it: &Tally| it.count <= FEW && (it.is_textual() || matches!(it.role, Role::Labels(_)));
    let is_few = zips.count <= FEW;
    let is_named = || is_few && are_named_as_archives(folder) || are_named_as_shards(folder, zips);
    all.iter().all(|it| it.role == Role::Sample || are_labels(it))
        && !folder.inputs.request.keyed
        && (zips.count == 1 || zips.mean() >= if is_few { SMALL } else { LARGE } || is_named())
}

/// As `train2017.zip` or `images.zip` is.
fn are_named_as_archives(folder: &Triage<'_>) -> bool {
    folder.files_that(|role| role == Role::Sample).any(|file| {
        names::has_word(file.name(), &["images", "masks", "labels", "annotations", "videos"])
            || names::words(file.name()).any(|word| names::split_word(word).is_some())
    })
}

fn detect(folder: &mut Triage<'_>) -> Outcome<(Format, Option<card::Splits>)> {
    strays::leave_out_tables(folder);
    // A card can settle a doubt, and say that what looks like a tree of files is tables.
    let may_be_tables = folder.files_that(Role::is_media).nth(MANY_STRAYS).is_none()
        && folder.has_role(|role| matches!(role, Role::Shard(_) | Role::Json));
    let (mut choice, reasons) = (choose(folder, false), folder.recognised.left_out.len());
    let splits = match choice {
        Ok(None) if !may_be_tables => return Ok((Files, None)),
        Err(needs @ super::Halt::Needs(_)) => return Err(needs),
        _ => card::follow(folder, matches!(choice, Ok(None)))?,
    };
    if splits.is_some() || folder.recognised.left_out.len() > reasons {
        choice = choose(folder, splits.is_some());
    }
    let Some((format, role)) = choice? else { return Ok((Files, None)) };
    strays::keep(folder, format, Some(role)).map(|()| (format, splits))
}

/// A format and the role of its shards, or `None` for a tree of files.
type Choice = Option<(Format, Role)>;

fn ask<T>(what: impl std::fmt::Display) -> Outcome<T> {
    refuse(format_args!("holds {what}; say which to read with {}", option("format")))
}

fn either<T>(tally: &Tally<'_>, what: &str, part: &str, format: Format) -> Outcome<T> {
    refuse(format_args!(
        "holds {what} such as {}; give {} if each {part} is a sample, or {} if each file is one",
        tally.largest.key,
        option("format").choice(format.name()),
        option("format").choice("files")
    ))
}

/// `declared` says that a card calls these files data.
fn choose(folder: &Triage<'_>, declared: bool) -> Outcome<Choice> {
    let (request, mut all) = (folder.inputs.request, tallies(folder));
    let labels = all.extract_if(.., |it| matches!(it.role, Role::Labels(_))).last();
    let of = |role: Role| all.iter().find(|tally| tally.role == role);
    if let Some(tally) = of(Role::Shard(Tokens)).or(of(Role::Shard(Npy)))
        && request.is_of_tokens()
    {
        return Ok(Some((Tokens, tally.role)));
    }
    if let (Some(Tally { role: role @ Role::Labels(format), .. }), true) = (labels, all.is_empty())
    {
        return Ok(Some((format, role)));
    }

    let mut kinds: Vec<&Tally> =
        all.iter().filter(|it| matches!(it.role, Role::Shard(_)) && !it.is_textual()).collect();
    if let Some(unknown) = of(Role::Unknown)
        && unknown.count > sum(kinds.clone()).0
        && all.iter().all(|other| other.role == Role::Unknown || other.bytes < unknown.bytes)
    {
        return by_content(folder, unknown);
    }
    kinds.extend(rival_text(folder, &all, &kinds));
    let Some(&first) = kinds.first() else { return Ok(None) };
    let is_named = declared || are_named_as_shards(folder, first);
    if are_outnumbered(folder, &all, &kinds, is_named)? {
        return Ok(None);
    }
    let is_a_feature =
        |it: &&Tally| matches!(it.role, Role::Shard(Npy | Tokens)) && it.is_scattered();
    match kinds[..] {
        [only] => by_role(folder, only, is_named, declared),
        _ if kinds.iter().all(is_a_feature) => Ok(None),
        _ => {
            let named = kinds.iter().map(|it| format!("{} ({})", name_of(it.role), it.largest.key));
            ask(format_args!("shards of several formats: {}", Vec::from_iter(named).join(", ")))
        }
    }
}

/// The largest kind of text, if it may be the shards in spite of the `binary` kinds.
fn rival_text<'a>(
    folder: &Triage<'_>,
    all: &'a [Tally],
    binary: &[&Tally],
) -> Option<&'a Tally<'a>> {
    let text = all.iter().filter(|it| it.is_textual()).max_by_key(|text| text.bytes)?;
    let rivals =
        binary.iter().filter(|it| (it.role, text.role) != (Role::Shard(JsonLines), Role::Json));
    let (count, bytes) = sum(rivals.copied());
    (binary.is_empty() || count > 0 && text.bytes > bytes && are_named_as_shards(folder, text))
        .then_some(text)
}

/// Whether the files beside these `kinds` of shard, of which there is at least one, make the folder
/// a tree of files. If that is in doubt, it asks.
fn are_outnumbered(
    folder: &Triage<'_>,
    all: &[Tally],
    kinds: &[&Tally],
    is_named: bool,
) -> Outcome<bool> {
    let (first, (count, bytes)) = (kinds[0], sum(kinds.iter().copied()));
    // `.json` beside JSON Lines may well be more of them.
    let is_kin = |it: &Tally| {
        (first.role, it.role) == (Role::Shard(JsonLines), Role::Json)
            && (it.count <= count || are_named_as_shards(folder, it))
    };
    let (loose, loose_bytes) =
        sum(all.iter().filter(|it| !is_kin(it) && kinds.iter().all(|kind| kind.role != it.role)));
    let outweighed = loose_bytes >= bytes || first.is_textual() && bytes < LARGE_TABLE;
    // Captions and labels may outnumber what they describe.
    let (media, _) = sum(all.iter().find(|it| it.role == Role::Sample));
    if first.is_textual() && !is_named && 4 * media >= count && (outweighed || media > STRAYS) {
        return Ok(true);
    }
    let is_a_corpus = first.role == Role::Shard(Tokens) && is_named && loose <= STRAYS;
    if loose < count || !outweighed && loose <= STRAYS + 4 * count || is_a_corpus {
        return Ok(false);
    }
    // These are as often a sample's features or a folder's labels as they are shards.
    let doubtful =
        |it: &&Tally| matches!(it.role, Role::Shard(Npy | Tokens | JsonLines)) || it.is_textual();
    let is_a_tree = match kinds.iter().all(doubtful) {
        true => !(is_named && loose == count && count <= FEW),
        false => loose > 2 * count && (outweighed || !is_named),
    };
    if is_a_tree {
        return Ok(true);
    }
    let (format, example) = (name_of(first.role), first.largest.key);
    ask(format_args!("both ordinary files and {format} shards ({example})"))
}

fn name_of(role: Role) -> &'static str {
    if let Role::Shard(format) = role { format.name() } else { "json" }
}

/// For the one kind of file that could hold many samples.
fn by_role(
    folder: &Triage<'_>,
    tally: &Tally<'_>,
    is_named: bool,
    declared: bool,
) -> Outcome<Choice> {
    let (largest, lone) = (&tally.largest, tally.count == 1);
    let shards = |format| Ok(Some((format, tally.role)));
    let is_a_tree = tally.is_scattered();
    // One folder that is selected from a tree says nothing by being small.
    let is_all = largest.folder().is_empty() || folder.inputs.objects.about().complete;
    let is_few = tally.count <= FEW && !tally.several_folders && is_all;
    // A key list is not looked into, unless its names say that it is of shards.
    let may_look = largest.size.is_some() || is_named;
    let is_large = !tally.several_folders && tally.mean() >= LARGE;
    let has_rows = is_named || is_few || is_large || folder.inputs.request.named && !is_a_tree;
    match tally.role {
        Role::Shard(format @ (Npy | Csv)) if has_rows => shards(format),
        Role::Shard(Npy | Csv) if is_a_tree => Ok(None),
        Role::Shard(Npy) => either(tally, "arrays", "row", Npy),
        Role::Shard(Csv) => either(tally, "tables", "row", Csv),
        Role::Shard(Tokens) => {
            let ending = names::stem_and_ending(largest.path).1;
            let is_indexed = folder.is_indexed(largest);
            let is_in_a_corpus = ["train", "val", "test", "token", "shard", "document", "corpus"]
                .iter()
                .any(|word| largest.path.contains(word))
                && (lone || tally.mean() >= SMALL);
            // `.bin` is also what people call any file of bytes.
            if !(is_named || is_indexed || is_in_a_corpus || ending == "ds") {
                return Ok(None);
            }
            let is_listed = folder.exists(&format!("{}index.json", largest.folder()));
            if is_indexed || is_listed || ending == "ds" || folder.inputs.listing.is_none() {
                return shards(Tokens);
            }
            refuse(format_args!(
                "holds .bin files such as {}, which may be tokens; give {} and {} to read them so \
                 (the type only if they have no header), or {}",
                largest.key,
                option("dtype"),
                option("sequence_length"),
                option("format").choice("files")
            ))
        }
        Role::Shard(Text) if declared => shards(Text),
        Role::Shard(Text)
            if is_named
                || tally.mean() >= SMALL
                || lone && may_look && magic::has_lines(&folder.head_of(largest)?) =>
        {
            either(tally, "text", "line", Text)
        }
        Role::Json if may_look && json::are_shards(folder, largest, is_named, is_few)? => {
            shards(JsonLines)
        }
        Role::Shard(format) if format != Text => shards(format),
        _ => Ok(None),
    }
}

/// For names that say nothing. Small files are not looked into in a store, or one sample that
/// stalls could hold up every opening.
fn by_content(folder: &Triage<'_>, unknown: &Tally<'_>) -> Outcome<Choice> {
    let (inputs, largest) = (&folder.inputs, &unknown.largest);
    let is_named = are_named_as_shards(folder, unknown);
    let is_numbered = super::series::member(largest.name()).is_some();
    let is_large = largest.size >= Some(SMALL);
    let is_listed = largest.size.is_some();
    if is_large || is_numbered || inputs.request.named || is_listed && (is_named || inputs.is_local)
    {
        let head = folder.head_of(largest)?;
        if let Some(format) = magic::by_magic(&head) {
            return Ok(Some((format, Role::Unknown)));
        }
        if is_named && magic::has_lines(&head) && layouts::foreign(largest.path).is_none() {
            return either(unknown, "text", "line", Text);
        }
    }
    match layouts::foreign(largest.path).filter(|_| inputs.listing.is_some()) {
        Some(format) => refuse(format_args!(
            "holds {format} files such as {}, which tailcut does not read; write them as Parquet \
             or WebDataset, or give {} if each file is a sample",
            largest.key,
            option("format").choice("files")
        )),
        None => Ok(None),
    }
}
