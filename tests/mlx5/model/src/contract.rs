//! What the launcher and the preloaded library agree on. Both compile this file.

/// The folder that the processes of one run share.
pub(crate) const FOLDER_VARIABLE: &str = "MLX5_MODEL_DIR";
/// The command-line flags, without dashes and separated by commas.
pub(crate) const FLAGS_VARIABLE: &str = "MLX5_MODEL_FLAGS";
/// The file in that folder where unexpected violations go.
pub(crate) const VIOLATIONS_FILE: &str = "violations";

/// Major and minor number of `/dev/infiniband/uverbs0`.
pub(crate) const DEVICE_NUMBER: (u32, u32) = (231, 192);
/// ConnectX-6.
pub(crate) const PART: u32 = 0x101b;
pub(crate) const GUID: u64 = 0x0200_00ff_fe00_0001;
pub(crate) const GID_TABLE_LEN: u8 = 8;

const LINK_LOCAL: u128 = 0xfe80 << 112 | GUID as u128;
const IPV4_LOOPBACK: u128 = 0xffff_7f00_0001;

/// The kind of the model's one port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Port {
    /// Addressed by LID.
    #[default]
    InfiniBand,
    /// Ethernet, addressed by GID.
    Roce,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gid {
    pub(crate) value: u128,
    pub(crate) roce_v2: bool,
}

impl Port {
    /// The entries in use. The rest of the table is empty.
    pub(crate) fn gids(self) -> &'static [Gid] {
        match self {
            Self::InfiniBand => &[Gid { value: LINK_LOCAL, roce_v2: false }],
            Self::Roce => &[
                Gid { value: LINK_LOCAL, roce_v2: false },
                Gid { value: LINK_LOCAL, roce_v2: true },
                Gid { value: IPV4_LOOPBACK, roce_v2: false },
                Gid { value: IPV4_LOOPBACK, roce_v2: true },
            ],
        }
    }

    /// The table of partition keys. The port is a full and a limited member of partition 1.
    pub(crate) fn pkeys(self) -> &'static [u16] {
        match self {
            Self::InfiniBand => &[0xffff, 0x0001, 0x8001, 0x0002],
            Self::Roce => &[0xffff],
        }
    }

    pub(crate) fn lid(self) -> u16 {
        match self {
            Self::InfiniBand => 0x11,
            Self::Roce => 0,
        }
    }
}
