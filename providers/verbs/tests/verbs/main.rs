//! Objects, connection set-up and the plain provider, as a user meets them.

mod addresses;
mod connections;
mod objects;
mod plain;
mod support;
mod tcp;
