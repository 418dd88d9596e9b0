//! The fuzz targets, as one program. `cargo xtask fuzz` builds it with libFuzzer and names the
//! target in `IMMRING_FUZZ_TARGET`. An ordinary build lists the targets, or replays saved inputs:
//! `immring-fuzz TARGET FILE...`.

#![cfg_attr(all(fuzzing, not(test)), no_main)]

mod bootstrap;
mod buffer;
mod control;
mod cqe;
mod handover;
mod hello;
mod iwarp;
mod records;
mod rig;
mod shm;
mod token;

use arbitrary::Unstructured;

/// Panics on a finding. An error only means that the input ran out.
type Target = fn(&mut Unstructured<'_>) -> arbitrary::Result<()>;

const TARGETS: &[(&str, Target)] = &[
    ("hello", hello::run),
    ("control", control::run),
    ("records", records::run),
    ("token", token::run),
    ("bootstrap", bootstrap::run),
    ("handover", handover::run),
    ("cqe", cqe::run),
    ("iwarp", iwarp::run),
    ("shm", shm::run),
];

fn find(name: &str) -> Target {
    TARGETS.iter().find(|target| target.0 == name).expect("no such fuzz target").1
}

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    static TARGET: std::sync::LazyLock<Target> = std::sync::LazyLock::new(|| {
        find(&std::env::var("IMMRING_FUZZ_TARGET").expect("IMMRING_FUZZ_TARGET is not set"))
    });
    _ = TARGET(&mut Unstructured::new(input));
});

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let mut args = std::env::args().skip(1);
    let Some(name) = args.next() else {
        TARGETS.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    };
    let target = find(&name);
    for path in args {
        _ = target(&mut Unstructured::new(&std::fs::read(path)?));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Each target asserts for itself. Small bytes are favoured, as they get past more checks.
    #[test]
    fn every_target_survives_seeded_inputs() {
        let mut rng = SmallRng::seed_from_u64(1);
        for (name, target) in TARGETS {
            let finished = (0..3000).filter(|_| {
                let len = rng.random_range(0..400);
                let byte = |_| (rng.random::<u8>() as u32 >> rng.random_range(0..10)) as u8;
                target(&mut Unstructured::new(&(0..len).map(byte).collect::<Vec<_>>())).is_ok()
            });
            assert!(finished.count() > 0, "no input took {name} to its end");
        }
    }
}
