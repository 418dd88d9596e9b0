//! Transfers under tokio.

use std::sync::Arc;

use immring::tokio::Channel;
use immring::transfer::{Rights, Transfer};
use tokio::runtime::Builder;

use crate::asynchronous::{Canceller, run};
use crate::rig::Rig;
use crate::support::*;

everywhere_and_on_verbs!(
    many_transfers_are_awaited_at_once,
    cancelling_at_every_await_point_loses_no_slice_and_no_channel,
    a_dropped_future_leaves_its_buffer_with_the_channel,
);

fn many_transfers_are_awaited_at_once(rig: &Rig) {
    const PAGE: usize = 2048;
    let (a, b) = rig.pair(&rig.sleepy().transfer_window(4 * PAGE));
    let bytes = pattern(1, 64 * PAGE);
    let grant =
        b.domain().register_read_only(bytes.clone()).unwrap().grant(.., Rights::READ).unwrap();
    let token = grant.token();
    run(&mut Builder::new_multi_thread(), async {
        let a = Arc::new(Channel::from_std(a).unwrap());
        let spawn = |page: immring::transfer::Slice| {
            let (a, at) = (a.clone(), page.range().start as u64);
            tokio::spawn(async move {
                a.transfer(Transfer::read_slice(token, page).offset(at), None).await
            })
        };
        let pages = a.domain().register(vec![0; bytes.len()]).unwrap().split(PAGE).unwrap();
        for (task, expected) in
            pages.into_iter().map(spawn).collect::<Vec<_>>().into_iter().zip(bytes.chunks(PAGE))
        {
            assert_eq!(
                task.await.unwrap().unwrap().into_slices().unwrap()[0].bytes().unwrap(),
                expected
            );
        }
        assert_works(&Arc::into_inner(a).unwrap().into_std(), &b);
    });
}

fn cancelling_at_every_await_point_loses_no_slice_and_no_channel(rig: &Rig) {
    const PAGES: usize = 16;
    let rounds = if rig.is_emulated() { 200 } else { 10_000 };
    let (a, b) = rig.pair(&rig.sleepy().transfer_window(512));
    let shared = b.shared_buffer(PAGES * 256).unwrap();
    let grant = shared.grant(.., Rights::WRITE).unwrap();
    let region = a.domain().register(pattern(2, PAGES * 256)).unwrap();
    let count_messages = move || {
        let count = std::iter::from_fn(|| b.recv().unwrap().map(drop)).count();
        b.close().map(|()| count as u64).unwrap()
    };
    let transfer = || {
        run(&mut Builder::new_current_thread(), async {
            let (a, mut canceller) = (Channel::from_std(a).unwrap(), Canceller::default());
            let mut numbers = (0..PAGES).step_by(4).cycle();
            while canceller.cancelled.iter().sum::<usize>() < rounds {
                let attempt = || {
                    let first = numbers.next().unwrap();
                    let pages = (first..first + 4).map(|n| region.slice(n * 256..(n + 1) * 256));
                    let offsets = [0, 1, 2, 3].map(|n| 256 * (first + n) as u64);
                    let transfer = pages.collect::<Result<_, _>>().map(|pages| {
                        a.transfer(
                            Transfer::write_pages(pages, grant.token(), &offsets),
                            Some(b"done"),
                        )
                    });
                    async {
                        match transfer {
                            Ok(transfer) => transfer.await.unwrap().result.unwrap(),
                            // Those pages are still with a transfer that was dropped.
                            Err(_) => assert!(a.finish().await.unwrap().is_none()),
                        }
                    }
                };
                canceller.persist(attempt).await;
            }
            println!("cancelled at each point: {:?}", canceller.cancelled);
            assert!(canceller.cancelled[..2].iter().all(|&count| count > 0));
            assert!(a.finish().await.unwrap().is_none());
            let whole = region.slice(..).expect("every slice is back");
            a.transfer(Transfer::write_slice(whole, grant.token()), Some(b"done"))
                .await
                .unwrap()
                .result
                .unwrap();
            a.close().await.unwrap();
            a.stats().transfers
        })
    };
    let (transfers, messages) = both(transfer, count_messages);
    assert_eq!(transfers, messages);
    assert_eq!(shared.to_vec(), pattern(2, PAGES * 256));
}

fn a_dropped_future_leaves_its_buffer_with_the_channel(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let grant = b.shared_buffer(8).unwrap().grant(.., Rights::WRITE).unwrap();
    let buffer = buffer_of(&a, b"unpolled");
    run(&mut Builder::new_current_thread(), async {
        let a = Channel::from_std(a).unwrap();
        drop(a.transfer(Transfer::write(buffer, grant.token()), Some(b"never sent")));
        let finished = a.finish().await.unwrap().unwrap();
        assert_eq!(
            (&*finished.buffer, kind(finished.result)),
            (&b"unpolled"[..], immring::ErrorKind::Cancelled)
        );
        assert_works(&a.into_std(), &b);
    });
}
