//! The functions of `mlx5_model.h`, which documents them.

use std::ffi::{c_int, c_long};

use immring_mlx5_nic::{Nic, Queue};

use crate::call::fill;
use crate::process::with_device;

fn status(found: Option<()>) -> c_int {
    if found.is_some() { 0 } else { -1 }
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_step() -> c_int {
    with_device(|device| device.step()).into()
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_set_stepped(stepped: c_int) {
    with_device(|device| device.set_stepped(stepped != 0));
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_set_present(present: c_int) -> c_int {
    status(with_device(|device| if present == 0 { device.remove() } else { device.restore() }))
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_expect_violations() {
    with_device(|device| device.outside.report.expected = true);
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_take_violation(out: &mut [u8; 64]) -> c_int {
    let Some(name) = with_device(|device| device.outside.report.take()) else { return 0 };
    out.fill(0);
    fill(&mut out[..63], name.as_bytes());
    1
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_count(counter: c_int) -> u64 {
    let (nic, commands) = with_device(|device| (device.nic.counters(), device.commands));
    let totals = [
        nic.requests,
        nic.bytes,
        nic.receives,
        nic.completions,
        nic.events,
        nic.rnr_naks,
        commands,
    ];
    totals[counter as usize]
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_inject_error(qpn: u32, queue: c_int, syndrome: u8) -> c_int {
    let queue = [Queue::Send, Queue::Receive][queue as usize];
    status(with_device(|device| device.nic.inject_error(qpn, queue, syndrome)))
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_dry_run(qpn: u32) -> c_int {
    status(with_device(|device| device.nic.dry_run(qpn)))
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_push_cqe(cqn: u32, cqe: &[u8; 64]) -> c_int {
    status(with_device(|device| device.nic.push_cqe(cqn, *cqe, &mut device.outside)))
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_model_describe_qp(qpn: u32, out: &mut [u32; 3]) -> c_int {
    let found = with_device(|device| device.nic.query_qp(qpn));
    status(found.map(|(qp, _)| *out = [qp.user_index, qp.send_cq, qp.receive_cq]))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5_model_peek(
    region: c_int,
    number: u32,
    out: *mut u8,
    room: usize,
) -> c_long {
    with_device(|device| {
        let Some((start, len)) = locate(&device.nic, region, number) else { return -1 };
        // SAFETY: the queue lives while the device is locked, and the caller has `room` bytes.
        unsafe { out.copy_from(start, room.min(len as usize)) };
        len as c_long
    })
}

fn locate(nic: &Nic<'_>, region: c_int, number: u32) -> Option<(*mut u8, u32)> {
    let (qp, cq) = (nic.query_qp(number).map(|(config, _)| config), nic.query_cq(number));
    match region {
        0 => qp.map(|qp| (qp.send_ring, qp.send_blocks * 64)),
        1 => qp.map(|qp| qp.receive_ring).map(|ring| (ring.start, ring.entries * ring.stride)),
        2 => qp.map(|qp| (qp.record.cast(), 8)),
        3 => qp.map(|qp| (qp.uar.wrapping_add(0x800), 0x400)),
        4 => cq.map(|cq| (cq.ring, cq.entries * cq.entry_size)),
        5 => cq.map(|cq| (cq.record.cast(), 8)),
        6 => cq.map(|cq| (cq.uar.wrapping_add(0x20), 8)),
        _ => None,
    }
}
