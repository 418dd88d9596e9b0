//! The few methods that exist only as ioctls. Refusing the rest sends libibverbs to `write`.

use std::ffi::{c_ulong, c_void};
use std::fs::File;
use std::os::fd::{BorrowedFd, RawFd};
use std::{ptr, slice};

use immring_mlx5_nic::MemoryRegion;

use crate::abi::{DriverContext, IoctlAttribute, IoctlHeader, Plain};
use crate::call::{INVALID, Outcome, Refusal, TABLE_FULL, UNSUPPORTED, fill};
use crate::device::{Device, Kind, PAGE};
use crate::identity;
use crate::settings::Settings;

/// The type and number of `RDMA_VERBS_IOCTL`.
const VERBS_IOCTL: c_ulong = 0x1b01;
/// Driver-specific objects, methods and attributes count from here.
const DRIVER: u16 = 0x1000;

const GET_CONTEXT: (u16, u16) = (0, 3);
const OPEN_ASYNC_FILE: (u16, u16) = (16, 0);
const REGISTER_DMA_BUF: (u16, u16) = (7, 4);
const DEVX_COMMAND: (u16, u16) = (DRIVER, DRIVER);
const DEVX_QUERY_OBJECT: (u16, u16) = (DRIVER + 1, DRIVER + 3);
const ALLOCATE_UAR: (u16, u16) = (DRIVER + 8, DRIVER);
const DESTROY_UAR: (u16, u16) = (DRIVER + 8, DRIVER + 1);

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
            GET_CONTEXT => self.answer_get_context(&mut attributes),
            OPEN_ASYNC_FILE => {
                attributes.get(0)?.data = self.open_async_file(context)? as u64;
                Ok(())
            }
            REGISTER_DMA_BUF => self.register_dma_buf(context, &mut attributes),
            ALLOCATE_UAR => self.allocate_uar(context, &mut attributes),
            DESTROY_UAR => {
                self.destroy(context, Kind::Uar, attributes.get(0)?.data as u32).map(drop)
            }
            DEVX_COMMAND if self.settings.reports_ordering() => {
                self.report_ordering(&mut attributes, 0)
            }
            DEVX_QUERY_OBJECT if self.settings.reports_ordering() => {
                self.report_ordering(&mut attributes, 1)
            }
            _ => Err(Refusal::Errno(libc::EPROTONOSUPPORT)),
        }
    }

    /// Only this form of the command tells libibverbs to pass relaxed ordering on.
    fn answer_get_context(&self, attributes: &mut Attributes<'_>) -> Outcome {
        const OPTIONAL_ACCESS_FLAGS: u64 = 1;
        let driver =
            self.describe_context(DriverContext::from_prefix(attributes.input(DRIVER)?))?;
        fill(attributes.output(0)?, identity::COMPLETION_VECTORS.bytes());
        fill(attributes.output(1)?, OPTIONAL_ACCESS_FLAGS.bytes());
        fill(attributes.output(DRIVER + 1)?, driver.bytes());
        Ok(())
    }

    /// Answers QUERY_HCA_CAP and QUERY_QP with nothing but their bits about order.
    fn report_ordering(&self, attributes: &mut Attributes<'_>, input: u16) -> Outcome {
        let &[a, b, _, _, _, _, c, d, ..] = attributes.input(input)? else { return Err(INVALID) };
        let Settings { data_in_order, relaxed_only, adaptive_routing, .. } = self.settings;
        let bits = match [[a, b], [c, d]].map(u16::from_be_bytes) {
            [0x100, 1] => [(226, data_in_order), (1065, relaxed_only)],
            [0x50b, 0] => [(282, data_in_order), (230, adaptive_routing)],
            _ => return Err(UNSUPPORTED),
        };
        let answer = attributes.output(input + 1)?;
        answer.fill(0);
        for (bit, is_set) in bits {
            *answer.get_mut(bit / 8).ok_or(INVALID)? |= u8::from(is_set) << (7 - bit % 8);
        }
        Ok(())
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
        self.check_ordering(access)?;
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
        if !self.uar_pages.take() {
            return Err(TABLE_FULL);
        }
        pages[page as usize] = true;
        fill(attributes.output(2)?, (u64::from(page) * PAGE as u64).bytes());
        fill(attributes.output(3)?, (PAGE as u32).bytes());
        fill(attributes.output(4)?, page.bytes());
        attributes.get(0)?.data = self.add(context, Kind::Uar, page, &[]).into();
        Ok(())
    }
}
