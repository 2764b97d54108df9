//! Drafts that were killed or given up after they had begun to upload.
//!
//! Their slots stay, without files, until the store is cleared: nothing else knows that they will never commit.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    area::{Area, StagingSlot},
    claim::SlotClaim,
};
use crate::{
    format::stored::{
        bundle::{DISCARDED, FILES, INCOMING, JOURNAL, SENT, STAGED},
        checkpoint::{self, Head, LONGEST_LINE},
    },
    sys::{
        files::{create_private_dir, read_start},
        removal::remove_scratch,
    },
};

/// After this, its store is left to pruning and to its own rules.
const REMEMBERED: Duration = Duration::from_secs(7 * 86_400);

/// The first line of a draft's journal. It holds no credentials.
#[derive(Serialize, Deserialize)]
pub(super) struct AnnouncedDraft {
    pub url: String,
    /// The same with its endpoint.
    pub store: String,
    pub head: Head,
}

impl AnnouncedDraft {
    fn of(slot: &StagingSlot) -> Option<Self> {
        let has = |name| slot.path().join(name).try_exists().unwrap_or(true);
        if [STAGED, SENT, DISCARDED].into_iter().any(has) {
            return None;
        }
        let start = read_start(&slot.path().join(JOURNAL), LONGEST_LINE)?;
        checkpoint::unseal(checkpoint::split_line(&start).0).ok()
    }
}

/// Frees the slot of a draft whose writer is gone, but for what its store still needs.
pub(super) fn give_up(slot: StagingSlot) {
    if AnnouncedDraft::of(&slot).is_none() || slot.age(JOURNAL) > REMEMBERED {
        return slot.remove();
    }
    for folder in [FILES, INCOMING] {
        let _ = remove_scratch(&slot.path().join(folder));
    }
    // This shows that its writer had begun.
    let _ = create_private_dir(&slot.path().join(FILES));
    let _ = slot.release();
}

/// Those whose ids start with `prefix` and whose writers are gone, with their ids. This blocks.
pub(super) fn find(area: &Area, prefix: &str) -> Vec<(String, AnnouncedDraft)> {
    let read = |id: String| {
        let slot = area.open(&id).ok()??;
        let claim = SlotClaim::take(&slot).ok()??;
        let is_gone = claim.outlives_the_writer(&slot, slot.path().join(FILES).exists());
        Some((id, AnnouncedDraft::of(&slot).filter(|_| is_gone)?))
    };
    area.ids(prefix).unwrap_or_default().into_iter().filter_map(read).collect()
}
