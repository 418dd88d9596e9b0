//! Frames on the serial port between the host and the agent.

use std::io::{self, Read, Write};

/// What a frame means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// From the agent, once: the devices are up.
    Ready,
    /// Starts a job. NUL-separated: directory, `NAME=value`s, an empty field, program, arguments.
    Spawn,
    /// Input for a job; empty at its end. The next may follow only after `StdinTaken`.
    Stdin,
    StdinTaken,
    /// One byte: a signal for the job's process group.
    Signal,
    Stdout,
    Stderr,
    /// A job's last frame: its wait status, little-endian.
    Exit,
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::Ready,
        Self::Spawn,
        Self::Stdin,
        Self::StdinTaken,
        Self::Signal,
        Self::Stdout,
        Self::Stderr,
        Self::Exit,
    ];
}

pub(crate) struct Frame {
    pub(crate) kind: Kind,
    pub(crate) job: u32,
    pub(crate) body: Vec<u8>,
}

pub(crate) fn write(mut port: impl Write, kind: Kind, job: u32, body: &[u8]) -> io::Result<()> {
    let len = u32::try_from(body.len()).map_err(io::Error::other)?;
    port.write_all(&[&[kind as u8][..], &job.to_le_bytes(), &len.to_le_bytes(), body].concat())
}

pub(crate) fn read(mut port: impl Read) -> io::Result<Frame> {
    let mut header = [0; 9];
    port.read_exact(&mut header)?;
    let [kind, j0, j1, j2, j3, len @ ..] = header;
    let kind = *Kind::ALL.get(usize::from(kind)).ok_or(io::ErrorKind::InvalidData)?;
    let mut body = vec![0; u32::from_le_bytes(len) as usize];
    port.read_exact(&mut body)?;
    Ok(Frame { kind, job: u32::from_le_bytes([j0, j1, j2, j3]), body })
}
