//! Makes one call on the real link, and judges what it returns.

use std::array;
use std::sync::LazyLock;

use super::port::{FRAGMENT, NOTED_KEY, Port, PortLink, SILENT_KEY};
use super::subject::provider::{Access, Atomic, Remote};
use super::subject::transfer::{Direction, Operation, Page, Token, Transfer};
use super::subject::{Error, Message, latest};
use crate::application::{Application, Call, NOTE, Record};
use crate::config::{Bulk, Config, Service, payload_len};
use crate::device::BLANK;
use crate::flaw::{Flaw, require};

/// Their keys differ, so they do not merge.
static PAGES: LazyLock<[Page; 8]> = LazyLock::new(|| {
    array::from_fn(|nth| {
        let offset = nth as u64 * u64::from(FRAGMENT);
        Page { local_addr: offset, offset, len: FRAGMENT, local_key: nth as u32 }
    })
});

pub(super) type Writer = latest::Writer<Vec<u8>>;

pub(super) fn new_writer(config: &Config) -> Writer {
    let is_latest = config.ends[0].service == Service::Writer;
    Writer::new(vec![0; if is_latest { config.largest_record() as usize } else { 0 }])
}

pub(super) struct Caller<'a, 'port> {
    pub(super) config: &'a Config,
    pub(super) port: &'port Port,
    pub(super) link: &'a PortLink<'port>,
    pub(super) blanked: bool,
    pub(super) application: Application,
    pub(super) writer: Writer,
    /// Ring bytes committed, and ring bytes released.
    pub(super) moved: [u16; 2],
}

/// Why a call did not succeed.
enum Stop {
    Link(Error),
    Flaw(Flaw),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}

impl From<Flaw> for Stop {
    fn from(flaw: Flaw) -> Self {
        Self::Flaw(flaw)
    }
}

impl Caller<'_, '_> {
    /// Returns whether the call succeeded.
    pub(super) fn make(&mut self, call: Call) -> Result<bool, Flaw> {
        let link = self.link;
        let (signs_of_life, sent) = (link.signs_of_life(), link.stats().messages_sent);
        let result = self.dispatch(call);
        require(self.port.was_used_properly(), Flaw::DeviceMisused)?;
        self.application.probing &= link.signs_of_life() == signs_of_life;
        if self.port.role.service == Service::Writer {
            (sent..link.stats().messages_sent)
                .for_each(|_| self.commit(self.config.largest_record()));
            if !self.writer.is_pending() {
                self.writer = new_writer(self.config);
            }
        }
        if call != Call::Probe {
            self.application.blocked_in = None;
        }
        match result {
            Ok(()) => Ok(true),
            Err(Stop::Link(Error::WouldBlock)) => {
                // A completion left behind would wake nobody.
                require(self.port.device.borrow().completions.is_empty(), Flaw::CallFailed)?;
                require(!self.looks_ready(call), Flaw::CallFailed)?;
                self.application.blocked_in = self.config.sleeps.then_some(call);
                Ok(false)
            }
            Err(Stop::Link(Error::Unread)) => Ok(false),
            Err(Stop::Link(Error::Protocol(_))) => Err(Flaw::ProtocolError),
            Err(Stop::Link(Error::Device(_))) => Err(Flaw::Stranded),
            Err(Stop::Link(_)) => Err(Flaw::CallFailed),
            Err(Stop::Flaw(flaw)) => Err(flaw),
        }
    }

    fn looks_ready(&self, call: Call) -> bool {
        match call {
            Call::Send(size) => self.link.is_writable(payload_len(size) as usize),
            Call::Receive => self.link.is_readable(),
            Call::Finish => self.link.has_finished(),
            _ => false,
        }
    }

    fn dispatch(&mut self, call: Call) -> Result<(), Stop> {
        let (link, application) = (self.link, &mut self.application);
        match (call, self.port.role.service) {
            (Call::TakeHello, _) => {
                application.awaits_hello = false;
                self.port.device.borrow_mut().receives += 1;
            }
            (Call::Send(size), _) => {
                link.try_send(&application.next_record(size, false).payload())?;
                self.commit(size);
                self.spend_budget();
            }
            (Call::Commit(size), _) => {
                let payload = application.next_record(size, false).payload();
                let mut slot = link.try_reserve(payload.len())?;
                slot.copy_from_slice(&payload);
                slot.commit();
                self.commit(size);
                self.spend_budget();
            }
            (Call::Flush, Service::Writer) => self.writer.try_flush(link)?,
            (Call::Flush, _) => link.try_flush()?,
            (Call::Poll, _) => link.poll()?,
            (Call::AwaitReadable, _) => {
                link.poll()?;
                link.is_readable().then_some(()).ok_or(Error::WouldBlock)?;
            }
            (Call::Receive | Call::Close, Service::Reader) => self.read_latest(call)?,
            (Call::Receive, _) => self.receive()?,
            (Call::Release(index), _) => self.release(index)?,
            (Call::Start { bulk, noted }, _) => self.start(bulk, noted)?,
            (Call::Finish, _) => {
                let outcome = link.try_finish()?.ok_or(Flaw::CallFailed)?;
                if application.cancelled & 1 == 1 {
                    require(outcome == Err(Error::Cancelled), Flaw::CallFailed)?;
                } else {
                    outcome?;
                    require(application.transfers_done > 0, Flaw::TransferUnfinished)?;
                    application.transfers_done -= 1;
                }
                application.transfers -= 1;
                application.cancelled >>= 1;
                application.cancellable >>= 1;
            }
            (Call::Cancel(nth), _) => {
                application.cancelled |= u32::from(link.cancel(nth as usize)) << nth;
            }
            (Call::Publish { last }, _) => {
                let value = application.next_record(self.config.largest_record(), last).payload();
                match self.writer.publish(link, &value) {
                    Ok(()) => application.has_last_value = last,
                    Err(Error::Shutdown) => application.shut_down = true,
                    Err(Error::WouldBlock) => return Err(Flaw::CallFailed.into()),
                    Err(error) => return Err(error.into()),
                }
            }
            (Call::Probe, _) => {
                application.probing = !self.port.device.borrow().disconnected;
                link.probe();
            }
            (Call::Shutdown, service) => {
                application.shut_down = true;
                // The ends of a latest-value channel have only `try_close`.
                if service == Service::Messages {
                    link.shutdown()?;
                }
            }
            (Call::DeliverFin, _) => {
                link.try_shutdown()?;
                let (device, private) = (self.port.device.borrow(), self.port.private.read());
                require(!device.holds_data_or_fin(&private), Flaw::Lost)?;
            }
            (Call::Close, Service::Writer) => {
                self.writer.try_close(link)?;
                application.gone = true;
            }
            (Call::Close, Service::Messages) => {
                link.try_close()?;
                application.gone = true;
            }
        }
        Ok(())
    }

