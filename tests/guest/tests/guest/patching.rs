//! The guest's kernel rewrites its own code, which QEMU's emulation gets wrong now and then.

#![cfg(target_arch = "x86_64")]

mod in_guest {
    use std::fs::read_to_string;

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn the_second_cpu_starts_once_stale_traps_are_handled() -> anyhow::Result<()> {
        assert_eq!(read_to_string("/sys/devices/system/cpu/online")?, "0-1\n");
        assert_eq!(read_to_string("/sys/module/stale_int3/parameters/cpus_at_load")?, "1\n");
        Ok(())
    }
}

mod two_hosts {
    mod deep {
        use immring_guest::{Guest, Options};

        /// Without `stale_int3.c`, this crashes QEMU 7.2's guest within some dozens of rounds.
        #[test]
        #[ignore = "needs QEMU: run `cargo xtask test --deep`"]
        fn the_kernel_survives_patching_its_busy_scheduler() -> anyhow::Result<()> {
            let guest = Guest::boot(Options::default())?;
            let patched = guest.sh("for cpu in 0 1; do (yes | cat) >/dev/null 2>&1 & done
                for round in $(seq 200); do
                    for state in 1 0; do echo $state >/proc/sys/kernel/sched_schedstats; done
                done
                echo $round");
            guest.switch_off()?;
            assert_eq!(patched?, "200\n");
            Ok(())
        }
    }
}
