//! Checks the parts on the local disk against their sums.

use std::path::Path;

use super::{area::Area, staged};
use crate::{
    Result, Verified,
    format::stored::bundle::{CHECKPOINT, FILES},
    sys::removal,
};

/// Checks those that are `wanted`, by `STORE/NAME`.
/// A damaged file of a copy is deleted, and then comes from the store. An only copy stays.
pub(crate) fn verify(area: &Area, wanted: &dyn Fn(&str) -> bool) -> Result<Verified> {
    let mut found = Verified::default();
    for (_, part) in staged::parts(area, CHECKPOINT)? {
        let Ok(part) = part.inspect_err(|error| tracing::warn!("{error}")) else {
            (found.checked, found.damaged) = (found.checked + 1, found.damaged + 1);
            continue;
        };
        let name = format!("{}/{}", part.target.url, part.record.head.name);
        if !wanted(&name) {
            continue;
        }
        // The rest of a staged part may have gone straight to the store.
        for file in part.record.files.iter().filter(|file| part.file(&file.path).exists()) {
            found.checked += 1;
            if part.is_sound(file) {
                continue;
            }
            found.damaged += 1;
            if part.sent {
                let removed = removal::remove(part.slot.path(), Path::new(FILES).join(&file.path));
                found.evicted += u64::from(removed.unwrap_or(false));
            } else {
                tracing::warn!(
                    "{} of the staged checkpoint {name} is damaged, and will not be committed; take what you need from {}, and run \"tailcut checkpoint discard\"",
                    file.path,
                    part.file("").display()
                );
            }
        }
    }
    Ok(found)
}
