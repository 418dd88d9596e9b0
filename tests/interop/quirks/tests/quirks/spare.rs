//! A soft device that a test makes in the guest, and may do anything to.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::site::PATIENCE;

pub(crate) struct Spare {
    pub(crate) any_port: SocketAddr,
}

impl Spare {
    pub(crate) const NAME: &str = "spare0";
    pub(crate) const INTERFACE: &str = "spare0if";

    pub(crate) fn add(driver: &str) -> Self {
        sh("ip link add spare0if type dummy");
        Self::attach(driver)
    }

    /// rxe, on a bond that takes the Ethernet address of whichever leg is active.
    pub(crate) fn on_bond() -> Self {
        sh("modprobe bonding max_bonds=0
            ip link add spare0if type bond mode active-backup fail_over_mac active
            for leg in spare0a spare0b; do ip link add $leg master spare0if type dummy; done");
        Self::attach("rxe")
    }

    pub(crate) fn fail_over(&self) {
        sh("ip link set spare0if type bond active_slave spare0b");
    }

    fn attach(driver: &str) -> Self {
        let spare = Self { any_port: ([203, 0, 113, 1], 0).into() };
        sh(&format!(
            "ip link set spare0if up
             ip address add 203.0.113.1/24 dev spare0if
             rdma link add spare0 type {driver} netdev spare0if"
        ));
        spare
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        // The device follows its interface, once librdmacm has been made to close it.
        let script = "for link in spare0if spare0a spare0b; do ip link del $link; done";
        let mut removal = Command::new("sh");
        removal.args(["-c", script]).stderr(std::process::Stdio::null());
        let (mut removal, start) = (removal.spawn().unwrap(), Instant::now());
        let cm = immring_verbs::sys::rdmacm().unwrap();
        while fs::exists("/sys/class/infiniband/spare0").unwrap() {
            // SAFETY: the count is optional, and the guest has other devices to list.
            unsafe { (cm.rdma_free_devices)((cm.rdma_get_devices)(std::ptr::null_mut())) };
            assert!(start.elapsed() < PATIENCE, "something holds the spare device");
            thread::sleep(Duration::from_millis(20));
        }
        removal.wait().unwrap();
    }
}

#[track_caller]
pub(crate) fn sh(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}
