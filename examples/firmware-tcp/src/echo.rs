//! Serves one client: returns its bytes until it closes, fails or falls silent.

use embedded_io::{Read, Write};
use immring_core::{Error, SetupError, Stream};
use immring_virt::micros;

use crate::nic::{Nic, PARAMS};

const TICK_MICROS: u64 = 500_000;
/// In ticks without a sign of life.
const PROBE_AT: u32 = 2;
const DEAD_AT: u32 = 8;

/// Returns how many bytes that was.
pub fn serve(nic: &Nic<'_, '_>) -> Result<u64, SetupError> {
    let mut setup = nic.setup()?;
    let mut silence = Silence::new();
    while !setup.poll()? {
        if silence.wait(nic, 0) >= Some(DEAD_AT) {
            setup.fail(Error::PeerTimeout);
        }
    }
    let link = setup.finish();

    let mut silence = Silence::new();
    let mut stream = Stream::new(&link, [0], || {
        match silence.wait(nic, link.signs_of_life()) {
            Some(DEAD_AT..) => link.fail(Error::PeerTimeout),
            Some(PROBE_AT..) => link.probe(),
            _ => {}
        }
        Ok(())
    });
    let mut bytes = [0; PARAMS.max_message as usize];
    while let len @ 1.. = stream.read(&mut bytes)? {
        stream.write_all(&bytes[..len])?;
    }
    stream.close()?;
    Ok(link.stats().bytes_sent)
}

/// Counts the ticks that this core was there to take, so that a stall of its own kills no peer.
struct Silence {
    next_tick: u64,
    signs_of_life: u64,
    ticks: u32,
}

impl Silence {
    fn new() -> Self {
        Self { next_tick: micros() + TICK_MICROS, signs_of_life: 0, ticks: 0 }
    }

    /// Waits for the network or a tick. At a tick, returns how many have passed in silence.
    fn wait(&mut self, nic: &Nic<'_, '_>, signs_of_life: u64) -> Option<u32> {
        nic.wait(self.next_tick);
        let now = micros();
        (now >= self.next_tick).then(|| {
            let ticks = if signs_of_life == self.signs_of_life { self.ticks + 1 } else { 0 };
            *self = Self { next_tick: now + TICK_MICROS, signs_of_life, ticks };
            ticks
        })
    }
}
