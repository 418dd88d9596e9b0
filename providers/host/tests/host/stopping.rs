//! Ends that are not a close: an abort, and a dropped stream.

use std::io::{Read, Write};
use std::thread;

use immring::{Channel, ErrorKind, Stream, Wait};

use crate::closing::assert_cut;
use crate::rig::Rig;
use crate::support::*;

everywhere!(
    an_abort_releases_a_blocked_call,
    an_abort_releases_every_thread_of_a_split_channel,
    flushed_bytes_survive_a_dropped_stream,
);

/// Once the calls have had time to block.
fn abort_soon(channel: &Channel) -> impl FnOnce() + Send + use<> {
    let handle = channel.abort_handle();
    move || {
        thread::sleep(MOMENT);
        handle.abort();
    }
}

fn an_abort_releases_a_blocked_call(rig: &Rig) {
    for config in [rig.sleepy(), rig.sleepy().wait(Wait::Spin)] {
        let (a, b) = rig.pair(&config);
        let (_, abort) = (fill(&a), abort_soon(&a));
        let (error, ()) = both(|| promptly(|| (0..).find_map(|n| a.send(&nth(n)).err())), abort);
        assert_eq!(error.unwrap().kind(), ErrorKind::Aborted);
        assert_cut(promptly(|| (0..).find_map(|_| b.recv().err())).unwrap().kind());
    }
}

fn an_abort_releases_every_thread_of_a_split_channel(rig: &Rig) {
    let (a, _b) = rig.pair(&rig.sleepy());
    let (_, abort) = (fill(&a), abort_soon(&a));
    let (sender, receiver) = a.split();
    let send = || (0..).find_map(|n| sender.send(&nth(n)).err()).unwrap().kind();
    let blocked = || both(send, || both(send, || kind(receiver.recv())));
    let aborted = ErrorKind::Aborted;
    assert_eq!(promptly(|| both(blocked, abort)).0, (aborted, (aborted, aborted)));
}

fn flushed_bytes_survive_a_dropped_stream(rig: &Rig) {
    let sent = pattern(5, 200_000);
    let write = |mut writer: Box<dyn Write>| {
        writer.write_all(&sent).unwrap();
        writer.flush().unwrap();
    };
    for split in [false, true] {
        let (a, b) = rig.pair(&rig.config());
        if split {
            write(Box::new(Stream::new(a).split().0));
        } else {
            write(Box::new(Stream::new(a)));
        }
        let mut received = Vec::new();
        Stream::new(b).read_to_end(&mut received).expect_err("a drop is no clean end");
        assert!(received == sent, "{} bytes", received.len());
    }
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn an_abort_releases_a_task() {
    let (a, _b) = immring::tokio::Channel::pair(&Rig::sim().sleepy()).unwrap();
    let handle = a.abort_handle().unwrap();
    let (received, ()) = tokio::join!(a.recv(), async { handle.abort() });
    assert_eq!(kind(received), ErrorKind::Aborted);
}

#[cfg(feature = "tokio")]
mod on_tokio {
    use tokio::io::AsyncWriteExt;

    use super::*;

    on_devices!(flushed_bytes_survive_a_dropped_stream);

    fn flushed_bytes_survive_a_dropped_stream(rig: &Rig) {
        let (sent, (a, b)) = (pattern(5, 200_000), rig.pair(&rig.config()));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        runtime.block_on(async {
            let mut stream =
                immring::tokio::Stream::new(immring::tokio::Channel::from_std(a).unwrap());
            stream.write_all(&sent).await.unwrap();
            stream.flush().await.unwrap();
        });
        // As at the end of `main`.
        drop(runtime);
        let mut received = Vec::new();
        Stream::new(b).read_to_end(&mut received).expect_err("a drop is no clean end");
        assert!(received == sent, "{} bytes", received.len());
    }
}
