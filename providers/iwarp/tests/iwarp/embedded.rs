//! `embedded-io` on both sides of a link: a wire below it, and a stream of bytes above.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;

use embedded_io::{BufRead, Error as _, ErrorKind, ErrorType, Read, ReadReady, Write, WriteReady};
use immring_core::provider::Access;
use immring_core::{Error, Link, Memory, Params, Region, Role, Setup, Stream};
use immring_iwarp::{
    Connection, Device, EmbeddedIo, Failure, Io, IwarpCompletionQueue, IwarpQueuePair, KeySlot,
    KeyTable, Options, Slot, Span, open,
};

use crate::rig::Pipe;

const LONGEST: usize = 1024;

/// It panics where a real one would block.
struct Wire {
    input: Rc<RefCell<Pipe>>,
    output: Rc<RefCell<Pipe>>,
    /// The most that one call moves.
    step: usize,
    /// Added to every count.
    lie: usize,
}

impl ErrorType for Wire {
    type Error = ErrorKind;
}

impl ReadReady for Wire {
    fn read_ready(&mut self) -> Result<bool, ErrorKind> {
        let pipe = self.input.borrow();
        Ok(pipe.is_shut || !pipe.bytes.is_empty())
    }
}

impl Read for Wire {
    fn read(&mut self, out: &mut [u8]) -> Result<usize, ErrorKind> {
        assert!(self.read_ready()? && !out.is_empty());
        let len = out.len().min(self.step);
        let read = std::io::Read::read(&mut self.input.borrow_mut().bytes, &mut out[..len]);
        Ok(read.unwrap() + self.lie)
    }
}

impl WriteReady for Wire {
    fn write_ready(&mut self) -> Result<bool, ErrorKind> {
        let pipe = self.output.borrow();
        if pipe.is_shut { Err(ErrorKind::BrokenPipe) } else { Ok(pipe.bytes.len() < pipe.capacity) }
    }
}

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        assert!(self.write_ready()? && !bytes.is_empty());
        let mut pipe = self.output.borrow_mut();
        let len = bytes.len().min(self.step).min(pipe.capacity - pipe.bytes.len());
        pipe.bytes.extend(&bytes[..len]);
        Ok(len + self.lie)
    }

    fn flush(&mut self) -> Result<(), ErrorKind> {
        panic!("a flush blocks");
    }
}

struct Nic {
    connection: RefCell<Connection<[Slot; 8]>>,
    keys: RefCell<KeyTable<[KeySlot; 2]>>,
    wire: RefCell<EmbeddedIo<Wire, Vec<u8>>>,
    memory: [Vec<Cell<u64>>; 2],
}

// SAFETY: it always lends the same connection, and calls nothing else.
unsafe impl Device for Nic {
    type Slots = [Slot; 8];

    fn with<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>) -> R) -> R {
        call(&mut self.connection.borrow_mut())
    }

    fn with_io<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>, Io<'_>) -> R) -> R {
        let (mut wire, keys) = (self.wire.borrow_mut(), self.keys.borrow());
        let mut scratch = MaybeUninit::<[u8; 1024]>::uninit();
        self.with(|connection| call(connection, Io::new(&mut *wire, &*keys, &mut scratch)))
    }
}

type NicLink<'a> = Link<IwarpQueuePair<&'a Nic>, IwarpCompletionQueue<&'a Nic>>;

fn nics(step: usize, capacity: usize, crc: bool) -> [(Role, Nic); 2] {
    let [there, back] = [capacity; 2].map(Pipe::new);
    let ends = [(Role::Connector, back.clone(), there.clone()), (Role::Acceptor, there, back)];
    ends.map(|(role, input, output)| {
        let mut options = Options::default();
        options.crc = crc;
        let nic = Nic {
            connection: Connection::new(role, [Slot::EMPTY; 8], options).into(),
            keys: KeyTable::new([KeySlot::EMPTY; 2]).into(),
            wire: EmbeddedIo::with_staging(Wire { input, output, step, lie: 0 }, vec![0; 8192])
                .into(),
            memory: [(); 2].map(|()| vec![Cell::new(0); 2048]),
        };
        (role, nic)
    })
}

fn links(nics: &[(Role, Nic); 2]) -> [NicLink<'_>; 2] {
    let mut params = Params::new(4 * LONGEST as u32);
    params.readable_ring = true;
    let mut setups = nics.each_ref().map(|(role, nic)| {
        let [exposed, private] = nic.memory.each_ref().map(|words| {
            let (start, len) = (NonNull::from(&words[..]).cast::<u8>(), size_of_val(&words[..]));
            // SAFETY: the memory is cells, and lasts as long as the keys.
            let key = unsafe { nic.keys.borrow_mut().register(start.as_ptr(), len, Access::all()) };
            Region { start, len, addr: start.addr().get() as u64, key: key.unwrap() }
        });
        let (queue, completions) = open(nic);
        // SAFETY: the queues are new, and the memory is theirs alone.
        unsafe { Setup::new(queue, completions, Memory { exposed, private }, &params, *role) }
            .unwrap()
    });
    let is_ready = (0..1000).any(|_| {
        nics.iter().for_each(|(_, nic)| _ = nic.with_io(Connection::serve));
        setups.each_mut().map(|setup| setup.poll().unwrap()) == [true; 2]
    });
    assert!(is_ready);
    setups.map(Setup::finish)
}

