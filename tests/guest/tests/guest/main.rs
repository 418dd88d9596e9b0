//! Two guests and their link, proven with rdma-core's own rping.

mod two_hosts {
    use std::net::IpAddr;
    use std::time::Duration;

    use anyhow::{Result, ensure};
    use immring_guest::{Device, Guest, Options, RXE, SIW, TimedOut};

    const PATIENCE: Duration = Duration::from_secs(120);

    fn rping(server: &Guest, client: &Guest, address: IpAddr) -> Result<()> {
        let listener = server.spawn_sh(&format!("exec rping -s -a {address} -S 8192"))?;
        server.sh("until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done")?;
        let pings = client.sh(&format!("rping -c -a {address} -S 8192 -C 2 -V -v"))?;
        ensure!(pings.lines().count() == 2, "not every ping was answered");
        listener.signal(libc::SIGKILL)?;
        listener.wait(PATIENCE).map(drop)
    }

    fn dropped(guest: &Guest, device: Device) -> Result<bool> {
        let statistics = guest.sh(&format!("tc -s qdisc show dev {}", device.interface))?;
        Ok(!statistics.contains("dropped 0,"))
    }

    /// One test, as booting is most of the cost.
    #[test]
    #[ignore = "needs QEMU: run `cargo xtask test`"]
    fn rping_crosses_a_lossy_link_and_a_crash_is_reported() -> Result<()> {
        let [a, b] = Guest::boot_pair(Options::default())?;
        for (device, address) in [(RXE, a.ipv4(RXE).into()), (SIW, a.ipv6(SIW).into())] {
            a.set_link(device, false)?;
            assert!(b.sh(&format!("/run/guest/busybox ping -c1 -W1 {address}")).is_err());
            a.set_mtu(device, 1400)?;
            a.set_link(device, true)?;
            b.set_mtu(device, 1400)?;
            b.set_netem(device, "loss 4% delay 1ms reorder 10%")?;
            while !dropped(&b, device)? {
                rping(&a, &b, address)?;
            }
            b.set_netem(device, "")?;
            assert!(!b.sh("tc qdisc")?.contains("netem"));
        }

        let sleeper = a.spawn_sh("echo asleep; sleep 600")?;
        sleeper.wait_for("asleep", PATIENCE)?;
        assert!(sleeper.wait(Duration::from_millis(50)).unwrap_err().is::<TimedOut>());
        a.switch_off()?;

        assert!(b.sh("echo c >/proc/sysrq-trigger").is_err());
        assert!(b.switch_off().unwrap_err().to_string().contains("Kernel panic"));
        Ok(())
    }
}
