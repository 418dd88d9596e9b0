//! MODIFY_QP and QUERY_QP.
//!
//! The fabric has one port, so an address is known to be wrong at once. Hardware
//! would accept some of these and then run out of retries.

use std::net::Ipv6Addr;

use immring_mlx5_nic::{Attributes, Path, State, Transport, access};

use crate::abi::{Destination, ModifyQp, QueryQpResponse};
use crate::call::{Call, INVALID, Outcome, Refusal, UNSUPPORTED};
use crate::contract::Port;
use crate::device::{Device, Kind};
use crate::identity::{MAX_RD_ATOMIC, active_mtu};

// `ibv_qp_attr_mask`.
const STATE: u32 = 1 << 0;
const CURRENT_STATE: u32 = 1 << 1;
const ACCESS: u32 = 1 << 3;
const PKEY_INDEX: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const QKEY: u32 = 1 << 6;
const ADDRESS: u32 = 1 << 7;
const PATH_MTU: u32 = 1 << 8;
const TIMEOUT: u32 = 1 << 9;
const RETRY_COUNT: u32 = 1 << 10;
const RNR_RETRY: u32 = 1 << 11;
const RQ_PSN: u32 = 1 << 12;
const MAX_READS: u32 = 1 << 13;
const MIN_RNR_TIMER: u32 = 1 << 15;
const SQ_PSN: u32 = 1 << 16;
const MAX_PEER_READS: u32 = 1 << 17;
const MIGRATION_STATE: u32 = 1 << 18;
const DEST_QPN: u32 = 1 << 20;

const LOW_24: u32 = 0xff_ffff;

fn check(holds: bool, name: &'static str, detail: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(Refusal::Violation(libc::EINVAL, name, detail())) }
}

/// The attributes that a transition requires, and the others that it allows.
fn transition(transport: Transport, from: State, to: State) -> Option<(u32, u32)> {
    use State::*;
    let reliable = transport == Transport::Reliable;
    let key = if reliable { ACCESS } else { QKEY };
    let if_reliable = |mask| if reliable { mask } else { 0 };
    let while_sending = CURRENT_STATE | key | if_reliable(MIN_RNR_TIMER | MIGRATION_STATE);
    Some(match (from, to) {
        (Reset, Init) => (PKEY_INDEX | PORT | key, 0),
        (Init, Init) => (0, PKEY_INDEX | PORT | key),
        (Init, ReadyToReceive) => (
            if_reliable(ADDRESS | PATH_MTU | DEST_QPN | RQ_PSN | MAX_PEER_READS | MIN_RNR_TIMER),
            PKEY_INDEX | key,
        ),
        (ReadyToReceive, ReadyToSend) => {
            (SQ_PSN | if_reliable(TIMEOUT | RETRY_COUNT | RNR_RETRY | MAX_READS), while_sending)
        }
        (ReadyToSend, ReadyToSend) => (0, while_sending),
        (Reset, Error) => return None,
        (_, Reset | Error) => (0, 0),
        _ => return None,
    })
}

/// Checks an address against the port. The path's MTU is left at zero.
pub(crate) fn route(port: Port, to: &Destination) -> Outcome<Path> {
    check(to.port == 1, "WrongPort", || format!("the address names port {}, not 1", to.port))?;
    check(port == Port::Roce || to.dlid == port.lid(), "WrongLid", || {
        format!("no port has LID {:#x}; this one has {:#x}", to.dlid, port.lid())
    })?;
    // The driver would drop the bits that do not fit.
    let levels = if port == Port::Roce { 8 } else { 16 };
    check(to.sl < levels, "AttributeOutOfRange", || format!("sl is {}, of {levels}", to.sl))?;
    let path = Path { lid: port.lid(), ..Path::default() };
    if to.is_global == 0 {
        check(port != Port::Roce, "WrongGid", || "RoCE needs a global route".into())?;
        return Ok(path);
    }
    let source = port.gids().get(usize::from(to.sgid_index));
    check(source.is_some(), "WrongGid", || format!("GID index {} is empty", to.sgid_index))?;
    let (source, peer) = (source.ok_or(INVALID)?, u128::from_be_bytes(to.dgid));
    // Each of the port's addresses is on a network of its own.
    check(peer == source.value, "WrongGid", || {
        format!("{} is out of reach of GID index {}", Ipv6Addr::from(peer), to.sgid_index)
    })?;
    Ok(Path { gids: Some((source.value.to_be_bytes(), to.dgid)), roce_v2: source.roce_v2, ..path })
}

