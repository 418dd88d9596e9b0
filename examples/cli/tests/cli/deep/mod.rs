//! Tests that run only with `--deep`.

mod two_hosts;
