//! Channels under tokio.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use immring::tokio::{Channel, Listener, Stream};
use immring::{Config, ErrorKind, Notify};
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::{join, task, time};

use crate::rig::Rig;
use crate::support::{MOMENT, PATIENCE, kind, nth, pattern, promptly};

everywhere!(
    cancelling_at_any_point_loses_and_repeats_nothing,
    tasks_on_many_threads_share_a_channel,
    a_stream_echoes_with_io_copy,
    a_cut_wakes_every_task,
);

pub(crate) fn run<T>(builder: &mut Builder, work: impl Future<Output = T>) -> T {
    let runtime = builder.enable_all().build().unwrap();
    promptly(|| runtime.block_on(async { time::timeout(PATIENCE, work).await.unwrap() }))
}

/// On a device, by the asynchronous `connect` and an `accept` that is cancelled again and again.
async fn pair(rig: &Rig, config: &Config) -> (Channel, Channel) {
    if let Rig::Sim(_) = rig {
        let (a, b) = rig.pair(config);
        return (Channel::from_std(a).unwrap(), Channel::from_std(b).unwrap());
    }
    let listener = Listener::bind(rig.any_port(), config).unwrap();
    let mut canceller = Canceller::default();
    let (a, b) = join!(
        Channel::connect(listener.local_addr(), config),
        canceller.persist(|| listener.accept())
    );
    (a.unwrap(), b.unwrap())
}

/// Drops futures at each point in turn: unpolled, just pending, woken but not yet polled,
/// pending again, and woken again.
#[derive(Default)]
pub(crate) struct Canceller {
    turn: usize,
    pub(crate) cancelled: [usize; 5],
}

impl Canceller {
    pub(crate) async fn persist<F: Future>(&mut self, mut start: impl FnMut() -> F) -> F::Output {
        loop {
            self.turn = (self.turn + 1) % self.cancelled.len();
            let (mut future, mut steps) = (pin!(start()), 0..self.turn);
            let outcome = poll_fn(|context| {
                if steps.next().is_none() {
                    return Poll::Ready(None);
                }
                match future.as_mut().poll(context) {
                    Poll::Pending if steps.next().is_none() => Poll::Ready(None),
                    polled => polled.map(Some),
                }
            });
            match outcome.await {
                Some(output) => return output,
                None => self.cancelled[self.turn] += 1,
            }
        }
    }
}

fn cancelling_at_any_point_loses_and_repeats_nothing(rig: &Rig) {
    const COUNT: usize = 200;
    run(&mut Builder::new_current_thread(), async {
        let (a, b) = pair(rig, &rig.sleepy()).await;
        // Each end dawdles in its turn, so that the other has to wait.
        let dawdle = async |now: bool| {
            if now {
                time::sleep(MOMENT / 10).await;
            }
        };
        let send = async {
            let mut canceller = Canceller::default();
            for n in 0..COUNT {
                dawdle(n < 20).await;
                let message = nth(n);
                if n % 3 == 0 {
                    let mut slot = canceller.persist(|| a.reserve(message.len())).await.unwrap();
                    slot.copy_from_slice(&message);
                    slot.commit();
                    canceller.persist(|| a.flush()).await.unwrap();
                } else {
                    canceller.persist(|| a.send(&message)).await.unwrap();
                }
            }
            canceller.persist(|| a.shutdown()).await.unwrap();
            canceller.persist(|| a.close()).await.unwrap();
            canceller.cancelled
        };
        let receive = async {
            let mut canceller = Canceller::default();
            for n in 0..COUNT {
                dawdle(n > COUNT - 100).await;
                assert_eq!(canceller.persist(|| b.recv()).await.unwrap().unwrap().to_vec(), nth(n));
            }
            assert!(canceller.persist(|| b.recv()).await.unwrap().is_none());
            canceller.persist(|| b.close()).await.unwrap();
            canceller.cancelled
        };
        let (sends, receives) = join!(send, receive);
        assert!(!sends[..3].contains(&0) && !receives[..3].contains(&0), "{sends:?} {receives:?}");
    });
}

fn tasks_on_many_threads_share_a_channel(rig: &Rig) {
    let count = if matches!(rig, Rig::Sim(_)) { 3000 } else { 150 };
    run(Builder::new_multi_thread().worker_threads(3), async {
        let (a, b) = pair(rig, &rig.sleepy()).await;
        let mut tasks = task::JoinSet::new();
        for channel in [Arc::new(a), Arc::new(b)] {
            let sender = channel.clone();
            tasks.spawn(async move {
                for n in 0..count {
                    sender.send(&nth(n)).await.unwrap();
                }
                sender.shutdown().await.unwrap();
            });
            tasks.spawn(async move {
                for n in 0..count {
                    let message = channel.recv().await.unwrap().unwrap();
                    task::yield_now().await;
                    assert_eq!(message.to_vec(), nth(n));
                }
                assert!(channel.recv().await.unwrap().is_none());
                // The other task may still be sending, which closing would cut short.
                while channel.stats().messages_sent < count as u64 {
                    time::sleep(MOMENT).await;
                }
                channel.close().await.unwrap();
            });
        }
        tasks.join_all().await;
    });
}

fn a_stream_echoes_with_io_copy(rig: &Rig) {
    run(&mut Builder::new_current_thread(), async {
        let (client, server) = pair(rig, &rig.sleepy().ring_size(16 << 10)).await;
        let (mut client, mut server) = (Stream::new(client), Stream::new(server));
        client.write_all(b"greeting\nrest").await.unwrap();
        let mut line = String::new();
        server.read_line(&mut line).await.unwrap();
        assert_eq!(line, "greeting\n");

        let (sent, mut echoed) = (pattern(4, 150_001), Vec::new());
        let (mut reader, mut writer) = io::split(client);
        // The server is dropped as a socket would be, straight after its shutdown.
        let echo = async move {
            let (mut reader, mut writer) = io::split(server);
            io::copy(&mut reader, &mut writer).await?;
            writer.shutdown().await
        };
        let write = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
        tokio::try_join!(echo, write, reader.read_to_end(&mut echoed)).unwrap();
        assert!(echoed == [b"rest", &sent[..]].concat());
    });
}

fn a_cut_wakes_every_task(rig: &Rig) {
    run(&mut Builder::new_current_thread(), async {
        let (a, b) = pair(rig, &rig.sleepy()).await;
        let (a, mut tasks) = (Arc::new(a), task::JoinSet::new());
        for a in [a.clone(), a.clone(), a] {
            tasks.spawn(async move { kind(a.recv().await) });
        }
        time::sleep(MOMENT).await;
        drop(b);
        assert_eq!(tasks.join_all().await, [ErrorKind::Disconnected; 3]);
    });
}

#[test]
fn polled_mode_is_refused() {
    run(&mut Builder::new_current_thread(), async {
        let config = Config::new().notify(Notify::Poll);
        assert_eq!(kind(Channel::pair(&config)), ErrorKind::Unsupported);
        assert_eq!(kind(Listener::bind("127.0.0.1:0", &config)), ErrorKind::Unsupported);
        assert_eq!(kind(Channel::connect("127.0.0.1:0", &config).await), ErrorKind::Unsupported);
    });
}
