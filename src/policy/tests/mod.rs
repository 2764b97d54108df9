//! The promises, as properties of the shipped policy in virtual time.
//!
//! `rank` runs the driver against scripted reads, and `store` the limiter and the attempts against a
//! scripted store. They decide nothing: they carry out what the policy says and write down what
//! happened. `job` puts the two together, for up to 2,048 ranks.

mod blocks;
pub(crate) mod cap;
mod copies;
mod copy_health;
mod driver;
mod exactly_once;
mod group;
pub(crate) mod job;
mod limiter;
mod load;
mod partition;
mod rank;
mod replay;
mod requests;
mod schedule;
mod shuffle;
mod space;
mod spacing;
#[cfg(feature = "cloud")]
mod split;
mod stand_ins;
mod store;
mod stragglers;
mod streams;
mod substitution;
mod timing;
mod upload;

use std::{fmt::Debug, time::Duration};

use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};

/// Tries the same `cases` on every run, and reports the smallest that fails.
fn check<T: Debug>(cases: u32, inputs: impl Strategy<Value = T>, property: impl Fn(T)) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(&inputs, |input| {
        property(input);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Pearson's test that `counts` are of equally likely outcomes, at about one false alarm in 10^5.
#[track_caller]
fn assert_uniform(counts: &[u64]) {
    let expected = counts.iter().sum::<u64>() as f64 / counts.len() as f64;
    assert!(expected >= 10.0, "too few draws to tell");
    let statistic: f64 = counts.iter().map(|&n| (n as f64 - expected).powi(2) / expected).sum();
    // Wilson and Hilferty: the cube root of the statistic is close to normal.
    let freedom = (counts.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    let deviations = ((statistic / freedom).cbrt() - 1.0 + variance) / variance.sqrt();
    assert!(deviations < 4.3, "χ² is {statistic:.0} with {freedom} degrees of freedom");
}
