//! A hundred messages in one WRITE with an immediate, on soft RoCE: `rxe ADDR`.

use immring::Config;
use immring_examples::{Result, address, connect};

fn main() -> Result {
    let address = address().ok_or("give the address of an rxe device, such as 192.0.2.1:0")?;
    let (client, server) = connect(Some(&address), &Config::new())?;
    for number in 0..100 {
        let mut slot = client.reserve(1)?;
        slot[0] = number;
        slot.commit();
    }
    client.shutdown()?;

    let mut count = 0;
    while server.recv()?.is_some() {
        count += 1;
    }
    let (provider, mode, writes) = (client.provider(), client.send_mode(), client.stats().writes);
    println!("{provider} in {mode} mode: {count} messages in {writes} WRITE");
    Ok(())
}
