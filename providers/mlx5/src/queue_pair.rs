//! Posting requests and receives, and ringing the doorbell.

use core::hint::cold_path;
use core::mem::offset_of;
use core::ptr::NonNull;

use immring_core::layout::mlx5::{
    BLOCK_BYTES, MAX_GATHER, Operands, QueuePairRecord, SEGMENT_BYTES, opcode,
};
use immring_core::provider::{
    Atomic, Cache, Capabilities, Direction, Fault, Flags, Gather, Imm, Limits, Local, Padded, Page,
    QueuePair, Remote, Request, ShapeError, Shapes, Source, Ticket,
};
use zerocopy::big_endian::U64;
use zerocopy::transmute;

use crate::description::{DescriptionError, QueuePairDescription, address, register_address};
use crate::platform::Platform;
use crate::record::publish;
use crate::send_ring::{
    Block, LONGEST_BODY, Operation, Segment, SendRing, blocks, data_segment, fits, inline_segments,
    remote_segment, segments_at, store_segment,
};

/// The send and receive queues of one mlx5 reliable connection.
#[derive(Debug)]
pub struct Mlx5QueuePair<P> {
    send: SendRing,
    recv_ring: NonNull<Segment>,
    record: NonNull<QueuePairRecord>,
    /// The buffer of the doorbell register that is written next.
    register: NonNull<Block>,
    blueflame_bytes: u16,
    /// One with BlueFlame, and otherwise a length that no batch has, so that `ring` tests both
    /// with one comparison.
    one_block_batch: u16,
    /// The send counter that the device was last told. The compiler loads it as 32 bits, which
    /// would stall behind a 16-bit store.
    rung: u32,
    recv_posted: u16,
    recv_mask: u16,
    send_depth: u16,
    max_inline: u16,
    pub(crate) capabilities: u8,
    pub(crate) stopped: bool,
    pub(crate) platform: P,
}

// SAFETY: `attach` makes this value the only user of the rings and the record, and has the
// register exclusive or guarded by the platform. Every register write is flushed before `ring`
// returns, so none is overtaken from the next thread's CPU.
unsafe impl<P: Send> Send for Mlx5QueuePair<P> {}

impl<P: Platform> Mlx5QueuePair<P> {
    /// Takes over a queue pair. It touches neither the queues nor the device, though it
    /// invalidates the rings and the record in a [cache](Platform::cache).
    ///
    /// # Errors
    ///
    /// The field of the description that is wrong.
    ///
    /// # Safety
    ///
    /// If the description is accepted:
    ///
    /// - it is true of a reliable-connection queue pair that has scatter-to-CQE off;
    /// - the rings, record and register stay mapped while this value is used;
    /// - nothing else posts to the queue pair from now on, libmlx5 included;
    /// - nothing else writes the register, unless `blueflame_bytes` is zero and the platform's
    ///   [`write_doorbell`](Platform::write_doorbell) excludes the other writers, or is one store
    ///   to a page that combines no writes.
    pub unsafe fn attach(
        description: &QueuePairDescription,
        platform: P,
    ) -> Result<Self, DescriptionError> {
        let replaced = description.without_register(&platform);
        let description = replaced.as_ref().unwrap_or(description);
        let addresses = description.validate()?;
        if let Some(cache) = platform.cache() {
            // A stale line would bring back old neighbours of whatever is next written in it.
            for (start, len) in [
                (addresses.send_ring, description.send_blocks as usize * BLOCK_BYTES),
                (addresses.recv_ring, description.recv_entries as usize * SEGMENT_BYTES),
                (addresses.record, size_of::<QueuePairRecord>()),
            ] {
                // SAFETY: each is mapped, and whatever writes their lines cleans them.
                unsafe { cache.invalidate(start.as_ptr(), len) };
            }
        }
        let posted = description.send_posted as u16;
        // SAFETY: the caller hands the ring over, and validation has checked its size.
        let send = unsafe {
            SendRing::new(
                addresses.send_ring.cast(),
                description.send_blocks as u16,
                description.number,
                posted,
                description.send_retired as u16,
            )
        };
        Ok(Self {
            send,
            recv_ring: addresses.recv_ring.cast(),
            record: addresses.record.cast(),
            // SAFETY: the offset is that of one of the register's two buffers.
            register: unsafe { addresses.register.add(description.blueflame_offset as usize) }
                .cast(),
            blueflame_bytes: description.blueflame_bytes as u16,
            one_block_batch: if description.blueflame_bytes == 0 { u16::MAX } else { 1 },
            rung: posted.into(),
            recv_posted: description.recv_posted as u16,
            recv_mask: (description.recv_entries - 1) as u16,
            send_depth: description.send_depth as u16,
            max_inline: description.max_inline as u16,
            capabilities: description.capabilities as u8,
            stopped: false,
            platform,
        })
    }

