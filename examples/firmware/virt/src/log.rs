//! defmt's frames go to the UART.

use defmt::Encoder;

/// A 16550's transmit register. QEMU's is always ready.
const UART: *mut u8 = 0x1000_0000 as _;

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
