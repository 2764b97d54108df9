//! Has the ranks of a node list only once, and keeps the listing for when the store is down.

use std::{
    fmt::Display,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Context, earlier::Validity, process};
use crate::{
    Result,
    disk::DiskTier,
    format::stored::manifest::{About, Manifest},
    policy::{
        claim::ClaimWait,
        listing::{LastListing, Opening, Refresh},
        patience::Reminders,
    },
    sys::{self, Heartbeat, unblock},
};

const BEAT: Duration = Duration::from_secs(1);
/// A lister whose heartbeat has not changed for this long is stopped.
const PATIENCE: Duration = Duration::from_secs(5);

/// A manifest with the name of the store that it describes. The outer error is of a store that may
/// be down. The inner one came after it had answered, so no earlier listing makes up for that.
type Made = Result<Result<(Manifest, String)>>;

struct Saving {
    tier: Arc<DiskTier>,
    /// The name of what is listed, for messages.
    store: String,
    recipe: u64,
    refresh: Refresh,
    /// Whether a saved manifest is one that this opening would make.
    validity: Box<dyn Fn(&Manifest) -> Validity + Send + Sync>,
}

/// The saved manifest if it will do, and else what `make` makes. The node's other processes wait for
/// that, but no longer than until it `needs_them`. Call this on tailcut's runtime.
pub(super) async fn saved_or(
    context: &Context,
    store: &str,
    recipe: u64,
    refresh: Refresh,
    validity: impl Fn(&Manifest) -> Validity + Send + Sync + 'static,
    (make, needs_them): (impl Future<Output = Made>, impl Future<Output = ()>),
) -> Result<Manifest> {
    let Ok(tier) = context.tier.clone() else { return Ok(make.await??.0) };
    let (opening, validity) = (process::opening(recipe, refresh), Box::new(validity));
    let saving = Arc::new(Saving { tier, store: store.to_owned(), recipe, refresh, validity });
    let mut reminders = Reminders::default();
    let mut wait = ClaimWait::new(PATIENCE, sys::now());
    let claim = loop {
        let looking = saving.clone();
        let look = move || (looking.tier.claim_listing(recipe), looking.reusable(&opening));
        match unblock(look).await? {
            (_, Some(manifest)) => return Ok(manifest),
            (Ok(claim), _) => break claim,
            (Err(beat), _) => wait.hear(beat, sys::now()),
        }
        let now = sys::now();
        if wait.is_over(now) {
            break None;
        }
        if reminders.is_due(wait.waited(now)) {
            let seconds = wait.waited(now).as_secs();
            tracing::warn!("still waiting for another process to list {store}, for {seconds} s");
        }
        tokio::time::sleep(wait.pause(now)).await;
    };

    let tier = saving.tier.clone();
    let heartbeat = Heartbeat::start(BEAT, move || tier.pulse_listing(recipe));
    let began = process::now();
    let (mut make, mut held) = (std::pin::pin!(make), Some((heartbeat, claim)));
    let made = tokio::select! {
        made = &mut make => made,
        () = needs_them => {
            held.take();
            make.await
        }
    };
    unblock(move || saving.settle(made, &opening, began)).await?
}

impl Saving {
    /// The saved manifest, if the user vouches for it or it stands for a listing of this call's own.
    fn reusable(&self, opening: &Opening) -> Option<Manifest> {
        if self.refresh == Refresh::Never {
            return self.saved(Validity::Sound).map(|(manifest, _)| manifest);
        }
        let (attempt, contents) = self.tier.last_listing(self.recipe)?;
        opening.shares(&attempt, process::now()).then_some(())?;
        let least = if attempt.failed { Validity::Unchecked } else { Validity::Sound };
        let (manifest, made) = self.saved(least).filter(|(it, _)| it.contents() == contents)?;
        if attempt.failed {
            self.warn_of_outage(made, &"the store did not answer another process");
        }
        Some(manifest)
    }

    /// The saved manifest and its date, if it has at least this validity.
    fn saved(&self, least: Validity) -> Option<(Manifest, SystemTime)> {
        self.tier.saved_manifest(self.recipe).filter(|(saved, _)| (self.validity)(saved) >= least)
    }

    /// Saves what was made, or falls back on what was saved, and tells those who wait.
    fn settle(&self, made: Made, opening: &Opening, began: Duration) -> Result<Manifest> {
        let Self { tier, recipe, .. } = self;
        let failed = made.is_err();
        let manifest = match made {
            Ok(made) => {
                let (manifest, described) = made?;
                let summary = |it: &Manifest| {
                    (it.contents(), About { listing_millis: 0, ..it.about().clone() })
                };
                let saved = tier.saved_manifest(*recipe).map(|(saved, _)| summary(&saved));
                let is_saved = saved == Some(summary(&manifest));
                tier.save_manifest(&described, *recipe, &manifest, is_saved).unwrap_or(manifest)
            }
            // A user who vouches for the listing did not ask for the store at all.
            Err(error)
                if self.refresh == Refresh::Never
                    || self.refresh == Refresh::Auto && error.is_transient() =>
            {
                let Some((manifest, made)) = self.saved(Validity::Unchecked) else {
                    return Err(error);
                };
                self.warn_of_outage(made, &error);
                manifest
            }
            Err(error) => return Err(error),
        };
        let attempt = LastListing { by: opening.by, began, ended: process::now(), failed };
        tier.note_listing(*recipe, attempt, manifest.contents());
        Ok(manifest)
    }

    fn warn_of_outage(&self, made: SystemTime, cause: &dyn Display) {
        let seconds = made.elapsed().unwrap_or_default().as_secs().min(u32::MAX.into());
        let age = humantime::format_duration(Duration::from_secs(seconds));
        tracing::warn!("using the listing of {} from {age} ago, because {cause}", self.store);
    }
}
