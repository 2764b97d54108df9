//! The order in which an endpoint's requests go, and how many.

use super::ms;
use crate::policy::request::limiter::{Feedback, Lane, Limiter, URGENT};

fn granted<T>(limiter: &mut Limiter<T>) -> Vec<T> {
    std::iter::from_fn(|| limiter.grant(ms(0))).collect()
}

#[test]
fn reads_go_in_the_order_of_their_need_and_not_of_their_arrival() {
    let mut limiter = Limiter::new(1);
    let mut ids = [900, 100, 500, 700].map(|at| limiter.enqueue(Lane::Read, ms(at), 1, at));
    assert_eq!(granted(&mut limiter), [100]);
    limiter.hurry(&mut ids[0]);
    for (ended, next) in [(1, 900), (0, 500), (2, 700)] {
        limiter.release(ids[ended]);
        assert_eq!(granted(&mut limiter), [next]);
    }
}

#[test]
fn a_late_read_frees_its_place_but_not_its_bytes() {
    let mut limiter = Limiter::new(512);
    let ids: Vec<_> =
        (0..200).map(|nth| limiter.enqueue(Lane::Read, ms(1), 10 << 20, nth)).collect();
    assert_eq!(granted(&mut limiter).len(), 64);
    ids[..64].iter().for_each(|&id| _ = limiter.report(id, Feedback::Late, ms(0)));
    assert_eq!(64 + granted(&mut limiter).len(), 1024 / 10);
    limiter.enqueue(Lane::Read, URGENT, 10 << 20, 999);
    assert_eq!(granted(&mut limiter), [999]);
    ids[..2].iter().for_each(|&id| limiter.release(id));
    assert_eq!(granted(&mut limiter), [102]);
}

#[test]
fn a_full_lane_holds_up_no_other() {
    let mut limiter = Limiter::new(1);
    for lane in [Lane::Upload, Lane::Upload, Lane::Read, Lane::Read, Lane::Control] {
        limiter.enqueue(lane, ms(1), u64::MAX, lane);
    }
    assert_eq!(granted(&mut limiter), [Lane::Read, Lane::Upload, Lane::Control]);
}

#[test]
fn only_a_read_that_is_needed_soon_is_due() {
    let mut limiter = Limiter::new(8);
    limiter.enqueue(Lane::Upload, ms(0), 0, ());
    let id = limiter.enqueue(Lane::Read, ms(20_000), 1, ());
    for _ in ["queued", "in flight"] {
        assert_eq!([14_000, 15_000].map(|now| limiter.has_due_reads(ms(now))), [false, true]);
        granted(&mut limiter);
    }
    limiter.release(id);
    assert!(!limiter.has_due_reads(ms(30_000)));
}
