//! The suite that every provider passes, and then each front of `immring`.

use std::io::{Read, Write};
use std::thread;

use immring::transfer::{Rights, Token, Transfer};
use immring::{Channel, Config, ErrorKind, Event, Hub, Listener, Stream};
use immring_conformance::transport::TransportHarness;
use immring_core::provider::Capabilities;
use immring_in_process::IN_PROCESS;

const ANY_PORT: &str = "127.0.0.1:0";

/// Without ticks, a lost wake-up would show as a hang.
fn config() -> Config {
    Config::new().transport(IN_PROCESS).ring_size(4096).peer_timeout(None)
}

fn pair() -> (Channel, Channel) {
    let listener = Listener::bind(ANY_PORT, &config()).unwrap();
    let address = listener.local_addr();
    let client = thread::spawn(move || Channel::connect(address, &config()).unwrap());
    let server = listener.accept().unwrap();
    (client.join().unwrap(), server)
}

#[test]
fn conforms() {
    let capabilities = Capabilities::IMMEDIATE | Capabilities::ACKNOWLEDGED;
    immring_conformance::run(&mut TransportHarness::new(
        IN_PROCESS.network(),
        ANY_PORT,
        capabilities,
    ));
}

#[test]
fn a_channel_carries_messages_and_notices_a_cut() {
    let (client, server) = pair();
    assert_eq!(client.provider(), "in-process");
    let sender =
        thread::spawn(move || (0..1000u32).for_each(|n| client.send(&n.to_be_bytes()).unwrap()));
    (0..1000u32)
        .for_each(|n| assert_eq!(server.recv().unwrap().unwrap().to_vec(), n.to_be_bytes()));
    sender.join().unwrap();
    assert_eq!(server.recv().unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn its_own_errors_reach_the_caller() {
    let error = Channel::connect("127.0.0.2:1", &config()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(error.to_string(), "cannot connect to 127.0.0.2:1: no thread listens there");
}

#[test]
fn a_stream_carries_bytes() {
    let (client, server) = pair();
    let bytes: Vec<u8> = (0..100_000u32).map(|n| (n % 251) as u8).collect();
    let (mut writer, mut reader, mut read) = (Stream::new(client), Stream::new(server), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&bytes).map(|()| writer.close().unwrap()).unwrap());
        reader.read_to_end(&mut read).unwrap();
        reader.close().unwrap();
    });
    assert_eq!(read, bytes);
}

#[test]
fn a_hub_echoes_for_many() {
    let mut hub = Hub::new(&config()).unwrap();
    let address = hub.listen(ANY_PORT).unwrap();
    let client = move |n: u8| {
        let channel = Channel::connect(address, &config()).unwrap();
        channel.send(&[n]).unwrap();
        assert_eq!(channel.recv().unwrap().unwrap().to_vec(), [n]);
        channel.close().unwrap();
    };
    let clients: Vec<_> = (0..20).map(|n| thread::spawn(move || client(n))).collect();
    let echo = |channel: &Channel| {
        while let Some(message) = channel.try_recv()? {
            channel.try_send(&message.to_vec())?;
        }
        channel.try_close()
    };
    let mut closed = 0;
    while closed < clients.len() {
        if let Event::Ready(id) = hub.wait(None).unwrap() {
            match echo(hub.get(id).unwrap()) {
                Ok(()) => closed += usize::from(hub.remove(id)),
                Err(error) => assert!(error.would_block(), "{error}"),
            }
        }
    }
    clients.into_iter().for_each(|client| client.join().unwrap());
}

#[tokio::test]
async fn tokio_connects_and_closes() {
    let listener = immring::tokio::Listener::bind(ANY_PORT, &config()).unwrap();
    let address = listener.local_addr();
    let client = tokio::spawn(async move {
        let channel = immring::tokio::Channel::connect(address, &config()).await?;
        channel.send(b"ping").await?;
        channel.close().await
    });
    let server = listener.accept().await.unwrap();
    assert_eq!(server.recv().await.unwrap().unwrap().to_vec(), b"ping");
    server.close().await.unwrap();
    client.await.unwrap().unwrap();
}

#[test]
fn a_transfer_lands_before_its_message_and_not_after_a_revoke() {
    let (client, server) = pair();
    let block = client.shared_buffer(1 << 20).unwrap();
    let grant = block.grant(.., Rights::WRITE).unwrap();
    let token = Token::from_bytes(&grant.token().to_bytes()).unwrap();
    let mut data = server.buffer(1 << 20).unwrap();
    data.fill(7);
    server.start(Transfer::write(data, token), Some(b"done")).unwrap();
    let data = server.finish().unwrap().unwrap().into_result().unwrap();
    assert_eq!(client.recv().unwrap().unwrap().to_vec(), b"done");
    assert_eq!(block.to_vec(), *data);

    grant.revoke().unwrap();
    server.start(Transfer::write(data, token), None).unwrap();
    assert_eq!(server.finish().unwrap().unwrap().result.unwrap_err().kind(), ErrorKind::Access);
}
