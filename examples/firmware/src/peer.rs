//! The other end: sends messages of every length, and checks each byte that comes back.

use core::task::Poll;

use defmt::info;
use immring_core::{Error, Notify};
use immring_mlx5::Mlx5Link;
use immring_mlx5_board::{Software, params};

const LONGEST: usize = params(Notify::Imm).max_message as usize;
/// Each length from zero to the longest, twice.
const MESSAGES: usize = 2 * (LONGEST + 1);

pub struct Peer {
    link: Mlx5Link<Software>,
    sent: usize,
    checked: usize,
}

impl Peer {
    pub fn new(link: Mlx5Link<Software>) -> Self {
        Self { link, sent: 0, checked: 0 }
    }

    /// Does all that can be done now. It is ready once the channel has closed.
    pub fn turn(&mut self) -> Result<Poll<()>, Error> {
        match [self.send(), self.check()] {
            [Err(error), _] | [_, Err(error)] if error != Error::WouldBlock => Err(error),
            [Ok(()), Ok(())] => {
                info!("peer: closed after checking {} of {} echoes", self.checked, self.sent);
                Ok(Poll::Ready(()))
            }
            _ => Ok(Poll::Pending),
        }
    }

    fn send(&mut self) -> Result<(), Error> {
        while self.sent < MESSAGES {
            self.link.try_send(message(self.sent, &mut [0; LONGEST]))?;
            self.sent += 1;
        }
        self.link.shutdown()
    }

    fn check(&mut self) -> Result<(), Error> {
        while let Some(echo) = self.link.try_recv()? {
            let (mut expected, mut got) = ([0; LONGEST], [0; LONGEST]);
            let len = echo.copy_to(0, &mut got);
            let same = got[..len] == *message(self.checked, &mut expected);
            defmt::assert!(same, "echo {} differs", self.checked);
            self.checked += 1;
        }
        self.link.try_close()
    }
}

fn message(index: usize, buffer: &mut [u8; LONGEST]) -> &[u8] {
    let message = &mut buffer[..index * 37 % (LONGEST + 1)];
    for (at, byte) in message.iter_mut().enumerate() {
        *byte = (index * 131 + at * 7 + at / 256) as u8;
    }
    message
}
