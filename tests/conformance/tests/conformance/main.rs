//! The conformance suite, run on each provider.
