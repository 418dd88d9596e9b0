//! One message from several slices.

use std::io::IoSlice;

use immring_core::Error;
use immring_sim::Side::{A, B};

use crate::rig::{Config, fill, ready, recv};

#[test]
fn parts_travel_as_the_whole_would() {
    let bytes = Vec::from_iter((0..=255).cycle().take(1024));
    for config in Config::each() {
        let [joined, vectored] = [config.connect(), config.connect()];
        for len in (0..=1024).step_by(8).chain(0..200) {
            let (head, rest) = bytes[..len].split_at(len / 3);
            let (middle, tail) = rest.split_at(len / 2);
            let parts = [head, &[], middle, tail].map(IoSlice::new);
            joined.send(A, &bytes[..len]);
            vectored.eventually(|| vectored.a.try_send_vectored(&parts));
            assert_eq!(
                [joined.recv(B), vectored.recv(B)],
                [(); 2].map(|()| Some(bytes[..len].to_vec()))
            );
            assert_eq!(vectored.net.counters(A), joined.net.counters(A));
        }
        assert_eq!(vectored.a.stats(), joined.a.stats());
    }
}

#[test]
fn a_message_that_cannot_go_at_once_leaves_nothing_behind() {
    for config in Config::each() {
        let rig = config.connect();
        let too_large = rig.a.try_send_vectored(&[vec![0; 1000], vec![0; 25]]);
        assert_eq!(too_large, Err(Error::TooLarge { max: 1024 }));
        let sent = fill(&rig.a, 64);
        assert_eq!(rig.a.try_send_vectored(&[vec![9; 32], vec![9; 32]]), Err(Error::WouldBlock));
        (0..sent).for_each(|nth| assert_eq!(rig.recv(B), Some(vec![nth as u8; 64])));
        rig.settle();
        assert_eq!(ready(recv(&rig.b)), None);

        rig.a.try_send_vectored::<&[u8]>(&[]).unwrap();
        assert_eq!(rig.recv(B), Some(Vec::new()));
        rig.a.shutdown().unwrap();
        assert_eq!(rig.a.try_send_vectored(&[&b"late"[..]]), Err(Error::Shutdown));
    }
}
