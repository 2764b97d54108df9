//! Text files as editors save them.

use std::borrow::Cow;

use crate::{Error, Result};

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// UTF-8, or what a byte order mark announces. The error is written to follow a colon.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    if !malformed {
        return Ok(text);
    }
    let line = text.split_inclusive(char::REPLACEMENT_CHARACTER).take(1).flat_map(str::lines);
    let (line, name) = (line.count(), encoding.name());
    Err(Error::invalid(format_args!("line {line} is not {name}; save it as UTF-8")))
}
