//! Encodes `mlx5_cqe64` and `mlx5_err_cqe`.

/// The causes that an error completion can carry.
#[allow(missing_docs, reason = "named as in mlx5dv.h")]
pub mod syndrome {
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_QP_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const WINDOW_BIND: u8 = 0x06;
    pub const BAD_RESPONSE: u8 = 0x10;
    pub const LOCAL_ACCESS: u8 = 0x11;
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRIES_EXHAUSTED: u8 = 0x15;
    pub const RNR_RETRIES_EXHAUSTED: u8 = 0x16;
    pub const REMOTE_ABORTED: u8 = 0x22;
}

const SOURCE_LID: usize = 22;
const FLAGS_AND_SOURCE_QP: usize = 24;
const USER_INDEX: usize = 32;
const IMMEDIATE: usize = 36;
const BYTE_COUNT: usize = 44;
const VENDOR_SYNDROME: usize = 54;
const SYNDROME: usize = 55;
const OPCODE_AND_QP: usize = 56;
const WQE_COUNTER: usize = 60;
pub(crate) const OP_OWN: usize = 63;

const SOLICITED: u8 = 0x02;
const SCATTERED_32: u8 = 0x04;
const SCATTERED_64: u8 = 0x08;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Requester = 0,
    WriteWithImmediate = 1,
    Send = 2,
    SendWithImmediate = 3,
    RequesterError = 13,
    ResponderError = 14,
}

/// A completion, complete but for its owner bit.
#[derive(Debug)]
pub(crate) struct Cqe {
    pub(crate) bytes: [u8; 64],
    /// Payload for the first half of a 128-byte entry.
    pub(crate) first_half: Option<[u8; 64]>,
}

impl Cqe {
    pub(crate) fn new(kind: Kind, qpn: u32, user_index: u32, counter: u16) -> Self {
        Self { bytes: [0; 64], first_half: None }
            .with(USER_INDEX, &user_index.to_be_bytes())
            .with(OPCODE_AND_QP, &qpn.to_be_bytes())
            .with(WQE_COUNTER, &counter.to_be_bytes())
            .with(OP_OWN, &[(kind as u8) << 4])
    }

    fn with(mut self, offset: usize, field: &[u8]) -> Self {
        self.bytes[offset..offset + field.len()].copy_from_slice(field);
        self
    }

    pub(crate) fn send_opcode(self, opcode: u8) -> Self {
        self.with(OPCODE_AND_QP, &[opcode])
    }

    /// The vendor's codes are not published, so the model's is the syndrome with its top bit set.
    pub(crate) fn syndrome(self, syndrome: u8) -> Self {
        self.with(VENDOR_SYNDROME, &[syndrome | 0x80]).with(SYNDROME, &[syndrome])
    }

    pub(crate) fn byte_count(self, count: u32) -> Self {
        self.with(BYTE_COUNT, &count.to_be_bytes())
    }

    pub(crate) fn immediate(self, immediate: [u8; 4]) -> Self {
        self.with(IMMEDIATE, &immediate)
    }

    pub(crate) fn source(self, lid: u16, qpn: u32) -> Self {
        self.with(SOURCE_LID, &lid.to_be_bytes()).with(FLAGS_AND_SOURCE_QP, &qpn.to_be_bytes())
    }

    pub(crate) fn solicited(mut self, solicited: bool) -> Self {
        self.bytes[OP_OWN] |= if solicited { SOLICITED } else { 0 };
        self
    }

    /// Carries the first `len` bytes of `payload` in the entry itself.
    pub(crate) fn scatter(mut self, payload: &[u8; 64], len: usize) -> Self {
        if len <= 32 {
            self.bytes[OP_OWN] |= SCATTERED_32;
            return self.with(0, &payload[..len]);
        }
        self.bytes[OP_OWN] |= SCATTERED_64;
        Self { first_half: Some(*payload), ..self }
    }

    /// Whether it fires a queue that is armed for solicited completions only.
    pub(crate) fn is_urgent(&self) -> bool {
        let op_own = self.bytes[OP_OWN];
        op_own & SOLICITED != 0 || op_own >> 4 >= Kind::RequesterError as u8
    }
}
