//! Arming and events.

use immring_mlx5_nic::{Event, Violation};

use crate::rig::*;

/// Runs, and takes the number of completion events.
fn events(rig: &mut Rig) -> usize {
    rig.run_clean();
    rig.log.events.drain(..).filter(|event| matches!(event, Event::Completion(_))).count()
}

fn events_after_a_completion(rig: &mut Rig) -> usize {
    rig.a.post(NOP, &[]);
    let count = events(rig);
    assert_eq!(rig.a.outcomes(), [0]);
    count
}

#[test]
fn each_arm_gives_one_event() {
    let mut rig = Rig::new();
    for sequence in 0..6 {
        assert_eq!(events_after_a_completion(&mut rig), 0);
        rig.a.arm(sequence % 4, false);
        assert_eq!(events(&mut rig), 0);
        assert_eq!(events_after_a_completion(&mut rig), 1);
    }
    assert_eq!(rig.nics[0].counters().events, 6);
}

#[test]
fn an_arm_behind_the_queue_fires_at_once() {
    let mut rig = Rig::new();
    rig.a.post(NOP, &[]);
    assert_eq!(events(&mut rig), 0);
    rig.a.arm(0, false);
    assert_eq!(events(&mut rig), 1);
}

#[test]
fn an_arm_with_a_used_sequence_number_is_dropped() {
    let mut rig = Rig::new();
    rig.a.arm(0, false);
    assert_eq!(events_after_a_completion(&mut rig), 1);
    rig.a.arm(0, false);
    assert_eq!(events_after_a_completion(&mut rig), 0);
    rig.a.arm(2, false);
    assert_eq!(rig.run(), [Violation::WrongArmSequence]);
    rig.a.polled += 1;
    rig.a.arm(1, false);
    assert_eq!(rig.run(), [Violation::ConsumerIndexAhead]);
}

#[test]
fn a_solicited_arm_waits_for_a_solicited_message() {
    let mut rig = Rig::new();
    rig.b.arm(0, true);
    for (solicited, expected) in [(0, 0), (2, 1)] {
        rig.b.post_receive(&[]);
        let mut send = rig.a.wqe(SEND, &[]);
        send[FLAGS] |= solicited;
        rig.a.post_raw(&send);
        assert_eq!(events(&mut rig), expected);
    }
}

#[test]
fn crafted_completions_get_the_laps_owner_bit() {
    let mut rig = Rig::new();
    for count in 0..3 * CQ_ENTRIES {
        rig.nics[0].push_cqe(rig.a.cqn, [0x21; 64], &mut rig.log).unwrap();
        assert_eq!(rig.a.poll()[0].bytes()[62..], [0x21, 0x20 | (count / CQ_ENTRIES % 2) as u8]);
    }
}
