//! Memory that a device may write at any time, so no reference ever covers it.

use std::alloc::{self, Layout};

pub(crate) const PAGE: usize = 4096;
/// Registrations pin whole pages, of whichever size the kernel uses.
const ALIGNMENT: usize = 64 * 1024;

pub(crate) struct Pages {
    start: *mut u8,
    layout: Layout,
}

impl Pages {
    pub(crate) fn new(len: usize) -> Self {
        assert!(len > 0);
        let layout = Layout::from_size_align(len, ALIGNMENT).unwrap();
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        assert!(!start.is_null(), "out of memory");
        Self { start, layout }
    }

    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.layout.size());
        self.start.wrapping_add(offset)
    }

    pub(crate) fn put(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub(crate) fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, len).copy_to(bytes.as_mut_ptr(), len) };
        bytes
    }

    pub(crate) fn clear(&self, offset: usize, len: usize) {
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, len).write_bytes(0, len) }
    }

    pub(crate) fn peek(&self, offset: usize) -> u8 {
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, 1).read_volatile() }
    }

    #[track_caller]
    pub(crate) fn assert_holds(&self, offset: usize, expected: &[u8], what: &str) {
        let found = self.get(offset, expected.len());
        if found != expected {
            let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
            let (len, found, expected) = (found.len(), found[at], expected[at]);
            panic!("{what}: byte {at} of {len} is {found:#04x}, not {expected:#04x}");
        }
    }

    #[track_caller]
    pub(crate) fn assert_clear(&self, offset: usize, len: usize, what: &str) {
        self.assert_holds(offset, &vec![0; len], what);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: allocated in `new`, with this layout.
        unsafe { alloc::dealloc(self.start, self.layout) }
    }
}

/// Bytes that are never zero, and differ from place to place and from seed to seed.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut state = (seed as u32).wrapping_mul(0x9e37_79b9);
    let next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        ((state >> 24) as u8).max(1)
    };
    (0..len).map(next).collect()
}
