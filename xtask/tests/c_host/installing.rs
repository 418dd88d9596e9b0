//! What `install-c` does to a prefix.

use std::fs;

use immring_guest::tool;

use crate::{Site, read};

fn install(site: &Site, prefix: &str) -> Result<(), String> {
    let installed = tool::read(site.install(prefix).args(["--only", "immring-host"]));
    installed.map(drop).map_err(|error| error.to_string())
}

#[test]
fn a_second_run_replaces_its_own_files_and_no_others() {
    let site = Site::new();
    site.shell("mkdir -p prefix/lib/pkgconfig; echo theirs >prefix/lib/libimmring_host.so.0");
    install(&site, "prefix").unwrap();
    let header = site.path("prefix/include/immring_host.h");
    fs::write(&header, "an older release").unwrap();
    install(&site, "prefix").unwrap();

    assert!(read(header).contains("immring_host_connect"));
    assert_eq!(read(site.path("prefix/lib/libimmring_host.so.0")), "theirs\n");
    assert_eq!(
        site.shell("cd prefix; find . ! -type d -perm -444 | LC_ALL=C sort | xargs"),
        "./include/immring_host.h ./lib/libimmring_host.so ./lib/libimmring_host.so.0 \
         ./lib/libimmring_host.so.1 ./lib/pkgconfig/immring-host.pc ./share/immring/installed\n"
    );
}

#[test]
fn a_file_of_someone_elses_in_the_way_stops_everything() {
    let site = Site::new();
    site.shell("mkdir -p prefix/lib; ln -s nowhere prefix/lib/libimmring_host.so");
    let refusal = install(&site, "prefix").unwrap_err();
    assert!(refusal.contains("libimmring_host.so was not installed by this command"), "{refusal}");
    let left = site.shell("find prefix ! -type d -printf '%p %l\\n'");
    assert_eq!(left, "prefix/lib/libimmring_host.so nowhere\n");
}

#[test]
fn a_prefix_is_escaped_or_refused() {
    let site = Site::new();
    install(&site, "two words").unwrap();
    let flags =
        site.shell("PKG_CONFIG_PATH='two words/lib/pkgconfig' pkg-config --cflags immring-host");
    assert!(flags.trim_end().ends_with("/two\\ words/include"), "{flags}");

    assert!(install(&site, "a,b").unwrap_err().contains("cannot take the prefix"));
    assert!(!site.path("a,b").exists());
}
