//! Transfers and latest values on the firmware's own static memory, up to a peer that vanishes.
//!
//! `service.rs` is the firmware. This file is its host and its peer.

#![no_std]
#![no_main]

mod service;

use core::ptr::NonNull;
use core::sync::atomic::Ordering;

use defmt::{info, unwrap};
use immring_core::buffers::Buffer;
use immring_core::latest::{Reader, Writer};
use immring_core::provider::{Access, Remote};
use immring_core::transfer::Token;
use immring_core::{Error, Notify, Service};
use immring_firmware::platform::{self, STOP_WANTED, STOPPED};
use immring_mlx5_board::{Board, Storage, hand_over, params};

use self::service::{BLOCK, BUFFERS, Scrambler};

const BLOCKS: usize = 32;

static mut STORAGE: Storage<6> = Storage::EMPTY;
/// The firmware's memory.
static mut OWN: [[u8; BLOCK]; BUFFERS] = [[0; _]; _];
/// The peer's, which only the NIC and raw pointers touch.
static mut GRANTED: [u8; BLOCKS * BLOCK] = [0; _];

immring_virt::entry!(main);

fn main() {
    let (storage, own, granted) = (&raw mut STORAGE, &raw mut OWN, &raw mut GRANTED);
    // SAFETY: this runs once, and nothing else names the statics.
    let (mut board, own) = unsafe { (Board::new(&mut *storage, false), &mut *own) };
    let mut connect = |service, max_message| {
        let mut params = params(Notify::Imm);
        (params.service, params.max_message) = (service, max_message);
        // SAFETY: the storage is static.
        let [link, peer] = unsafe { board.connect_pair(&params) };
        (platform::from_the_host(hand_over(link)), peer)
    };
    let (requests, peer) = connect(Service::Messages, Token::BYTES as u32);
    let (key, key_peer) = connect(Service::LatestReader, 1);
    let (progress, progress_peer) = connect(Service::LatestWriter, 4);

    // SAFETY: the host registers each buffer for the link's queue pair, and gives the links up.
    let mut service = unsafe {
        let buffers = own.each_mut().map(|bytes| {
            let mut bytes = NonNull::from(&mut bytes[..]);
            let region = board.register(requests.link.queue, bytes, Access::LOCAL_WRITE);
            Buffer::new(bytes.as_mut(), region.addr, region.key)
        });
        let links = [requests, key, progress].map(|it| unwrap!(platform::attach(it.as_bytes())));
        Scrambler::new(links, buffers)
    };

    let original = |at: usize| (at * 7 + at / 251) as u8;
    let byte = |at: usize| granted.cast::<u8>().wrapping_add(at);
    // SAFETY: the memory is static, and each byte lies in it.
    let grant = unsafe {
        (0..BLOCKS * BLOCK).for_each(|at| byte(at).write(original(at)));
        let queue_pair = unwrap!(peer.describe()).queue;
        let region = board.register(queue_pair, NonNull::new_unchecked(granted), Access::all());
        Token::new(Remote { addr: region.addr, key: region.key }, region.len as u64, Access::all())
    };
    let request = |block: usize| {
        let token = unwrap!(grant.part((block * BLOCK) as u64..((block + 1) * BLOCK) as u64));
        unwrap!(peer.try_send(&token.to_bytes()));
    };

    let (mut keys, mut progress) = (Writer::new([0]), Reader::new([0; 4]));
    for first in (0..BLOCKS).step_by(4) {
        // Only the newer key counts.
        let key = 1 + first as u8;
        unwrap!(keys.publish(&key_peer, &[!key]).and(keys.publish(&key_peer, &[key])));
        (first..first + 4).for_each(request);
        let mut answers = 0;
        for _ in 0..12 {
            board.step();
            unwrap!(service.turn());
            unwrap!(key_peer.poll());
            answers += usize::from(peer.try_recv().is_ok());
            _ = progress.try_refresh(&progress_peer);
        }
        // SAFETY: as above.
        let is_scrambled = |at| unsafe { byte(at).read() } == original(at) ^ key;
        defmt::assert!(answers == 4 && (first * BLOCK..(first + 4) * BLOCK).all(is_scrambled));
    }
    let done = u32::from_be_bytes(unwrap!(progress.value().and_then(|it| it.try_into().ok())));
    info!("peer: checked {} blocks of {} bytes, and the latest count is {}", BLOCKS, BLOCK, done);

    (0..BUFFERS).for_each(request);
    board.step();
    unwrap!(service.turn());
    service.link.fail(Error::Disconnected);
    unwrap!(service.turn());
    info!("firmware: disconnected, with {} of {} buffers", service.free.len(), BUFFERS);

    let wanted = STOP_WANTED.load(Ordering::Acquire);
    board.stop(wanted);
    STOPPED.store(wanted, Ordering::Release);
    info!("host: stopped the queue pair");
    let ended = unwrap!((0..BUFFERS).find_map(|_| service.turn().err()));
    info!("firmware: ended by {}, with {} of {} buffers", ended, service.free.len(), BUFFERS);
}
