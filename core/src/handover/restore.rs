//! From a description back to a link's state, through every invariant that the link relies on.
//!
//! Each check may compute with the fields that were checked before it.

#![forbid(unsafe_code)]

use super::error::{Invalid, require};
use super::link::{LinkDescription, MAX_COUNTER, MODES, PHASES, RegionDescription};
use super::queues::Area;
use crate::error::SetupError;
use crate::flow::{Credits, Inbox, Outbox, Phase, SendQueue, State};
use crate::link::Endpoint;
use crate::memory::{Areas, Memory, Region};
use crate::params::{Notify, Offsets, Params, validate_sizes};
use crate::provider::{Capabilities, Limits, Remote};
use crate::stats::Stats;
use crate::terms::{Mode, Terms};
use crate::wire::{RECEIVE_BYTES, record};

impl LinkDescription {
    /// Checks every field against the others, and against the queue pair's `limits`. It reads
    /// nothing but the description.
    ///
    /// # Errors
    ///
    /// The first field or area that is wrong.
    pub fn validate(&self, limits: &Limits) -> Result<(), Invalid> {
        self.restore(limits).map(drop)
    }

    pub(crate) fn restore(&self, limits: &Limits) -> Result<Endpoint, Invalid> {
        within(matches!(self.reserved, [0 | 1, 0, 0, 0, 0, 0, 0]), "reserved")?;
        let terms = self.terms(limits)?;
        let state = State {
            phase: self.phase()?,
            credits: self.credits()?,
            outbox: self.outbox(&terms)?,
            inbox: self.inbox(&terms)?,
            queue: self.send_queue()?,
            next_receive: self.next_receive,
            failure: None,
        };
        let (stats, answers) = self.counters()?;
        let areas = self.areas(&terms)?;
        Ok(Endpoint {
            state,
            terms,
            areas,
            queue_id: self.queue,
            stats,
            answers,
            fast_limits: Default::default(),
        })
    }

    fn terms(&self, limits: &Limits) -> Result<Terms, Invalid> {
        let has = |capability| limits.capabilities.contains(capability);
        let mode = |code: u32, name| MODES.get(code as usize).ok_or(Invalid::OutOfRange(name));
        let outgoing = *mode(self.send_mode, "send_mode")?;
        let incoming = *mode(self.recv_mode, "recv_mode")?;
        let paired = outgoing == incoming || (outgoing.is_polled() && incoming.is_polled());
        within(outgoing != Mode::Imm || has(Capabilities::IMMEDIATE), "send_mode")?;
        let in_order = incoming != Mode::Trailer || has(Capabilities::IN_ORDER_PLACEMENT);
        within(paired && in_order, "recv_mode")?;
        within(self.atomics <= has(Capabilities::ATOMICS).into(), "atomics")?;

        require(self.ring_size.is_power_of_two(), Invalid::NotPowerOfTwo("ring_size"))?;
        let params = Params {
            max_message: self.max_message,
            receives: self.receives,
            send_depth: self.send_depth,
            signal_interval: self.signal_interval,
            max_inline: self.max_inline,
            notify: if outgoing == Mode::Imm { Notify::Imm } else { Notify::Send },
            ..Params::new(self.ring_size)
        };
        params.validate().map_err(|error| {
            Invalid::OutOfRange(match error {
                SetupError::MaxMessage { .. } => "max_message",
                SetupError::Receives { .. } => "receives",
                SetupError::SendDepth { .. } => "send_depth",
                SetupError::SignalInterval { .. } => "signal_interval",
                _ => "ring_size",
            })
        })?;
        within(validate_sizes(self.ring_size, 0, self.peer_receives).is_ok(), "peer_receives")?;
        within(self.receives <= limits.recv_depth, "receives")?;
        within(self.send_depth <= limits.send_depth, "send_depth")?;
        within(self.max_inline <= limits.max_inline, "max_inline")?;
        Ok(Terms {
            peer_ring: Remote { addr: self.peer_ring, key: self.peer_key },
            peer_markers_offset: self.peer_markers_offset,
            peer_receives: self.peer_receives,
            max_message: self.max_message,
            outgoing,
            incoming,
            atomics: self.atomics == 1,
            readable_rings: self.reserved[0] == 1,
            ..Terms::local(&params, limits).with_ring(self.ring_size)
        })
    }

    fn phase(&self) -> Result<Phase, Invalid> {
        let (mut phase, mut bits) = (Phase::empty(), self.phase);
        for (bit, needs) in PHASES {
            if bits & 1 != 0 {
                within(phase.contains(needs), "phase")?;
                phase.insert(bit);
            }
            bits >>= 1;
        }
        within(bits == 0, "phase").map(|()| phase)
    }

    fn credits(&self) -> Result<Credits, Invalid> {
        within(self.credits <= self.peer_receives, "credits")?;
        within(self.credits_owed <= self.receives, "credits_owed")?;
        within(self.next_receive < self.receives, "next_receive")?;
        Ok(Credits { available: self.credits, owed: self.credits_owed })
    }

