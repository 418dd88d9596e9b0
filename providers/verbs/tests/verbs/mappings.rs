//! The pages behind a mapping, as the kernel reports them.

use std::fs;
use std::path::Path;

use immring_verbs::Mapping;

const HUGE: usize = 2 << 20;

/// Whether the byte at `address` is mapped, and huge pages were asked for there.
fn is_advised(address: usize) -> bool {
    let hex = |text| usize::from_str_radix(text, 16).ok();
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let holds = |line| {
        let (start, end) = str::split_once(line, ' ')?.0.split_once('-')?;
        Some((hex(start)?..hex(end)?).contains(&address))
    };
    let mut entry = smaps.lines().skip_while(|line| holds(line) != Some(true));
    entry.find(|line| line.starts_with("VmFlags:")).is_some_and(|flags| flags.contains(" hg"))
}

#[test]
fn large_mappings_are_whole_huge_pages() {
    let kernel_has_them = Path::new("/sys/kernel/mm/transparent_hugepage").exists();
    for (len, pages) in [(HUGE, 1), (HUGE + 1, 2), (5 << 20, 3)] {
        let mapping = Mapping::new(len).unwrap();
        let start = mapping.as_ptr().addr().get();
        assert_eq!((start % HUGE, mapping.len()), (0, len));
        let ends = [start, start + pages * HUGE - 1];
        assert_eq!(ends.map(is_advised), [kernel_has_them; 2], "{len}");
        drop(mapping);
        assert_eq!(ends.map(is_advised), [false; 2], "{len}");
    }
    let small = Mapping::new(HUGE - 1).unwrap();
    assert!(!is_advised(small.as_ptr().addr().get()));
    assert!(Mapping::new(usize::MAX).is_err());
}
