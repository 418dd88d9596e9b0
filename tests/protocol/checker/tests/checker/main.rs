//! Explores every interleaving of two real links, their applications and a device.
//! `docs/checking.md` says what is explored and what is checked.

mod application;
mod config;
mod device;
mod flaw;
mod naive;
mod oracle;
mod search;
mod shipped;
