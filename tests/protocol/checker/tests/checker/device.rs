//! One end of a device that takes every liberty, as plain data.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use crate::config::{Config, Form, Transport};
use crate::flaw::{Flaw, require};

/// Fills memory whose content no longer matters. States that differ only there become one, and
/// a link that does read it finds nonsense.
pub(crate) const BLANK: u8 = 0xee;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Device {
    pub(crate) requests: Vec<Request>,
    pub(crate) completions: VecDeque<Completion>,
    /// Requests posted and not retired.
    pub(crate) unfinished: u32,
    /// Receives posted and not consumed.
    pub(crate) receives: u32,
    /// Placed, but hidden from the CPU.
    pub(crate) unseen: Vec<(usize, Rc<[u8]>)>,
    pub(crate) disconnected: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    /// `None` once it has been carried out.
    pub(crate) work: Option<Work>,
    pub(crate) signalled: bool,
    pub(crate) fenced: bool,
    /// On iWARP, this can come before the work.
    pub(crate) reported: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    /// `pieces` are the parts of the payload that are yet to be placed.
    Write {
        from: Payload,
        to: usize,
        imm: Option<u32>,
        pieces: Vec<Range<usize>>,
    },
    Send(Payload),
    Fragment {
        fragment: Fragment,
        reads: bool,
    },
    Probe {
        reads: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Payload {
    Copied(Rc<[u8]>),
    /// A span of the private region, fetched as late as possible.
    Registered(Range<usize>),
}

/// Part of a transfer. No bytes move: what matters is when it happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fragment {
    pub(crate) index: u32,
    pub(crate) last: bool,
    pub(crate) noted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Completion {
    Finished(u32),
    Received(Rc<[u8]>),
    Immediate(u32),
    Failed,
}

/// What one step of a device does to the other end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Packet {
    Write { to: usize, bytes: Rc<[u8]>, imm: Option<u32> },
    Send(Rc<[u8]>),
    Fragment(Fragment),
    Probe,
    Disconnect,
}

impl Device {
    /// Every way to carry out one request, or one piece of one.
    pub(crate) fn transmissions(&self, config: &Config, private: &[u8]) -> Vec<(Self, Packet)> {
        let mut steps = Vec::new();
        let mut overtaking_read = false;
        let mut overtaking_write = false;
        for (index, request) in self.requests.iter().enumerate() {
            let Some(work) = &request.work else { continue };
            let is_plain_write = matches!(work, Work::Write { imm: None, .. });
            if (overtaking_read && request.fenced) || (overtaking_write && !is_plain_write) {
                break;
            }
            // READs keep their order among themselves.
            if !(overtaking_read && work.reads()) {
                for (rest, packet) in work.steps(config, private) {
                    let mut next = self.clone();
                    next.requests[index].fenced &= rest.is_some();
                    next.requests[index].work = rest;
                    next.forget_finished();
                    steps.push((next, packet));
                }
            }
            if work.reads() {
                overtaking_read = true;
            } else if is_plain_write && config.reorders_writes {
                overtaking_write = true;
            } else {
                break;
            }
        }
        steps
    }

    /// Completes the oldest signalled request, if it and all before it can be.
    ///
    /// Only a poll can tell when that happened, and it commutes with the receives ahead of it.
    /// So it is not a step of its own: each call is tried with each number of such completions.
    pub(crate) fn report(&self, config: &Config) -> Option<Self> {
        let first = self.requests.iter().position(|request| !request.reported)?;
        let count = 1 + self.requests[first..].iter().position(|request| request.signalled)?;
        let mut next = self.clone();
        for request in &mut next.requests[first..first + count] {
            let buffered = |work: &Work| config.transport == Transport::Iwarp && !work.reads();
            request.work.as_ref().is_none_or(buffered).then_some(())?;
            (request.reported, request.signalled) = (true, false);
        }
        next.forget_finished();
        next.completions.insert(self.unpolled_reports(), Completion::Finished(count as u32));
        Some(next)
    }

    pub(crate) fn unpolled_reports(&self) -> usize {
        self.completions.iter().filter(|entry| matches!(entry, Completion::Finished(_))).count()
    }

    fn forget_finished(&mut self) {
        self.requests.retain(|request| request.work.is_some() || !request.reported);
    }

    pub(crate) fn consume_receive(&mut self, completion: Completion) -> Result<(), Flaw> {
        self.receives = self.receives.checked_sub(1).ok_or(Flaw::ReceiverNotReady)?;
        self.completions.push_back(completion);
        Ok(())
    }

    /// Unless the link clears its ring itself, released records are blank and all else is live.
    pub(crate) fn place(
        &mut self,
        config: &Config,
        (to, bytes): (usize, &Rc<[u8]>),
        exposed: &mut [u8],
        blanked: bool,
    ) -> Result<(), Flaw> {
        let span = exposed.get_mut(to..to + bytes.len()).ok_or(Flaw::DeviceMisused)?;
        if config.is_in_ring(to) {
            require(!blanked || span.iter().all(|&byte| byte == BLANK), Flaw::Overwritten)?;
            if config.weak_memory {
                self.unseen.push((to, bytes.clone()));
                self.unseen.sort();
                return Ok(());
            }
        }
        span.copy_from_slice(bytes);
        Ok(())
    }

    /// Even a request that was carried out may fail, since its acknowledgement can be lost.
    pub(crate) fn disconnect(&mut self) {
        self.requests.clear();
        self.completions.push_back(Completion::Failed);
        self.disconnected = true;
    }

    /// Whether anything but returns, FIN-ACK and probes is still undelivered.
    pub(crate) fn holds_data_or_fin(&self, private: &[u8]) -> bool {
        self.requests.iter().filter_map(|request| request.work.as_ref()).any(|work| match work {
            Work::Send(from) => !matches!(from.bytes(private), [1, 0 | 2, .., 0, 0, 0, 0]),
            work => !matches!(work, Work::Probe { .. }),
        })
    }

    /// The spans of the private region that are yet to be fetched.
    pub(crate) fn sources(&self) -> impl Iterator<Item = Range<usize>> {
        self.requests.iter().filter_map(|request| match &request.work {
            Some(Work::Write { from: Payload::Registered(span), .. })
            | Some(Work::Send(Payload::Registered(span))) => Some(span.clone()),
            _ => None,
        })
    }
}

impl Work {
    fn reads(&self) -> bool {
        matches!(self, Self::Probe { reads: true } | Self::Fragment { reads: true, .. })
    }

    /// Each possible next packet, with what is left afterwards.
    fn steps(&self, config: &Config, private: &[u8]) -> Vec<(Option<Self>, Packet)> {
        let packet = match self {
            Self::Send(from) => Packet::Send(from.bytes(private).into()),
            Self::Fragment { fragment, .. } => Packet::Fragment(*fragment),
            Self::Probe { .. } => Packet::Probe,
            &Self::Write { ref from, to, imm, ref pieces } => {
                let step = |index| {
                    let mut pieces = pieces.clone();
                    let piece = pieces.remove(index);
                    let rest = (!pieces.is_empty()).then(|| Self::Write {
                        from: from.clone(),
                        to,
                        imm,
                        pieces,
                    });
                    let to = to + piece.start;
                    (rest, Packet::Write { to, bytes: from.bytes(private)[piece].into(), imm })
                };
                let choices = if config.form == Form::Marker { pieces.len() } else { 1 };
                return (0..choices).map(step).collect();
            }
        };
        vec![(None, packet)]
    }
}

/// Where a WRITE falls into pieces: wherever a receiver that polls memory could tell.
pub(crate) fn pieces(form: Form, bytes: &[u8]) -> Vec<Range<usize>> {
    let len = bytes.len();
    let mut cuts = vec![0];
    match form {
        Form::Imm | Form::Send => cuts.push(len),
        Form::Marker if len < 8 => cuts.extend(1..=len),
        Form::Marker => cuts.extend([8, len - 1, len]),
        Form::Trailer => {
            while let Some(&start) = cuts.last().filter(|&&start| start < len) {
                let payload = u32::from_be_bytes(bytes[start..start + 4].try_into().unwrap());
                let end = len.min(start + ((payload as usize + 16) & !7));
                cuts.extend([start + 7, end - 1, end]);
            }
        }
    }
    cuts.windows(2).map(|cut| cut[0]..cut[1]).collect()
}

impl Payload {
    pub(crate) fn bytes<'a>(&'a self, private: &'a [u8]) -> &'a [u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Registered(span) => &private[span.clone()],
        }
    }
}
