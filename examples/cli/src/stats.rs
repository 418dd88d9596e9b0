//! What `--stats` prints.

use immring::{Channel, Stats};

/// The facts about a channel that never change.
pub(crate) struct Identity(String);

impl Identity {
    pub(crate) fn of(channel: &Channel) -> Self {
        Self(format!(
            "provider: {}\ndevice: {}\nmode: {}\n",
            channel.provider(),
            channel.device(),
            channel.send_mode()
        ))
    }

    /// Prints one `name: value` line each, with the counters of `ends` added up.
    pub(crate) fn print_with(&self, ends: &[Stats]) {
        let line = |name: &str, counter: fn(&Stats) -> u64| {
            format!("{name}: {}\n", ends.iter().map(counter).sum::<u64>())
        };
        let counters = [
            line("messages sent", |stats| stats.messages_sent),
            line("messages received", |stats| stats.messages_received),
            line("bytes sent", |stats| stats.bytes_sent),
            line("bytes received", |stats| stats.bytes_received),
            line("WRITEs", |stats| stats.writes),
            line("data SENDs", |stats| stats.data_sends),
            line("control SENDs", |stats| stats.control_sends),
            line("doorbells", |stats| stats.doorbells),
            line("receives consumed by data", |stats| stats.data_receives),
            line("receives consumed by control", |stats| stats.control_receives),
            line("transfers", |stats| stats.transfers),
            line("bytes transferred", |stats| stats.bytes_transferred),
        ];
        eprint!("{}{}", self.0, counters.concat());
    }
}
