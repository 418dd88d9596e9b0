//! A queue pair's description and state.

use crate::cqe::{Cqe, Kind};
use crate::dma::Span;
use crate::nic::Shared;
use crate::receive::{Format, ReceiveQueue};
use crate::requester::Requester;
use crate::responder::Responder;
use crate::wqe::{BLOCK, RawWqe};
use crate::{Host, ReceiveRing};

/// The service that a queue pair gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// RC.
    Reliable,
    /// UD.
    Datagram,
}

/// One half of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

/// A queue pair's state, with the values that verbs gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Idle, with its counters at zero.
    #[default]
    Reset = 0,
    /// Receives may be posted.
    Init = 1,
    /// RTR.
    ReadyToReceive = 2,
    /// RTS.
    ReadyToSend = 3,
    /// Everything posted is flushed.
    Error = 6,
}

/// What is fixed when a queue pair is created.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    /// RC or UD.
    pub transport: Transport,
    /// Its protection domain.
    pub pd: u32,
    /// Reported in each of its completions.
    pub user_index: u32,
    /// The send ring.
    pub send_ring: *mut u8,
    /// 64-byte blocks in the send ring: a power of two up to 32768, or zero.
    pub send_blocks: u32,
    /// The receive ring. Unused with a shared receive queue.
    pub receive_ring: ReceiveRing,
    /// The shared receive queue's number, if it has one.
    pub srq: Option<u32>,
    /// The doorbell record: receive counter, then send counter.
    pub record: *mut u32,
    /// The 4096-byte UAR page that holds its doorbell register.
    pub uar: *mut u8,
    /// Where send completions go.
    pub send_cq: u32,
    /// Where receive completions go.
    pub receive_cq: u32,
    /// Put short received SENDs in the completion, not the buffer.
    pub scatter_receives: bool,
    /// Put short READ and atomic results in the completion, not the buffer.
    pub scatter_results: bool,
    /// WQEs have room for signatures, which the model skips.
    pub signatures: bool,
}

/// The route to the peer. Both ends must describe the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// In bytes.
    pub mtu: u32,
    /// This end's LID.
    pub lid: u16,
    /// This end's GID and the peer's, if packets carry them.
    pub gids: Option<([u8; 16], [u8; 16])>,
    /// Packets travel in UDP.
    pub roce_v2: bool,
    /// This end's partition key, or zero where there are no partitions.
    pub pkey: u16,
}

/// What `ibv_modify_qp` sets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    /// The state to be in.
    pub state: State,
    /// What the peer may do: remote flags from [`access`](crate::access).
    pub access: u32,
    /// The peer's queue pair.
    pub peer: u32,
    /// The route to it.
    pub path: Path,
    /// The first PSN sent.
    pub send_psn: u32,
    /// The first PSN expected.
    pub receive_psn: u32,
    /// The key that datagrams must carry.
    pub qkey: u32,
    /// Zero forbids posting READs and atomics.
    pub max_rd_atomic: u8,
    /// An unanswered request waits 4.096 µs times two to this power; zero means for ever.
    pub timeout: u8,
    /// How often an unanswered request is repeated.
    pub retry_count: u8,
    /// How often a request that found no receive is repeated; 7 means for ever.
    pub rnr_retry: u8,
    /// How long a peer that found no receive should wait, as InfiniBand encodes it.
    pub min_rnr_timer: u8,
}

/// The NIC's state for one queue pair.
#[derive(Debug)]
pub struct Qp {
    pub(crate) number: u32,
    pub(crate) config: QpConfig,
    pub(crate) attributes: Attributes,
    send_ring: Span,
    record: Span,
    pub(crate) uar: Span,
    pub(crate) receives: ReceiveQueue,
    pub(crate) requester: Requester,
    pub(crate) responder: Responder,
    pub(crate) dry_run: bool,
    /// A queue pair that has since gone may have overwritten its doorbell.
    pub(crate) doorbell_covered: bool,
}

impl Qp {
    /// # Safety
    /// As for [`Nic::create_qp`](crate::Nic::create_qp).
    pub(crate) unsafe fn new(number: u32, config: QpConfig) -> Self {
        let format = if config.signatures { Format::Signed } else { Format::Plain };
        // SAFETY: the caller vouches for every pointer in `config`.
        unsafe {
            Self {
                number,
                config,
                attributes: Attributes::default(),
                send_ring: Span::new(config.send_ring, config.send_blocks as usize * BLOCK),
                record: Span::new(config.record.cast(), 8),
                uar: Span::new(config.uar, 4096),
                receives: ReceiveQueue::new(config.receive_ring, config.record, format, config.pd),
                requester: Requester::default(),
                responder: Responder::default(),
                dry_run: false,
                doorbell_covered: false,
            }
        }
    }

    pub(crate) fn modify(&mut self, attributes: Attributes) {
        if attributes.state == State::Reset {
            let requester = self.requester.after_reset();
            // SAFETY: the same memory, which `new`'s caller vouched for.
            *self = Self { requester, ..unsafe { Self::new(self.number, self.config) } };
        } else {
            self.attributes = attributes;
        }
    }

    pub(crate) fn state(&self) -> State {
        self.attributes.state
    }

    pub(crate) fn send_record(&self) -> u16 {
        self.record.record(1) as u16
    }

    pub(crate) fn raw_wqe(&self, index: u16) -> RawWqe {
        RawWqe { ring: self.send_ring, index }
    }

    pub(crate) fn cqe(&self, kind: Kind, counter: u16) -> Cqe {
        Cqe::new(kind, self.number, self.config.user_index, counter)
    }

    /// Completes whatever is posted with a flush error.
    pub(crate) fn flush(&mut self, shared: &mut Shared<'_>, host: &mut dyn Host) {
        self.flush_sends(shared, host);
        self.flush_receives(shared, host);
    }

    /// Finds an overrun without waiting for a message to meet it.
    pub(crate) fn check_receive_record(&mut self, host: &mut dyn Host) {
        let in_use = self.state() != State::Reset && self.config.srq.is_none() && !self.dry_run;
        if in_use && let Err(violation) = self.receives.posted() {
            host.violation(violation, self.number);
        }
    }
}
