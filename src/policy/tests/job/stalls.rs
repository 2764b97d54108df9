//! Jobs that keep the exact order through an outage, on a crowded link, or with samples that are slow.

use std::time::Duration;

use super::{Faults, Job};
use crate::policy::{
    schedule::{OnLate, Window},
    tests::ms,
};

/// It lasts so many seconds, at 320 samples a second, on a link of twice that.
fn exact(seconds: u64, faults: Faults) -> Job {
    let job =
        Job { items: seconds * 320, batch: 16, on_late: OnLate::Wait, ..Job::imagenet(1, faults) };
    Job { link: Some((1, 640 * job.sample_bytes)), ..job }
}

fn outage(seconds: std::ops::Range<u64>, is_silent: bool) -> Faults {
    Faults {
        outage: Some((seconds.start * 1000..seconds.end * 1000, is_silent)),
        ..Faults::default()
    }
}

#[test]
fn no_step_waits_through_an_outage_of_a_minute_however_short_the_epochs() {
    for (is_silent, epochs, sampler_depth) in
        [(false, 1, None), (true, 1, Some(4)), (false, 30, None)]
    {
        let job = exact(270 / epochs, outage(180..240, is_silent));
        let outcome = Job { epochs, sampler_depth, declared: false, ..job }.run();
        assert!(outcome.longest_wait < ms(100) && outcome.later_utilisation == 1.0, "{outcome:?}");
    }
}

#[test]
fn no_step_waits_through_an_outage_of_ten_seconds_early_in_an_epoch() {
    let job =
        Job { items: 16_000, on_late: OnLate::Wait, ..Job::imagenet(1, outage(9..19, false)) };
    assert_eq!(job.run().later_utilisation, 1.0);
}

#[test]
fn without_a_lead_a_job_is_at_full_speed_within_two_seconds_of_the_stores_return() {
    for is_silent in [false, true] {
        let (window, lookahead) = (Window { samples: 640, bytes: u64::MAX }, Duration::ZERO);
        let outcome = Job { window, lookahead, ..exact(25, outage(9..19, is_silent)) }.run();
        // The window lasts two of the ten seconds.
        let lost = 25.0 / outcome.utilisation - 25.0;
        assert!((7.5..10.0).contains(&lost), "{is_silent}: {lost} {outcome:?}");
    }
}

#[test]
fn four_ranks_on_a_thin_link_swap_little_and_read_each_sample_once() {
    let job = Job {
        items: 1600,
        sample_bytes: 1_000_000,
        batch: 8,
        ..Job::imagenet(4, Faults::default())
    };
    let outcome = Job { link: Some((4, 20_000_000)), ..job }.run();
    assert!(
        outcome.first_batch < ms(4000) && outcome.swapped * 100 < 3 * outcome.samples,
        "{outcome:?}"
    );
    assert!((outcome.reads + outcome.hedges) * 10 < outcome.samples * 11, "{outcome:?}");
}

#[test]
fn ranks_that_start_first_leave_the_link_to_those_that_start_later() {
    for (stagger, percent_of_the_need) in [(100, 200), (30, 130), (100, 130)] {
        let job = Job {
            items: 4 * 3200,
            sample_bytes: 16 << 10,
            step: ms(100),
            stagger: ms(stagger),
            link: Some((4, 4 * 320 * (16 << 10) * percent_of_the_need / 100)),
            on_late: OnLate::Wait,
            ..Job::imagenet(4, Faults::default())
        };
        let outcome = job.run();
        assert!(outcome.utilisation > 0.98, "{stagger} {percent_of_the_need}: {outcome:?}");
    }
}

#[test]
fn the_lead_hides_samples_that_are_always_slow_once_it_is_longer_than_they_are() {
    let faults = Faults { sick: 2000, ..Faults::default() };
    let job =
        Job { items: 16 * 640, epochs: 14, on_late: OnLate::Wait, ..Job::imagenet(16, faults) };
    let [with, without] =
        [job.lookahead, ms(0)].map(|lookahead| Job { lookahead, ..job.clone() }.run());
    assert!(
        with.later_utilisation > 0.97 && without.later_utilisation < 0.9,
        "{with:?} {without:?}"
    );
    assert_eq!(with.reads, with.samples, "something was read twice, or in vain");
}
