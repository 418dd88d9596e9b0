//! What the transports without a device share: keys, and a thread that works while nobody calls.

mod deputy;
mod domain;

pub(crate) use self::deputy::{Await, Cover, Duty};
pub(crate) use self::domain::SoftwareDomain;
