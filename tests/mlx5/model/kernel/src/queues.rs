//! Creates completion queues, shared receive queues and queue pairs.

use std::os::fd::RawFd;

use immring_mlx5_nic::{CqConfig, QpConfig, ReceiveRing, Transport};

use crate::abi::{CreateCq, CreateQp, CreateQpResponse, CreateSrq, DriverCq, DriverQp, DriverSrq};
use crate::call::{Call, INVALID, Outcome, TABLE_FULL, UNSUPPORTED};
use crate::device::{Device, Kind, Subscriber};
use crate::identity::{COMPLETION_VECTORS, MAX_CQ_ENTRIES, MAX_QUEUE_DEPTH};

const CQ_IGNORE_OVERRUN: u32 = 1 << 1;
const CQ_UAR_PAGE_INDEX: u16 = 1 << 1;

const QP_SIGNATURE: u32 = 1 << 0;
const QP_SCATTER: u32 = 1 << 1;
const QP_ALLOW_SCATTER: u32 = 1 << 8;
const QP_UAR_PAGE_INDEX: u32 = 1 << 10;
const QP_KNOWN_FLAGS: u32 = QP_SIGNATURE | QP_SCATTER | QP_ALLOW_SCATTER | QP_UAR_PAGE_INDEX;

impl Device {
    fn subscribe(&mut self, call: &Call<'_>, queue: (Kind, u32), user_handle: u64, channel: RawFd) {
        let files = [channel, self.contexts[&call.context].async_fd];
        self.outside.subscribers.insert(queue, Subscriber { user_handle, files, sent: [0; 2] });
    }

    pub(crate) fn create_cq(&mut self, mut call: Call<'_>) -> Outcome {
        let request: CreateCq = call.request();
        let flags = call.extension::<CreateCq, u32>();
        let driver = call.driver::<CreateCq, DriverCq>();
        if driver.compression != 0 || driver.flags & CQ_UAR_PAGE_INDEX == 0 {
            return Err(UNSUPPORTED);
        }
        let has_channel = self.outside.event_files.contains_key(&request.channel);
        if request.last_entry >= MAX_CQ_ENTRIES
            || request.vector >= COMPLETION_VECTORS
            || !matches!(driver.entry_size, 64 | 128)
            || (request.channel >= 0 && !has_channel)
        {
            return Err(INVALID);
        }
        let config = CqConfig {
            ring: driver.ring as *mut u8,
            entries: (request.last_entry + 1).next_power_of_two(),
            entry_size: driver.entry_size,
            record: driver.record as *mut u32,
            uar: self.uar(call.context, driver.uar_page.into())?,
            ignore_overrun: flags & CQ_IGNORE_OVERRUN != 0,
        };
        // SAFETY: libmlx5 frees the ring and record only after destroying the queue.
        let cqn = unsafe { self.nic.create_cq(config) }.ok_or(TABLE_FULL)?;
        self.subscribe(&call, (Kind::Cq, cqn), request.user_handle, request.channel);
        let handle = self.add(call.context, Kind::Cq, cqn, &[]);
        call.reply_with_driver([handle, config.entries - 1], cqn)
    }

    pub(crate) fn create_srq(&mut self, mut call: Call<'_>) -> Outcome {
        let CreateSrq { pd, max_wr, max_sge, .. } = call.request();
        let DriverSrq { ring, record } = call.driver::<CreateSrq, _>();
        self.find(call.context, Kind::Pd, pd)?;
        if max_wr >= MAX_QUEUE_DEPTH || max_sge > 31 {
            return Err(INVALID);
        }
        // The library does not send the ring's shape: both sides work it out.
        let entries = (max_wr + 1).next_power_of_two();
        let stride = (16 + 16 * max_sge).next_power_of_two().max(32);
        let ring = ReceiveRing { start: ring as *mut u8, entries, stride };
        // SAFETY: libmlx5 frees the ring and record only after destroying the queue.
        let number =
            unsafe { self.nic.create_srq(ring, record as *mut u32, pd) }.ok_or(TABLE_FULL)?;
        let handle = self.add(call.context, Kind::Srq, number, &[pd]);
        call.reply_with_driver([handle, entries - 1, max_sge, number], number)
    }

    pub(crate) fn create_qp(&mut self, mut call: Call<'_>) -> Outcome {
        let (context, request) = (call.context, call.request::<CreateQp>());
        let [_, create_flags] = call.extension::<CreateQp, [u32; 2]>();
        let driver = call.driver::<CreateQp, DriverQp>();
        let transport = match request.qp_type {
            2 => Transport::Reliable,
            4 => Transport::Datagram,
            _ => return Err(UNSUPPORTED),
        };
        if create_flags != 0 || driver.flags & !QP_KNOWN_FLAGS != 0 {
            return Err(UNSUPPORTED);
        }
        let is_depth = |n: u32| n == 0 || (n.is_power_of_two() && n <= MAX_QUEUE_DEPTH);
        if !is_depth(driver.send_blocks) || !is_depth(driver.receive_entries) {
            return Err(INVALID);
        }

        self.find(context, Kind::Pd, request.pd)?;
        let mut uses = vec![request.pd, request.send_cq, request.receive_cq];
        let mut srq = None;
        if request.has_srq != 0 {
            srq = Some(self.find(context, Kind::Srq, request.srq)?.number);
            uses.push(request.srq);
        }
        let receive_ring = ReceiveRing {
            start: driver.rings as *mut u8,
            entries: driver.receive_entries,
            stride: 1 << driver.receive_shift,
        };
        let receive_bytes = u64::from(receive_ring.entries) << driver.receive_shift;
        let scatter = driver.flags & QP_SCATTER != 0 && transport == Transport::Reliable;
        let always_signals = request.signal_all != 0 || driver.flags & QP_ALLOW_SCATTER != 0;
        let config = QpConfig {
            transport,
            pd: request.pd,
            user_index: driver.user_index,
            send_ring: (driver.rings + receive_bytes) as *mut u8,
            send_blocks: driver.send_blocks,
            receive_ring,
            srq,
            record: driver.record as *mut u32,
            uar: self.uar(context, driver.uar_page)?,
            send_cq: self.find(context, Kind::Cq, request.send_cq)?.number,
            receive_cq: self.find(context, Kind::Cq, request.receive_cq)?.number,
            scatter_receives: scatter,
            scatter_results: scatter && always_signals,
            signatures: driver.flags & QP_SIGNATURE != 0,
        };
        // SAFETY: libmlx5 frees the rings and record only after destroying the queue pair.
        let qpn = unsafe { self.nic.create_qp(config) }.ok_or(TABLE_FULL)?;
        self.subscribe(&call, (Kind::Qp, qpn), request.user_handle, -1);
        let (handle, capabilities) =
            (self.add(context, Kind::Qp, qpn, &uses), request.capabilities);
        let attributes = &mut self.find(context, Kind::Qp, handle)?.attributes;
        (attributes.capabilities, attributes.signal_all) = (capabilities, request.signal_all);
        call.reply(CreateQpResponse { handle, qpn, capabilities, reserved: 0 })
    }
}
