//! Maps a file once, and serves its pages to many clients: `page-server ADDR FILE [CLIENTS]`.
//!
//! A client can READ pages with the token that greets it, as `fetch` does. Or it can grant memory
//! of its own and ask for them, as the `CLIENTS` here do; the server then exits once they are done.

use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use immring::tokio::{Channel, Listener};
use immring::transfer::{Grant, Region, Rights, Token, Transfer};
use immring::{Config, Domain};
use immring_examples::Result;
use tokio::time::timeout;
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

const PAGE: usize = 4096;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [address, path, clients @ ..] = &args[..] else {
        return Err("usage: ADDR FILE [CLIENTS]".into());
    };
    let address: SocketAddr = address.parse()?;

    // SAFETY: nobody may change the file while it is served.
    let file = unsafe { memmap2::Mmap::map(&File::open(path)?) }?;
    let domain = Domain::for_address(address.ip(), &Config::new())?;
    let file = domain.register_read_only(file)?;
    let grant = file.grant(.., Rights::READ)?;
    let listener = Listener::bind(address, &Config::new().domain(&domain))?;
    let (address, token) = (listener.local_addr(), grant.token());
    eprintln!("listening on {address}");
    let server = tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok(channel) => drop(tokio::spawn(serve(channel.into(), file.clone(), token))),
                Err(error) => eprintln!("{error}"),
            }
        }
    });

    let Some(count) = clients.first() else { return Ok(server.await?) };
    let clients: Vec<_> = (0..count.parse()?).map(|n| tokio::spawn(client(address, n))).collect();
    for client in clients {
        println!("{}", client.await??);
    }
    Ok(())
}

/// A request is a token and the numbers of the pages to write there. Its answer is the token again.
async fn serve(channel: Arc<Channel>, file: Region, whole: Token) -> Result {
    channel.send(&whole.to_bytes()).await?;
    while let Some(request) = channel.recv().await?.map(|message| message.to_vec()) {
        let (token, numbers) = request.split_at_checked(Token::BYTES).ok_or("a short request")?;
        let numbers = <[U64]>::ref_from_bytes(numbers).map_err(|_| "a crooked request")?;
        let start = |number: &U64| (number.get() as usize).saturating_mul(PAGE);
        let pages = numbers.iter().map(start).map(|at| file.slice(at..at.saturating_add(PAGE)));
        let offsets: Vec<_> = (0..numbers.len() as u64).map(|n| n * PAGE as u64).collect();
        let (pages, token) = (pages.collect::<immring::Result<_>>()?, Token::from_bytes(token)?);
        let channel = channel.clone();
        tokio::spawn(async move {
            let transfer = Transfer::write_pages(pages, token, &offsets);
            if let Err(refused) = channel.transfer(transfer, Some(&token.to_bytes())).await {
                eprintln!("{refused}");
            }
        });
    }
    Ok(channel.close().await?)
}

/// Asks for pages, and keeps each grant until the server has answered for it.
struct Requests<'a> {
    channel: &'a Channel,
    unanswered: Vec<Grant>,
}

impl Requests<'_> {
    /// Fills the pool from page `place` on. If this is dropped, as by a timeout, the grant stays in
    /// the list. Revoking it then would end the channel, since the server may be writing.
    async fn fetch(&mut self, pool: &Region, place: usize, numbers: &[U64]) -> Result {
        let grant = pool.grant(place * PAGE..(place + numbers.len()) * PAGE, Rights::WRITE)?;
        let token = grant.token();
        self.channel.send(&[&token.to_bytes(), numbers.as_bytes()].concat()).await?;
        self.unanswered.push(grant);
        while self.unanswered.iter().any(|grant| grant.token() == token) {
            self.take_answer().await?;
        }
        Ok(())
    }

    /// The answer comes behind the last page, so the grant can now be given up, however late it is.
    async fn take_answer(&mut self) -> Result {
        let answer = self.channel.recv().await?.ok_or("the server has closed")?.to_vec();
        self.unanswered.retain(|grant| grant.token().to_bytes()[..] != answer);
        Ok(())
    }
}

async fn client(address: SocketAddr, number: u64) -> Result<String> {
    let channel = Channel::connect(address, &Config::new()).await?;
    drop(channel.recv().await?);
    let pool = channel.domain().register(vec![0; 4 * PAGE])?;
    let mut requests = Requests { channel: &channel, unanswered: Vec::new() };

    // A timeout of no time at all, which the server cannot meet: it shares this thread.
    let first = [U64::new(0), U64::new(1)];
    let hasty = tokio::select! {
        biased;
        _ = requests.fetch(&pool, 0, &first) => "in time",
        () = std::future::ready(()) => "timed out",
    };
    timeout(Duration::from_secs(60), requests.fetch(&pool, 2, &[number.into(), 0.into()]))
        .await??;
    while !requests.unanswered.is_empty() {
        requests.take_answer().await?;
    }
    channel.close().await?;
    let pages = pool.split(PAGE)?;
    Ok(format!("{hasty}, and then got {}", pages[2].bytes()?[..8].escape_ascii()))
}
