//! QEMU's RISC-V `virt` board: starting, logging to its UART, and switching off.

use core::arch::global_asm;
use core::panic::PanicInfo;

use defmt::{Display2Format, Encoder};

/// A 16550's transmit register. QEMU's is always ready.
const UART: *mut u8 = 0x1000_0000 as _;
/// The test device, which ends QEMU with an exit status.
const FINISHER: *mut u32 = 0x10_0000 as _;
const PASS: u32 = 0x5555;
const FAIL: u32 = 1 << 16 | 0x3333;

global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    "    la sp, _stack_top",
    "    la t0, 1f",
    "    csrw mtvec, t0",
    "    j {start}",
    ".balign 4",
    "1:  csrr a0, mcause",
    "    csrr a1, mtval",
    "    j {trap}",
    start = sym start,
    trap = sym trap,
);

extern "C" fn start() -> ! {
    crate::main();
    switch_off(PASS)
}

extern "C" fn trap(cause: usize, address: usize) -> ! {
    defmt::error!("trap {} at address {:#x}", cause, address);
    switch_off(FAIL)
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    defmt::error!("{}", Display2Format(info));
    switch_off(FAIL)
}

fn switch_off(verdict: u32) -> ! {
    loop {
        // SAFETY: the board has this register.
        unsafe { FINISHER.write_volatile(verdict) };
    }
}

#[defmt::global_logger]
struct Uart;

static mut ENCODER: Encoder = Encoder::new();

/// # Safety
///
/// No other result of this is in use.
unsafe fn encoder() -> &'static mut Encoder {
    let encoder = &raw mut ENCODER;
    // SAFETY: the caller's promise.
    unsafe { &mut *encoder }
}

fn transmit(bytes: &[u8]) {
    for &byte in bytes {
        // SAFETY: the board has this register.
        unsafe { UART.write_volatile(byte) };
    }
}

// SAFETY: one core runs, with interrupts off, so nothing else can be logging.
unsafe impl defmt::Logger for Uart {
    fn acquire() {
        // SAFETY: as for the implementation.
        unsafe { encoder() }.start_frame(transmit);
    }

    unsafe fn write(bytes: &[u8]) {
        // SAFETY: as for the implementation.
        unsafe { encoder() }.write(bytes, transmit);
    }

    unsafe fn release() {
        // SAFETY: as for the implementation.
        unsafe { encoder() }.end_frame(transmit);
    }

    unsafe fn flush() {}
}
