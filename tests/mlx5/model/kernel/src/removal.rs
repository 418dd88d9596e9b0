//! Taking the device away under its users, and bringing it back.

use std::fs;
use std::path::PathBuf;

use crate::abi::{AsyncEvent, Plain};
use crate::device::Device;

/// `IBV_EVENT_DEVICE_FATAL`.
const DEVICE_FATAL: u32 = 8;

impl Device {
    /// Each context stays open, but has no objects, takes no command and gets one last event.
    pub(crate) fn remove(&mut self) -> Option<()> {
        let [listed, hidden] = self.sysfs_entry();
        fs::rename(listed, hidden).ok()?;
        self.is_removed = true;
        for fd in Vec::from_iter(self.contexts.keys().copied()) {
            self.release_all(fd);
        }
        // Those that are left are completion channels, which are then at their end.
        let (contexts, files) = (&mut self.contexts, &mut self.outside.event_files);
        files.retain(|&fd, _| contexts.values().any(|context| context.async_fd == fd));
        for context in contexts.values_mut().filter(|context| !context.is_orphaned) {
            context.is_orphaned = true;
            let last = AsyncEvent { user_handle: 0, kind: DEVICE_FATAL, reserved: 0 };
            files.get_mut(&context.async_fd).map(|file| file.push(last.bytes()));
        }
        Some(())
    }

    /// It can be opened again. The contexts from before stay as they are.
    pub(crate) fn restore(&mut self) -> Option<()> {
        let [listed, hidden] = self.sysfs_entry();
        fs::rename(hidden, listed).ok()?;
        self.is_removed = false;
        Some(())
    }

    fn sysfs_entry(&self) -> [PathBuf; 2] {
        ["sys/class/infiniband_verbs/uverbs0", "removed"].map(|it| self.settings.folder.join(it))
    }
}
