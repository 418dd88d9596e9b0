//! Many channels on one thread.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Instant;

use immring::{Channel, Config, ErrorKind, Event, Hub, Listener, Result};
use mio::unix::SourceFd;

use crate::census::assert_leaves_nothing;
use crate::rig::Rig;
use crate::server::Server;
use crate::support::*;

on_devices!(
    one_thread_echoes_for_many_channels,
    a_peer_that_stops_reading_delays_no_other,
    a_hub_runs_inside_another_event_loop,
    ids_requeueing_and_timeouts,
    a_refused_connection_is_reported_and_gone,
);

on_rdma_devices!(a_second_queue_is_opened_when_one_is_full);

in_guest!(a_thousand_channels_leave_nothing);

/// More than a ring and its receives hold, so every channel needs its returns.
const BURST: usize = 12;

struct Client {
    seed: usize,
    sent: usize,
    echoed: usize,
}

impl Client {
    fn advance(&mut self, channel: &Channel) -> Result<()> {
        let message = |n| pattern(self.seed * BURST + n, [8, 900][n % 2]);
        while self.echoed < BURST {
            while self.sent < BURST && done(channel.try_send(&message(self.sent))).is_some() {
                self.sent += 1;
            }
            assert_eq!(channel.try_recv()?.unwrap().to_vec(), message(self.echoed));
            self.echoed += 1;
        }
        channel.try_close()
    }
}

/// Opens all the channels first, and then bursts on all of them at once.
fn crowd(address: SocketAddr, config: &Config, count: usize) {
    let (mut hub, mut clients) = (Hub::new(config).unwrap(), HashMap::new());
    let start = Instant::now();
    while clients.len() < count {
        while hub.len() < count.min(clients.len() + 16) {
            hub.connect(address).unwrap();
        }
        match hub.wait(Some(PATIENCE)).unwrap() {
            Event::Opened(id) => {
                _ = clients.insert(id, Client { seed: clients.len(), sent: 0, echoed: 0 })
            }
            Event::Ready(_) => {}
            other => panic!("{other:?}"),
        }
    }
    println!("{count} channels open after {:?}", start.elapsed());
    clients.keys().for_each(|&id| hub.requeue(id));
    while !hub.is_empty() {
        let Event::Ready(id) = promptly(|| hub.wait(Some(PATIENCE))).unwrap() else { panic!() };
        if done(clients.get_mut(&id).unwrap().advance(hub.get(id).unwrap())).is_some() {
            hub.remove(id);
        }
    }
}

fn serve_a_crowd(rig: &Rig, config: &Config, count: usize) {
    let mut server = Server::new(rig, config);
    let address = server.address;
    both(|| server.serve_until(count), || crowd(address, config, count));
    assert_eq!(server.endings, vec![Ok(()); count]);
    assert_eq!(server.most_channels, count);
    assert!(server.hub.is_empty());
}

fn one_thread_echoes_for_many_channels(rig: &Rig) {
    serve_a_crowd(rig, &rig.sleepy(), 8);
}

fn crowd_leaves_nothing(rig: &Rig, count: usize) {
    let limit = libc::rlimit { rlim_cur: 20_000, rlim_max: 20_000 };
    // SAFETY: the call only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    // The connection manager opens the device at first use, and keeps it.
    drop(rig.pair(&rig.small()));
    assert_leaves_nothing(|| serve_a_crowd(rig, &rig.small().peer_timeout(Some(PATIENCE)), count));
}

fn a_thousand_channels_leave_nothing(rig: &Rig) {
    crowd_leaves_nothing(rig, 1000);
}

fn a_second_queue_is_opened_when_one_is_full(rig: &Rig) {
    // Two such channels fit in 32,767 entries, and three do not.
    let mut server = Server::new(rig, &rig.sleepy().receives(12_000));
    let mut clients = Vec::new();
    for queues in [1, 1, 2] {
        clients.push(server.connect(&rig.sleepy()));
        assert_eq!(server.hub.completion_queues(), queues);
    }
    // Those that leave give their entries back.
    for (_, id) in clients.drain(..2) {
        server.hub.remove(id);
    }
    clients.extend([(); 2].map(|()| server.connect(&rig.sleepy())));
    assert_eq!(server.hub.completion_queues(), 2);
    both(
        || server.serve_until(3),
        || clients.into_iter().for_each(|(client, _)| echo_and_close(client)),
    );
    assert_eq!(server.endings, [Ok(()); 3]);
}

pub(crate) fn echo_and_close(client: Channel) {
    for n in 0..20 {
        client.send(&nth(n)).unwrap();
        assert_eq!(promptly(|| next(&client)), nth(n));
    }
    client.close().unwrap();
}

fn a_peer_that_stops_reading_delays_no_other(rig: &Rig) {
    let mut server = Server::new(rig, &rig.sleepy());
    let [(stalled, _), (brisk, _)] = [(); 2].map(|()| server.connect(&rig.sleepy()));
    let clients = move || {
        let sent = fill(&stalled);
        echo_and_close(brisk);
        (0..sent).for_each(|n| assert_eq!(next(&stalled), nth(n)));
        stalled.close().unwrap();
    };
    both(|| server.serve_until(2), clients);
    assert_eq!(server.endings, [Ok(()); 2]);
}

fn a_hub_runs_inside_another_event_loop(rig: &Rig) {
    let mut server = Server::new(rig, &rig.sleepy());
    let (mut poll, mut events) = (mio::Poll::new().unwrap(), mio::Events::with_capacity(1));
    let source = &mut SourceFd(&server.hub.as_raw_fd());
    poll.registry().register(source, mio::Token(0), mio::Interest::READABLE).unwrap();
    let address = server.address;
    let serve = || {
        while server.endings.is_empty() {
            match done(server.hub.try_wait()) {
                Some(event) => server.handle(event),
                None => promptly(|| poll.poll(&mut events, Some(PATIENCE))).unwrap(),
            }
        }
    };
    both(serve, || echo_and_close(Channel::connect(address, &rig.sleepy()).unwrap()));
    assert_eq!(server.endings, [Ok(())]);
}

fn ids_requeueing_and_timeouts(rig: &Rig) {
    let mut server = Server::new(rig, &rig.sleepy());
    let (first, gone) = server.connect(&rig.sleepy());
    assert!(server.hub.remove(gone));
    assert_eq!(kind(first.recv()), ErrorKind::Disconnected);
    let (_second, id) = server.connect(&rig.sleepy());
    let hub = &mut server.hub;
    assert!(id != gone && hub.get(gone).is_none() && !hub.remove(gone));
    assert_eq!(kind(hub.get(id).unwrap().recv()), ErrorKind::WouldBlock);
    assert_eq!(eventually(|| hub.wait(Some(MOMENT)).err()).kind(), ErrorKind::TimedOut);
    hub.requeue(gone);
    hub.requeue(id);
    assert!(matches!(hub.try_wait(), Ok(Event::Ready(ready)) if ready == id));
}

fn a_refused_connection_is_reported_and_gone(rig: &Rig) {
    let address = Listener::bind(rig.any_port(), &rig.small()).unwrap().local_addr();
    let mut hub = Hub::new(&rig.small()).unwrap();
    let id = hub.connect(address).unwrap();
    assert!(hub.get(id).is_none());
    let event = hub.wait(Some(PATIENCE)).unwrap();
    let Event::ConnectFailed(failed, error) = event else { panic!("{event:?}") };
    assert_eq!((failed, error.kind()), (id, ErrorKind::ConnectionRefused));
    assert!(hub.is_empty());
}
