//! Dispatches uverbs commands, and handles those that involve no queue.

use std::os::fd::RawFd;

use immring_mlx5_nic::{MemoryRegion, access};

use crate::abi::{
    CreateAh, Destination, DriverContext, DriverContextResponse, RegisterMemory, command,
};
use crate::call::{Call, INVALID, Outcome, Refusal, TABLE_FULL, UNSUPPORTED};
use crate::device::{Device, Kind, PAGE};
use crate::events::EventFile;
use crate::hooks::CHANNELS;
use crate::{identity, modify};

impl Device {
    pub(crate) fn run(&mut self, mut call: Call<'_>) -> Outcome {
        let (context, handle) = (call.context, call.request::<u32>());
        match call.command {
            command::GET_CONTEXT => self.get_context(call),
            command::QUERY_DEVICE => call.reply(identity::device()),
            command::QUERY_PORT if handle.to_ne_bytes()[0] != 1 => Err(INVALID),
            command::QUERY_PORT => call.reply(identity::port(self.settings.port)),
            command::ALLOC_PD => {
                let pd = self.add(context, Kind::Pd, 0, &[]);
                call.reply_with_driver(pd, pd)
            }
            command::REG_MR => self.register(call),
            command::CREATE_AH => self.create_address(call),
            command::CREATE_COMP_CHANNEL => {
                let fd = self.add_event_file()?;
                CHANNELS.insert(fd);
                call.reply(fd as u32)
            }
            command::CREATE_CQ => self.create_cq(call),
            command::CREATE_SRQ => self.create_srq(call),
            command::CREATE_QP => self.create_qp(call),
            command::QUERY_QP => self.query_qp(call),
            command::MODIFY_QP => self.modify_qp(call),
            command::DEALLOC_PD => self.destroy(context, Kind::Pd, handle).map(drop),
            command::DEREG_MR => self.destroy(context, Kind::Region, handle).map(drop),
            command::DESTROY_AH => self.destroy(context, Kind::Address, handle).map(drop),
            command::DESTROY_CQ => call.reply(self.destroy(context, Kind::Cq, handle)?),
            command::DESTROY_SRQ => call.reply(self.destroy(context, Kind::Srq, handle)?[1]),
            command::DESTROY_QP => call.reply(self.destroy(context, Kind::Qp, handle)?[1]),
            _ => Err(UNSUPPORTED),
        }
    }

    fn add_event_file(&mut self) -> Outcome<i32> {
        let file = EventFile::new()?;
        let fd = file.reader();
        self.outside.event_files.insert(fd, file);
        Ok(fd)
    }

    fn get_context(&mut self, mut call: Call<'_>) -> Outcome {
        let driver = self.describe_context(call.driver::<(), DriverContext>())?;
        let async_fd = self.open_async_file(call.context)?;
        call.reply_with_driver([async_fd as u32, identity::COMPLETION_VECTORS], driver)
    }

    pub(crate) fn describe_context(&self, asked: DriverContext) -> Outcome<DriverContextResponse> {
        const DEVX: u32 = 1;
        const DYNAMIC_UARS: u64 = 2;
        // libmlx5 asks again without DEVX, which is needed only to query ordering.
        let refuse_devx = asked.flags & DEVX != 0 && !self.settings.reports_ordering();
        if refuse_devx || asked.library_caps & DYNAMIC_UARS == 0 {
            return Err(UNSUPPORTED);
        }
        Ok(identity::context(self.settings.blueflame))
    }

    pub(crate) fn open_async_file(&mut self, context: RawFd) -> Outcome<RawFd> {
        let async_fd = self.add_event_file()?;
        self.contexts.get_mut(&context).ok_or(INVALID)?.async_fd = async_fd;
        Ok(async_fd)
    }

    /// Firmware that has only relaxed keys has the kernel refuse any other.
    pub(crate) fn check_ordering(&self, access: u32) -> Outcome {
        let is_strict = access & access::RELAXED_ORDERING == 0;
        if self.settings.relaxed_only && is_strict { Err(UNSUPPORTED) } else { Ok(()) }
    }

    fn register(&mut self, mut call: Call<'_>) -> Outcome {
        const ON_DEMAND: u32 = 1 << 6;
        let RegisterMemory { start, length, iova, pd, access } = call.request();
        self.find(call.context, Kind::Pd, pd)?;
        self.check_ordering(access)?;
        if access & ON_DEMAND != 0 {
            return Err(UNSUPPORTED);
        }
        let refuse =
            |errno, why: &str| Err(Refusal::Violation(errno, "BadRegistration", why.into()));
        let writable = access & access::LOCAL_WRITE != 0;
        if access & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0 && !writable {
            return refuse(libc::EINVAL, "remote write and atomic access need local write access");
        }
        let (start, len) = (start as usize, length as usize);
        if len == 0 || start.checked_add(len).is_none() || start % PAGE != iova as usize % PAGE {
            return refuse(
                libc::EINVAL,
                "the range is empty, wraps, or sits elsewhere in its page",
            );
        }
        // Faults the pages in, as pinning would. Kernels before 5.14 answer EINVAL.
        let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        let (first_page, whole) = ((start - start % PAGE) as *mut _, len + start % PAGE);
        // SAFETY: neither piece of advice changes the memory's content.
        let pinned = unsafe {
            libc::madvise(first_page, whole, advice) == 0
                || libc::madvise(first_page, 0, advice) != 0
        };
        if !pinned {
            return refuse(libc::EFAULT, "the range is not mapped with the access asked for");
        }
        let region = MemoryRegion { start: start as *mut u8, len, iova, pd, access };
        // SAFETY: verbs has the program keep registered memory until it deregisters it.
        let key = unsafe { self.nic.register(region) }.ok_or(TABLE_FULL)?;
        let handle = self.add(call.context, Kind::Region, key, &[pd]);
        call.reply([handle, key, key])
    }

    fn create_address(&mut self, mut call: Call<'_>) -> Outcome {
        let CreateAh { pd, dgid, sgid_index, hop_limit, dlid, is_global, port, .. } =
            call.request();
        self.find(call.context, Kind::Pd, pd)?;
        let destination = Destination {
            dgid,
            sgid_index,
            hop_limit,
            dlid,
            is_global,
            port,
            ..Default::default()
        };
        modify::route(self.settings.port, &destination)?;
        let handle = self.add(call.context, Kind::Address, 0, &[pd]);
        call.reply(handle)
    }
}
