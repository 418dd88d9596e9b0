//! A device, and a way to connect on it.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use immring::{Bootstrap, Channel, Config, Listener, Provider};

pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Site {
    pub(crate) config: Config,
    pub(crate) any_port: SocketAddr,
}

impl Site {
    pub(crate) fn model(provider: Provider) -> Self {
        let config = small().provider(provider).device("mlx5_0").bootstrap(Bootstrap::Tcp);
        Self { config, any_port: ([127, 0, 0, 1], 0).into() }
    }

    /// With the provider that goes through the library.
    pub(crate) fn rxe() -> Self {
        let config = small().provider(Provider::VERBS).device("rxe0");
        Self { config, any_port: ([192, 0, 2, 1], 0).into() }
    }

    pub(crate) fn siw() -> Self {
        Self { config: small().device("siw0"), any_port: ([198, 51, 100, 1], 0).into() }
    }

    /// The dialler's error, where neither end gets a channel.
    pub(crate) fn refusal(&self, config: &Config) -> immring::Error {
        let listener = Listener::bind(self.any_port, config).unwrap();
        thread::scope(|scope| {
            let dialler = scope.spawn(|| Channel::connect(listener.local_addr(), config));
            while !dialler.is_finished() {
                assert!(listener.accept_timeout(Duration::from_millis(20)).is_err());
            }
            dialler.join().unwrap().unwrap_err()
        })
    }

    pub(crate) fn pair(&self, config: &Config) -> (Channel, Channel) {
        let listener = Listener::bind(self.any_port, config).unwrap();
        thread::scope(|scope| {
            let server = scope.spawn(|| listener.accept_timeout(PATIENCE).unwrap());
            (Channel::connect(listener.local_addr(), config).unwrap(), server.join().unwrap())
        })
    }
}

fn small() -> Config {
    Config::for_many_channels().connect_timeout(3 * PATIENCE)
}
