//! What all requests share: a link, and a cap on their rate.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

/// When the link has carried all that it was given.
#[derive(Default)]
pub struct Link(Mutex<Option<Instant>>);

impl Link {
    /// The bytes that one connection sends before the next has its turn.
    pub const TURN: usize = 32 << 10;
    /// A sleep ends a little late, which must not cost the link its time.
    const SLACK: Duration = Duration::from_millis(5);

    pub async fn carry(&self, bytes: usize, rate: u64) {
        let earliest = Instant::now() - Self::SLACK;
        let time = Duration::from_secs_f64(bytes as f64 / rate as f64);
        let done = {
            let mut free = self.0.lock().unwrap();
            let begins = free.map_or(earliest, |free| free.max(earliest));
            *free.insert(begins + time)
        };
        tokio::time::sleep_until(done.into()).await;
    }
}

/// When all the requests that were admitted will have been earned.
#[derive(Default)]
pub struct Cap(Mutex<Option<Instant>>);

impl Cap {
    pub fn admits(&self, rate: u64) -> bool {
        let (now, second, mut earned) =
            (Instant::now(), Duration::from_secs(1), self.0.lock().unwrap());
        let next = earned.map_or(now, |earned| earned.max(now)) + second / rate as u32;
        if next <= now + second {
            *earned = Some(next);
        }
        next <= now + second
    }
}
