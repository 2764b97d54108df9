//! The driver over plans that no loader makes yet, and for a consumer that only fills the cache.

use std::time::Duration;

use super::{
    ms,
    rank::{Asked, DEADLINE},
};
use crate::policy::{
    order::plan::{Plan, SampleId},
    schedule::{
        OnLate, Window,
        ahead::ReadAhead,
        driver::{Action, Consumer, Driver, Options},
        pace::Pace,
        reads::{PartId, Update},
    },
};

const WINDOW: Window = Window { samples: 4, bytes: u64::MAX };

/// Without end, a picture of one source and its mask of another.
struct Pairs;

impl Plan for Pairs {
    fn len(&self) -> u64 {
        u64::MAX
    }

    fn item(&self, position: u64) -> u64 {
        position % 1000
    }

    fn samples(&self, index: u64) -> impl Iterator<Item = SampleId> {
        (0..2).map(move |source| SampleId { source, index })
    }
}

fn driver<P: Plan>(plan: P, options: Options) -> Driver<P, Asked> {
    Driver::new(plan, ReadAhead::new([]), options, Asked::default(), ms(0))
}

fn start(driver: &mut Driver<impl Plan, Asked>, position: u64, nth: usize, at: Duration) {
    driver.report(PartId { position, nth }, Update::Missed(()));
    driver.report(PartId { position, nth }, Update::Started(at, None));
}

fn arrive(driver: &mut Driver<impl Plan, Asked>, position: u64, nth: usize) {
    driver.report(PartId { position, nth }, Update::Arrived(ms(0), 1, Ok(())));
}

fn served(driver: &mut Driver<impl Plan, Asked>, now: Duration) -> Option<u64> {
    let Action::Serve(item) = driver.next(now)? else { panic!("it neither serves nor waits") };
    Some(item.position)
}

#[test]
fn an_endless_plan_is_served_from_any_position_within_the_window() {
    let mut options = Options::new(Consumer::Batches, WINDOW);
    options.from.cursor = 1_000_000_000_000;
    let mut driver = driver(Pairs, options);
    for position in (1_000_000_000_000..).take(100) {
        let wanted = std::mem::take(&mut driver.reads.wanted);
        assert_eq!(wanted.last().unwrap().id, PartId { position: position + 3, nth: 1 });
        wanted.iter().for_each(|it| arrive(&mut driver, it.id.position, it.id.nth));
        let Some(Action::Serve(item)) = driver.next(ms(0)) else { panic!("it has arrived") };
        assert!(item.parts.iter().map(|part| part.sample).eq(Pairs.samples(position % 1000)));
    }
}

#[test]
fn an_item_is_ready_when_all_its_samples_are_and_moves_whole() {
    let options = Options { on_late: OnLate::Swap, ..Options::new(Consumer::Batches, WINDOW) };
    let mut driver = driver(Pairs, options);
    [(0, 0), (1, 0), (1, 1)]
        .into_iter()
        .for_each(|(position, nth)| arrive(&mut driver, position, nth));
    assert_eq!((served(&mut driver, ms(500)), driver.wake_at), (None, None), "it is only queued");
    start(&mut driver, 0, 1, ms(500));
    assert_eq!((served(&mut driver, ms(500)), driver.wake_at), (None, Some(ms(500) + DEADLINE)));
    assert_eq!(served(&mut driver, ms(500) + DEADLINE), Some(1));
}

#[test]
fn a_stand_in_shares_no_sample_with_the_batch_and_none_is_sought_again_at_once() {
    let options = Options {
        on_late: OnLate::Replace,
        allowance: 1,
        ..Options::new(Consumer::Batches, WINDOW)
    };
    let mut driver = driver(vec![7], options);
    start(&mut driver, 0, 0, ms(0));
    let Some(Action::Replace(late)) = driver.next(DEADLINE) else { panic!("it is late") };
    assert!(driver.replace(&late, (1, vec![]), DEADLINE, |_| None::<(u64, ())>).is_empty());
    assert_eq!((served(&mut driver, DEADLINE), driver.wake_at), (None, Some(DEADLINE + ms(500))));
    let drawn = driver.replace(&late, (1, vec![8]), ms(600), |draw| {
        Some(((7..).find(|&item| !(draw.barred)(item))?, ()))
    });
    assert_eq!((drawn[0].0.item, drawn[0].1, driver.options.allowance), (7, 9, 0));
}

#[test]
fn a_sampler_goes_on_after_a_slow_draw_that_found_no_stand_in() {
    let options = Options {
        on_late: OnLate::Replace,
        allowance: 1,
        ..Options::new(Consumer::Sampler, WINDOW)
    };
    let mut driver = driver(vec![7], options);
    start(&mut driver, 0, 0, ms(0));
    let Some(Action::Replace(late)) = driver.next(DEADLINE) else { panic!("it is late") };
    assert!(driver.replace(&late, (1, vec![]), DEADLINE, |_| None::<(u64, ())>).is_empty());
    assert_eq!(served(&mut driver, DEADLINE + ms(900)), Some(0));
}

#[test]
fn a_read_that_times_out_is_started_again_and_stays_the_one_that_is_awaited() {
    let id = PartId { position: 0, nth: 0 };
    let mut driver = driver(vec![7, 8], Options::new(Consumer::Batches, WINDOW));
    start(&mut driver, 0, 0, ms(0));
    driver.report(id, Update::TimedOut(ms(10), "timed out"));
    assert_eq!((served(&mut driver, ms(20)), driver.reads.retried.len()), (None, 1));
    assert_eq!(driver.awaited().map(|part| part.sample.index), Some(7));
}

#[test]
fn filling_the_cache_goes_past_a_slow_read_and_keeps_to_the_window() {
    let mut driver = driver((0..100).collect::<Vec<_>>(), Options::new(Consumer::Cache, WINDOW));
    start(&mut driver, 0, 0, ms(0));
    for position in 1..100 {
        assert_eq!(driver.reads.wanted.len() as u64, (position + 3).min(100));
        arrive(&mut driver, position, 0);
        assert_eq!(served(&mut driver, ms(0)), Some(position));
    }
    assert_eq!(served(&mut driver, ms(9000)), None);
    driver.report(PartId { position: 0, nth: 0 }, Update::TimedOut(ms(9000), "timed out"));
    assert_eq!(served(&mut driver, ms(9000)), Some(0));
    assert!(matches!(driver.next(ms(9000)), Some(Action::Done)));
}

#[test]
fn reads_are_needed_in_order_at_the_consumers_pace_whatever_its_pauses() {
    let mut pace = Pace::default();
    let first = [0, 1].map(|before| pace.needed_at(ms(5), before));
    assert!(first[0] == ms(5) && first[1] > first[0] && first[1] < ms(6));
    (0..=300).for_each(|nth| pace.took_an_item(ms(10 * nth)));
    assert_eq!(pace.needed_at(ms(3000), 100), ms(4000));
    pace.took_an_item(ms(600_000));
    assert_eq!(pace.needed_at(ms(600_000), 100), ms(601_000));
}
