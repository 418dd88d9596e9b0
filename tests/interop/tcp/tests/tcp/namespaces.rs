//! Two network namespaces, and a link between them that loses, delays and breaks.

mod in_guest {
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::process::Command;
    use std::time::{Duration, Instant};

    use immring::{Channel, Config, ErrorKind, Listener};
    use rustix::thread::move_into_link_name_space;

    use crate::support::*;

    const NAMES: [&str; 2] = ["immring-near", "immring-far"];
    const TIMEOUT: Duration = Duration::from_secs(1);

    fn sh(script: &str) {
        let status = Command::new("sh").args(["-ec", script]).status().unwrap();
        assert!(status.success(), "{script}");
    }

    /// Runs `work` on a thread of its own. A socket stays in the namespace that it was made in.
    fn within<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/run/netns/{name}")).unwrap();
        let enter = || move_into_link_name_space(namespace.as_fd(), None).unwrap();
        both(|| (), || (enter(), work()).1).1
    }

    struct Link;

    impl Link {
        fn new() -> Self {
            let [near, far] = NAMES;
            sh(&format!(
                "ip netns add {near}; ip netns add {far}
                ip -n {near} link add wire type veth peer name wire netns {far}"
            ));
            for (name, host) in NAMES.into_iter().zip(1..) {
                sh(&format!(
                    "ip -n {name} address add 203.0.113.{host}/24 dev wire
                    ip -n {name} link set wire up gso_max_segs 1"
                ));
            }
            Self
        }

        fn impair(&self, netem: &str) {
            let set = |name| format!("tc -n {name} qdisc replace dev wire root netem {netem}\n");
            sh(&NAMES.map(set).concat());
        }

        /// The near end and the far one.
        fn connect(&self, config: &Config) -> (Channel, Channel) {
            let listener = within(NAMES[0], || Listener::bind("203.0.113.1:0", config).unwrap());
            let address = listener.local_addr();
            both(
                || patient(listener.accept_timeout(PATIENCE).unwrap()),
                || patient(within(NAMES[1], || Channel::connect(address, config).unwrap())),
            )
        }
    }

    impl Drop for Link {
        fn drop(&mut self) {
            NAMES.iter().for_each(|name| sh(&format!("ip netns delete {name}")));
        }
    }

    #[test]
    #[ignore = "needs netem: run `cargo xtask test`"]
    fn loss_and_delay_change_no_byte() {
        let link = Link::new();
        link.impair("delay 2ms 1ms loss 2% duplicate 1%");
        let (near, far) = link.connect(&config().ring_size(128 << 10));
        let (near, far) = converse(near, far, 60);
        write_and_read_back(&near, &far, 500_001);
        close_both(near, far);
    }

    #[test]
    #[ignore = "needs netem: run `cargo xtask test`"]
    fn a_cut_link_is_reported_within_the_peer_timeout() {
        let near_end_down = || sh(&format!("ip -n {} link set wire down", NAMES[0]));
        // Each timeout has its own way of asking: empty WRITEs, or keepalives.
        for (timeout, is_silent) in [(TIMEOUT, true), (TIMEOUT, false), (4 * TIMEOUT, true)] {
            let link = Link::new();
            let config = config().peer_timeout(Some(timeout));
            let [idle, busy] = [(); 2].map(|()| link.connect(&config));
            if is_silent {
                link.impair("loss 100%")
            } else {
                near_end_down()
            }
            let start = Instant::now();
            busy.0.send(&pattern(1, 100_000)).unwrap();
            let wait = |channel| assert_times_out(channel, start, timeout);
            both(|| wait(idle.0), || wait(busy.0));
        }
    }

    #[test]
    #[ignore = "needs netem: run `cargo xtask test`"]
    fn a_cut_link_is_reported_behind_a_closed_window_too() {
        let timeout = 4 * TIMEOUT;
        let config = config().peer_timeout(Some(timeout)).ring_size(4 << 20);
        if let Some(address) = part() {
            let channel = within(NAMES[1], || Channel::connect(address, &config).unwrap());
            return drop(channel.recv());
        }
        let link = Link::new();
        let listener = within(NAMES[0], || Listener::bind("203.0.113.1:0", &config).unwrap());
        let peer = Peer::start(&listener.local_addr().to_string());
        let channel = patient(listener.accept_timeout(PATIENCE).unwrap());
        peer.stop();
        (0..3).for_each(|_| channel.send(&vec![0; 1 << 20]).unwrap());
        // By now the window probes are further apart than the timeout.
        channel.set_recv_timeout(Some(2 * timeout));
        assert_eq!(channel.recv().unwrap_err().kind(), ErrorKind::TimedOut);
        link.impair("loss 100%");
        assert_times_out(patient(channel), Instant::now(), timeout);
    }

    fn assert_times_out(channel: Channel, cut: Instant, timeout: Duration) {
        assert_eq!(channel.recv().unwrap_err().kind(), ErrorKind::PeerTimeout);
        println!("a timeout of {timeout:?} took {:?}", cut.elapsed());
        // One tick for a machine that is slow to run the thread.
        assert!(cut.elapsed() < timeout + timeout / 8);
    }
}
