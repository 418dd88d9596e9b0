//! The few methods that exist only as ioctls. Refusing the rest sends libibverbs to `write`.

use std::ffi::{c_ulong, c_void};
use std::fs::File;
use std::os::fd::{BorrowedFd, RawFd};
use std::{ptr, slice};

use immring_mlx5_nic::MemoryRegion;

use crate::abi::{IoctlAttribute, IoctlHeader, Plain};
use crate::call::{INVALID, Outcome, Refusal, TABLE_FULL, UNSUPPORTED, fill};
use crate::device::{Device, Kind, PAGE};

/// The type and number of `RDMA_VERBS_IOCTL`.
const VERBS_IOCTL: c_ulong = 0x1b01;
/// Driver-specific objects, methods and attributes count from here.
const DRIVER: u16 = 0x1000;

const REGISTER_DMA_BUF: (u16, u16) = (7, 4);
const DEVX_COMMAND: (u16, u16) = (DRIVER, DRIVER);
const DEVX_QUERY_OBJECT: (u16, u16) = (DRIVER + 1, DRIVER + 3);
const ALLOCATE_UAR: (u16, u16) = (DRIVER + 8, DRIVER);
const DESTROY_UAR: (u16, u16) = (DRIVER + 8, DRIVER + 1);

/// Firmware commands by opcode and modifier, with the bit of the answer that reports ordering.
const ORDERING_BITS: [([u16; 2], usize); 2] = [([0x100, 1], 226), ([0x50b, 0], 282)];

/// Holds only attributes whose pointers are valid, and the number that their method counts from.
struct Attributes<'a>(&'a mut [IoctlAttribute], u16);

impl Attributes<'_> {
    fn get(&mut self, index: u16) -> Outcome<&mut IoctlAttribute> {
        self.0.iter_mut().find(|attribute| attribute.id == self.1 + index).ok_or(INVALID)
    }

    fn input(&mut self, index: u16) -> Outcome<&[u8]> {
        let attribute = self.get(index)?;
        let len = attribute.len.into();
        if len <= size_of::<u64>() {
            return Ok(&attribute.data.bytes()[..len]);
        }
        // SAFETY: a longer input is a pointer, and valid.
        Ok(unsafe { slice::from_raw_parts(attribute.data as *const u8, len) })
    }

    fn output(&mut self, index: u16) -> Outcome<&mut [u8]> {
        const VALID_OUTPUT: u16 = 2;
        let attribute = self.get(index)?;
        attribute.flags |= VALID_OUTPUT;
        // SAFETY: an output is a pointer, and valid.
        Ok(unsafe { slice::from_raw_parts_mut(attribute.data as *mut u8, attribute.len.into()) })
    }
}

impl Device {
    /// # Safety
    /// For the verbs ioctl, `argument` is a header and its attributes, with valid pointers.
    pub(crate) unsafe fn ioctl(
        &mut self,
        context: RawFd,
        request: c_ulong,
        argument: *mut c_void,
    ) -> Outcome {
        if request & 0xffff != VERBS_IOCTL {
            return Err(Refusal::Errno(libc::ENOTTY));
        }
        let header = argument.cast::<IoctlHeader>();
        // SAFETY: the caller's promise.
        let (header, mut attributes) = unsafe {
            let (count, first) = ((*header).attributes.into(), (*header).method & DRIVER);
            (*header, Attributes(slice::from_raw_parts_mut(header.add(1).cast(), count), first))
        };
        match (header.object, header.method) {
            REGISTER_DMA_BUF => self.register_dma_buf(context, &mut attributes),
            ALLOCATE_UAR => self.allocate_uar(context, &mut attributes),
            DESTROY_UAR => {
                self.destroy(context, Kind::Uar, attributes.get(0)?.data as u32).map(drop)
            }
            DEVX_COMMAND if self.settings.data_in_order => report_ordering(&mut attributes, 0),
            DEVX_QUERY_OBJECT if self.settings.data_in_order => report_ordering(&mut attributes, 1),
            _ => Err(Refusal::Errno(libc::EPROTONOSUPPORT)),
        }
    }

    /// Any descriptor that can be mapped stands in for a dma-buf. Only the NIC sees the mapping.
    fn register_dma_buf(&mut self, context: RawFd, attributes: &mut Attributes<'_>) -> Outcome {
        let mut word = |index| attributes.get(index).map(|attribute| attribute.data);
        let (pd, offset, len, iova) = (word(1)? as u32, word(2)?, word(3)?, word(4)?);
        let (fd, access) = (word(5)? as RawFd, word(6)? as u32);
        self.find(context, Kind::Pd, pd)?;
        // UCX asks with -1, to learn whether the call exists.
        if fd < 0 {
            return Err(Refusal::Errno(libc::EBADF));
        }
        // SAFETY: the program keeps the descriptor open during its call.
        let file = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().map(File::from);
        let size = file.and_then(|file| file.metadata()).map_err(|_| INVALID)?.len();
        let end =
            offset.checked_add(len).filter(|&end| len > 0 && end <= size).ok_or(INVALID)? as usize;
        if offset % PAGE as u64 != iova % PAGE as u64 {
            return Err(INVALID);
        }
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), end, rights, libc::MAP_SHARED, fd, 0) };
        if mapping == libc::MAP_FAILED {
            return Err(INVALID);
        }
        let start = mapping.cast::<u8>().wrapping_add(offset as usize);
        // SAFETY: the mapping stays until the key is released.
        let key = unsafe {
            self.nic.register(MemoryRegion { start, len: len as usize, iova, pd, access })
        };
        let key = key.ok_or(TABLE_FULL)?;
        self.dma_bufs.insert(key, (mapping as usize, end));
        fill(attributes.output(7)?, key.bytes());
        fill(attributes.output(8)?, key.bytes());
        attributes.get(0)?.data = self.add(context, Kind::Region, key, &[pd]).into();
        Ok(())
    }

    fn allocate_uar(&mut self, context: RawFd, attributes: &mut Attributes<'_>) -> Outcome {
        let pages = &mut self.contexts.get_mut(&context).ok_or(INVALID)?.pages;
        let page = pages.iter().position(|allocated| !allocated).ok_or(TABLE_FULL)? as u32;
        pages[page as usize] = true;
        fill(attributes.output(2)?, (u64::from(page) * PAGE as u64).bytes());
        fill(attributes.output(3)?, (PAGE as u32).bytes());
        fill(attributes.output(4)?, page.bytes());
        attributes.get(0)?.data = self.add(context, Kind::Uar, page, &[]).into();
        Ok(())
    }
}

/// Answers QUERY_HCA_CAP and QUERY_QP with nothing but "data is placed in order".
fn report_ordering(attributes: &mut Attributes<'_>, input: u16) -> Outcome {
    let &[a, b, _, _, _, _, c, d, ..] = attributes.input(input)? else { return Err(INVALID) };
    let command = [[a, b], [c, d]].map(u16::from_be_bytes);
    let (_, bit) = ORDERING_BITS.iter().find(|(known, _)| *known == command).ok_or(UNSUPPORTED)?;
    let answer = attributes.output(input + 1)?;
    answer.fill(0);
    *answer.get_mut(bit / 8).ok_or(INVALID)? = 0x80 >> (bit % 8);
    Ok(())
}
