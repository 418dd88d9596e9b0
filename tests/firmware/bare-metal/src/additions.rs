//! The calls that a service adds to those of a plain channel.

use immring_core::Error;

use crate::Link;

#[unsafe(no_mangle)]
fn channel_sleep(link: &Link) -> Result<(), Error> {
    link.event_received();
    link.arm()
}

#[cfg(feature = "shared")]
pub(crate) mod shared {
    use core::mem::MaybeUninit;

    use immring_core::demux::{Entry, Inbox, Ready, SharedQueue};

    use crate::{Link, Own};

    pub(crate) type Queue = SharedQueue<'static, Own>;

    /// As large as a queue with room for one link of 16 completions.
    #[unsafe(no_mangle)]
    static mut QUEUE_STATE: MaybeUninit<(Queue, Inbox, [Entry; 16])> = MaybeUninit::uninit();

    #[unsafe(no_mangle)]
    fn queue_attach(
        cq: Own,
        inboxes: &'static mut [Inbox],
        entries: &'static mut [Entry],
    ) -> Queue {
        Queue::new(cq, inboxes, entries)
    }

    #[unsafe(no_mangle)]
    fn queue_leave(link: Link) {
        drop(link);
    }

    #[unsafe(no_mangle)]
    fn queue_next(queue: &Queue) -> Option<Ready> {
        queue.next_ready()
    }
}

#[cfg(feature = "transfers")]
mod transfers {
    use immring_core::Error;
    use immring_core::buffers::{Buffer, Finished};
    use immring_core::transfer::{Operation, Token};

    use crate::Link;

    #[unsafe(no_mangle)]
    fn transfer_start(
        link: &mut Link,
        operation: Operation,
        buffer: Buffer,
        token: &Token,
        note: Option<&[u8]>,
    ) -> Result<(), (Error, Buffer)> {
        let all = 0..buffer.len();
        link.try_start(operation, buffer, all, *token, note)
    }

    #[unsafe(no_mangle)]
    fn transfer_finish(link: &mut Link) -> Result<Option<Finished>, Error> {
        link.try_finish()
    }
}

#[cfg(feature = "latest")]
mod latest {
    use immring_core::Error;
    use immring_core::latest::{Reader, Writer};

    use crate::Link;

    #[unsafe(no_mangle)]
    fn latest_publish(
        writer: &mut Writer<[u8; 64]>,
        link: &Link,
        value: &[u8],
    ) -> Result<(), Error> {
        writer.publish(link, value)
    }

    #[unsafe(no_mangle)]
    fn latest_refresh(reader: &mut Reader<[u8; 64]>, link: &Link) -> Result<bool, Error> {
        reader.try_refresh(link)
    }
}
