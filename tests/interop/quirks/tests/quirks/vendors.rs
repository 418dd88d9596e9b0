//! Other vendors' NICs, under the verbs provider.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::{fs, iter, mem, ptr, slice};

use immring::transfer::{Rights, Transfer};
use immring::{Config, ErrorKind, Provider};
use immring_quirks::{Call, Shim};
use immring_verbs::sys::{self, ibv_context, ibv_qp, ibv_send_wr};

use crate::site::{PATIENCE, Site};

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
type Tamper = Box<dyn FnMut(u32, &mut ibv_send_wr) + Send>;

/// The library's own function, and what sees each request first, with its queue pair's number.
static POSTING: Mutex<(Option<PostSend>, Option<Tamper>)> = Mutex::new((None, None));

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let (real, tamper) = &mut *POSTING.lock().unwrap();
    // SAFETY: the arguments are those of `ibv_post_send`.
    unsafe {
        for request in
            iter::successors(Some(list), |&it| Some((*it).next).filter(|it| !it.is_null()))
        {
            tamper.as_mut().unwrap()((*qp).qp_num, &mut *request);
        }
        real.unwrap()(qp, list, bad)
    }
}

/// Makes the call. A device that it opens is `vendor`'s, and is also given to `adjust`.
fn forward_as(vendor: u32, call: Call, adjust: impl Fn(&mut ibv_context)) -> usize {
    let (name, [context, attr, ..]) = (call.name, call.arguments);
    // SAFETY: the call is unchanged, and those are its arguments.
    unsafe {
        let result = call.forward();
        if name == "ibv_query_device" {
            (*(attr as *mut sys::ibv_device_attr)).vendor_id = vendor;
            let context = &mut *(context as *mut ibv_context);
            // The library makes this call too, later on.
            if !ptr::fn_addr_eq(context.ops.post_send.unwrap(), post_send as PostSend) {
                POSTING.lock().unwrap().0 = context.ops.post_send.replace(post_send);
                adjust(context);
            }
        }
        result
    }
}

fn tamper(with: impl FnMut(u32, &mut ibv_send_wr) + Send + 'static) {
    POSTING.lock().unwrap().1 = Some(Box::new(with));
}

mod on_model {
    use super::*;

    const MICROSOFT: u32 = 0x1414;

    /// In Linux 6.12 its driver gives no vendor, which is then found in sysfs.
    #[test]
    #[ignore = "needs the model: run `cargo xtask test`"]
    fn mana_is_sent_no_inline_data() {
        let (shim, site) = (Shim::take(), Site::model(Provider::VERBS));
        let sysfs = tempfile::tempdir().unwrap();
        fs::create_dir(sysfs.path().join("device")).unwrap();
        fs::write(sysfs.path().join("device/vendor"), "0x1414\n").unwrap();
        tamper(|_, request| request.send_flags &= !sys::IBV_SEND_INLINE);
        for vendor in [MICROSOFT, 0] {
            // The library reads GIDs from the device's folder, so that is put back once it is open.
            let (planted, real) =
                (format!("{}\0", sysfs.path().display()), Arc::new(OnceLock::new()));
            let saved = real.clone();
            shim.replace(move |call| {
                forward_as(vendor, call, |context| {
                    // SAFETY: an open context has its device.
                    let folder = unsafe { &mut (*context.device).ibdev_path };
                    saved.set(*folder).unwrap();
                    if vendor == 0 {
                        iter::zip(folder, planted.bytes()).for_each(|(to, byte)| *to = byte as _);
                    }
                })
            });
            let context = immring_verbs::Context::open("mlx5_0").unwrap();
            // SAFETY: as above.
            unsafe { (*(*context.as_ptr()).device).ibdev_path = *real.get().unwrap() };

            let (a, b) = site.pair(&site.config);
            a.send(b"short").unwrap();
            assert_eq!(b.recv().unwrap().unwrap().to_vec(), b"short");
        }
    }

    #[test]
    #[ignore = "needs the model: run `cargo xtask test`"]
    fn a_ring_that_a_port_cannot_fill_in_one_request_is_refused() {
        type Query =
            unsafe extern "C" fn(*mut ibv_context, u8, *mut sys::ibv_port_attr, usize) -> c_int;
        static REAL: Mutex<Option<Query>> = Mutex::new(None);
        unsafe extern "C" fn query(
            context: *mut ibv_context,
            port: u8,
            attr: *mut sys::ibv_port_attr,
            len: usize,
        ) -> c_int {
            // SAFETY: the arguments are those of `ibv_query_port`.
            unsafe {
                let code = REAL.lock().unwrap().unwrap()(context, port, attr, len);
                (*attr).max_msg_sz = 1 << 20;
                code
            }
        }

        let (shim, site) = (Shim::take(), Site::model(Provider::VERBS));
        tamper(|_, _| {});
        shim.replace(|call| {
            forward_as(MICROSOFT, call, |context| {
                let offset = mem::offset_of!(sys::verbs_context, context);
                let whole =
                    (&raw mut *context).wrapping_byte_sub(offset).cast::<sys::verbs_context>();
                // SAFETY: every provider's context is the end of one of these.
                *REAL.lock().unwrap() = unsafe { (*whole).query_port.replace(query) };
            })
        });
        drop(site.pair(&site.config.clone().ring_size(1 << 20)));
        let error = site.refusal(&site.config.clone().ring_size(2 << 20));
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("bytes in one request"), "{error}");
    }
}

