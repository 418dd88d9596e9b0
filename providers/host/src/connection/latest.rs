//! The operations of a latest-value channel.

#![forbid(unsafe_code)]

use super::{Attempt, Connection, Obstacle};

pub(crate) type Writer = immring_core::latest::Writer<Vec<u8>>;
pub(crate) type Reader = immring_core::latest::Reader<Vec<u8>>;

impl Connection {
    /// A value that stays pending counts as `WouldBlock`, so that a writer which is always short of
    /// slots still notices a dead reader.
    #[inline(always)]
    pub(crate) fn publish(&self, writer: &mut Writer, value: &[u8]) -> Attempt<()> {
        writer.publish(&self.link, value)?;
        if writer.is_pending() { Err(Obstacle::WouldBlock) } else { Ok(()) }
    }

    pub(crate) fn flush_value(&self, writer: &mut Writer) -> Attempt<()> {
        writer.try_flush(&self.link)
    }

    pub(crate) fn close_writer(&self, writer: &mut Writer) -> Attempt<()> {
        self.linger(writer.try_close(&self.link))
    }

    #[inline(always)]
    pub(crate) fn refresh(&self, reader: &mut Reader) -> Attempt<bool> {
        reader.try_refresh(&self.link)
    }

    pub(crate) fn close_reader(&self, reader: &mut Reader) -> Attempt<()> {
        self.linger(reader.try_close(&self.link))
    }
}
