//! The packages that tests need, so that a machine which lacks one loses only those tests.

use std::collections::BTreeMap;

use anyhow::Result;
use immring_guest::Unavailable;
use immring_guest::packages::{self, Install};

use super::catalog::Place;

/// For C programs on rdma-core, which are peers, and for the model, which runs under libmlx5.
const VERBS: &[&str] = &[
    "gcc",
    "libc6-dev",
    "libibverbs-dev",
    "librdmacm-dev",
    "ibverbs-providers",
    "ibverbs-utils",
    "rdmacm-utils",
    "perftest",
];

/// A part of a test's full name, which starts with its program's label.
const BY_NAME: &[(&str, &[&str])] = &[
    ("tests/mlx5/model", VERBS),
    ("tests/mlx5/differential", VERBS),
    ("ucx_", &["libucx-dev"]),
    ("tshark", &["tshark"]),
    ("(c_host)", &["gcc", "g++", "pkgconf"]),
    ("namespaces::", &["iproute2"]),
    ("shm::addresses", &["iproute2"]),
    ("provision::", &["iproute2"]),
];

/// Each package that cannot be had, and why.
pub(super) struct Needs(BTreeMap<&'static str, String>);

impl Needs {
    /// Installs all that it can.
    pub(super) fn install(install: Install) -> Result<Self> {
        let mut lacking = BTreeMap::new();
        match packages::require(&all(), install) {
            Err(error) if error.is::<Unavailable>() => {}
            result => return result.map(|()| Self(lacking)),
        }
        for package in packages::missing(&all())? {
            if let Err(error) = packages::require(&[package], install) {
                lacking.insert(package, error.downcast::<Unavailable>()?.0);
            }
        }
        Ok(Self(lacking))
    }

    /// Why a test cannot run, if it cannot.
    pub(super) fn lack(&self, label: &str, test: &str, place: Place) -> Option<String> {
        let name = format!("{label}: {test}");
        let named = BY_NAME.iter().filter(|(part, _)| name.contains(part)).flat_map(|it| it.1);
        let is_on_rdma = !matches!(place, Place::Host | Place::AnyDevice | Place::Nowhere);
        let mut needed = named.chain(if is_on_rdma { VERBS } else { &[] });
        needed.find_map(|package| self.0.get(package).cloned())
    }
}

pub(super) fn all() -> Vec<&'static str> {
    BY_NAME.iter().flat_map(|(_, needs)| *needs).copied().collect()
}
