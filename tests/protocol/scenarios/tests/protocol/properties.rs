//! Random sizes and schedules: nothing is lost, no receive is missing, and nothing stalls.

use immring_sim::Side;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::app::{Load, run};
use crate::rig::Config;

/// Set `IMMRING_SEEDS` to search for longer.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("IMMRING_SEEDS").map_or(150, |count| count.parse().unwrap())
}

fn vary_device(mut config: Config, seed: u64, rng: &mut SmallRng) -> Config {
    config = config.unruly(seed);
    config.device.stepped = rng.random_ratio(7, 8);
    config.device.max_delay = [0, 0, 2, 10][rng.random_range(0..4)];
    config.device.max_inline = [0, 16, 64][rng.random_range(0..3)];
    config.device.signal_all = rng.random_ratio(1, 4);
    config.device.reorder_writes = !config.mode.is_polled() && rng.random();
    config
}

fn random_load(rng: &mut SmallRng) -> Load {
    let messages = Side::BOTH.map(|_| [0, 1, 5, 120, 120][rng.random_range(0..5)]);
    Load { messages, longest: [0, 40, usize::MAX, usize::MAX][rng.random_range(0..4)] }
}

#[test]
fn minimum_resources() {
    for config in Config::each() {
        for seed in seeds() {
            let rng = &mut SmallRng::seed_from_u64(seed);
            run(&vary_device(config.minimal(), seed, rng).connect(), random_load(rng));
        }
    }
}

#[test]
fn unequal_ends() {
    for mut config in Config::each() {
        for seed in seeds() {
            let rng = &mut SmallRng::seed_from_u64(seed);
            let min_depth = config.min_send_depth();
            config = config.with(|params| {
                params.ring_size = 256 << rng.random_range(0..6);
                let largest = params.ring_size / 4 * 3 - 9;
                params.max_message = largest.min(rng.random_range(0..2 * largest));
                params.receives = [3, 4, 5, 8, 200][rng.random_range(0..5)];
                params.send_depth = min_depth + [0, 1, 2, 5, 100][rng.random_range(0..5)];
                params.signal_interval = rng.random_range(1..=(params.send_depth / 2).max(1));
            });
            run(&vary_device(config, seed, rng).connect(), random_load(rng));
        }
    }
}
