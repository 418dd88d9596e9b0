//! Each flaw of a description is named, before anything is touched.

use immring_core::handover::{Area, Description, Invalid, MAGIC};
use immring_mlx5::{Queues, attach};
use immring_mlx5_board::{Software, hand_over};

use crate::{MODES, connect};

/// Valid, but for addresses in the first megabytes, where any access would fault.
fn untouchable() -> Description<Queues> {
    let (_, [link, _]) = connect(MODES[0]);
    let mut description = hand_over(link);
    description.translate(|area, _, _| Some((area as u64 + 1) << 16)).unwrap();
    assert_eq!(description.validate(), Ok(()));
    description
}

#[track_caller]
fn refused(expected: Invalid, spoil: impl Fn(&mut Description<Queues>)) {
    let mut description = untouchable();
    spoil(&mut description);
    assert_eq!(description.validate(), Err(expected));
    assert_eq!(unsafe { attach(&description, Software) }.unwrap_err(), expected);
}

#[test]
fn a_wrong_header() {
    refused(Invalid::Version(2), |it| it.version = 2);
    refused(Invalid::Version(0), |it| it.version = 0);
    refused(Invalid::Stranger, |it| it.magic = 0);
    refused(Invalid::ByteOrder, |it| it.magic = MAGIC.swap_bytes());
    refused(Invalid::Provider, |it| it.provider = *b"rxe\0");
    refused(Invalid::Truncated, |it| it.size -= 1);
}

#[test]
fn bytes_may_be_longer_but_not_shorter() {
    let description = untouchable();
    let bytes = description.as_bytes();
    for len in 0..bytes.len() {
        assert_eq!(Description::<Queues>::from_bytes(&bytes[..len]), Err(Invalid::Truncated));
    }
    let mut later = description;
    later.size += 16;
    assert_eq!(Description::<Queues>::from_bytes(later.as_bytes()), Err(Invalid::Truncated));
    assert_eq!(Description::from_bytes(&[later.as_bytes(), &[7; 16]].concat()), Ok(description));
}

#[test]
fn every_address_when_null_misaligned_out_of_reach_or_overlapping() {
    let mut areas = Vec::new();
    let listed = untouchable().translate(|area, address, _| {
        areas.push(area);
        Some(address)
    });
    assert_eq!((listed, areas.len()), (Ok(()), 9));
    for area in areas {
        let moved_to = |to: u64| {
            move |it: &mut Description<Queues>| {
                it.translate(|other, at, _| Some(if other == area { to } else { at })).unwrap();
            }
        };
        refused(Invalid::Null(area), moved_to(0));
        refused(Invalid::Misaligned(area), moved_to(0x10_0002));
        refused(Invalid::Unreachable(area), moved_to(u64::MAX - 3));
        if area != Area::Exposed {
            refused(Invalid::Overlap(Area::Exposed, area), moved_to(0x1_0200));
        }
    }
}

#[test]
fn a_failed_translation_changes_nothing() {
    let mut description = untouchable();
    let result = description.translate(|area, at, _| (area != Area::Doorbell).then_some(at + 64));
    assert_eq!((result, description), (Err(Invalid::Unreachable(Area::Doorbell)), untouchable()));
    description.queues.cq.ring = 0;
    let result = description.translate(|_, at, _| Some(at + 64));
    assert_eq!(result, Err(Invalid::Null(Area::CompletionRing)));
}

#[test]
fn a_count_that_is_not_a_power_of_two() {
    refused(Invalid::NotPowerOfTwo("ring_size"), |it| it.link.ring_size = 3072);
    refused(Invalid::NotPowerOfTwo("ring_size"), |it| it.link.ring_size = 0);
    refused(Invalid::NotPowerOfTwo("send_blocks"), |it| it.queues.qp.send_blocks = 24);
    refused(Invalid::NotPowerOfTwo("recv_entries"), |it| it.queues.qp.recv_entries = 12);
    refused(Invalid::NotPowerOfTwo("entries"), |it| it.queues.cq.entries = 48);
}

#[test]
fn a_field_at_odds_with_the_others() {
    macro_rules! out_of_range {
        ($($field:ident = $value:expr),* $(,)?) => {$(
            refused(Invalid::OutOfRange(stringify!($field)), |it| it.link.$field = $value);
        )*};
    }
    out_of_range!(
        markers_offset = 4096,
        release_marks_offset = 4096,
        receives_offset = 4096,
        controls_offset = 4096,
        peer_receives = 2,
        queue = 1,
        ring_size = 128,
        max_message = 3064,
        receives = 9,
        send_depth = 9,
        signal_interval = 5,
        max_inline = 93,
        send_mode = 4,
        recv_mode = 1,
        atomics = 2,
        phase = 2,
        phase = 256,
        credits = 9,
        credits_owed = 9,
        next_receive = 8,
        next_control = 8,
        free_slots = 9,
        free_slots = 0,
        until_signal = 0,
        until_signal = 5,
        until_probe = 2,
        tail = 4096,
        tail = 4,
        room = 4104,
        unsent = 8,
        unannounced = 8,
        overhang = 8,
        send_marker = 1024,
        head = 4096,
        arrived = 4104,
        freed = 4104,
        recv_marker = 1024,
        reserved = [0, 0, 0, 0, 0, 0, 1],
        counters = [u64::MAX; 11],
    );
    refused(Invalid::OutOfRange("atomics"), |it| it.queues.qp.capabilities &= !2);
    refused(Invalid::OutOfRange("exposed.len"), |it| it.link.exposed.len -= 1);
    refused(Invalid::OutOfRange("private.len"), |it| it.link.private.len -= 1);
    refused(Invalid::OutOfRange("completion queue size"), |it| it.queues.cq.entries = 8);
}
