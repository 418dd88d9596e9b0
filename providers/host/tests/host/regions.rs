//! The application's own memory: domains, regions, slices and lists of pages.

use std::io::Write;

use immring::transfer::{Refusal, Rejected, Rights, Slice, Transfer};
use immring::{Channel, Config, Domain, ErrorKind, Notify};

use crate::rig::Rig;
use crate::support::*;

everywhere_and_on_verbs!(
    scattered_pages_are_exact_both_ways_and_their_message_comes_last,
    pages_within_one_buffer_merge_and_take_one_doorbell,
    a_mapped_file_is_read_by_many_transfers_at_once,
    a_region_lends_each_byte_once,
    a_bad_list_is_refused_and_the_memory_comes_back,
    a_cancelled_transfer_sends_nothing_and_the_channel_goes_on,
    a_raised_window_needs_no_further_call,
    split_halves_transfer,
    a_dma_buf_works_or_is_refused_by_name,
);

/// Each number below `count` once, which is a power of two, and no two neighbours together.
pub(crate) fn scattered(count: usize, seed: usize) -> impl Iterator<Item = usize> + Clone {
    (0..count).map(move |n| (n * (8 * seed + 5) + seed) % count)
}

fn scattered_pages_are_exact_both_ways_and_their_message_comes_last(rig: &Rig) {
    const PAGE: usize = 32 << 10;
    let count = if rig.is_emulated() { 128 } else { 4096 };
    let (a, b) = rig.pair(&rig.config());
    let bytes = pattern(1, count * PAGE);
    let page = |n: usize| &bytes[n * PAGE..][..PAGE];
    let ours = a.domain().register(bytes.clone()).unwrap();
    let theirs = b.domain().register(vec![0; count * PAGE].into_boxed_slice()).unwrap();
    let (local, remote) = (scattered(count, 1), scattered(count, 2));
    let pages = local.clone().map(|n| ours.slice(n * PAGE..(n + 1) * PAGE).unwrap()).collect();
    let offsets: Vec<_> = remote.clone().map(|n| (n * PAGE) as u64).collect();
    let grant = theirs.grant(.., Rights::WRITE | Rights::READ).unwrap();
    let token = grant.token();

    let run = |a: Channel, transfer| {
        move || {
            a.start(transfer, Some(b"done")).unwrap();
            let pages = a.finish().unwrap().unwrap().into_slices().unwrap();
            a.flush().unwrap();
            (a, pages)
        }
    };
    let check_and_wait = || {
        assert_eq!(next(&b), b"done");
        let mut found = vec![0; PAGE];
        // The last pages first, before a straggler could catch up.
        for (from, to) in local.clone().zip(remote.clone()).collect::<Vec<_>>().into_iter().rev() {
            grant.copy_to(to * PAGE, &mut found);
            assert!(found == page(from), "page {from}");
        }
    };
    let (a, mut pages) =
        both(check_and_wait, run(a, Transfer::write_pages(pages, token, &offsets))).1;

    pages.iter_mut().for_each(|page| page.bytes_mut().unwrap().fill(0));
    let overwrite = || {
        assert_eq!(next(&b), b"done");
        offsets.iter().rev().for_each(|&at| _ = grant.copy_from(at as usize, &[0xee; PAGE]));
    };
    let (a, pages) = both(overwrite, run(a, Transfer::read_pages(token, &offsets, pages))).1;
    local.zip(&pages).for_each(|(n, read)| assert!(read.bytes().unwrap() == page(n), "page {n}"));
    assert_eq!((a.stats().transfers, a.stats().bytes_transferred), (2, 2 * bytes.len() as u64));
}

fn pages_within_one_buffer_merge_and_take_one_doorbell(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config().peer_timeout(None));
    let shared = b.shared_buffer(1024).unwrap();
    let grant = shared.grant(.., Rights::WRITE).unwrap();
    // More than the send queue holds, unless they merge.
    let local: Vec<_> = (0..512).chain([600, 700]).collect();
    let remote: Vec<_> = (0..512).chain([900, 800]).collect();
    let bytes = pattern(2, 1024);
    let transfer = Transfer::write(buffer_of(&a, &bytes), grant.token()).range(8..);
    let before = a.stats().doorbells;
    a.start(transfer.pages(1, &local, &remote).offset(16), Some(b"done")).unwrap();
    assert_eq!(a.stats().doorbells, before + 1);
    assert_eq!(next(&b), b"done");
    let mut expected = vec![0; 1024];
    local.iter().zip(remote).for_each(|(from, to)| expected[16 + to as usize] = bytes[8 + from]);
    assert_eq!(shared.to_vec(), expected);
    assert_eq!(*a.finish().unwrap().unwrap().into_result().unwrap(), bytes);
}

