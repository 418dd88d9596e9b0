//! The service: returns each message to its sender.

use core::task::Poll;

use immring_core::provider::{CompletionQueue, QueuePair};
use immring_core::{Error, Link};

/// Does all that can be done now. It is ready once the channel has closed.
pub fn turn(link: &Link<impl QueuePair, impl CompletionQueue>) -> Result<Poll<()>, Error> {
    match serve(link) {
        Err(Error::WouldBlock) => Ok(Poll::Pending),
        closed => closed.map(Poll::Ready),
    }
}

/// Room for the reply is reserved first, so no message is ever left in hand. A receive that finds
/// nothing flushes the replies, as one batch.
fn serve(link: &Link<impl QueuePair, impl CompletionQueue>) -> Result<(), Error> {
    loop {
        let mut reply = match link.try_reserve(link.max_message()) {
            Err(Error::Shutdown) => break,
            reserved => reserved?,
        };
        let Some(request) = link.try_recv()? else { break };
        request.copy_to(0, &mut reply);
        reply.truncate(request.len());
        reply.commit();
    }
    link.try_close()
}
