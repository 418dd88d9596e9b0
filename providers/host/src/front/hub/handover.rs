//! Giving all of a hub's channels to firmware or to C code, on their one completion queue.

use std::cell::RefCell;
use std::sync::Arc;
use std::{fmt, mem};

use super::{ChannelId, Hub, Stage, descriptor, opened};
use crate::connection::Connection;
use crate::reactor::{Deadline, Next, Owner, Reactor, Sources};
use crate::{Error, ErrorKind, Handover, Result};

/// The connections of a hub whose data path other code has taken over, from [`Hub::hand_over`].
///
/// That code puts them all on one [`SharedQueue`](immring_core::demux::SharedQueue). It must have
/// finished before this is dropped.
pub struct HubHandover {
    // They share the hub's queue, so they are lent out and never given away.
    channels: Vec<(ChannelId, Handover)>,
    hub: RefCell<Hub>,
    reactor: Arc<Reactor>,
}

/// A hub that could not be handed over, and goes on as before.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct HubNotHandedOver {
    /// Why not.
    pub error: Error,
    /// The hub.
    pub hub: Box<Hub>,
}

impl From<HubNotHandedOver> for Error {
    fn from(refusal: HubNotHandedOver) -> Self {
        refusal.error
    }
}

impl Hub {
    /// Does for every channel at once what [`Channel::hand_over`](crate::Channel::hand_over) does
    /// for one.
    ///
    /// # Errors
    ///
    /// Those of any channel. [`ErrorKind::WouldBlock`] while one is connecting, or an event other
    /// than `Ready` has not been taken. [`ErrorKind::Refused`] until the hub has
    /// [stopped listening](Self::stop_listening), and [`ErrorKind::Unsupported`] unless it has
    /// [one queue](Self::completion_queues).
    pub fn hand_over(mut self) -> Result<HubHandover, HubNotHandedOver> {
        match self.describe() {
            Ok(descriptions) => {
                let channels = mem::take(&mut self.entries).into_iter().zip(descriptions);
                let channels = channels.filter_map(|((index, entry), description)| {
                    let Stage::Open(channel) = entry.stage else { return None };
                    let id = ChannelId { serial: entry.serial, index };
                    Some((id, Handover::new(*channel, description)))
                });
                let reactor = self.pool.reactor.clone();
                Ok(HubHandover { channels: channels.collect(), hub: self.into(), reactor })
            }
            Err(error) => {
                let open = self.entries.iter().filter_map(|(at, _)| opened(&self.entries, at));
                open.for_each(|(id, _)| self.requeue(id));
                let error = error.during("hand the hub over");
                Err(HubNotHandedOver { error, hub: Box::new(self) })
            }
        }
    }

    fn describe(&self) -> Result<Vec<Vec<u8>>> {
        self.generation.check()?;
        if !self.listeners.is_empty() {
            return Err(Error::new(ErrorKind::Refused, "it is listening: stop that first"));
        }
        let connection = |index| opened(&self.entries, index).map(|(_, connection)| connection);
        let all: Option<Vec<&Connection>> =
            self.entries.iter().map(|it| connection(it.0)).collect();
        let all = all.filter(|_| self.news.is_empty()).ok_or(Error::WOULD_BLOCK)?;
        if self.completion_queues() != 1 {
            let reason = "that takes channels which share one completion queue, on mlx5 or rxe";
            return Err(Error::new(ErrorKind::Unsupported, reason));
        }
        // What lies in an inbox could not go along. This ends, since nothing is being read.
        all.iter().for_each(|connection| _ = connection.poll());
        while let Next::Ready(index) | Next::Neglected(index) = self.pool.next_ready() {
            connection(index).map(Connection::poll);
        }
        all.iter().try_for_each(|connection| connection.describe_link().map(drop))?;
        all.into_iter().map(Connection::describe).collect()
    }
}

impl HubHandover {
    /// Each channel's description and services. They all have the hub's descriptor.
    pub fn channels(&self) -> impl ExactSizeIterator<Item = (ChannelId, &Handover)> {
        self.channels.iter().map(|(id, handover)| (*id, handover))
    }

    /// [`Handover::take_events`] for all of the channels, which is to be used in place of theirs.
    /// The events are to be [counted](immring_core::demux::SharedQueue::event_received) once.
    ///
    /// # Errors
    ///
    /// If the events cannot be read.
    pub fn take_events(&self) -> Result<u32> {
        let (Hub { pool, generation, .. }, mut owners) = (&mut *self.hub.borrow_mut(), Vec::new());
        generation.check()?;
        pool.reactor.take_events::<64>(Deadline::Now, Sources::empty(), |it, _| owners.push(it))?;
        for owner in owners {
            match owner {
                Owner::Device(index) => pool.take_device_events(index)?,
                Owner::Channel(index) => {
                    // Asking takes the news off the descriptor, and the answer stays.
                    let found = self.channels.binary_search_by_key(&index, |(id, _)| id.index);
                    _ = found.map(|at| self.channels[at].1.is_disconnected());
                }
                _ => {}
            }
        }
        self.channels.first().map_or(Ok(0), |(_, handover)| handover.take_events())
    }
}

descriptor! {
    /// See [`HubHandover::take_events`].
    HubHandover, |handover| handover.reactor
}

impl fmt::Debug for HubHandover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.channels()).finish()
    }
}
