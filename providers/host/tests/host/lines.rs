//! Threads and tasks that share a channel are served in order.

use std::sync::Mutex;
use std::thread;

use crate::rig::Rig;
use crate::support::*;

everywhere!(
    threads_receive_in_the_order_in_which_they_came,
    freed_space_is_returned_while_both_ends_sleep_in_send,
);

fn threads_receive_in_the_order_in_which_they_came(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let (_sender, receiver) = b.split();
    let got = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for n in 0..4u8 {
            let (receiver, got, (started, is_started)) =
                (&receiver, &got, std::sync::mpsc::channel());
            scope.spawn(move || {
                started.send(rustix::thread::gettid()).unwrap();
                let message = promptly(|| receiver.recv()).unwrap().unwrap().to_vec();
                got.lock().unwrap().push((n, message[0]));
            });
            let stat =
                format!("/proc/self/task/{}/stat", is_started.recv().unwrap().as_raw_nonzero());
            eventually(|| std::fs::read_to_string(&stat).unwrap().contains(") S ").then_some(()));
            thread::sleep(MOMENT);
        }
        (0..4).for_each(|n| a.send(&[n]).unwrap());
    });
    let got = got.into_inner().unwrap();
    assert!(got.len() == 4 && got.iter().all(|(thread, message)| thread == message), "{got:?}");
}

fn freed_space_is_returned_while_both_ends_sleep_in_send(rig: &Rig) {
    let (a, b) = rig.pair(&rig.sleepy());
    let (sender, receiver) = b.split();
    (0..3).for_each(|_| a.send(&[1; 1024]).unwrap());
    (0..3).for_each(|_| sender.send(&[2; 1024]).unwrap());
    let held = [(); 3].map(|()| receiver.recv().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| promptly(|| sender.send(&[2; 1024])).unwrap());
        scope.spawn(|| {
            thread::sleep(3 * MOMENT);
            drop(held);
        });
        promptly(|| a.send(&[1; 1024])).unwrap();
        (0..4).for_each(|_| assert_eq!(next(&a), [2; 1024]));
    });
}

#[cfg(feature = "tokio")]
mod tasks {
    use std::future::poll_fn;
    use std::pin::pin;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use immring::Config;
    use immring::tokio::{Channel, Listener, Stream};
    use tokio::runtime::Builder;

    use crate::asynchronous::run;
    use crate::rig::Rig;

    #[test]
    fn every_future_is_send() {
        fn check<F: Future + Send + 'static>(
            _: impl FnOnce(Channel, Listener, Stream) -> F,
        ) -> bool {
            true
        }
        // `tokio::spawn` asks this of the whole block, for every lifetime in it.
        assert!(check(|channel, listener, mut stream| async move {
            let config = Config::new();
            drop(Channel::connect("localhost:1", &config).await);
            drop(Channel::connect(String::new(), &config).await);
            drop(Channel::connect(("localhost", 1), &config).await);
            drop(Channel::connect(listener.local_addr(), &config).await);
            drop(listener.accept().await);
            let held = (channel.recv().await, channel.reserve(1).await);
            drop((channel.send(b"").await, channel.flush().await, channel.shutdown().await, held));
            drop((channel.close().await, stream.close().await));
        }));
    }

    #[test]
    fn many_senders_take_turns_and_few_are_woken_in_vain() {
        const TASKS: usize = 1024;
        const EACH: usize = 8;
        let polls = Arc::new(AtomicUsize::new(0));
        let order = run(&mut Builder::new_current_thread(), async {
            let (a, b) = Channel::pair(&Rig::sim().sleepy()).unwrap();
            let a = Arc::new(a);
            for task in 0..TASKS {
                let (a, polls) = (a.clone(), polls.clone());
                tokio::spawn(async move {
                    for _ in 0..EACH {
                        let message = task.to_be_bytes();
                        let mut sending = pin!(a.send(&message));
                        let counted = poll_fn(|context| {
                            polls.fetch_add(1, Relaxed);
                            sending.as_mut().poll(context)
                        });
                        counted.await.unwrap();
                    }
                });
            }
            let mut order = Vec::new();
            for _ in 0..TASKS * EACH {
                let message = b.recv().await.unwrap().unwrap().to_vec();
                order.push(usize::from_be_bytes(message.try_into().unwrap()));
            }
            order
        });
        for task in 0..TASKS {
            assert!(order[..2 * TASKS].contains(&task), "task {task} has starved");
        }
        assert!(polls.load(Relaxed) < 3 * TASKS * EACH, "{polls:?} polls");
    }
}
