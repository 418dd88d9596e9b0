use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use immring_conformance::Shape;
use immring_conformance::device::{DeviceEnd, DeviceHarness, readable};
use immring_core::provider::{Access, CompletionQueue, Event};
use immring_verbs::{
    Bootstrap, Connection, Context, Driver, Listener, Mapping, Options, Plain, PlainQp,
    ProtectionDomain, QueueSizes, Region, Result,
};

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const RXE: &str = "192.0.2.1";
pub(crate) const SIW: &str = "198.51.100.1";

pub(crate) type End = DeviceEnd<Plain>;

pub(crate) fn options(bootstrap: Bootstrap, device: Option<&str>) -> Options {
    let mut options = Options::default();
    options.bootstrap = bootstrap;
    options.device = device.map(Into::into);
    options
}

pub(crate) fn at(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

pub(crate) fn test_device() -> Arc<Context> {
    Context::open(&env::var("IMMRING_TEST_DEVICE").unwrap()).unwrap()
}

/// A listener on the test device, and the options that reach it.
pub(crate) fn test_listener() -> (Listener, Options) {
    let tcp = env::var("IMMRING_TEST_BOOTSTRAP").unwrap() == "tcp";
    let bootstrap = if tcp { Bootstrap::Tcp } else { Bootstrap::Cm };
    let options = options(bootstrap, Some(&test_device().device().name));
    let address = at(&env::var("IMMRING_TEST_ADDR").unwrap(), 0);
    (Listener::bind(address, &options).unwrap(), options)
}

pub(crate) fn test_pair(max_inline: u32) -> (End, End) {
    DeviceHarness::<Plain>::new().pair(Shape { send_depth: 8, recv_depth: 8, max_inline }, None)
}

/// Repeats `poll`, sleeping on the descriptor in between, as an event loop would.
#[track_caller]
pub(crate) fn wait<S: AsFd, T>(
    source: &mut S,
    mut poll: impl FnMut(&mut S) -> Result<Option<T>>,
) -> Result<T> {
    loop {
        if let Some(value) = poll(source)? {
            return Ok(value);
        }
        assert!(readable(&[source.as_fd()], PATIENCE), "the descriptor never became readable");
    }
}

pub(crate) fn new_qp(context: &Arc<Context>) -> PlainQp {
    let cq = Plain::create_cq(context, 16).unwrap();
    let domain = ProtectionDomain::new(context).unwrap();
    Plain::create_qp(&domain, &cq, QueueSizes::new(4, 4, 0)).unwrap()
}

/// Takes either end through every step.
pub(crate) fn establish(mut connection: Connection) -> Result<(PlainQp, Connection)> {
    let mut qp = new_qp(&wait(&mut connection, Connection::poll_device)?);
    connection.prepare(&mut qp)?;
    wait(&mut connection, |it| Ok(it.poll_established(&mut qp)?.then_some(())))?;
    Ok((qp, connection))
}

pub(crate) fn dial(peer: SocketAddr, options: &Options) -> Result<(PlainQp, Connection)> {
    establish(Connection::dial(peer, options)?)
}

/// Dials on another thread, while this one accepts.
pub(crate) fn connect(
    listener: &mut Listener,
    peer: SocketAddr,
    options: &Options,
) -> [(PlainQp, Connection); 2] {
    thread::scope(|scope| {
        let dialler = scope.spawn(|| dial(peer, options).unwrap());
        let accepted = establish(wait(listener, Listener::poll).unwrap()).unwrap();
        [dialler.join().unwrap(), accepted]
    })
}

pub(crate) fn page(end: &End) -> Region {
    let mapping = Arc::new(Mapping::new(4096).unwrap());
    Region::register(&end.domain, &mapping, 0..4096, Access::REMOTE_WRITE).unwrap()
}

#[track_caller]
pub(crate) fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub(crate) fn next_event(end: &mut End) -> Event {
    eventually(|| end.cq.as_mut().unwrap().poll()).event
}

/// Whether the current test has its process to itself. If not, runs it again in one that does.
pub(crate) fn alone() -> bool {
    const MARK: &str = "IMMRING_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output = command.env(MARK, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    false
}

/// Runs `child` in a forked copy of this process, and checks that it returns true.
#[track_caller]
pub(crate) fn in_forked_child<T>(state: T, child: impl FnOnce(T) -> bool) -> T {
    let mut status = -1;
    // SAFETY: the caller is alone in its process, and the child never returns.
    unsafe {
        match libc::fork() {
            0 => {
                let passed =
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| child(state)));
                libc::_exit(if passed.unwrap_or(false) { 0 } else { 1 })
            }
            pid => assert_eq!(libc::waitpid(pid, &mut status, 0), pid),
        }
    }
    assert_eq!(status, 0, "the child failed");
    state
}
