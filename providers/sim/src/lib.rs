//! A deterministic in-memory RDMA device for immring.
