//! The conformance suite, run on each provider.

mod broken;
mod sim;
