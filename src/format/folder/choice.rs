//! The format of a folder, where the user named none. If two readings are plausible, it asks.

use super::{
    Step, card, json, layouts,
    names::{self, Role},
    partitions, refuse,
    sieve::{File, Sieve},
    strays,
};
use crate::{
    Format::{self, Csv, Files, JsonLines, Npy, Text, Tokens},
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
}

fn tallies<'a>(folder: &Sieve<'a>) -> Vec<Tally<'a>> {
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
fn are_named_as_shards(folder: &Sieve<'_>, tally: &Tally<'_>) -> bool {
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
pub(super) fn settle(folder: &mut Sieve<'_>) -> Step<(Format, Option<card::Splits>)> {
    let named = folder.sight.request.format;
    if named == Some(Files) {
        return Ok((Files, None));
    }
    let (format, splits) = match named {
        Some(format) => {
            strays::keep(folder, format, None)?;
            (format, card::follow(folder, false)?)
        }
        None => {
            strays::leave_out_tables(folder);
            // A card can settle a doubt, and say that what looks like a tree of files is tables.
            let is_media = |role| matches!(role, Role::Sample | Role::Unknown);
            let may_be_tables = folder.files_that(is_media).nth(MANY_STRAYS).is_none()
                && folder
                    .files_that(|role| matches!(role, Role::Shard(_) | Role::Json))
                    .next()
                    .is_some();
            let (mut choice, reasons) = (choose(folder, false), folder.recognised.left_out.len());
            let splits = match choice {
                Ok(None) if !may_be_tables => return Ok((Files, None)),
                Err(needs @ super::Halt::Needs(_)) => return Err(needs),
                _ => card::follow(folder, matches!(choice, Ok(None)))?,
            };
            if splits.is_some() || folder.recognised.left_out.len() > reasons {
                choice = choose(folder, splits.is_some());
            }
            let Some((format, role)) = choice? else {
                return Ok((Files, None));
            };
            strays::keep(folder, format, Some(role))?;
            (format, splits)
        }
    };
    folder.recognised.partitions = partitions::of(format, folder.files().map(|file| file.path));
    Ok((format, splits))
}

/// A format and the role of its shards, or `None` for a tree of files.
type Choice = Option<(Format, Role)>;

fn ask<T>(what: impl std::fmt::Display) -> Step<T> {
    refuse(format_args!("holds {what}; say which to read with {}", option("format")))
}

fn either<T>(tally: &Tally<'_>, what: &str, part: &str, format: Format) -> Step<T> {
    refuse(format_args!(
        "holds {what} such as {}; give {} if each {part} is a sample, or {} if each file is one",
        tally.largest.key,
        option("format").choice(format.name()),
        option("format").choice("files")
    ))
}

/// `declared` says that a card calls these files data.
fn choose(folder: &Sieve<'_>, declared: bool) -> Step<Choice> {
    let (request, mut all) = (folder.sight.request, tallies(folder));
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

    let is_textual = |it: &&Tally| matches!(it.role, Role::Shard(Csv | Text) | Role::Json);
    let is_binary = |it: &&Tally| matches!(it.role, Role::Shard(_)) && !is_textual(it);
    let mut found: Vec<&Tally> = all.iter().filter(is_binary).collect();
    if let Some(unknown) = of(Role::Unknown)
        && unknown.count > sum(found.clone()).0
        && all.iter().all(|other| other.role == Role::Unknown || other.bytes < unknown.bytes)
    {
        return by_content(folder, unknown);
    }
    let text = all.iter().filter(is_textual).max_by_key(|text| text.bytes).filter(|text| {
        let rivals =
            found.iter().filter(|it| (it.role, text.role) != (Role::Shard(JsonLines), Role::Json));
        let (count, bytes) = sum(rivals.copied());
        found.is_empty() || count > 0 && text.bytes > bytes && are_named_as_shards(folder, text)
    });
    found.extend(text);
    let Some(&tally) = found.first() else { return Ok(None) };

    let (count, bytes) = sum(found.clone());
    let is_named = declared || are_named_as_shards(folder, tally);
    // `.json` beside JSON Lines may well be more of them.
    let is_kin = |it: &Tally| {
        (tally.role, it.role) == (Role::Shard(JsonLines), Role::Json)
            && (it.count <= count || are_named_as_shards(folder, it))
    };
    let (loose, loose_bytes) =
        sum(all.iter().filter(|it| !is_kin(it) && found.iter().all(|f| f.role != it.role)));
    let outweighed = loose_bytes >= bytes || is_textual(&tally) && bytes < LARGE_TABLE;
    // Captions and labels may outnumber what they describe.
    let (media, _) = sum(of(Role::Sample));
    if is_textual(&tally) && !is_named && 4 * media >= count && (outweighed || media > STRAYS) {
        return Ok(None);
    }
    // These are as often a sample's features or a folder's labels as they are shards.
    let doubtful =
        |it: &&Tally| matches!(it.role, Role::Shard(Npy | Tokens | JsonLines)) || is_textual(it);
    let is_a_corpus = tally.role == Role::Shard(Tokens) && is_named && loose <= STRAYS;
    if loose >= count && (outweighed || loose > STRAYS + 4 * count) && !is_a_corpus {
        let is_a_tree = match found.iter().all(doubtful) {
            true => !(is_named && loose == count && count <= FEW),
            false => loose > 2 * count && (outweighed || !is_named),
        };
        if is_a_tree {
            return Ok(None);
        }
        let (format, example) = (name_of(tally.role), tally.largest.key);
        return ask(format_args!("both ordinary files and {format} shards ({example})"));
    }
    let is_scattered = |it: &&Tally| {
        matches!(it.role, Role::Shard(Npy | Tokens)) && it.several_folders && it.mean() < SMALL
    };
    if found.len() > 1 && !found.iter().all(is_scattered) {
        let kinds = found.iter().map(|it| format!("{} ({})", name_of(it.role), it.largest.key));
        return ask(format_args!(
            "shards of several formats: {}",
            Vec::from_iter(kinds).join(", ")
        ));
    }
    match found.len() {
        1 => by_role(folder, tally, is_named, declared),
        _ => Ok(None),
    }
}

fn name_of(role: Role) -> &'static str {
    if let Role::Shard(format) = role { format.name() } else { "json" }
}

