//! A latest-value channel: a writer publishes state as often as it likes, and a reader that
//! looks now and then always gets one whole value, the newest delivered.
//!
//! ```
//! use immring::{Config, latest};
//!
//! let (mut writer, mut reader) = latest::pair::<[u64; 4]>(&Config::new())?;
//! assert_eq!(reader.latest()?, None);
//! for step in 1..=3 {
//!     writer.publish(&[step; 4])?;
//! }
//! assert_eq!(reader.latest()?, Some([3; 4]));
//! # Ok::<(), immring::Error>(())
//! ```
//!
//! Either end can listen, and every notify mode works. A reader that pauses lets the slots fill
//! up; the writer then keeps only its newest value, so the reader's next look may lag by a round
//! trip and by the writer's next [`publish`](Writer::publish) or [`flush`](Writer::flush).

#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::net::ToSocketAddrs;
use std::time::Duration;

use immring_core::{Service, Stats};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::wait::Clocks;
use crate::connection::{Call, latest, simulated_pair};
use crate::{Channel, Config, Error, ErrorKind, Listener, Result};

/// What can be published: any plain-data type, by zerocopy's traits, or `[u8]`.
///
/// Plain data travels in the writer's own layout and byte order. A `[u8]` can have any length up
/// to [`Config::max_message`], which both ends must set alike.
pub trait Value: IntoBytes + Immutable + sealed::Sealed {
    /// What the reader gets: the value itself, or a `&[u8]`.
    type Read<'a>;

    #[doc(hidden)]
    const SIZE: Option<usize>;

    #[doc(hidden)]
    fn decode(bytes: &[u8]) -> Option<Self::Read<'_>>;
}

impl<T: FromBytes + IntoBytes + Immutable> Value for T {
    type Read<'a> = T;
    const SIZE: Option<usize> = Some(size_of::<T>());

    fn decode(bytes: &[u8]) -> Option<T> {
        T::read_from_bytes(bytes).ok()
    }
}

impl Value for [u8] {
    type Read<'a> = &'a [u8];
    const SIZE: Option<usize> = None;

    fn decode(bytes: &[u8]) -> Option<&[u8]> {
        Some(bytes)
    }
}

mod sealed {
    pub trait Sealed {}
    impl<T: zerocopy::FromBytes> Sealed for T {}
    impl Sealed for [u8] {}
}

/// Two connected ends on the simulated device.
///
/// # Errors
///
/// As for [`Channel::pair`].
pub fn pair<T: Value + ?Sized>(config: &Config) -> Result<(Writer<T>, Reader<T>)> {
    pair_on(immring_sim::Options::default(), config)
}

/// See [`Channel::pair_on`].
///
/// # Errors
///
/// As for [`Channel::pair`].
pub fn pair_on<T: Value + ?Sized>(
    device: immring_sim::Options,
    config: &Config,
) -> Result<(Writer<T>, Reader<T>)> {
    let configs = [&Writer::<T>::configure(config)?, &Reader::<T>::configure(config)?];
    let [writer, reader] = simulated_pair(device, configs)?.map(|end| Channel::new(end, config));
    Ok((Writer::new(writer), Reader::new(reader)))
}

/// The publishing end.
#[derive(Debug)]
pub struct Writer<T: ?Sized> {
    channel: Channel,
    state: latest::Writer,
    value: PhantomData<fn(&T)>,
}

/// The reading end. It takes no wake-up unless it asks to [wait](Self::wait_for_change).
#[derive(Debug)]
pub struct Reader<T: ?Sized> {
    channel: Channel,
    state: latest::Reader,
    finished: bool,
    value: PhantomData<fn(&T)>,
}

macro_rules! impl_end {
    ($end:ident, $service:ident $(, $field:ident: $initial:expr)?) => {
        impl<T: Value + ?Sized> $end<T> {
            /// Connects to a listener of the other kind.
            ///
            /// # Errors
            ///
            /// As for [`Channel::connect`]; [`ErrorKind::Mismatch`] if the values differ in size.
            pub fn connect(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
                Channel::connect(address, &Self::configure(config)?).map(Self::new)
            }

            /// Listens for peers of the other kind. Each gets a channel of its own.
            ///
            /// # Errors
            ///
            /// As for [`Listener::bind`].
            pub fn listen(address: impl ToSocketAddrs, config: &Config) -> Result<Listener<Self>> {
                Listener::bind_for(address, &Self::configure(config)?, Self::new)
            }

            /// Bounds the calls that block and take no timeout. The default is no bound.
            pub fn set_timeout(&self, timeout: Option<Duration>) {
                self.channel.set_send_timeout(timeout);
            }

            /// The counters. Each value that was sent counts as a message.
            pub fn stats(&self) -> Stats {
                self.channel.stats()
            }

            fn configure(config: &Config) -> Result<Config> {
                config.for_values(Service::$service, T::SIZE)
            }

            fn new(channel: Channel) -> Self {
                let state = latest::$end::new(vec![0; channel.max_message()]);
                Self { channel, state, $($field: $initial,)? value: PhantomData }
            }
        }
    };
}