    fn commit(&mut self, size: u32) {
        self.application.write_at = (self.application.write_at + size) % self.config.ring;
        self.moved[0] += size as u16;
    }

    fn spend_budget(&mut self) {
        self.application.budget = self.application.budget.map(|left| left - 1);
    }

    fn receive(&mut self) -> Result<(), Stop> {
        match self.link.try_recv()? {
            None => self.application.ended = true,
            Some(message) => {
                self.application.hold(&contents(&message), self.config.ring)?;
                std::mem::forget(message);
            }
        }
        Ok(())
    }

    fn release(&mut self, index: usize) -> Result<(), Flaw> {
        let (record, freed) = self.application.release(index, self.config.ring);
        let (start, len) = (record.offset as usize + 8, payload_len(record.size));
        let payload = self.port.exposed.at(start..start + len as usize);
        // SAFETY: `receive` forgot this message, whose payload named this place.
        let message = unsafe { self.link.restore_message(payload, len) };
        require(contents(&message) == record.payload(), Flaw::Overwritten)?;
        drop(message);
        self.blank(record.offset, record.size);
        self.moved[1] = freed as u16;
        Ok(())
    }

    fn blank(&self, offset: u32, size: u32) {
        if self.blanked {
            self.port.exposed.fill(offset as usize..(offset + size) as usize, BLANK);
        }
    }

    fn start(&mut self, bulk: Bulk, noted: bool) -> Result<(), Stop> {
        let (operation, fragments) = match bulk {
            Bulk::Write | Bulk::Pages => (Operation::Write, self.port.role.fragments),
            Bulk::Read => (Operation::Read, self.port.role.fragments),
            Bulk::Atomic => (Operation::Atomic(Atomic::FetchAdd(1)), 1),
        };
        let len = u64::from(fragments * FRAGMENT);
        let grant = Remote { addr: 0, key: if noted { NOTED_KEY } else { SILENT_KEY } };
        let token = Token::new(grant, len, Access::all());
        let transfer = Transfer { operation, local_addr: 0, local_key: 0, len, token, offset: 0 };
        let note = noted.then(|| self.application.next_record(NOTE, true).payload());
        // SAFETY: the device moves no bytes for a transfer, and the list is static.
        unsafe {
            if bulk == Bulk::Pages {
                let pages = &PAGES[..fragments as usize];
                self.link.try_start_pages(Direction::Write, &token, pages, note.as_deref())
            } else {
                self.link.try_start(&transfer, note.as_deref())
            }
        }?;
        let cancellable = self.port.role.cancels && !noted;
        self.application.cancellable |= u32::from(cancellable) << self.application.transfers;
        self.application.transfers += 1;
        self.commit(if noted { NOTE } else { 0 });
        self.spend_budget();
        Ok(())
    }

    /// Refreshes or closes. Either may pass over values, and must then hold the newest.
    fn read_latest(&mut self, call: Call) -> Result<(), Stop> {
        let (link, size) = (self.link, self.config.largest_record());
        let mut reader = latest::Reader::new(vec![0; size as usize]);
        let before = link.stats().messages_received;
        let result = match call {
            Call::Close => reader.try_close(link).map(|()| self.application.gone = true),
            _ => reader.try_refresh(link).map(|new| self.application.ended = !new),
        };
        let mut newest = None;
        for _ in before..link.stats().messages_received {
            let offset = *newest.insert(self.application.read_at);
            self.blank(offset, size);
            self.application.read_at = (offset + size) % self.config.ring;
            self.moved[1] += size as u16;
        }
        if let Some(offset) = newest {
            let value = Record::recognise(offset, reader.value().unwrap_or_default())?;
            let is_behind = link.is_readable() && !link.peer_has_shut_down();
            require(!self.application.has_last_value && !is_behind, Flaw::WrongMessage)?;
            self.application.has_last_value = value.marked;
        }
        self.application.shut_down |= result.is_ok() && link.peer_has_shut_down();
        Ok(result?)
    }
}

fn contents(message: &Message<'_>) -> Vec<u8> {
    let mut bytes = vec![0; message.len()];
    message.copy_to(0, &mut bytes);
    bytes
}
