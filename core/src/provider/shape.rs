//! Requests that a link never posts, for programs with a protocol of their own.

#![forbid(unsafe_code)]

use super::{Capabilities, Flags, Imm, Limits, Local, Remote};

/// A SEND or a WRITE of any shape, for [`post_request`](super::QueuePair::post_request).
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Request<'a> {
    /// The bytes.
    pub from: Gather<'a>,
    /// Where a WRITE puts them. Without it, the request is a SEND.
    pub to: Option<Remote>,
    /// Travels with them, and shows in the completion of the peer's oldest receive.
    pub imm: Option<Imm>,
    /// How it is executed and reported.
    pub flags: Flags,
}

/// The payload of a [`Request`].
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Gather<'a> {
    /// Bytes copied into the request as it is posted.
    Inline(&'a [u8]),
    /// Spans that the device fetches later, and joins in this order. The list itself is copied.
    /// An empty span counts towards the limit, but never reaches the device.
    List(&'a [Local]),
}

/// What a queue pair's requests can be, beyond its [`Limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Shapes {
    /// The most spans in a list: at least one.
    pub max_gather: u32,
    /// Whether a SEND can carry an immediate.
    pub send_with_imm: bool,
}

/// Why a [`Request`] was not posted. The queue pair goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ShapeError {
    #[error("this queue pair cannot SEND with an immediate")]
    SendWithImm,
    #[error("this queue pair cannot WRITE with an immediate (iWARP devices have none)")]
    WriteWithImm,
    #[error("the gather list has more than the {max} spans that this queue pair takes")]
    TooManySpans { max: u32 },
    #[error("the inline payload has more than the {max} bytes that this queue pair takes")]
    InlineTooLong { max: u32 },
    #[error("the spans add up to more than the 2 GiB that a request can carry")]
    TooLong,
}

impl Shapes {
    /// What every queue pair can do.
    pub const BASIC: Self = Self::new(1, false);

    /// Gathers a queue pair's shapes.
    pub const fn new(max_gather: u32, send_with_imm: bool) -> Self {
        Self { max_gather, send_with_imm }
    }
}

impl<'a> Request<'a> {
    /// The most bytes that InfiniBand's transport can put in a message. A device may carry fewer,
    /// and then fails the request.
    pub const MAX_LEN: u32 = 1 << 31;

    /// A SEND.
    #[inline]
    pub const fn send(from: Gather<'a>, imm: Option<Imm>, flags: Flags) -> Self {
        Self { from, to: None, imm, flags }
    }

    /// An RDMA WRITE.
    #[inline]
    pub const fn write(from: Gather<'a>, to: Remote, imm: Option<Imm>, flags: Flags) -> Self {
        Self { from, to: Some(to), imm, flags }
    }

    /// Returns its length in bytes, if a queue pair with these limits and shapes can post it.
    ///
    /// # Errors
    ///
    /// The first thing that such a queue pair cannot do.
    #[inline]
    pub fn check(&self, limits: Limits, shapes: Shapes) -> Result<u32, ShapeError> {
        let has_immediates = limits.capabilities.contains(Capabilities::IMMEDIATE);
        match (self.imm, self.to) {
            (Some(_), None) if !shapes.send_with_imm => return Err(ShapeError::SendWithImm),
            (Some(_), Some(_)) if !has_immediates => return Err(ShapeError::WriteWithImm),
            _ => {}
        }
        match self.from {
            Gather::Inline(bytes) if bytes.len() > limits.max_inline as usize => {
                Err(ShapeError::InlineTooLong { max: limits.max_inline })
            }
            Gather::Inline(bytes) => Ok(bytes.len() as u32),
            Gather::List(spans) if spans.len() > shapes.max_gather as usize => {
                Err(ShapeError::TooManySpans { max: shapes.max_gather })
            }
            Gather::List(spans) => spans
                .iter()
                .try_fold(0, |len: u32, span| len.checked_add(span.len))
                .filter(|&len| len <= Self::MAX_LEN)
                .ok_or(ShapeError::TooLong),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_refused_before_its_length_can_wrap() {
        let check = |lens: [u32; 2]| {
            let spans = lens.map(|len| Local { addr: 0, len, key: 0 });
            Request::send(Gather::List(&spans), None, Flags::empty())
                .check(Limits::new(1, 1, 0, Capabilities::empty()), Shapes::new(2, false))
        };
        assert_eq!(check([Request::MAX_LEN - 1, 1]), Ok(Request::MAX_LEN));
        assert_eq!(check([Request::MAX_LEN, 1]), Err(ShapeError::TooLong));
        assert_eq!(check([u32::MAX, 2]), Err(ShapeError::TooLong));
    }
}
