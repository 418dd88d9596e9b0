//! The launcher's options.

use std::env;
use std::path::PathBuf;

use crate::contract::{FLAGS_VARIABLE, FOLDER_VARIABLE, Port};

/// Few enough for one greedy process to use them up.
const UAR_PAGES: usize = 256;

pub(crate) struct Settings {
    pub(crate) folder: PathBuf,
    pub(crate) port: Port,
    pub(crate) stepped: bool,
    pub(crate) overtake_reads: bool,
    pub(crate) data_in_order: bool,
    pub(crate) adaptive_routing: bool,
    pub(crate) relaxed_only: bool,
    pub(crate) check_empty_reads: bool,
    pub(crate) blueflame: bool,
    pub(crate) pedantic: bool,
    pub(crate) uar_pages: usize,
}

impl Settings {
    pub(crate) fn from_environment() -> Self {
        let flags = env::var(FLAGS_VARIABLE).unwrap_or_default();
        let has = |name| flags.split(',').any(|flag| flag == name);
        Self {
            folder: env::var_os(FOLDER_VARIABLE)
                .expect("start the program with `cargo xtask mlx5-model`")
                .into(),
            port: if has("roce") { Port::Roce } else { Port::InfiniBand },
            stepped: has("stepped"),
            overtake_reads: has("overtake-reads"),
            data_in_order: has("data-in-order"),
            adaptive_routing: has("adaptive-routing"),
            relaxed_only: has("relaxed-only"),
            check_empty_reads: has("check-empty-reads"),
            blueflame: !has("no-blueflame"),
            pedantic: has("pedantic"),
            uar_pages: flags
                .split(',')
                .find_map(|flag| flag.strip_prefix("uar-pages=")?.parse().ok())
                .unwrap_or(UAR_PAGES),
        }
    }

    /// Whether the firmware has anything to say about order, which takes DEVX.
    pub(crate) fn reports_ordering(&self) -> bool {
        self.data_in_order || self.adaptive_routing || self.relaxed_only
    }
}
