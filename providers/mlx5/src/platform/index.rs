//! Doorbells without a register.

/// The doorbells of a processor on the NIC, which names a queue and an index where others write a
/// register.
///
/// Queues whose [`Platform`](super::Platform) has one use no register and no BlueFlame, and ignore
/// those fields of their descriptions. Each call comes after the doorbell record has been written,
/// between two of [`flush_writes`](super::Platform::flush_writes).
pub trait IndexDoorbell {
    /// Announces the send ring's blocks up to `producer`, which counts them modulo 2^16.
    fn ring(&self, queue_pair: u32, producer: u16);

    /// Asks for one event when the queue has more than `consumer` completions, which counts them
    /// modulo 2^24. `sequence` counts the events received so far, modulo 4.
    fn arm(&self, completion_queue: u32, consumer: u32, sequence: u8);
}