    /// Rings for whatever is posted, and describes the queue pair as it then stands. Whoever
    /// [attaches](Self::attach) to the description takes this value's place, and carries on with
    /// its unfinished requests.
    pub fn describe(&mut self) -> QueuePairDescription {
        self.ring_doorbell();
        let offset = address(self.register) & u64::from(self.blueflame_bytes);
        QueuePairDescription {
            send_ring: address(self.send.block(0)),
            recv_ring: address(self.recv_ring),
            record: address(self.record),
            register: register_address(address(self.register) - offset, &self.platform),
            number: self.send.number(),
            send_blocks: self.send.blocks(),
            send_depth: self.send_depth.into(),
            max_inline: self.max_inline.into(),
            recv_entries: u32::from(self.recv_mask) + 1,
            recv_entry_bytes: SEGMENT_BYTES as u32,
            blueflame_bytes: self.blueflame_bytes.into(),
            blueflame_offset: offset as u32,
            capabilities: self.capabilities.into(),
            send_posted: self.send.posted().into(),
            send_retired: self.send.retired().into(),
            recv_posted: self.recv_posted.into(),
        }
    }

    /// The platform that it was attached with.
    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// # Safety
    ///
    /// Inline payload is within the limit.
    #[inline(always)]
    unsafe fn post<const N: usize>(
        &mut self,
        operation: Operation,
        head: [Segment; N],
        from: Source<'_>,
    ) {
        match from {
            // SAFETY: `attach` has checked that the longest entry fits the ring.
            Source::Inline(payload) => unsafe { self.send.post_inline(operation, head, payload) },
            Source::Registered(local) => self.send.post_registered(operation, head, local),
        }
    }

    /// # Safety
    ///
    /// The payload is within the limits.
    #[inline]
    unsafe fn post_gathered<const N: usize>(
        &mut self,
        operation: Operation,
        head: [Segment; N],
        from: Gather<'_>,
    ) {
        match from {
            // SAFETY: the caller's promise.
            Gather::Inline(payload) => unsafe {
                self.post(operation, head, Source::Inline(payload))
            },
            Gather::List(spans) => self.send.post_list(operation, head, spans),
        }
    }

    /// # Safety
    ///
    /// The payload is within the inline limit.
    #[inline(never)]
    unsafe fn write_bytes_and_ring(&mut self, operation: Operation, to: Remote, payload: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe { self.post(operation, [remote_segment(to)], Source::Inline(payload)) };
        self.ring_doorbell();
    }

    /// Posts and rings for an entry of several blocks, if it is the only new one and does not wrap.
    ///
    /// # Safety
    ///
    /// The entry takes `count` blocks, at least two, and its body is within [`LONGEST_BODY`].
    #[inline(always)]
    unsafe fn write_blocks_and_ring(
        &mut self,
        operation: Operation,
        to: Remote,
        from: Padded<'_>,
        count: u16,
    ) -> bool {
        if self.unrung() != 0 || !self.send.is_unbroken(self.send.posted(), count) {
            cold_path();
            return false;
        }
        // SAFETY: the blocks lie in a row, are the only new ones, and are copied only if they fit.
        unsafe {
            let (entry, first) =
                self.send.post_padded_blocks(operation, remote_segment(to), from, count);
            if usize::from(count) * BLOCK_BYTES > usize::from(self.blueflame_bytes) {
                cold_path();
                self.ring_by_word(entry.cast().read());
                return true;
            }
            self.update_record();
            let register = self.register;
            self.platform.write_block(register, NonNull::from_ref(&first));
            for index in 1..usize::from(count) {
                self.platform.copy_block(register.add(index), entry.add(index));
            }
        }
        self.finish_doorbell();
        true
    }

