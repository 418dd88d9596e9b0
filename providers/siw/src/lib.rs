//! immring's provider for the Linux soft-iWARP driver.
