//! Prints a defmt log as text: `immring-firmware-log PROGRAM LOG`.

use std::{env, fs};

use anyhow::{Context, Result, bail};
use defmt_decoder::{DecodeError, Table};

fn main() -> Result<()> {
    let [_, program, log] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: immring-firmware-log PROGRAM LOG");
    };
    let read = |path| fs::read(path).with_context(|| format!("cannot read {path}"));
    let table = Table::parse(&read(program)?)?.context("the program does not use defmt")?;
    let mut decoder = table.new_stream_decoder();
    decoder.received(&read(log)?);
    loop {
        match decoder.decode() {
            Ok(frame) => println!("{}", frame.display(false)),
            Err(DecodeError::UnexpectedEof) => return Ok(()),
            Err(DecodeError::Malformed) => bail!("the log is malformed, or of another program"),
        }
    }
}
