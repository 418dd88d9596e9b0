//! The firmware: one loop serves every link, and sleeps whenever none has news.

use defmt::{info, unwrap};
use immring_core::demux::{Entry, Inbox, Member, Ready, SharedQueue};
use immring_core::{Error, Link};
use immring_firmware::echo;
use immring_firmware::platform::{self, Core};
use immring_mlx5::{Mlx5CompletionQueue, Mlx5QueuePair};

pub const LINKS: usize = 8;
/// Each link can have 16 completions outstanding.
const ENTRIES: usize = LINKS * 16;

type Completions = Mlx5CompletionQueue<Core>;
type Links<'q> = [Option<Link<Mlx5QueuePair<Core>, Member<'q, Completions>>>; LINKS];

/// Echoes until every link has closed.
///
/// # Safety
///
/// The host has handed these links over together, and they report to one completion queue.
pub unsafe fn run(descriptions: [&[u8]; LINKS], mut wait_for_interrupt: impl FnMut()) {
    let (mut inboxes, mut entries) = ([Inbox::EMPTY; LINKS], [Entry::EMPTY; ENTRIES]);
    let completions = unwrap!(platform::read(descriptions[0])).queues.cq;
    // SAFETY: the caller's promise. Each link gives its own view of the queue up, unused.
    let completions = unwrap!(unsafe { Completions::attach(&completions, Core) });
    let queue = SharedQueue::new(completions, &mut inboxes, &mut entries);
    let mut links: Links<'_> = core::array::from_fn(|tag| {
        // SAFETY: the caller's promise.
        Some(unwrap!(unsafe { queue.adopt(unwrap!(platform::attach(descriptions[tag])), tag) }))
    });
    info!("firmware: {} links share a completion queue", links.len());

    let mut wake_ups = 0;
    loop {
        unwrap!(serve(&queue, &mut links));
        unwrap!(queue.arm());
        // What came just before the arming may wake nobody.
        unwrap!(serve(&queue, &mut links));
        if links.iter().all(Option::is_none) {
            return info!("firmware: every link has closed, after {} wake-ups", wake_ups);
        }
        wait_for_interrupt();
        queue.event_received();
        wake_ups += 1;
    }
}

/// Gives a turn to each link that has news, until none has.
fn serve(queue: &SharedQueue<'_, Completions>, links: &mut Links<'_>) -> Result<(), Error> {
    while let Some(ready) = queue.next_ready() {
        let slot = match ready {
            Ready::Link(tag) => &mut links[tag],
            Ready::Stray(stray) => return Err(Error::Stray { queue: stray.queue }),
        };
        if let Some(link) = slot
            && echo::turn(link)?.is_ready()
        {
            *slot = None;
        }
    }
    Ok(())
}
