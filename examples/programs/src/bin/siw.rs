//! A byte stream on soft iWARP, which has no immediates and falls back by itself: `siw ADDR`.

use std::io::{self, Read};
use std::thread;

use immring::{Config, Stream};
use immring_examples::{Result, address, connect, join};

fn main() -> Result {
    let address = address().ok_or("give the address of a siw device, such as 198.51.100.1:0")?;
    let (client, server) = connect(Some(&address), &Config::new())?;
    let (provider, mode) = (server.provider(), server.recv_mode());
    let writer = thread::spawn(|| -> Result {
        let mut stream = Stream::new(client);
        io::copy(&mut io::repeat(b'x').take(1 << 20), &mut stream)?;
        Ok(stream.close()?)
    });

    let mut stream = Stream::new(server);
    let bytes = io::copy(&mut stream, &mut io::sink())?;
    stream.close()?;
    println!("{provider} in {mode} mode: {bytes} bytes");
    join(writer)
}