fn a_mapped_file_is_read_by_many_transfers_at_once(rig: &Rig) {
    let (a, b) = rig.pair(&rig.config());
    let (mut file, bytes) = (memory_file(0), pattern(3, 20_000));
    file.write_all(&bytes).unwrap();
    // SAFETY: nothing changes the file from now on.
    let region =
        a.domain().register_read_only(unsafe { memmap2::Mmap::map(&file) }.unwrap()).unwrap();
    let shared = b.shared_buffer(4 * bytes.len()).unwrap();
    let grant = shared.grant(.., Rights::WRITE).unwrap();
    for copy in (0..4).map(|n| n * bytes.len() as u64) {
        let part = grant.token().part(copy..).unwrap();
        a.start(Transfer::write_slice(region.slice(..).unwrap(), part), Some(b"")).unwrap();
    }
    let readable = region.grant(100.., Rights::READ).unwrap();
    drop(region);
    (0..4).for_each(|_| assert_eq!(a.finish().unwrap().unwrap().into_slices().unwrap().len(), 1));
    (0..4).for_each(|_| assert_eq!(next(&b), b""));
    assert_eq!(shared.to_vec(), bytes.repeat(4));
    let read = carry_out(&b, Transfer::read(readable.token(), b.buffer(50).unwrap()));
    assert_eq!(*read.into_result().unwrap(), bytes[100..150]);
}

fn a_region_lends_each_byte_once(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let mut bytes = [0u8; 100];
    // SAFETY: the region, its slices and its grants go before the array is used again.
    let region = unsafe { b.domain().register_raw((&mut bytes[..]).into(), ()) }.unwrap();
    let held = region.slice(10..20).unwrap();
    let grant = region.grant(20..40, Rights::WRITE).unwrap();
    for range in [0..11, 19..20, 12..13, 39..41, 90..101] {
        assert_eq!(kind(region.slice(range)), ErrorKind::Refused);
    }
    assert_eq!(kind(region.grant(..11, Rights::READ)), ErrorKind::Refused);
    assert_eq!([0, 30].map(|len| kind(region.split(len))), [ErrorKind::Refused; 2]);
    assert_eq!(kind(b.domain().register(Vec::new())), ErrorKind::Refused);

    carry_out(&a, Transfer::write(buffer_of(&a, &[7; 20]), grant.token())).result.unwrap();
    grant.revoke().unwrap();
    drop(held);
    let pages = region.split(30).unwrap();
    assert_eq!(pages.iter().map(Slice::len).collect::<Vec<_>>(), [30, 30, 30, 10]);
    assert_eq!(pages[1].bytes().unwrap()[9..11], [7, 0]);
    drop((pages, region));
    assert_eq!(bytes[19..21], [0, 7]);
}

#[track_caller]
fn refusal(error: &immring::Error) -> Refusal {
    match error.get_ref().unwrap().downcast_ref() {
        Some(immring_core::Error::Refused(refusal)) if !error.is_fatal() => *refusal,
        _ => panic!("{error}"),
    }
}

fn a_bad_list_is_refused_and_the_memory_comes_back(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let shared = b.shared_buffer(64).unwrap();
    let grant = shared.grant(.., Rights::WRITE | Rights::READ).unwrap();
    let token = grant.token();
    let pages = |channel: &Channel| channel.domain().register([7; 32]).unwrap().split(16).unwrap();
    let one = || pages(&a).remove(0);
    let fixed = a.domain().register_read_only([7; 32]).unwrap();
    let mixed = vec![one(), pages(&b).remove(0)];
    for (transfer, expected) in [
        (Transfer::write_pages(pages(&a), token, &[0, 49]), Refusal::OutsideGrant),
        (Transfer::read_pages(token, &[0, u64::MAX], pages(&a)), Refusal::OutsideGrant),
        (Transfer::write_pages(pages(&a), token, &[0, 16]).offset(33), Refusal::OutsideGrant),
        (Transfer::write_pages(pages(&a), token, &[0]), Refusal::UnequalLists),
        (Transfer::write_pages(pages(&a), token, &[0, 16]).range(..8), Refusal::OutsideBuffer),
        (Transfer::write_pages(mixed, token, &[0, 16]), Refusal::ForeignRegion),
        (Transfer::read_pages(token, &[0, 16], fixed.split(16).unwrap()), Refusal::ReadOnly),
        (Transfer::read_slice(token, fixed.slice(..).unwrap()), Refusal::ReadOnly),
        (Transfer::write_slice(one(), token).pages(4, &[0, 13], &[0, 4]), Refusal::OutsideBuffer),
        (Transfer::write_slice(one(), token).pages(4, &[0], &[0, 4]), Refusal::UnequalLists),
        (
            Transfer::read_slice(token, one()).pages(4, &[9, 0, 6], &[0, 4, 8]),
            Refusal::OverlappingDestinations,
        ),
    ] {
        let Rejected { error, transfer, .. } = a.start(transfer, Some(b"never sent")).unwrap_err();
        assert_eq!(refusal(&error), expected);
        let back = transfer.into_slices();
        assert!(!back.is_empty() && back.iter().all(|it| it.bytes().unwrap()[0] == 7));
    }
    assert_eq!(refusal(&fixed.grant(.., Rights::WRITE).unwrap_err()), Refusal::ReadOnly);
    assert_eq!(refusal(&fixed.slice(..).unwrap().bytes_mut().unwrap_err()), Refusal::ReadOnly);
    assert_works(&a, &b);
    assert_eq!(shared.to_vec(), [0; 64]);
}

