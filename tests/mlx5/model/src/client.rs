//! Safe calls to the functions of `mlx5_model.h`.

use std::ffi::{CStr, c_int, c_long, c_void};

/// One half of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

/// A total for this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counter {
    /// Send WQEs that succeeded.
    Requests,
    /// Their payload.
    Bytes,
    /// Receive WQEs that succeeded.
    Receives,
    /// CQEs of any kind.
    Completions,
    /// Completion events raised.
    Events,
    /// Times that a request found no receive.
    RnrNaks,
    /// Calls into the kernel's command interface.
    Commands,
}

/// Memory that driver and NIC share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Region {
    /// A queue pair's send ring.
    SendRing,
    /// A queue pair's receive ring.
    ReceiveRing,
    /// A queue pair's doorbell record: receive counter, then send counter.
    QpRecord,
    /// Bytes 0x800 to 0xc00 of a queue pair's UAR page: two registers of two halves.
    Doorbells,
    /// A completion queue's ring.
    CqRing,
    /// A completion queue's doorbell record: consumer index, then arm word.
    CqRecord,
    /// A completion queue's eight-byte arm register.
    ArmRegister,
}

/// The model that this process runs on.
///
/// Methods that take a queue's number panic if it names nothing in this process.
#[derive(Debug)]
pub struct Model {
    step: extern "C" fn() -> c_int,
    set_stepped: extern "C" fn(c_int),
    set_present: extern "C" fn(c_int) -> c_int,
    expect_violations: extern "C" fn(),
    take_violation: extern "C" fn(&mut [u8; 64]) -> c_int,
    count: extern "C" fn(c_int) -> u64,
    inject_error: extern "C" fn(u32, c_int, u8) -> c_int,
    dry_run: extern "C" fn(u32) -> c_int,
    push_cqe: extern "C" fn(u32, &[u8; 64]) -> c_int,
    describe_qp: extern "C" fn(u32, &mut [u32; 3]) -> c_int,
    peek: unsafe extern "C" fn(c_int, u32, *mut u8, usize) -> c_long,
}

/// # Safety
/// `F` is a pointer to a function of the symbol's type.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string.
    let address: *mut c_void = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: the caller gives the type.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

#[track_caller]
fn found(status: c_int, number: u32) {
    assert!(status == 0, "the model has no queue {number:#x} in this process");
}

impl Model {
    /// Finds the model, if this process was started on it.
    pub fn attach() -> Option<Self> {
        // SAFETY: each field has the type that `mlx5_model.h` gives its function.
        unsafe {
            Some(Self {
                step: function(c"mlx5_model_step")?,
                set_stepped: function(c"mlx5_model_set_stepped")?,
                set_present: function(c"mlx5_model_set_present")?,
                expect_violations: function(c"mlx5_model_expect_violations")?,
                take_violation: function(c"mlx5_model_take_violation")?,
                count: function(c"mlx5_model_count")?,
                inject_error: function(c"mlx5_model_inject_error")?,
                dry_run: function(c"mlx5_model_dry_run")?,
                push_cqe: function(c"mlx5_model_push_cqe")?,
                describe_qp: function(c"mlx5_model_describe_qp")?,
                peek: function(c"mlx5_model_peek")?,
            })
        }
    }

    /// Runs the NIC once, and returns whether anything happened.
    ///
    /// When stepped, this checks the doorbell registers and then zeroes them.
    pub fn step(&self) -> bool {
        (self.step)() != 0
    }

    /// Steps until nothing happens.
    pub fn settle(&self) {
        while self.step() {}
    }

    /// Stops or restarts the NIC's thread. No other thread may be posting.
    pub fn set_stepped(&self, stepped: bool) {
        (self.set_stepped)(stepped.into());
    }

    /// Removes the device under this process, as an unplug or a reset does, or brings it back.
    #[track_caller]
    pub fn set_present(&self, present: bool) {
        assert_eq!((self.set_present)(present.into()), 0, "the device is so already");
    }

    /// From now on a violation does not end the run, provided that it is taken.
    pub fn expect_violations(&self) {
        (self.expect_violations)();
    }

    /// The names of the violations since the last call, oldest first.
    pub fn take_violations(&self) -> Vec<String> {
        let next = || {
            let mut name = [0; 64];
            ((self.take_violation)(&mut name) != 0).then_some(())?;
            Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned())
        };
        std::iter::from_fn(next).collect()
    }

    /// Reads a total.
    pub fn count(&self, counter: Counter) -> u64 {
        (self.count)(counter as c_int)
    }

    /// Makes the next WQE that this queue uses fail with `syndrome`.
    #[track_caller]
    pub fn inject_error(&self, qpn: u32, queue: Queue, syndrome: u8) {
        found((self.inject_error)(qpn, queue as c_int, syndrome), qpn);
    }

    /// Checks and completes a queue pair's sends without executing them.
    #[track_caller]
    pub fn dry_run(&self, qpn: u32) {
        found((self.dry_run)(qpn), qpn);
    }

    /// Writes any 64 bytes as the next completion, with the right owner bit.
    #[track_caller]
    pub fn push_cqe(&self, cqn: u32, cqe: &[u8; 64]) {
        found((self.push_cqe)(cqn, cqe), cqn);
    }

    #[track_caller]
    fn describe(&self, qpn: u32) -> [u32; 3] {
        let mut numbers = [0; 3];
        found((self.describe_qp)(qpn, &mut numbers), qpn);
        numbers
    }

    /// The index by which libmlx5 finds this queue pair from a completion.
    #[track_caller]
    pub fn user_index(&self, qpn: u32) -> u32 {
        self.describe(qpn)[0]
    }

    /// The numbers of a queue pair's send and receive completion queues.
    #[track_caller]
    pub fn cqs_of(&self, qpn: u32) -> (u32, u32) {
        let [_, send, receive] = self.describe(qpn);
        (send, receive)
    }

    /// Copies a region of the queue with this number.
    #[track_caller]
    pub fn peek(&self, region: Region, number: u32) -> Vec<u8> {
        // SAFETY: the pointer and length are one slice's.
        let copy = |out: &mut [u8]| unsafe {
            (self.peek)(region as c_int, number, out.as_mut_ptr(), out.len())
        };
        let len = copy(&mut []);
        found(len.min(0) as c_int, number);
        let mut bytes = vec![0; len as usize];
        copy(&mut bytes);
        bytes
    }
}
