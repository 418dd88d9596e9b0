//! A peer on a bare queue pair, which knows only `docs/wire.md` and need not obey it.

use immring_core::Mode;
use immring_core::provider::{
    Access, CompletionQueue, Event, Flags, Imm, QueuePair, Remote, Source,
};
use immring_sim::{Side, SimCompletionQueue, SimQueuePair, open};

use crate::rig::{Buffer, Config, Net, SimLink, SimSetup};

pub(crate) const FIN: u8 = 1;
pub(crate) const FIN_ACK: u8 = 2;
pub(crate) const RING: u32 = 4096;
pub(crate) const MAX_MESSAGE: u32 = 1024;
pub(crate) const RECEIVES: u32 = 8;

/// It always has a receive posted, whatever its HELLO says.
const POSTED: u64 = 128;

pub(crate) fn control(flags: u8, credits: u16, freed: u32, written: u32) -> Vec<u8> {
    [&[1, flags][..], &credits.to_be_bytes(), &freed.to_be_bytes(), &written.to_be_bytes()].concat()
}

pub(crate) fn records_send(records: &[u8]) -> Vec<u8> {
    [&[2, 0, 0, 0, 0, 0, 0, 0], records].concat()
}

pub(crate) fn header(len: u32) -> Vec<u8> {
    [len.to_be_bytes(), [0, 0, 0, 1]].concat()
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().unwrap()
}

/// The connecting end, on side A of an instant device.
pub(crate) struct Rogue {
    pub(crate) net: Net,
    pub(crate) ring: Buffer,
    queue: SimQueuePair<Net>,
    completions: SimCompletionQueue<Net>,
    outgoing: Buffer,
    incoming: Buffer,
    mode: Mode,
    victim_ring: Remote,
    victim_markers: u64,
    tail: u32,
    records: u32,
}

impl Rogue {
    pub(crate) fn new(config: Config) -> (Self, SimSetup) {
        let net = Net::new(config);
        let victim = net.setup(Side::B).unwrap();
        let (mut queue, completions) = open(net.clone(), Side::A);
        let incoming = net.buffer(Side::A, 256, Access::LOCAL_WRITE);
        for _ in 0..POSTED {
            // SAFETY: within the default depth, and the buffer lives as long as the fabric.
            unsafe { queue.post_recv(incoming.region.local(0, 256)) };
        }
        let rogue = Self {
            ring: net.buffer(Side::A, 4 * RING as usize, Access::all()),
            outgoing: net.buffer(Side::A, 2 * RING as usize, Access::empty()),
            net,
            queue,
            completions,
            incoming,
            mode: config.mode,
            victim_ring: Remote { addr: 0, key: 0 },
            victim_markers: 0,
            tail: 0,
            records: 0,
        };
        (rogue, victim)
    }

    pub(crate) fn hello(&self) -> Vec<u8> {
        let offer: u32 = match self.mode {
            Mode::Imm => 1,
            Mode::Send => 2,
            _ => 4,
        };
        let Remote { addr, key } = self.ring.region.remote(0);
        let sizes = [key, RING, MAX_MESSAGE, RECEIVES, 2 * RING].map(u32::to_be_bytes);
        let head = b"immring\0\x01\x01\0\0";
        [&head[..], &offer.to_be_bytes(), &addr.to_be_bytes(), sizes.as_flattened()].concat()
    }

    /// Shakes hands properly.
    pub(crate) fn connect(config: Config) -> (Self, SimLink) {
        let (mut rogue, mut victim) = Self::new(config);
        rogue.send(&rogue.hello());
        assert_eq!(victim.poll(), Ok(true));
        assert_eq!(rogue.arrivals(), [Event::Received(44)]);
        let hello = rogue.last_send(44);
        rogue.victim_ring = Remote {
            addr: u64::from_be_bytes(field(&hello, 16)),
            key: u32::from_be_bytes(field(&hello, 24)),
        };
        rogue.victim_markers = u32::from_be_bytes(field(&hello, 40)).into();
        (rogue, victim.finish())
    }

    /// What has completed since the last call, other than its own requests.
    pub(crate) fn arrivals(&mut self) -> Vec<Event> {
        let mut arrivals = Vec::new();
        while let Some(completion) = self.completions.poll() {
            match completion.event {
                // SAFETY: each ticket is passed on as it is polled.
                Event::Finished(ticket) => _ = unsafe { self.queue.retire(ticket) },
                event => arrivals.push(event),
            }
        }
        arrivals
    }

    pub(crate) fn last_send(&self, len: usize) -> Vec<u8> {
        self.incoming.get(0, len)
    }

    fn stage(&self, bytes: &[u8]) -> Source<'static> {
        self.outgoing.put(0, bytes);
        Source::Registered(self.outgoing.region.local(0, bytes.len() as u32))
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        // SAFETY: no test posts a queue's worth, and the buffer lives as long as the fabric.
        unsafe { self.queue.send(self.stage(bytes), Flags::SIGNALLED) };
        self.queue.ring().unwrap();
    }

    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8], imm: Option<u32>) {
        let to = self.victim_ring.offset(offset);
        // SAFETY: as in `send`.
        unsafe { self.queue.write(self.stage(bytes), to, imm.map(Imm::new), Flags::SIGNALLED) };
        self.queue.ring().unwrap();
    }

    /// Writes and announces a record of `payload`, whose header claims `len` bytes.
    pub(crate) fn record(&mut self, len: u32, payload: &[u8]) {
        let mut record = [&header(len), payload].concat();
        let trailer = usize::from(self.mode == Mode::Trailer);
        record.resize((record.len() + trailer).next_multiple_of(8), 1);
        let size = record.len() as u32;
        self.write(self.tail.into(), &record, (self.mode == Mode::Imm).then_some((size / 8) << 12));
        match self.mode {
            Mode::Send => self.send(&control(0, 0, 0, size)),
            Mode::Marker => self.write(self.victim_markers + u64::from(self.records), &[1], None),
            _ => {}
        }
        (self.tail, self.records) = ((self.tail + size) % RING, self.records + 1);
    }

    pub(crate) fn message(&mut self, payload: &[u8]) {
        self.record(payload.len() as u32, payload);
    }
}
