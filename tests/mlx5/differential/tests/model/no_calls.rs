//! The data path calls neither libibverbs nor libmlx5: it runs with their code made inaccessible.

use std::ffi::{c_int, c_void};
use std::fs;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use immring_core::provider::{Atomic, CompletionQueue, Event, Flags, QueuePair, Source};
use immring_mlx5::Mlx5;
use immring_mlx5_model::{Counter, Model, Options};
use immring_verbs::{Driver, Plain};

use crate::loopback::{Loopback, finish};

static CODE: OnceLock<Vec<Range<usize>>> = OnceLock::new();
static ENTERED: AtomicBool = AtomicBool::new(false);

fn library_code() -> Vec<Range<usize>> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let code_of = |library| {
        let line = maps.lines().find(|line| line.contains(" r-xp ") && line.contains(library));
        let (start, end) = line.expect(library).split_once(' ').unwrap().0.split_once('-').unwrap();
        usize::from_str_radix(start, 16).unwrap()..usize::from_str_radix(end, 16).unwrap()
    };
    ["/libibverbs.so", "/libmlx5.so"].map(code_of).into()
}

fn protect(rights: c_int) {
    for code in CODE.get().unwrap() {
        // SAFETY: `on_fault` restores the pages as soon as anything needs them.
        assert_eq!(unsafe { libc::mprotect(code.start as *mut c_void, code.len(), rights) }, 0);
    }
}

extern "C" fn on_fault(_: c_int) {
    ENTERED.store(true, SeqCst);
    protect(libc::PROT_READ | libc::PROT_EXEC);
    // SAFETY: any further fault is a real one, and should end the process.
    unsafe { libc::signal(libc::SIGSEGV, libc::SIG_DFL) };
}

/// Uses every operation, and returns whether that ran any of the libraries' code.
fn traffic_enters_the_libraries<D: Driver>(model: &Model) -> bool {
    let mut end = Loopback::<D>::new();
    let (local, remote) = (end.memory.local(64, 8), end.memory.remote());
    let commands = model.count(Counter::Commands);
    CODE.get_or_init(library_code);
    ENTERED.store(false, SeqCst);
    // SAFETY: the handler makes only system calls.
    unsafe { libc::signal(libc::SIGSEGV, on_fault as *const () as libc::sighandler_t) };
    protect(libc::PROT_NONE);

    end.cq.arm().unwrap();
    for round in 0..1000 {
        end.exchange(model, round);
        // SAFETY: the queues are empty, and the memory outlives the queue pair.
        unsafe {
            end.qp.post_recv(end.memory.local(128, 512));
            end.qp.send(Source::Inline(&[7; 300]), Flags::empty());
            end.qp.write(Source::Registered(local), remote, None, Flags::empty());
            end.qp.read(remote, local, Flags::empty());
            end.qp.atomic(Atomic::FetchAdd(1), remote, local, Flags::all());
        }
        end.qp.ring().unwrap();
        model.settle();
        assert_eq!(finish(&mut end.qp, &mut end.cq), (4, vec![Event::Received(300)]));
    }

    protect(libc::PROT_READ | libc::PROT_EXEC);
    assert_eq!(model.count(Counter::Commands), commands, "commands to the kernel");
    ENTERED.load(SeqCst)
}

#[test]
fn sending_receiving_and_polling_call_no_library() {
    Options::new().stepped().run_test(|model| {
        assert!(traffic_enters_the_libraries::<Plain>(model), "the trap does not work");
        assert!(!traffic_enters_the_libraries::<Mlx5>(model));
    });
}
