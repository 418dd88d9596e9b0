//! Telling a dead host from a stopped program, by what the kernel's TCP has heard.
//!
//! A stopped process answers no READ, but its kernel still acknowledges. `TCP_USER_TIMEOUT` will
//! not do, since it also ends a connection whose live peer has stopped reading.

use std::mem::{self, offset_of};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{io, ptr};

use socket2::{Socket, TcpKeepalive};

/// Of eight in a timeout. The last segment came up to one tick before counting began.
const DEAD_AT: u32 = 7;
/// Keepalives cost neither process anything, but count in whole seconds.
const SHORTEST_FOR_KEEPALIVES: Duration = Duration::from_secs(4);
/// Linux answers one window probe in 500 ms, and the link may lose another.
const MAX_UNANSWERED_PROBES: u8 = 2;
/// Since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// In MPA's private data, ahead of the seconds after which a quiet end's kernel sends a keepalive.
const PROMISE: [u8; 4] = *b"imka";

#[derive(Debug, Default)]
pub(super) struct Liveness {
    timeout: Duration,
    /// How long the peer's host stays silent, if it has said.
    promised: Option<Duration>,
    segments: u32,
    quiet_ticks: u32,
    /// Those of them that count against the peer.
    unexcused_ticks: u32,
    /// Ticks since the kernel was asked.
    rested: u32,
    may_rest: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Alive,
    /// It is to be sent something to acknowledge.
    Quiet,
    Dead,
    /// The kernel does not tell.
    Unknown,
}

impl Liveness {
    /// Has the kernel ask a quiet peer often, and give up far later than this does.
    pub(super) fn new(timeout: Duration, socket: &Socket) -> io::Result<Self> {
        let keepalive = TcpKeepalive::new().with_time(seconds(timeout / 4)).with_retries(127);
        socket.set_tcp_keepalive(&keepalive.with_interval(seconds(timeout / 8)))?;
        Ok(Self { timeout, ..Self::default() })
    }

    /// Tells the peer of those keepalives, which go on even while this process is stopped.
    pub(super) fn promise(&self) -> [u8; 8] {
        let seconds = seconds(self.timeout / 4).as_secs();
        (u64::from(u32::from_be_bytes(PROMISE)) << 32 | seconds).to_be_bytes()
    }

    /// The socket has connected, and this is the peer's private data.
    pub(super) fn begin(&mut self, socket: &Socket, private_data: Option<[u8; 8]>) {
        let seconds = private_data.and_then(|it| it.strip_prefix(&PROMISE)?.try_into().ok());
        self.promised = seconds.map(|it| Duration::from_secs(u32::from_be_bytes(it).into()));
        // Retransmissions and window probes otherwise back off to two minutes, as on older kernels.
        let longest = (self.timeout / 8).as_millis().clamp(1000, 120_000) as libc::c_int;
        let (value, len) = (ptr::from_ref(&longest).cast(), size_of_val(&longest) as _);
        // SAFETY: the kernel reads one integer.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, len)
        };
    }

    pub(super) fn tick(&mut self, socket: &Socket) -> Verdict {
        self.rest().or_else(|| Some(self.judge(&tcp_info(socket)?))).unwrap_or(Verdict::Unknown)
    }

    /// Asking is most of what an idle channel costs, and just after a segment no answer would matter.
    fn rest(&mut self) -> Option<Verdict> {
        self.rested = mem::take(&mut self.may_rest).then_some(1)?;
        Some(Verdict::Alive)
    }

    fn judge(&mut self, info: &libc::tcp_info) -> Verdict {
        let has_heard = mem::replace(&mut self.segments, info.tcpi_segs_in) != info.tcpi_segs_in;
        let rested = mem::take(&mut self.rested);
        let age =
            Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
        // The tick that was left out counts, unless something has come since.
        let since = if age < self.timeout / 8 { 0 } else { rested };
        for ticks in [&mut self.quiet_ticks, &mut self.unexcused_ticks] {
            *ticks = if has_heard { since } else { ticks.saturating_add(1 + rested) };
        }
        self.may_rest = has_heard && self.timeout >= SHORTEST_FOR_KEEPALIVES;
        let silence = (self.timeout / 8).saturating_mul(self.quiet_ticks);
        let is_overdue = self.promised.is_some_and(|promised| silence >= 3 * promised);
        if is_excused(info) {
            // The next probe still gets half a timeout for its answer.
            self.unexcused_ticks = self.unexcused_ticks.min(DEAD_AT - 4);
        }
        // An acknowledgement can be delayed by 40 ms, which is much of a short timeout.
        let ask_at = if self.timeout < SHORTEST_FOR_KEEPALIVES { 1 } else { 4 };
        match if is_overdue { self.quiet_ticks } else { self.unexcused_ticks } {
            DEAD_AT.. => Verdict::Dead,
            ticks if ticks >= ask_at => Verdict::Quiet,
            _ => Verdict::Alive,
        }
    }
}

