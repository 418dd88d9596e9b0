//! Transfers of a list of pages.

use immring_core::provider::Access;
use immring_core::transfer::{Direction, Page, Refusal, Token, Transfers};
use immring_core::{Error, Mode};
use immring_sim::Side::{A, B};
use immring_sim::Transport;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::rig::{Buffer, Config, ready, recv};
use crate::transfers::{BulkRig, connect, grant, local, paint};

const BOTH_WAYS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Memory at both ends, and a list of pages between them.
pub(crate) struct Pages {
    ours: Buffer,
    theirs: Buffer,
    token: Token,
    list: Vec<Page>,
}

impl Pages {
    /// Each page is its local start, its remote start and its length.
    pub(crate) fn new(
        rig: &BulkRig,
        size: usize,
        pages: impl IntoIterator<Item = (u64, u64, u32)>,
    ) -> Self {
        let (ours, (theirs, token)) = (local(rig, A, size), grant(rig, B, size, BOTH_WAYS));
        paint(&ours, 1);
        paint(&theirs, 2);
        let (start, local_key) = (ours.region.addr, ours.region.local_key);
        let page = |(at, offset, len)| Page { local_addr: start + at, offset, len, local_key };
        Self { ours, theirs, token, list: pages.into_iter().map(page).collect() }
    }

    /// Pages of which no two adjoin.
    pub(crate) fn reversed(rig: &BulkRig, count: u64, len: u32) -> Self {
        let at = |nth| nth * u64::from(len);
        Self::new(rig, at(count) as usize, (0..count).map(|n| (at(n), at(count - 1 - n), len)))
    }

    pub(crate) fn start(&self, rig: &BulkRig, direction: Direction) -> Result<(), Error> {
        // SAFETY: buffers live as long as the fabric, and no test uses a link after its list.
        unsafe { rig.a.try_start_pages(direction, &self.token, &self.list, Some(b"done")) }
    }

    fn contents(&self) -> [Vec<u8>; 2] {
        [&self.ours, &self.theirs].map(|buffer| buffer.get(0, buffer.len))
    }

    fn expected(&self, direction: Direction) -> [Vec<u8>; 2] {
        let [mut ours, mut theirs] = self.contents();
        for page in &self.list {
            let len = page.len as usize;
            let here = &mut ours[(page.local_addr - self.ours.region.addr) as usize..][..len];
            let there = &mut theirs[page.offset as usize..][..len];
            match direction {
                Direction::Write => there.copy_from_slice(here),
                Direction::Read => here.copy_from_slice(there),
            }
        }
        [ours, theirs]
    }

    /// Runs the transfer, and checks both memories at the moment when the note arrives.
    #[track_caller]
    fn transfer(&self, rig: &BulkRig, direction: Direction) {
        let (expected, before) = (self.expected(direction), rig.a.stats());
        rig.eventually(|| self.start(rig, direction));
        let arrived = (0..10_000_000).any(|_| {
            rig.a.poll().unwrap();
            rig.net.fabric().step();
            ready(recv(&rig.b)).is_some()
        });
        assert!(arrived && self.contents() == expected, "the note came early, or pages are wrong");
        assert_eq!(rig.eventually(|| rig.a.try_finish()), Some(Ok(())));
        assert_eq!(rig.a.try_finish(), Ok(None));
        let bytes: u64 = self.list.iter().map(|page| u64::from(page.len)).sum();
        assert_eq!(rig.a.stats().transfers, before.transfers + 1);
        assert_eq!(rig.a.stats().bytes_transferred, before.bytes_transferred + bytes);
        rig.net.assert_lawful();
    }
}

/// With every liberty, and WRITEs that pass each other in each mode that can bear it.
fn reordering(config: Config, seed: u64) -> Config {
    let mut config = config.unruly(seed);
    config.device.reorder_writes = config.mode != Mode::Marker;
    config
}

#[test]
fn the_note_arrives_only_after_the_last_page_however_writes_are_reordered() {
    const SLOT: u64 = 96;
    let sizes = |it: Config| [it.minimal(), it.depths(8, 16), it.depths(4, 128)];
    for (config, seed) in
        Config::each().flat_map(sizes).flat_map(|it| (0..12).map(move |s| (it, s)))
    {
        let (rig, mut rng) = (connect(reordering(config, seed), 64), SmallRng::seed_from_u64(seed));
        let mut places = Vec::from_iter(0..rng.random_range(0..60));
        // The rest stay in order, so that some adjoin.
        let shuffled = places.len() / 2;
        places[..shuffled].shuffle(&mut rng);
        let list = (0..).zip(places).map(|(nth, place)| {
            (nth * SLOT, place * SLOT, [0, 1, 40, 64, 96, 96][rng.random_range(0..6)])
        });
        let pages = Pages::new(&rig, 60 * SLOT as usize, list);
        pages.transfer(&rig, Direction::Write);
        paint(&pages.theirs, 3);
        pages.transfer(&rig, Direction::Read);
    }
}

