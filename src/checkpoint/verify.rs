//! Checks the parts on the local disk against their sums.

use std::{path::Path, sync::Arc};

use super::{area::Area, staged};
use crate::{
    Result, Verified,
    disk::DiskTier,
    format::stored::bundle::{CHECKPOINT, FILES},
    source::local_path,
    sys::removal,
};

/// Those in the cache folder that are `wanted`, by `STORE/NAME`.
pub(crate) fn verify_cached(
    tier: Arc<DiskTier>,
    wanted: &dyn Fn(&str) -> bool,
) -> Result<Verified> {
    verify(&Area::Cache(tier), wanted)
}

/// The same in a staging folder.
pub(crate) fn verify_staged(folder: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Verified> {
    verify(&Area::Folder(local_path(folder)?), wanted)
}

/// A damaged file of a copy is deleted, and then comes from the store. An only copy stays.
fn verify(area: &Area, wanted: &dyn Fn(&str) -> bool) -> Result<Verified> {
    let mut found = Verified::default();
    for (_, part) in staged::parts(area, CHECKPOINT)? {
        let Ok(part) = part.inspect_err(|error| tracing::warn!("{error}")) else {
            (found.checked, found.damaged) = (found.checked + 1, found.damaged + 1);
            continue;
        };
        let name = format!("{}/{}", part.target.url, part.record.head.name);
        let Some(staged) = part.staged.filter(|_| wanted(&name)) else { continue };
        // The rest of a staged part may have gone straight to the store.
        for file in part.record.files.iter().filter(|file| staged.file(&file.path).exists()) {
            found.checked += 1;
            if staged.is_sound(file) {
                continue;
            }
            found.damaged += 1;
            if staged.sent {
                let removed =
                    removal::remove(staged.slot.path(), Path::new(FILES).join(&file.path));
                found.evicted += u64::from(removed.unwrap_or(false));
            } else {
                tracing::warn!(
                    "{} of the staged checkpoint {name} is damaged, and will not be committed; take what you need from {}, and run \"tailcut checkpoint discard\"",
                    file.path,
                    staged.file("").display()
                );
            }
        }
    }
    Ok(found)
}
