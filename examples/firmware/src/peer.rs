//! The other end of an echo: sends messages of every length, and checks each byte that comes back.

use core::task::Poll;

use immring_core::{Error, Notify};
use immring_mlx5::Mlx5Link;
use immring_mlx5_board::{Software, params};

pub const LONGEST: usize = params(Notify::Imm).max_message as usize;

pub struct Peer {
    link: Mlx5Link<Software>,
    /// Makes its bytes differ from other peers'.
    seed: usize,
    /// How many messages it sends in all, for now.
    pub quota: usize,
    /// Whether it closes after those.
    pub closes: bool,
    sent: usize,
    pub checked: usize,
}

impl Peer {
    pub fn new(link: Mlx5Link<Software>, seed: usize) -> Self {
        Self { link, seed, quota: 0, closes: false, sent: 0, checked: 0 }
    }

    /// Does all that can be done now. It is ready once the channel has closed.
    pub fn turn(&mut self) -> Result<Poll<()>, Error> {
        match [self.send(), self.check()] {
            [Err(error), _] | [_, Err(error)] if error != Error::WouldBlock => Err(error),
            [Ok(()), Ok(())] => Ok(Poll::Ready(())),
            _ => Ok(Poll::Pending),
        }
    }

    fn send(&mut self) -> Result<(), Error> {
        while self.sent < self.quota {
            self.link.try_send(self.message(self.sent, &mut [0; LONGEST]))?;
            self.sent += 1;
        }
        if self.closes { self.link.shutdown() } else { Err(Error::WouldBlock) }
    }

    fn check(&mut self) -> Result<(), Error> {
        while let Some(echo) = self.link.try_recv()? {
            let (mut expected, mut got) = ([0; LONGEST], [0; LONGEST]);
            let len = echo.copy_to(0, &mut got);
            let same = got[..len] == *self.message(self.checked, &mut expected);
            defmt::assert!(same, "echo {} differs", self.checked);
            self.checked += 1;
        }
        self.link.try_close()
    }

    fn message<'a>(&self, index: usize, buffer: &'a mut [u8; LONGEST]) -> &'a [u8] {
        let message = &mut buffer[..index * 37 % (LONGEST + 1)];
        for (at, byte) in message.iter_mut().enumerate() {
            *byte = (self.seed + index * 131 + at * 7 + at / 256) as u8;
        }
        message
    }
}
