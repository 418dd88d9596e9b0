//! The C library functions that the model replaces.
//!
//! Each passes on whatever is not the model's, without taking a lock. Variadic
//! ones are declared with their longest argument list, which Linux's calling
//! conventions allow.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use crate::call::Call;
use crate::contract::DEVICE_NUMBER;
use crate::process;

const DEVICE_PATH: &CStr = c"/dev/infiniband/uverbs0";

/// A set of descriptors that a signal handler may consult.
pub(crate) struct Descriptors([AtomicU64; 1 << 14]);

/// Open contexts.
pub(crate) static CONTEXTS: Descriptors = Descriptors::new();
/// Completion channels.
pub(crate) static CHANNELS: Descriptors = Descriptors::new();

impl Descriptors {
    const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    pub(crate) fn insert(&self, fd: RawFd) {
        self.0[fd as usize / 64].fetch_or(1 << (fd % 64), Ordering::SeqCst);
    }

    fn contains(&self, fd: RawFd) -> bool {
        let word = self.0.get(fd as usize / 64);
        word.is_some_and(|word| word.load(Ordering::SeqCst) >> (fd % 64) & 1 == 1)
    }

    fn remove(&self, fd: RawFd) -> bool {
        let present = self.contains(fd);
        if present {
            self.0[fd as usize / 64].fetch_and(!(1 << (fd % 64)), Ordering::SeqCst);
        }
        present
    }
}

/// Calls the C library's own definition of a function.
macro_rules! next {
    ($name:literal($($argument:ident: $type:ty),*) -> $result:ty) => {{
        static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        let address = resolve(&ADDRESS, $name);
        // SAFETY: this is the function's signature, and its caller keeps its contract.
        unsafe {
            let function: unsafe extern "C" fn($($type),*) -> $result = std::mem::transmute(address);
            function($($argument),*)
        }
    }};
}

fn resolve(cache: &AtomicPtr<c_void>, name: &CStr) -> *const () {
    let mut address = cache.load(Ordering::Relaxed);
    if address.is_null() {
        // SAFETY: the name is a C string.
        address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
        assert!(!address.is_null(), "the model needs glibc 2.33 or later, for {name:?}");
        cache.store(address, Ordering::Relaxed);
    }
    address.cast()
}

/// Converts to the C library's way of failing.
fn status(result: Result<c_int, c_int>) -> c_int {
    result.unwrap_or_else(|errno| {
        // SAFETY: this thread's errno is always writable.
        unsafe { *libc::__errno_location() = errno };
        -1
    })
}

/// # Safety
/// `path` is null or a C string.
unsafe fn is_device(path: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    !path.is_null() && unsafe { CStr::from_ptr(path) } == DEVICE_PATH
}

/// # Safety
/// `out` is writable.
unsafe fn describe_device(out: *mut libc::stat) -> c_int {
    // SAFETY: the caller's promise, and zeroes are a valid `stat`.
    unsafe {
        out.write_bytes(0, 1);
        (*out).st_mode = libc::S_IFCHR | 0o666;
        (*out).st_rdev = libc::makedev(DEVICE_NUMBER.0, DEVICE_NUMBER.1);
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: `open` takes a C string.
    if unsafe { is_device(path) } {
        return status(process::with_device(|device| device.open_context()));
    }
    next!(c"open"(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: `access` takes a C string.
    if unsafe { is_device(path) } {
        return 0;
    }
    next!(c"access"(path: *const c_char, mode: c_int) -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: `stat` takes a C string and a writable structure.
    unsafe {
        if is_device(path) {
            return describe_device(out);
        }
    }
    next!(c"stat"(path: *const c_char, out: *mut libc::stat) -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fstat(fd: c_int, out: *mut libc::stat) -> c_int {
    if CONTEXTS.contains(fd) {
        // SAFETY: `fstat` takes a writable structure.
        return unsafe { describe_device(out) };
    }
    next!(c"fstat"(fd: c_int, out: *mut libc::stat) -> c_int)
}

/// With RDMA netlink, libibverbs would list the machine's devices and ignore `SYSFS_PATH`.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        return status(Err(libc::EPROTONOSUPPORT));
    }
    next!(c"socket"(domain: c_int, kind: c_int, protocol: c_int) -> c_int)
}

/// A completion channel whose device has been removed fails, where a socket would only end.
#[unsafe(no_mangle)]
unsafe extern "C" fn read(fd: c_int, bytes: *mut c_void, len: usize) -> isize {
    match next!(c"read"(fd: c_int, bytes: *mut c_void, len: usize) -> isize) {
        0 if CHANNELS.contains(fd) => status(Err(libc::EIO)) as isize,
        result => result,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    if CONTEXTS.contains(fd) {
        // SAFETY: `write` takes a readable range, and libibverbs names a real response buffer.
        let call = unsafe { Call::parse(fd, std::slice::from_raw_parts(bytes.cast(), len)) };
        let result = process::with_device(|device| device.serve(fd, |device| device.run(call?)));
        return status(result.map(|()| len as c_int)) as isize;
    }
    next!(c"write"(fd: c_int, bytes: *const c_void, len: usize) -> isize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    if CONTEXTS.contains(fd) {
        let result = process::with_device(|device| {
            // SAFETY: libibverbs passes what the request calls for.
            device.serve(fd, |device| unsafe { device.ioctl(fd, request, argument) })
        });
        return status(result.map(|()| 0));
    }
    next!(c"ioctl"(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    if CONTEXTS.remove(fd) || CHANNELS.remove(fd) {
        process::if_started(|device| device.close(fd));
    }
    next!(c"close"(fd: c_int) -> c_int)
}
