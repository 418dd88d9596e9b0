//! One `write` on the command descriptor: its request and its response buffer.

use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;

use crate::abi::{ExtendedHeader, Header, Plain, command};

/// Why a command failed.
pub(crate) enum Refusal {
    Errno(c_int),
    /// The caller's mistake: an errno, and a violation with a name and an explanation.
    Violation(c_int, &'static str, String),
}

pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

pub(crate) const INVALID: Refusal = Refusal::Errno(libc::EINVAL);
pub(crate) const UNSUPPORTED: Refusal = Refusal::Errno(libc::EOPNOTSUPP);
pub(crate) const TABLE_FULL: Refusal = Refusal::Errno(libc::ENOMEM);

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Errno(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

pub(crate) struct Call<'a> {
    pub(crate) context: RawFd,
    pub(crate) command: u32,
    input: &'a [u8],
    output: &'a mut [u8],
    /// An extended command says where its driver data starts, in and out.
    core_lengths: Option<(usize, usize)>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// The request's response pointer is writable for the length that it states.
    pub(crate) unsafe fn parse(context: RawFd, bytes: &'a [u8]) -> Outcome<Self> {
        let header = Header::from_prefix(bytes);
        let body = bytes.get(size_of::<Header>()..).ok_or(INVALID)?;
        let (words_in, words_out) = (usize::from(header.in_words), usize::from(header.out_words));
        let (skip, out_len, core_lengths) = if header.command & command::EXTENDED != 0 {
            let driver_words = usize::from(ExtendedHeader::from_prefix(body).driver_out_words);
            let lengths = Some((words_in * 8, words_out * 8));
            (size_of::<ExtendedHeader>(), (words_out + driver_words) * 8, lengths)
        } else if words_in * 4 == bytes.len() {
            (if words_out > 0 { 8 } else { 0 }, words_out * 4, None)
        } else {
            return Err(INVALID);
        };
        let input = body.get(skip..).ok_or(INVALID)?;
        let output = match (u64::from_prefix(body) as *mut u8, out_len) {
            (_, 0) => &mut [],
            (response, _) if response.is_null() => return Err(Refusal::Errno(libc::EFAULT)),
            // SAFETY: the caller vouches for it. It may be uninitialised, hence the clearing.
            (response, len) => unsafe {
                response.write_bytes(0, len);
                std::slice::from_raw_parts_mut(response, len)
            },
        };
        let command = header.command & !command::EXTENDED;
        Ok(Self { context, command, input, output, core_lengths })
    }

    pub(crate) fn request<T: Plain>(&self) -> T {
        T::from_prefix(self.input)
    }

    /// What an extended command adds to the request `T`; zero for a plain one.
    pub(crate) fn extension<T, E: Plain>(&self) -> E {
        let end = self.core_lengths.map_or(0, |(len, _)| len);
        E::from_prefix(self.input.get(size_of::<T>()..end).unwrap_or_default())
    }

    /// The driver data that follows the request `T`.
    pub(crate) fn driver<T, D: Plain>(&self) -> D {
        let start = self.core_lengths.map_or(size_of::<T>(), |(len, _)| len);
        D::from_prefix(self.input.get(start..).unwrap_or_default())
    }

    pub(crate) fn reply<T: Plain>(&mut self, core: T) -> Outcome {
        self.reply_with_driver(core, [0u32; 0])
    }

    pub(crate) fn reply_with_driver<T: Plain>(&mut self, core: T, driver: impl Plain) -> Outcome {
        let core_len = self.core_lengths.map_or(size_of::<T>(), |(_, len)| len);
        let (head, tail) = self.output.split_at_mut(core_len.min(self.output.len()));
        fill(head, core.bytes());
        // An extended response goes on with a mask and its own length.
        let rest = head.get_mut(size_of::<T>()..).unwrap_or_default();
        fill(rest, [0, size_of::<T>() as u32 + 8].bytes());
        fill(tail, driver.bytes());
        Ok(())
    }
}

/// Copies as much as fits.
pub(crate) fn fill(out: &mut [u8], bytes: &[u8]) {
    let len = out.len().min(bytes.len());
    out[..len].copy_from_slice(&bytes[..len]);
}
