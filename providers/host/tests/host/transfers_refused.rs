//! Transfers that this end or the peer's device refuses.

use std::collections::HashSet;

use immring::transfer::{Refusal, Rights, Token, Transfer};
use immring::{Channel, ErrorKind};

use crate::closing::assert_cut;
use crate::rig::Rig;
use crate::support::*;

everywhere!(
    a_bad_transfer_is_refused_locally_with_its_buffer,
    a_bad_grant_or_token_is_refused,
    a_forged_token_touches_nothing_and_ends_the_channel,
    a_revoked_token_touches_nothing_and_ends_the_channel,
    a_stale_token_opens_no_later_grant,
    no_two_grants_share_a_key_and_an_address,
    a_cut_fails_every_transfer_and_returns_its_buffer,
);

fn a_bad_transfer_is_refused_locally_with_its_buffer(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let shared = b.shared_buffer(128).unwrap();
    let grant = |rights| shared.grant(..64, rights).unwrap();
    let (readable, writable) = (grant(Rights::READ), grant(Rights::WRITE));
    let (from, to) = (readable.token(), writable.token());
    let ours = || buffer_of(&a, &[7; 64]);
    let mut cases = vec![
        (Transfer::write(ours(), to).offset(1), Refusal::OutsideGrant),
        (Transfer::read(from, ours()).offset(u64::MAX), Refusal::OutsideGrant),
        (Transfer::write(ours(), to).range(60..65), Refusal::OutsideBuffer),
        (Transfer::write(ours(), to).range(..=usize::MAX), Refusal::OutsideBuffer),
        (Transfer::write(ours(), from), Refusal::NotGranted),
        (Transfer::read(to, ours()), Refusal::NotGranted),
        (Transfer::write(buffer_of(&b, &[7; 64]), to), Refusal::ForeignBuffer),
    ];
    if a.has_atomics() {
        let word = grant(Rights::ATOMIC).token();
        cases.extend([
            (Transfer::fetch_add(word, 1, ours()).offset(4), Refusal::Misaligned),
            (Transfer::fetch_add(word, 1, ours()).range(4..12), Refusal::Misaligned),
            (Transfer::fetch_add(word, 1, ours()).range(..16), Refusal::Misaligned),
            (Transfer::fetch_add(to, 1, ours()), Refusal::NotGranted),
        ]);
    }
    for (transfer, refusal) in cases {
        let rejected = a.try_start(transfer, Some(b"never sent")).unwrap_err();
        let cause = rejected.error.get_ref().unwrap().downcast_ref();
        assert_eq!(cause, Some(&immring_core::Error::Refused(refusal)));
        assert_eq!(rejected.error.kind(), ErrorKind::Refused);
        assert_eq!(*rejected.transfer.into_buffer(), [7; 64]);
    }
    let rejected = a.start(Transfer::write(ours(), to), Some(&[0; 2000])).unwrap_err();
    assert_eq!(rejected.error.kind(), ErrorKind::TooLarge);
    assert!(a.finish().unwrap().is_none());
    assert_works(&a, &b);
    assert_eq!(shared.to_vec(), [0; 128]);
}

fn a_bad_grant_or_token_is_refused(rig: &Rig) {
    let (a, _b) = rig.pair(&rig.small());
    let shared = a.buffer(64).unwrap().into_shared();
    assert_eq!(kind(shared.grant(..65, Rights::READ)), ErrorKind::Refused);
    assert_eq!(kind(shared.grant(3..3, Rights::READ)), ErrorKind::Refused);
    assert_eq!(Token::from_bytes(b"not a token"), Err(Refusal::MalformedToken));
    assert!(a.buffer(usize::MAX).is_err() && a.shared_buffer(usize::MAX).is_err());
}

/// The transfer fails, and neither end sees a message or a clean end.
#[track_caller]
pub(crate) fn assert_ends_the_channel(
    rig: &Rig,
    a: &Channel,
    b: &Channel,
    transfer: Transfer,
) -> Vec<u8> {
    a.start(transfer, Some(b"never seen")).unwrap();
    let finished = promptly(|| a.finish()).unwrap().unwrap();
    // An iWARP device says why only in passing, as it drops the connection.
    let (cause, expected) = (kind(finished.result), [ErrorKind::Access, ErrorKind::Disconnected]);
    assert!(cause == ErrorKind::Access || rig.is_iwarp(), "{cause:?}");
    for kind in [cause, kind(a.send(b"")), kind(promptly(|| b.recv()))] {
        assert!(expected.contains(&kind), "{kind:?}");
    }
    finished.buffer.to_vec()
}

fn a_forged_token_touches_nothing_and_ends_the_channel(rig: &Rig) {
    type Forgery = fn(&mut [u8; Token::BYTES]);
    let other_key: Forgery = |bytes| bytes[7] ^= 0x55;
    let beyond_the_end: Forgery = |bytes| bytes[14] += 1;
    let more_rights: Forgery = |bytes| bytes[1] = (Rights::READ | Rights::WRITE).bits();
    for (forge, rights, writes) in [
        (other_key, Rights::WRITE, true),
        (other_key, Rights::READ, false),
        (beyond_the_end, Rights::WRITE, true),
        (more_rights, Rights::READ, true),
        (more_rights, Rights::WRITE, false),
    ] {
        let (a, b) = rig.pair(&rig.sleepy());
        let mut shared = b.shared_buffer(512).unwrap();
        shared.copy_from(0, &[1; 512]);
        let grant = shared.grant(..256, rights).unwrap();
        let mut bytes = grant.token().to_bytes();
        forge(&mut bytes);
        let (token, buffer) = (Token::from_bytes(&bytes).unwrap(), buffer_of(&a, &[2; 256]));
        let transfer =
            if writes { Transfer::write(buffer, token) } else { Transfer::read(token, buffer) };
        assert_eq!(assert_ends_the_channel(rig, &a, &b, transfer), [2; 256]);
        assert_eq!(shared.to_vec(), [1; 512]);
    }
}

