//! Starting transfers, and getting each outcome to whoever awaits it.

use std::collections::VecDeque;

use immring_core::transfer::Direction;

use super::request::{Lent, Request};
use super::{Domain, Finished, Refusal, Transfer, TransferId};
use crate::connection::{Attempt, Call, Connection, Obstacle};

/// Who takes a transfer's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collector {
    /// `finish`, in the order started.
    InOrder,
    /// A future, by its id; or a hub.
    Claimant,
    /// Nobody: its slices go back to their region. A buffer has no such home, and goes to `finish`.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Nobody,
}

/// The transfers whose outcomes have not been taken.
#[derive(Debug, Default)]
pub(in crate::connection) struct Started {
    /// Those that the link has not reported, oldest first. The device may be using their memory.
    in_flight: VecDeque<(TransferId, Collector, Lent)>,
    /// Reported while somebody else was looking, by id.
    waiting: VecDeque<(Collector, Finished)>,
    count: u64,
}

impl Started {
    #[inline]
    fn next_id(&mut self) -> TransferId {
        self.count += 1;
        TransferId(self.count - 1)
    }

    pub(in crate::connection) fn any_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }
}

impl Connection {
    pub(crate) fn domain(&self) -> Domain {
        Domain { keys: self.device.domain.clone(), generation: self.generation() }
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.link.has_atomics()
    }

    /// Takes the transfer, on success only.
    pub(crate) fn start(
        &self,
        transfer: &mut Option<Transfer>,
        message: Option<&[u8]>,
        collector: Collector,
    ) -> Attempt<TransferId> {
        let wanted = transfer.take().expect("a transfer is started once");
        self.start_or_return(wanted, message, collector).map_err(|(obstacle, refused)| {
            *transfer = Some(refused);
            obstacle
        })
    }

    /// The same, for a caller that has it inlined where the transfer is described.
    #[inline(always)]
    pub(crate) fn start_or_return(
        &self,
        transfer: Transfer,
        message: Option<&[u8]>,
        collector: Collector,
    ) -> Result<TransferId, (Obstacle, Transfer)> {
        if self.device.reads_land_as_writes && transfer.is_read() {
            return self.start_through_sinks(transfer, message, collector);
        }
        // SAFETY: the memory belongs to this channel's domain. It is kept below, unchanged and with
        // the list of pages, until the link reports the transfer or has stopped.
        let queued = unsafe {
            match transfer.describe(&self.device.domain) {
                Ok(Request::Range(request)) => self.link.try_start(&request, message),
                Ok(Request::Pages(way, token, pages)) => {
                    self.link.try_start_pages(way, &token, pages, message)
                }
                Err(refusal) => Err(Obstacle::Refused(refusal)),
            }
        };
        if let Err(obstacle) = queued {
            return Err((obstacle, transfer));
        }
        Ok(self.track(transfer, collector))
    }

    /// Starts a READ whose destination has to be [opened](super::sinks) first.
    #[cold]
    #[inline(never)]
    fn start_through_sinks(
        &self,
        transfer: Transfer,
        message: Option<&[u8]>,
        collector: Collector,
    ) -> Result<TransferId, (Obstacle, Transfer)> {
        let start = || {
            let request = transfer.describe(&self.device.domain).map_err(Obstacle::Refused)?;
            let token = transfer.remote().map_err(Obstacle::Refused)?;
            let sinks = transfer.open_sinks(&request).map_err(|error| {
                tracing::warn!(%error, "cannot register the destination of a READ");
                Obstacle::Refused(Refusal::UnregisteredDestination)
            })?;
            // SAFETY: as in `start_or_return`. The sinks are kept with the transfer.
            unsafe { self.link.try_start_pages(Direction::Read, &token, &sinks.pages, message) }
                .map(|()| sinks)
        };
        match start() {
            Ok(sinks) => Ok(self.track(transfer.with_sinks(sinks), collector)),
            Err(obstacle) => Err((obstacle, transfer)),
        }
    }

    #[inline(always)]
    fn track(&self, transfer: Transfer, collector: Collector) -> TransferId {
        let started = &mut *self.link.transfers.borrow_mut();
        let id = started.next_id();
        started.in_flight.push_back((id, collector, transfer.lend()));
        id
    }

    /// The same, but it waits until the transfer would begin at once. Until then it is the
    /// caller's, to give up.
    #[cfg(feature = "tokio")]
    pub(crate) fn begin(
        &self,
        transfer: &mut Option<Transfer>,
        message: Option<&[u8]>,
    ) -> Attempt<TransferId> {
        if !self.link.would_begin() {
            _ = self.link.poll();
        }
        if !self.link.would_begin() {
            let wanted = transfer.as_ref().expect("a transfer is started once");
            wanted.describe(&self.device.domain).map_err(Obstacle::Refused)?;
            return Err(Obstacle::WouldBlock);
        }
        self.start(transfer, message, Collector::Claimant)
    }

    pub(crate) fn cancel(&self, id: TransferId) -> bool {
        let nth = self.link.transfers.borrow().in_flight.binary_search_by_key(&id, |it| it.0);
        self.generation().is_current() && nth.is_ok_and(|nth| self.link.cancel(nth))
    }