mod in_guest {
    use super::*;

    const CHELSIO: u32 = 0x1425;

    type PollCq = unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int;

    static NIC: LazyLock<Mutex<Chelsio>> = LazyLock::new(Mutex::default);

    /// What a Chelsio NIC would know, and siw does not care about.
    #[derive(Default)]
    struct Chelsio {
        real_poll: Option<PollCq>,
        /// For each key, its rights, and the distance from its address to siw's.
        keys: HashMap<u32, (u32, u64)>,
        /// The queue pair of each READ whose completion has not been polled.
        reading: Vec<u32>,
        faults: Vec<&'static str>,
    }

    impl Chelsio {
        fn post(&mut self, qp: u32, request: &mut ibv_send_wr) {
            if request.opcode == sys::IBV_WR_SEND {
                return;
            }
            // SAFETY: it is a WRITE or a READ, with at most one segment.
            let (remote, local) = unsafe { (&mut request.wr.rdma, &mut *request.sg_list) };
            let key = |key| self.keys.get(&key).copied().unwrap_or_default();
            remote.remote_addr = remote.remote_addr.wrapping_add(key(remote.rkey).1);
            local.addr = local.addr.wrapping_add(key(local.lkey).1);
            let is_read = request.opcode == sys::IBV_WR_RDMA_READ;
            let is_open = key(local.lkey).0 & sys::IBV_ACCESS_REMOTE_WRITE != 0;
            let faults = [
                (remote.rkey == 0, "STag 0"),
                (is_read && local.length > 0 && !is_open, "a closed destination"),
                (!is_read && self.reading.contains(&qp), "a WRITE that may overtake a READ"),
            ];
            self.faults.extend(faults.into_iter().filter(|it| it.0).map(|it| it.1));
            if is_read {
                self.reading.push(qp);
            }
        }
    }

    unsafe extern "C" fn poll_cq(
        cq: *mut sys::ibv_cq,
        most: c_int,
        out: *mut sys::ibv_wc,
    ) -> c_int {
        let Chelsio { real_poll, reading, .. } = &mut *NIC.lock().unwrap();
        // SAFETY: the arguments are those of `ibv_poll_cq`, which fills so many entries.
        let entries = unsafe { slice::from_raw_parts(out, real_poll.unwrap()(cq, most, out) as _) };
        for read in entries.iter().filter(|entry| entry.opcode == sys::IBV_WC_RDMA_READ) {
            reading.iter().position(|&qp| qp == read.qp_num).map(|nth| reading.remove(nth));
        }
        entries.len() as c_int
    }

    fn imitate(shim: &Shim) -> Site {
        tamper(|qp, request| NIC.lock().unwrap().post(qp, request));
        shim.replace(move |call| {
            let (name, [_, start, _, addr, access, _]) = (call.name, call.arguments);
            let result = forward_as(CHELSIO, call, |context| {
                NIC.lock().unwrap().real_poll = context.ops.poll_cq.replace(poll_cq);
            });
            if name == "ibv_reg_mr_iova2" {
                // SAFETY: it is the new registration.
                let key = unsafe { (*(result as *const sys::ibv_mr)).lkey };
                let facts = (access as u32, start.wrapping_sub(addr) as u64);
                NIC.lock().unwrap().keys.insert(key, facts);
            }
            result
        });
        let config = Config::new().ring_size(1 << 16).device("siw0").peer_timeout(None);
        let config = config.connect_timeout(3 * PATIENCE);
        Site { config, any_port: ([198, 51, 100, 1], 0).into() }
    }

    /// A message of this length starts with a WRITE.
    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn on_cxgb4_a_read_lands_and_no_write_overtakes_it() {
        let shim = Shim::take();
        let site = imitate(&shim);
        let (a, b) = site.pair(&site.config);
        b.set_recv_timeout(Some(PATIENCE));
        let mut shared = b.shared_buffer(1 << 18).unwrap();
        let grant = shared.grant(.., Rights::READ).unwrap();
        for round in 1..4 {
            shared.copy_from(0, &vec![round; 1 << 18]);
            let read = Transfer::read(grant.token(), a.buffer(1 << 18).unwrap());
            a.start(read, Some(&[round; 1000])).unwrap();
            a.send(&[round; 20]).unwrap();
            assert_eq!(*a.finish().unwrap().unwrap().into_result().unwrap(), [round; 1 << 18]);
            for len in [1000, 20] {
                assert_eq!(b.recv().unwrap().unwrap().to_vec(), vec![round; len]);
            }
        }
        assert_eq!(NIC.lock().unwrap().faults, [""; 0]);
    }
}
