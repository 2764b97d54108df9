//! JSON Lines. Lines are found, not parsed.

use serde::de::IgnoredAny;

use super::{
    cut_short, damaged,
    input::Input,
    lines::{self, Ending},
    walk::{Visit, Walked},
};
use crate::{Error, Result, message::spelling::option};

/// Whether the line is the start of a JSON value but not all of it.
fn is_unfinished(line: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof())
}

pub(super) fn walk(input: &mut Input, visit: Visit) -> Result<Walked> {
    let (mut walked, mut rows, mut is_a_table) = (Walked::default(), 0u64, false);
    while let Some(line) = lines::next(input, true)? {
        walked.revised |= line.ending == Ending::LoneReturn;
        let text = line.text.trim_ascii();
        if text.is_empty() {
            continue;
        }
        if line.ending == Ending::EndOfFile && is_unfinished(text) {
            return Err(cut_short(input.place()));
        }
        if rows == 0 && is_unfinished(text) {
            let why = "its first JSON value does not end on the line it starts on";
            return Err(damaged(line.start, why));
        }
        rows += 1;
        is_a_table = rows == 1 && text[0] == b'[' && text[1..].trim_ascii_start().starts_with(b"{");
        if !visit(line.into_sample())? {
            return Ok(walked);
        }
    }
    if is_a_table {
        return Err(Error::invalid(format_args!(
            "is one JSON array, not a record on each line; write it as lines, as with \
             \"jq -c '.[]'\", or take it whole with {}",
            option("format").choice("files")
        )));
    }
    Ok(walked)
}
