//! The firmware: scrambles blocks of its peer's memory in place, through two static buffers.
//!
//! Each request is the token of a block. The firmware READs that, scrambles it with the latest key,
//! and WRITEs it back with an empty message behind it. It publishes how many blocks it has done.

use heapless::{Deque, Vec};
use immring_core::Error;
use immring_core::buffers::{Buffer, BufferedLink, Finished};
use immring_core::latest::{Reader, Writer};
use immring_core::transfer::{Operation, Token, Transfers};
use immring_firmware::platform::Core;
use immring_mlx5::{Mlx5CompletionQueue, Mlx5Link, Mlx5QueuePair};

pub const BLOCK: usize = 16 << 10;
pub const BUFFERS: usize = 2;

/// What a buffer is away for.
enum Errand {
    Fetching(Token),
    Returning,
}

pub struct Scrambler {
    pub link: BufferedLink<Mlx5QueuePair<Core>, Mlx5CompletionQueue<Core>, BUFFERS>,
    pub free: Vec<Buffer, BUFFERS>,
    errands: Deque<Errand, BUFFERS>,
    key: (Reader<[u8; 1]>, Mlx5Link<Core>),
    progress: (Writer<[u8; 4]>, Mlx5Link<Core>),
    done: u32,
    failure: Option<Error>,
}

impl Scrambler {
    /// The links are for the requests, the key and the progress.
    pub fn new([link, key, progress]: [Mlx5Link<Core>; 3], buffers: [Buffer; BUFFERS]) -> Self {
        Self {
            link: BufferedLink::new(link, Transfers::default()),
            free: buffers.into(),
            errands: Deque::new(),
            key: (Reader::new([0]), key),
            progress: (Writer::new([0; 4]), progress),
            done: 0,
            failure: None,
        }
    }

    /// Does all that can be done now. It fails only once it has every buffer back.
    pub fn turn(&mut self) -> Result<(), Error> {
        for result in [
            self.key.0.try_refresh(&self.key.1).map(drop),
            self.finish_transfers(),
            self.take_requests(),
            self.progress.0.try_flush(&self.progress.1),
        ] {
            if let Some(error) = result.err().filter(|&error| error != Error::WouldBlock) {
                self.failure.get_or_insert(self.link.failure().unwrap_or(error));
                self.link.fail(error);
            }
        }
        self.failure.filter(|_| self.errands.is_empty()).map_or(Ok(()), Err)
    }

    fn take_requests(&mut self) -> Result<(), Error> {
        while !self.free.is_empty() {
            let mut bytes = [0; Token::BYTES];
            let request = self.link.try_recv()?.ok_or(Error::Shutdown)?;
            let len = request.copy_to(0, &mut bytes);
            drop(request);
            let token = Token::from_bytes(&bytes[..len]).map_err(Error::Refused)?;
            if let Some(buffer) = self.free.pop() {
                self.start(Errand::Fetching(token), buffer, token)?;
            }
        }
        Ok(())
    }

    /// After a failure, `try_finish` gives `Error::Provider` until the host has stopped the device.
    fn finish_transfers(&mut self) -> Result<(), Error> {
        while let Some(Finished { mut buffer, outcome, .. }) = self.link.try_finish()? {
            if let (Some(Errand::Fetching(token)), Ok(())) = (self.errands.pop_front(), outcome) {
                let key = self.key.0.value().and_then(<[u8]>::first).copied().unwrap_or(0);
                buffer.iter_mut().for_each(|byte| *byte ^= key);
                self.start(Errand::Returning, buffer, token)?;
                continue;
            }
            _ = self.free.push(buffer);
            outcome?;
            self.done += 1;
            self.progress.0.publish(&self.progress.1, &self.done.to_be_bytes())?;
        }
        Ok(())
    }

    /// There are as many places as buffers, so each push finds room.
    fn start(&mut self, errand: Errand, buffer: Buffer, token: Token) -> Result<(), Error> {
        let (operation, note) = match errand {
            Errand::Fetching(_) => (Operation::Read, None),
            Errand::Returning => (Operation::Write, Some(&[][..])),
        };
        if let Err((error, buffer)) = self.link.try_start(operation, buffer, 0..BLOCK, token, note)
        {
            _ = self.free.push(buffer);
            return Err(error);
        }
        _ = self.errands.push_back(errand);
        Ok(())
    }
}
