//! Puts a test's own code between immring and rdma-core, where it can watch, delay, change or fail
//! a call. `src/shim.c` lists the calls, one to a line.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, mem, ptr};

const SHIM: &str = concat!(env!("OUT_DIR"), "/shim.so");
const FAILURE: &str = include_str!(concat!(env!("OUT_DIR"), "/failure"));

type Real = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;
type Hook = dyn Fn(Call) -> usize + Send + Sync;

static HOOK: Mutex<Option<Arc<Hook>>> = Mutex::new(None);

/// A call on its way to the library.
#[derive(Debug)]
pub struct Call {
    /// The function.
    pub name: &'static str,
    /// Its arguments, and then rubbish. So is the upper half of an `int`.
    pub arguments: [usize; 6],
    real: Real,
}

impl Call {
    /// Makes the call, and returns its result.
    ///
    /// # Safety
    ///
    /// Any changed argument is valid for the function.
    pub unsafe fn forward(self) -> usize {
        let [a, b, c, d, e, f] = self.arguments;
        // SAFETY: the C conventions let a function ignore further words.
        unsafe { (self.real)(a, b, c, d, e, f) }
    }
}

/// One test's turn at the shim. Take it before anything loads rdma-core.
#[derive(Debug)]
pub struct Shim {
    _turn: MutexGuard<'static, ()>,
}

impl Shim {
    /// Waits for other tests to finish. Calls pass unchanged at first.
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        LazyLock::force(&LIBRARY);
        Self { _turn: turn }
    }

    /// Has `hook` make each call, from any thread, and give its result. A panic in it aborts.
    pub fn replace(&self, hook: impl Fn(Call) -> usize + Send + Sync + 'static) {
        set_hook(Some(Arc::new(hook)));
    }

    /// Runs `hook` before each call.
    pub fn before(&self, hook: impl Fn(&Call) + Send + Sync + 'static) {
        self.replace(move |call| {
            hook(&call);
            // SAFETY: it is unchanged.
            unsafe { call.forward() }
        });
    }
}

impl Drop for Shim {
    fn drop(&mut self) {
        set_hook(None);
    }
}

fn set_hook(hook: Option<Arc<Hook>>) {
    // The last one may own a channel, whose teardown needs the lock.
    let last = mem::replace(&mut *HOOK.lock().unwrap(), hook);
    drop(last);
}

/// The environment in which another process meets one of the faults of `src/planted.c`.
pub fn planted(quirk: &str) -> [(&str, &str); 2] {
    assert_built();
    [("IMMRING_LIBIBVERBS", concat!(env!("OUT_DIR"), "/planted.so")), ("QUIRK", quirk)]
}

fn assert_built() {
    assert!(FAILURE.is_empty(), "the shim needs cc, libibverbs-dev and librdmacm-dev: {FAILURE}");
}

/// Finds a symbol of the shim or of rdma-core.
pub fn symbol(name: &CStr) -> *mut c_void {
    find(ptr::with_exposed_provenance_mut(*LIBRARY), name)
}

fn find(library: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the library is open, and the name is a C string.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    assert!(!address.is_null(), "there is no {name:?}");
    address
}

static LIBRARY: LazyLock<usize> = LazyLock::new(|| {
    assert_built();
    // SAFETY: every other test is waiting for its turn, and the hook has the type that C gives it.
    unsafe {
        for variable in ["IMMRING_LIBIBVERBS", "IMMRING_LIBRDMACM", "IMMRING_LIBMLX5"] {
            env::set_var(variable, SHIM);
        }
        let library = libc::dlopen(CString::new(SHIM).unwrap().as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        *find(library, c"shim_hook").cast() = enter as *const ();
        library.expose_provenance()
    }
});

unsafe extern "C" fn enter(name: *const c_char, real: Real, arguments: &[usize; 6]) -> usize {
    // SAFETY: the shim passes a literal.
    let name = unsafe { CStr::from_ptr(name) }.to_str().unwrap();
    let (call, hook) = (Call { name, arguments: *arguments, real }, HOOK.lock().unwrap().clone());
    match hook {
        Some(hook) => hook(call),
        // SAFETY: it is unchanged.
        None => unsafe { call.forward() },
    }
}
