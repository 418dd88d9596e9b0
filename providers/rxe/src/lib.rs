//! immring's provider for the Linux soft-RoCE driver.
