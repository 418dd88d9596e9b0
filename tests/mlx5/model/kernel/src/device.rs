//! The kernel's bookkeeping around the NIC.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use immring_mlx5_nic::{Event, Host, Nic, Options, Packet, Slot, Tables, Violation};

use crate::abi::{AsyncEvent, Plain, QueryQpResponse};
use crate::call::{INVALID, Outcome, Refusal};
use crate::events::EventFile;
use crate::fabric::{Fabric, NODE_SHIFT};
use crate::hooks::CONTEXTS;
use crate::identity::{MAX_CQS, MAX_QPS, MAX_REGIONS, MAX_SRQS};
use crate::report::Report;
use crate::settings::Settings;
use crate::uars::UarPages;

pub(crate) const PAGE: usize = 4096;
const MAX_UAR_PAGES: u32 = 4096;

pub(crate) struct Device {
    pub(crate) settings: Settings,
    pub(crate) nic: Nic<'static>,
    pub(crate) outside: Outside,
    pub(crate) contexts: HashMap<RawFd, Context>,
    pub(crate) objects: BTreeMap<u32, Object>,
    /// The start and the length of the mapping behind each key of a dma-buf.
    pub(crate) dma_bufs: HashMap<u32, (usize, usize)>,
    pub(crate) uar_pages: UarPages,
    next_handle: u32,
    pub(crate) commands: u64,
    pub(crate) has_thread: bool,
    pub(crate) is_removed: bool,
}

/// The descriptor is a memory file, so that libmlx5 can map UAR pages from it unaided.
pub(crate) struct Context {
    /// The NIC's view of that file.
    uars: usize,
    /// Which of its pages are allocated.
    pub(crate) pages: Vec<bool>,
    pub(crate) async_fd: RawFd,
    /// The device has been removed since it was opened.
    pub(crate) is_orphaned: bool,
}

pub(crate) struct Object {
    pub(crate) context: RawFd,
    pub(crate) kind: Kind,
    /// The NIC's number for it: a key, or a queue or page number.
    pub(crate) number: u32,
    /// Handles of the objects that must outlive it.
    pub(crate) uses: Vec<u32>,
    /// For a queue pair, what it was created with and modified to.
    pub(crate) attributes: QueryQpResponse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    // In the order of destruction.
    Qp,
    Srq,
    Cq,
    Region,
    Address,
    Pd,
    Uar,
}

/// Where a queue's events go, and how many have gone.
pub(crate) struct Subscriber {
    pub(crate) user_handle: u64,
    /// The completion channel, then the asynchronous descriptor.
    pub(crate) files: [RawFd; 2],
    pub(crate) sent: [u32; 2],
}

/// The NIC's surroundings.
pub(crate) struct Outside {
    pub(crate) fabric: Fabric,
    pub(crate) report: Report,
    pub(crate) event_files: HashMap<RawFd, EventFile>,
    pub(crate) subscribers: HashMap<(Kind, u32), Subscriber>,
    events_wait: bool,
    /// The clock's zero, unless time is counted in steps.
    epoch: Option<Instant>,
}

impl Host for Outside {
    fn violation(&mut self, violation: Violation, queue: u32) {
        let detail = format_args!("{violation} (queue {queue:#x})");
        self.report.add(format!("{violation:?}"), detail, violation.has_defined_error());
    }

    fn event(&mut self, event: Event) {
        // The codes are those of `ibv_event_type`.
        let (queue, code) = match event {
            Event::Completion(cqn) => ((Kind::Cq, cqn), None),
            Event::CqError(cqn) => ((Kind::Cq, cqn), Some(0)),
            Event::InvalidRequest(qpn) => ((Kind::Qp, qpn), Some(2)),
            Event::AccessError(qpn) => ((Kind::Qp, qpn), Some(3)),
            Event::LastReceive(qpn) => ((Kind::Qp, qpn), Some(16)),
        };
        let Some(subscriber) = self.subscribers.get_mut(&queue) else { return };
        let (user_handle, which) = (subscriber.user_handle, usize::from(code.is_some()));
        let Some(file) = self.event_files.get_mut(&subscriber.files[which]) else { return };
        subscriber.sent[which] += 1;
        self.events_wait |= match code {
            None => file.push(user_handle.bytes()),
            Some(kind) => file.push(AsyncEvent { user_handle, kind, reserved: 0 }.bytes()),
        };
    }

    fn now(&self) -> Option<u64> {
        self.epoch.map(|epoch| epoch.elapsed().as_nanos() as u64)
    }

