//! A transport between the threads of one process. `docs/writing-a-provider.md` goes through it.

mod memory;
mod queues;

use std::collections::BTreeMap;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use immring::transport::{
    AnyCq, AnyQp, DeviceInfo, Endpoint, Listener, Network, Settings, Watcher,
};
use immring::{Error, ErrorKind, Result, Transport};
use immring_core::Params;

use crate::queues::Port;

/// Give this to [`immring::Config::transport`].
pub const IN_PROCESS: Transport = Transport::new(&InProcess);

/// For each address, the requests that wait, and a pipe that holds one byte for each.
static LISTENERS: Mutex<BTreeMap<SocketAddr, (Vec<End>, PipeWriter)>> = Mutex::new(BTreeMap::new());

struct InProcess;

impl Network for InProcess {
    fn name(&self) -> &'static str {
        "in-process"
    }

    fn dial(&self, peer: SocketAddr, _: &Settings) -> Result<Box<dyn Endpoint>> {
        let mut listeners = LISTENERS.lock().unwrap();
        let Some((requests, pipe)) = listeners.get_mut(&peer) else {
            return Err(Error::new(ErrorKind::ConnectionRefused, "no thread listens there"));
        };
        let [ours, theirs] = Port::pair().map(|port| End { port, address: peer });
        pipe.write_all(&[0]).map_err(|cause| Error::os("signal the listener", cause))?;
        requests.push(theirs);
        Ok(Box::new(ours))
    }

    fn listen(&self, mut address: SocketAddr, _: &Settings) -> Result<Box<dyn Listener>> {
        let mut listeners = LISTENERS.lock().unwrap();
        let ports =
            if address.port() == 0 { 1..=u16::MAX } else { address.port()..=address.port() };
        address = ports
            .map(|port| SocketAddr::new(address.ip(), port))
            .find(|address| !listeners.contains_key(address))
            .ok_or_else(|| Error::os("listen", std::io::ErrorKind::AddrInUse))?;
        let (pipe, writer) = std::io::pipe().map_err(|cause| Error::os("make a pipe", cause))?;
        listeners.insert(address, (Vec::new(), writer));
        Ok(Box::new(Listening { address, pipe }))
    }
}

#[derive(Debug)]
struct Listening {
    address: SocketAddr,
    pipe: PipeReader,
}

impl Listener for Listening {
    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Endpoint>>> {
        let mut listeners = LISTENERS.lock().unwrap();
        let Some(end) = listeners.get_mut(&self.address).and_then(|it| it.0.pop()) else {
            return Ok(None);
        };
        self.pipe.read_exact(&mut [0]).map_err(|cause| Error::os("take a request", cause))?;
        Ok(Some(Box::new(end)))
    }
}

impl AsFd for Listening {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let waiting = LISTENERS.lock().unwrap().remove(&self.address);
        waiting.into_iter().flat_map(|it| it.0).for_each(|mut request| request.disconnect());
    }
}

#[derive(Debug)]
struct End {
    port: Port,
    address: SocketAddr,
}

// SAFETY: both queues are views of this end's port, which is new and has a key table of its own.
unsafe impl Endpoint for End {
    fn poll_device(&mut self, watcher: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>> {
        self.port.with(|ours, _| {
            ours.news = Some(watcher.clone());
            Ok(Some(DeviceInfo::new(InProcess.name(), ours.keys.clone())))
        })
    }

    fn create_cq(&mut self, _: u32, watcher: Arc<dyn Watcher>) -> Result<AnyCq> {
        self.port.with(|ours, _| ours.sleeper = Some(watcher));
        Ok(AnyCq::new(self.port.clone()))
    }

    unsafe fn create_qp(&mut self, _: &mut AnyCq, params: &Params) -> Result<AnyQp> {
        self.port.depths = (params.send_depth, params.receives);
        Ok(AnyQp::new(self.port.clone()))
    }

    fn poll_established(&mut self, _: &mut AnyQp) -> Result<bool> {
        self.port.with(|ours, theirs| {
            if !std::mem::replace(&mut ours.ready, true) {
                theirs.news.iter().for_each(|watcher| watcher.wake());
            }
            if theirs.stopped && !theirs.ready {
                return Err(Error::new(ErrorKind::ConnectionRefused, "the other thread gave up"));
            }
            Ok(theirs.ready)
        })
    }

    fn is_over(&mut self) -> bool {
        self.port.with(|_, theirs| theirs.stopped)
    }

    fn disconnect(&mut self) {
        self.port.with(|ours, theirs| {
            ours.stopped = true;
            theirs.news.iter().for_each(|watcher| watcher.wake());
        });
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some((self.address, self.address))
    }
}
