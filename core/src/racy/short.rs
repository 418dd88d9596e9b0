//! Short copies without a call. For a constant length, only the loads and stores remain.

use core::arch::asm;

pub(super) const MAX: usize = 64;

/// What is moved in one go, at any alignment.
trait Piece: Copy {
    /// With `IN_PLACE`, the load is done where it stands. Without, the compiler may drop it or share
    /// it with an equal one, as it may a relaxed load, and need not forget other memory for it.
    unsafe fn load<const IN_PLACE: bool>(at: *const u8) -> Self;
    unsafe fn store(self, at: *mut u8);
}

/// `$words` name the registers that a `$type` is split into, by `$pattern`.
macro_rules! piece {
    ($type:ty = $pattern:tt: $($word:ident in $class:ident),+; $load:literal, $store:literal) => {
        #[allow(asm_sub_register, unused_parens, reason = "one macro serves every width")]
        impl Piece for $type {
            #[inline(always)]
            unsafe fn load<const IN_PLACE: bool>(at: *const u8) -> Self {
                $(let mut $word;)+
                // SAFETY: it reads only the piece, for which the caller vouches. The empty block
                // runs exactly once, so every use of the result sees the same value.
                unsafe {
                    if IN_PLACE {
                        asm!($load, $(out($class) $word,)+ at = in(reg) at,
                            options(nostack, preserves_flags, readonly));
                    } else {
                        asm!($load, $(out($class) $word,)+ at = in(reg) at,
                            options(nostack, preserves_flags, readonly, pure));
                        $(asm!("/* {} */", inout($class) $word,
                            options(nostack, preserves_flags, nomem));)+
                    }
                }
                $pattern
            }

            #[inline(always)]
            unsafe fn store(self, at: *mut u8) {
                let $pattern = self;
                // SAFETY: it writes only the piece, for which the caller vouches.
                unsafe {
                    asm!($store, $(in($class) $word,)+ at = in(reg) at,
                        options(nostack, preserves_flags));
                }
            }
        }
    };
}

cfg_select! {
    target_arch = "x86_64" => {
        type Vector = core::arch::x86_64::__m128i;
        piece!(u8 = a: a in reg_byte; "mov {0}, [{at}]", "mov [{at}], {0}");
        piece!(u16 = a: a in reg; "movzx {0:e}, word ptr [{at}]", "mov [{at}], {0:x}");
        piece!(u32 = a: a in reg; "mov {0:e}, [{at}]", "mov [{at}], {0:e}");
        piece!(u64 = a: a in reg; "mov {0}, [{at}]", "mov [{at}], {0}");
        piece!([u64; 2] = [a, b]: a in reg, b in reg;
            "mov {0}, [{at}]; mov {1}, [{at} + 8]", "mov [{at}], {0}; mov [{at} + 8], {1}");
        // Mixing the two encodings stalls some processors.
        #[cfg(not(target_feature = "avx"))]
        piece!(Vector = a: a in xmm_reg; "movups {0}, [{at}]", "movups [{at}], {0}");
        #[cfg(target_feature = "avx")]
        piece!(Vector = a: a in xmm_reg; "vmovups {0}, [{at}]", "vmovups [{at}], {0}");
        #[cfg(not(target_feature = "avx"))]
        piece!([Vector; 2] = [a, b]: a in xmm_reg, b in xmm_reg;
            "movups {0}, [{at}]; movups {1}, [{at} + 16]", "movups [{at}], {0}; movups [{at} + 16], {1}");
        #[cfg(target_feature = "avx")]
        piece!([Vector; 2] = [a, b]: a in xmm_reg, b in xmm_reg;
            "vmovups {0}, [{at}]; vmovups {1}, [{at} + 16]", "vmovups [{at}], {0}; vmovups [{at} + 16], {1}");
    }
    target_arch = "aarch64" => {
        type Vector = core::arch::aarch64::uint8x16_t;
        piece!(u8 = a: a in reg; "ldrb {0:w}, [{at}]", "strb {0:w}, [{at}]");
        piece!(u16 = a: a in reg; "ldrh {0:w}, [{at}]", "strh {0:w}, [{at}]");
        piece!(u32 = a: a in reg; "ldr {0:w}, [{at}]", "str {0:w}, [{at}]");
        piece!(u64 = a: a in reg; "ldr {0}, [{at}]", "str {0}, [{at}]");
        piece!([u64; 2] = [a, b]: a in reg, b in reg; "ldp {0}, {1}, [{at}]", "stp {0}, {1}, [{at}]");
        piece!(Vector = a: a in vreg; "ld1 {{{0:v}.16b}}, [{at}]", "st1 {{{0:v}.16b}}, [{at}]");
        piece!([Vector; 2] = [a, b]: a in vreg, b in vreg;
            "ldp {0:q}, {1:q}, [{at}]", "stp {0:q}, {1:q}, [{at}]");
    }
}

/// `len` is at most [`MAX`].
#[inline(always)]
pub(super) unsafe fn copy<const TO_SHARED: bool>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: passed on to the caller; each arm's pieces lie within `len`.
    unsafe {
        if len > 32 {
            ends::<[Vector; 2], TO_SHARED>(from, to, len);
        } else if len == 16 && !TO_SHARED {
            // These are usually wanted as integers, and taking a vector apart costs more.
            piece::<[u64; 2], TO_SHARED>(from, to);
        } else if len >= 16 {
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
        let value = P::load::<TO_SHARED>(from);
        if TO_SHARED { value.store(to) } else { to.cast::<P>().write_unaligned(value) }
    }
}