    fn has_room(&self, qpn: u32) -> bool {
        self.fabric.has_room(qpn)
    }

    fn transmit(&mut self, packet: &Packet, payload: &[u8]) -> bool {
        self.fabric.transmit(packet, payload).is_ok()
    }
}

fn table<T>(len: u32) -> &'static mut [Slot<T>] {
    Vec::leak((0..len).map(|_| Slot::EMPTY).collect())
}

impl Device {
    pub(crate) fn new(settings: Settings) -> io::Result<Self> {
        let fabric = Fabric::join(&settings.folder)?;
        let tables = Tables {
            qps: table(MAX_QPS),
            cqs: table(MAX_CQS),
            srqs: table(MAX_SRQS),
            regions: table(MAX_REGIONS),
        };
        let stepped = settings.stepped;
        let options = Options {
            check_doorbells: stepped,
            overtake_reads: settings.overtake_reads,
            data_in_order: settings.data_in_order,
            adaptive_routing: settings.adaptive_routing,
            check_empty_reads: settings.check_empty_reads,
        };
        Ok(Self {
            uar_pages: UarPages::join(&settings.folder, settings.uar_pages)?,
            nic: Nic::new(tables, fabric.node << NODE_SHIFT, options),
            outside: Outside {
                fabric,
                report: Report::new(&settings),
                event_files: HashMap::new(),
                subscribers: HashMap::new(),
                events_wait: false,
                epoch: (!stepped).then(Instant::now),
            },
            settings,
            contexts: HashMap::new(),
            objects: BTreeMap::new(),
            dma_bufs: HashMap::new(),
            next_handle: 0,
            commands: 0,
            has_thread: false,
            is_removed: false,
        })
    }

    pub(crate) fn set_stepped(&mut self, stepped: bool) {
        if stepped != self.settings.stepped {
            self.catch_up();
            self.settings.stepped = stepped;
            self.outside.epoch = (!stepped).then(Instant::now);
            self.nic.check_doorbells(stepped);
        }
    }

    /// Returns whether anything happened.
    pub(crate) fn step(&mut self) -> bool {
        let Self { nic, outside, .. } = self;
        let arrivals = outside.fabric.look();
        let mut busy = false;
        for mut link in arrivals.readable {
            busy = true;
            if link.read(|packet, payload| nic.receive(packet, payload, outside)) {
                outside.fabric.give_back(link);
            }
        }
        nic.land_writes();
        for node in arrivals.lost {
            nic.link_lost(|qpn| qpn >> NODE_SHIFT == node, outside);
        }
        outside.fabric.flush();
        busy |= nic.step(outside);
        outside.fabric.flush();
        if outside.events_wait {
            outside.events_wait =
                outside.event_files.values_mut().fold(false, |any, f| any | f.flush());
        }
        busy
    }

    /// Hardware would have started on whatever was posted before the program's next call.
    pub(crate) fn catch_up(&mut self) {
        if !self.settings.stepped {
            self.step();
        }
    }

    /// Gets the last acknowledgements out, which hardware would long since have sent.
    pub(crate) fn shut_down(&mut self) {
        self.catch_up();
        let deadline = Instant::now() + Duration::from_millis(200);
        while self.outside.fabric.flush() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.outside.report.check_all_taken();
    }

    /// Runs a command, and turns its refusal into an errno.
    pub(crate) fn serve(
        &mut self,
        context: RawFd,
        command: impl FnOnce(&mut Self) -> Outcome,
    ) -> Result<(), c_int> {
        // A descriptor inherited through fork, which the kernel refuses too.
        if self.contexts.get(&context).ok_or(libc::EACCES)?.is_orphaned {
            return Err(libc::EIO);
        }
        self.commands += 1;
        command(self).map_err(|refusal| match refusal {
            Refusal::Errno(errno) => errno,
            Refusal::Violation(errno, name, detail) => {
                self.outside.report.add(name.into(), detail, true);
                errno
            }
        })
    }

