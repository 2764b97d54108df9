//! Reuses the listings that a cache folder has saved, and has a node list only once.

use std::{
    future::Future,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use crate::{
    ErrorKind, Result,
    format::manifest::Manifest,
    policy::listing::{self, Refresh, Saved, Verdict},
    sync::{Task, unblock},
    tier::{Claim, Tier},
};

const PULSE: Duration = Duration::from_secs(1);
/// A lister whose pulse has not changed for this long is stopped.
const LEASE: Duration = Duration::from_secs(5);
/// With a saved listing to fall back on, a silent store is not waited for longer.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Saving {
    pub tier: Arc<Tier>,
    /// The name of what is listed, for messages.
    pub store: String,
    pub recipe: u64,
    pub refresh: Refresh,
}

impl Saving {
    /// The saved manifest if it will do, and else what `make` makes, given a timeout. That comes
    /// with the name of the store that it describes. Call this on tailcut's runtime.
    pub async fn manifest<F>(
        self,
        timeout: Duration,
        make: impl FnOnce(Duration) -> F,
    ) -> Result<Manifest>
    where
        F: Future<Output = Result<(Manifest, String)>>,
    {
        let Self { tier, store, recipe, refresh } = self;
        let began = SystemTime::now();
        let look = || {
            let (tier, store) = (tier.clone(), store.clone());
            unblock(move || {
                let (manifest, made) = tier.saved_manifest(recipe)?;
                let (shared, now) =
                    (refresh == Refresh::Auto && tier.is_shared(&store), SystemTime::now());
                // A date in the future is no proof of freshness.
                let age = now.duration_since(made).unwrap_or(Duration::MAX);
                let saved = Saved { age, took: took(&manifest), shared };
                Some((
                    listing::judge(refresh, saved, now.duration_since(began).unwrap_or_default()),
                    manifest,
                    age,
                ))
            })
        };
        let mut saved = look().await?;
        let mut _claim = None;
        if matches!(saved, None | Some((Verdict::List, ..))) {
            _claim = claim(&tier, recipe).await;
            saved = look().await?;
        }
        let saved = match saved {
            Some((Verdict::Reuse, manifest, _)) => return Ok(manifest),
            Some((Verdict::ReuseOld, manifest, age)) => {
                let (took, age) = (rounded(took(&manifest)), rounded(age));
                tracing::warn!(
                    "listing {store} took {took}, so the listing from {age} ago is used; set refresh to \"always\" to list again"
                );
                return Ok(manifest);
            }
            other => other.map(|(_, manifest, age)| (manifest, age)),
        };

        let pulsing = tier.clone();
        let _pulse = Task(tokio::spawn(async move {
            loop {
                pulsing.pulse_listing(recipe);
                tokio::time::sleep(PULSE).await;
            }
        }));
        let may_fall_back = saved.is_some() && refresh == Refresh::Auto;
        match (
            make(if may_fall_back { timeout.min(FALLBACK_TIMEOUT) } else { timeout }).await,
            saved,
        ) {
            (Ok((manifest, described)), saved) => {
                let summary = |m: &Manifest| {
                    (
                        m.contents(),
                        m.about().root.clone(),
                        m.about().left_out,
                        listing::is_slow(took(m)),
                    )
                };
                let is_saved =
                    saved.is_some_and(|(saved, _)| summary(&saved) == summary(&manifest));
                unblock(move || {
                    tier.save_manifest(&described, recipe, &manifest, is_saved).unwrap_or(manifest)
                })
                .await
            }
            (Err(error), Some((manifest, age)))
                if may_fall_back
                    && matches!(
                        error.kind(),
                        ErrorKind::Unavailable | ErrorKind::Throttled | ErrorKind::Timeout
                    ) =>
            {
                tracing::warn!(
                    "using the listing of {store} from {} ago, because {error}",
                    rounded(age)
                );
                Ok(manifest)
            }
            (Err(error), _) => Err(error),
        }
    }
}

/// Waits for the right to list, for as long as its holder shows signs of life.
async fn claim(tier: &Tier, recipe: u64) -> Option<Claim> {
    let mut last = (0, Instant::now());
    loop {
        match tier.claim_listing(recipe) {
            Ok(claim) => return claim,
            Err(pulse) if pulse != last.0 => last = (pulse, Instant::now()),
            Err(_) if last.1.elapsed() > LEASE => return None,
            Err(_) => {}
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

fn took(manifest: &Manifest) -> Duration {
    Duration::from_millis(manifest.about().listing_millis)
}

fn rounded(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(time.as_secs().min(u32::MAX.into())))
}
