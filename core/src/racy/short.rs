//! Short copies without a call. For a constant length, only the loads and stores remain.

use core::arch::asm;

pub(super) const MAX: usize = 64;

/// As much as one instruction moves, at any alignment.
trait Piece: Copy {
    unsafe fn load(at: *const u8) -> Self;
    unsafe fn store(self, at: *mut u8);
}

macro_rules! pieces {
    ($($type:ty, $class:ident, $load:literal, $store:literal;)*) => {$(
        impl Piece for $type {
            #[inline(always)]
            unsafe fn load(at: *const u8) -> Self {
                let value;
                // SAFETY: it reads only the piece, for which the caller vouches.
                unsafe {
                    asm!($load, out($class) value, in(reg) at,
                        options(nostack, preserves_flags, readonly));
                }
                value
            }

            #[inline(always)]
            unsafe fn store(self, at: *mut u8) {
                // SAFETY: it writes only the piece, for which the caller vouches.
                unsafe {
                    asm!($store, in($class) self, in(reg) at, options(nostack, preserves_flags));
                }
            }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
type Vector = core::arch::x86_64::__m128i;
#[cfg(target_arch = "x86_64")]
pieces! {
    u8, reg_byte, "mov {0}, [{1}]", "mov [{1}], {0}";
    u16, reg, "movzx {0:e}, word ptr [{1}]", "mov [{1}], {0:x}";
    u32, reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}";
    u64, reg, "mov {0}, [{1}]", "mov [{1}], {0}";
}
// Mixing the two encodings stalls some processors.
#[cfg(all(target_arch = "x86_64", not(target_feature = "avx")))]
pieces! { Vector, xmm_reg, "movups {0}, [{1}]", "movups [{1}], {0}"; }
#[cfg(all(target_arch = "x86_64", target_feature = "avx"))]
pieces! { Vector, xmm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}"; }

#[cfg(target_arch = "aarch64")]
type Vector = core::arch::aarch64::uint8x16_t;
#[cfg(target_arch = "aarch64")]
pieces! {
    u8, reg, "ldrb {0:w}, [{1}]", "strb {0:w}, [{1}]";
    u16, reg, "ldrh {0:w}, [{1}]", "strh {0:w}, [{1}]";
    u32, reg, "ldr {0:w}, [{1}]", "str {0:w}, [{1}]";
    u64, reg, "ldr {0}, [{1}]", "str {0}, [{1}]";
    Vector, vreg, "ld1 {{{0:v}.16b}}, [{1}]", "st1 {{{0:v}.16b}}, [{1}]";
}

/// `len` is at most [`MAX`].
#[inline(always)]
pub(super) unsafe fn copy<const TO_SHARED: bool>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: passed on to the caller; each arm's pieces lie within `len`.
    unsafe {
        if len >= 16 {
            if len > 32 {
                ends::<Vector, TO_SHARED>(from.add(16), to.add(16), (len - 32).max(16));
            }
            ends::<Vector, TO_SHARED>(from, to, len);
        } else if len >= 8 {
            ends::<u64, TO_SHARED>(from, to, len);
        } else if len >= 4 {
            ends::<u32, TO_SHARED>(from, to, len);
        } else if len >= 2 {
            ends::<u16, TO_SHARED>(from, to, len);
        } else if len == 1 {
            piece::<u8, TO_SHARED>(from, to);
        }
    }
}

/// Copies the first piece and the last, which may overlap.
#[inline(always)]
unsafe fn ends<P: Piece, const TO_SHARED: bool>(from: *const u8, to: *mut u8, len: usize) {
    let last = len - size_of::<P>();
    // SAFETY: the caller's span holds at least one piece.
    unsafe {
        piece::<P, TO_SHARED>(from, to);
        if last > 0 {
            piece::<P, TO_SHARED>(from.add(last), to.add(last));
        }
    }
}

#[inline(always)]
unsafe fn piece<P: Piece, const TO_SHARED: bool>(from: *const u8, to: *mut u8) {
    // SAFETY: passed on to the caller.
    unsafe {
        let value = P::load(from);
        if TO_SHARED { value.store(to) } else { to.cast::<P>().write_unaligned(value) }
    }
}
