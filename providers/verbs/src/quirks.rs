//! Where a NIC's library accepts what it does not honour.

#![forbid(unsafe_code)]

use std::fs;

use bitflags::bitflags;

const CHELSIO: u32 = 0x1425;
const MICROSOFT: u32 = 0x1414;

bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Quirks: u8 {
        /// MANA grants any inline size, and then looks the bytes up by their key.
        const NO_INLINE = 1;
        /// cxgb4 passes a fence on to the NIC only for a SEND.
        const FENCES_ONLY_SENDS = 2;
    }
}

impl Quirks {
    /// `sysfs` is the device's folder. It has the vendor that MANA's driver omits in Linux 6.12.
    pub(crate) fn of(vendor: u32, sysfs: &str) -> Self {
        let on_the_bus = || {
            let text = fs::read_to_string(format!("{sysfs}/device/vendor")).ok()?;
            u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
        };
        match if vendor == 0 { on_the_bus() } else { Some(vendor) } {
            Some(MICROSOFT) => Self::NO_INLINE,
            Some(CHELSIO) => Self::FENCES_ONLY_SENDS,
            _ => Self::empty(),
        }
    }
}
