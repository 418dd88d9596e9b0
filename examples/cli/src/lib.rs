//! The `immring` command.
