//! A block store. Requests are messages; the server moves the data itself, by transfer, and its
//! answer follows the data: `block-server [ADDR]`.

use std::thread;

use immring::transfer::{Rights, SharedBuffer, Token, Transfer};
use immring::{Channel, Config};
use immring_examples::{Result, address, connect, join};

const BLOCK: usize = 128 << 10;
const BLOCKS: u8 = 4;
const STORE: u8 = b'S';
const LOAD: u8 = b'L';

fn main() -> Result {
    let (client, server) = connect(address().as_deref(), &Config::new())?;
    let server = thread::spawn(|| serve(server));

    let mut block = client.shared_buffer(BLOCK)?;
    for index in 0..BLOCKS {
        block.copy_from(0, &vec![index; BLOCK]);
        request(&client, STORE, index, &block)?;
    }
    for index in 0..BLOCKS {
        request(&client, LOAD, index, &block)?;
        if block.to_vec() != vec![index; BLOCK] {
            return Err(format!("block {index} came back changed").into());
        }
    }
    println!("stored and loaded {BLOCKS} blocks of {BLOCK} bytes");
    client.close()?;
    join(server)
}

/// The server can reach the block for this one request, in this one direction.
fn request(channel: &Channel, operation: u8, index: u8, block: &SharedBuffer) -> Result {
    let grant = block.grant(.., if operation == STORE { Rights::READ } else { Rights::WRITE })?;
    channel.send(&[&[operation, index][..], &grant.token().to_bytes()].concat())?;
    channel.recv()?.ok_or("the server has closed")?;
    Ok(grant.revoke()?)
}

fn serve(channel: Channel) -> Result {
    let mut disk = channel.buffer(BLOCK * usize::from(BLOCKS))?;
    while let Some(request) = channel.recv()?.map(|message| message.to_vec()) {
        let (transfer, index) = match &request[..] {
            [STORE, index, token @ ..] => (Transfer::read(Token::from_bytes(token)?, disk), index),
            [LOAD, index, token @ ..] => (Transfer::write(disk, Token::from_bytes(token)?), index),
            _ => return Err("malformed request".into()),
        };
        let start = usize::from(*index) * BLOCK;
        channel.start(transfer.range(start..start + BLOCK), Some(b"done"))?;
        disk = channel.finish()?.ok_or("no transfer was started")?.into_result()?;
    }
    Ok(channel.close()?)
}
