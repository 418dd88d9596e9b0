//! Measuring one row, natively for its time or under callgrind for its instructions.
//!
//! Work is done in bursts, and the model is stepped between them, so that none of its own work is
//! measured. Callgrind counts only within [`metered`], and writes a file at each [`row_done`]. The
//! row's line on stdout has its name, its number of operations, and the nanoseconds for one.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;

/// The doorbells in a burst.
pub(crate) const BURST: u64 = 32;
/// Enough to include whatever happens only now and then. The median slice gives the time.
const BURSTS_PER_SLICE: u64 = 32;

pub(crate) struct Meter(Duration);

impl Meter {
    /// Runs `burst`, and adds its cost to the row if it `counts`.
    pub(crate) fn run(
        &mut self,
        counts: bool,
        mut burst: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        if !counts {
            // Opaque, so that the measured code is the only copy.
            return black_box::<&mut dyn FnMut() -> Result<()>>(&mut burst)();
        }
        let start = Instant::now();
        let result = metered(&mut burst);
        self.0 += start.elapsed();
        result
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn metered(burst: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(black_box(burst)())
}

#[inline(never)]
#[unsafe(no_mangle)]
fn row_done() {
    black_box(());
}

/// Repeats `round`, which does one `burst` of operations, for about `operations` in all.
pub(crate) fn row(
    name: &str,
    operations: u64,
    burst: u64,
    mut round: impl FnMut(&mut Meter) -> Result<()>,
) -> Result<()> {
    let per_slice = burst * BURSTS_PER_SLICE;
    let mut slices = Vec::new();
    for _ in 0..operations.div_ceil(per_slice) {
        let mut meter = Meter(Duration::ZERO);
        (0..BURSTS_PER_SLICE).try_for_each(|_| round(&mut meter))?;
        slices.push(meter.0);
    }
    slices.sort();
    let nanos = slices[slices.len() / 2].as_nanos() as f64 / per_slice as f64;
    println!("{name} {} {nanos}", slices.len() as u64 * per_slice);
    row_done();
    Ok(())
}
