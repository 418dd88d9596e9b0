//! The tcp transport against the kernel's iWARP.

mod in_guest {
    use std::time::Duration;

    use immring::transfer::{Rights, Transfer};
    use immring::{Channel, Config, ErrorKind, Listener, Mode, Notify, Transport};

    use crate::support::*;

    const TIMEOUT: Duration = Duration::from_secs(1);

    /// The tcp end and the siw end: with the first listening, and then with the second.
    fn both_roles(tcp: Config) -> impl Iterator<Item = (Channel, Channel)> {
        let siw = tcp.clone().transport(Transport::RDMA).device("siw0");
        [true, false].into_iter().map(move |tcp_listens| {
            let [listening, dialling] = if tcp_listens { [&tcp, &siw] } else { [&siw, &tcp] };
            // Not a port that rdma_cm might pick for the dialler, unaware of the socket.
            let address = ("198.51.100.1", if tcp_listens { 7471 } else { 0 });
            let (a, b) = join(&Listener::bind(address, listening).unwrap(), dialling);
            let (tcp, siw) = if tcp_listens { (a, b) } else { (b, a) };
            assert_eq!((tcp.provider(), siw.provider()), ("tcp", "siw"));
            (tcp, siw)
        })
    }

    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn messages_and_transfers_cross_both_ways() {
        for (notify, mode) in [(Notify::Auto, Mode::Send), (Notify::Poll, Mode::Marker)] {
            for (tcp, siw) in both_roles(config().notify(notify)) {
                assert_eq!((tcp.recv_mode(), tcp.has_atomics()), (mode, false));
                let (tcp, siw) = converse(tcp, siw, 25);
                write_and_read_back(&tcp, &siw, 1_000_001);
                write_and_read_back(&siw, &tcp, 1_000_001);
                close_both(tcp, siw);
            }
        }
    }

    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn probes_are_answered_while_the_program_makes_no_call() {
        for (tcp, siw) in both_roles(config().peer_timeout(Some(TIMEOUT))) {
            siw.set_recv_timeout(Some(3 * TIMEOUT));
            assert_eq!(siw.recv().unwrap_err().kind(), ErrorKind::TimedOut);
            close_both(tcp, patient(siw));
        }
    }

    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn each_end_understands_the_others_terminate() {
        for is_tcp_refused in [true, false] {
            for (tcp, siw) in both_roles(config()) {
                let (mover, owner) = if is_tcp_refused { (tcp, siw) } else { (siw, tcp) };
                let shared = owner.shared_buffer(64).unwrap();
                let revoked = shared.grant(.., Rights::WRITE).unwrap().token();
                let write = Transfer::write(mover.buffer(64).unwrap(), revoked);
                let kinds = [carry_out(&mover, write).map(drop), owner.recv().map(drop)]
                    .map(|result| result.unwrap_err().kind());
                // siw tells its program only that the connection has ended.
                assert_eq!(kinds[usize::from(!is_tcp_refused)], ErrorKind::Access, "{kinds:?}");
            }
        }
    }

    /// siw leaves about one first message in forty undelivered, until more bytes follow.
    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn no_handshake_stalls() {
        for _ in 0..50 {
            assert_eq!(both_roles(config().ring_size(4096)).count(), 2);
        }
    }
}