fn never() -> Result<(), Error> {
    Err(Error::WouldBlock)
}

#[test]
fn bytes_cross_exactly_and_nothing_that_is_ready_waits() {
    let sent: Vec<u8> = (0..10_000u32).flat_map(u32::to_be_bytes).collect();
    for (step, capacity, crc) in [(usize::MAX, 1 << 20, false), (7, 100, false), (300, 1000, true)]
    {
        let nics = nics(step, capacity, crc);
        let [near, far] = links(&nics);
        let mut writer = Stream::new(&near, [0], || panic!("a ready write waited"));
        let mut reader = Stream::new(&far, [0; 100], || panic!("a ready read waited"));
        let (mut rest, mut received, mut refusals) = (&sent[..], Vec::<u8>::new(), 0);
        for turn in 0..100_000 {
            if !writer.write_ready().unwrap() {
                refusals += 1;
            } else if !rest.is_empty() {
                rest =
                    &rest[writer.write(&rest[..rest.len().min(1 + turn * 331 % 3000)]).unwrap()..];
            }
            if received.len() == sent.len() {
                break;
            } else if !reader.read_ready().unwrap() {
            } else if turn % 3 == 0 {
                let part = reader.fill_buf().unwrap();
                let len = part.len().div_ceil(2);
                received.extend(&part[..len]);
                reader.consume(len);
            } else {
                let mut out = vec![0; 1 + turn * 97 % 400];
                let len = reader.read(&mut out).unwrap();
                received.extend(&out[..len]);
            }
        }
        assert!(received == sent && refusals > 0, "{} bytes, {refusals} refusals", received.len());
    }
}

#[test]
fn a_call_waits_until_it_can_go_on_and_a_timeout_loses_nothing() {
    let nics = nics(usize::MAX, 1 << 20, false);
    let [near, far] = links(&nics);
    let mut reader = Stream::new(&far, [0; 4], never);
    near.try_send(b"").unwrap();
    assert_eq!((reader.read_ready(), reader.read(&mut [])), (Ok(false), Ok(0)));
    assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);

    // Three rings' worth can be written only if the waits let the reader run.
    let (mut waits, mut received) = (0, 0);
    let mut writer = Stream::new(&near, [0], || {
        waits += 1;
        assert!(waits < 1000);
        while received < 12 * LONGEST
            && let Ok(len) = reader.read(&mut [0; LONGEST])
        {
            received += len;
        }
        far.poll()
    });
    writer.write_all(&[1; 12 * LONGEST]).unwrap();
    writer.write_all(b"the end").and_then(|()| writer.flush()).unwrap();
    writer.shutdown().unwrap();
    assert_eq!(writer.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(received, 12 * LONGEST);

    assert_eq!(reader.fill_buf(), Ok(&b"the "[..]));
    reader.consume(usize::MAX);
    assert_eq!(reader.fill_buf(), Ok(&b"end"[..]));
    assert_eq!(reader.close(), Err(Error::Unread));
    reader.consume(3);
    assert_eq!((reader.read_ready(), reader.read(&mut [0])), (Ok(true), Ok(0)));
    let mut writer = Stream::new(&near, [0], never);
    assert!((0..10).any(|_| [reader.close(), writer.close()] == [Ok(()); 2]));
}

#[test]
fn a_wire_that_ends_or_fails_ends_the_link_behind_what_it_delivered() {
    for fails_to_write in [false, true] {
        let nics = nics(usize::MAX, 1 << 20, false);
        let ([near, far], nic) = (links(&nics), &nics[1].1);
        near.try_send(b"last").unwrap();
        let mut wire = nic.wire.borrow_mut();
        let Wire { input, output, .. } = wire.get_mut();
        (if fails_to_write { output } else { input }).borrow_mut().is_shut = true;
        drop(wire);
        _ = far.try_send(b"unheard");

        let mut waits = 0..3;
        let mut reader = Stream::new(&far, [0; 8], || waits.next().map_or_else(never, |_| Ok(())));
        assert_eq!(reader.fill_buf(), Ok(&b"last"[..]));
        reader.consume(4);
        assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(nic.with(|connection| connection.failure()), Some(Failure::Closed));
        assert_eq!(nic.wire.borrow().error(), fails_to_write.then_some(&ErrorKind::BrokenPipe));
    }
}

#[test]
fn a_wire_that_overstates_its_counts_stays_within_the_spans() {
    let pipe = Pipe::new(100);
    let wire = Wire { input: pipe.clone(), output: pipe, step: usize::MAX, lie: 1000 };
    let (mut wire, mut memory) = (EmbeddedIo::new(wire), *b"abcd....");
    let start = memory.as_mut_ptr();
    let [from, into] = [0, 4].map(|at| [Span { start: start.wrapping_add(at), len: 3 }]);
    // SAFETY: both spans lie in `memory`.
    let counts = unsafe {
        use immring_iwarp::Stream;
        (wire.write(&from), wire.read(&into))
    };
    assert_eq!((counts, &memory), ((Ok(3), Ok(3)), b"abcdabc."));
}
