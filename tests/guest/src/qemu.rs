//! The QEMU process, which never outlives its owner.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use crate::image::Image;
use crate::machine::MACHINE;
use crate::packages;

/// An oops ends the guest at once. A busy host must not look like a lock-up.
const KERNEL_ARGUMENTS: &str =
    "loglevel=5 oops=panic panic=-1 nowatchdog mitigations=off cryptomgr.notests init_on_alloc=0";

pub(crate) struct Qemu {
    child: Child,
    monitor: UnixStream,
    console: Option<JoinHandle<String>>,
}

impl Qemu {
    /// Starts guest number `host`, with its agent on `port` and a network card on each cable.
    pub(crate) fn start(
        image: &Image,
        kvm: bool,
        host: u8,
        port: UnixStream,
        cables: Vec<UnixStream>,
    ) -> Result<Self> {
        let mut command = command(image, kvm, host, &port, &cables);
        let (mut monitor, monitored) = UnixStream::pair()?;
        monitor.write_all(br#"{"execute": "qmp_capabilities"}"#)?;
        command.args(["-chardev", &format!("socket,id=monitor,fd={}", monitored.as_raw_fd())]);
        command.args(["-mon", "monitor,mode=control"]);
        let inherited = cables.iter().chain([&port, &monitored]).map(AsRawFd::as_raw_fd).collect();
        tie_to_this_process(&mut command, inherited);

        // The death signal follows the spawning thread, so that thread stays as long as QEMU.
        let (started, child) = mpsc::channel();
        let console = thread::spawn(move || {
            let mut child = command.spawn();
            drop((port, monitored, cables));
            let stderr = child.as_mut().ok().and_then(|child| child.stderr.take());
            let _ = started.send(child);
            let mut log = Vec::new();
            let _ = stderr.map(|mut stderr| stderr.read_to_end(&mut log));
            String::from_utf8_lossy(&log).into_owned()
        });
        let child = child.recv()?.with_context(|| format!("cannot run {}", MACHINE.qemu))?;
        Ok(Self { child, monitor, console: Some(console) })
    }

    /// Asks for the cable of network card `card` to be plugged in or pulled.
    pub(crate) fn set_link(&self, card: u8, up: bool) -> io::Result<()> {
        let arguments = format!(r#"{{"name": "card{card}", "up": {up}}}"#);
        write!(&self.monitor, r#"{{"execute": "set_link", "arguments": {arguments}}}"#)
    }

    /// Cuts the power, and returns what QEMU and the kernel printed.
    pub(crate) fn kill(&mut self) -> String {
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.console.take().and_then(|console| console.join().ok()).unwrap_or_default()
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.kill();
    }
}

fn command(
    image: &Image,
    kvm: bool,
    host: u8,
    port: &UnixStream,
    cables: &[UnixStream],
) -> Command {
    let (accel, cpu) =
        if kvm { ("kvm", "host") } else { ("tcg,thread=multi", MACHINE.emulated_cpu) };
    let link = if cables.is_empty() { "" } else { "immring_link=1" };
    let own = MACHINE.kernel_arguments;
    let mut qemu = packages::program(MACHINE.qemu);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
        .args(["-machine", MACHINE.board, "-accel", accel, "-cpu", cpu, "-smp", "2", "-m", "4G"])
        .args(["-kernel".as_ref(), image.kernel.as_os_str()])
        .args(["-initrd".as_ref(), image.initramfs.as_os_str()])
        .args(["-append", &format!("{KERNEL_ARGUMENTS} {own} immring_host={host} {link}")])
        .args(["-serial", "file:/dev/stderr", "-virtfs"])
        .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
        .args(["-chardev", &format!("socket,id=agent,fd={}", port.as_raw_fd())])
        .args(["-device", "virtio-serial-pci,max_ports=2"])
        .args(["-device", "virtserialport,chardev=agent,nr=1"]);
    for (card, cable) in cables.iter().enumerate() {
        let fd = cable.as_raw_fd();
        let mac = format!("52:54:00:00:{card:02x}:{host:02x}");
        qemu.args(["-netdev", &format!("stream,id=card{card},addr.type=fd,addr.str={fd}")])
            .args(["-device", &format!("virtio-net-pci,netdev=card{card},mac={mac},romfile=")]);
    }
    qemu.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    qemu
}

/// Passes `inherited` on, and has the kernel kill the child however this process ends.
fn tie_to_this_process(command: &mut Command, inherited: Vec<RawFd>) {
    let parent = std::process::id();
    let hook = move || {
        #[cfg(target_os = "linux")]
        // SAFETY: it takes only integers.
        if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: these calls take only integers.
        let tied = unsafe {
            libc::getppid() as u32 == parent
                && inherited.iter().all(|&fd| libc::fcntl(fd, libc::F_SETFD, 0) == 0)
        };
        if tied { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // SAFETY: the hook makes only async-signal-safe calls, and does not allocate.
    unsafe { command.pre_exec(hook) };
}