/// Checks the attributes in the request's mask and copies them.
fn merge(port: Port, request: &ModifyQp, saved: &mut QueryQpResponse) -> Outcome {
    macro_rules! take {
        ($($bit:ident: $field:ident $(in $range:expr, else $name:literal)?;)*) => {$(
            if request.mask & $bit != 0 {
                let value = request.$field;
                $(check($range.contains(&value), $name, || {
                    format!("{} is {value}, outside {:?}", stringify!($field), $range)
                })?;)?
                saved.$field = value;
            }
        )*};
    }
    take! {
        ACCESS: access;
        QKEY: qkey;
        ADDRESS: destination;
        RQ_PSN: rq_psn;
        SQ_PSN: sq_psn;
        MIGRATION_STATE: migration_state;
        PORT: port in 1..=1, else "WrongPort";
        PATH_MTU: path_mtu in 1..=active_mtu(port), else "WrongMtu";
        PKEY_INDEX: pkey_index in 0..port.pkeys().len() as u16, else "AttributeOutOfRange";
        DEST_QPN: dest_qpn in 0..=LOW_24, else "AttributeOutOfRange";
        TIMEOUT: timeout in 0..=31, else "AttributeOutOfRange";
        RETRY_COUNT: retry_count in 0..=7, else "AttributeOutOfRange";
        RNR_RETRY: rnr_retry in 0..=7, else "AttributeOutOfRange";
        MIN_RNR_TIMER: min_rnr_timer in 0..=31, else "AttributeOutOfRange";
        MAX_READS: max_rd_atomic in 0..=MAX_RD_ATOMIC, else "AttributeOutOfRange";
        MAX_PEER_READS: max_dest_rd_atomic in 0..=MAX_RD_ATOMIC, else "AttributeOutOfRange";
    }
    // The kernel cuts these down without complaint.
    (saved.rq_psn, saved.sq_psn) = (saved.rq_psn & LOW_24, saved.sq_psn & LOW_24);
    Ok(())
}

impl Device {
    pub(crate) fn modify_qp(&mut self, call: Call<'_>) -> Outcome {
        use State::*;
        let (request, port) = (call.request::<ModifyQp>(), self.settings.port);
        let object = self.find(call.context, Kind::Qp, request.handle)?;
        let (qpn, mut saved) = (object.number, object.attributes);
        if [Reset as u8, Error as u8].contains(&request.state) {
            self.catch_up();
        }
        let (config, before) = self.nic.query_qp(qpn).ok_or(INVALID)?;

        let (from, mut state) = (before.state, before.state);
        if request.mask & STATE != 0 {
            let mut known = [Reset, Init, ReadyToReceive, ReadyToSend, Error].into_iter();
            state = known.find(|&state| state as u8 == request.state).ok_or(UNSUPPORTED)?;
        }
        let rule = transition(config.transport, from, state);
        check(rule.is_some(), "BadTransition", || format!("{from:?} does not lead to {state:?}"))?;
        let (required, optional) = rule.ok_or(INVALID)?;
        let (missing, extra) =
            (required & !request.mask, request.mask & !(required | optional | STATE));
        check(missing == 0, "MissingAttribute", || {
            format!("{from:?} to {state:?} also needs attribute mask {missing:#x}")
        })?;
        check(extra == 0, "UnexpectedAttribute", || {
            format!("{from:?} to {state:?} does not take attribute mask {extra:#x}")
        })?;
        merge(port, &request, &mut saved)?;

        let mut path = Path { lid: port.lid(), ..before.path };
        if request.mask & ADDRESS != 0 {
            path = Path { mtu: 128 << saved.path_mtu, ..route(port, &saved.destination)? };
        }
        path.pkey = port.pkeys()[usize::from(saved.pkey_index)];
        // As in the kernel's driver, a responder with no READ resources allows only WRITE.
        let allowed = if saved.max_dest_rd_atomic == 0 { access::REMOTE_WRITE } else { !0 };
        let attributes = Attributes {
            state,
            access: saved.access & allowed,
            peer: saved.dest_qpn,
            path,
            send_psn: saved.sq_psn,
            receive_psn: saved.rq_psn,
            qkey: saved.qkey,
            max_rd_atomic: saved.max_rd_atomic,
            timeout: saved.timeout,
            retry_count: saved.retry_count,
            rnr_retry: saved.rnr_retry,
            min_rnr_timer: saved.min_rnr_timer,
        };
        self.nic.modify_qp(qpn, attributes, &mut self.outside);
        self.find(call.context, Kind::Qp, request.handle)?.attributes = saved;
        if state == Error {
            self.catch_up();
        }
        Ok(())
    }

    pub(crate) fn query_qp(&mut self, mut call: Call<'_>) -> Outcome {
        let object = self.find(call.context, Kind::Qp, call.request())?;
        let (qpn, saved) = (object.number, object.attributes);
        let state = self.nic.query_qp(qpn).ok_or(INVALID)?.1.state as u8;
        call.reply(QueryQpResponse { state, current_state: state, ..saved })
    }
}
