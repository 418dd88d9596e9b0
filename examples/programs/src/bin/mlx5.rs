//! One message on a ConnectX or BlueField, connected without rdma_cm: `mlx5 [DEVICE]`.
//!
//! Without such a device, run it on the model: `cargo xtask mlx5-model -- target/debug/mlx5`.

use immring::{Bootstrap, Config, Wait};
use immring_examples::{Result, connect};

fn main() -> Result {
    let device = std::env::args().nth(1).unwrap_or("mlx5_0".into());
    let config = Config::new().bootstrap(Bootstrap::Tcp).device(device).wait(Wait::Spin);
    // The address is only where the two ends swap their queue pairs' details.
    let (client, server) = connect(Some("127.0.0.1:0"), &config)?;

    client.send(b"no library call carried this")?;
    let message = server.recv()?.ok_or("the peer has closed")?;
    println!("{}: {}", server.provider(), String::from_utf8(message.to_vec())?);
    Ok(())
}
