//! Builds, provisions and tests immring.
