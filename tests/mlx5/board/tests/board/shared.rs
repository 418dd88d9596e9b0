//! Many links on one completion queue.

use immring_core::demux::{Entry, Inbox, JoinError, Member, Ready, SharedQueue};
use immring_core::handover::Description;
use immring_core::provider::Event;
use immring_core::{Error, Notify, Role, Setup, SetupError};
use immring_mlx5::{Mlx5CompletionQueue, Mlx5QueuePair, Queues, attach};
use immring_mlx5_board::{Software, hand_over, params};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{MODES, board, connect, keep, message};

type Cq = Mlx5CompletionQueue<Software>;
type Shared = SharedQueue<'static, Cq>;
type Link<'q> = immring_core::Link<Mlx5QueuePair<Software>, Member<'q, Cq>>;

fn share(description: &Description<Queues>, links: usize, entries: usize) -> Shared {
    let cq = unsafe { Cq::attach(&description.queues.cq, Software) }.unwrap();
    SharedQueue::new(cq, keep(vec![Inbox::EMPTY; links]), keep(vec![Entry::EMPTY; entries]))
}

fn adopt<'q>(
    queue: &'q Shared,
    it: &Description<Queues>,
    tag: usize,
) -> Result<Link<'q>, JoinError> {
    unsafe { queue.adopt(attach(it, Software).unwrap(), tag) }
}

fn ready(queue: &Shared) -> Vec<Ready> {
    std::iter::from_fn(|| queue.next_ready()).collect()
}

#[test]
fn links_that_are_polled_in_any_order_lose_nothing() {
    const MESSAGES: usize = 60;
    for seed in 0..4 {
        let mut board = board::<16>();
        let (descriptions, peers) = unsafe { board.connect_many::<8>() };
        let queue = share(&descriptions[0], 8, 128);
        let links = descriptions.each_ref().map(|it| adopt(&queue, it, 0).unwrap());
        let mut random = SmallRng::seed_from_u64(seed);
        let (mut sent, mut checked) = ([0; 8], [0; 8]);
        for turn in 0.. {
            assert!(turn < 100_000, "seed {seed}: stalled at {checked:?}");
            let at = random.random_range(0..8u32) as usize;
            let (link, peer) = (&links[at], &peers[at]);
            match random.random_range(0..8) {
                0..3 if sent[at] < MESSAGES => {
                    sent[at] += usize::from(peer.try_send(&message(sent[at] + at)).is_ok());
                }
                3..5 => {
                    let Ok(mut reply) = link.try_reserve(link.max_message()) else { continue };
                    let Ok(Some(request)) = link.try_recv() else { continue };
                    request.copy_to(0, &mut reply);
                    reply.truncate(request.len());
                    reply.commit();
                }
                5 => drop(board.step()),
                _ => {
                    let Ok(Some(echo)) = peer.try_recv() else { continue };
                    assert_eq!(unsafe { echo.as_bytes() }, message(checked[at] + at));
                    checked[at] += 1;
                }
            }
            if checked == [MESSAGES; 8] {
                break;
            }
        }
    }
}

#[test]
fn only_links_with_news_are_reported_and_the_oldest_first() {
    let mut board = board::<6>();
    let (descriptions, peers) = unsafe { board.connect_many::<3>() };
    let queue = share(&descriptions[0], 3, 48);
    let links = [0, 1, 2].map(|at| adopt(&queue, &descriptions[at], 10 + at).unwrap());
    assert_eq!(ready(&queue), [10, 11, 12].map(Ready::Link));
    for at in [2, 0, 2] {
        peers[at].try_send(b"news").unwrap();
        board.step();
    }
    // Another link's poll leaves the queue empty, and the news listed.
    assert_eq!(links[1].try_recv().err(), Some(Error::WouldBlock));
    assert_eq!(ready(&queue), [12, 10].map(Ready::Link));
    assert_eq!(ready(&queue), []);
    assert!(links[0].try_recv().is_ok());
}

