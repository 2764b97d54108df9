//! Which sample comes where while nothing is late. Orders are functions of a position.

pub(crate) mod blend;
pub(crate) mod blocks;
pub(crate) mod items;
pub(crate) mod lanes;
pub(crate) mod nest;
pub(crate) mod partition;
pub(crate) mod plan;
pub(crate) mod progress;
pub(crate) mod rank;
pub(crate) mod share;
pub(crate) mod shuffle;
pub(crate) mod stages;
pub(crate) mod stream;
