//! A description that is false, but passes validation, causes no panic and no stray access.

use std::{ptr, slice};

use immring_core::handover::{Area, Description};
use immring_mlx5::{Queues, attach};
use immring_mlx5_board::{Software, hand_over};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::{Link, MODES, connect};

/// A multiple of any page size.
const CAPACITY: usize = 1 << 16;
const CANARY: [u8; 64] = [0xa5; 64];

/// Room for one area, with a canary before it and a page that faults behind it.
struct Fenced {
    end: *mut u8,
    start: *mut u8,
}

impl Fenced {
    fn new() -> Self {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        let start = unsafe { libc::mmap(ptr::null_mut(), 2 * CAPACITY, access, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        let end = start.wrapping_byte_add(CAPACITY);
        assert_eq!(unsafe { libc::mprotect(end, CAPACITY, libc::PROT_NONE) }, 0);
        Self { end: end.cast(), start: end.cast() }
    }

    fn take(&mut self, bytes: u64) -> Option<&mut [u8]> {
        let len = (bytes <= CAPACITY as u64 / 2).then(|| (bytes as usize).next_multiple_of(8))?;
        self.start = self.end.wrapping_sub(len);
        unsafe { self.canary().write(CANARY) };
        Some(unsafe { slice::from_raw_parts_mut(self.start, len) })
    }

    fn canary(&self) -> *mut [u8; 64] {
        self.start.wrapping_sub(CANARY.len()).cast()
    }
}

/// A link with messages in every stage, some of them across the end of the ring.
fn busy(mode: (immring_core::Notify, bool)) -> Description<Queues> {
    let (mut board, [link, peer]) = connect(mode);
    for _ in 0..4 {
        link.try_send(&[1; 900]).and(peer.try_send(&[2; 200])).unwrap();
        board.step();
        peer.try_recv().unwrap();
        peer.poll().and(link.poll()).unwrap();
        board.step();
    }
    link.try_recv().unwrap();
    for len in [600, 40] {
        link.try_reserve(len).unwrap().commit();
    }
    hand_over(link)
}

fn forge(description: &Description<Queues>, random: &mut SmallRng) -> Vec<u8> {
    let mut bytes = description.as_bytes().to_vec();
    let (words, _) = bytes.as_chunks_mut::<4>();
    for _ in 0..random.random_range(1..5) {
        let other = u32::from_ne_bytes(*words.choose(random).unwrap());
        let word = &mut words[random.random_range(0..description.size / 4) as usize];
        let old = u32::from_ne_bytes(*word);
        let step = 1 << random.random_range(0..13);
        let (more, fewer) = (old.wrapping_add(step), old.wrapping_sub(step));
        let values = [0, u32::MAX, step, more, fewer, old << 1, old >> 1, other];
        *word = values.choose(random).unwrap().to_ne_bytes();
    }
    bytes
}

/// Fills an area with what gets a link a long way before it gives up.
fn fill(area: Area, bytes: &mut [u8], description: &Description<Queues>, random: &mut SmallRng) {
    let Queues { qp, cq } = description.queues;
    match area {
        Area::CompletionRing => {
            for entry in bytes.as_chunks_mut::<64>().0 {
                let immediate = random.random_range(0..9u32) << 12 | random.random_range(0..2) << 5;
                let ticket = qp.send_retired.wrapping_add(random.random_range(0..6)) as u16;
                let kind = *[0x00, 0x00, 0x10, 0x10, 0xf0].choose(random).unwrap();
                entry[36..40].copy_from_slice(&immediate.to_be_bytes());
                entry[56..60].copy_from_slice(&qp.number.to_be_bytes());
                entry[60..62].copy_from_slice(&ticket.to_be_bytes());
                entry[63] = kind | u8::from(cq.consumed & cq.entries != 0);
            }
        }
        Area::Exposed if random.random() => bytes.fill(random.random_range(0..3)),
        Area::Exposed => bytes.as_chunks_mut().0.fill([0, 0, 0, 15, 0, 0, 0, 1]),
        Area::Private if random.random() => random.fill(bytes),
        _ => bytes.fill(*[0, 1, 0xff].choose(random).unwrap()),
    }
}

fn exercise(link: &Link, random: &mut SmallRng) {
    let mut held = Vec::new();
    let buffer = &mut [0; 4096];
    for _ in 0..40 {
        let len = *[0, 9, 84, 230, link.max_message()].choose(random).unwrap();
        match random.random_range(0..40) {
            0..8 => drop(link.try_send(&buffer[..len.min(4096)])),
            8..16 => drop(link.try_reserve(len).map(|mut slot| {
                slot.fill(0xff);
                slot.commit();
            })),
            16..20 => drop(link.try_flush()),
            20..30 => held.extend(link.try_recv().ok().flatten()),
            30..37 if !held.is_empty() => {
                held.swap_remove(random.random_range(0..held.len())).copy_to(0, buffer);
            }
            37 => link.probe(),
            38 => drop(link.try_close()),
            _ => drop((link.arm(), link.signs_of_life(), link.is_pinned())),
        }
    }
}

#[test]
fn whatever_passes_validation_stays_within_its_areas() {
    let mut random = SmallRng::seed_from_u64(1);
    let mut areas = [(); 9].map(|()| Fenced::new());
    let mut accepted = 0;
    for original in MODES.map(busy) {
        for _ in 0..4000 {
            let Ok(forged) = Description::from_bytes(&forge(&original, &mut random)) else {
                continue;
            };
            let mut placed = forged;
            let translated = placed.translate(|area, _, len| {
                let bytes = areas[area as usize].take(len)?;
                fill(area, bytes, &forged, &mut random);
                Some(bytes.as_mut_ptr().expose_provenance() as u64)
            });
            if let Ok(link) = translated.and_then(|()| unsafe { attach(&placed, Software) }) {
                exercise(&link, &mut random);
                assert!(areas.iter().all(|area| unsafe { *area.canary() } == CANARY), "{forged:?}");
                accepted += 1;
            }
        }
    }
    assert!(accepted > 2000, "only {accepted} forgeries were good enough to test anything");
}
