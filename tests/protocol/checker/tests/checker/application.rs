//! An application that may make any call its role allows, and remembers what it should get.
//!
//! Messages are not numbered, as the count would grow without bound. Each one's payload names
//! its place in the ring and its size instead, and the search keeps the bytes under way below one
//! lap. Together these fix the order.

use crate::config::{Bulk, Config, Role, Service, payload_len};
use crate::device::Fragment;
use crate::flaw::{Flaw, require};

const MAX_TRANSFERS: u32 = 2;
pub(crate) const NOTE: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Call {
    /// The connector's `Setup` takes the answering HELLO, which has held a receive so far.
    TakeHello,
    Send(u32),
    Commit(u32),
    Flush,
    Poll,
    Receive,
    /// Polls, and waits until the link says that it is readable.
    AwaitReadable,
    Release(usize),
    Start {
        bulk: Bulk,
        noted: bool,
    },
    Finish,
    Cancel(u32),
    /// The last value is marked, so that its loss shows.
    Publish {
        last: bool,
    },
    Probe,
    Shutdown,
    DeliverFin,
    Close,
}

impl Call {
    /// Whether this begins new work, which an application is free never to do.
    fn is_optional(self) -> bool {
        !matches!(
            self,
            Self::TakeHello
                | Self::Flush
                | Self::Poll
                | Self::Receive
                | Self::Release(_)
                | Self::Finish
                | Self::Close
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Record {
    pub(crate) offset: u32,
    pub(crate) size: u32,
    /// A transfer's note, or the last value.
    pub(crate) marked: bool,
}

impl Record {
    pub(crate) fn payload(self) -> Vec<u8> {
        let name =
            [2 + (self.offset / 8) as u8 + 128 * u8::from(self.marked), (self.size / 8) as u8];
        let mut payload = name.repeat(self.size as usize / 2);
        payload.truncate(payload_len(self.size) as usize);
        payload
    }

    /// The record that `payload` must be if it belongs at `offset`.
    pub(crate) fn recognise(offset: u32, payload: &[u8]) -> Result<Self, Flaw> {
        let marked = payload.first().is_some_and(|&byte| byte >= 128);
        let record = Self { offset, size: payload.len() as u32 + 9, marked };
        require(!payload.is_empty() && record.payload() == payload, Flaw::WrongMessage)?;
        Ok(record)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Application {
    pub(crate) awaits_hello: bool,
    pub(crate) blocked_in: Option<Call>,
    pub(crate) budget: Option<u32>,
    pub(crate) write_at: u32,
    pub(crate) read_at: u32,
    pub(crate) held: Vec<Record>,
    /// From the oldest held record to `read_at`.
    pub(crate) pinned: u32,
    /// Transfers started and not reported, and those of them that the device has carried out.
    pub(crate) transfers: u32,
    pub(crate) transfers_done: u32,
    /// One bit for each of them that was cancelled, from the oldest.
    pub(crate) cancelled: u32,
    /// Likewise for those that it may cancel. Withdrawing a note would move the records behind
    /// it, whose payloads name their place.
    pub(crate) cancellable: u32,
    /// The next fragment of the peer's transfer, and the notes that may now arrive.
    pub(crate) next_fragment: u32,
    pub(crate) notes_due: u32,
    /// It has published, or read, the last value.
    pub(crate) has_last_value: bool,
    pub(crate) probing: bool,
    pub(crate) shut_down: bool,
    /// It has been told that the peer's messages have ended.
    pub(crate) ended: bool,
    /// It has closed, and destroyed its queue pair.
    pub(crate) gone: bool,
}

impl Application {
    /// The calls that it may make now, each with whether it is optional.
    pub(crate) fn calls(&self, config: &Config, role: &Role, woken: bool) -> Vec<(Call, bool)> {
        if self.gone {
            return Vec::new();
        }
        if self.awaits_hello {
            return vec![(Call::TakeHello, false)];
        }
        // A timer probes, so that happens during a sleep too.
        let mut calls = Vec::from_iter((role.probes && !self.probing).then_some(Call::Probe));
        if let Some(call) = self.blocked_in {
            let retry = (woken || config.is_polled()).then_some((call, false));
            return calls.into_iter().map(|probe| (probe, true)).chain(retry).collect();
        }
        if !self.shut_down && self.budget != Some(0) {
            self.add_new_work(role, &mut calls);
        }
        if self.shut_down && role.service == Service::Messages {
            calls.push(Call::DeliverFin);
        }
        if config.sleeps && role.service == Service::Messages {
            calls.push(Call::AwaitReadable);
        }
        calls.push(Call::Flush);
        if role.service == Service::Writer {
            calls.push(Call::Poll);
        } else if self.held.len() < role.holds {
            calls.push(Call::Receive);
        }
        calls.extend((0..self.held.len()).map(Call::Release));
        calls.extend((self.transfers > 0).then_some(Call::Finish));
        calls.extend(
            (0..self.transfers).filter(|nth| self.cancellable >> nth & 1 == 1).map(Call::Cancel),
        );
        calls.extend(config.closes.then_some(if self.shut_down {
            Call::Close
        } else {
            Call::Shutdown
        }));
        calls.into_iter().map(|call| (call, call.is_optional())).collect()
    }

    fn add_new_work(&self, role: &Role, calls: &mut Vec<Call>) {
        if role.service == Service::Messages {
            calls.extend(role.sends.iter().copied().map(Call::Send));
            calls.extend(role.commits.iter().copied().map(Call::Commit));
        } else if role.service == Service::Writer && !self.has_last_value {
            calls.extend([false, true].map(|last| Call::Publish { last }));
        }
        for &bulk in role.transfers.iter().filter(|_| self.transfers < MAX_TRANSFERS) {
            calls.extend([false, true].map(|noted| Call::Start { bulk, noted }));
        }
    }

    pub(crate) fn next_record(&self, size: u32, marked: bool) -> Record {
        Record { offset: self.write_at, size, marked }
    }

    pub(crate) fn hold(&mut self, payload: &[u8], ring: u32) -> Result<Record, Flaw> {
        let record = Record::recognise(self.read_at, payload)?;
        require(!self.ended, Flaw::WrongMessage)?;
        self.notes_due =
            self.notes_due.checked_sub(record.marked.into()).ok_or(Flaw::TransferUnfinished)?;
        self.read_at = (self.read_at + record.size) % ring;
        self.pinned += record.size;
        self.held.push(record);
        Ok(record)
    }

    /// Returns the record, and the bytes that the sender may now use again.
    pub(crate) fn release(&mut self, index: usize, ring: u32) -> (Record, u32) {
        let oldest = self.held[0].offset;
        let record = self.held.remove(index);
        let freed =
            self.held.first().map_or(self.pinned, |next| (ring + next.offset - oldest) % ring);
        self.pinned -= freed;
        (record, freed)
    }

    /// The peer's device has reached this end's grant.
    pub(crate) fn serve(&mut self, fragment: Fragment) -> Result<(), Flaw> {
        require(fragment.index == self.next_fragment && !self.ended, Flaw::TransferUnfinished)?;
        self.next_fragment = if fragment.last { 0 } else { fragment.index + 1 };
        self.notes_due += u32::from(fragment.last && fragment.noted);
        Ok(())
    }
}
