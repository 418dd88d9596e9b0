//! A soft device that a test makes in the guest, and may do anything to.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::site::PATIENCE;

pub(crate) struct Spare {
    pub(crate) any_port: SocketAddr,
    /// The interfaces under its own.
    legs: &'static [&'static str],
}

impl Spare {
    pub(crate) const NAME: &str = "spare0";
    pub(crate) const INTERFACE: &str = "spare0if";

    pub(crate) fn add(driver: &str) -> Self {
        Self::on("dummy", &[], driver)
    }

    /// rxe, on a bond that takes the Ethernet address of whichever leg is active.
    pub(crate) fn on_bond() -> Self {
        sh("modprobe bonding max_bonds=0");
        Self::on("bond mode active-backup fail_over_mac active", &["spare0a", "spare0b"], "rxe")
    }

    pub(crate) fn fail_over(&self) {
        sh("ip link set spare0if type bond active_slave spare0b");
    }

    fn on(kind: &str, legs: &'static [&str], driver: &str) -> Self {
        let mut commands = vec![format!("link add spare0if type {kind}")];
        commands
            .extend(legs.iter().map(|leg| format!("link add {leg} master spare0if type dummy")));
        commands.push("link set spare0if up\naddress add 203.0.113.1/24 dev spare0if".into());
        sh(&format!("{} && rdma link add spare0 type {driver} netdev spare0if", batch(commands)));
        Self { any_port: ([203, 0, 113, 1], 0).into(), legs }
    }
}

/// Under emulation, each start of `ip` shows.
fn batch(commands: impl IntoIterator<Item = String>) -> String {
    format!("echo '{}' | ip -batch -", Vec::from_iter(commands).join("\n"))
}

impl Drop for Spare {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        // The device follows its interface, once librdmacm has been made to close it.
        let links = [Self::INTERFACE].into_iter().chain(self.legs.iter().copied());
        let script = batch(links.map(|link| format!("link del {link}")));
        let (removal, start) = (thread::spawn(move || sh(&script)), Instant::now());
        let cm = immring_verbs::sys::rdmacm().unwrap();
        while fs::exists("/sys/class/infiniband/spare0").unwrap() {
            // SAFETY: the count is optional, and the guest has other devices to list.
            unsafe { (cm.rdma_free_devices)((cm.rdma_get_devices)(std::ptr::null_mut())) };
            assert!(start.elapsed() < PATIENCE, "something holds the spare device");
            thread::sleep(Duration::from_millis(20));
        }
        removal.join().unwrap();
    }
}

#[track_caller]
pub(crate) fn sh(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}
