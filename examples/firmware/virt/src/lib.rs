//! QEMU's RISC-V `virt` board, with 32 or 64 bits: starting, logging, sleeping and switching off.
//!
//! A program names its main function with [`entry!`], and its build script passes the linker
//! `-Tvirt.ld` and `-Tdefmt.x`. QEMU exits with success when that function returns, and with
//! failure at a panic or a trap.

#![no_std]

mod clint;
mod log;

use core::arch::global_asm;
use core::panic::PanicInfo;

pub use clint::{micros, raise_interrupt, sleep_until, take_interrupt};
use defmt::Display2Format;

/// The test device, which ends QEMU with an exit status.
const FINISHER: *mut u32 = 0x10_0000 as _;
const PASS: u32 = 0x5555;
const FAIL: u32 = 1 << 16 | 0x3333;

/// Names the function that the board runs.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[unsafe(no_mangle)]
        extern "C" fn virt_main() {
            $main()
        }
    };
}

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
    "    la sp, _stack_top",
    "    j {trap}",
    start = sym start,
    trap = sym trap,
);

extern "C" fn start() -> ! {
    unsafe extern "C" {
        safe fn virt_main();
    }
    virt_main();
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
