//! What a host does for code that has taken its channels over: wake-ups, memory, and stopping.

use std::os::fd::AsFd;
use std::time::Duration;
use std::{env, ptr, thread};

use immring::transfer::Rights;
use immring::{Bootstrap, Channel, Config, ErrorKind, Event, Handover, Hub, Listener};
use immring_core::buffers::{Buffer, BufferedLink};
use immring_core::demux::{Entry, Inbox, Ready, Shareable, SharedQueue};
use immring_core::handover::Description;
use immring_core::provider::{Fault, QueuePair};
use immring_core::transfer::{Bulk, Operation, Transfers};
use immring_core::{Error, Link};
use immring_mlx5::Platform;
use immring_mlx5_board::software_barriers;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::any_device::setting;

const PATIENCE: Duration = Duration::from_secs(30);

/// Asks the host for all that takes a system call or a lock.
#[derive(Clone, Copy)]
struct Host<'h>(&'h Handover);

unsafe impl Platform for Host<'_> {
    software_barriers!();

    fn stop(&mut self, _: u32) -> Result<(), Fault> {
        self.0.stop().map_err(|_| Fault::Stop(-1))
    }
}

impl immring_rxe::Doorbell for Host<'_> {
    fn ring(&mut self) -> Result<(), i32> {
        unsafe { self.0.ring_doorbell(ptr::null_mut(), 0) }.map_err(|_| -1)
    }

    fn stop(&mut self) -> Result<(), i32> {
        self.0.stop().map_err(|_| -1)
    }
}

impl immring_rxe::Alarm for Host<'_> {
    fn arm(&mut self) -> Result<(), i32> {
        self.0.arm().map_err(|_| -1)
    }
}

fn on_mlx5(it: &Handover) -> immring_mlx5::Mlx5Link<Host<'_>> {
    let description = Description::from_bytes(it.description()).unwrap();
    unsafe { immring_mlx5::attach(&description, Host(it)) }.unwrap()
}

fn on_rxe(
    it: &Handover,
) -> Link<immring_rxe::QueuePair<Host<'_>>, immring_rxe::CompletionQueue<Host<'_>>> {
    let description = Description::from_bytes(it.description()).unwrap();
    unsafe { immring_rxe::attach(&description, Host(it), Host(it)) }.unwrap()
}

/// Evaluates `$body` with the provider's `$attach`, or checks that another provider has refused.
macro_rules! taken_over {
    ($attempt:expr, |$handover:ident, $attach:ident| $body:expr) => {
        match ($attempt, setting("IMMRING_TEST_DEVICE").get(..3)) {
            (Ok($handover), Some("mlx")) => {
                let $attach = on_mlx5;
                $body
            }
            (Ok($handover), Some("rxe")) => {
                let $attach = on_rxe;
                $body
            }
            (refused, device) => {
                assert!(!matches!(device, Some("mlx" | "rxe")), "{refused:?}");
                assert_eq!(refused.unwrap_err().error.kind(), ErrorKind::Unsupported);
            }
        }
    };
}

fn config() -> Config {
    let is_tcp = env::var("IMMRING_TEST_BOOTSTRAP").is_ok_and(|it| it == "tcp");
    let bootstrap = if is_tcp { Bootstrap::Tcp } else { Bootstrap::Cm };
    Config::new().device(setting("IMMRING_TEST_DEVICE")).bootstrap(bootstrap).ring_size(4096)
}

fn any_port() -> std::net::SocketAddr {
    (setting("IMMRING_TEST_ADDR").parse::<std::net::IpAddr>().unwrap(), 0).into()
}

fn pair() -> (Channel, Channel) {
    let listener = Listener::bind(any_port(), &config()).unwrap();
    let address = listener.local_addr();
    let peer = thread::spawn(move || Channel::connect(address, &config()).unwrap());
    (listener.accept().unwrap(), peer.join().unwrap())
}

