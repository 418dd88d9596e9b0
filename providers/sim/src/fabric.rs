//! The device as a whole: set-up, progress, faults and observation.

use core::panic::{RefUnwindSafe, UnwindSafe};
use core::ptr::NonNull;
use core::{fmt, mem};

use immring_core::provider::{Access, Limits, Status};

use crate::endpoint::{self, Endpoint, State};
use crate::schedule::Schedule;
use crate::{Counters, Error, Keys, Options, Region, Violation};

/// One end of a fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Side {
    /// The first end.
    A,
    /// The second end.
    B,
}

impl Side {
    /// Both ends.
    pub const BOTH: [Self; 2] = [Self::A, Self::B];

    /// The other end.
    #[must_use]
    pub const fn peer(self) -> Self {
        match self {
            Self::A => Self::B,
            Self::B => Self::A,
        }
    }
}

/// Two connected queue pairs, each with its own completion queue and registrations.
///
/// The same options and calls always give the same results. Reach the queues through
/// [`open`](crate::open).
pub struct Fabric {
    options: Options,
    schedule: Schedule,
    ends: [Endpoint; 2],
}

// SAFETY: the only pointers are to registered memory, which `register` lends to any thread.
unsafe impl Send for Fabric {}

// A panic ends the loan of `with_keys`.
impl UnwindSafe for Fabric {}
impl RefUnwindSafe for Fabric {}

impl Fabric {
    /// Connects two fresh queue pairs.
    ///
    /// # Errors
    ///
    /// The depth or inline limit that is out of range.
    pub fn new(options: Options) -> Result<Self, Error> {
        endpoint::check(options.limits(), options.transport)?;
        let ends = [Endpoint::new(&options), Endpoint::new(&options)];
        Ok(Self { options, schedule: Schedule::new(options.seed), ends })
    }

    /// Gives one side limits of its own, before it posts anything.
    ///
    /// # Errors
    ///
    /// The limit or capability that is out of range, or [`Error::InUse`] once work has been posted.
    pub fn set_limits(&mut self, side: Side, limits: Limits) -> Result<(), Error> {
        endpoint::check(limits, self.options.transport)?;
        if !self.end(side).is_unused() || self.end(side.peer()).counters.requests() > 0 {
            return Err(Error::InUse);
        }
        self.end_mut(side).limits = limits;
        Ok(())
    }

