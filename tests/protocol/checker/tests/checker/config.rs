//! What to explore. Sizes of messages are given as the sizes of their records.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Roce,
    Iwarp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Imm,
    Send,
    Marker,
    Trailer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Bulk {
    Write,
    Read,
    Atomic,
    /// A WRITE of a list, with a page for each fragment.
    Pages,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Messages,
    Writer,
    Reader,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    pub(crate) transport: Transport,
    pub(crate) form: Form,
    pub(crate) ring: u32,
    pub(crate) max_inline: u32,
    /// Either end may shut down at any time, and then closes and destroys its queue pair.
    pub(crate) closes: bool,
    /// After `WouldBlock` an application only repeats that call, and only after a completion.
    pub(crate) sleeps: bool,
    /// Records stay invisible to the CPU until a barrier or a completion.
    pub(crate) weak_memory: bool,
    /// A WRITE may be placed ahead of an earlier one, which polled delivery rules out.
    pub(crate) reorders_writes: bool,
    /// The connector, and the acceptor.
    pub(crate) ends: [Role; 2],
}

/// One end's resources, and what its application may do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Role {
    pub(crate) service: Service,
    pub(crate) receives: u32,
    /// `None` is the least that the form allows.
    pub(crate) send_depth: Option<u32>,
    pub(crate) sends: &'static [u32],
    pub(crate) commits: &'static [u32],
    /// Each with or without a note. Two may be outstanding.
    pub(crate) transfers: &'static [Bulk],
    pub(crate) fragments: u32,
    /// Whether the window closes after four fragments.
    pub(crate) narrow_window: bool,
    /// Whether it may try to cancel a transfer.
    pub(crate) cancels: bool,
    /// How many messages and transfers it may start. `None` is no limit.
    pub(crate) budget: Option<u32>,
    /// How many messages it may hold at once.
    pub(crate) holds: usize,
    pub(crate) probes: bool,
}

/// An end with the least resources, which only receives.
pub(crate) const QUIET: Role = Role {
    service: Service::Messages,
    receives: 3,
    send_depth: None,
    sends: &[],
    commits: &[],
    transfers: &[],
    fragments: 2,
    narrow_window: false,
    cancels: false,
    budget: None,
    holds: 1,
    probes: false,
};

pub(crate) const fn sender(sends: &'static [u32]) -> Role {
    Role { sends, ..QUIET }
}

pub(crate) const fn committer(commits: &'static [u32]) -> Role {
    Role { commits, ..QUIET }
}

/// The two ends of a latest-value channel.
pub(crate) const fn latest(value: &'static [u32; 1]) -> [Role; 2] {
    [Role { service: Service::Writer, ..sender(value) }, Role { service: Service::Reader, ..QUIET }]
}

pub(crate) const fn roce(form: Form, ends: [Role; 2]) -> Config {
    Config {
        transport: Transport::Roce,
        form,
        ring: 256,
        // Control messages are inline, and records are not.
        max_inline: 12,
        closes: false,
        sleeps: false,
        weak_memory: false,
        reorders_writes: false,
        ends,
    }
}

pub(crate) const fn iwarp(form: Form, ends: [Role; 2]) -> Config {
    Config { transport: Transport::Iwarp, max_inline: 256, ..roce(form, ends) }
}

impl Config {
    pub(crate) const fn closing(self) -> Self {
        Self { closes: true, ..self }
    }

    pub(crate) const fn sleeping(self) -> Self {
        Self { sleeps: true, ..self }
    }

    pub(crate) const fn with_ring(self, ring: u32) -> Self {
        Self { ring, ..self }
    }

    pub(crate) fn is_polled(&self) -> bool {
        matches!(self.form, Form::Marker | Form::Trailer)
    }

    pub(crate) fn largest_record(&self) -> u32 {
        match self.ends[0].service {
            Service::Messages => self.ring / 4 * 3,
            _ => self.ends[0].sends[0],
        }
    }

    /// Whether this offset of the exposed region lies in the ring, and not among the markers.
    pub(crate) fn is_in_ring(&self, offset: usize) -> bool {
        offset < (self.ring + self.largest_record()) as usize
    }
}

/// The payload that makes a record of `size` bytes, with or without a trailer.
pub(crate) const fn payload_len(size: u32) -> u32 {
    size - 9
}
