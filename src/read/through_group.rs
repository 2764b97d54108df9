//! A read that asks the group first, and the store for what no other node has read or is reading.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    Content, Request, Result,
    format::stored::segment::Identity,
    group::{Group, Search},
    policy::request::group::{Cut, HedgeDelays, wait_for_a_holder},
    store::{StoreClient, limiter::Permit},
    sys::{self, meters},
};

/// Where a read may come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Via {
    Group,
    /// For bytes that failed a check of their own. What the store gives replaces the group's copy.
    StoreAlone,
}

/// How a read goes through the group.
pub(crate) struct GroupRead {
    pub cut: Cut,
    pub via: Via,
    /// Names the object's content where the request has no version, as a recorded sum does.
    pub version: Option<String>,
    /// Notified when a caller comes to wait for what began as a read ahead.
    pub hurry: Option<Arc<Notify>>,
}

impl GroupRead {
    pub fn new(cut: Cut, via: Via) -> Self {
        Self { cut, via, version: None, hurry: None }
    }
}

pub(crate) struct Received {
    pub content: Content,
    /// None of it came from the store.
    pub from_group: bool,
}

impl StoreClient {
    /// The same as `read` where there is no group. Only reads of the store count towards its latencies.
    ///
    /// Leases are taken with the permit in hand and are acted on before any more waiting, so no two
    /// nodes ever wait for each other.
    pub(super) async fn read_grouped(
        &self,
        permit: &Permit,
        request: &Request,
        size: Option<u64>,
        grouping: &GroupRead,
    ) -> Result<Received> {
        let from_store = |content| Received { content, from_group: false };
        let Some((group, mut search)) = self.search(request, size, grouping) else {
            return self.read(permit, request, size).await.map(from_store);
        };
        group.keep_pace(search.missing()).await;
        let (began, deadline) = (sys::now(), self.stats(|stats| stats.deadline(size, sys::now())));
        let (mut from_group, mut lease) = (true, false);
        if grouping.via == Via::StoreAlone {
            search.take_over();
        }
        loop {
            if search.missing() > 0 {
                let mut delays = group.hedge_delays(search.missing(), deadline);
                if let (Some(delays), true) = (&mut delays, permit.is_urgent()) {
                    delays.late = delays.early;
                }
                // Boxed, so that a read with no group is not twice the size for it.
                let whole = Box::pin(self.read(permit, request, size));
                let hedge = hedge_is_due(group, delays, grouping.hurry.as_deref());
                if let Some(content) = ask(group, &mut search, lease, hedge, whole).await? {
                    search.fill(&search.span.clone(), &content.bytes);
                    meters::GROUP_MISSES.add(1);
                    return Ok(from_store(content));
                }
            }
            // A hit is a bare GET. Only after a miss are leases asked for.
            if !std::mem::replace(&mut lease, true) && search.missing() > 0 {
                continue;
            }
            for run in search.ours() {
                let (part, size) = match run == search.span {
                    true => (request.clone(), size),
                    false => (request.part(run.clone()), Some(run.end - run.start)),
                };
                let content = Box::pin(self.read(permit, &part, size)).await?;
                search.fill(&run, &content.bytes);
                meters::GROUP_MISSES.add(from_group.into());
                if run == search.span {
                    return Ok(from_store(content));
                }
                from_group = false;
            }
            if search.is_complete() {
                let version = request.version.clone().unwrap_or_default();
                let content = Content::new(search.bytes()).with_version(version);
                if from_group {
                    meters::GROUP_HITS.add(1);
                    meters::GROUP_BYTES.add(content.bytes.len() as u64);
                }
                return Ok(Received { content, from_group });
            }
            let (wait, now) = (wait_for_a_holder(search.missing(), deadline, began), sys::now());
            match wait.is_over(now) {
                true => search.take_over(),
                false => tokio::time::sleep(wait.pause(now)).await,
            }
        }
    }

    fn search(
        &self,
        request: &Request,
        size: Option<u64>,
        grouping: &GroupRead,
    ) -> Option<(&Arc<Group>, Search)> {
        let group = self.group.as_ref()?;
        let version = request.version.as_deref().or(grouping.version.as_deref());
        if (version.is_none() && !group.shares_unversioned(self.name())) || !group.begin_read() {
            return None;
        }
        let version = version.unwrap_or_default();
        let object = Identity::new(
            &Identity::realm(&self.shared_name(), None),
            request.key.as_bytes(),
            version,
        );
        let span = request.range.clone().or(size.map(|size| 0..size));
        Some((group, Search::new(group, object, span, &grouping.cut)?))
    }
}

async fn hedge_is_due(group: &Group, delays: Option<HedgeDelays>, hurry: Option<&Notify>) {
    let Some(HedgeDelays { early, late }) = delays else { return std::future::pending().await };
    let began = Instant::now();
    sleep_until(began + early).await;
    if early < late && !group.may_hedge_early() {
        match hurry {
            Some(hurry) => _ = timeout_at(began + late, hurry.notified()).await,
            None => sleep_until(began + late).await,
        }
    }
}

/// Asks the group, and once `due` starts `whole` as well. Returns what that read if it settled
/// the matter.
async fn ask(
    group: &Group,
    search: &mut Search,
    lease: bool,
    due: impl Future<Output = ()>,
    whole: impl Future<Output = Result<Content>>,
) -> Result<Option<Content>> {
    let (began, hedged) = (Instant::now(), AtomicBool::new(false));
    let mut hedge = pin!(async {
        due.await;
        hedged.store(true, Ordering::Relaxed);
        whole.await
    });
    let failed = {
        let mut asking = pin!(search.ask(lease));
        tokio::select! {
            biased;
            () = &mut asking => None,
            read = &mut hedge => match read {
                Ok(content) => {
                    group.lost(began.elapsed());
                    meters::GROUP_SLOW.add(1);
                    return Ok(Some(content));
                }
                // An error never beats a read still under way.
                Err(error) => {
                    asking.await;
                    Some(error)
                }
            },
        }
    };
    if search.is_complete() || !hedged.load(Ordering::Relaxed) {
        return Ok(None);
    }
    match failed {
        Some(error) => Err(error),
        None => hedge.await.map(Some),
    }
}
