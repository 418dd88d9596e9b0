//! The protocol's part of a description, and how a link is written into it.

#![forbid(unsafe_code)]

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::flow::{Phase, State};
use crate::link::Endpoint;
use crate::memory::Region;
use crate::terms::Mode;

/// Registered memory, as [`Region`] has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
#[non_exhaustive]
pub struct RegionDescription {
    /// The first byte for the CPU: a multiple of 8.
    pub start: u64,
    /// The first byte for the device.
    pub addr: u64,
    /// The length in bytes.
    pub len: u32,
    /// The registration's key.
    pub key: u32,
}

/// A link's memory, what its handshake settled, and how far it has come.
///
/// Ring offsets and amounts of ring bytes are multiples of 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C, align(8))]
#[non_exhaustive]
pub struct LinkDescription {
    /// The ring that the peer writes, and its markers.
    pub exposed: RegionDescription,
    /// The mirror of the peer's ring, and the areas at the offsets below.
    pub private: RegionDescription,
    /// Where the markers start, in both regions.
    pub markers_offset: u32,
    /// Where the marks of held messages start.
    pub release_marks_offset: u32,
    /// Where the receive buffers start.
    pub receives_offset: u32,
    /// Where the control buffers start.
    pub controls_offset: u32,

    /// The peer's ring, as its device addresses it.
    pub peer_ring: u64,
    /// That ring's remote key.
    pub peer_key: u32,
    /// Where the peer's markers start.
    pub peer_markers_offset: u32,
    /// How many receives the peer keeps posted.
    pub peer_receives: u32,
    /// The queue pair's id.
    pub queue: u32,
    /// The size of each direction's ring: a power of two.
    pub ring_size: u32,
    /// The longest message.
    pub max_message: u32,
    /// Receives kept posted here.
    pub receives: u32,
    /// Requests that may be unfinished.
    pub send_depth: u32,
    /// One request in this many is signalled.
    pub signal_interval: u32,
    /// The longest payload that is copied into a request.
    pub max_inline: u32,
    /// How this end announces data: 0 immediate, 1 SEND, 2 marker, 3 trailer.
    pub send_mode: u32,
    /// How the peer does.
    pub recv_mode: u32,
    /// 1 if both devices have atomics, or else 0.
    pub atomics: u32,

    /// From bit 0: shut down, FIN sent, FIN-ACK received, FIN received, all before it handed out,
    /// FIN-ACK sent, probe due, return of bytes due.
    pub phase: u32,
    /// The peer's receives that this end may consume.
    pub credits: u32,
    /// Receives posted again, of which the peer has not been told.
    pub credits_owed: u32,
    /// The receive buffer that completes next.
    pub next_receive: u32,
    /// The control buffer to fill next.
    pub next_control: u32,
    /// Requests that may be posted now.
    pub free_slots: u32,
    /// Requests until the next signalled one.
    pub until_signal: u32,
    /// Unfinished requests up to the probe, or zero without one.
    pub until_probe: u32,
    /// Where the next outgoing record starts.
    pub tail: u32,
    /// Free bytes in the peer's ring.
    pub room: u32,
    /// Bytes committed, but not written.
    pub unsent: u32,
    /// Bytes written, but not announced.
    pub unannounced: u32,
    /// How far an unsent record goes past the end of the ring.
    pub overhang: u32,
    /// Markers written, modulo two passes.
    pub send_marker: u32,
    /// Where the next incoming record starts.
    pub head: u32,
    /// Bytes announced by the peer, but not handed out.
    pub arrived: u32,
    /// Bytes released, but not returned.
    pub freed: u32,
    /// Markers found, modulo two passes.
    pub recv_marker: u32,
    /// Words that a reader must refuse unless it knows them. The first is 1 if both rings are
    /// [readable](crate::Params::readable_ring), or else 0. The others are zero.
    pub reserved: [u32; 7],

