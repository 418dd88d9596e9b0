//! One thread echoes for many clients: `hub ADDR`.

use std::collections::HashMap;
use std::thread;

use immring::{Channel, Config, Event, Hub};
use immring_examples::{Result, address, join};

const CLIENTS: usize = 4;

fn main() -> Result {
    let config = Config::new().ring_size(16 << 10);
    let mut hub = Hub::new(&config)?;
    let address = hub.listen(address().ok_or("give a device's address, such as 192.0.2.1:0")?)?;
    let clients = [(); CLIENTS].map(|()| {
        let config = config.clone();
        thread::spawn(move || -> Result {
            let channel = Channel::connect(address, &config)?;
            channel.send(b"echo")?;
            channel.recv()?.ok_or("the hub has closed")?;
            Ok(channel.close()?)
        })
    });

    let mut unsent = HashMap::new();
    let mut served = 0;
    while served < CLIENTS {
        let id = match hub.wait(None)? {
            Event::Ready(id) => id,
            Event::AcceptFailed(error) => return Err(error.into()),
            _ => continue,
        };
        let Some(channel) = hub.get(id) else { continue };
        match echo(channel, unsent.entry(id).or_default()) {
            Err(error) if error.would_block() => continue,
            Err(error) => eprintln!("{error}"),
            Ok(()) => {}
        }
        hub.remove(id);
        unsent.remove(&id);
        served += 1;
    }
    println!("served {served} clients through {} completion queue", hub.completion_queues());
    clients.into_iter().try_for_each(join)
}

/// Goes on until a call would block, or the channel has closed.
fn echo(channel: &Channel, unsent: &mut Option<Vec<u8>>) -> immring::Result<()> {
    loop {
        if let Some(answer) = unsent {
            channel.try_send(answer)?;
            *unsent = None;
        }
        match channel.try_recv()? {
            Some(request) => *unsent = Some(request.to_vec()),
            None => return channel.try_close(),
        }
    }
}