    /// Registers `len` bytes at `start` with one side, which addresses them as the CPU does.
    ///
    /// # Errors
    ///
    /// [`Error::Registrations`] if the side has no more, or [`Error::Access`] for rights that no
    /// device grants.
    ///
    /// # Safety
    ///
    /// The bytes stay readable, and writable if `access` allows writes, by any thread that holds
    /// this fabric, until they are deregistered, `side` has stopped or the fabric is dropped. No
    /// reference covers bytes while the device writes them.
    pub unsafe fn register(
        &mut self,
        side: Side,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Region, Error> {
        // SAFETY: passed on to the caller.
        unsafe { self.register_at(side, start, len, access, start.addr() as u64) }
    }

    /// The same, but the device knows the first byte as `addr`. A freed key goes to the next
    /// registration, as on mlx5, so only a new address keeps a peer with the old one out.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register).
    ///
    /// # Safety
    ///
    /// As there.
    pub unsafe fn register_at(
        &mut self,
        side: Side,
        start: *mut u8,
        len: usize,
        access: Access,
        addr: u64,
    ) -> Result<Region, Error> {
        self.end_mut(side).memory.register(side, start, len, access, addr)
    }

    /// Ends a registration at once: work in flight that needs it fails. Returns whether `side`
    /// had one with this local key.
    pub fn deregister(&mut self, side: Side, local_key: u32) -> bool {
        self.end_mut(side).memory.deregister(local_key)
    }

    /// Has both sides honour `keys`, and not their own registrations, while `use_it` runs.
    ///
    /// # Safety
    ///
    /// `use_it` leaves the fabric where it is.
    pub unsafe fn with_keys<R>(
        &mut self,
        keys: &dyn Keys,
        use_it: impl FnOnce(&mut Self) -> R,
    ) -> R {
        struct Loan<'a>(&'a mut Fabric);
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                self.0.ends.iter_mut().for_each(|end| end.memory.lent = None);
            }
        }
        // SAFETY: only the lifetime changes, and the loan ends within it.
        let keys = unsafe {
            core::mem::transmute::<NonNull<dyn Keys + '_>, NonNull<dyn Keys>>(keys.into())
        };
        self.ends.iter_mut().for_each(|end| end.memory.lent = Some(keys));
        use_it(Loan(self).0)
    }

    /// Does one small piece of work. Returns `false` if there is none to do.
    pub fn step(&mut self) -> bool {
        self.schedule.step(&mut self.ends, &self.options)
    }

    /// Steps until there is nothing to do.
    pub fn run(&mut self) {
        while self.step() {}
    }

    /// Whether the side's armed completion queue has fired since the last call.
    pub fn take_wakeup(&mut self, side: Side) -> bool {
        mem::take(&mut self.end_mut(side).woken)
    }

    /// Whether the side has been stopped or killed, which a connection manager would tell its
    /// peer.
    pub fn is_stopped(&self, side: Side) -> bool {
        matches!(self.end(side).state, State::Killed | State::Stopped)
    }

    /// The first rule that the side broke. It has failed the connection too.
    pub fn violation(&self, side: Side) -> Option<Violation> {
        self.end(side).violation
    }

    /// What the side has done so far.
    pub fn counters(&self, side: Side) -> Counters {
        self.end(side).counters
    }

    /// Lets the side post `after` more requests, and fails the next with `status`.
    pub fn fail_request(&mut self, side: Side, after: u64, status: Status) {
        let end = self.end_mut(side);
        end.faults.request = Some((end.counters.requests().saturating_add(after), status));
    }

    /// Fails the side's next doorbell with the error `code`. Its requests stay posted.
    pub fn fail_doorbell(&mut self, side: Side, code: i32) {
        self.end_mut(side).faults.doorbell = Some(code);
    }

    /// Keeps the side's requests from arriving, or lets them go on.
    pub fn hold_requests(&mut self, side: Side, hold: bool) {
        self.end_mut(side).faults.hold_requests = hold;
        self.catch_up();
    }

    /// Withholds the completions of the side's requests, or releases them. The requests are
    /// still delivered, and receives still complete.
    pub fn hold_completions(&mut self, side: Side, hold: bool) {
        self.end_mut(side).faults.hold_completions = hold;
        self.catch_up();
    }

    /// Cuts the link without telling either side, or mends it. Nothing is lost meanwhile.
    pub fn cut_link(&mut self, cut: bool) {
        self.schedule.link_up = !cut;
        self.catch_up();
    }

    /// Ends a side as if its process had died. Cut the link first to imitate a dead host.
    pub fn kill(&mut self, side: Side) {
        if !self.is_stopped(side) {
            self.end_mut(side).state = State::Killed;
        }
        self.catch_up();
    }

    pub(crate) fn id(&self, side: Side) -> u32 {
        self.options.first_id.wrapping_add(side as u32)
    }

    pub(crate) fn catch_up(&mut self) {
        if !self.options.stepped {
            self.run();
        }
    }

    pub(crate) fn end(&self, side: Side) -> &Endpoint {
        &self.ends[side as usize]
    }

    pub(crate) fn end_mut(&mut self, side: Side) -> &mut Endpoint {
        &mut self.ends[side as usize]
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ends = self.ends.each_ref().map(|end| (end.state, end.violation, end.counters));
        let mut fields = f.debug_struct("Fabric");
        fields.field("options", &self.options).field("ends", &ends).finish_non_exhaustive()
    }
}

// The documented bound, which firmware budgets for.
const _: () = assert!(size_of::<Fabric>() < 80 * 1024);
