//! Objects, connection set-up and the plain provider, as a user meets them.

mod addresses;
mod connections;
mod mappings;
mod objects;
mod plain;
mod support;
mod tcp;
