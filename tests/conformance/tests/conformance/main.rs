//! The conformance suite, run on each provider.

mod broken;
mod plain;
mod sim;
