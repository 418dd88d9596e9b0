//! Polling and arming a completion queue.

use core::hint::cold_path;
use core::mem::offset_of;
use core::ptr::NonNull;

use immring_core::layout::mlx5::{
    Arm, CompletionRecord, Cqe, VENDOR_SYNDROME_OFFSET, kind, syndrome,
};
use immring_core::provider::{
    Completion, CompletionQueue, Event, Fault, Imm, Report, Status, Ticket, Work,
};
use volatile::VolatilePtr;
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use crate::description::{
    CompletionQueueDescription, DescriptionError, MASK_24, address, register_address,
};
use crate::platform::Platform;
use crate::record::publish;

/// The format bits of an entry's last byte. Both together mean compression.
const FORMAT: u8 = 0b1100;

/// An mlx5 completion queue, which any number of queue pairs may share.
///
/// [`Completion::queue`] is the queue pair's number. Destroying a queue pair leaves its
/// completions here, and the device may give its number to the next one: poll until the queue is
/// empty between destroying one and creating another.
#[derive(Debug)]
pub struct Mlx5CompletionQueue<P> {
    /// The oldest completion, which is the second half of a 128-byte entry.
    oldest: Entry,
    record: NonNull<CompletionRecord>,
    register: NonNull<u64>,
    number: u32,
    mask: u32,
    consumed: u32,
    entry_bytes: u32,
    /// The owner bit that the oldest entry has once it is written: the parity of the lap.
    lap: u8,
    events: u8,
    platform: P,
}

// SAFETY: `attach` makes this value the only user of the ring and the record. The arming register
// is meant to be shared, and takes whole doorbells.
unsafe impl<P: Send> Send for Mlx5CompletionQueue<P> {}

impl<P: Platform> Mlx5CompletionQueue<P> {
    /// Takes over a completion queue. It touches neither the queue nor the device, though it
    /// invalidates the record in a [cache](Platform::cache).
    ///
    /// # Errors
    ///
    /// The field of the description that is wrong.
    ///
    /// # Safety
    ///
    /// If the description is accepted:
    ///
    /// - it is true of a completion queue, whose unwritten entries end in the byte 0xf0;
    /// - the ring, record and register stay mapped while this value is used;
    /// - nothing else polls, arms or resizes the queue from now on, libmlx5 included.
    pub unsafe fn attach(
        description: &CompletionQueueDescription,
        platform: P,
    ) -> Result<Self, DescriptionError> {
        let replaced = description.without_register(&platform);
        let description = replaced.as_ref().unwrap_or(description);
        let addresses = description.validate()?;
        if let Some(cache) = platform.cache() {
            // SAFETY: the record is mapped, and whatever writes its line cleans it at once.
            unsafe { cache.invalidate(addresses.record.as_ptr(), size_of::<CompletionRecord>()) };
        }
        let CompletionQueueDescription { entries, entry_bytes, consumed, .. } = *description;
        let offset = offset_of_oldest(consumed, entries - 1, entry_bytes);
        Ok(Self {
            // SAFETY: the mask keeps the entry within the ring.
            oldest: Entry(unsafe { addresses.ring.add(offset as usize) }.cast()),
            record: addresses.record.cast(),
            register: addresses.register.cast(),
            number: description.number,
            mask: entries - 1,
            consumed,
            entry_bytes,
            lap: u8::from(consumed & entries != 0),
            events: description.events as u8,
            platform,
        })
    }

    /// Describes the queue as it stands. Whoever [attaches](Self::attach) to the description
    /// takes this value's place.
    pub fn describe(&self) -> CompletionQueueDescription {
        let offset = offset_of_oldest(self.consumed, self.mask, self.entry_bytes);
        CompletionQueueDescription {
            ring: address(self.oldest.0) - u64::from(offset),
            record: address(self.record),
            register: register_address(address(self.register), &self.platform),
            number: self.number,
            entries: self.mask + 1,
            entry_bytes: self.entry_bytes,
            consumed: self.consumed,
            events: self.events.into(),
            reserved: 0,
        }
    }

    /// The platform that it was attached with.
    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// Counts a completion event. Call it once for each: the device ignores an
    /// [`arm`](CompletionQueue::arm) that does not show its last event as received.
    #[inline]
    pub fn event_received(&mut self) {
        self.events = (self.events + 1) % 4;
    }

