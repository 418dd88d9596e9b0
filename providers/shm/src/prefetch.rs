//! Moving cache lines between the two processors early. Each move takes about as long as all the
//! rest of a message, and loads and stores alone would make them one after another.

pub(crate) const LINE: usize = 64;

macro_rules! prefetch {
    ($line:ident, $x86_64:literal, $aarch64:literal) => {
        #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
        // SAFETY: a prefetch changes nothing that a program can see, and never faults.
        unsafe {
            core::arch::asm!(
                cfg_select! {
                    target_arch = "x86_64" => $x86_64,
                    _ => $aarch64,
                },
                in(reg) $line,
                options(nostack, readonly, preserves_flags),
            );
        }
        let _ = $line;
    };
}

/// Starts to take a line from the peer, for writing.
#[inline(always)]
pub(crate) fn claim(line: *const u8) {
    prefetch!(line, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}

/// Starts to fetch one, for reading.
#[inline(always)]
pub(crate) fn fetch(line: *const u8) {
    prefetch!(line, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}
