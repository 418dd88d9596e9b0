//! Sends each word to `server`, and prints the answers: `client ADDR WORD...`.

fn main() -> immring::Result<()> {
    let mut args = std::env::args().skip(1);
    let address = args.next().unwrap_or_default();
    let channel = immring::Channel::connect(address, &immring::Config::new())?;
    for word in args {
        channel.send(word.as_bytes())?;
        let Some(answer) = channel.recv()? else { break };
        println!("{}", String::from_utf8_lossy(&answer.to_vec()));
    }
    channel.close()
}
