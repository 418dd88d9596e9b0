//! Making two ends, and running them side by side.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Error, Result, ensure};
use immring::{Bootstrap, Channel, Config, ErrorKind, Listener, Provider};

use crate::doctor::survey;

/// Why an assumption is not made of this device.
#[derive(Debug)]
pub(super) struct DoesNotApply(pub(super) String);

impl fmt::Display for DoesNotApply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An error of one of these kinds is the library's own refusal, made before anything is tried.
pub(super) fn excuse(kinds: &[ErrorKind], error: Error) -> Error {
    match error.downcast_ref::<immring::Error>() {
        Some(refusal) if kinds.contains(&refusal.kind()) => {
            Error::msg(DoesNotApply(refusal.get_ref().map(<_>::to_string).unwrap_or_default()))
        }
        _ => error,
    }
}

#[derive(Clone)]
pub(super) struct Site {
    pub(super) address: SocketAddr,
    pub(super) config: Config,
    /// For one whole check.
    pub(super) timeout: Duration,
}

impl Site {
    pub(super) fn new(address: SocketAddr, config: Config, timeout: Duration) -> Self {
        // Both ends share one limit on locked memory, and a small ring wraps sooner.
        Self { address, config: config.ring_size(64 << 10).connect_timeout(timeout / 2), timeout }
    }

    pub(super) fn with(&self, provider: Provider) -> Self {
        Self { config: self.config(|it| it.provider(provider)), ..self.clone() }
    }

    pub(super) fn config(&self, change: impl FnOnce(Config) -> Config) -> Config {
        change(self.config.clone())
    }

    /// For one call, so that it can say what it was waiting for before the check is given up.
    pub(super) fn patience(&self) -> Option<Duration> {
        Some(self.timeout / 2)
    }

    /// Returns the name of the device.
    pub(super) fn connect_by(&self, bootstrap: Bootstrap) -> Result<String> {
        ensure!(
            bootstrap != Bootstrap::Cm || survey::may_open_connection_manager(),
            DoesNotApply("/dev/infiniband/rdma_cm is missing, or not open to this user".into())
        );
        let refusals = [ErrorKind::MissingLibrary, ErrorKind::NoDevice, ErrorKind::Unsupported];
        let config = self.config(|it| it.bootstrap(bootstrap));
        let (a, b) = self.pair(&config).map_err(|error| excuse(&refusals, error))?;
        let device = a.device().into();
        both(move || Ok(a.close()?), move || Ok(b.close()?)).map(|()| device)
    }

    /// The dialling end and the listening one.
    pub(super) fn pair(&self, config: &Config) -> Result<(Channel, Channel)> {
        self.unlike_pair(config, config)
    }

    pub(super) fn unlike_pair(&self, a: &Config, b: &Config) -> Result<(Channel, Channel)> {
        let (a, b) = self.meet(|at| Channel::connect(at, a), Listener::bind(self.address, b)?)?;
        for end in [&a, &b] {
            end.set_send_timeout(self.patience());
            end.set_recv_timeout(self.patience());
        }
        Ok((a, b))
    }

    pub(super) fn meet<A: Send, B>(
        &self,
        dial: impl FnOnce(SocketAddr) -> immring::Result<A> + Send,
        listener: Listener<B>,
    ) -> Result<(A, B)> {
        let address = listener.local_addr();
        thread::scope(|scope| {
            let dialler = thread::Builder::new().spawn_scoped(scope, move || dial(address))?;
            let accepted = loop {
                match listener.accept_timeout(Duration::from_millis(50)) {
                    Err(error) if error.kind() != ErrorKind::TimedOut => break Some(Err(error)),
                    Err(_) if dialler.is_finished() => break None,
                    Err(_) => {}
                    Ok(end) => break Some(Ok(end)),
                }
            };
            let dialled = dialler.join().expect("dialling does not panic");
            match accepted {
                Some(accepted) => blame(dialled.map_err(Into::into), accepted.map_err(Into::into)),
                None => Ok((dialled?, listener.accept_timeout(self.timeout / 2)?)),
            }
        })
    }
}

/// Runs two ends at once. Each should own its channel, so that its failure releases the other.
pub(super) fn both(
    a: impl FnOnce() -> Result<()> + Send,
    b: impl FnOnce() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let a = thread::Builder::new().spawn_scoped(scope, a)?;
        let b = b();
        blame(a.join().expect("an end does not panic"), b).map(drop)
    })
}

/// If both ends fail, one has usually just seen the other go.
fn blame<A, B>(a: Result<A>, b: Result<B>) -> Result<(A, B)> {
    let is_echo = |error: &Error| {
        let kind = error.downcast_ref().map(immring::Error::kind);
        matches!(kind, Some(ErrorKind::Disconnected | ErrorKind::ConnectionRefused))
    };
    match (a, b) {
        (Err(echo), Err(cause)) if is_echo(&echo) => Err(cause),
        (a, b) => Ok((a?, b?)),
    }
}

/// Bytes that differ from place to place, and from seed to seed. None is zero.
pub(super) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed + at + at / 251) % 251 + 1) as u8).collect()
}

pub(super) fn compare(what: impl fmt::Display, got: &[u8], expected: &[u8]) -> Result<()> {
    let len = expected.len();
    ensure!(got.len() == len, "{what} has {} bytes, not {len}", got.len());
    match got.iter().zip(expected).position(|(got, expected)| got != expected) {
        Some(at) => Err(Error::msg(format!("{what} is wrong at byte {at} of {len}"))),
        None => Ok(()),
    }
}
