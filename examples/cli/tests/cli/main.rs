//! The `immring` command, run as a user runs it.

mod bad_input;
mod doctor;
mod loopback;
mod perf;
mod pipe;
mod process;
mod site;
mod stranger;
mod streams;
mod transports;
mod two_hosts;
mod usage;
