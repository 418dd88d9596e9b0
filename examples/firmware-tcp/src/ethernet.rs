//! The board's virtio network device, as smoltcp wants one.

use core::arch::asm;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use defmt::unwrap;
use smoltcp::phy::{Device, DeviceCapabilities, RxToken, TxToken};
use smoltcp::time::Instant;
use smoltcp::wire::EthernetAddress;
use virtio_drivers::device::net::VirtIONetRaw;
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::{DeviceType, Transport};
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};

/// The board's slots for virtio devices. Their interrupts count from 1.
const FIRST_SLOT: usize = 0x1000_1000;
const SLOT_BYTES: usize = 0x1000;
const SLOTS: usize = 8;

/// The interrupt controller's registers, for this core in machine mode.
const PRIORITIES: *mut u32 = 0xc00_0000 as _;
const ENABLED: *mut u32 = 0xc00_2000 as _;
const CLAIM: *mut u32 = 0xc20_0004 as _;
/// The controller's bit in `mie`.
const EXTERNAL_INTERRUPTS: usize = 1 << 11;

/// Frames in each direction.
const QUEUE: usize = 8;
const LONGEST_FRAME: usize = 1514;

/// With virtio's header.
type Frame = [u8; LONGEST_FRAME + 12];
type Driver = VirtIONetRaw<Identity, MmioTransport<'static>, QUEUE>;

pub struct Frames([[Frame; QUEUE]; 2]);

impl Frames {
    pub const EMPTY: Self = Self([[[0; _]; _]; _]);
}

pub struct Ethernet {
    transmitter: Transmitter,
    /// The frames that the device has, by the token that it gave for each.
    receiving: [Option<&'static mut Frame>; QUEUE],
    /// The frame that smoltcp was last given.
    received: Option<&'static mut Frame>,
}

pub struct Transmitter {
    driver: Driver,
    /// Likewise, with their lengths.
    sending: [Option<(&'static mut Frame, usize)>; QUEUE],
    free: [Option<&'static mut Frame>; QUEUE],
}

impl Ethernet {
    /// Takes the board's first network device, and has its interrupt end a sleep.
    pub fn find(frames: &'static mut Frames) -> Self {
        let found = (0..SLOTS).find_map(|slot| {
            let header = NonNull::new((FIRST_SLOT + slot * SLOT_BYTES) as _)?;
            // SAFETY: the board has these registers, and only the one owner of the frames uses them.
            let transport = unsafe { MmioTransport::new(header, SLOT_BYTES) }.ok()?;
            (transport.device_type() == DeviceType::Network).then_some((slot + 1, transport))
        });
        let (interrupt, transport) = unwrap!(found, "the board has no virtio network device");
        // SAFETY: the board has these registers. Interrupts stay off in `mstatus`, so nothing traps.
        unsafe {
            PRIORITIES.add(interrupt).write_volatile(1);
            ENABLED.write_volatile(1 << interrupt);
            asm!("csrs mie, {}", in(reg) EXTERNAL_INTERRUPTS, options(nostack));
        }

        let [incoming, outgoing] = &mut frames.0;
        let (driver, free) = (unwrap!(Driver::new(transport).ok()), outgoing.each_mut().map(Some));
        let transmitter = Transmitter { driver, sending: Default::default(), free };
        let mut ethernet = Self { transmitter, receiving: Default::default(), received: None };
        incoming.iter_mut().for_each(|frame| ethernet.offer(frame));
        ethernet
    }

    pub fn address(&self) -> EthernetAddress {
        EthernetAddress(self.transmitter.driver.mac_address())
    }

    /// Halts the core, unless the device has had news since the last sleep.
    pub fn sleep_until(&mut self, deadline: u64) {
        immring_virt::sleep_until(deadline);
        // SAFETY: the board has this register. Reading it claims an interrupt, and writing ends that.
        unsafe { CLAIM.write_volatile(CLAIM.read_volatile()) };
        self.transmitter.driver.ack_interrupt();
    }

    fn offer(&mut self, frame: &'static mut Frame) {
        // SAFETY: the frame is put away until its token comes back.
        let token = unwrap!(unsafe { self.transmitter.driver.receive_begin(frame) }.ok());
        self.receiving[usize::from(token)] = Some(frame);
    }
}

impl Transmitter {
    /// Takes back the frames that have left.
    fn has_room(&mut self) -> bool {
        while let Some(token) = self.driver.poll_transmit() {
            let (frame, len) = unwrap!(self.sending[usize::from(token)].take());
            // SAFETY: this is the token's frame.
            unwrap!(unsafe { self.driver.transmit_complete(token, &frame[..len]) }.ok());
            *unwrap!(self.free.iter_mut().find(|place| place.is_none())) = Some(frame);
        }
        self.free.iter().any(Option::is_some)
    }
}

impl Device for Ethernet {
    type RxToken<'a> = Received<'a>;
    type TxToken<'a> = &'a mut Transmitter;

    fn receive(&mut self, _: Instant) -> Option<(Received<'_>, &mut Transmitter)> {
        if let Some(frame) = self.received.take() {
            self.offer(frame);
        }
        let transmitter = &mut self.transmitter;
        let token = transmitter.driver.poll_receive().filter(|_| transmitter.has_room())?;
        let frame = self.received.insert(self.receiving[usize::from(token)].take()?);
        // SAFETY: this is the token's frame.
        let (header, len) = unsafe { transmitter.driver.receive_complete(token, *frame) }.ok()?;
        Some((Received(frame.get(header..header + len)?), transmitter))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Transmitter> {
        self.transmitter.has_room().then_some(&mut self.transmitter)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = LONGEST_FRAME;
        capabilities
    }
}

pub struct Received<'a>(&'a [u8]);

impl RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for &mut Transmitter {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let frame = unwrap!(self.free.iter_mut().find_map(Option::take));
        let header = unwrap!(self.driver.fill_buffer_header(frame).ok());
        let result = write(&mut frame[header..header + len]);
        // SAFETY: the frame is put away until its token comes back.
        let token = unwrap!(unsafe { self.driver.transmit_begin(&frame[..header + len]) }.ok());
        self.sending[usize::from(token)] = Some((frame, header + len));
        result
    }
}

/// The device sees memory as the core does.
pub struct Identity;

#[repr(align(4096))]
struct QueuePages([[u8; PAGE_SIZE]; 4]);

static mut QUEUE_PAGES: QueuePages = QueuePages([[0; _]; _]);
static PAGES_TAKEN: AtomicUsize = AtomicUsize::new(0);

// SAFETY: each page is handed out once, zeroed and aligned. Addresses need no translation.
unsafe impl Hal for Identity {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        let first = PAGES_TAKEN.fetch_add(pages, Relaxed);
        defmt::assert!((first + pages) * PAGE_SIZE <= size_of::<QueuePages>());
        // SAFETY: no reference is formed, and the page lies within the array.
        let start = unsafe { (&raw mut QUEUE_PAGES.0[first]).cast::<u8>() };
        (start.expose_provenance() as PhysAddr, unwrap!(NonNull::new(start)))
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        unwrap!(NonNull::new(address as _))
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        buffer.expose_provenance().get() as PhysAddr
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}