fn a_revoked_token_touches_nothing_and_ends_the_channel(rig: &Rig) {
    for writes in [true, false] {
        let (a, b) = rig.pair(&rig.sleepy());
        let shared = b.shared_buffer(256).unwrap();
        let [grant, other] =
            [(); 2].map(|()| shared.grant(.., Rights::READ | Rights::WRITE).unwrap());
        let token = grant.token();
        if writes {
            grant.revoke().unwrap()
        } else {
            drop(grant)
        }
        carry_out(&a, Transfer::write(buffer_of(&a, &[1; 256]), other.token())).result.unwrap();
        let buffer = buffer_of(&a, &[2; 256]);
        let transfer =
            if writes { Transfer::write(buffer, token) } else { Transfer::read(token, buffer) };
        assert_eq!(assert_ends_the_channel(rig, &a, &b, transfer), [2; 256]);
        assert_eq!(shared.to_vec(), [1; 256]);
    }
}

/// mlx5 and the simulated device give a freed key to the next registration, and rxe's keys have 8
/// random bits. The 32 bits of tcp's and shm's wrap in a test of their table.
fn a_stale_token_opens_no_later_grant(rig: &Rig) {
    for (regrants, of_region) in [(1, false), (1, true), (4, true), (256, false)] {
        let (a, b) = rig.pair(&rig.sleepy());
        let (shared, region) = (b.shared_buffer(256).unwrap(), b.domain().register([0; 256]));
        let grant = || match of_region {
            true => region.as_ref().unwrap().grant(.., Rights::WRITE).unwrap(),
            false => shared.grant(.., Rights::WRITE).unwrap(),
        };
        let buffer = buffer_of(&a, &[2; 128]);
        let stale = grant().token().part(64..).unwrap();
        (1..regrants).for_each(|_| drop(grant()));
        let (current, mut bytes) = (grant(), [1; 256]);
        assert_ends_the_channel(rig, &a, &b, Transfer::write(buffer, stale));
        assert_eq!((current.copy_to(0, &mut bytes), bytes), (256, [0; 256]));
    }
}

/// So no stale token of them all could open any later one. On siw that is left to chance.
fn no_two_grants_share_a_key_and_an_address(rig: &Rig) {
    let (_a, b) = rig.pair(&rig.sleepy());
    let shared = b.shared_buffer(256).unwrap();
    let count = if rig.is_emulated() { if rig.is_iwarp() { 2 } else { 2000 } } else { 70_000 };
    let tokens = (0..count).map(|_| shared.grant(.., Rights::WRITE).unwrap().token());
    assert_eq!(tokens.collect::<HashSet<_>>().len(), count);
}

/// On an iWARP NIC it is registered for the peer's writes, which takes one of the device's keys.
#[test]
fn a_reads_destination_is_open_only_while_it_is_in_flight() {
    let mut options = immring_sim::Options::default();
    options.transport = immring_sim::Transport::Iwarp;
    let rig = Rig::Sim(options);
    let (a, b) = rig.pair(&rig.small());
    let grant = b.domain().register(pattern(1, 640)).unwrap().grant(.., Rights::READ).unwrap();
    let region = a.domain().register([0; 640]).unwrap();
    let mut buffer = a.buffer(640).unwrap();
    let mut others: Vec<_> = std::iter::from_fn(|| a.buffer(1).ok()).collect();

    let rejected = a.start(Transfer::read(grant.token(), buffer), None).unwrap_err();
    let cause = rejected.error.get_ref().unwrap().downcast_ref();
    assert_eq!(cause, Some(&immring_core::Error::Refused(Refusal::UnregisteredDestination)));
    buffer = rejected.transfer.into_buffer();

    others.truncate(others.len() - 2);
    for _ in 0..3 {
        let read = Transfer::read(grant.token(), buffer).range(8..).offset(8);
        buffer = carry_out(&a, read).into_result().unwrap();
        assert_eq!(buffer[8..], pattern(1, 640)[8..]);
        // These make two runs.
        let pages = [5, 0, 6, 1].map(|nth| region.slice(nth * 64..nth * 64 + 64).unwrap());
        let read = Transfer::read_pages(grant.token(), &[0, 64, 128, 192], pages.into());
        let pages = carry_out(&a, read).into_slices().unwrap();
        let bytes: Vec<_> = pages.iter().flat_map(|page| page.bytes().unwrap().to_vec()).collect();
        assert_eq!(bytes, pattern(1, 256));
    }
}

#[allow(clippy::result_large_err, reason = "it is what `start` returns")]
fn a_cut_fails_every_transfer_and_returns_its_buffer(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let shared = b.shared_buffer(4096).unwrap();
    let grant = shared.grant(.., Rights::WRITE).unwrap();
    drop(b);
    let write = |len| a.start(Transfer::write(a.buffer(len).unwrap(), grant.token()), None);
    let mut outstanding = Vec::new();
    for len in 1..=3 {
        match write(len) {
            Ok(id) => outstanding.push((id, len)),
            Err(rejected) => assert_eq!(rejected.transfer.into_buffer().len(), len),
        }
    }
    for expected in outstanding {
        let finished = promptly(|| a.finish()).unwrap().unwrap();
        assert_eq!((finished.id, finished.buffer.len()), expected);
        assert_cut(kind(finished.result));
    }
    assert!(a.finish().unwrap().is_none());
    assert_cut(kind(a.recv()));
}