fn a_cancelled_transfer_sends_nothing_and_the_channel_goes_on(rig: &Rig) {
    for notify in [Notify::Auto, Notify::Poll] {
        let (a, b) = rig.pair(&rig.small().notify(notify).transfer_window(64));
        let shared = b.shared_buffer(3 * 256).unwrap();
        let grant = shared.grant(.., Rights::WRITE).unwrap();
        // The messages pass the end of the ring at many places.
        for round in 0..12 {
            let start = |n: u8| {
                let transfer = Transfer::write(buffer_of(&a, &[n + 1; 256]), grant.token());
                a.start(
                    transfer.offset(256 * u64::from(n)),
                    Some(&pattern(n.into(), 200 + 9 * round)),
                )
                .unwrap()
            };
            let ids = [0, 1, 2].map(start);
            assert_eq!([0, 1, 1].map(|n| a.cancel(ids[n])), [false, true, false]);
            let outcomes = ids.map(|_| a.finish().unwrap().unwrap());
            assert_eq!(
                outcomes.each_ref().map(|it| (it.id, it.buffer.len())),
                ids.map(|id| (id, 256))
            );
            let kinds = outcomes.map(|it| it.result.err().map(|error| error.kind()));
            assert_eq!(kinds, [None, Some(ErrorKind::Cancelled), None]);
            a.flush().unwrap();
            assert_eq!([next(&b), next(&b)], [0, 2].map(|n| pattern(n, 200 + 9 * round)));
            assert_works(&a, &b);
        }
        assert_eq!(shared.to_vec(), [[1; 256], [0; 256], [3; 256]].concat());
    }
}

fn a_raised_window_needs_no_further_call(rig: &Rig) {
    let len = if rig.is_emulated() { 8 << 20 } else { 64 << 20 };
    let (a, b) = rig.pair(&rig.config().transfer_window(len));
    let shared = b.shared_buffer(len).unwrap();
    let (grant, bytes) = (shared.grant(.., Rights::WRITE).unwrap(), pattern(4, len));
    let from = a.domain().register_read_only(bytes.clone()).unwrap().slice(..).unwrap();
    a.start(Transfer::write_slice(from, grant.token()), Some(b"done")).unwrap();
    assert_eq!(next(&b), b"done");
    assert!(shared.to_vec() == bytes);
}

fn split_halves_transfer(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let (sender, receiver) = a.split();
    let grant =
        b.domain().register_read_only(pattern(5, 4096)).unwrap().grant(.., Rights::READ).unwrap();
    let mut pages = sender.domain().register(vec![0; 4096]).unwrap().split(1024).unwrap();
    let token = grant.token();
    let receive = || assert_eq!(promptly(|| receiver.recv()).unwrap().unwrap().to_vec(), b"end");
    let transfer = || {
        for _ in 0..20 {
            sender.start(Transfer::read_pages(token, &[1024, 0, 3072, 2048], pages), None).unwrap();
            pages = promptly(|| sender.finish()).unwrap().unwrap().into_slices().unwrap();
        }
        assert_eq!(pages[3].bytes().unwrap(), &pattern(5, 4096)[2048..3072]);
        b.send(b"end").unwrap();
    };
    both(transfer, receive);
}

fn memory_file(len: u64) -> std::fs::File {
    let file = std::fs::File::from(
        rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap(),
    );
    file.set_len(len).unwrap();
    file
}