    /// The blocks that the device has not been told of.
    #[inline(always)]
    fn unrung(&self) -> u16 {
        self.send.posted().wrapping_sub(self.rung as u16)
    }

    #[inline(always)]
    fn ring_doorbell(&mut self) {
        let (batch, newest) = (self.unrung(), self.send.newest());
        // SAFETY: `newest` is a block of the ring, and then the only new one.
        unsafe {
            if batch == self.one_block_batch && segments_at(newest) > 1 {
                self.ring_with(newest);
            } else if batch != 0 {
                self.ring_any(batch);
            }
        }
    }

    /// Rings without reading the ring back, since the block is still in the CPU's registers.
    ///
    /// # Safety
    ///
    /// `block` is a copy of the entry just posted.
    #[inline(always)]
    unsafe fn ring_behind(&mut self, block: &Block) {
        if self.unrung() == self.one_block_batch {
            // SAFETY: this is the one new block, and there is a BlueFlame buffer.
            unsafe { self.ring_with(NonNull::from_ref(block)) };
        } else {
            cold_path();
            self.ring_by_word(block[0]);
        }
    }

    /// # Safety
    ///
    /// There is a BlueFlame buffer, and `block` is the one new block or a copy of it.
    #[inline(always)]
    unsafe fn ring_with(&mut self, block: NonNull<Block>) {
        self.update_record();
        // SAFETY: the caller's promise; a buffer holds at least a block.
        unsafe { self.platform.write_block(self.register, block) };
        self.finish_doorbell();
    }

    /// Announces the new entries by the first word of the last.
    #[inline(never)]
    fn ring_by_word(&mut self, word: u64) {
        self.update_record();
        match self.platform.index_doorbell() {
            Some(index) => index.ring(self.send.number(), self.send.posted()),
            // SAFETY: this is the description's register.
            None => unsafe { self.platform.write_doorbell(self.register.cast(), word) },
        }
        self.finish_doorbell();
    }

    /// Announces `batch` new blocks: by BlueFlame if they are one entry that suits it, and
    /// otherwise by the first word of the last entry.
    #[inline(never)]
    fn ring_any(&mut self, batch: u16) {
        let (first, newest) = (self.rung as u16, self.send.newest());
        let has_room = usize::from(batch) * BLOCK_BYTES <= usize::from(self.blueflame_bytes);
        // SAFETY: `newest` starts an entry in the ring, and only one that fits the buffer is
        // copied.
        unsafe {
            if !(has_room && self.send.block(first) == newest && segments_at(newest) > 1) {
                return self.ring_by_word(newest.cast().read());
            }
            self.update_record();
            for index in 0..batch {
                let block = self.send.block(first.wrapping_add(index));
                self.platform.copy_block(self.register.add(index.into()), block);
            }
        }
        self.finish_doorbell();
    }

    /// Orders the entries before the record, and the record before the register.
    #[inline(always)]
    fn update_record(&mut self) {
        if let Some(cache) = self.platform.cache() {
            self.clean_unrung(cache);
        }
        let posted = self.send.posted();
        self.rung = posted.into();
        self.platform.write_barrier();
        // SAFETY: `attach` was promised the record.
        unsafe {
            let field = publish(self.record, offset_of!(QueuePairRecord, send), posted.into());
            if let Some(cache) = self.platform.cache() {
                cache.clean(field, size_of::<u32>());
            }
        }
        self.platform.flush_writes();
    }

