//! Queue entries of mlx5.
