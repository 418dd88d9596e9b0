//! Owned rdma-core objects, connection set-up and a plain libibverbs provider for immring.
