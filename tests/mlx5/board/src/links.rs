//! Connecting links, and giving them up.

use immring_core::demux::{Entry, Inbox, SharedQueue};
use immring_core::handover::Description;
use immring_core::provider::{CompletionQueue, QueuePair};
use immring_core::{Link, Notify, Params, Role, Service, Setup};
use immring_mlx5::{
    CompletionQueueDescription, Mlx5CompletionQueue, Mlx5Link, Mlx5QueuePair, Platform, Queues,
};

use crate::{Board, Software, Storage, params};

type Qp = Mlx5QueuePair<Software>;
type Cq = Mlx5CompletionQueue<Software>;

/// What [`Board::connect_many`] can put on one queue.
const SHARED_ENTRIES: usize = 128;

impl<'a> Board<'a> {
    /// A board with both ends of one connection.
    ///
    /// # Safety
    ///
    /// `storage` is fresh, and outlives the links and any that take their place.
    pub unsafe fn connect(
        storage: &'a mut Storage,
        notify: Notify,
        in_order: bool,
    ) -> (Self, [Mlx5Link<Software>; 2]) {
        let mut board = Self::new(storage, in_order);
        // SAFETY: passed on to the caller.
        let links = unsafe { board.connect_pair(&params(notify)) };
        (board, links)
    }

    /// Sets up both ends of a connection. The first has `params`, and the second is its counterpart.
    ///
    /// # Safety
    ///
    /// The storage outlives the links and any that take their place.
    pub unsafe fn connect_pair(&mut self, params: &Params) -> [Mlx5Link<Software>; 2] {
        let cq = self.create_cq(params.completions());
        // SAFETY: the queue is new, and the rest is passed on to the caller.
        let (link, peer) = unsafe {
            let setup = self.begin(cq.number, |_| attach_cq(&cq), params, Role::Connector);
            self.answer(setup, params)
        };
        [link, peer]
    }

    /// Connects `N` links on one completion queue and hands them all over. Each one's peer has a
    /// queue of its own.
    ///
    /// # Safety
    ///
    /// As for [`connect_pair`](Self::connect_pair).
    pub unsafe fn connect_many<const N: usize>(
        &mut self,
    ) -> ([Description<Queues>; N], [Mlx5Link<Software>; N]) {
        let (params, mut cq) = (params(Notify::Imm), self.create_cq(SHARED_ENTRIES as u32));
        let (mut inboxes, mut entries) = ([Inbox::EMPTY; N], [Entry::EMPTY; SHARED_ENTRIES]);
        // SAFETY: the queue is new.
        let shared = SharedQueue::new(unsafe { attach_cq(&cq) }, &mut inboxes, &mut entries);
        let mut peers = [const { None }; N];
        let links = peers.each_mut().map(|slot| {
            let join = |id| shared.join(id, params.completions(), 0).expect("room in the queue");
            // SAFETY: the member is the queue pair's, and the rest is passed on to the caller.
            let (link, peer) = unsafe {
                let setup = self.begin(cq.number, join, &params, Role::Connector);
                self.answer(setup, &params)
            };
            *slot = Some(peer);
            link
        });
        // What has been sorted could not go along.
        links.iter().for_each(|link| link.poll().expect("a live link"));
        // SAFETY: this is the queue's record, which starts with the completions taken.
        cq.consumed = u32::from_be(unsafe { (cq.record as *const u32).read() });
        let descriptions = links.map(|link| {
            let (link, mut qp, _) =
                link.hand_over().map_err(|(_, error)| error).expect("an idle link");
            Description::new(link, Queues { qp: qp.describe(), cq })
        });
        (descriptions, peers.map(|peer| peer.expect("each link has one")))
    }

    /// Creates the other end of `setup`, which has `params`, and shakes hands.
    ///
    /// # Safety
    ///
    /// As for [`connect_pair`](Self::connect_pair).
    pub unsafe fn answer<Q: QueuePair, C: CompletionQueue>(
        &mut self,
        mut setup: Setup<Q, C>,
        params: &Params,
    ) -> (Link<Q, C>, Mlx5Link<Software>) {
        let mut params = *params;
        params.service = match params.service {
            Service::LatestWriter => Service::LatestReader,
            Service::LatestReader => Service::LatestWriter,
            same => same,
        };
        let cq = self.create_cq(params.completions());
        // SAFETY: the queue is new, the queue pairs are only asked, and the rest is passed on.
        let mut peer = unsafe {
            let mut peer = self.begin(cq.number, |_| attach_cq(&cq), &params, Role::Acceptor);
            self.join(setup.queues().0.id(), peer.queues().0.id());
            peer
        };
        while !(setup.poll().expect("a handshake") & peer.poll().expect("a handshake")) {
            assert!(self.step(), "the handshake has stalled");
        }
        (setup.finish(), peer.finish())
    }

    /// # Safety
    ///
    /// `completions` makes a view of the queue `cq` for a queue pair, as [`Setup::new`] needs it.
    unsafe fn begin<C: CompletionQueue>(
        &mut self,
        cq: u32,
        completions: impl FnOnce(u32) -> C,
        params: &Params,
        role: Role,
    ) -> Setup<Qp, C> {
        let description = self.create_qp(cq, params);
        let memory = self.link_memory(description.number, params);
        // SAFETY: the queue pair and the memory are new.
        unsafe {
            let qp = Qp::attach(&description, Software).expect("a valid queue pair");
            Setup::new(qp, completions(description.number), memory, params, role)
                .expect("valid sizes")
        }
    }
}

/// # Safety
///
/// Nothing else attaches to the queue.
unsafe fn attach_cq(description: &CompletionQueueDescription) -> Cq {
    // SAFETY: the board has described it.
    unsafe { Cq::attach(description, Software) }.expect("a valid completion queue")
}

/// Gives a link up, as a host does.
pub fn hand_over<P: Platform>(link: Mlx5Link<P>) -> Description<Queues> {
    match link.hand_over() {
        Ok((link, mut qp, cq)) => Description::new(link, Queues::of(&mut qp, &cq)),
        Err((_, error)) => panic!("the link cannot be handed over: {error}"),
    }
}
