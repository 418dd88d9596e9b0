//! The doorbell record and registers against the WQE.

use immring_mlx5_nic::Violation::{self, *};

use crate::rig::*;

/// Posts a two-block WQE, leaving the register to `ring`.
fn ring_with(ring: impl Fn(Memory, &[u8])) -> Vec<Violation> {
    let mut rig = Rig::new();
    let wqe = rig.a.wqe(WRITE, &[rig.b.remote(0), inline(&pattern(60))]);
    rig.a.place(&wqe);
    rig.a.write_record();
    ring(rig.a.uar, &wqe);
    rig.run()
}

#[test]
fn plain_and_blueflame_doorbells_pass_in_any_half() {
    for half in [0x800, 0x900, 0xa00, 0xb00] {
        assert_eq!(ring_with(|uar, wqe| uar.put(half, &wqe[..8])), []);
        assert_eq!(ring_with(|uar, wqe| uar.put(half, wqe)), []);
    }
}

#[test]
fn a_missing_or_malformed_doorbell_is_named() {
    let reversed = |wqe: &[u8]| wqe[..8].iter().rev().copied().collect::<Vec<_>>();
    assert_eq!(ring_with(|_, _| {}), [MissingDoorbell]);
    assert_eq!(ring_with(|uar, wqe| uar.put(0x840, &wqe[..8])), [MissingDoorbell]);
    assert_eq!(ring_with(|uar, wqe| uar.put(0x800, &wqe[..4])), [WrongDoorbell]);
    assert_eq!(ring_with(|uar, wqe| uar.put(0x800, &reversed(wqe))), [WrongDoorbell]);
    assert_eq!(ring_with(|uar, wqe| uar.put(0x800, &wqe[..64])), [WrongBlueFlame]);
}

#[test]
fn a_doorbell_needs_its_record() {
    let mut rig = Rig::new();
    let wqe = rig.small_write();
    rig.a.place(&wqe);
    rig.a.uar.put(0x800, &wqe[..8]);
    assert_eq!((rig.run(), rig.a.outcomes()), (vec![MissingRecord], vec![]));
}

#[test]
fn a_batch_rings_with_its_last_wqe() {
    let mut rig = Rig::new();
    rig.a.post_raw(&rig.small_write());
    rig.a.place(&rig.small_write());
    rig.a.write_record();
    assert_eq!(rig.run(), [WrongDoorbell]);
}

#[test]
fn a_plain_doorbell_may_land_on_an_earlier_blueflame_copy() {
    let mut rig = Rig::new();
    let first = rig.a.wqe(WRITE, &[rig.b.remote(64), inline(b"first")]);
    rig.a.place(&first);
    rig.a.uar.put(0x800, &first);
    rig.a.post_raw(&rig.small_write());
    rig.run_clean();
    assert_eq!(rig.a.outcomes(), [0, 0]);
}

#[test]
fn a_neighbour_may_overwrite_a_doorbell_and_then_go() {
    for destroy in [false, true] {
        let mut rig = Rig::with(Setup { one_uar: true, ..Setup::default() });
        for end in [&mut rig.a, &mut rig.b] {
            end.post(NOP, &[]);
            end.arm(0, false);
        }
        if destroy {
            rig.nics[0].destroy_qp(rig.b.qpn).unwrap();
            rig.nics[0].destroy_cq(rig.b.cqn).unwrap();
        }
        rig.run_clean();
        rig.a.place(&rig.a.wqe(NOP, &[]));
        rig.a.write_record();
        assert_eq!(rig.run(), [MissingDoorbell]);
    }
}

#[test]
fn the_arm_register_must_match_the_arm_record() {
    let cases = [
        (0x20, &[0; 8][..], MissingArmDoorbell),
        (0x23, &[1], WrongArmDoorbell),
        (0x27, &[0x77], WrongArmDoorbell),
    ];
    for (at, bytes, violation) in cases {
        let mut rig = Rig::new();
        rig.a.arm(0, false);
        rig.a.uar.put(at, bytes);
        assert_eq!(rig.run(), [violation]);
    }
}
