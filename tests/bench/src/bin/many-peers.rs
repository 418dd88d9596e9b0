//! One thread with thousands of channels: what each takes, and what all of them cost when idle.
//!
//! Their other ends are a second process, which echoes.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs, mem};

use anyhow::{Context, Result, bail, ensure};
use immring::{Bootstrap, ChannelId, Config, ErrorKind, Event, Hub, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

const USAGE: &str = "usage: many-peers tcp|model|cm COUNT IP";
const PATIENCE: Duration = Duration::from_secs(120);
/// Enough to go round each ring twice, so that every page has been touched.
const ROUNDS: usize = 9;
const MESSAGE: [u8; 1000] = [0x5a; 1000];
/// With the default peer timeout, a quiet peer is probed once in three ticks.
const PROBE_CYCLE: Duration = Duration::from_millis(3750);

fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [place, count, address] = &args[..] else { bail!(USAGE) };
    let (count, config) = (count.parse()?, Config::for_many_channels().connect_timeout(PATIENCE));
    // The model's NIC is a thread of this process. Otherwise every thread is immring's.
    let (config, clock) = match place.as_str() {
        "tcp" => (config.transport(Transport::TCP), ClockId::ProcessCPUTime),
        "model" => (config.bootstrap(Bootstrap::Tcp).device("mlx5_0"), ClockId::ThreadCPUTime),
        "cm" => (config, ClockId::ProcessCPUTime),
        _ => bail!(USAGE),
    };
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let mut end = End { hub: Hub::new(&config)?, ids: Vec::new(), owed: HashSet::new(), heard: 0 };
    if let Ok(server) = address.parse() {
        return end.echo(server, count);
    }
    let server = end.hub.listen((address.parse::<IpAddr>()?, 0))?;
    let before = Census::take()?;
    let mut client = Command::new(env::current_exe()?);
    let _client = Client(client.args([place, &args[1], &server.to_string()]).spawn()?);
    while end.ids.len() < count {
        end.serve(PATIENCE, false)?;
    }
    (0..ROUNDS).try_for_each(|_| end.round())?;
    let after = Census::take()?;
    end.idle(PROBE_CYCLE)?;
    let cpu_time = || Duration::try_from(clock_gettime(clock));
    let (start, cpu_before) = (Instant::now(), cpu_time()?);
    end.idle(4 * PROBE_CYCLE)?;
    let share = (cpu_time()? - cpu_before).div_duration_f64(start.elapsed());
    end.round()?;

    let each = |field: fn(&Census) -> f64| (field(&after) - field(&before)) / count as f64;
    let (kib, slabs) = (each(|it| it.resident_kib), each(|it| it.slab_kib) / 2.0);
    println!("{kib} {slabs} {} {}", each(|it| it.mappings), 100.0 * share);
    // The model takes long to destroy so many queues.
    mem::forget(end);
    Ok(())
}

struct Client(Child);

impl Drop for Client {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct End {
    hub: Hub,
    ids: Vec<ChannelId>,
    /// The channels that have a message to send.
    owed: HashSet<ChannelId>,
    heard: usize,
}

impl End {
    fn echo(&mut self, server: SocketAddr, count: usize) -> Result<()> {
        loop {
            while self.hub.len() < count.min(self.ids.len() + 64) {
                self.hub.connect(server)?;
            }
            self.serve(PATIENCE, true)?;
        }
    }

    /// One message and its echo, on every channel.
    fn round(&mut self) -> Result<()> {
        self.heard = 0;
        self.owed.extend(&self.ids);
        self.ids.iter().for_each(|&id| self.hub.requeue(id));
        while self.heard < self.ids.len() {
            self.serve(PATIENCE, false)?;
        }
        Ok(())
    }

    fn idle(&mut self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = duration.checked_sub(start.elapsed()) {
            match self.hub.wait(Some(left)) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                event => self.handle(event?, false)?,
            }
        }
        Ok(())
    }

    fn serve(&mut self, timeout: Duration, echoes: bool) -> Result<()> {
        let event = self.hub.wait(Some(timeout))?;
        self.handle(event, echoes).with_context(|| format!("with {} channels", self.ids.len()))
    }

    fn handle(&mut self, event: Event, echoes: bool) -> Result<()> {
        let id = match event {
            Event::Opened(id) => *self.ids.push_mut(id),
            Event::Ready(id) => id,
            Event::ConnectFailed(_, error) | Event::AcceptFailed(error) => bail!(error),
            other => bail!("{other:?}"),
        };
        let channel = self.hub.get(id).context("the channel is open")?;
        while let Some(message) = ready(channel.try_recv())? {
            ensure!(message.context("the peer has closed")?.to_vec() == MESSAGE);
            self.heard += 1;
            self.owed.extend(echoes.then_some(id));
        }
        if self.owed.contains(&id) && ready(channel.try_send(&MESSAGE))?.is_some() {
            self.owed.remove(&id);
        }
        Ok(())
    }
}

fn ready<T>(attempt: immring::Result<T>) -> Result<Option<T>> {
    match attempt {
        Err(error) if error.would_block() => Ok(None),
        result => Ok(Some(result?)),
    }
}

struct Census {
    /// Without shared memory, which is how the model has a NIC's registers.
    resident_kib: f64,
    /// Of the whole machine.
    slab_kib: f64,
    mappings: f64,
}

impl Census {
    fn take() -> Result<Self> {
        let kib = |path, label| -> Result<f64> {
            let text = fs::read_to_string(path)?;
            let field = text.lines().find_map(|line| line.strip_prefix(label)).context(label)?;
            Ok(field.trim_end_matches("kB").trim().parse()?)
        };
        let status = "/proc/self/status";
        Ok(Self {
            resident_kib: kib(status, "RssAnon:")? + kib(status, "RssFile:")?,
            slab_kib: kib("/proc/meminfo", "Slab:")?,
            mappings: fs::read_to_string("/proc/self/maps")?.lines().count() as f64,
        })
    }
}