    fn outbox(&self, terms: &Terms) -> Result<Outbox, Invalid> {
        let Self { ring_size, tail, room, unsent, unannounced, overhang, .. } = *self;
        units(tail, ring_size - 1, "tail")?;
        units(room, ring_size, "room")?;
        units(unsent, ring_size - room, "unsent")?;
        // A trailer announces its own record.
        let most = if terms.outgoing == Mode::Trailer { 0 } else { ring_size - room - unsent };
        units(unannounced, most, "unannounced")?;
        let wraps = unsent > tail;
        let most = if wraps { tail.min(terms.outgoing.record_size(terms.max_message)) } else { 0 };
        units(overhang, most, "overhang")?;
        within(self.send_marker < 2 * terms.markers(), "send_marker")?;
        Ok(Outbox {
            tail,
            limit: tail + room,
            unsent,
            unannounced,
            overhang,
            marker: self.send_marker,
        })
    }

    fn inbox(&self, terms: &Terms) -> Result<Inbox, Invalid> {
        let Self { ring_size, head, arrived, freed, .. } = *self;
        units(head, ring_size - 1, "head")?;
        units(arrived, ring_size, "arrived")?;
        units(freed, ring_size - arrived, "freed")?;
        within(self.recv_marker < 2 * terms.markers(), "recv_marker")?;
        Ok(Inbox {
            next: head,
            arrived,
            pinned: 0,
            taken: freed,
            also_held: 0,
            marker: self.recv_marker,
        })
    }

    fn send_queue(&self) -> Result<SendQueue, Invalid> {
        let Self { send_depth, free_slots, until_signal, until_probe, next_control, .. } = *self;
        within(free_slots <= send_depth, "free_slots")?;
        within((1..=self.signal_interval).contains(&until_signal), "until_signal")?;
        within(until_probe <= send_depth - free_slots, "until_probe")?;
        within(next_control < send_depth, "next_control")?;
        Ok(SendQueue { free: free_slots, until_signal, until_probe, next_control })
    }

    fn counters(&self) -> Result<(Stats, u64), Invalid> {
        within(self.counters.iter().all(|&count| count <= MAX_COUNTER), "counters")?;
        let stats = Stats {
            messages_sent: self.counters[0],
            bytes_sent: self.counters[1],
            messages_received: self.counters[2],
            bytes_received: self.counters[3],
            writes: self.counters[4],
            data_sends: self.counters[5],
            control_sends: self.counters[6],
            doorbells: self.counters[7],
            data_receives: self.counters[8],
            control_receives: self.counters[9],
            ..Stats::default()
        };
        Ok((stats, self.counters[10]))
    }

    /// The offsets may leave gaps: they follow this end's own sizes, not the agreed ones.
    fn areas(&self, terms: &Terms) -> Result<Areas, Invalid> {
        let offsets = Offsets {
            markers: self.markers_offset,
            release_marks: self.release_marks_offset,
            receives: self.receives_offset,
            controls: self.controls_offset,
            end: self.private.len,
        };
        let Offsets { markers, release_marks, receives, controls, end } = offsets;
        let fits = |start: u32, len, next, name| {
            within(start.checked_add(len).is_some_and(|end| end <= next), name)
        };
        let marker_bytes = if terms.incoming.is_polled() { terms.markers() } else { 0 };
        fits(terms.ring_size, record::size(terms.max_message, true), markers, "markers_offset")?;
        fits(markers, marker_bytes, self.exposed.len, "exposed.len")?;
        fits(markers, marker_bytes, release_marks, "release_marks_offset")?;
        fits(release_marks, terms.markers() / u8::BITS, receives, "receives_offset")?;
        fits(receives, terms.receives * RECEIVE_BYTES, controls, "controls_offset")?;
        fits(controls, terms.send_depth * RECEIVE_BYTES, end, "private.len")?;

        let exposed = self.exposed.restore(Area::Exposed)?;
        let private = self.private.restore(Area::Private)?;
        let ends_before = |first: Region, second: Region| {
            first.start.addr().get() + first.len <= second.start.addr().get()
        };
        let disjoint = ends_before(exposed, private) || ends_before(private, exposed);
        require(disjoint, Invalid::Overlap(Area::Exposed, Area::Private))?;
        Ok(Areas::from_parts(Memory { exposed, private }, offsets))
    }
}

impl RegionDescription {
    fn restore(&self, area: Area) -> Result<Region, Invalid> {
        let start = area.pointer(self.start, self.len.into())?;
        Ok(Region { start, len: self.len as usize, addr: self.addr, key: self.key })
    }
}

fn within(holds: bool, field: &'static str) -> Result<(), Invalid> {
    require(holds, Invalid::OutOfRange(field))
}

/// Checks an offset or an amount in the ring.
fn units(bytes: u32, most: u32, field: &'static str) -> Result<(), Invalid> {
    within(bytes <= most && bytes.is_multiple_of(record::UNIT), field)
}