    /// The last byte of the oldest entry, as it is in memory.
    #[inline(always)]
    fn last_byte(&self) -> u8 {
        if let Some(cache) = self.platform.cache() {
            // SAFETY: only the device writes the ring. Every field that is read lies in the entry's
            // second half, and so is no older than this byte.
            unsafe { cache.invalidate(self.oldest.0.as_ptr().cast(), size_of::<Cqe>()) };
        }
        self.oldest.read(offset_of!(Cqe, tail.kind_and_owner))
    }

    /// The same, if the device has written the entry.
    #[inline(always)]
    fn written(&self) -> Option<u8> {
        let last_byte = self.last_byte();
        ((last_byte ^ self.lap) & 1 == 0 && last_byte >> 4 != kind::UNWRITTEN).then_some(last_byte)
    }

    /// Lets the device write the oldest entry again.
    #[inline(always)]
    fn give_back(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        // SAFETY: this is the next entry of the ring, or from its last, the first.
        self.oldest.0 = unsafe {
            if self.consumed & self.mask == 0 {
                cold_path();
                self.lap ^= 1;
                self.oldest.0.byte_sub((self.mask * self.entry_bytes) as usize)
            } else {
                self.oldest.0.byte_add(self.entry_bytes as usize)
            }
        };
        let consumed = self.consumed & MASK_24;
        // SAFETY: `attach` was promised the record.
        unsafe {
            let field = publish(self.record, offset_of!(CompletionRecord, consumed), consumed);
            if let Some(cache) = self.platform.cache() {
                cache.clean(field, size_of::<u32>());
            }
        }
    }
}

// SAFETY: an entry is read only once the device has handed it over, and after the read barrier.
// The device reports every signalled request.
unsafe impl<P: Platform> CompletionQueue for Mlx5CompletionQueue<P> {
    #[inline(always)]
    fn poll(&mut self) -> Option<Completion> {
        let (entry, last_byte) = (self.oldest, self.written()?);
        self.platform.read_barrier();

        // Every field is loaded before the entry is given back, so that the choice of event comes
        // last and merges with the caller's `match`.
        let queue: u32 = entry.read(offset_of!(Cqe, tail.queue));
        let imm: u32 = entry.read(offset_of!(Cqe, imm));
        let len: u32 = entry.read(offset_of!(Cqe, len));
        let counter: u16 = entry.read(offset_of!(Cqe, tail.counter));
        let syndromes: u16 = entry.read(VENDOR_SYNDROME_OFFSET);
        self.give_back();

        let queue = u32::from_be(queue) & MASK_24;
        let is = |kind: u8| last_byte & (0xf0 | FORMAT) == kind << 4;
        let event = if is(kind::WRITE_WITH_IMM) {
            Event::Immediate(Imm::new(u32::from_be(imm)))
        } else if is(kind::FINISHED) {
            Event::Finished(Ticket(u16::from_be(counter).into()))
        } else {
            let [vendor_syndrome, code] = syndromes.to_ne_bytes();
            match receive_status(last_byte, code) {
                Ok(()) => Event::Received(u32::from_be(len)),
                Err(status) => {
                    self.platform.note_failure(queue, status, vendor_syndrome);
                    Event::Failed(status)
                }
            }
        };
        Some(Completion { queue, event })
    }

    #[inline]
    fn poll_report(&mut self) -> Option<Report> {
        let (entry, kind) = (self.oldest, self.written()? >> 4);
        self.platform.read_barrier();
        let imm = Imm::new(u32::from_be(entry.read(offset_of!(Cqe, imm))));
        let len = u32::from_be(entry.read(offset_of!(Cqe, len)));
        let counter = u16::from_be(entry.read(offset_of!(Cqe, tail.counter)));
        let vendor_syndrome = entry.read::<u8>(VENDOR_SYNDROME_OFFSET).into();

        let completion = self.poll()?;
        Some(match completion.event {
            Event::Failed(Status::Malformed) => completion.into(),
            Event::Failed(_) if kind == kind::REQUEST_FAILED => {
                let request = Work::Request(Ticket(counter.into()));
                Report::of_failure(completion, Some(request), vendor_syndrome)
            }
            Event::Failed(_) => {
                Report::of_failure(completion, Some(Work::Receive), vendor_syndrome)
            }
            _ => Report::of_success(completion, len, (kind == kind::SEND_WITH_IMM).then_some(imm)),
        })
    }

