//! Bindings to libibverbs, librdmacm and libmlx5, loaded at run time.
