//! Bulk transfers that succeed.

use std::time::{Duration, Instant};

use immring::transfer::{Rights, Token, Transfer};
use immring::{ErrorKind, Interest, Notify};

use crate::rig::Rig;
use crate::support::*;

everywhere!(
    a_transfer_and_its_message_arrive_in_each_mode,
    sixty_four_mebibytes_go_each_way_through_sixteen_entries,
    overwriting_on_the_message_never_corrupts_a_read,
    transfers_queue_beside_messages,
    atomics_work_or_are_refused,
);

fn there_and_back(rig: &Rig, notify: Notify, len: usize) {
    let (a, b) = rig.pair(&rig.small().send_depth(16).notify(notify));
    a.set_send_timeout(Some(5 * PATIENCE));
    b.set_recv_timeout(Some(5 * PATIENCE));
    let shared = b.shared_buffer(len).unwrap();
    let grant = shared.grant(.., Rights::READ | Rights::WRITE).unwrap();
    b.send(&grant.token().to_bytes()).unwrap();
    let token = Token::from_bytes(&next(&a)).unwrap();
    let bytes = pattern(5, len);

    a.start(Transfer::write(buffer_of(&a, &bytes), token), Some(b"written")).unwrap();
    let check = || {
        assert_eq!(next(&b), b"written");
        assert!(shared.to_vec() == bytes, "the message overtook the transfer");
    };
    let ((), (a, mut buffer)) = both(check, move || {
        let buffer = a.finish().unwrap().unwrap().into_result().unwrap();
        a.flush().unwrap();
        (a, buffer)
    });
    buffer.fill(0);
    assert!(*carry_out(&a, Transfer::read(token, buffer)).into_result().unwrap() == bytes);
    grant.revoke().unwrap();
    close_both(a, b);
}

fn a_transfer_and_its_message_arrive_in_each_mode(rig: &Rig) {
    for notify in [Notify::Auto, Notify::Send, Notify::Poll] {
        there_and_back(rig, notify, 300_001);
    }
}

fn overwriting_on_the_message_never_corrupts_a_read(rig: &Rig) {
    const LEN: usize = 256 << 10;
    const ROUNDS: usize = 6;
    for notify in [Notify::Auto, Notify::Poll] {
        let (a, b) = rig.pair(&rig.small().send_depth(16).notify(notify));
        let mut shared = b.shared_buffer(LEN).unwrap();
        let grant = shared.grant(.., Rights::READ).unwrap();
        let token = grant.token();
        let own = move || {
            for round in 0..ROUNDS {
                shared.copy_from(0, &pattern(round, LEN));
                b.send(b"ready").unwrap();
                assert_eq!(next(&b), b"read");
                // The end is what a late READ would still be fetching.
                for offset in (0..LEN).step_by(4096).rev() {
                    shared.copy_from(offset, &[0xee; 4096]);
                }
            }
            b.close().unwrap();
        };
        both(own, move || {
            let mut buffer = a.buffer(LEN).unwrap();
            for round in 0..ROUNDS {
                assert_eq!(next(&a), b"ready");
                a.start(Transfer::read(token, buffer), Some(b"read")).unwrap();
                buffer = a.finish().unwrap().unwrap().into_result().unwrap();
                assert!(*buffer == pattern(round, LEN), "round {round}");
            }
            a.close().unwrap();
        });
    }
}