    /// The oldest outcome that nobody has claimed. `None` once no transfer is left that could be one.
    pub(crate) fn finish(&self) -> Attempt<Option<Finished>> {
        loop {
            let mut started = self.link.transfers.borrow_mut();
            if let Some(index) = started.waiting.iter().position(|it| it.0 == Collector::InOrder) {
                return Ok(started.waiting.remove(index).map(|it| it.1));
            }
            if started.in_flight.iter().all(|it| it.1 == Collector::Claimant) {
                _ = self.link.poll();
                return Ok(None);
            }
            drop(started);
            match self.next_outcome()? {
                Some((Collector::InOrder, finished)) => return Ok(Some(finished)),
                other => self.keep(other),
            }
        }
    }

    /// The same if it is simply the next outcome, and there is one. Otherwise nothing is taken.
    #[inline(always)]
    pub(crate) fn finish_next(&self) -> Option<Finished> {
        let started = self.link.transfers.borrow();
        let (_, collector, lent) = started.in_flight.front()?;
        if !started.waiting.is_empty() || *collector != Collector::InOrder || lent.has_sinks() {
            return None;
        }
        drop(started);
        Some(self.next_outcome_after(|_| Ok(())).ok()??.1)
    }

    /// The outcome of the claimed transfer `id`, or with `None`, of the oldest.
    pub(crate) fn finish_claimed(&self, id: Option<TransferId>) -> Attempt<Finished> {
        let wanted =
            |it: &(_, Finished)| it.0 == Collector::Claimant && id.is_none_or(|id| id == it.1.id);
        loop {
            let mut started = self.link.transfers.borrow_mut();
            let index = started.waiting.iter().position(wanted);
            if let Some((_, finished)) = index.and_then(|index| started.waiting.remove(index)) {
                return Ok(finished);
            }
            drop(started);
            self.keep(Some(self.next_outcome()?.ok_or(Obstacle::WouldBlock)?));
        }
    }

    /// Treats a transfer that was never started as cancelled, for nobody to collect.
    #[cfg(feature = "tokio")]
    pub(crate) fn discard(&self, transfer: Transfer) {
        let id = self.link.transfers.borrow_mut().next_id();
        self.keep(Some((
            Collector::Nobody,
            Finished::new(id, transfer.lend(), Err(Obstacle::Cancelled.into())),
        )));
    }

    /// Gives a claim up, if the outcome has not been taken. The transfer runs on.
    #[cfg(feature = "tokio")]
    pub(crate) fn abandon(&self, id: TransferId) {
        let mut started = self.link.transfers.borrow_mut();
        if let Ok(index) = started.in_flight.binary_search_by_key(&id, |it| it.0) {
            started.in_flight[index].1 = Collector::Nobody;
        } else if let Ok(index) = started.waiting.binary_search_by_key(&id, |it| it.1.id) {
            let outcome = started.waiting.remove(index).map(|it| (Collector::Nobody, it.1));
            drop(started);
            self.keep(outcome);
        }
    }

    /// Whether any transfer's outcome has not been taken.
    #[inline]
    pub(crate) fn has_transfers(&self) -> bool {
        let started = self.link.transfers.borrow();
        !started.in_flight.is_empty() || !started.waiting.is_empty()
    }

    /// Whether [`finish`](Self::finish) has an outcome to report.
    pub(in crate::connection) fn has_finished(&self) -> bool {
        self.reap();
        self.link.transfers.borrow().waiting.iter().any(|it| it.0 == Collector::InOrder)
    }

    /// Takes every outcome that the link had at its last poll, for its collector to find.
    #[inline(always)]
    pub(crate) fn reap(&self) {
        if self.link.has_finished() {
            self.reap_all();
        }
    }

    #[inline(never)]
    fn reap_all(&self) {
        while self.link.has_finished()
            && let Ok(outcome @ Some(_)) = self.next_outcome()
        {
            self.keep(outcome);
        }
    }

    #[inline]
    fn next_outcome(&self) -> Attempt<Option<(Collector, Finished)>> {
        self.next_outcome_after(Lent::close_sinks)
    }

    /// `reclaim` makes the memory safe to give back.
    #[inline(always)]
    fn next_outcome_after(
        &self,
        reclaim: impl FnOnce(&mut Lent) -> crate::Result<()>,
    ) -> Attempt<Option<(Collector, Finished)>> {
        let Some(outcome) = self.link.try_finish()? else { return Ok(None) };
        // While it is in flight, a refused key is put down to it.
        let result = outcome.map_err(|cause| self.conclude(Call::Transfer, cause));
        let oldest = self.link.transfers.borrow_mut().in_flight.pop_front();
        Ok(oldest.map(
            #[inline(always)]
            |(id, collector, mut lent)| {
                let result = reclaim(&mut lent).and(result);
                (collector, Finished::new(id, lent, result))
            },
        ))
    }

    fn keep(&self, outcome: Option<(Collector, Finished)>) {
        let outcome = match outcome {
            Some((Collector::Nobody, it)) if it.buffer.registration.is_some() => {
                (Collector::InOrder, it)
            }
            Some((Collector::Nobody, _)) | None => return,
            Some(outcome) => outcome,
        };
        let waiting = &mut self.link.transfers.borrow_mut().waiting;
        waiting.insert(waiting.partition_point(|it| it.1.id < outcome.1.id), outcome);
    }
}
