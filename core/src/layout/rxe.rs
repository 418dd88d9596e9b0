//! Queue entries of rxe.
