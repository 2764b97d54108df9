//! A loader's lead: which epochs it reads into, and how long the training could live on it.

use std::{sync::Arc, time::Duration};

use super::{
    setup::{EpochPlan, Setup},
    stepping::Stepping,
};
use crate::{
    policy::{
        order::{plan::Plan, share::Remainder},
        schedule::{
            Window,
            driver::{Consumer, Driver},
            lead::{self, Bounds, Course, Place},
        },
    },
    read::{LeadFetches, LeadStatus, LeadThread, Lookups, Sizing},
};

/// How a consumer takes its samples.
#[derive(Debug, Clone, Copy)]
pub struct Drawing {
    /// Samples in a batch.
    pub batch: u64,
    /// How many it has taken that the training has yet to get, as a data loader's workers have.
    pub ahead: u64,
    /// How many of those are read in the first round of requests.
    pub first: u64,
}

/// The lead of one epoch, which goes on into the next if that is the one foreseen.
pub(super) struct EpochLead {
    thread: Option<Arc<LeadThread<EpochPlan>>>,
    pub fetches: LeadFetches,
    course: Course,
    sequel: Sequel,
    pub drawing: Drawing,
    lookahead: Duration,
    /// The window while the lead is ahead of it.
    behind: Window,
    stepping: Stepping,
    /// The window and its step while the cache holds everything, for a consumer of the bytes.
    of_hits: Option<(Window, Window)>,
    /// Items that the loader has handed over since it last left an epoch early.
    pub served: u64,
    status: LeadStatus,
    pub is_finished: bool,
}

/// What a loader keeps of its lead between epochs.
#[derive(Default)]
pub(super) struct LoaderLead {
    thread: Option<Arc<LeadThread<EpochPlan>>>,
    /// The epoch that it is reading into, in the loader's own order.
    foreseen: Option<u64>,
    served: u64,
    has_finished: bool,
    /// Whether the thread has the bounds of the endless stream.
    is_endless: bool,
}

/// What follows an epoch.
#[derive(Debug, Clone, Copy)]
pub(super) enum Sequel {
    /// So many epochs at most, in the loader's own order.
    Foreseen(u64),
    /// An order that will be given only then.
    Unknown,
}

impl LoaderLead {
    /// For an epoch that has the loader's `own` order from its top, or another.
    pub fn begin(
        &mut self,
        setup: &Arc<Setup>,
        (epoch, is_endless): (u64, bool),
        (plan, stepping): (EpochPlan, Stepping),
        (is_own, sequel): (bool, Sequel),
        drawing: Drawing,
    ) -> EpochLead {
        // What a pass has earned is spent on its lead, which goes with it if it ends early.
        self.served *= u64::from(self.has_finished);
        let coming = if let Sequel::Foreseen(coming) = sequel { coming } else { 0 };
        let lookahead = setup.lookahead.unwrap_or(lead::LOOKAHEAD);
        let nodes = setup.run.partition.map_or(1, |sharing| sharing.node(setup.run.share).1);
        let (sources, order) = (&setup.sources, &plan.0.order);
        let members = plan.0.mean_members();
        let sizing = Sizing {
            samples: sources.samples_read().map(|samples| samples / nodes).collect(),
            has_foreign: nodes > 1,
            lookahead_is_given: setup.lookahead.is_some(),
        };
        let bounds = Bounds {
            lookahead,
            window: stepping.window,
            step: stepping.step,
            is_span: stepping.span.is_some(),
            with_companions: stepping.lanes.is_some(),
        };
        let is_alike = std::mem::replace(&mut self.is_endless, is_endless) == is_endless;
        self.thread.take_if(|_| !is_alike).inspect(|thread| thread.stop());
        self.thread = self
            .thread
            .take()
            .or_else(|| LeadThread::start(&sources.fetchers, bounds, sizing).map(Arc::new));

        let coming_len = order.share.len(order.items, &Remainder::default());
        let course = Course { end: Place { epoch, position: order.len() }, coming, coming_len };
        let follows = is_own && plan.1.is_none() && self.foreseen == Some(epoch);
        self.foreseen = epoch.checked_add(1).filter(|_| coming > 0);
        let planning = setup.clone();
        let plans = move |of| match of == epoch {
            true => plan.clone(),
            false => planning.own_plan(of),
        };
        self.thread.as_ref().inspect(|thread| thread.begin(course, Box::new(plans), follows));
        let batch = Window {
            samples: drawing.batch,
            bytes: (drawing.batch * members).saturating_mul(sources.mean_size()),
        };
        EpochLead {
            thread: self.thread.clone(),
            fetches: self.thread.as_ref().map(|it| it.fetches(epoch)).unwrap_or_default(),
            course,
            sequel,
            drawing,
            lookahead,
            behind: lead::window_behind(stepping.window, batch, stepping.step),
            stepping,
            of_hits: lead::window_of_hits(stepping.window, batch).filter(|_| drawing.ahead == 0),
            served: self.served,
            status: LeadStatus::default(),
            is_finished: false,
        }
    }

    pub fn follow(&mut self, epoch: &EpochLead) {
        (self.served, self.has_finished) = (epoch.served, epoch.is_finished);
    }
}

impl EpochLead {
    /// Tells the lead where the consumer stands.
    pub fn follow(&mut self, driver: &mut Driver<EpochPlan, Lookups>) {
        let Some(thread) = &self.thread else { return };
        let mut at = driver.consumption(self.served.saturating_sub(self.drawing.ahead));
        at.cursor = at.cursor.saturating_sub(self.drawing.ahead);
        let passed =
            if driver.options.consumer == Consumer::Batches { at.loaded } else { at.cursor };
        self.status = thread.follow(at, passed);
        let is_ahead = self.status.frontier > self.place(at.admitted);
        let (fill, step, with_companions) = match (self.status.is_complete, self.of_hits) {
            (true, Some((fill, step))) => (fill, step, false),
            _ => {
                let fill = if is_ahead { self.behind } else { self.stepping.window };
                (fill, self.stepping.step, self.stepping.lanes.is_some())
            }
        };
        driver.fill_to(fill);
        driver.step_by(step, with_companions);
    }

    /// For how many items, and how long, the training could go on with what has arrived, in the
    /// exact order.
    pub fn ready(&self, driver: &Driver<EpochPlan, Lookups>) -> (u64, Duration) {
        let (at, missing) = (driver.consumption(0), driver.first_missing());
        let ready =
            missing.map_or(self.status.ready.max(self.place(at.admitted)), |at| self.place(at));
        let items = self.course.offset(ready).saturating_sub(at.cursor);
        let time = lead::lasts(items, at.interval);
        let is_all = matches!(self.sequel, Sequel::Foreseen(_)) && self.course.is_at_the_end(ready);
        let needs_no_store = missing.is_none() && (self.status.is_complete || is_all);
        (items, if needs_no_store { time.max(self.lookahead) } else { time })
    }

    /// The epoch is over. The lead goes on only if it was served to its end, and another may follow.
    pub fn end(&self) {
        let goes_on = self.is_finished && self.course.coming > 0;
        self.thread.iter().filter(|_| !goes_on).for_each(|thread| thread.stop());
    }

    fn place(&self, position: u64) -> Place {
        Place { position, ..self.course.end }
    }
}
