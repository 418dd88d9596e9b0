//! Completion queues: ownership, overrun and arming.

use crate::cqe::{Cqe, OP_OWN};
use crate::dma::Span;
use crate::{Event, Host, Violation};

const CONSUMER_RECORD: usize = 0;
const ARM_RECORD: usize = 1;
const INDEX_MASK: u32 = 0xff_ffff;
const SOLICITED_ONLY: u32 = 1 << 24;
const ARM_REGISTER: usize = 0x20;

/// A first arm is all zeroes, so the record must start as something that no arm is.
const NEVER_ARMED: u32 = u32::MAX;

/// Where a completion queue is.
#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    /// The ring. The driver marks its entries invalid.
    pub ring: *mut u8,
    /// Entries in the ring: a power of two.
    pub entries: u32,
    /// 64 or 128.
    pub entry_size: u32,
    /// The doorbell record: consumer index, then arm word.
    pub record: *mut u32,
    /// The 4096-byte UAR page that holds the arm register.
    pub uar: *mut u8,
    /// Overwrite unread entries instead of failing.
    pub ignore_overrun: bool,
}

/// The NIC's state for one completion queue.
#[derive(Debug)]
pub struct Cq {
    pub(crate) number: u32,
    pub(crate) config: CqConfig,
    ring: Span,
    record: Span,
    pub(crate) arm_register: Span,
    /// A queue that has since gone may have overwritten its arm doorbell.
    pub(crate) doorbell_covered: bool,
    produced: u32,
    /// `produced` just after the last solicited or failed entry.
    urgent_end: Option<u32>,
    last_arm: u32,
    armed: bool,
    events: u32,
    overrun: bool,
}

impl Cq {
    /// # Safety
    /// As for [`Nic::create_cq`](crate::Nic::create_cq).
    pub(crate) unsafe fn new(number: u32, config: CqConfig) -> Self {
        assert!(config.entries.is_power_of_two() && matches!(config.entry_size, 64 | 128));
        // SAFETY: the caller vouches for all three.
        let (ring, record, uar) = unsafe {
            (
                Span::new(config.ring, config.entries as usize * config.entry_size as usize),
                Span::new(config.record.cast(), 8),
                Span::new(config.uar, 4096),
            )
        };
        record.write(ARM_RECORD * 4, &NEVER_ARMED.to_be_bytes());
        Self {
            number,
            config,
            ring,
            record,
            arm_register: uar.part(ARM_REGISTER, 8),
            doorbell_covered: false,
            produced: 0,
            urgent_end: None,
            last_arm: NEVER_ARMED,
            armed: false,
            events: 0,
            overrun: false,
        }
    }

    /// How many entries follow `index`, or `None` if it is ahead of them all.
    fn entries_after(&self, index: u32) -> Option<u32> {
        Some(self.produced.wrapping_sub(index) & INDEX_MASK).filter(|&n| n <= INDEX_MASK / 2)
    }

    pub(crate) fn push(&mut self, cqe: &Cqe, host: &mut dyn Host) {
        if self.overrun {
            return;
        }
        if let Err(violation) = self.check_room() {
            self.overrun = true;
            host.violation(violation, self.number);
            return host.event(Event::CqError(self.number));
        }
        let size = self.config.entry_size as usize;
        let entry = self.ring.part((self.produced % self.config.entries) as usize * size, size);
        if let Some(payload) = &cqe.first_half {
            entry.write(0, payload);
        }
        let lap_is_odd = self.produced & self.config.entries != 0;
        entry.write(size - 64, &cqe.bytes[..OP_OWN]);
        entry.publish(size - 1, cqe.bytes[OP_OWN] & !1 | u8::from(lap_is_odd));
        self.produced = self.produced.wrapping_add(1);
        if cqe.is_urgent() {
            self.urgent_end = Some(self.produced);
        }
    }

    fn check_room(&self) -> Result<(), Violation> {
        match self.entries_after(self.record.record(CONSUMER_RECORD)) {
            _ if self.config.ignore_overrun => Ok(()),
            None => Err(Violation::ConsumerIndexAhead),
            Some(unread) if unread >= self.config.entries => Err(Violation::CqOverrun),
            Some(_) => Ok(()),
        }
    }

    /// The arm record, and whether it is new since the last step.
    pub(crate) fn arm_record(&self) -> (u32, bool) {
        let word = self.record.record(ARM_RECORD);
        (word, word != self.last_arm)
    }

    /// Takes note of a new arm, and returns whether an event is now due.
    pub(crate) fn fires(&mut self, host: &mut dyn Host) -> bool {
        if let (word, true) = self.arm_record() {
            self.last_arm = word;
            if let Err(violation) = self.arm(word) {
                host.violation(violation, self.number);
            }
        }
        if !self.armed {
            return false;
        }
        // The arm's own index counts, so entries that raced with it still fire.
        let unseen = self.entries_after(self.last_arm).unwrap_or(0);
        let due = if self.last_arm & SOLICITED_ONLY == 0 {
            unseen > 0
        } else {
            self.urgent_end.is_some_and(|end| self.produced.wrapping_sub(end) < unseen)
        };
        if due {
            self.armed = false;
            self.events += 1;
        }
        due
    }

    fn arm(&mut self, word: u32) -> Result<(), Violation> {
        self.entries_after(word).ok_or(Violation::ConsumerIndexAhead)?;
        match self.events.wrapping_sub(word >> 28) & 3 {
            0 => self.armed = true,
            // This number has had its event, so the arm is a repeat and is dropped.
            1 if self.events > 0 => {}
            _ => return Err(Violation::WrongArmSequence),
        }
        Ok(())
    }
}
