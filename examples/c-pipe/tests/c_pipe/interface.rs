//! Runs `interface.c` against two channels on the NIC model.

use std::ffi::{c_int, c_void};
use std::process::Command;
use std::ptr;
use std::sync::LazyLock;

use immring_core::Notify;
use immring_core::handover::Description;
use immring_mlx5::Queues;
use immring_mlx5_board::{Board, Storage, hand_over};
use libloading::Library;

/// How far above this process `interface.c` expects the host to see memory.
const HOST_WINDOW: u64 = 1 << 56;

pub(crate) static TESTS: LazyLock<Library> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let object = folder.path().join("interface.so");
    let mut cc = Command::new("cc");
    cc.args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]);
    cc.arg(format!("-I{}/include", crate::C_LIBRARY));
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c_pipe"));
    cc.args(["interface.c", "service.c"]);
    assert!(cc.args([env!("IMMRING_C_LIBRARY"), "-o"]).arg(&object).status().unwrap().success());
    unsafe { Library::new(object) }.unwrap()
});

fn connect() -> (Board<'static>, [Description<Queues>; 2]) {
    let storage = Box::leak(Box::new(Storage::EMPTY));
    let (board, links) = unsafe { Board::connect(storage, Notify::Imm, false) };
    (board, links.map(hand_over))
}

/// Runs one function of `interface.c`, which returns the line of a failed check, or zero.
fn run(name: &str) {
    type Step = extern "C" fn(&mut Board<'_>);
    type Test = unsafe extern "C" fn(*const u8, *const u8, usize, *mut c_void, Step) -> c_int;
    extern "C" fn step(board: &mut Board<'_>) {
        board.step();
    }
    let (mut board, mut ends) = connect();
    ends[1].translate(|_, address, _| Some(address + HOST_WINDOW)).unwrap();
    let [plain, hooked] = ends.each_ref().map(Description::as_bytes);
    let line = unsafe {
        let test = TESTS.get::<Test>(name.as_bytes()).unwrap();
        test(plain.as_ptr(), hooked.as_ptr(), plain.len(), ptr::from_mut(&mut board).cast(), step)
    };
    assert_eq!(line, 0, "the check on this line of interface.c failed");
}

#[test]
fn a_conversation_through_the_callbacks() {
    run("converse");
}

#[test]
fn misuse_gets_a_code() {
    run("misuse");
}

#[test]
fn each_flaw_of_a_description_has_its_code() {
    let (_board, [valid, _]) = connect();
    let status = |spoil: fn(&mut Description<Queues>)| unsafe {
        let mut description = valid;
        spoil(&mut description);
        let bytes = description.as_bytes();
        let attach = TESTS.get::<unsafe extern "C" fn(*const u8, usize) -> c_int>(b"attach_status");
        attach.unwrap()(bytes.as_ptr(), bytes.len())
    };
    assert_eq!(status(|_| ()), 0);
    assert_eq!(status(|it| it.magic = 0), -20);
    assert_eq!(status(|it| it.version = 2), -21);
    assert_eq!(status(|it| it.provider = *b"efa\0"), -22);
    assert_eq!(status(|it| it.queues.qp.send_ring = 0), -23);
    assert_eq!(status(|it| it.link.exposed.start += 4), -23);
    assert_eq!(status(|it| it.queues.cq.entries = 24), -24);
    assert_eq!(status(|it| it.link.tail = it.link.ring_size), -25);
}