fn transfers_queue_beside_messages(rig: &Rig) {
    const PIECE: usize = 5001;
    let (a, b) = rig.pair(&rig.config().send_depth(4));
    let shared = b.shared_buffer(24 * PIECE + 9).unwrap();
    let grant = shared.grant(9.., Rights::WRITE).unwrap();
    assert!(a.try_finish().unwrap().is_none());
    let mut started = Vec::new();
    for n in 0..24 {
        let buffer = buffer_of(&a, &[&[0xff; 3], &pattern(n, PIECE)[..]].concat());
        let transfer = Transfer::write(buffer, grant.token()).range(3..).offset((n * PIECE) as u64);
        started.push(a.start(transfer, Some(&[n as u8])).unwrap());
        a.reserve(0).unwrap().commit();
    }
    for id in started {
        a.wait(Interest::FINISHED, Some(PATIENCE)).unwrap();
        let finished = a.try_finish().unwrap().unwrap();
        assert_eq!((finished.id, finished.previous), (id, None));
        assert_eq!(finished.into_result().unwrap().len(), PIECE + 3);
    }
    assert!(a.finish().unwrap().is_none());
    a.flush().unwrap();
    let mut expected = vec![0; 9];
    for n in 0..24 {
        assert_eq!((next(&b), next(&b)), (vec![n as u8], vec![]));
        expected.extend(pattern(n, PIECE));
    }
    assert!(shared.to_vec() == expected);
    let empty = Transfer::write(a.buffer(0).unwrap(), grant.token());
    carry_out(&a, empty).result.unwrap();
}

fn atomics_work_or_are_refused(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    assert_eq!(a.has_atomics(), !rig.is_iwarp());
    let mut shared = b.shared_buffer(16).unwrap();
    let word = || a.buffer(8).unwrap();
    if !a.has_atomics() {
        let granting = shared.grant(.., Rights::ATOMIC).unwrap_err();
        let grant = shared.grant(.., Rights::WRITE).unwrap();
        let starting = a.start(Transfer::fetch_add(grant.token(), 1, word()), None).unwrap_err();
        for error in [granting, starting.error] {
            assert_eq!(error.kind(), ErrorKind::Refused);
            assert!(error.to_string().contains("no atomic operations"), "{error}");
        }
        return assert_works(&a, &b);
    }
    shared.copy_from(8, &0x0102_0304_0506_07ff_u64.to_ne_bytes());
    let grant = shared.grant(.., Rights::ATOMIC).unwrap();
    let token = grant.token();
    for (transfer, previous) in [
        (Transfer::fetch_add(token, 2, word()), 0x0102_0304_0506_07ff),
        (Transfer::compare_swap(token, 7, 8, word()), 0x0102_0304_0506_0801),
        (Transfer::compare_swap(token, 0x0102_0304_0506_0801, 5, word()), 0x0102_0304_0506_0801),
        (Transfer::fetch_add(token, u64::MAX, word()), 5),
    ] {
        assert_eq!(carry_out(&a, transfer.offset(8)).previous, Some(previous));
    }
    assert_eq!(shared.to_vec(), [0u64.to_ne_bytes(), 4u64.to_ne_bytes()].concat());
}

fn sixty_four_mebibytes_go_each_way_through_sixteen_entries(rig: &Rig) {
    there_and_back(rig, Notify::Auto, 64 << 20);
}

mod deep {
    use super::*;

    on_devices!(a_live_peer_behind_long_transfers_is_not_declared_dead,);

    /// The owner of the memory sees no completion, and its probes queue behind the data.
    fn a_live_peer_behind_long_transfers_is_not_declared_dead(rig: &Rig) {
        const TIMEOUT: Duration = Duration::from_secs(4);
        const LEN: usize = 16 << 20;
        let (a, b) = rig.pair(&rig.config().peer_timeout(Some(TIMEOUT)));
        let shared = b.shared_buffer(LEN).unwrap();
        let grant = shared.grant(.., Rights::READ | Rights::WRITE).unwrap();
        let token = grant.token();
        let transfer = move || {
            let mut idle = vec![a.buffer(LEN).unwrap(), a.buffer(LEN).unwrap()];
            let (start, mut writes) = (Instant::now(), false);
            while start.elapsed() < 3 * TIMEOUT {
                for buffer in idle.drain(..) {
                    writes = !writes;
                    let transfer = if writes {
                        Transfer::write(buffer, token)
                    } else {
                        Transfer::read(token, buffer)
                    };
                    a.start(transfer, None).unwrap();
                }
                idle.push(a.finish().unwrap().unwrap().into_result().unwrap());
            }
            a.finish().unwrap().unwrap().result.unwrap();
            a.close().unwrap();
        };
        both(transfer, move || {
            assert!(b.recv().unwrap().is_none());
            b.close().unwrap();
        });
    }
}
