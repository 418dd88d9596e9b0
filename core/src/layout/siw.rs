//! Queue entries of siw.
