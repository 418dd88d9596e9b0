//! What one peer can and cannot do to another's channel.

use immring::transfer::{Rights, Token, Transfer};
use immring::{Channel, ErrorKind};
use immring_core::provider::Access;

use crate::hub::echo_and_close;
use crate::rig::Rig;
use crate::server::Server;
use crate::spy::LAST_WRITE;
use crate::support::*;
use crate::transfers_refused::assert_ends_the_channel;

everywhere!(fresh_rings_and_buffers_expose_no_old_memory);

fn fresh_rings_and_buffers_expose_no_old_memory(rig: &Rig) {
    for _ in 0..3 {
        let (a, b) = rig.pair(&rig.small());
        for _ in 0..4 {
            let mut slot = a.reserve(1000).unwrap();
            assert_eq!(*slot, [0; 1000]);
            slot.fill(0xaa);
            slot.commit();
        }
        a.flush().unwrap();
        (0..4).for_each(|_| assert_eq!(next(&b), [0xaa; 1000]));
        let (mut buffer, mut shared) = (a.buffer(5000).unwrap(), a.shared_buffer(5000).unwrap());
        assert!(*buffer == [0; 5000] && shared.to_vec() == [0; 5000]);
        buffer.fill(0xaa);
        shared.copy_from(0, &buffer);
    }
}

mod keys {
    use super::*;

    on_devices!(
        a_ring_shows_its_peer_nothing_new,
        one_peers_keys_open_no_others_ring,
        a_grant_holds_on_its_own_channel_only,
        a_bad_peer_has_no_effect_on_other_channels_of_a_hub,
    );

    /// Sends a first message through the spy, and returns a token for the peer's ring, which
    /// starts with that record.
    fn ring_token(channel: &Channel) -> Token {
        channel.send(&pattern(1, 1000)).unwrap();
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        Token::new(LAST_WRITE.take().unwrap(), 4096, rights)
    }

    /// Only on iWARP, and so on tcp, does a READ of a ring succeed.
    fn a_ring_shows_its_peer_nothing_new(rig: &Rig) {
        let (a, b) = rig.pair(&rig.spied(rig.sleepy()));
        let read = Transfer::read(ring_token(&a), a.buffer(4096).unwrap());
        assert_eq!(next(&b), pattern(1, 1000));
        if rig.is_iwarp() || a.provider() == "tcp" {
            let ring = carry_out(&a, read).into_result().unwrap();
            assert!(ring[8..] == [pattern(1, 1000), vec![0; 3088]].concat());
        } else {
            assert!(assert_ends_the_channel(rig, &a, &b, read) == [0; 4096]);
        }
    }

    fn one_peers_keys_open_no_others_ring(rig: &Rig) {
        let mut server = Server::new(rig, &rig.sleepy());
        let (honest, id) = server.connect(&rig.spied(rig.sleepy()));
        let (bad, _) = server.connect(&rig.sleepy());
        let ring = ring_token(&honest);
        let held = eventually(|| done(server.hub.get(id).unwrap().try_recv())).unwrap();
        let write = Transfer::write(buffer_of(&bad, &[0xff; 1008]), ring);
        // On shm every ring has the same key and address, so this lands in the bad peer's own.
        assert_eq!(carry_out(&bad, write).result.is_ok(), bad.provider() == "shm");
        assert_eq!(held.to_vec(), pattern(1, 1000));
        drop((held, bad));
        server.serve_until(1);
        both(|| server.serve_until(2), || echo_and_close(honest));
        assert!(matches!(server.endings[..], [Err(_), Ok(())]), "{:?}", server.endings);
    }

    fn a_grant_holds_on_its_own_channel_only(rig: &Rig) {
        let [(a, b), (c, d)] = [(); 2].map(|()| rig.pair(&rig.sleepy()));
        let shared = b.shared_buffer(64).unwrap();
        let grant = shared.grant(.., Rights::WRITE).unwrap();
        assert_ends_the_channel(
            rig,
            &c,
            &d,
            Transfer::write(buffer_of(&c, &[1; 64]), grant.token()),
        );
        assert_eq!(shared.to_vec(), [0; 64]);
        carry_out(&a, Transfer::write(buffer_of(&a, &[2; 64]), grant.token())).result.unwrap();
        assert_eq!(shared.to_vec(), [2; 64]);
    }

    fn a_bad_peer_has_no_effect_on_other_channels_of_a_hub(rig: &Rig) {
        let mut server = Server::new(rig, &rig.sleepy());
        let (honest, _) = server.connect(&rig.sleepy());
        let (bad, _) = server.connect(&rig.spied(rig.sleepy()));
        honest.send(b"before").unwrap();
        // It gives its own record an impossible length, before the hub has looked.
        let write = Transfer::write(buffer_of(&bad, &[0xff; 8]), ring_token(&bad));
        carry_out(&bad, write).result.unwrap();
        server.serve_until(1);
        assert!(bad.recv().is_err());
        let carry_on = || {
            assert_eq!(next(&honest), b"before");
            echo_and_close(honest);
        };
        both(carry_on, || server.serve_until(2));
        assert_eq!(server.endings, [Err(ErrorKind::Protocol), Ok(())]);
    }
}
