//! The provider and libmlx5 decode the same completions to the same results.

use immring_core::provider::{
    Completion, CompletionQueue, Event, Flags, Imm, Local, QueuePair, Status, Ticket, Work,
};
use immring_mlx5::Mlx5;
use immring_mlx5_model::{Model, Options, Queue};
use immring_verbs::sys;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::library::Library;
use crate::loopback::{Loopback, finish, set_variable};
use crate::request::Request;

/// What libmlx5 makes of a syndrome that it does not know. The provider keeps the number.
const UNKNOWN: Status = Status::Other(0);

/// libmlx5's result, in the provider's terms.
pub(crate) fn event(completion: &sys::ibv_wc) -> Event {
    Event::Failed(match completion.status {
        sys::IBV_WC_SUCCESS => {
            return match completion.opcode {
                sys::IBV_WC_RECV => Event::Received(completion.byte_len),
                sys::IBV_WC_RECV_RDMA_WITH_IMM => {
                    // SAFETY: both fields of the union are 32-bit integers.
                    let imm = unsafe { completion.__bindgen_anon_1.imm_data };
                    Event::Immediate(Imm::new(u32::from_be(imm)))
                }
                _ => Event::Finished(Ticket(completion.wr_id as u32)),
            };
        }
        sys::IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        sys::IBV_WC_LOC_QP_OP_ERR => Status::LocalOperation,
        sys::IBV_WC_LOC_PROT_ERR => Status::LocalProtection,
        sys::IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        sys::IBV_WC_MW_BIND_ERR => Status::Bind,
        sys::IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        sys::IBV_WC_LOC_ACCESS_ERR => Status::LocalAccess,
        sys::IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalidRequest,
        sys::IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        sys::IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        sys::IBV_WC_RETRY_EXC_ERR => Status::RetriesExhausted,
        sys::IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        sys::IBV_WC_REM_ABORT_ERR => Status::RemoteAborted,
        sys::IBV_WC_GENERAL_ERR => UNKNOWN,
        other => panic!("libmlx5 gave status {other}"),
    })
}

/// The immediate, the length of an arrival and the vendor's syndrome, as libmlx5 gives them.
fn facts(completion: &sys::ibv_wc) -> (Option<Imm>, Option<u32>, Option<u32>) {
    if completion.status != sys::IBV_WC_SUCCESS {
        return (None, None, Some(completion.vendor_err).filter(|&code| code != 0));
    }
    // SAFETY: both fields of the union are 32-bit integers.
    let imm = Imm::new(u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data }));
    let has_imm = completion.wc_flags & sys::IBV_WC_WITH_IMM != 0;
    let has_arrived = completion.opcode & sys::IBV_WC_RECV != 0;
    // The library also sets that flag for a request of its own that had one.
    ((has_imm && has_arrived).then_some(imm), has_arrived.then_some(completion.byte_len), None)
}

/// Gives both sides the same random entries, of every kind and with every syndrome.
fn decode_crafted_entries(model: &Model, entry_bytes: u32) {
    set_variable("MLX5_CQE_SIZE", &entry_bytes.to_string());
    let (mut ours, mut library) = (Loopback::<Mlx5>::new(), Library::new());
    assert_eq!(ours.cq.describe().entry_bytes, entry_bytes);
    // libmlx5 looks a counter up among its requests. For these, the answer is the counter itself.
    library.post(&vec![Request::empty_write(None, Flags::empty()); 16]);
    model.settle();

    let (mut rng, qpn) = (SmallRng::seed_from_u64(0x63_7165), library.number());
    for (kind, syndrome) in
        (0..=255).flat_map(|code| [0, 1, 2, 3, 4, 13, 14].map(|kind| (kind, code)))
    {
        let mut entry: [u8; 64] = rng.random();
        entry[32..36].copy_from_slice(&model.user_index(qpn).to_be_bytes());
        entry[55] = syndrome;
        entry[56..60].copy_from_slice(&qpn.to_be_bytes());
        entry[56] = [0x08, 0x09, 0x0a, 0x10, 0x11, 0x12][rng.random_range(0..6)];
        entry[60..62].copy_from_slice(&rng.random_range(0..16_u16).to_be_bytes());
        let solicited = entry[63] & 2;
        entry[63] = kind << 4 | solicited;
        model.push_cqe(model.cqs_of(qpn).0, &entry);
        model.push_cqe(model.cqs_of(ours.qp.id()).0, &entry);
        // The second is for a report.
        model.push_cqe(model.cqs_of(ours.qp.id()).0, &entry);

        let theirs = library.poll().unwrap();
        let event = match event(&theirs) {
            Event::Failed(UNKNOWN) => Event::Failed(Status::Other(syndrome)),
            event => event,
        };
        let completion = Completion { queue: theirs.qp_num, event };
        assert_eq!(ours.cq.poll(), Some(completion), "{entry:x?}");
        let report = ours.cq.poll_report().unwrap();
        let failed = match kind {
            13 => Some(Work::Request(Ticket(theirs.wr_id as u32))),
            14 => Some(Work::Receive),
            _ => None,
        };
        assert_eq!((report.completion, report.failed), (completion, failed), "{entry:x?}");
        assert_eq!((report.imm, report.len, report.vendor_syndrome), facts(&theirs), "{entry:x?}");
        assert!(ours.cq.poll().is_none() && library.poll().is_none());
    }
}

#[test]
fn crafted_entries_of_64_bytes_decode_alike() {
    Options::new().stepped().run_test(|model| decode_crafted_entries(model, 64));
}

#[test]
fn crafted_entries_of_128_bytes_decode_alike() {
    Options::new().stepped().run_test(|model| decode_crafted_entries(model, 128));
}

#[test]
fn the_devices_errors_and_flushes_decode_alike() {
    Options::new().stepped().run_test(|model| {
        let syndromes = [0x01, 0x02, 0x04, 0x05, 0x06, 0x22].into_iter().chain(0x10..=0x16);
        for (syndrome, queue) in syndromes.flat_map(|s| [(s, Queue::Send), (s, Queue::Receive)]) {
            let (mut ours, mut library) = (Loopback::<Mlx5>::new(), Library::new());
            model.inject_error(ours.qp.id(), queue, syndrome);
            model.inject_error(library.number(), queue, syndrome);
            let batch = vec![Request::empty_write(Some(Imm::new(1)), Flags::empty()); 2];
            for request in &batch {
                let into = Local { addr: 8, len: 8, key: 8 };
                library.post_recv(into);
                // SAFETY: there is room, and an immediate writes nothing to its receive.
                unsafe { ours.qp.post_recv(into) };
                request.post(&mut ours.qp);
            }
            library.post(&batch);
            ours.qp.ring().unwrap();
            model.settle();

            let theirs: Vec<_> = std::iter::from_fn(|| library.poll()).map(|c| event(&c)).collect();
            assert_eq!(theirs.len(), 4);
            assert_eq!(finish(&mut ours.qp, &mut ours.cq), (0, theirs), "{queue:?} {syndrome:#x}");
        }
    });
}
