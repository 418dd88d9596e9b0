//! The code that a NIC's maker asks for. The model's is its syndrome with the top bit set.

mod on_model {
    use immring::transfer::{Rights, Transfer};
    use immring::{Channel, Error, ErrorKind, Hub, Listener};

    use crate::rig::Rig;
    use crate::support::*;

    /// Starts a WRITE with a key that `peer` has revoked.
    fn misbehave(channel: &Channel, peer: &Channel) {
        let token = peer.shared_buffer(8).unwrap().grant(.., Rights::WRITE).unwrap().token();
        channel.start(Transfer::write(buffer_of(channel, &[1; 8]), token), None).unwrap();
    }

    #[track_caller]
    fn assert_shown(error: &Error) {
        assert_eq!(error.kind(), ErrorKind::Access);
        assert!(error.to_string().contains("(vendor syndrome 0x93)"), "{error}");
        assert!(error.get_ref().unwrap().is::<immring_core::Error>());
    }

    fn on_both_providers(scenario: impl Fn(&Rig, &str)) {
        let rig = Rig::from_environment();
        scenario(&rig, "mlx5");
        scenario(&rig.through_verbs(), "verbs");
    }

    #[test]
    #[ignore = "needs the mlx5 model: run `cargo xtask test`"]
    fn vendor_syndrome_is_shown() {
        on_both_providers(|rig, provider| {
            let (a, b) = rig.pair(&rig.small());
            assert_eq!(a.provider(), provider);
            misbehave(&a, &b);
            assert_shown(&a.recv().unwrap_err());
            assert_shown(&a.finish().unwrap().unwrap().result.unwrap_err());
            // The peer's receives were only flushed.
            let flushed = b.recv().unwrap_err().to_string();
            assert!(!flushed.contains("vendor"), "{flushed}");
        });
    }

    #[test]
    #[ignore = "needs the mlx5 model: run `cargo xtask test`"]
    fn vendor_syndrome_reaches_its_own_channel_in_a_hub() {
        on_both_providers(|rig, _| {
            let listener = Listener::bind(rig.any_port(), &rig.small()).unwrap();
            let (address, mut hub) = (listener.local_addr(), Hub::new(&rig.small()).unwrap());
            let ids = [(); 2].map(|()| hub.connect(address).unwrap());
            let ((), peers) = both(
                || {
                    while ids.iter().any(|&id| hub.get(id).is_none()) {
                        hub.wait(Some(PATIENCE)).unwrap();
                    }
                },
                move || [(); 2].map(|()| listener.accept_timeout(PATIENCE).unwrap()),
            );
            assert_eq!(hub.completion_queues(), 1);
            let [failing, bystander] = ids.map(|id| hub.get(id).unwrap());
            misbehave(failing, &peers[0]);
            assert_shown(&eventually(|| {
                // The other channel takes the failure from the device.
                assert!(bystander.try_recv().unwrap_err().would_block());
                failing.try_recv().err().filter(|error| !error.would_block())
            }));
            drop(peers);
            let ended = eventually(|| {
                _ = hub.try_wait();
                hub.get(ids[1]).unwrap().try_recv().err().filter(|error| !error.would_block())
            });
            let ended = ended.to_string();
            assert!(!ended.contains("0x93"), "{ended}");
        });
    }
}
