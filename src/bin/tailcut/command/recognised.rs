//! Says what a folder was taken for, and what was left out.

use tailcut::{
    Format,
    blocking::Dataset,
    internal::{LeftOut, Recognised},
};

use super::words::{count, number};

/// `3 parquet shards (LitData) of the split train`.
fn what(data: &Dataset, Recognised { layout, splits, split, .. }: &Recognised) -> String {
    let objects = match data.format() {
        Format::Files => count(data.objects(), "file"),
        format => count(data.objects(), &format!("{format} shard")),
    };
    let layout = layout.as_ref().map(|layout| format!(" ({layout})")).unwrap_or_default();
    match (split, &splits[..]) {
        (Some(split), _) => format!("{objects}{layout} of the split {split}"),
        (None, [_, _, ..]) => format!("{objects}{layout} of the splits {}", splits.join(", ")),
        _ => objects + &layout,
    }
}

pub fn litter(data: &Dataset) -> Option<String> {
    match data.left_out() {
        0 => None,
        1 => Some("left out 1 folder marker or system file".to_owned()),
        many => Some(format!("left out {} folder markers and system files", number(many))),
    }
}

/// One line, unless tailcut read just what the user said.
pub fn choice(data: &Dataset, named: Option<Format>) -> Option<String> {
    let recognised = data.recognised();
    let others =
        recognised.left_out.iter().filter(|it| !it.is_by_pattern()).map(|it| it.count).sum();
    let what = what(data, &recognised);
    match others {
        0 if named.is_some() || data.format() == Format::Files => None,
        0 => Some(format!("reading {what}")),
        _ => Some(format!("reading {what}, and passing over {}", count(others, "other file"))),
    }
}

pub fn in_brief(data: &Dataset, named: Option<Format>) -> impl Iterator<Item = String> {
    choice(data, named).into_iter().chain(litter(data))
}

/// The same, and a line for each reason.
pub fn in_full(data: &Dataset, named: Option<Format>) -> impl Iterator<Item = String> {
    let line = |LeftOut { why, count: files, example }| {
        let such_as = if files > 1 { " such as" } else { "," };
        format!("left out {}{such_as} {example}: {why}", count(files, "file"))
    };
    in_brief(data, named).chain(data.recognised().left_out.into_iter().map(line))
}
