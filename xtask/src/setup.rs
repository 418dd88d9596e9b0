//! Flags of every task that may install packages or boot a guest.

use immring_guest::Options;
use immring_guest::packages::Install;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Setup {
    /// Fail instead of installing missing packages
    #[arg(long)]
    no_install: bool,
    /// Run guests under KVM instead of software emulation
    #[arg(long)]
    kvm: bool,
}

impl Setup {
    pub(crate) fn install(self) -> Install {
        if self.no_install { Install::Forbidden } else { Install::Allowed }
    }

    pub(crate) fn guest(self) -> Options {
        Options { kvm: self.kvm || Options::default().kvm, install: self.install() }
    }
}
