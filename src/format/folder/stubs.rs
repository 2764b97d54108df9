//! Files that only stand for data which has not arrived.

use super::{
    Intent, Outcome, incomplete,
    names::{self, Role},
    triage::Triage,
};
use crate::{format::stub, message::spelling::option};

/// What a name gets while its file is on its way.
const ENDINGS: [&str; 12] = [
    ".dvc",
    ".aria2",
    ".crdownload",
    ".download",
    ".filepart",
    "_.gstmp",
    ".incomplete",
    ".part",
    ".partial",
    ".tmp",
    "._COPYING_",
    ".inprogress",
];

/// The key of the data that a file stands for, and the ending that shows it.
fn stands_for(key: &str) -> Option<(&str, &'static str)> {
    let known = ENDINGS.iter().find_map(|&ending| Some((key.strip_suffix(ending)?, ending)));
    // rclone and AWS's command add eight random digits.
    let (data, ending) = known.unwrap_or((key, ""));
    let is_random = |digits: &str| {
        digits.len() == 8
            && digits.bytes().all(|it| it.is_ascii_hexdigit())
            && (known.is_some() || digits.parse::<u32>().is_err())
    };
    let data = match data.rsplit_once('.').filter(|(_, digits)| is_random(digits)) {
        Some((data, _)) => data,
        None => known?.0,
    };
    (ending == ".dvc" || !matches!(names::role(data), Role::Unknown | Role::Side))
        .then_some((data, ending))
}

pub(super) fn check_names(folder: &mut Triage<'_>) -> Outcome<()> {
    if folder.inputs.listing.is_none() || folder.inputs.request.purpose == Intent::Everything {
        return Ok(());
    }
    let mut any = false;
    for file in folder.files_that(|role| matches!(role, Role::Unknown | Role::Side)) {
        let Some((data, ending)) = stands_for(file.path) else { continue };
        let is_there = folder.exists(data)
            || !folder.inputs.objects.starting_with(&format!("{data}/")).is_empty();
        // aria2 writes in place, and removes its own file when it is done.
        if (!is_there || ending == ".aria2")
            && folder.inputs.listing.is_some_and(|it| (it.selects)(data))
        {
            let advice = if ending == ".dvc" {
                "run \"dvc pull\""
            } else {
                "finish writing or downloading it"
            };
            return incomplete(format_args!(
                "holds {}, which only stands for {data}; {advice}, or leave out \"{data}*\" with {}",
                file.key,
                option("exclude")
            ));
        }
        any = true;
    }
    if any {
        folder.leave_out(|_, file| stands_for(file.path).map(|_| "stands for another file"));
    }
    Ok(())
}

/// Finds a clone without its large files now, and not in the middle of an epoch.
pub(super) fn check_contents(folder: &Triage<'_>) -> Outcome<()> {
    let inputs = &folder.inputs;
    if inputs.request.format.is_some() || !inputs.is_local && !folder.exists(".gitattributes") {
        return Ok(());
    }
    let mut files = folder.files_that(|role| role != Role::Side);
    let suspect = files.find(|file| file.size.is_some_and(|size| stub::LFS_SIZES.contains(&size)));
    suspect.map_or(Ok(()), |file| folder.head_of(&file).map(drop))
}
