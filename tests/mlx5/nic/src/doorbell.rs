//! Checks what the driver wrote to the UAR pages since the last step.
//!
//! A page is plain memory here, so only the last write to each place is left.
//! The pages are zeroed after each check, which makes anything nonzero new. A
//! write that another queue's may have covered gets the benefit of the doubt.

use crate::dma::Span;
use crate::table::Table;
use crate::wqe::{BLOCK, RawWqe, UNIT, require};
use crate::{Cq, Host, Qp, State, Violation};

/// Two registers of two halves each start here.
const REGISTERS: usize = 0x800;
const HALF: usize = 256;

fn written_halves(qp: &Qp) -> impl Iterator<Item = Span> + Clone + use<> {
    let uar = qp.uar;
    (0..4).map(move |n| uar.part(REGISTERS + n * HALF, HALF)).filter(|half| half.be64(0) != 0)
}

fn named_qp(half: Span) -> u32 {
    half.be32(4) >> 8
}

pub(crate) fn check(qps: &mut Table<'_, Qp>, cqs: &mut Table<'_, Cq>, host: &mut dyn Host) {
    for qp in qps.iter().filter(|qp| qp.state() != State::Reset) {
        check_send(qp, qps).unwrap_or_else(|violation| host.violation(violation, qp.number));
    }
    for cq in cqs.iter() {
        check_arm(cq, cqs).unwrap_or_else(|violation| host.violation(violation, cq.number));
    }
    clear(qps, cqs);
}

pub(crate) fn clear(qps: &mut Table<'_, Qp>, cqs: &mut Table<'_, Cq>) {
    for qp in qps.iter_mut() {
        written_halves(qp).for_each(Span::clear);
        qp.doorbell_covered = false;
    }
    for cq in cqs.iter_mut() {
        cq.arm_register.clear();
        cq.doorbell_covered = false;
    }
}

/// Removes the unchecked doorbells of a queue pair that is being reset or destroyed.
pub(crate) fn forget_qp(qps: &mut Table<'_, Qp>, qpn: u32) -> Option<()> {
    let (halves, uar) = qps.get(qpn).map(|qp| (written_halves(qp), qp.config.uar))?;
    for half in halves.filter(|&half| named_qp(half) == qpn) {
        half.clear();
        qps.iter_mut().for_each(|qp| qp.doorbell_covered |= qp.config.uar == uar);
    }
    Some(())
}

/// The same for a completion queue.
pub(crate) fn forget_cq(cqs: &mut Table<'_, Cq>, cqn: u32) -> Option<()> {
    let (register, uar) = cqs.get(cqn).map(|cq| (cq.arm_register, cq.config.uar))?;
    if register.be32(4) == cqn {
        register.clear();
        cqs.iter_mut().for_each(|cq| cq.doorbell_covered |= cq.config.uar == uar);
    }
    Some(())
}

fn check_send(qp: &Qp, qps: &Table<'_, Qp>) -> Result<(), Violation> {
    let (first, record) = (qp.requester.posted, qp.send_record());
    let new_blocks = record.wrapping_sub(first);
    let halves = written_halves(qp);
    let mut own = halves.clone().filter(|&half| named_qp(half) == qp.number);
    if u32::from(new_blocks) > qp.config.send_blocks {
        // Reported as an overrun.
        return Ok(());
    }
    // Ringing again for an old WQE is harmless; ringing for one beyond the record is not.
    let beyond = |half: Span| ((half.be32(0) >> 8) as u16).wrapping_sub(record) < 0x8000;
    let is_wqe =
        |half: Span| half.be64(0) == qp.raw_wqe((half.be32(0) >> 8) as u16).unit(0).be64(0);
    if qp.config.send_blocks > 0 {
        let early = own.clone().any(|half| beyond(half) && is_wqe(half));
        require(!early, Violation::MissingRecord)?;
    }

    let new_wqes = core::iter::successors((new_blocks > 0).then(|| qp.raw_wqe(first)), |wqe| {
        let next = wqe.index.wrapping_add(wqe.blocks(record));
        (next != record).then(|| qp.raw_wqe(next))
    });
    let Some(last) = new_wqes.clone().last() else { return Ok(()) };
    let neighbour_rang = qp.doorbell_covered
        || halves.clone().any(|half| {
            let named = qps.get(named_qp(half));
            named
                .is_some_and(|other| other.number != qp.number && other.config.uar == qp.config.uar)
        });
    let Some(half) = own.find(|half| half.be64(0) == last.unit(0).be64(0)) else {
        return match halves.count() {
            _ if neighbour_rang => Ok(()),
            0 => Err(Violation::MissingDoorbell),
            _ => Err(Violation::WrongDoorbell),
        };
    };

    let plain = half.bytes()[8..].iter().all(|&byte| byte == 0);
    let whole_copy = last.ds() * UNIT <= HALF && holds(half, last, last.ds());
    // A plain doorbell leaves the rest of an earlier BlueFlame copy in place.
    let leftover = || {
        let mut earlier = new_wqes.clone().filter(|wqe| wqe.index != last.index);
        neighbour_rang || earlier.any(|wqe| holds(half, wqe, wqe.ds().min(BLOCK / UNIT)))
    };
    require(plain || whole_copy || leftover(), Violation::WrongBlueFlame)
}

/// Whether the register matches the WQE's first `units`, apart from the doorbell word.
fn holds(half: Span, wqe: RawWqe, units: usize) -> bool {
    half.be64(8) == wqe.unit(0).be64(8)
        && (1..units).all(|unit| half.part(unit * UNIT, UNIT).bytes() == wqe.unit(unit).bytes())
}

fn check_arm(cq: &Cq, cqs: &Table<'_, Cq>) -> Result<(), Violation> {
    let (record, is_new) = cq.arm_record();
    let (word, named) = (cq.arm_register.be32(0), cq.arm_register.be32(4));
    if named == cq.number {
        require(word == record, Violation::WrongArmDoorbell)
    } else if !is_new
        || cq.doorbell_covered
        || cqs.get(named).is_some_and(|other| other.config.uar == cq.config.uar)
    {
        Ok(())
    } else if (word, named) == (0, 0) {
        Err(Violation::MissingArmDoorbell)
    } else {
        Err(Violation::WrongArmDoorbell)
    }
}
