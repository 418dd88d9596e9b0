//! A hub that echoes, for the scenarios that need one.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsFd;

use immring::{Channel, ChannelId, Config, Connecting, ErrorKind, Event, Hub, Result};

use crate::rig::{Rig, patient};
use crate::support::{PATIENCE, done, promptly, readable};

pub(crate) struct Server {
    pub(crate) hub: Hub,
    pub(crate) address: SocketAddr,
    /// How each channel or handshake has ended, in order.
    pub(crate) endings: Vec<Result<(), ErrorKind>>,
    pub(crate) most_channels: usize,
    backlogs: HashMap<ChannelId, VecDeque<Vec<u8>>>,
}

impl Server {
    pub(crate) fn new(rig: &Rig, config: &Config) -> Self {
        let mut hub = Hub::new(config).unwrap();
        let address = hub.listen(rig.any_port()).unwrap();
        Self { hub, address, endings: Vec::new(), most_channels: 0, backlogs: HashMap::new() }
    }

    /// Serves until `count` channels or handshakes have ended in all.
    pub(crate) fn serve_until(&mut self, count: usize) {
        while self.endings.len() < count {
            let event = promptly(|| self.hub.wait(Some(PATIENCE))).unwrap();
            self.handle(event);
        }
    }

    /// Serves and connects on this thread. The hub has not read from the new channel yet.
    pub(crate) fn connect(&mut self, config: &Config) -> (Channel, ChannelId) {
        let mut connecting = Connecting::start(self.address, config).unwrap();
        let (mut client, mut accepted) = (None, None);
        loop {
            client = client.or_else(|| done(connecting.try_finish()));
            while let Some(event) = done(self.hub.try_wait()) {
                if let Event::Opened(id) = event {
                    accepted = Some(id);
                }
                self.handle(event);
            }
            let awaited = match (client.is_some(), accepted) {
                (true, Some(id)) => return (patient(client.unwrap()), id),
                (true, None) => vec![self.hub.as_fd()],
                (false, _) => vec![self.hub.as_fd(), connecting.as_fd()],
            };
            assert!(readable(&awaited, PATIENCE), "the handshake is stuck");
        }
    }

    pub(crate) fn handle(&mut self, event: Event) {
        match event {
            Event::Opened(_) => self.most_channels = self.most_channels.max(self.hub.len()),
            Event::Ready(id) => {
                match echo(self.hub.get(id).unwrap(), self.backlogs.entry(id).or_default()) {
                    Err(error) if error.would_block() => {}
                    ending => {
                        assert!(self.hub.remove(id));
                        self.backlogs.remove(&id);
                        self.endings.push(ending.map_err(|error| error.kind()));
                    }
                }
            }
            Event::AcceptFailed(error) => self.endings.push(Err(error.kind())),
            other => panic!("{other:?}"),
        }
    }
}

fn echo(channel: &Channel, backlog: &mut VecDeque<Vec<u8>>) -> Result<()> {
    loop {
        while let Some(message) = backlog.front() {
            channel.try_send(message)?;
            backlog.pop_front();
        }
        match channel.try_recv()? {
            Some(message) => backlog.push_back(message.to_vec()),
            None => return channel.try_close(),
        }
    }
}
