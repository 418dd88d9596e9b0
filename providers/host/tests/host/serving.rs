//! What a server needs beside messages and transfers.

use std::io::{IoSlice, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use immring::{Channel, Config, ErrorKind, Event, Hub, Listener, Stream};

use crate::rig::{Rig, join};
use crate::server::Server;
use crate::support::*;

everywhere_and_on_verbs!(a_message_is_sent_from_several_slices, a_stream_takes_vectored_writes);

fn a_message_is_sent_from_several_slices(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    for n in 0..30 {
        let (head, body) = (pattern(n, n), pattern(n + 1, 31 * n));
        a.send_vectored(&[&head[..], &[], &body].map(IoSlice::new)).unwrap();
        let message = b.recv().unwrap().unwrap();
        assert_eq!(message.to_vec(), [head, body].concat());
        #[cfg(feature = "bytes")]
        assert_eq!(message.to_bytes(), message.to_vec());
        drop(message);
        assert_works(&a, &b);
    }
    assert_eq!(kind(a.try_send_vectored(&[IoSlice::new(&[0; 600]); 2])), ErrorKind::TooLarge);
}

fn a_stream_takes_vectored_writes(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let (mut writer, mut reader, bytes) = (Stream::new(a), Stream::new(b), pattern(0, 1500));
    let mut write = |lengths: &[usize]| {
        let parts: Vec<_> = lengths.iter().map(|&len| IoSlice::new(&bytes[..len])).collect();
        writer.write_vectored(&parts).unwrap()
    };
    assert_eq!(
        [write(&[3, 5, 1020]), write(&[0, 1500, 1]), write(&[0, 0]), write(&[])],
        [8, 1024, 0, 0]
    );
    assert_eq!(writer.channel().stats().messages_sent, 2);
    let mut found = [0; 1032];
    reader.read_exact(&mut found).unwrap();
    assert_eq!(found[..], [&bytes[..3], &bytes[..5], &bytes[..1024]].concat());
}

#[test]
fn another_thread_wakes_a_hub() {
    let mut hub = Hub::new(&Config::new()).unwrap();
    let waker = hub.waker();
    thread::spawn(move || (thread::sleep(MOMENT), waker.wake()));
    assert!(matches!(promptly(|| hub.wait(Some(PATIENCE))), Ok(Event::Woken)));
    assert!(done(hub.try_wait()).is_none());
}

mod listening {
    use super::*;

    on_devices!(a_peer_is_refused_by_its_address, a_hub_stops_listening_and_drains);

    fn a_peer_is_refused_by_its_address(rig: &Rig) {
        let (open, ip) = (Arc::new(AtomicBool::new(false)), rig.any_port().ip());
        let filter = {
            let open = open.clone();
            move |peer: std::net::SocketAddr| peer.ip() != ip || open.load(Relaxed)
        };
        let listener = Listener::bind(rig.any_port(), &rig.small().accept_if(filter)).unwrap();
        let (refused, connected) = both(
            || listener.accept_timeout(PATIENCE).unwrap_err(),
            || Channel::connect(listener.local_addr(), &rig.small()).map(drop),
        );
        assert!(refused.to_string().contains("filter") && connected.is_err(), "{refused}");
        open.store(true, Relaxed);
        let (a, b) = join(&listener, &rig.small());
        assert_works(&a, &b);
    }

    fn a_hub_stops_listening_and_drains(rig: &Rig) {
        let mut server = Server::new(rig, &rig.sleepy());
        let (client, _) = server.connect(&rig.sleepy());
        server.hub.stop_listening();
        assert_eq!(
            kind(Channel::connect(server.address, &rig.sleepy())),
            ErrorKind::ConnectionRefused
        );
        both(|| server.serve_until(1), || crate::hub::echo_and_close(client));
        assert!(server.hub.is_empty() && server.endings == [Ok(())]);
    }
}
