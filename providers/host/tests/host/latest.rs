//! The latest-value channel.

use std::time::{Duration, Instant};
use std::{array, thread};

use immring::{ErrorKind, Notify};

use crate::closing::assert_cut;
use crate::rig::Rig;
use crate::support::*;

everywhere!(
    a_racing_reader_sees_whole_values_in_order,
    a_paused_reader_does_not_block_the_writer,
    byte_values_vary_in_length,
    the_reader_can_ask_the_writer_to_stop,
    a_cut_is_an_error_at_either_end,
);

/// A serial number, words that follow from it, and a checksum: 256 bytes.
type Value = [u64; 32];

fn checksum(words: &[u64]) -> u64 {
    words.iter().fold(1, |sum, word| sum.rotate_left(7) ^ word)
}

fn value(serial: u64) -> Value {
    let mut value: Value =
        array::from_fn(|index| serial.wrapping_mul(1 + index as u64 * 0x9e37_79b9));
    value[31] = checksum(&value[..31]);
    value
}

fn race(rig: &Rig, notify: Notify, publishes: u64) {
    let (mut writer, mut reader) = rig.latest_pair::<Value>(&rig.config().notify(notify));
    let write = move || {
        (1..=publishes).for_each(|serial| writer.publish(&value(serial)).unwrap());
        writer.close().unwrap();
    };
    let read = move || {
        let mut newest = 0;
        while !reader.is_finished() {
            // Looking and waiting take turns.
            let seen = if newest % 2 == 0 {
                reader.latest()
            } else {
                reader.wait_for_change(Some(PATIENCE))
            };
            if let Some(seen) = seen.unwrap() {
                assert_eq!(seen[31], checksum(&seen[..31]), "torn: {seen:?}");
                assert!(seen[0] >= newest, "{} after {newest}", seen[0]);
                newest = seen[0];
            }
            thread::yield_now();
        }
        assert_eq!(reader.latest().unwrap(), Some(value(publishes)));
        assert_eq!(reader.stats().data_receives == 0, notify == Notify::Poll);
        reader.close().unwrap();
    };
    both(write, read);
}

fn a_racing_reader_sees_whole_values_in_order(rig: &Rig) {
    race(rig, Notify::Auto, 20_000);
    race(rig, Notify::Poll, 20_000);
}

#[test]
fn a_reader_races_a_million_publishes() {
    race(&Rig::sim(), Notify::Auto, 1_000_000);
}

mod on_model {
    #[test]
    #[ignore = "needs the mlx5 model: run `cargo xtask test`"]
    fn a_reader_races_a_million_publishes() {
        super::race(&super::Rig::from_environment(), super::Notify::Auto, 1_000_000);
    }
}

fn a_paused_reader_does_not_block_the_writer(rig: &Rig) {
    let (mut writer, mut reader) = rig.latest_pair::<Value>(&rig.config());
    assert_eq!(reader.latest().unwrap(), None);
    assert_eq!(kind(reader.wait_for_change(Some(MOMENT))), ErrorKind::TimedOut);
    let (start, mut serial) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_secs(2) || serial < 1000 {
        for _ in 0..100 {
            serial += 1;
            writer.publish(&value(serial)).unwrap();
        }
        thread::sleep(MOMENT);
    }
    assert!(writer.is_pending());
    eventually(|| {
        done(writer.try_flush());
        reader.latest().unwrap().filter(|seen| *seen == value(serial))
    });
    assert!(!writer.is_pending() && writer.stats().messages_sent < 200);
}

fn byte_values_vary_in_length(rig: &Rig) {
    let (mut writer, mut reader) = rig.latest_pair::<[u8]>(&rig.config().max_message(500));
    assert_eq!(kind(writer.publish(&[0; 501])), ErrorKind::TooLarge);
    for len in [500, 0, 1, 499] {
        writer.publish(&pattern(len, len)).unwrap();
        writer.flush().unwrap();
        assert_eq!(reader.wait_for_change(Some(PATIENCE)).unwrap().unwrap(), pattern(len, len));
        assert_eq!(reader.latest().unwrap().unwrap(), pattern(len, len));
    }
}

fn the_reader_can_ask_the_writer_to_stop(rig: &Rig) {
    let (mut writer, reader) = rig.latest_pair::<u64>(&rig.config());
    let write = move || {
        assert_eq!(eventually(|| writer.publish(&1).err()).kind(), ErrorKind::Shutdown);
        writer.close().unwrap();
    };
    both(write, || reader.close().unwrap());
}

fn a_cut_is_an_error_at_either_end(rig: &Rig) {
    let (_, mut reader) = rig.latest_pair::<u64>(&rig.config());
    assert_cut(eventually(|| reader.latest().err()).kind());
    assert!(!reader.is_finished());
    let (mut writer, _) = rig.latest_pair::<u64>(&rig.config());
    assert_cut(eventually(|| writer.publish(&1).err()).kind());
}
