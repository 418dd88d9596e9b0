//! Opens a shared library and finds its versioned symbols.

use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;

/// One of rdma-core's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Library {
    /// libibverbs, which every provider needs.
    Ibverbs,
    /// librdmacm, which connects by IP address.
    Rdmacm,
    /// libmlx5, which drives ConnectX and BlueField devices.
    Mlx5,
}

impl Library {
    /// The name that the dynamic linker looks for.
    pub const fn file_name(self) -> &'static str {
        match self {
            Self::Ibverbs => "libibverbs.so.1",
            Self::Rdmacm => "librdmacm.so.1",
            Self::Mlx5 => "libmlx5.so.1",
        }
    }

    /// The Debian and Ubuntu package that holds it.
    pub const fn debian_package(self) -> &'static str {
        match self {
            Self::Ibverbs => "libibverbs1",
            Self::Rdmacm => "librdmacm1",
            Self::Mlx5 => "ibverbs-providers",
        }
    }

    /// The Fedora and RHEL package that holds it.
    pub const fn fedora_package(self) -> &'static str {
        match self {
            Self::Ibverbs | Self::Mlx5 => "libibverbs",
            Self::Rdmacm => "librdmacm",
        }
    }

    fn path(self) -> CString {
        let variable = match self {
            Self::Ibverbs => "IMMRING_LIBIBVERBS",
            Self::Rdmacm => "IMMRING_LIBRDMACM",
            Self::Mlx5 => "IMMRING_LIBMLX5",
        };
        // SAFETY: `getauxval` has no preconditions.
        let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        let chosen = std::env::var_os(variable).filter(|path| !privileged && !path.is_empty());
        let path = chosen.unwrap_or_else(|| self.file_name().into());
        CString::new(path.into_vec()).expect("the environment holds C strings")
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.file_name())
    }
}

/// Why a library cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum LoadError {
    #[error(
        "cannot load {library} ({reason}): run `apt install {}` (Debian, Ubuntu) or \
         `dnf install {}` (Fedora, RHEL)",
        library.debian_package(),
        library.fedora_package()
    )]
    #[non_exhaustive]
    Missing { library: Library, reason: String },
    #[error(
        "{library} lacks {symbol}@{version}: upgrade {} (Debian, Ubuntu) or {} (Fedora, RHEL) to \
         rdma-core 32 or later",
        library.debian_package(),
        library.fedora_package()
    )]
    #[non_exhaustive]
    TooOld { library: Library, symbol: &'static str, version: &'static str },
}

/// The switch in libibverbs that `RDMAV_ALLOW_DISASSOC_DESTROY` sets, if it has one. While it is on,
/// a function that destroys an object takes the `EIO` of a removed device for success.
pub fn allow_disassociated_destroy() -> Option<&'static AtomicBool> {
    let library = Handle::open(Library::Ibverbs).ok()?;
    // SAFETY: the handle is open for ever. The symbol, whose version changes between releases, is a
    // `bool` that the library writes only when it starts.
    unsafe {
        let switch = libc::dlsym(library.0.as_ptr(), c"verbs_allow_disassociate_destroy".as_ptr());
        switch.cast::<AtomicBool>().as_ref()
    }
}

/// An open library. It is never closed, so its symbols live for ever.
pub(crate) struct Handle(NonNull<c_void>);

impl Handle {
    pub(crate) fn open(library: Library) -> Result<Self, LoadError> {
        // SAFETY: the path is a C string, and rdma-core's constructors have no preconditions.
        let handle = unsafe { libc::dlopen(library.path().as_ptr(), libc::RTLD_NOW) };
        NonNull::new(handle).map(Self).ok_or_else(|| {
            // SAFETY: after a failure, `dlerror` gives this thread a C string.
            let reason = unsafe { CStr::from_ptr(libc::dlerror()) };
            LoadError::Missing { library, reason: reason.to_string_lossy().into_owned() }
        })
    }

    /// Several symbols exist in more than one version, with different structures.
    pub(crate) fn find(&self, symbol: &str, version: &str) -> Option<NonNull<c_void>> {
        let (symbol, version) = (CString::new(symbol).ok()?, CString::new(version).ok()?);
        // SAFETY: the handle is open, and both names are C strings.
        NonNull::new(unsafe { dlvsym(self.0.as_ptr(), symbol.as_ptr(), version.as_ptr()) })
    }
}

#[cfg(target_env = "gnu")]
use libc::dlvsym;

/// Other C libraries offer only a symbol's default version, which is the one the tables name.
#[cfg(not(target_env = "gnu"))]
unsafe fn dlvsym(
    handle: *mut c_void,
    symbol: *const libc::c_char,
    _version: *const libc::c_char,
) -> *mut c_void {
    // SAFETY: the caller's duties are those of `dlsym`.
    unsafe { libc::dlsym(handle, symbol) }
}
