//! The limits of a process's environment. Each test has a process to itself.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Instant;

use immring::{Channel, Config, Connecting, Error, Limit, Listener, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{Rig, join};
use crate::support::*;

on_devices!(
    out_of_descriptors_at_first_use_is_named_and_passes,
    out_of_descriptors_is_named_at_either_end_and_passes,
);

fn with_limit<T>(resource: Resource, limit: u64, call: impl FnOnce() -> T) -> T {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
    let outcome = call();
    setrlimit(resource, before).unwrap();
    outcome
}

/// Makes a call with just so many descriptors to spare.
fn starved<T>(spare: usize, call: impl FnOnce() -> T) -> T {
    let mut free =
        (0..).filter(|fd| Path::new(&format!("/proc/self/fd/{fd}")).read_link().is_err());
    with_limit(Resource::Nofile, free.nth(spare).unwrap(), call)
}

#[track_caller]
fn assert_blames_descriptors(error: &Error) {
    assert!(matches!(error.limit(), Some(Limit::Descriptors(_))), "{error:?}");
    assert!(error.to_string().contains("ulimit -n"), "{error}");
}

/// rdma-core loads its libraries and drivers only once.
fn out_of_descriptors_at_first_use_is_named_and_passes(rig: &Rig) {
    if alone() {
        let bind = |spare| starved(spare, || Listener::bind(rig.any_port(), &rig.small()));
        let listener = (0..32).find_map(|it| bind(it).inspect_err(assert_blames_descriptors).ok());
        let (a, b) = join(&listener.unwrap(), &rig.small());
        assert_works(&a, &b);
    }
}

fn out_of_descriptors_is_named_at_either_end_and_passes(rig: &Rig) {
    if !alone() {
        return;
    }
    let config = rig.small();
    let listener = Listener::bind(rig.any_port(), &config).unwrap();
    drop(join(&listener, &config));
    // Gives the errors of the end that is starved, or none if it connects.
    let attempt = |spare, at_listener: bool| {
        let [ours, theirs] = if at_listener { [spare, 64] } else { [64, spare] };
        // Requests that were given up are not this attempt's.
        while listener.accept_timeout(MOMENT).is_err_and(|it| it.is_fatal()) {}
        let mut connecting = starved(theirs, || Connecting::start(listener.local_addr(), &config))?;
        let (start, mut client, mut server) = (Instant::now(), None, None);
        while client.is_none() || server.is_none() {
            assert!(start.elapsed() < PATIENCE);
            readable(&[connecting.as_fd(), listener.as_fd()], MOMENT);
            for (end, is_listener) in [(&mut client, false), (&mut server, true)] {
                let outcome = match (&end, is_listener) {
                    (Some(_), _) => continue,
                    (_, true) => starved(ours, || listener.try_accept()),
                    (_, false) => starved(theirs, || connecting.try_finish()),
                };
                match outcome {
                    Ok(channel) => *end = Some(channel),
                    Err(error) if is_listener == at_listener && !error.would_block() => {
                        return Err(error);
                    }
                    Err(_) => {}
                }
            }
        }
        Ok(())
    };
    for at_listener in [true, false] {
        let connects = |&spare: &usize| {
            attempt(spare, at_listener).inspect_err(assert_blames_descriptors).is_ok()
        };
        assert!((0..32).find(connects).unwrap() > 0);
    }
}

mod in_guest {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::sync::mpsc;
    use std::thread;

    use immring::{Bootstrap, Provider, Wait};

    use super::*;

    fn rxe(bootstrap: Bootstrap) -> Rig {
        let (name, ip) = ("rxe0".into(), [192, 0, 2, 1].into());
        Rig::Device { name, ip, bootstrap, provider: Provider::AUTO }
    }

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn out_of_descriptors_on_the_tcp_bootstrap() {
        if alone() {
            out_of_descriptors_at_first_use_is_named_and_passes(&rxe(Bootstrap::Tcp));
            out_of_descriptors_is_named_at_either_end_and_passes(&rxe(Bootstrap::Tcp));
            assert_no_spin(&rxe(Bootstrap::Tcp));
        }
    }

    #[test]
    #[ignore = "needs root: run `cargo xtask test`"]
    fn a_node_that_may_not_be_opened_is_named() {
        if !alone() {
            return;
        }
        let set_mode = |prefix: &str, mode| {
            let nodes = fs::read_dir("/dev/infiniband").unwrap().flatten();
            for node in nodes.filter(|it| it.file_name().to_string_lossy().starts_with(prefix)) {
                fs::set_permissions(node.path(), Permissions::from_mode(mode)).unwrap();
            }
        };
        for (prefix, bootstrap) in
            [("uverbs", Bootstrap::Tcp), ("uverbs", Bootstrap::Cm), ("rdma_cm", Bootstrap::Cm)]
        {
            let rig = rxe(bootstrap);
            set_mode(prefix, 0o600);
            // SAFETY: neither call has preconditions.
            let outcomes = unsafe {
                libc::seteuid(NOBODY);
                let listened = Listener::bind(rig.any_port(), &rig.small()).map(drop);
                let dialled = Channel::connect("192.0.2.1:9", &rig.small()).map(drop);
                libc::seteuid(0);
                [listened, dialled]
            };
            set_mode(prefix, 0o666);
            for error in outcomes.map(Result::unwrap_err) {
                assert_eq!(error.limit(), Some(Limit::DeviceAccess), "{prefix}: {error}");
            }
        }
    }

    #[test]
    #[ignore = "needs root: run `cargo xtask test`"]
    fn a_thread_from_before_a_change_of_user_is_told_why() {
        if !alone() {
            return;
        }
        let (give, take) = mpsc::channel::<Channel>();
        // It gives the channels back: it could not stop them either, and so would leak them.
        let older =
            thread::spawn(move || Vec::from_iter(take.iter().map(|it| (it.recv().map(drop), it))));
        // SAFETY: the call has no preconditions.
        assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
        // Or a leak checker could not inspect the process.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)
            .unwrap();
        // The first is refused when it asks rdma_cm for news, and the second when it arms its queue.
        let ends = [(Bootstrap::Cm, Wait::Spin), (Bootstrap::Tcp, Wait::Sleep)];
        let _peers = ends.map(|(bootstrap, wait)| {
            let (channel, peer) = rxe(bootstrap).pair(&rxe(bootstrap).small().wait(wait));
            give.send(channel).unwrap();
            peer
        });
        drop(give);
        for (received, _channel) in older.join().unwrap() {
            let error = received.unwrap_err();
            assert_eq!(error.limit(), Some(Limit::Credentials), "{error}");
            assert!(error.to_string().contains("before starting threads"), "{error}");
        }
    }
}

const NOBODY: u32 = 65534;

/// The request stays in the kernel's queue, which keeps the socket readable.
fn assert_no_spin(rig: &Rig) {
    let listener = Listener::bind(rig.any_port(), &rig.small()).unwrap();
    let mut connecting = Connecting::start(listener.local_addr(), &rig.small()).unwrap();
    while !readable(&[listener.as_fd()], MOMENT) {
        assert!(done(connecting.try_finish()).is_none());
    }
    starved(0, || {
        assert_blames_descriptors(&listener.try_accept().unwrap_err());
        // A slow machine may see it try again meanwhile.
        assert!((0..10).any(|_| listener.try_accept().unwrap_err().would_block()));
    });
    let (a, b) =
        both(|| listener.accept_timeout(PATIENCE).unwrap(), || connecting.finish().unwrap());
    assert_works(&a, &b);
}

#[test]
fn out_of_descriptors_a_listener_does_not_spin() {
    if alone() {
        assert_no_spin(&Rig::Software(Transport::TCP));
        assert_no_spin(&Rig::Software(Transport::SHM));
    }
}

#[test]
fn out_of_threads_is_named() {
    if !alone() {
        return;
    }
    // The limit does not bind root. For anyone else the call fails, and need not succeed.
    // SAFETY: it has no preconditions.
    unsafe { libc::setuid(NOBODY) };
    let config = Config::new().transport(Transport::TCP);
    let listener = Listener::bind("127.0.0.1:0", &config).unwrap();
    let connect = || Channel::connect(listener.local_addr(), &config).unwrap_err();
    let error = with_limit(Resource::Nproc, 0, connect);
    assert_eq!(error.limit(), Some(Limit::Threads), "{error}");
    assert!(error.to_string().contains("ulimit -u"), "{error}");
}

/// A sanitizer needs mappings of its own all the time.
#[cfg(not(sanitized))]
mod mappings {
    use std::ptr::null_mut;

    use immring::{Event, Hub};
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

    use super::*;

    on_devices!(out_of_mappings_is_named_and_aborts_nothing);

    /// Takes every mapping that is left, and returns a way to give one back.
    fn exhaust() -> impl FnMut() {
        let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let (pages, size) = (limit.trim().parse::<usize>().unwrap(), rustix::param::page_size());
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: all of these pages are new, and nothing reads them.
        unsafe {
            let start = mmap_anonymous(null_mut(), (pages + 2) * size, ProtFlags::empty(), flags);
            let start = start.unwrap();
            let page = move |index: usize| start.byte_add(index * size);
            let split = |&index: &usize| mprotect(page(index), size, MprotectFlags::READ).is_ok();
            assert!((1..pages).step_by(2).take_while(split).count() < pages / 2);
            let mut next = 0..;
            move || munmap(page(next.next().unwrap()), size).unwrap()
        }
    }

    fn out_of_mappings_is_named_and_aborts_nothing(rig: &Rig) {
        if !alone() {
            return;
        }
        let mut hub = Hub::new(&rig.small()).unwrap();
        let address = hub.listen(rig.any_port()).unwrap();
        // It loads the libraries, and starts no worker.
        drop(rig.pair(&rig.small()));
        let (mut give_back, mut named) = (exhaust(), 0);
        for spare in 0.. {
            let mut ids = Vec::from_iter(hub.connect(address).ok());
            let (mut opened, mut errors) = (0, Vec::new());
            // After a failure, it only waits for the other end's.
            while let Ok(event) =
                hub.wait(Some(if errors.is_empty() { PATIENCE } else { 5 * MOMENT }))
            {
                match event {
                    Event::Opened(id) => {
                        ids.push(id);
                        opened += 1;
                    }
                    Event::ConnectFailed(_, error) | Event::AcceptFailed(error) => {
                        errors.push(error)
                    }
                    _ => {}
                }
                if opened == 2 {
                    return assert!(named > 0);
                }
            }
            for error in errors.iter().filter(|error| error.kind() == immring::ErrorKind::Os) {
                assert!(matches!(error.limit(), Some(Limit::Mappings(_))), "{error}");
                assert!(error.to_string().contains("vm.max_map_count"), "{error}");
                named += 1;
            }
            assert!(spare < 100, "{errors:?}");
            ids.into_iter().for_each(|id| _ = hub.remove(id));
            give_back();
        }
    }
}