    pub(crate) fn open_context(&mut self) -> Result<RawFd, c_int> {
        if self.is_removed {
            return Err(libc::ENOENT);
        }
        let errno = || io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"mlx5-model-uars".as_ptr(), libc::MFD_CLOEXEC) };
        if fd < 0 {
            return Err(errno());
        }
        // SAFETY: just made, and owned by nothing else.
        let file = unsafe { File::from_raw_fd(fd) };
        let (len, rights) = (MAX_UAR_PAGES as usize * PAGE, libc::PROT_READ | libc::PROT_WRITE);
        file.set_len(len as u64).map_err(|_| errno())?;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let uars = unsafe {
            libc::mmap(ptr::null_mut(), len, rights, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        if uars == libc::MAP_FAILED {
            return Err(errno());
        }
        let pages = vec![false; MAX_UAR_PAGES as usize];
        self.contexts
            .insert(fd, Context { uars: uars as usize, pages, async_fd: -1, is_orphaned: false });
        CONTEXTS.insert(fd);
        Ok(file.into_raw_fd())
    }

    /// Closes a completion channel, or a context with whatever is left in it.
    pub(crate) fn close(&mut self, fd: RawFd) {
        self.outside.event_files.remove(&fd);
        let Some(context) = self.contexts.remove(&fd) else { return };
        self.outside.event_files.remove(&context.async_fd);
        self.release_all(fd);
        // SAFETY: `open_context` mapped it, and the queues that used it are gone.
        unsafe { libc::munmap(context.uars as *mut _, MAX_UAR_PAGES as usize * PAGE) };
    }

    pub(crate) fn release_all(&mut self, context: RawFd) {
        let mut left: Vec<_> = self.objects.extract_if(.., |_, o| o.context == context).collect();
        left.sort_by_key(|(_, object)| object.kind as u8);
        for (_, object) in left {
            self.release(&object);
        }
    }

    pub(crate) fn uar(&self, context: RawFd, page: u32) -> Outcome<*mut u8> {
        let Context { uars, pages, .. } = &self.contexts[&context];
        pages.get(page as usize).filter(|&&allocated| allocated).ok_or(INVALID)?;
        Ok((uars + page as usize * PAGE) as *mut u8)
    }

    /// Returns the new object's handle.
    pub(crate) fn add(&mut self, context: RawFd, kind: Kind, number: u32, uses: &[u32]) -> u32 {
        self.next_handle += 1;
        let (uses, attributes) = (uses.to_vec(), QueryQpResponse::default());
        self.objects.insert(self.next_handle, Object { context, kind, number, uses, attributes });
        self.next_handle
    }

    pub(crate) fn find(&mut self, context: RawFd, kind: Kind, handle: u32) -> Outcome<&mut Object> {
        let object =
            self.objects.get_mut(&handle).filter(|o| (o.context, o.kind) == (context, kind));
        object.ok_or_else(|| {
            let detail = format!("handle {handle} names no {kind:?} of this context");
            Refusal::Violation(libc::EINVAL, "UnknownHandle", detail)
        })
    }

    /// Returns how many completion and asynchronous events the program has read for it.
    pub(crate) fn destroy(&mut self, context: RawFd, kind: Kind, handle: u32) -> Outcome<[u32; 2]> {
        self.find(context, kind, handle)?;
        if let Some(user) = self.objects.values().find(|object| object.uses.contains(&handle)) {
            let detail = format!("a {kind:?} cannot be destroyed while a {:?} uses it", user.kind);
            return Err(Refusal::Violation(libc::EBUSY, "StillInUse", detail));
        }
        if matches!(kind, Kind::Qp | Kind::Region) {
            self.catch_up();
        }
        let object = self.objects.remove(&handle).ok_or(INVALID)?;
        Ok(self.release(&object))
    }

    fn release(&mut self, object: &Object) -> [u32; 2] {
        match object.kind {
            Kind::Qp => self.nic.destroy_qp(object.number),
            Kind::Srq => self.nic.destroy_srq(object.number),
            Kind::Cq => self.nic.destroy_cq(object.number),
            Kind::Region => self.nic.deregister(object.number),
            Kind::Address | Kind::Pd | Kind::Uar => None,
        };
        if object.kind == Kind::Uar {
            self.uar_pages.give_back();
        }
        if let (Kind::Uar, Some(context)) = (object.kind, self.contexts.get_mut(&object.context)) {
            context.pages[object.number as usize] = false;
        }
        if object.kind == Kind::Region
            && let Some((start, len)) = self.dma_bufs.remove(&object.number)
        {
            // SAFETY: it was mapped for this key, which the NIC no longer has.
            unsafe { libc::munmap(start as *mut _, len) };
        }
        let Some(subscriber) = self.outside.subscribers.remove(&(object.kind, object.number))
        else {
            return [0; 2];
        };
        [0, 1].map(|which| match self.outside.event_files.get_mut(&subscriber.files[which]) {
            Some(file) if subscriber.sent[which] > 0 => {
                subscriber.sent[which] - file.withdraw(subscriber.user_handle)
            }
            _ => subscriber.sent[which],
        })
    }
}
