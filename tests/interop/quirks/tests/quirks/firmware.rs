//! mlx5 firmware and kernels other than the usual, each on a model of its own.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::sync::Arc;
use std::time::Duration;

use immring::transfer::{Rights, Transfer};
use immring::{Channel, ErrorKind, Mode, Notify, Provider};
use immring_mlx5_model::Options;
use immring_verbs::{Context, WriteOrder};

use crate::site::{PATIENCE, Site};

fn on_both_providers(options: Options, scenario: impl Fn(&Site)) {
    options.run_test(|_| {
        [Provider::AUTO, Provider::VERBS].into_iter().for_each(|it| scenario(&Site::model(it)));
    });
}

fn polling_pair(site: &Site) -> (Channel, Channel) {
    site.pair(&site.config.clone().notify(Notify::Poll))
}

/// A message follows its transfer into a writable grant.
fn assert_works((a, b): (Channel, Channel)) {
    b.set_recv_timeout(Some(PATIENCE));
    let shared = b.shared_buffer(4096).unwrap();
    let (grant, mut buffer) = (shared.grant(.., Rights::WRITE).unwrap(), a.buffer(4096).unwrap());
    buffer.fill(7);
    a.start(Transfer::write(buffer, grant.token()), Some(b"done")).unwrap();
    a.finish().unwrap().unwrap().result.unwrap();
    assert_eq!(b.recv().unwrap().unwrap().to_vec(), b"done");
    assert_eq!(shared.to_vec(), [7; 4096]);
}

fn assert_only_polling_is_refused(site: &Site) {
    let error = site.refusal(&site.config.clone().notify(Notify::Poll));
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert!(error.to_string().contains("polling is unsafe"), "{error}");
    for notify in [Notify::Imm, Notify::Send] {
        assert_works(site.pair(&site.config.clone().notify(notify)));
    }
}

#[test]
fn markers_are_refused_where_a_queue_pair_reorders_writes() {
    on_both_providers(Options::new().adaptive_routing(), assert_only_polling_is_refused);
}

#[test]
fn trailers_are_polled_where_only_whole_writes_are_reordered() {
    on_both_providers(Options::new().adaptive_routing().data_in_order(), |site| {
        let pair = polling_pair(site);
        assert_eq!(pair.0.recv_mode(), Mode::Trailer);
        assert_works(pair);
    });
}

/// In-order placement does not hold for a relaxed key, whatever the queue pair says.
#[test]
fn firmware_with_only_relaxed_keys_refuses_polling_and_nothing_else() {
    on_both_providers(Options::new().relaxed_only().data_in_order(), |site| {
        assert_only_polling_is_refused(site);
        assert_eq!(Context::open("mlx5_0").unwrap().device().write_order, WriteOrder::Relaxed);
    });
}

#[test]
fn polling_without_a_promise_of_order_works_and_warns_once() {
    Options::new().run_test(|_| {
        let log = Arc::new(tempfile::tempfile().unwrap());
        tracing_subscriber::fmt().with_writer(log.clone()).init();
        let warnings = || {
            let (mut file, mut text): (&File, _) = (&log, String::new());
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text.matches("does not promise").count()
        };
        let site = Site::model(Provider::AUTO);
        assert_works(site.pair(&site.config));
        assert_eq!(warnings(), 0);
        (0..2).for_each(|_| assert_works(polling_pair(&site)));
        assert_eq!(warnings(), 1);
    });
}

#[test]
fn no_empty_read_names_a_key_without_the_right() {
    on_both_providers(Options::new().check_empty_reads().data_in_order().pedantic(), |site| {
        let (a, b) = site.pair(&site.config.clone().peer_timeout(Some(Duration::from_secs(2))));
        let doorbells = a.stats().doorbells;
        a.set_recv_timeout(Some(Duration::from_millis(100)));
        while a.stats().doorbells == doorbells {
            assert_eq!(a.recv().unwrap_err().kind(), ErrorKind::TimedOut);
        }
        assert_works((a, b));
        assert_works(polling_pair(site));
    });
}

/// How many of this process's mappings a child does not get.
fn holes_in_a_child() -> usize {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    maps.lines().filter(|line| line.starts_with("VmFlags:") && line.contains(" dc")).count()
}

#[test]
fn a_kernel_that_copies_on_fork_gets_no_holes_in_the_heap() {
    Options::new().run_test(|_| {
        let (site, before) = (Site::model(Provider::AUTO), holes_in_a_child());
        let _pair = site.pair(&site.config);
        assert_eq!(holes_in_a_child(), before);
    });
}

#[test]
fn an_old_kernel_has_the_librarys_rings_kept_from_children() {
    /// Has `uname` say 2.6.
    const UNAME26: c_int = 0x2_0000;
    Options::new().run_test(|_| {
        // SAFETY: it changes nothing else.
        assert_ne!(unsafe { libc::personality(UNAME26 as _) }, -1);
        let (site, before) = (Site::model(Provider::AUTO), holes_in_a_child());
        let (a, b) = site.pair(&site.config);
        let holes = holes_in_a_child();
        assert!(holes > before);

        // Ours are wiped instead, so that a reference in a child stays valid.
        let mut buffer = a.buffer(64).unwrap();
        buffer.fill(1);
        let mut status = -1;
        // SAFETY: the child only reads, and exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit((&raw const buffer[0]).read_volatile().into()),
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        assert_eq!((status, holes_in_a_child()), (0, holes));
        assert_works((a, b));
    });
}
