//! Regenerates the checked-in rdma-core bindings in `providers/sys`.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Pinned, because the output differs between releases.
const BINDGEN: &str = "bindgen-cli@0.72.1";

/// Types that no bound function mentions: flags, and what the context's operations take.
const EXTRA_TYPES: &str = "verbs_context|ib_uverbs_query_port_flags|\
    ibv_(access_flags|send_flags|wc_flags|gid_type|create_cq_attr_flags)|\
    ibv_(qp_attr_mask|qp_init_attr_mask|cq_init_attr_mask)|\
    mlx5dv_(qp|cq|obj_type|qp_create_flags|qp_init_attr_mask|cq_init_attr_mask|context_flags)";

const CONSTANTS: &str = "IBV_LINK_LAYER_.*";

/// These differ between architectures, so they come from the `libc` crate.
const LIBC_TYPES: &str = "pthread_.*|__pthread.*|__atomic_wide_counter|sockaddr.*|in6?_addr|\
    timespec|(__)?off_t|__time_t|__syscall_slong_t|sa_family_t|in_(port|addr)_t";

/// Runs bindgen over the installed headers, first building it under `target` if need be.
pub(crate) fn run(root: &Path) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(root);
    let cargo = std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    cmd!(sh, "{cargo} install --debug --locked --root target/tools {BINDGEN}").run()?;

    // The loader's tables are the one list of functions.
    let tables = sh.read_file("providers/sys/src/tables.rs")?;
    let functions: Vec<_> = tables
        .lines()
        .filter_map(|line| line.split_once(" @ \"")?.0.split_whitespace().last())
        .collect();
    let functions = functions.join("|");

    for (file, selection, import) in [
        ("types", "--blocklist-function=.*", "use libc::*;"),
        ("prototypes", "--generate=functions", "use {super::types::*, libc::sockaddr};"),
    ] {
        cmd!(
            sh,
            "target/tools/bin/bindgen providers/sys/wrapper.h
                --output providers/sys/src/generated/{file}.rs {selection}
                --raw-line {import} --allowlist-function {functions}
                --allowlist-type {EXTRA_TYPES} --allowlist-var {CONSTANTS}
                --blocklist-type {LIBC_TYPES} --rust-target 1.85 --rust-edition 2024
                --use-core --no-layout-tests --no-doc-comments --no-prepend-enum-name
                --with-derive-default --default-non-copy-union-style manually_drop
                --merge-extern-blocks"
        )
        .quiet()
        .run()
        .context("bindgen needs the packages libclang-dev, libibverbs-dev and librdmacm-dev")?;
    }
    Ok(cmd!(sh, "{cargo} fmt --package immring-rdma-core-sys").run()?)
}