/// A memory file stands in for a GPU's, which only the model accepts.
fn a_dma_buf_works_or_is_refused_by_name(rig: &Rig) {
    use std::os::unix::fs::FileExt;
    let (a, b) = rig.pair(&rig.small());
    let file = memory_file(3 * 4096);
    let registered = a.domain().register_dma_buf(&file, 4100, 4096);
    if !a.device().starts_with("mlx5") {
        return assert_eq!(refusal(&registered.unwrap_err()), Refusal::NoDmaBuf);
    }
    let region = registered.unwrap();
    assert_eq!(kind(a.domain().register_dma_buf(&file, 4100, 8192)), ErrorKind::Os);
    let source =
        b.domain().register_read_only(pattern(6, 2048)).unwrap().grant(.., Rights::READ).unwrap();
    let page = region.slice(..2048).unwrap();
    assert_eq!(kind(page.bytes()), ErrorKind::Unsupported);
    carry_out(&a, Transfer::read_slice(source.token(), page)).result.unwrap();
    let grant = region.grant(2048.., Rights::WRITE).unwrap();
    carry_out(&b, Transfer::write(buffer_of(&b, &pattern(7, 2048)), grant.token())).result.unwrap();
    assert_eq!(grant.copy_to(0, &mut [0; 8]), 0);
    let mut found = [0; 4096];
    file.read_exact_at(&mut found, 4100).unwrap();
    assert_eq!(found[..], [pattern(6, 2048), pattern(7, 2048)].concat());
}

#[test]
fn simulated_pairs_share_a_software_domain() {
    let domain = Domain::software();
    let region = domain.register_read_only(*b"shared").unwrap();
    let grant = region.grant(.., Rights::READ).unwrap();
    for _ in 0..40 {
        let (a, _b) = Channel::pair(&Config::new().ring_size(4096).domain(&domain)).unwrap();
        let read = carry_out(&a, Transfer::read(grant.token(), domain.buffer(6).unwrap()));
        assert_eq!(&*read.into_result().unwrap(), b"shared");
    }
    let own = Channel::pair(&Config::new()).unwrap().0.domain();
    assert_eq!(kind(Channel::pair(&Config::new().domain(&own))), ErrorKind::InvalidConfig);
}

mod shared {
    use std::collections::HashMap;

    use immring::transfer::Token;
    use immring::{Event, Hub};

    use super::*;
    use crate::census::pinned_bytes;

    on_devices!(one_region_serves_a_hundred_channels_and_is_pinned_once);

    fn one_region_serves_a_hundred_channels_and_is_pinned_once(rig: &Rig) {
        const LEN: usize = 256 << 20;
        const PAGE: usize = 16 << 10;
        const CHANNELS: usize = 100;
        let at = |n: usize| n * (LEN / CHANNELS);
        let mut memory = memmap2::MmapMut::map_anon(LEN).unwrap();
        (0..CHANNELS).for_each(|n| memory[at(n)..][..PAGE].copy_from_slice(&pattern(n, PAGE)));
        let before = pinned_bytes();
        let domain = Domain::for_address(rig.any_port().ip(), &rig.config()).unwrap();
        let region = domain.register_read_only(memory).unwrap();
        let registered = pinned_bytes() - before;
        let mut hub = Hub::new(&rig.small().domain(&domain)).unwrap();
        let address = hub.listen(rig.any_port()).unwrap();

        let clients = || {
            let fetch = |n: usize| {
                let client = crate::rig::patient(Channel::connect(address, &rig.small()).unwrap());
                let page = client.shared_buffer(PAGE).unwrap();
                let grant = page.grant(.., Rights::WRITE).unwrap();
                client.send(&[&[n as u8][..], &grant.token().to_bytes()].concat()).unwrap();
                assert_eq!(next(&client), b"done");
                assert!(page.to_vec() == pattern(n, PAGE), "channel {n}");
                client
            };
            (0..CHANNELS).map(fetch).collect::<Vec<_>>()
        };
        let serve = || {
            let (mut started, mut finished) = (HashMap::new(), 0);
            while finished < CHANNELS {
                match hub.wait(Some(PATIENCE)).unwrap() {
                    Event::Ready(id) => {
                        let Some(request) = done(hub.get(id).unwrap().try_recv()) else { continue };
                        let request = request.unwrap().to_vec();
                        let page =
                            region.slice(at(request[0].into())..at(request[0].into()) + PAGE);
                        let transfer = Transfer::write_slice(
                            page.unwrap(),
                            Token::from_bytes(&request[1..]).unwrap(),
                        );
                        started.insert(id, hub.start(id, transfer, Some(b"done")).unwrap());
                    }
                    Event::Finished(id, outcome) => {
                        assert_eq!(started.remove(&id), Some(outcome.id));
                        finished += outcome.into_slices().unwrap().len();
                    }
                    event => assert!(matches!(event, Event::Opened(_)), "{event:?}"),
                }
            }
        };
        let clients = both(serve, clients).1;
        let (pinned, rings) =
            (pinned_bytes() - before, 2 * CHANNELS * rig.small().locked_bytes().unwrap());
        println!(
            "{}: {registered} bytes pinned for the region, {pinned} with {CHANNELS} channels",
            clients[0].provider()
        );
        assert_eq!(registered, if rig.is_emulated() { LEN } else { 0 });
        assert!(pinned <= registered + rings);
    }
}