#[test]
fn four_thousand_scattered_pages_carry_128_mebibytes_each_way() {
    for config in [Config::imm(), Config::new(Transport::Iwarp, Mode::Send)] {
        let rig =
            reordering(config.depths(8, 127), 1).connect().with_transfers(Transfers::default());
        let list = (0..4096).map(|nth| (nth << 15, (nth * 2477 % 4096) << 15, 1 << 15));
        let pages = Pages::new(&rig, 4096 << 15, list);
        pages.transfer(&rig, Direction::Write);
        paint(&pages.theirs, 3);
        pages.transfer(&rig, Direction::Read);
    }
}

#[test]
fn pages_merge_only_where_they_adjoin_at_both_ends() {
    let cases: [(&[_], u64); 7] = [
        (&[(0, 100, 8), (8, 108, 8), (16, 116, 8)], 1),
        (&[(0, 100, 8), (50, 0, 0), (8, 108, 0), (8, 108, 8), (9, 9, 0)], 2),
        (&[(0, 100, 8), (8, 116, 8), (16, 132, 8)], 3),
        (&[(0, 100, 8), (16, 108, 8), (32, 116, 8)], 3),
        (&[(90, 0, 8), (0, 100, 8), (8, 108, 8), (70, 20, 8)], 3),
        // Merged, and then cut into fragments.
        (&[(0, 0, 40), (40, 40, 40), (80, 80, 48), (0, 0, 0)], 2),
        (&[(0, 0, 130), (200, 200, 8)], 4),
    ];
    for (list, requests) in cases {
        let rig = connect(Config::imm().depths(8, 16), 64);
        Pages::new(&rig, 256, list.iter().copied()).transfer(&rig, Direction::Write);
        assert_eq!(rig.net.counters(A).writes, requests, "{list:?}");
    }
}

#[test]
fn pages_of_different_registrations_do_not_merge() {
    let rig = connect(Config::imm(), 64);
    let mut pages = Pages::new(&rig, 16, [(0, 0, 8), (8, 8, 8)]);
    pages.list[1].local_key ^= 0x5500;
    pages.start(&rig, Direction::Write).unwrap();
    assert_eq!(rig.net.fabric().violation(A), Some(immring_sim::Violation::LocalKey));
}

#[test]
fn a_batch_and_its_note_take_one_doorbell() {
    for config in Config::each() {
        for direction in [Direction::Write, Direction::Read] {
            let rig = config.depths(8, 127).connect().with_transfers(Transfers::default());
            let (pages, before) = (Pages::reversed(&rig, 120, 4096), rig.net.counters(A));
            pages.start(&rig, direction).unwrap();
            assert_eq!(rig.net.counters(A).doorbells, before.doorbells + 1);
            assert_eq!(recv(&rig.b).unwrap().unwrap(), b"done");
        }
    }
}

#[test]
fn one_page_outside_the_grant_refuses_them_all() {
    let rig = connect(Config::imm(), 64);
    let mut pages = Pages::reversed(&rig, 8, 8);
    let before = (rig.net.counters(A), pages.contents());
    for nth in [0, 3, 7] {
        for (offset, len) in [(57, 8), (65, 0), (u64::MAX, 8), (0, u32::MAX)] {
            let good = pages.list[nth];
            pages.list[nth] = Page { offset, len, ..good };
            assert_eq!(
                pages.start(&rig, Direction::Write),
                Err(Error::Refused(Refusal::OutsideGrant))
            );
            pages.list[nth] = good;
        }
    }
    let whole = pages.token;
    pages.token = Token::new(pages.theirs.region.remote(0), 64, Access::REMOTE_WRITE);
    assert_eq!(pages.start(&rig, Direction::Read), Err(Error::Refused(Refusal::NotGranted)));
    assert_eq!((rig.net.counters(A), pages.contents()), before);
    assert_eq!(rig.a.try_finish(), Ok(None));
    pages.token = whole;
    pages.transfer(&rig, Direction::Read);
}

#[test]
fn a_part_of_a_token_reaches_that_part_and_no_further() {
    let rig = connect(Config::imm(), 64);
    let mut pages = Pages::new(&rig, 64, [(0, 8, 8)]);
    let ([ours, mut theirs], whole) = (pages.contents(), pages.token);
    let part = whole.part(8..).unwrap().part(16..=31).unwrap();
    pages.token = Token::from_bytes(&part.to_bytes()).unwrap();
    pages.start(&rig, Direction::Write).unwrap();
    theirs[32..40].copy_from_slice(&ours[..8]);
    assert_eq!(pages.contents(), [ours, theirs]);
    assert_eq!(rig.a.try_finish(), Ok(Some(Ok(()))));

    pages.list[0].offset = 9;
    assert_eq!(pages.start(&rig, Direction::Write), Err(Error::Refused(Refusal::OutsideGrant)));
    assert_eq!((whole.part(..), whole.part(64..).map(|it| it.size())), (Ok(whole), Ok(0)));
    #[allow(clippy::reversed_empty_ranges)]
    let outside = [part.part(..17), part.part(17..), part.part(..=u64::MAX), part.part(2..1)];
    assert_eq!(outside, [Err(Refusal::OutsideGrant); 4]);
}
