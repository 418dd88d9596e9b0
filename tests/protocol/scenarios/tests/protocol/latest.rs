//! The latest-value channel.

use immring_core::latest::{Reader, Writer};
use immring_core::{Error, Service};
use immring_sim::Side;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::allocation::allocations_in;
use crate::rig::{Config, Rig, ready};

const SIZE: usize = 256;
type Value = [u8; SIZE];

/// Every word is a checksum of the serial number, which is the first.
fn value(serial: u64) -> Value {
    let mut value = [0; SIZE];
    let mut word = serial;
    for bytes in value.as_chunks_mut().0 {
        *bytes = word.to_le_bytes();
        word = word.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
    }
    value
}

struct Feed {
    rig: Rig,
    writer: Writer<Value>,
    reader: Reader<Value>,
    seen: u64,
    changes: u64,
}

impl Feed {
    fn new(mut config: Config, ring_size: u32) -> Self {
        config = config.ring(ring_size).with(|it| it.max_message = SIZE as u32);
        config.params[0].service = Service::LatestWriter;
        config.params[1].service = Service::LatestReader;
        let (writer, reader) = (Writer::new([0; SIZE]), Reader::new([0; SIZE]));
        Self { rig: config.connect(), writer, reader, seen: 0, changes: 0 }
    }

    fn publish(&mut self, serial: u64) {
        self.writer.publish(&self.rig.a, &value(serial)).unwrap();
    }

    /// Returns `false` once the writer has closed.
    fn look(&mut self) -> bool {
        let refreshed = ready(self.reader.try_refresh(&self.rig.b));
        if refreshed == Some(true) {
            let found = self.reader.value().unwrap();
            let serial = u64::from_le_bytes(*found.first_chunk().unwrap());
            assert_eq!(found, value(serial), "a torn value");
            assert!(serial > self.seen, "value {serial} came after {}", self.seen);
            (self.seen, self.changes) = (serial, self.changes + 1);
        }
        refreshed != Some(false)
    }

    fn close(&mut self) {
        for _ in 0..100 {
            let writer = ready(self.writer.try_close(&self.rig.a));
            self.rig.net.fabric().run();
            if !self.look() && ready(self.reader.try_close(&self.rig.b)).and(writer).is_some() {
                return self.rig.net.assert_lawful();
            }
            self.rig.net.fabric().run();
        }
        panic!("closing stalled");
    }

    fn race(&mut self, publishes: u64) {
        let mut rng = SmallRng::seed_from_u64(publishes);
        for serial in 1..=publishes {
            self.publish(serial);
            for _ in 0..rng.random_range(0..3) {
                self.rig.net.fabric().step();
            }
            if rng.random_ratio(1, 4) {
                assert!(self.look());
            }
        }
        self.close();
        assert_eq!(self.seen, publishes);
        assert!(self.changes > publishes / 100, "only {} values got through", self.changes);
    }
}

#[test]
fn a_reader_racing_a_million_publishes_sees_whole_values_in_order() {
    for config in Config::each() {
        let mut feed = Feed::new(config.unruly(1), 2048);
        assert_eq!(allocations_in(|| feed.race(1_000_000)), 0);
        assert_eq!(feed.rig.net.counters(Side::B).wakeups, 0);
        assert_eq!(feed.rig.b.stats().data_receives == 0, config.mode.is_polled());
    }
}

#[test]
fn minimum_resources() {
    for config in Config::each() {
        for seed in 0..20 {
            Feed::new(config.minimal().unruly(seed), 512).race(500 + seed);
        }
    }
}

#[test]
fn a_paused_reader_does_not_block_the_writer() {
    for config in Config::each() {
        let mut feed = Feed::new(config, 2048);
        for serial in 1..=10_000 {
            feed.publish(serial);
        }
        assert!(feed.writer.is_pending());
        assert_eq!(feed.writer.try_flush(&feed.rig.a), Err(Error::WouldBlock));
        assert_eq!(feed.reader.value(), None);

        // The newest of those delivered, and after one round trip the pending one.
        feed.look();
        assert_eq!(feed.seen, feed.rig.a.stats().messages_sent);
        feed.writer.try_flush(&feed.rig.a).unwrap();
        feed.look();
        assert_eq!((feed.seen, feed.changes), (10_000, 2));
        assert_eq!(feed.reader.try_refresh(&feed.rig.b), Err(Error::WouldBlock));
    }
}

#[test]
fn a_reader_that_closes_stops_the_writer() {
    for config in Config::each() {
        let mut feed = Feed::new(config, 2048);
        feed.publish(1);
        assert_eq!(feed.reader.try_close(&feed.rig.b), Err(Error::WouldBlock));
        let refusal = (2..100).find_map(|it| feed.writer.publish(&feed.rig.a, &value(it)).err());
        assert_eq!(refusal, Some(Error::Shutdown));
        feed.close();
    }
}

#[test]
fn an_oversized_value_leaves_the_pending_one_alone() {
    let mut feed = Feed::new(Config::imm(), 512);
    feed.publish(1);
    feed.publish(2);
    let refusal = feed.writer.publish(&feed.rig.a, &[0; SIZE + 1]);
    assert_eq!(refusal, Err(Error::TooLarge { max: SIZE as u32 }));
    feed.close();
    assert_eq!(feed.seen, 2);
}

#[test]
fn the_last_value_outlives_a_dead_writer() {
    for config in Config::each() {
        let mut feed = Feed::new(config, 2048);
        feed.publish(1);
        feed.publish(2);
        feed.rig.net.fabric().kill(Side::A);
        feed.rig.b.fail(Error::Disconnected);
        feed.look();
        assert_eq!(feed.reader.try_refresh(&feed.rig.b), Err(Error::Disconnected));
        assert_eq!(feed.reader.value().unwrap(), value(2));
    }
}
