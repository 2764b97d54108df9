//! What is read ahead, and what is served next when a read is late.

pub(crate) mod ahead;
pub(crate) mod allowance;
pub(crate) mod ladder;
pub(crate) mod late_folder;
pub(crate) mod replay;
pub(crate) mod spacing;
pub(crate) mod stand_in;
