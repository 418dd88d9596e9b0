//! Flow-controlled message channels over RDMA.