    #[inline(always)]
    fn clean_unrung(&self, cache: &dyn Cache) {
        let (count, blocks) = (u32::from(self.unrung()), self.send.blocks());
        let before_end = count.min(blocks - (self.rung & (blocks - 1)));
        let start = |counter| self.send.block(counter).as_ptr().cast();
        // SAFETY: one run ends with the ring at the latest, and the other starts with it.
        unsafe {
            cache.clean(start(self.rung as u16), before_end as usize * BLOCK_BYTES);
            if count > before_end {
                cache.clean(start(0), (count - before_end) as usize * BLOCK_BYTES);
            }
        }
    }

    /// Sends the register write on its way, and changes to the other buffer.
    #[inline(always)]
    fn finish_doorbell(&mut self) {
        self.platform.flush_writes();
        let other = self.register.as_ptr().map_addr(|at| at ^ usize::from(self.blueflame_bytes));
        // SAFETY: the register is not null, and is aligned to both buffers together.
        self.register = unsafe { NonNull::new_unchecked(other) };
    }
}

#[inline(always)]
fn writing(imm: Option<Imm>, flags: Flags) -> Operation {
    match imm {
        Some(imm) => Operation { opcode: opcode::WRITE_WITH_IMM, imm: imm.value(), flags },
        None => Operation { opcode: opcode::WRITE, imm: 0, flags },
    }
}

#[inline(always)]
fn sending(imm: Option<Imm>, flags: Flags) -> Operation {
    match imm {
        Some(imm) => Operation { opcode: opcode::SEND_WITH_IMM, imm: imm.value(), flags },
        None => Operation { opcode: opcode::SEND, imm: 0, flags },
    }
}

// SAFETY: an entry names only the memory that was posted, the device executes entries in order,
// and `retire` counts only entries up to one that the device reported.
unsafe impl<P: Platform> QueuePair for Mlx5QueuePair<P> {
    #[inline]
    fn id(&self) -> u32 {
        self.send.number()
    }

    #[inline]
    fn limits(&self) -> Limits {
        Limits::new(
            self.send_depth.into(),
            u32::from(self.recv_mask) + 1,
            self.max_inline.into(),
            Capabilities::from_bits_retain(self.capabilities.into()),
        )
    }

