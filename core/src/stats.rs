//! Counters.

#![forbid(unsafe_code)]

/// What one end of a link has done since its handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Stats {
    // Counters that rise together lie apart, or the compiler would add them as one vector, which
    // takes longer.
    /// Messages committed.
    pub messages_sent: u64,
    /// Messages handed to the application.
    pub messages_received: u64,
    /// The payload bytes of the messages committed.
    pub bytes_sent: u64,
    /// The payload bytes of the messages handed to the application.
    pub bytes_received: u64,
    /// WRITEs of records or markers. Transfers are not counted.
    pub writes: u64,
    /// SENDs that carried a small batch themselves, in place of a WRITE.
    pub data_sends: u64,
    /// Control SENDs: announcements, returns, FIN and FIN-ACK.
    pub control_sends: u64,
    /// Times that requests were handed to the device.
    pub doorbells: u64,
    /// Receives consumed by data or its announcement.
    pub data_receives: u64,
    /// Receives consumed by anything else.
    pub control_receives: u64,
    /// Transfers that this end started, and that have succeeded.
    pub transfers: u64,
    /// The bytes of this end's transfers, in either direction. It rises as parts of them finish.
    pub bytes_transferred: u64,
}