    /// From [`Stats`](crate::Stats): `messages_sent`, `bytes_sent`, `messages_received`,
    /// `bytes_received`, `writes`, `data_sends`, `control_sends`, `doorbells`, `data_receives` and
    /// `control_receives`. Then how often completions have shown the peer's device to be there.
    /// Each is at most 2^62. The counts of transfers stay behind, as transfers do.
    pub counters: [u64; 11],
}

const _: () = assert!(size_of::<LinkDescription>() == 312);

/// A mode's code is its index.
pub(super) const MODES: [Mode; 4] = [Mode::Imm, Mode::Send, Mode::Marker, Mode::Trailer];

/// The meaning of each bit of `phase`, and the bit without which it cannot be.
pub(super) const PHASES: [(Phase, Phase); 8] = [
    (Phase::SHUTDOWN, Phase::empty()),
    (Phase::FIN_SENT, Phase::SHUTDOWN),
    (Phase::ACK_RECEIVED, Phase::FIN_SENT),
    (Phase::FIN_RECEIVED, Phase::empty()),
    (Phase::ENDED, Phase::FIN_RECEIVED),
    (Phase::ACK_SENT, Phase::ENDED),
    (Phase::PROBE_DUE, Phase::empty()),
    (Phase::RETURN_DUE, Phase::empty()),
];

/// Leaves a counter room to go on, and three of them room to be added up.
pub(super) const MAX_COUNTER: u64 = 1 << 62;

impl RegionDescription {
    fn of(region: Region, len: u32) -> Self {
        let start = region.start.expose_provenance().get() as u64;
        Self { start, addr: region.addr, len: region.len.min(len as usize) as u32, key: region.key }
    }
}

impl LinkDescription {
    /// The link has not failed, and no slot, message or transfer is outstanding.
    pub(crate) fn of(end: &Endpoint) -> Self {
        let State { phase, credits, outbox, inbox, queue, next_receive, failure: _ } = end.state;
        let (terms, stats, (memory, offsets)) = (&end.terms, &end.stats, end.areas.parts());
        let code = |mode| MODES.iter().take_while(|&&other| other != mode).count() as u32;
        let counters = [
            stats.messages_sent,
            stats.bytes_sent,
            stats.messages_received,
            stats.bytes_received,
            stats.writes,
            stats.data_sends,
            stats.control_sends,
            stats.doorbells,
            stats.data_receives,
            stats.control_receives,
            end.answers,
        ];
        Self {
            exposed: RegionDescription::of(memory.exposed, offsets.release_marks),
            private: RegionDescription::of(memory.private, offsets.end),
            markers_offset: offsets.markers,
            release_marks_offset: offsets.release_marks,
            receives_offset: offsets.receives,
            controls_offset: offsets.controls,
            peer_ring: terms.peer_ring.addr,
            peer_key: terms.peer_ring.key,
            peer_markers_offset: terms.peer_markers_offset,
            peer_receives: terms.peer_receives,
            queue: end.queue_id,
            ring_size: terms.ring_size,
            max_message: terms.max_message,
            receives: terms.receives,
            send_depth: terms.send_depth,
            signal_interval: terms.signal_interval,
            max_inline: terms.max_inline,
            send_mode: code(terms.outgoing),
            recv_mode: code(terms.incoming),
            atomics: terms.atomics.into(),
            phase: PHASES.iter().rfold(0, |bits, &(bit, _)| bits << 1 | phase.contains(bit) as u32),
            credits: credits.available,
            credits_owed: credits.owed,
            next_receive,
            next_control: queue.next_control,
            free_slots: queue.free,
            until_signal: queue.until_signal,
            until_probe: queue.until_probe,
            tail: outbox.tail,
            room: outbox.room(),
            unsent: outbox.unsent,
            unannounced: outbox.unannounced,
            overhang: outbox.overhang,
            send_marker: outbox.marker,
            head: inbox.next,
            arrived: inbox.arrived,
            freed: inbox.freed(),
            recv_marker: inbox.marker,
            reserved: [terms.readable_rings.into(), 0, 0, 0, 0, 0, 0],
            counters: counters.map(|count| count.min(MAX_COUNTER)),
        }
    }
}
