//! Extra requests as a share of ordinary ones.

#[derive(Debug)]
pub(crate) struct Budget {
    saved: f64,
    /// Savings are capped, so that a long calm cannot pay for a storm.
    burst: f64,
}

impl Budget {
    pub fn full(burst: f64) -> Self {
        Self { saved: burst, burst }
    }

    pub fn earn(&mut self, amount: f64) {
        self.saved = (self.saved + amount).min(self.burst);
    }

    pub fn spend(&mut self) -> bool {
        let affordable = self.saved >= 1.0;
        if affordable {
            self.saved -= 1.0;
        }
        affordable
    }
}
