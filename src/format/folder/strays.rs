//! What lies among the data and is none.

use std::collections::HashSet;

use super::{
    Intent, LeftOut, Outcome,
    names::{self, Role},
    triage::{File, Triage},
};
use crate::Format::{
    self, Arrow, Csv, FfRecord, JsonLines, Npy, Parquet, Text, TfRecord, Tokens, WebDataset, Zip,
};

pub(super) fn leave_out_hidden(folder: &mut Triage<'_>) {
    if folder.inputs.listing.is_none_or(|listing| listing.shows_hidden) {
        return;
    }
    if folder.inputs.request.purpose == Intent::Everything {
        let has_some = folder.files().any(|file| names::is_hidden(file.path));
        folder.recognised.lenient = has_some;
    } else {
        folder.leave_out(|_, file| names::is_hidden(file.path).then_some(LeftOut::HIDDEN));
    }
}

fn stem<'a>(file: &File<'a>) -> &'a str {
    &file.path[..file.folder().len() + names::stem_and_ending(file.path).0.len()]
}

/// A table that has the name of a shard is about it, as those of img2dataset and Dolma are.
pub(super) fn leave_out_tables(folder: &mut Triage<'_>) {
    let is_a_table = |role| matches!(role, Role::Shard(Parquet | Csv | JsonLines));
    if folder.inputs.request.named || !folder.has_role(is_a_table) {
        return;
    }
    // An array with a plain table may be a sample with its labels.
    let is_packed = folder.files_that(is_a_table).all(|table| table.path.ends_with(".csv.gz"));
    let is_described = |role| match role {
        Role::Shard(Npy) => is_packed,
        _ => matches!(role, Role::Shard(WebDataset | TfRecord)),
    };
    let described: HashSet<&str> = folder.files_that(is_described).map(|it| stem(&it)).collect();
    if described.len() >= folder.files_that(is_a_table).count() {
        let is_about_one =
            |file: &File<'_>| is_a_table(file.role) && described.contains(stem(file));
        folder.leave_out(|_, file| is_about_one(file).then_some("a table about a shard"));
    }
}

/// Leaves in only the shards of `format`. `role` is theirs, unless the user named the format.
pub(super) fn keep(folder: &mut Triage<'_>, format: Format, role: Option<Role>) -> Outcome<()> {
    let inputs = folder.inputs;
    let is_of_a_manifest = inputs.objects.reading().is_some_and(|made| made.format == format);
    // Shards that are named one by one are meant, whatever they are called.
    if inputs.request.named || inputs.objects.objects() == 1 || is_of_a_manifest {
        return Ok(());
    }
    let is_a_zip = |file: &File<'_>| file.path.to_ascii_lowercase().ends_with(".zip");
    if format == Zip && folder.files().any(|file| is_a_zip(&file)) {
        folder.leave_out(|_, file| (!is_a_zip(file)).then_some("not in the shards' format"));
        return Ok(());
    }
    if format == JsonLines && role != Some(Role::Unknown) {
        let shards = super::json::shards(folder)?;
        shards.iter().for_each(|file| folder.set_role(file, Role::Shard(JsonLines)));
    }
    let has = |role: &Role| folder.has_role(|other| other == *role);
    let second = match format {
        Tokens => Role::Shard(Npy),
        // Record files have no settled ending, and `.bin` says little.
        TfRecord | FfRecord => Role::Shard(Tokens),
        _ => Role::Labels(format),
    };
    let role = role.filter(has).or([Role::Shard(format), second].into_iter().find(has));
    let role = role.map(|role| if role == Role::Json { Role::Shard(JsonLines) } else { role });
    let candidates = folder.files_that(|it| role.map_or(it != Role::Side, |role| it == role));
    let Some(largest) = candidates.max_by_key(|file| file.size) else {
        folder.leave_out(|_, _| Some(LeftOut::SIDE));
        return Ok(());
    };
    let ending = |file: &File<'_>| names::stem_and_ending(file.path).1.to_ascii_lowercase();
    let is_like_it = |file: &File<'_>| match largest.role {
        role if role != file.role => false,
        Role::Sample => ending(file) == ending(&largest),
        Role::Unknown => {
            names::has_digits(file.name())
                || !names::has_digits(largest.name())
                || !ending(file).is_empty() && ending(file) == ending(&largest)
        }
        _ => true,
    };
    // Spark, Hive and pyarrow keep what is not data under such names.
    let reserves = matches!(format, Parquet | Arrow) && folder.is_meant_whole();
    let is_reserved = |file: &File<'_>| {
        reserves && file.path.split('/').any(|part| part.starts_with('_') && !part.contains('='))
    };
    let is_meant = inputs.request.keyed && inputs.request.format.is_some();
    let has_others = folder.files().any(|file| is_like_it(&file) && !is_reserved(&file));
    folder.leave_out(|_, file| match file.role {
        // A key list means whatever could be in the format that it comes with.
        Role::Json | Role::Sample | Role::Unknown | Role::Shard(Csv | Text) if is_meant => None,
        _ if is_like_it(file) => (has_others && is_reserved(file)).then_some(LeftOut::HIDDEN),
        Role::Side | Role::Labels(_) => Some(LeftOut::SIDE),
        _ => Some("not in the shards' format"),
    });
    Ok(())
}
