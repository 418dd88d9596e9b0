//! immring's provider for ConnectX and BlueField queues.
