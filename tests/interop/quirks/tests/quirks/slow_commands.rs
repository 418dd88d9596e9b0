//! A NIC takes its time over a newcomer's queues and keys, and live channels go on meanwhile.
//!
//! Nothing is timed: each such command is held until a live channel has had an echo.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use immring::{Channel, Event, Hub, Listener};
use immring_quirks::Shim;
use immring_verbs::sys;

use crate::site::{PATIENCE, Site};

const MOMENT: Duration = Duration::from_millis(2);

on_nics!(
    a_hub_goes_on,
    an_abandoned_queue_pair_keeps_its_entries_until_it_is_gone,
    a_tokio_listener_goes_on
);

/// Connects twice, and returns the server's commands for the second. The server keeps both.
fn hold_commands(shim: &Shim, site: &Site, server: SocketAddr) -> String {
    let live = Channel::connect(server, &site.config).unwrap();
    live.set_recv_timeout(Some(PATIENCE));
    let (live, client, (seen, commands)) =
        (Mutex::new(live), thread::current().id(), mpsc::channel());
    shim.before(move |call| {
        let name = call.name.replace("mlx5dv_", "").replace("ibv_", "");
        let is_command = !name.starts_with("rdma_") && name != "query_device";
        if thread::current().id() != client && is_command {
            let live = live.lock().unwrap();
            let echoed = live.send(b"ping").and_then(|()| live.recv().map(drop)).is_ok();
            _ = seen.send(if echoed { name } else { format!("STALLED:{name}") });
        }
    });
    let _newcomer = Channel::connect(server, &site.config).unwrap();
    // That drops the live channel too.
    shim.before(|_| {});
    Vec::from_iter(commands.try_iter().collect::<BTreeSet<_>>()).join(" ")
}

fn a_hub_goes_on(shim: &Shim, site: &Site) {
    let mut hub = Hub::new(&site.config).unwrap();
    let (address, stop) = (hub.listen(site.any_port).unwrap(), hub.waker());
    let server = thread::spawn(move || {
        loop {
            match hub.wait(None).unwrap() {
                Event::Ready(id) => {
                    let channel = hub.get(id).unwrap();
                    while let Ok(Some(_)) = channel.try_recv() {
                        channel.try_send(b"pong").unwrap();
                    }
                }
                Event::Woken => return,
                _ => {}
            }
        }
    });
    let commands = hold_commands(shim, site, address);
    stop.wake();
    server.join().unwrap();
    assert_eq!(commands, "alloc_pd create_qp modify_qp reg_mr_iova2");
}

fn an_abandoned_queue_pair_keeps_its_entries_until_it_is_gone(shim: &Shim, site: &Site) {
    // Only one such channel fits in a completion queue.
    let mut hub = Hub::new(&site.config.clone().receives(20_000)).unwrap();
    let (gate, (arrived, arrivals)) = (Arc::new(Mutex::new(())), mpsc::channel());
    let (closed, turnstile) = (gate.lock().unwrap(), gate.clone());
    shim.before(move |call| {
        // The first of a channel's two registrations is the one that its peer may write.
        if call.name == "ibv_reg_mr_iova2"
            && call.arguments[4] as u32 & sys::IBV_ACCESS_REMOTE_WRITE != 0
        {
            arrived.send(()).unwrap();
            drop(turnstile.lock());
        }
    });
    let mut give_up_one = || {
        // It greets, and then gets no request.
        let listener = Listener::bind(site.any_port, &site.config).unwrap();
        let (id, start) = (hub.connect(listener.local_addr()).unwrap(), Instant::now());
        while arrivals.try_recv().is_err() {
            assert!(hub.wait(Some(MOMENT)).is_err() && start.elapsed() < PATIENCE);
            _ = listener.try_accept();
        }
        hub.remove(id);
        hub.completion_queues()
    };
    assert_eq!([give_up_one(), give_up_one()], [1, 2]);
    drop(closed);
    await_workers();
    let closed = gate.lock().unwrap();
    assert_eq!([give_up_one(), give_up_one()], [2, 2]);
    drop(closed);
    await_workers();
}

fn await_workers() {
    let is_worker = |task: fs::DirEntry| {
        fs::read(task.path().join("comm")).is_ok_and(|name| name == b"immring-set-up\n")
    };
    let start = Instant::now();
    while fs::read_dir("/proc/self/task").unwrap().flatten().any(is_worker) {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(MOMENT);
    }
}

fn a_tokio_listener_goes_on(shim: &Shim, site: &Site) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let bind = async { immring::tokio::Listener::bind(site.any_port, &site.config).unwrap() };
    let listener = runtime.block_on(bind);
    let address = listener.local_addr();
    let server = thread::spawn(move || {
        runtime.block_on(async {
            let live = listener.accept().await.unwrap();
            let newcomer = tokio::spawn(async move { listener.accept().await });
            while let Ok(Some(_)) = live.recv().await {
                live.send(b"pong").await.unwrap();
            }
            newcomer.abort();
        })
    });
    let commands = hold_commands(shim, site, address);
    assert_eq!(commands, "alloc_pd create_cq create_qp modify_qp reg_mr_iova2");
    server.join().unwrap();
}
