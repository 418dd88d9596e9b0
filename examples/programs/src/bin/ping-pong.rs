//! Ping-pong in polled mode, where data makes no completion: `ping-pong [ADDR]`.

use std::thread;

use immring::{Channel, Config, Notify};
use immring_examples::{Result, address, connect, join};

const ROUNDS: u64 = 100;

fn main() -> Result {
    let (ping, pong) = connect(address().as_deref(), &Config::new().notify(Notify::Poll))?;
    let pong = thread::spawn(move || -> Result {
        while let Some(number) = receive(&pong)? {
            pong.send(&(number + 1).to_be_bytes())?;
        }
        Ok(pong.close()?)
    });

    let mut number = 0u64;
    for _ in 0..ROUNDS {
        ping.send(&number.to_be_bytes())?;
        number = receive(&ping)?.ok_or("the peer has closed")?;
    }
    println!(
        "{number} round trips by {}; data consumed {} receives",
        ping.recv_mode(),
        ping.stats().data_receives
    );
    ping.close()?;
    join(pong)
}

/// `recv` is the poll loop, with its barriers in the right places.
fn receive(channel: &Channel) -> Result<Option<u64>> {
    Ok(channel.recv()?.map(|message| {
        let mut bytes = [0; 8];
        message.copy_to(0, &mut bytes);
        u64::from_be_bytes(bytes)
    }))
}