impl_end!(Writer, LatestWriter);
impl_end!(Reader, LatestReader, finished: false);

impl<T: Value + ?Sized> Writer<T> {
    /// Sends the value, and never blocks. Without a free slot it stays pending, in place of any
    /// older one, and goes out with the next `publish`, [`flush`](Self::flush) or
    /// [`close`](Self::close).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Shutdown`] once the reader has asked to close: close this end too.
    #[inline]
    pub fn publish(&mut self, value: &T) -> Result<()> {
        let connection = &self.channel.connection;
        match connection.once(
            Call::Publish,
            #[inline(always)]
            || connection.publish(&mut self.state, value.as_bytes()),
        ) {
            Err(error) if error.would_block() => Ok(()),
            result => result,
        }
    }

    /// Whether the newest value is still waiting for a slot.
    pub fn is_pending(&self) -> bool {
        self.state.is_pending()
    }

    /// Sends the pending value, waiting for the reader to look if that is what it takes.
    ///
    /// # Errors
    ///
    /// [The usual](Channel#errors).
    pub fn flush(&mut self) -> Result<()> {
        let Self { channel, state, .. } = self;
        channel.block(Call::Flush, || channel.connection.flush_value(state))
    }

    /// Like [`flush`](Self::flush), but never blocks.
    ///
    /// # Errors
    ///
    /// [The usual](Channel#errors).
    pub fn try_flush(&mut self) -> Result<()> {
        let connection = &self.channel.connection;
        connection.once(Call::Flush, || connection.flush_value(&mut self.state))
    }

    /// Sends the pending value, and waits until the reader has seen the last one.
    ///
    /// # Errors
    ///
    /// [The usual](Channel#errors).
    pub fn close(self) -> Result<()> {
        let Self { channel, mut state, .. } = self;
        channel.block(Call::Close, || channel.connection.close_writer(&mut state))
    }
}

impl<T: Value + ?Sized> Reader<T> {
    /// The newest value delivered, or `None` before the first. It never blocks. After the writer
    /// has closed, it goes on returning the last value.
    ///
    /// # Errors
    ///
    /// [The usual](Channel#errors).
    #[inline]
    pub fn latest(&mut self) -> Result<Option<T::Read<'_>>> {
        let connection = &self.channel.connection;
        match connection.once(
            Call::Read,
            #[inline(always)]
            || connection.refresh(&mut self.state),
        ) {
            Ok(changed) => self.finished = !changed,
            Err(error) if error.would_block() => {}
            Err(error) => return Err(error),
        }
        self.value()
    }

    /// Waits for a value newer than the last one returned. `None` means that the writer has
    /// closed, and its last value was returned before.
    ///
    /// # Errors
    ///
    /// [The usual](Channel#errors).
    pub fn wait_for_change(&mut self, timeout: Option<Duration>) -> Result<Option<T::Read<'_>>> {
        let Self { channel, state, .. } = self;
        let clocks = Clocks::with_timeout(Call::Read, timeout);
        self.finished = !channel.block(clocks, || channel.connection.refresh(state))?;
        if self.finished { Ok(None) } else { self.value() }
    }

    /// Whether the last look found that the writer has closed, so that the value is final.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Asks the writer to stop, and waits until it has closed.
    ///
    /// # Errors
    ///
    /// [The usual](Channel#errors).
    pub fn close(self) -> Result<()> {
        let Self { channel, mut state, .. } = self;
        channel.block(Call::Close, || channel.connection.close_reader(&mut state))
    }

    #[inline]
    fn value(&self) -> Result<Option<T::Read<'_>>> {
        let wrong_size = || {
            Error::new(ErrorKind::Protocol, "the writer sent a value of the wrong size")
                .during("read")
        };
        self.state.value().map(|bytes| T::decode(bytes).ok_or_else(wrong_size)).transpose()
    }
}
