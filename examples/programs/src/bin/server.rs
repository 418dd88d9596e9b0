//! Answers one client's messages in capitals: `server ADDR`.

fn main() -> immring::Result<()> {
    let address = std::env::args().nth(1).unwrap_or_default();
    let channel = immring::Listener::bind(address, &immring::Config::new())?.accept()?;
    while let Some(request) = channel.recv()? {
        channel.send(&request.to_vec().to_ascii_uppercase())?;
    }
    channel.close()
}
