//! Fetches pages from a server that sends a token for them first, as `page-server` does.

use immring::transfer::{Token, Transfer};

fn main() -> immring::Result<()> {
    let address = std::env::args().nth(1).unwrap_or_default();
    let channel = immring::Channel::connect(address, &immring::Config::new())?;
    let Some(greeting) = channel.recv()? else { return Ok(()) };
    let file = Token::from_bytes(&greeting.to_vec())?;
    drop(greeting);

    let pool = channel.domain().register(vec![0; 3 * 4096])?;
    let offsets = [7 * 4096, 0, 2 * 4096];
    channel.start(Transfer::read_pages(file, &offsets, pool.split(4096)?), None)?;
    while let Some(finished) = channel.finish()? {
        for page in finished.into_slices()? {
            println!("{}", page.bytes()?[..8].escape_ascii());
        }
    }
    channel.close()
}