/// As many as a keepalive timer takes.
fn seconds(time: Duration) -> Duration {
    Duration::from_secs(time.as_secs().clamp(1, 32_767))
}

/// Behind a closed window nothing can be sent, so the peer is silent but for the kernel's probes.
fn is_excused(info: &libc::tcp_info) -> bool {
    if info.tcpi_unacked > 0 {
        // It has dropped what it had no room for. Both times count back from now.
        info.tcpi_snd_wnd == 0 && info.tcpi_last_ack_recv <= info.tcpi_last_data_sent
    } else {
        info.tcpi_snd_wnd < info.tcpi_notsent_bytes.min(info.tcpi_snd_mss)
            && info.tcpi_probes <= MAX_UNANSWERED_PROBES
    }
}

/// `None` if it lacks the peer's window, as before Linux 5.4.
fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    // SAFETY: it is all integers, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = mem::zeroed();
        let (to, mut len) = (ptr::from_mut(&mut info).cast(), size_of::<libc::tcp_info>() as _);
        let code =
            libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, to, &mut len);
        (code == 0 && len as usize > offset_of!(libc::tcp_info, tcpi_snd_wnd)).then_some(info)
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Alive, Dead, Quiet};
    use super::*;

    /// The verdicts on a peer that is heard once more, and then never again.
    fn verdicts(
        seconds: u64,
        promised: Option<u64>,
        state: impl FnOnce(&mut libc::tcp_info),
    ) -> [Verdict; 8] {
        // SAFETY: it is all integers.
        let mut info: libc::tcp_info = unsafe { mem::zeroed() };
        (info.tcpi_segs_in, info.tcpi_snd_mss, info.tcpi_snd_wnd) = (1, 1448, 65_536);
        state(&mut info);
        let (timeout, promised) = (Duration::from_secs(seconds), promised.map(Duration::from_secs));
        let mut liveness = Liveness { timeout, promised, ..Liveness::default() };
        [(); 8].map(|()| liveness.rest().unwrap_or_else(|| liveness.judge(&info)))
    }

    #[test]
    fn a_tick_that_was_left_out_does_not_delay_the_verdict() {
        // The last segment comes just before the tick that is left out, or just after.
        for (age, ticks_to_go) in [(1300, 6), (1200, 7)] {
            // SAFETY: it is all integers.
            let mut info: libc::tcp_info = unsafe { mem::zeroed() };
            let mut liveness = Liveness { timeout: Duration::from_secs(10), ..Liveness::default() };
            info.tcpi_segs_in = 1;
            assert_eq!((liveness.judge(&info), liveness.rest()), (Alive, Some(Alive)));
            (info.tcpi_segs_in, info.tcpi_last_ack_recv, info.tcpi_last_data_recv) = (2, age, age);
            let mut tick = || liveness.rest().unwrap_or_else(|| liveness.judge(&info));
            assert_eq!((0..9).position(|_| tick() == Dead), Some(ticks_to_go));
        }
    }

    #[test]
    fn silence_is_questioned_and_then_fatal_within_the_timeout() {
        assert_eq!(
            verdicts(1, None, |_| {}),
            [Alive, Quiet, Quiet, Quiet, Quiet, Quiet, Quiet, Dead]
        );
        assert_eq!(
            verdicts(10, None, |_| {}),
            [Alive, Alive, Alive, Alive, Quiet, Quiet, Quiet, Dead]
        );
    }

    #[test]
    fn only_a_closed_window_whose_probes_are_answered_excuses_it() {
        // The window, unacknowledged segments, unanswered probes, and the age of the last ACK.
        for (state, is_dead) in [
            ((0, 0, 2, 0), false),
            ((1000, 0, 0, 0), false),
            ((0, 0, 3, 0), true),
            // Nothing leaves, since this end's own link is down.
            ((65_536, 0, 0, 0), true),
            ((0, 1, 0, 500), false),
            ((0, 1, 0, 501), true),
            ((1000, 1, 0, 500), true),
        ] {
            let [.., last] = verdicts(1, None, |it| {
                (it.tcpi_notsent_bytes, it.tcpi_last_data_sent) = (5000, 500);
                (it.tcpi_snd_wnd, it.tcpi_unacked, it.tcpi_probes, it.tcpi_last_ack_recv) = state;
            });
            assert_eq!(last == Dead, is_dead, "{state:?}");
        }
    }

    #[test]
    fn a_closed_window_does_not_excuse_three_missing_keepalives() {
        let closed = |it: &mut libc::tcp_info| (it.tcpi_snd_wnd, it.tcpi_notsent_bytes) = (0, 1);
        for (promised, is_dead) in [(None, false), (Some(3), false), (Some(2), true)] {
            let [.., before, last] = verdicts(10, promised, closed);
            assert_eq!((before == Dead, last == Dead), (false, is_dead), "{promised:?}");
        }
    }
}
