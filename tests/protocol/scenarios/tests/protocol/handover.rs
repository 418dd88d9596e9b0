//! What a description must carry for the link to go on as it was.

use immring_core::handover::Invalid;
use immring_core::provider::QueuePair;
use immring_core::{Link, Mode};
use immring_sim::Side::{A, B};
use immring_sim::Transport;

use crate::rig::Config;

/// The rig's rings are not open to READs, so a probe of one byte shows as a violation.
#[test]
fn a_resumed_link_probes_a_readable_ring_with_a_byte() {
    for readable in [false, true] {
        let config = Config::new(Transport::Iwarp, Mode::Send);
        let rig = config.with(|params| params.readable_ring = readable).connect();
        let (description, qp, cq) = rig.a.hand_over().map_err(|(_, error)| error).unwrap();
        // The first release accepts nothing but zeros here.
        assert_eq!(description.reserved, [readable.into(), 0, 0, 0, 0, 0, 0]);
        let mut unknown = description;
        unknown.reserved[0] = 2;
        assert_eq!(unknown.validate(&qp.limits()), Err(Invalid::OutOfRange("reserved")));

        // SAFETY: these are the queues and the memory that were handed over.
        let resumed = unsafe { Link::resume(&description, qp, cq) }.unwrap();
        assert_eq!(resumed.describe(), Ok(description));
        resumed.probe();
        assert_eq!(rig.net.fabric().violation(A).is_some(), readable);
    }
}

#[test]
fn the_counters_are_in_their_documented_order() {
    let rig = Config::imm().connect();
    (0..3).for_each(|_| rig.send(A, &[0; 100]));
    rig.send(B, &[0; 7]);
    rig.recv(A);
    assert_eq!(rig.a.describe().unwrap().counters[..4], [3, 300, 1, 7]);
}
