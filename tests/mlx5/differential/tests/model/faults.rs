//! The model, or the traffic on it, notices each classic mistake of an mlx5 driver.
//!
//! The mistakes are made from outside: by handing the queues over to a false description or a
//! faulty platform, or by changing a request before its doorbell.

use std::ptr::{self, NonNull};

use immring_core::provider::{Event, Imm, QueuePair};
use immring_mlx5::{Mlx5, Mlx5CompletionQueue, Mlx5QueuePair, Native, Platform};
use immring_mlx5_model::{Model, Options};

use crate::loopback::{Loopback, finish, post_immediate};

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    NoDoorbellWrite,
    NoDoorbellRecord,
    SwappedImmediate,
    WrongDs,
    WrongOwnerAfterWrap,
    StaleConsumerIndex,
}

// SAFETY: the model runs on this thread, so there is nothing to order.
unsafe impl Platform for Mistake {
    fn write_barrier(&self) {}
    fn read_barrier(&self) {}
    fn release_barrier(&self) {}
    fn flush_writes(&self) {}

    unsafe fn write_block(&self, register: NonNull<[u64; 8]>, block: NonNull<[u64; 8]>) {
        if *self != Self::NoDoorbellWrite {
            // SAFETY: the caller's promise.
            unsafe { Native.write_block(register, block) };
        }
    }
}

/// Carries immediates for three laps of the completion queue, and names the first thing amiss.
fn traffic(model: &Model, mistake: Mistake) -> Result<(), String> {
    let mut unread_record = [0_u32; 2];
    let unread_record = (&raw mut unread_record).expose_provenance() as u64;
    let mut host = Loopback::<Mlx5>::new();
    // The queues are handed over after use, so that their counters matter.
    host.exchange(model, 0);
    let (mut qp, mut cq) = (host.qp.describe(), host.cq.describe());
    match mistake {
        Mistake::NoDoorbellRecord => qp.record = unread_record,
        Mistake::StaleConsumerIndex => cq.record = unread_record,
        _ => {}
    }
    // SAFETY: `host` keeps the queues and no longer uses them. The false record is writable.
    let attach_cq = |cq| unsafe { Mlx5CompletionQueue::attach(&cq, Native) }.unwrap();
    // SAFETY: as above.
    let (mut qp, mut cq) = (unsafe { Mlx5QueuePair::attach(&qp, mistake) }.unwrap(), attach_cq(cq));

    for value in (1..=96).map(|round| 0x0102_0300 + round) {
        let before = qp.describe();
        post_immediate(&mut qp, &host.memory, value);
        let entry = before.send_ring + u64::from(before.send_posted % before.send_blocks) * 64;
        // SAFETY: this is the request just posted, which the device has not been told of.
        let control = unsafe { &mut *ptr::with_exposed_provenance_mut::<[u8; 16]>(entry as usize) };
        match mistake {
            Mistake::SwappedImmediate => control[12..].reverse(),
            Mistake::WrongDs => control[7] += 1,
            _ => {}
        }
        qp.ring().unwrap();
        model.settle();
        if let Some(violation) = model.take_violations().into_iter().next() {
            return Err(violation);
        }

        let mut position = cq.describe();
        if mistake == Mistake::WrongOwnerAfterWrap && position.consumed == position.entries {
            position.consumed = 0;
            cq = attach_cq(position);
        }
        let (finished, events) = finish(&mut qp, &mut cq);
        if (finished, &events[..]) != (1, &[Event::Immediate(Imm::new(value))]) {
            return Err(format!("{finished} finished, and {events:x?}"));
        }
    }
    Ok(())
}

fn assert_noticed(mistake: Mistake, finding: &str) {
    Options::new().stepped().run_test(|model| {
        model.expect_violations();
        assert_eq!(traffic(model, mistake), Err(finding.into()));
    });
}

#[test]
fn handed_over_queues_carry_traffic_when_no_mistake_is_made() {
    Options::new().stepped().run_test(|model| assert_eq!(traffic(model, Mistake::None), Ok(())));
}

#[test]
fn no_doorbell_write() {
    assert_noticed(Mistake::NoDoorbellWrite, "MissingDoorbell");
}

#[test]
fn no_doorbell_record() {
    assert_noticed(Mistake::NoDoorbellRecord, "MissingRecord");
}

#[test]
fn a_swapped_immediate() {
    assert_noticed(Mistake::SwappedImmediate, "1 finished, and [Immediate(Imm(1030201))]");
}

#[test]
fn a_wrong_ds() {
    // With one segment too many, the zeros after the payload read as a data segment.
    assert_noticed(Mistake::WrongDs, "EmptySegment");
}

#[test]
fn a_wrong_owner_bit_after_a_wrap() {
    assert_noticed(Mistake::WrongOwnerAfterWrap, "0 finished, and []");
}

#[test]
fn a_stale_consumer_index() {
    assert_noticed(Mistake::StaleConsumerIndex, "CqOverrun");
}
