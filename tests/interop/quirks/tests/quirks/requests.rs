//! The flags and interrupts that set-up asks for.

use std::collections::BTreeSet;
use std::sync::mpsc;

use immring::Notify;
use immring::transfer::Rights;
use immring_quirks::Shim;
use immring_verbs::sys::{self, ibv_context};

use crate::site::Site;

on_nics!(ordering_is_relaxed_only_behind_a_completion, completion_queues_take_turns_at_vectors);

fn ordering_is_relaxed_only_behind_a_completion(shim: &Shim, site: &Site) {
    let (seen, flags) = mpsc::channel();
    shim.before(move |call| {
        if call.name == "ibv_reg_mr_iova2" {
            seen.send(call.arguments[4] as u32 & sys::IBV_ACCESS_RELAXED_ORDERING != 0).unwrap();
        }
    });
    let relaxed = || flags.try_iter().collect::<Vec<_>>();

    drop(site.pair(&site.config.clone().notify(Notify::Poll)));
    assert_eq!(relaxed(), [false; 4]);
    let (channel, _peer) = site.pair(&site.config);
    assert_eq!(relaxed(), [true; 4]);
    let _own = (channel.buffer(64).unwrap(), channel.domain().register(vec![0u8; 64]).unwrap());
    assert_eq!(relaxed(), [true; 2]);
    let shared = channel.shared_buffer(64).unwrap();
    let _grants =
        [Rights::READ, Rights::WRITE, Rights::ATOMIC].map(|it| shared.grant(.., it).unwrap());
    assert_eq!(relaxed(), [true, false, false]);
}

fn completion_queues_take_turns_at_vectors(shim: &Shim, site: &Site) {
    let (seen, calls) = mpsc::channel();
    shim.before(move |call| {
        if call.name == "ibv_create_cq" {
            // SAFETY: the first argument is an open context.
            let count = unsafe { (*(call.arguments[0] as *const ibv_context)).num_comp_vectors };
            seen.send((call.arguments[4] as i32, count)).unwrap();
        }
    });
    let _pairs = [(); 2].map(|()| site.pair(&site.config));
    let (vectors, counts): (BTreeSet<_>, Vec<_>) = calls.try_iter().unzip();
    assert!((2..=4).contains(&counts[0]), "{counts:?}");
    assert_eq!(vectors, (0..counts[0]).collect());
}
