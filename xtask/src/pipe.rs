//! Runs `immring pipe`, and checks every byte that comes out of it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use immring_guest::tool;

use crate::cargo;
use crate::devices::RdmaDevice;

const DEFAULT_FILE: &str = "Cargo.lock";
/// The default file is repeated to this length, or the rate would be that of starting up.
const DEFAULT_BYTES: usize = 16 << 20;

/// Feeds `source` to all the ends at once, and expects the same from each.
pub(crate) fn check(ends: Vec<End>, source: &Source) -> Result<()> {
    thread::scope(|scope| {
        let checks: Vec<_> =
            ends.into_iter().map(|end| scope.spawn(|| end.check(source))).collect();
        checks.into_iter().try_for_each(|check| check.join().expect("checking does not panic"))
    })
}

/// What the connecting end of an `immring perf --json` prints.
pub(crate) fn report(mut ends: Vec<End>) -> Result<serde_json::Value> {
    let json = io::read_to_string(ends[1].0.stdout.take().expect("stdout is piped"))?;
    for End(end) in ends.iter_mut().rev() {
        ensure!(end.wait()?.success(), "`immring perf` failed");
    }
    Ok(serde_json::from_str(&json)?)
}

pub(crate) fn address_of(device: &str) -> Result<IpAddr> {
    RdmaDevice::named(device)?.address()?.with_context(|| format!("{device} has no IP address"))
}

/// Starts a listening `immring` and a connecting one.
pub(crate) fn connect([mut listen, mut dial]: [Command; 2], ip: IpAddr) -> Result<Vec<End>> {
    let free_port = TcpListener::bind((ip, 0))?.local_addr()?.port();
    let address = SocketAddr::new(ip, free_port).to_string();
    let mut listener = End::start(listen.args(["--listen", &address]).stderr(Stdio::piped()))?;
    let mut stderr = BufReader::new(listener.0.stderr.take().expect("stderr is piped"));
    let mut line = String::new();
    while !line.starts_with("listening on") {
        eprint!("{}", std::mem::take(&mut line));
        ensure!(stderr.read_line(&mut line)? > 0, "the listener did not start");
    }
    thread::spawn(move || io::copy(&mut stderr, &mut io::stderr()));
    Ok(vec![listener, End::start(dial.arg(&address))?])
}

/// A running `immring`, killed if dropped early.
pub(crate) struct End(Child);

impl End {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        child.map(Self).with_context(|| format!("cannot run `{}`", tool::show(command)))
    }

    /// Feeds it `source`, and expects the same back.
    fn check(mut self, source: &Source) -> Result<()> {
        let mut stdin = self.0.stdin.take().expect("stdin is piped");
        let mut input = source.open()?;
        // A failed copy shows as a short stream.
        thread::spawn(move || io::copy(&mut input, &mut stdin));
        let received = compare(self.0.stdout.take().expect("stdout is piped"), source.open()?)?;
        let status = self.0.wait()?;
        ensure!(status.success(), "`immring pipe` failed ({status})");
        ensure!(received == source.len, "only {received} of {} bytes arrived", source.len);
        Ok(())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Checks that `actual` is a prefix of `expected`, and returns its length.
fn compare(mut actual: impl Read, mut expected: impl Read) -> Result<u64> {
    let (mut got, mut want) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut offset = 0;
    while let len @ 1.. = actual.read(&mut got)? {
        expected.read_exact(&mut want[..len]).context("more bytes arrived than were sent")?;
        if got[..len] != want[..len] {
            let same = got.iter().zip(&want).take_while(|(got, want)| got == want).count();
            bail!("byte {} arrived changed", offset + same as u64);
        }
        offset += len as u64;
    }
    Ok(offset)
}

pub(crate) struct Source {
    pub(crate) name: String,
    path: PathBuf,
    copies: usize,
    pub(crate) len: u64,
}

impl Source {
    pub(crate) fn new(file: Option<PathBuf>) -> Result<Self> {
        let path = file.clone().unwrap_or_else(|| cargo::root().join(DEFAULT_FILE));
        let shown = path.display();
        let metadata = fs::metadata(&path).with_context(|| format!("cannot read {shown}"))?;
        ensure!(metadata.is_file(), "{shown} is not a regular file, so cannot be read twice");
        let (name, copies) = match file {
            Some(_) => (shown.to_string(), 1),
            None => {
                let copies = DEFAULT_BYTES.div_ceil(metadata.len() as usize);
                (format!("{copies} copies of {DEFAULT_FILE}"), copies)
            }
        };
        Ok(Self { name, path, copies, len: metadata.len() * copies as u64 })
    }

    pub(crate) fn cut_to(self, len: u64) -> Self {
        Self { copies: len.div_ceil(self.len / self.copies as u64) as usize, len, ..self }
    }

    fn open(&self) -> Result<impl Read + Send + use<>> {
        let unreadable = || format!("cannot read {}", self.path.display());
        let whole: Box<dyn Read + Send> = match self.copies {
            1 => Box::new(File::open(&self.path).with_context(unreadable)?),
            n => {
                Box::new(io::Cursor::new(fs::read(&self.path).with_context(unreadable)?.repeat(n)))
            }
        };
        Ok(whole.take(self.len))
    }
}