    #[inline(always)]
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        // SAFETY: the posting rules.
        unsafe { self.post(writing(imm, flags), [remote_segment(to)], from) };
    }

    #[inline(always)]
    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        let operation = writing(Some(imm), flags);
        let head = remote_segment(to);
        // SAFETY: the posting rules, and each block has just been posted.
        unsafe {
            match from {
                // A second copy of a block is more than firmware's stack can spare.
                Source::Registered(local) if cfg!(target_os = "none") || local.len == 0 => {
                    self.send.post_registered(operation, [head], local);
                    self.ring_doorbell();
                }
                Source::Registered(local) => {
                    let block = self.send.post_data_block(operation, head, local);
                    self.ring_behind(&block);
                }
                Source::Inline(payload) => match self.send.post_words(operation, head, payload) {
                    Some(block) => self.ring_behind(&block),
                    None => self.write_bytes_and_ring(operation, to, payload),
                },
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn write_padded(&mut self, from: Padded<'_>, to: Remote, flags: Flags) -> bool {
        self.send.post_padded(writing(None, flags), remote_segment(to), from)
    }

    #[inline(always)]
    unsafe fn write_padded_and_ring(
        &mut self,
        from: Padded<'_>,
        to: Remote,
        imm: Option<Imm>,
        flags: Flags,
    ) -> bool {
        let operation = writing(imm, flags);
        // SAFETY: the posting rules, and each case has the number of blocks that it says.
        unsafe {
            if fits(from, 1) {
                let block = self.send.post_padded_block(operation, remote_segment(to), from);
                self.ring_behind(&block);
                true
            } else if fits(from, 2) {
                self.write_blocks_and_ring(operation, to, from, 2)
            } else if fits(from, 3) {
                self.write_blocks_and_ring(operation, to, from, 3)
            } else {
                from.body.len() <= LONGEST_BODY
                    && self.write_blocks_and_ring(operation, to, from, 4)
            }
        }
    }

    #[inline(always)]
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        // SAFETY: the posting rules.
        unsafe { self.post(sending(None, flags), [], from) };
    }

    #[inline]
    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        let operation = Operation { opcode: opcode::READ, imm: 0, flags };
        self.send.post_registered(operation, [remote_segment(from)], into);
    }

    #[inline]
    unsafe fn post_pages(&mut self, direction: Direction, grant: Remote, pages: &[Page]) {
        let opcode = match direction {
            Direction::Write => opcode::WRITE,
            Direction::Read => opcode::READ,
        };
        self.send.post_pages(Operation { opcode, imm: 0, flags: Flags::empty() }, grant, pages);
    }

    #[inline]
    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        let (opcode, swap_or_add, compare) = match operation {
            Atomic::FetchAdd(addend) => (opcode::FETCH_ADD, addend, 0),
            Atomic::CompareSwap { expected, new } => (opcode::COMPARE_SWAP, new, expected),
        };
        let operands = Operands { swap_or_add: U64::new(swap_or_add), compare: U64::new(compare) };
        let head = [remote_segment(at), transmute!(operands)];
        self.send.post_registered(Operation { opcode, imm: 0, flags }, head, into);
    }

    /// A list may fill the blocks that the longest inline WRITE takes.
    #[inline]
    fn shapes(&self) -> Shapes {
        let largest = usize::from(blocks(2 + inline_segments(self.max_inline.into())));
        let spans = (largest * BLOCK_BYTES / SEGMENT_BYTES - 2) as u32;
        let has_immediates = self.limits().capabilities.contains(Capabilities::IMMEDIATE);
        Shapes::new(spans.min(MAX_GATHER), has_immediates)
    }

    #[inline]
    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        request.check(self.limits(), self.shapes())?;
        let Request { from, imm, flags, .. } = request;
        // SAFETY: the payload has just been checked.
        unsafe {
            match request.to {
                Some(to) => self.post_gathered(writing(imm, flags), [remote_segment(to)], from),
                None => self.post_gathered(sending(imm, flags), [], from),
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn post_recv(&mut self, into: Local) {
        let index = usize::from(self.recv_posted & self.recv_mask);
        let posted = self.recv_posted.wrapping_add(1);
        self.recv_posted = posted;
        // SAFETY: the mask keeps the index within the ring, and the caller has left room.
        unsafe {
            let entry = self.recv_ring.add(index);
            store_segment(entry, data_segment(into));
            if let Some(cache) = self.platform.cache() {
                cache.clean(entry.as_ptr().cast(), SEGMENT_BYTES);
            }
        }
        self.platform.write_barrier();
        // SAFETY: `attach` was promised the record.
        unsafe {
            let field = publish(self.record, offset_of!(QueuePairRecord, recv), posted.into());
            if let Some(cache) = self.platform.cache() {
                cache.clean(field, size_of::<u32>());
            }
        }
    }

    #[inline(always)]
    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        self.send.retire(ticket.0 as u16)
    }

    fn position_of(&self, ticket: Ticket) -> Option<u32> {
        self.send.position_of(ticket.0.try_into().ok()?)
    }

    #[inline(always)]
    fn acquire_barrier(&self) {
        self.platform.read_barrier();
    }

    #[inline(always)]
    fn release_barrier(&self) {
        self.platform.release_barrier();
    }

    #[inline(always)]
    fn cache(&self) -> Option<&dyn Cache> {
        self.platform.cache()
    }

    #[inline(always)]
    fn ring(&mut self) -> Result<(), Fault> {
        self.ring_doorbell();
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        if !self.stopped {
            self.platform.stop(self.send.number())?;
            self.stopped = true;
            // What was never rung is dropped, so that no later call reaches the device.
            self.rung = self.send.posted().into();
        }
        Ok(())
    }
}
