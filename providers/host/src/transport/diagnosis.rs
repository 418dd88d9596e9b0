//! What a failed request says about its cause.

#![forbid(unsafe_code)]

use immring_core::Error as LinkError;
use immring_core::provider::Status;

/// What else is known when a channel fails.
#[derive(Clone, Copy, Default)]
pub(super) struct Evidence {
    pub(super) disconnected: bool,
    pub(super) transferring: bool,
    pub(super) on_siw: bool,
}

impl Evidence {
    /// The end of a connection can first show as a failed request.
    pub(super) fn diagnose(self, symptom: LinkError) -> LinkError {
        let LinkError::Device(status) = symptom else { return symptom };
        let has_left = match status {
            Status::RetriesExhausted => self.disconnected,
            // Without a transfer, the only keys in use are those of the peer's ring and receives.
            // Its kernel may remove them before it announces the disconnection.
            Status::RemoteAccess | Status::RemoteOperation => !self.transferring,
            // siw says this of a request that it was writing to a socket when that closed.
            Status::LocalOperation => self.on_siw,
            _ => false,
        };
        if has_left { LinkError::Disconnected } else { symptom }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_request_is_a_disconnection_only_on_the_right_evidence() {
        let none = Evidence::default();
        let transferring = Evidence { transferring: true, disconnected: true, ..none };
        for (status, enough, too_little) in [
            (Status::RetriesExhausted, Evidence { disconnected: true, ..none }, none),
            (Status::RemoteAccess, none, transferring),
            (Status::RemoteOperation, none, transferring),
            (Status::LocalOperation, Evidence { on_siw: true, ..none }, transferring),
        ] {
            let symptom = LinkError::Device(status);
            assert_eq!(enough.diagnose(symptom), LinkError::Disconnected);
            assert_eq!(too_little.diagnose(symptom), symptom);
        }
    }
}
