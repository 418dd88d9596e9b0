//! The traits of `embedded-io`, so that code which firmware shares runs on a host too.

use std::io;

use embedded_io::{BufRead, ErrorType, Read, ReadReady, Write, WriteReady};

use super::Stream;
use crate::Interest;
use crate::connection::{Call, Obstacle};

impl ErrorType for Stream {
    type Error = io::Error;
}

impl Read for Stream {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        io::Read::read(self, out)
    }
}

impl BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        io::BufRead::fill_buf(self)
    }

    fn consume(&mut self, count: usize) {
        self.rest.consume(count);
    }
}

impl ReadReady for Stream {
    fn read_ready(&mut self) -> io::Result<bool> {
        // An empty message makes the channel readable, and not the stream.
        while self.rest.is_empty() {
            match self.channel.try_recv() {
                Ok(Some(message)) => _ = self.rest.take(&message, &mut []),
                Ok(None) => break,
                Err(error) if error.would_block() => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(true)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match io::Write::write(self, bytes)? {
            0 if !bytes.is_empty() => Err(io::ErrorKind::WriteZero.into()),
            count => Ok(count),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::Write::flush(self)
    }
}

impl WriteReady for Stream {
    fn write_ready(&mut self) -> io::Result<bool> {
        let connection = &self.channel.connection;
        connection.await_room(connection.max_message());
        let is_ready = || !connection.ready(Interest::WRITABLE).is_empty();
        match connection.once(Call::Wait, || is_ready().then_some(()).ok_or(Obstacle::WouldBlock)) {
            Err(error) if error.would_block() => Ok(false),
            ready => Ok(ready.map(|()| true)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Channel, Config};

    #[test]
    fn a_stream_that_is_ready_does_not_wait() {
        let (a, b) = Channel::pair(&Config::new().ring_size(4096)).unwrap();
        a.set_send_timeout(Some(Duration::ZERO));
        b.set_recv_timeout(Some(Duration::ZERO));
        let (mut writer, mut reader) = (Stream::new(a), Stream::new(b));
        writer.channel().send(b"").unwrap();
        assert!(!reader.read_ready().unwrap());

        let mut written = 0;
        while writer.write_ready().unwrap() {
            written += writer.write(&[7; 2000]).unwrap();
        }
        assert_eq!(written, 3 * 1024);
        assert_eq!(reader.fill_buf().unwrap(), [7; 1024]);
        reader.consume(1000);
        written -= 1000;
        while reader.read_ready().unwrap() {
            written -= reader.read(&mut [0; 500]).unwrap();
        }
        assert!(written == 0 && writer.write_ready().unwrap());

        writer.channel().try_shutdown().unwrap();
        assert!(reader.read_ready().unwrap());
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    }
}
