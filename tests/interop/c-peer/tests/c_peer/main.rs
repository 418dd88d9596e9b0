//! `peer.c` exchanges a file, both ways at once, with `immring pipe`.

mod in_guest;
