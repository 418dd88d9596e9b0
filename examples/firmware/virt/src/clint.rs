//! The core's timer and software interrupt. Neither traps: each only ends a sleep.

use core::arch::asm;

const SOFTWARE_PENDING: *mut u32 = 0x200_0000 as _;
/// Each of these two has 64 bits, the low half first.
const ALARM: *mut u32 = 0x200_4000 as _;
const TIME: *const u32 = 0x200_bff8 as _;
const TICKS_PER_MICROSECOND: u64 = 10;
/// The bits of the software and the timer interrupt in `mie`.
const WAKERS: usize = 1 << 3 | 1 << 7;

/// The time since the board started.
pub fn micros() -> u64 {
    // SAFETY: the board has this register.
    let half = |index| u64::from(unsafe { TIME.add(index).read_volatile() });
    loop {
        let (high, low) = (half(1), half(0));
        if half(1) == high {
            return (high << 32 | low) / TICKS_PER_MICROSECOND;
        }
    }
}

/// Halts the core until [`micros`] reaches `deadline`, or the software interrupt is pending.
pub fn sleep_until(deadline: u64) {
    let ticks = deadline.saturating_mul(TICKS_PER_MICROSECOND);
    // SAFETY: the board has this register. Interrupts stay off in `mstatus`, so nothing traps.
    unsafe {
        ALARM.write_volatile(ticks as u32);
        ALARM.add(1).write_volatile((ticks >> 32) as u32);
        asm!("csrs mie, {}", "wfi", in(reg) WAKERS, options(nostack));
    }
}

/// Makes the software interrupt pending, as a device's interrupt would be.
pub fn raise_interrupt() {
    // SAFETY: the board has this register.
    unsafe { SOFTWARE_PENDING.write_volatile(1) };
}

/// Acknowledges the software interrupt, and returns whether it was pending.
pub fn take_interrupt() -> bool {
    // SAFETY: the board has this register, and one core uses it.
    unsafe {
        let pending = SOFTWARE_PENDING.read_volatile() != 0;
        SOFTWARE_PENDING.write_volatile(0);
        pending
    }
}
