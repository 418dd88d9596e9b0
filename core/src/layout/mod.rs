//! Work and completion entries, byte for byte as each device reads and writes them.

#![forbid(unsafe_code)]

/// Fails the build unless a type has the given size and field offsets.
macro_rules! assert_layout {
    ($type:ty, $size:expr $(, $field:ident @ $offset:expr)* $(,)?) => {
        const _: () = {
            assert!(size_of::<$type>() == $size);
            $(assert!(core::mem::offset_of!($type, $field) == $offset);)*
        };
    };
}

pub mod mlx5;
pub mod rxe;
pub mod siw;
