//! A stand-in for an accelerator: it sleeps through each step, and measures its waits between them.

use std::time::{Duration, Instant};

pub struct Accelerator {
    step: Duration,
    began: Instant,
    /// From the start of the first step to the end of the latest.
    span: Option<(Instant, Instant)>,
    busy: Duration,
    longest_wait: Duration,
}

#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct Timing {
    pub first_batch_seconds: f64,
    /// From the first batch to the end of the last step.
    pub seconds: f64,
    /// Time spent in steps, over `seconds`.
    pub utilisation: f64,
    /// The wait for the first batch is not among them.
    pub longest_wait_seconds: f64,
}

impl Accelerator {
    /// It has been waiting for its first batch since `began`.
    pub fn new(step: Duration, began: Instant) -> Self {
        Self { step, began, span: None, busy: Duration::ZERO, longest_wait: Duration::ZERO }
    }

    /// Takes one step, of which `work` is the first part.
    pub fn step<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        std::thread::sleep(self.step.saturating_sub(start.elapsed()));
        let end = Instant::now();
        let (first, previous_end) = self.span.unwrap_or((start, start));
        self.longest_wait = self.longest_wait.max(start - previous_end);
        self.busy += end - start;
        self.span = Some((first, end));
        result
    }

    pub fn timing(&self) -> Timing {
        let (first, last) = self.span.unwrap_or((self.began, self.began));
        Timing {
            first_batch_seconds: (first - self.began).as_secs_f64(),
            seconds: (last - first).as_secs_f64(),
            utilisation: if last > first { self.busy.div_duration_f64(last - first) } else { 0.0 },
            longest_wait_seconds: self.longest_wait.as_secs_f64(),
        }
    }
}