    #[inline(always)]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        let (entry, last_byte) = (self.oldest, self.last_byte());
        if (last_byte ^ self.lap) & (0xf0 | FORMAT | 1) != kind::WRITE_WITH_IMM << 4 {
            return None;
        }
        self.platform.read_barrier();
        if u32::from_be(entry.read(offset_of!(Cqe, tail.queue))) & MASK_24 != queue {
            return None;
        }
        let imm = u32::from_be(entry.read(offset_of!(Cqe, imm)));
        self.give_back();
        Some(Imm::new(imm))
    }

    #[inline(always)]
    fn is_empty(&mut self) -> bool {
        self.written().is_none()
    }

    fn arm(&mut self) -> Result<(), Fault> {
        let request = u32::from(self.events) << 28 | self.consumed & MASK_24;
        let doorbell = Arm { request: U32::new(request), queue: U32::new(self.number) };
        // SAFETY: `attach` was promised the record.
        unsafe {
            let field = publish(self.record, offset_of!(CompletionRecord, arm), request);
            if let Some(cache) = self.platform.cache() {
                cache.clean(field, size_of::<u32>());
            }
        }
        self.platform.flush_writes();
        match self.platform.index_doorbell() {
            Some(index) => index.arm(self.number, self.consumed & MASK_24, self.events),
            // SAFETY: this is the description's register.
            None => unsafe { self.platform.write_doorbell(self.register, transmute!(doorbell)) },
        }
        self.platform.flush_writes();
        Ok(())
    }

    #[inline]
    fn event_received(&mut self) {
        Mlx5CompletionQueue::event_received(self);
    }
}

fn offset_of_oldest(consumed: u32, mask: u32, entry_bytes: u32) -> u32 {
    (consumed & mask) * entry_bytes + (entry_bytes - size_of::<Cqe>() as u32)
}

/// A completion in the ring. The device writes there, so no reference ever covers it.
#[derive(Clone, Copy, Debug)]
struct Entry(NonNull<Cqe>);

impl Entry {
    /// Loads the integer field at `offset`, unswapped.
    #[inline(always)]
    fn read<T: Copy>(self, offset: usize) -> T {
        // SAFETY: an entry is mapped and aligned to 64, and every caller above names a field of
        // `T`'s size, which is naturally aligned.
        unsafe { VolatilePtr::new_read_only(self.0.byte_add(offset).cast()).read() }
    }
}

/// Tells a SEND that arrived from a failure.
#[inline(always)]
fn receive_status(last_byte: u8, code: u8) -> Result<(), Status> {
    let is_send = matches!(last_byte >> 4, kind::SEND..=kind::SEND_WITH_INVALIDATE);
    // Payload scattered into an entry never reached its buffer, so that is no success.
    if is_send && last_byte & FORMAT == 0 { Ok(()) } else { Err(failure(last_byte, code)) }
}

#[cold]
#[inline(never)]
fn failure(last_byte: u8, code: u8) -> Status {
    let failed = matches!(last_byte >> 4, kind::REQUEST_FAILED | kind::RECEIVE_FAILED);
    if !failed || last_byte & FORMAT == FORMAT {
        return Status::Malformed;
    }
    match code {
        syndrome::LOCAL_LENGTH => Status::LocalLength,
        syndrome::LOCAL_OPERATION => Status::LocalOperation,
        syndrome::LOCAL_PROTECTION => Status::LocalProtection,
        syndrome::FLUSHED => Status::Flushed,
        syndrome::BIND => Status::Bind,
        syndrome::BAD_RESPONSE => Status::BadResponse,
        syndrome::LOCAL_ACCESS => Status::LocalAccess,
        syndrome::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
        syndrome::REMOTE_ACCESS => Status::RemoteAccess,
        syndrome::REMOTE_OPERATION => Status::RemoteOperation,
        syndrome::RETRIES_EXHAUSTED => Status::RetriesExhausted,
        syndrome::RECEIVER_NOT_READY => Status::ReceiverNotReady,
        syndrome::REMOTE_ABORTED => Status::RemoteAborted,
        other => Status::Other(other),
    }
}
