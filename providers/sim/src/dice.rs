//! Seeded choices.

#![forbid(unsafe_code)]

/// SplitMix64, which gives a seed the same meaning on every target and in every release.
#[derive(Debug)]
pub(crate) struct Dice(pub(crate) u64);

impl Dice {
    /// A number in `0..bound`, or zero if that is empty.
    pub(crate) fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed >> 32) * u64::from(bound)) >> 32) as u32
    }

    pub(crate) fn flip(&mut self) -> bool {
        self.below(2) == 0
    }
}
