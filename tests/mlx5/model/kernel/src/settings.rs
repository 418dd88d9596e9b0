//! The launcher's options.

use std::env;
use std::path::PathBuf;

use crate::contract::{FLAGS_VARIABLE, FOLDER_VARIABLE, Port};

pub(crate) struct Settings {
    pub(crate) folder: PathBuf,
    pub(crate) port: Port,
    pub(crate) stepped: bool,
    pub(crate) overtake_reads: bool,
    pub(crate) data_in_order: bool,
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
            blueflame: !has("no-blueflame"),
            pedantic: has("pedantic"),
            uar_pages: flags
                .split(',')
                .find_map(|flag| flag.strip_prefix("uar-pages=")?.parse().ok())
                .unwrap_or(usize::MAX),
        }
    }
}