fn is_readable(fd: &impl AsFd, within: Duration) -> bool {
    let timeout = Timespec::try_from(within).unwrap();
    poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Repeats `attempt` by the documented rule.
fn block<Q: QueuePair, C: Shareable, T: Bulk, R>(
    handover: &Handover,
    link: &Link<Q, C, T>,
    mut attempt: impl FnMut() -> Result<R, Error>,
) -> Result<R, Error> {
    loop {
        link.arm().unwrap();
        match attempt() {
            Err(Error::WouldBlock) => wake(handover, link),
            result => return result,
        }
    }
}

fn wake<Q: QueuePair, C: Shareable, T: Bulk>(handover: &Handover, link: &Link<Q, C, T>) {
    assert!(is_readable(handover, PATIENCE), "no wake-up");
    (0..handover.take_events().unwrap()).for_each(|_| link.event_received());
    if handover.is_disconnected() {
        link.fail(Error::Disconnected);
    }
}

#[test]
#[ignore = "needs an RDMA device: run `cargo xtask test`"]
fn the_descriptor_wakes_for_every_message_and_for_a_disconnection() {
    fn run<Q: QueuePair, C: Shareable>(handover: &Handover, link: Link<Q, C>, peer: Channel) {
        assert!(block(handover, &link, || link.try_recv()).is_ok());
        for number in 0..100_u8 {
            link.poll().and(link.arm()).unwrap();
            peer.send(&[number]).unwrap();
            wake(handover, &link);
            let message = block(handover, &link, || link.try_recv()).unwrap().unwrap();
            assert_eq!(unsafe { message.as_bytes() }, [number]);
        }
        drop(peer);
        let end = block(handover, &link, || link.try_recv().map(|it| it.is_some()));
        assert!(matches!(end, Ok(false) | Err(Error::Disconnected | Error::Device(_))), "{end:?}");
        while !handover.is_disconnected() {
            wake(handover, &link);
        }
        let is_quiet = |_| {
            handover.take_events().unwrap();
            !is_readable(handover, Duration::from_millis(20))
        };
        assert!((0..5).any(is_quiet), "the descriptor stays readable");
    }

    // The host has armed, and leaves the event unread.
    let (channel, peer) = pair();
    channel.arm(immring::Interest::READABLE).unwrap();
    peer.send(b"early").unwrap();
    assert!(is_readable(&channel, PATIENCE));
    taken_over!(channel.hand_over(), |handover, attach| run(&handover, attach(&handover), peer));
}

#[test]
#[ignore = "needs an RDMA device: run `cargo xtask test`"]
fn transfers_use_memory_that_the_host_registers_and_end_by_its_stop() {
    fn run<Q: QueuePair, C: Shareable>(handover: &Handover, link: Link<Q, C>, peer: &Channel) {
        static mut MEMORY: [u8; 128] = [0; _];
        let mut memory = ptr::NonNull::new(&raw mut MEMORY).unwrap();
        let region = unsafe { handover.domain().register_raw(memory, ()) }.unwrap();
        let slice = region.slice(64..).unwrap();
        let (addr, key) = slice.device_address();
        let buffer = unsafe { Buffer::new(&mut memory.as_mut()[64..], addr, key) };

        let shared = peer.shared_buffer(64).unwrap();
        let grant = shared.grant(.., Rights::READ).unwrap();
        grant.copy_from(0, &[7; 64]);
        let mut link = BufferedLink::<_, _, 1>::new(link, Transfers::default());
        link.try_start(Operation::Read, buffer, 0..64, grant.token(), None).unwrap();
        let has_finished = || link.has_finished().then_some(()).ok_or(Error::WouldBlock);
        block(handover, &link, || link.poll().and_then(|()| has_finished())).unwrap();
        let finished = link.try_finish().unwrap().unwrap();
        assert_eq!((finished.outcome, &*finished.buffer), (Ok(()), &[7; 64][..]));

        let token = grant.token();
        grant.revoke().unwrap();
        link.try_start(Operation::Read, finished.buffer, 0..64, token, None).unwrap();
        let failure = block(handover, &link, || link.poll().and(Err::<(), _>(Error::WouldBlock)));
        assert_eq!(link.try_finish().unwrap().unwrap().outcome, failure);
    }

    let (channel, peer) = pair();
    taken_over!(channel.hand_over(), |it, attach| run(&it, attach(&it), &peer));
}

#[test]
#[ignore = "needs an RDMA device: run `cargo xtask test`"]
fn a_hub_goes_over_with_all_its_channels_on_one_queue() {
    fn run<'h, Q: QueuePair, C: Shareable>(
        hub: &'h immring::HubHandover,
        attach: fn(&'h Handover) -> Link<Q, C>,
        mut peers: Vec<Channel>,
    ) {
        let (_, _, cq) = attach(hub.channels().next().unwrap().1).hand_over().ok().unwrap();
        let (mut inboxes, mut entries) = ([Inbox::EMPTY; 3], [Entry::EMPTY; 48]);
        let queue = SharedQueue::new(cq, &mut inboxes, &mut entries);
        let adopt = |(tag, (_, it))| unsafe { queue.adopt(attach(it), tag) }.unwrap();
        let links: Vec<_> = hub.channels().enumerate().map(adopt).collect();
        let wake = || {
            assert!(is_readable(hub, PATIENCE), "no wake-up");
            (0..hub.take_events().unwrap()).for_each(|_| queue.event_received());
        };
        let echo = |mut left: usize| {
            while left > 0 {
                queue.arm().unwrap();
                while let Some(ready) = queue.next_ready() {
                    let Ready::Link(tag) = ready else { panic!("{ready:?}") };
                    while let Ok(Some(message)) = links[tag].try_recv() {
                        links[tag].try_send(unsafe { message.as_bytes() }).unwrap();
                        left -= 1;
                    }
                }
                if left > 0 {
                    wake();
                }
            }
        };
        for round in 1..=20 {
            echo(peers.len());
            for (peer, number) in peers.iter().zip(0..) {
                assert_eq!(peer.recv().unwrap().unwrap().to_vec(), [round - 1, number]);
                peer.send(&[round, number]).unwrap();
            }
        }
        peers.pop();
        while !hub.channels().any(|(_, it)| it.is_disconnected()) {
            wake();
        }
    }

    let mut hub = Hub::new(&config()).unwrap();
    let address = hub.listen(any_port()).unwrap();
    let connect = move |number| {
        let peer = Channel::connect(address, &config()).unwrap();
        peer.send(&[0, number]).map(|()| peer).unwrap()
    };
    let peers = thread::spawn(move || (0..3).map(connect).collect::<Vec<_>>());
    let mut opened = 0;
    while opened < 3 {
        opened += usize::from(matches!(hub.wait(Some(PATIENCE)).unwrap(), Event::Opened(_)));
    }
    let peers = peers.join().unwrap();
    let refusal = hub.hand_over().unwrap_err();
    assert_eq!(refusal.error.kind(), ErrorKind::Refused);
    let mut hub = *refusal.hub;
    hub.stop_listening();
    taken_over!(hub.hand_over(), |handover, attach| run(&handover, attach, peers));
}
