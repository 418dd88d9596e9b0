//! Measuring one row, natively for its time or under callgrind for its instructions.
//!
//! Work is done in bursts, and the model is stepped between them, so that none of its own work is
//! measured. Callgrind counts only within [`metered`], and writes a file at each [`row_done`]. The
//! row's line on stdout has its name, its number of operations, and the nanoseconds for one.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use immring_mlx5_model::Model;

/// The doorbells in a burst.
pub(crate) const BURST: u64 = 32;
/// Enough to include whatever happens only now and then. The median slice gives the time.
const BURSTS_PER_SLICE: u64 = 32;

#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub(crate) model: &'a Model,
    pub(crate) name: &'a str,
    pub(crate) operations: u64,
}

impl Row<'_> {
    /// Repeats `round`, which does one `burst` of operations.
    pub(crate) fn measure(
        self,
        burst: u64,
        mut round: impl FnMut(&mut Meter<'_>) -> Result<()>,
    ) -> Result<()> {
        let per_slice = burst * BURSTS_PER_SLICE;
        let mut slices = Vec::new();
        for _ in 0..self.operations.div_ceil(per_slice) {
            let mut meter = Meter { model: self.model, spent: Duration::ZERO };
            (0..BURSTS_PER_SLICE).try_for_each(|_| round(&mut meter))?;
            slices.push(meter.spent);
        }
        slices.sort();
        let nanos = slices[slices.len() / 2].as_nanos() as f64 / per_slice as f64;
        println!("{} {} {nanos}", self.name, slices.len() as u64 * per_slice);
        row_done();
        Ok(())
    }
}

pub(crate) struct Meter<'a> {
    model: &'a Model,
    spent: Duration,
}

impl Meter<'_> {
    /// Adds the cost of `work` to the row, and then lets the model catch up.
    pub(crate) fn count(&mut self, work: impl FnMut() -> Result<()>) -> Result<()> {
        self.count_if(true, work)
    }

    /// The same, but `work` is free unless it `counts`.
    pub(crate) fn count_if(
        &mut self,
        counts: bool,
        mut work: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        if counts {
            let start = Instant::now();
            metered(&mut work)?;
            self.spent += start.elapsed();
        } else {
            // Opaque, so that the measured code is the only copy.
            black_box::<&mut dyn FnMut() -> Result<()>>(&mut work)()?;
        }
        self.model.settle();
        Ok(())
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