#[test]
fn a_stray_waits_for_its_link_or_is_reported() {
    let mut board = board::<6>();
    let ([early, late, absent], peers) = unsafe { board.connect_many::<3>() };
    peers.iter().for_each(|peer| peer.try_send(b"first").unwrap());
    board.step();
    let queue = share(&early, 2, 32);
    let early = adopt(&queue, &early, 0).unwrap();
    assert!(early.try_recv().is_ok());
    let late = adopt(&queue, &late, 1).unwrap();
    assert!(late.try_recv().is_ok());
    let [Ready::Stray(stray), Ready::Link(0), Ready::Link(1)] = ready(&queue)[..] else { panic!() };
    assert!(stray.queue == absent.link.queue && matches!(stray.event, Event::Immediate(_)));
}

#[test]
fn strays_that_take_every_entry_only_delay_the_links() {
    let mut board = board::<8>();
    let (descriptions, peers) = unsafe { board.connect_many::<4>() };
    let queue = share(&descriptions[0], 1, 16);
    let link = adopt(&queue, &descriptions[0], 0).unwrap();
    for peer in peers.iter().rev() {
        (0..6).for_each(|_| peer.try_send(b"").unwrap());
        board.step();
    }
    assert_eq!(link.try_recv().err(), Some(Error::WouldBlock));
    let strays = ready(&queue).into_iter().filter(|it| matches!(it, Ready::Stray(_)));
    assert_eq!(strays.count(), 18);
    assert_eq!((0..9).filter(|_| link.try_recv().is_ok()).count(), 6);
}

#[test]
fn a_link_that_cannot_join_is_told_why_and_one_that_leaves_makes_room() {
    let (descriptions, _) = unsafe { board::<4>().connect_many::<2>() };
    let [first, second] = &descriptions;
    let elsewhere = hand_over(connect(MODES[0]).1.into_iter().next().unwrap());
    for (links, entries, error) in
        [(1, 32, JoinError::NoInbox), (2, 31, JoinError::NoEntries { spare: 15 })]
    {
        let queue = share(first, links, entries);
        assert_eq!(adopt(&queue, &elsewhere, 0).err(), Some(JoinError::OtherQueue));
        let link = adopt(&queue, first, 0).unwrap();
        assert_eq!(adopt(&queue, first, 1).err(), Some(JoinError::Duplicate));
        assert_eq!(adopt(&queue, second, 1).err(), Some(error));
        drop(link);
        let _link = adopt(&queue, second, 1).unwrap();
        assert_eq!(ready(&queue), [Ready::Link(1)]);
    }
    assert_eq!(share(first, 0, 0).join(1, 0, 0).err(), Some(JoinError::NoInbox));
}

#[test]
fn without_a_demultiplexer_a_stray_fails_the_link_that_meets_it() {
    for has_failed in [false, true] {
        let mut board = board::<4>();
        let ([first, second], peers) = unsafe { board.connect_many::<2>() };
        let link = unsafe { attach(&first, Software) }.unwrap();
        if has_failed {
            link.fail(Error::Disconnected);
        }
        for peer in &peers {
            peer.try_send(b"mine").unwrap();
            board.step();
        }
        assert_eq!(link.poll(), Err(Error::Stray { queue: second.link.queue }));
        assert!(link.try_recv().is_ok(), "what came before is still delivered");
    }
}

#[test]
fn and_so_it_does_a_handshake() {
    let mut board = board::<3>();
    let ([other], [peer]) = unsafe { board.connect_many::<1>() };
    peer.try_send(b"not yours").unwrap();
    board.step();
    let params = params(Notify::Imm);
    let qp = board.create_qp(other.queues.cq.number, &params);
    let memory = board.link_memory(qp.number, &params);
    let mut setup = unsafe {
        let qp = Mlx5QueuePair::attach(&qp, Software).unwrap();
        let cq = Cq::attach(&other.queues.cq, Software).unwrap();
        Setup::new(qp, cq, memory, &params, Role::Acceptor).unwrap()
    };
    assert_eq!(setup.poll(), Err(SetupError::Link(Error::Stray { queue: other.link.queue })));
}
