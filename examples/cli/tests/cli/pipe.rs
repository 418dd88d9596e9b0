//! `immring pipe` between two processes.

use crate::process::Ended;

#[track_caller]
pub(crate) fn assert_ran_as(ends: &[Ended; 2], provider: &str, mode: &str) {
    for end in ends {
        assert_eq!((end.stat("provider"), end.stat("mode")), (provider, mode));
    }
}

mod in_guest {
    use super::assert_ran_as;
    use crate::process::{PROMPT, Running, unprivileged};
    use crate::site::Site;
    use crate::stranger::rnr_naks;
    use crate::streams::MIB;

    fn carries_32_mib(site: Site, provider: &str, mode: &str) {
        let naks = rnr_naks();
        assert_ran_as(&site.exchange(32 * MIB), provider, mode);
        assert_eq!(rnr_naks(), naks);
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn rxe_imm_carries_32_mib_each_way() {
        carries_32_mib(Site::rxe(), "rxe", "imm");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn rxe_send_carries_32_mib_each_way() {
        carries_32_mib(Site::rxe().with("--notify send"), "rxe", "send");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn siw_carries_32_mib_each_way() {
        carries_32_mib(Site::siw(), "siw", "send");
    }

    /// Each end's FIN and its probe arrive while the other is still sending.
    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn siw_answers_a_probe_while_it_is_sending() {
        for _ in 0..3 {
            Site::siw().with("--ring-size 8MiB --max-message 64KiB").exchange(4 * MIB);
        }
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn one_end_asking_for_send_is_enough() {
        assert_ran_as(&Site::rxe().exchange_with(0, ["--notify send", ""]), "rxe", "send");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn ipv6_addresses_work() {
        assert_ran_as(&Site::at("2001:db8:1::1").exchange(100_003), "rxe", "imm");
        assert_ran_as(&Site::at("2001:db8:2::1").exchange(100_003), "siw", "send");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn the_tcp_bootstrap_connects_rxe() {
        let site = Site::rxe().with("--bootstrap tcp --device rxe0");
        assert_ran_as(&site.exchange(MIB), "rxe", "imm");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn an_unprivileged_user_can_use_the_defaults_under_an_8_mib_limit() {
        for site in [Site::rxe(), Site::siw()] {
            site.launched_by(|words| unprivileged(8 << 20, words)).exchange(MIB);
        }
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_low_locked_memory_limit_is_named_with_the_need_and_the_remedy() {
        let need = format!("the {} bytes", immring::Config::new().locked_bytes().unwrap());
        for site in [Site::rxe(), Site::siw()] {
            let (_listener, address) = Running::listen(&mut site.listener("pipe"));
            let site = site.launched_by(|words| unprivileged(65536, words));
            let client = Running::start(&mut site.client("pipe", &address));
            client.wait(PROMPT).failed(&["limit is 65536 bytes", &need, "ulimit -l"]);
        }
    }

    mod deep {
        use super::{Site, carries_32_mib};

        #[test]
        #[ignore = "needs the guest: run `cargo xtask test`"]
        fn rxe_imm_carries_32_mib_each_way_through_a_4_kib_ring() {
            carries_32_mib(Site::rxe().with("--notify imm --ring-size 4KiB"), "rxe", "imm");
        }

        #[test]
        #[ignore = "needs the guest: run `cargo xtask test`"]
        fn rxe_send_carries_32_mib_each_way_through_a_4_kib_ring() {
            carries_32_mib(Site::rxe().with("--notify send --ring-size 4KiB"), "rxe", "send");
        }

        #[test]
        #[ignore = "needs the guest: run `cargo xtask test`"]
        fn siw_carries_32_mib_each_way_through_a_4_kib_ring() {
            carries_32_mib(Site::siw().with("--ring-size 4KiB"), "siw", "send");
        }
    }
}

mod any_device {
    use std::fs::File;
    use std::io::{Read, Write};
    use std::process::Stdio;

    use crate::process::{PATIENCE, PROMPT, Running};
    use crate::site::Site;
    use crate::streams::{MIB, assert_steady_memory};

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn empty_input_ends_cleanly() {
        for end in Site::given().exchange(0) {
            assert_eq!(end.count("messages sent"), 0);
        }
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn polled_data_is_byte_exact_and_consumes_no_receive() {
        for end in Site::given().with("--notify poll").exchange(2 * MIB) {
            assert!(end.stat("mode").starts_with("poll"), "{end:?}");
            assert_eq!(end.count("receives consumed by data"), 0);
        }
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn memory_does_not_grow_with_the_stream() {
        let [mut listener, mut client] = Site::given().with("--ring-size 64KiB").open_pipes();
        let (mut input, mut output) = (client.stdin(), listener.stdout());
        assert_steady_memory(&[&listener, &client], &mut input, &mut output, 4 * MIB);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn the_end_of_input_ends_one_direction_only() {
        let [mut listener, mut client] = Site::given().open_pipes();
        let mut heard = String::new();
        client.stdin().write_all(b"question").unwrap();
        listener.stdout().read_to_string(&mut heard).unwrap();
        listener.stdin().write_all(b", answer").unwrap();
        client.stdout().read_to_string(&mut heard).unwrap();
        assert_eq!(heard, "question, answer");
        assert_eq!(client.wait(PATIENCE).succeeded().stderr, "");
        assert_eq!(listener.wait(PATIENCE).succeeded().stderr.lines().count(), 1);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn a_peer_that_cannot_write_its_output_fails_both_ends() {
        let (site, full) = (Site::given(), File::options().write(true).open("/dev/full").unwrap());
        let (listener, address) = Running::listen(site.listener("pipe").stdout(full));
        let mut client = Running::start(site.client("pipe", &address).stdin(Stdio::piped()));
        client.stdin().write_all(b"lost").unwrap();
        listener.wait(PROMPT).failed(&["cannot write stdout", "No space left"]);
        client.wait(PROMPT).failed(&["disconnected without closing"]);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn a_peer_that_cannot_read_its_input_fails_both_ends() {
        let site = Site::given();
        let (listener, address) = Running::listen(&mut site.listener("pipe"));
        let client = Running::start(site.client("pipe", &address).stdin(File::open("/").unwrap()));
        client.wait(PROMPT).failed(&["cannot read stdin", "Is a directory"]);
        listener.wait(PROMPT).failed(&["disconnected without closing"]);
    }
}

mod rdma_device {
    use crate::site::Site;
    use crate::streams::MIB;

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn the_verbs_provider_works_at_either_end_or_both() {
        let verbs = "--provider verbs";
        for flags in [[verbs, ""], ["", verbs], [verbs, verbs]] {
            let ends = Site::given().exchange_with(2 * MIB, flags);
            for (end, _) in ends.iter().zip(flags).filter(|&(_, flags)| flags == verbs) {
                assert_eq!(end.stat("provider"), "verbs");
            }
        }
    }
}

/// These start models of their own, to have both kinds of port.
mod mlx5 {
    use std::rc::Rc;

    use immring_mlx5_model::{Options, Port};

    use super::assert_ran_as;
    use crate::process::{program, with_words};
    use crate::site::Site;
    use crate::streams::MIB;

    fn carries_32_mib(port: Port) {
        let fabric = Rc::new(Options::new().port(port).start().unwrap());
        for mode in ["imm", "send"] {
            for wait in ["sleep", "spin"] {
                let fabric = fabric.clone();
                let site = Site::at("127.0.0.1")
                    .with(&format!("--bootstrap tcp --device mlx5_0 --notify {mode} --wait {wait}"))
                    .launched_by(move |words| with_words(fabric.command(program()), words));
                assert_ran_as(&site.exchange(32 * MIB), "mlx5", mode);
            }
        }
        Rc::into_inner(fabric).unwrap().finish().unwrap();
    }

    #[test]
    fn an_infiniband_port_carries_32_mib_each_way_in_each_mode_and_wait() {
        carries_32_mib(Port::InfiniBand);
    }

    #[test]
    fn a_roce_port_carries_32_mib_each_way_in_each_mode_and_wait() {
        carries_32_mib(Port::Roce);
    }
}
