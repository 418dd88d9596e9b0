//! The immediate of a data WRITE: 20 bits of bytes written, 7 of credits, 5 of bytes freed.

use super::Update;
use super::record::UNIT;
use crate::provider::Imm;

pub(crate) const MAX_WRITTEN: u32 = ((1 << 20) - 1) * UNIT;
pub(crate) const MAX_CREDITS: u32 = 127;
const MAX_FREED_UNITS: u32 = 31;

/// The unit of freed bytes for a ring of `ring_size`, as a power of two.
pub(crate) const fn freed_shift(ring_size: u32) -> u32 {
    ring_size.trailing_zeros() - 5
}

/// Packs as much of `update` as fits, and returns that part too. All of `written` must fit.
#[inline(always)]
pub(crate) fn encode(update: Update, freed_shift: u32) -> (Imm, Update) {
    let credits = update.credits.min(MAX_CREDITS);
    let units = (update.freed >> freed_shift).min(MAX_FREED_UNITS);
    // `written` is a multiple of 8, so this leaves its units in bits 31 to 12.
    let imm = Imm::new(update.written << 9 | credits << 5 | units);
    (imm, Update { written: update.written, credits, freed: units << freed_shift })
}

/// Whether it gives back any credits or bytes, which one-way traffic does not.
#[inline(always)]
pub(crate) fn has_returns(imm: Imm) -> bool {
    imm.value() & (MAX_CREDITS << 5 | MAX_FREED_UNITS) != 0
}

#[inline(always)]
pub(crate) fn decode(imm: Imm, freed_shift: u32) -> Update {
    let bits = imm.value();
    Update {
        written: (bits >> 12) * UNIT,
        credits: bits >> 5 & MAX_CREDITS,
        freed: (bits & MAX_FREED_UNITS) << freed_shift,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_immediate() {
        let update = Update { written: 0x1020 * 8, credits: 24, freed: 4 * 128 };
        let (imm, carried) = encode(update, freed_shift(4096));
        assert_eq!(imm.to_wire(), [0x01, 0x02, 0x03, 0x04]);
        assert_eq!(carried, update);
        assert_eq!(decode(Imm::from_wire([1, 2, 3, 4]), freed_shift(4096)), update);
    }

    #[test]
    fn what_does_not_fit_stays_behind() {
        let (imm, carried) = encode(Update { written: MAX_WRITTEN, credits: 500, freed: 4096 }, 7);
        assert_eq!(imm.value(), u32::MAX);
        assert_eq!(carried, Update { written: MAX_WRITTEN, credits: 127, freed: 31 * 128 });
        assert_eq!(encode(Update { written: 8, credits: 0, freed: 255 }, 7).1.freed, 128);
    }
}
