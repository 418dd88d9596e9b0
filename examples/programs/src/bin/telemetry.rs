//! A fast publisher and a slow dashboard, which only ever sees whole samples: `telemetry [ADDR]`.

use std::thread;
use std::time::Duration;

use immring::Config;
use immring::latest::{self, Reader, Writer};
use immring_examples::{Result, address, join};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Sample {
    requests: u64,
    bytes: u64,
}

fn main() -> Result {
    let (mut writer, mut reader) = connect(&Config::new())?;
    let publisher = thread::spawn(move || {
        for requests in 1..=100_000 {
            // This never waits for the reader.
            writer.publish(&Sample { requests, bytes: requests * 4096 })?;
        }
        writer.close()
    });

    while let Some(sample) = reader.wait_for_change(None)? {
        println!("{sample:?}");
        thread::sleep(Duration::from_millis(20));
    }
    reader.close()?;
    Ok(join(publisher)?)
}

fn connect(config: &Config) -> Result<(Writer<Sample>, Reader<Sample>)> {
    let Some(address) = address() else { return Ok(latest::pair(config)?) };
    let listener = Writer::listen(address, config)?;
    let address = listener.local_addr();
    let writer = thread::spawn(move || listener.accept());
    let reader = Reader::connect(address, config)?;
    Ok((join(writer)?, reader))
}