/// For the one kind of file that could hold many samples.
fn by_role(folder: &Sieve<'_>, tally: &Tally<'_>, is_named: bool, declared: bool) -> Step<Choice> {
    let (largest, lone) = (&tally.largest, tally.count == 1);
    let shards = |format| Ok(Some((format, tally.role)));
    let is_a_tree = tally.several_folders && tally.mean() < SMALL;
    // One folder that is selected from a tree says nothing by being small.
    let is_all = largest.folder().is_empty() || folder.sight.objects.about().complete;
    let is_few = tally.count <= FEW && !tally.several_folders && is_all;
    // A key list is not looked into, unless its names say that it is of shards.
    let may_look = largest.size.is_some() || is_named;
    match tally.role {
        Role::Shard(format @ (Npy | Csv))
            if is_named || folder.sight.request.named && !is_a_tree =>
        {
            shards(format)
        }
        Role::Shard(Npy | Csv) if is_a_tree => Ok(None),
        Role::Shard(format @ (Npy | Csv))
            if is_few || !tally.several_folders && tally.mean() >= LARGE =>
        {
            shards(format)
        }
        Role::Shard(Npy) => either(tally, "arrays", "row", Npy),
        Role::Shard(Csv) => either(tally, "tables", "row", Csv),
        Role::Shard(Tokens) => {
            let (stem, ending) = names::stem_and_ending(largest.path);
            let is_indexed = folder.size_of(&format!("{}{stem}.idx", largest.folder())).is_some();
            let is_in_a_corpus = ["train", "val", "test", "token", "shard", "document", "corpus"]
                .iter()
                .any(|word| largest.path.contains(word))
                && (lone || tally.mean() >= SMALL);
            // `.bin` is also what people call any file of bytes.
            if !(is_named || is_indexed || is_in_a_corpus || ending == "ds") {
                return Ok(None);
            }
            let is_listed = folder.size_of(&format!("{}index.json", largest.folder())).is_some();
            if is_indexed || is_listed || ending == "ds" || folder.sight.listing.is_none() {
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
                || lone && may_look && magic::has_lines(&folder.glance(largest)?) =>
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
fn by_content(folder: &Sieve<'_>, unknown: &Tally<'_>) -> Step<Choice> {
    let (sight, largest) = (&folder.sight, &unknown.largest);
    let is_named = are_named_as_shards(folder, unknown);
    let is_numbered = super::series::member(largest.name()).is_some();
    let is_large = largest.size >= Some(SMALL);
    let is_listed = largest.size.is_some();
    if is_large || is_numbered || sight.request.named || is_listed && (is_named || sight.is_local) {
        let head = folder.glance(largest)?;
        if let Some(format) = magic::by_magic(&head) {
            return Ok(Some((format, Role::Unknown)));
        }
        if is_named && magic::has_lines(&head) && layouts::foreign(largest.path).is_none() {
            return either(unknown, "text", "line", Text);
        }
    }
    match layouts::foreign(largest.path).filter(|_| sight.listing.is_some()) {
        Some(name) => layouts::refuse_foreign(name, largest.key),
        None => Ok(None),
    }
}
