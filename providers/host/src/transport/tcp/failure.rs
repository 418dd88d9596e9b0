//! From how a connection ended to an error.

#![forbid(unsafe_code)]

use std::io;

use immring_core::provider::Status;
use immring_core::{Error as LinkError, Role};
use immring_iwarp::{Failure, Mismatch};
use rustix::io::Errno;

use crate::{Error, ErrorKind};

/// For a failure before MPA's request and reply had crossed. `errno` is the socket's.
pub(super) fn of_opening(failure: Failure, errno: Option<Errno>, role: Role) -> Error {
    let os = |kind, errno: Errno| Error::new(kind, io::Error::from(errno));
    match (failure, errno) {
        (Failure::Closed, Some(Errno::CONNREFUSED)) => Error::new(
            ErrorKind::ConnectionRefused,
            "nobody is listening there: start the listener first, with the tcp transport",
        ),
        (Failure::Closed, None | Some(Errno::CONNRESET | Errno::PIPE)) => match role {
            Role::Connector => Error::new(
                ErrorKind::ConnectionRefused,
                "the listener closed the connection unanswered: check that it speaks iWARP, as the tcp transport does",
            ),
            Role::Acceptor => {
                Error::new(ErrorKind::Disconnected, "the peer left before it asked for a channel")
            }
        },
        (Failure::Closed, Some(errno)) if is_unreachable(errno) => {
            os(ErrorKind::Unreachable, errno)
        }
        (Failure::Closed, Some(errno)) => os(ErrorKind::Os, errno),
        (Failure::Opening(Mismatch::Stranger | Mismatch::PrivateData), _) => {
            Error::new(ErrorKind::Stranger, failure)
        }
        (Failure::Opening(Mismatch::Rejected), _) => {
            Error::new(ErrorKind::ConnectionRefused, failure)
        }
        _ => Error::new(ErrorKind::Mismatch, failure),
    }
}

/// For any later failure.
pub(super) fn of_channel(failure: Failure, errno: Option<Errno>) -> Error {
    let kind = match (failure, errno) {
        (Failure::Closed, Some(errno)) if is_unreachable(errno) => {
            return LinkError::PeerTimeout.into();
        }
        (Failure::Closed, None | Some(Errno::CONNRESET | Errno::PIPE)) => {
            return LinkError::Disconnected.into();
        }
        (Failure::Closed, Some(errno)) => return Error::os("use the socket", errno),
        _ if matches!(failure.status(), Status::LocalAccess | Status::RemoteAccess) => {
            ErrorKind::Access
        }
        (Failure::Breach(_) | Failure::Terminated(_), _) => ErrorKind::Protocol,
        (Failure::NoReads, _) => ErrorKind::Mismatch,
        _ => ErrorKind::Device,
    };
    Error::new(kind, failure)
}

fn is_unreachable(errno: Errno) -> bool {
    matches!(
        errno,
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::HOSTDOWN | Errno::NETUNREACH | Errno::NETDOWN
    )
}
