//! A credit protocol of its own, on a queue pair with no channel: `credits [ADDR [DEVICE]]`.
//!
//! The consumer has a few slots. The producer WRITEs a record into the next, with the record's
//! number as the immediate, and that costs a credit. The consumer SENDs credits back, as the
//! immediate of an empty message. Its first message has the slots' token, and its last a sum.
//!
//! With a device, the two find each other by the TCP bootstrap. iWARP has no immediates.

use std::thread;

use immring::driver::{Completion, Listener, Opening, Payload, Request};
use immring::transfer::{Rights, Token};
use immring::{Bootstrap, Config, ErrorKind};
use immring_examples::{Result, address, join};

const RECORDS: u32 = 1000;
const SLOTS: u32 = 8;
const SLOT_BYTES: usize = 256;
/// Credits go back this many at a time.
const BATCH: u32 = SLOTS / 2;
/// So the consumer never has more messages on their way than this, with its last.
const ANSWERS: usize = (SLOTS / BATCH) as usize + 1;

const HEADER: &[u8] = b"record:";
const TEXT: &[u8] = b"the quick brown fox jumps over the lazy dog";

fn main() -> Result {
    let mut config = Config::new();
    if let Some(device) = std::env::args().nth(2) {
        config = config.device(device).bootstrap(Bootstrap::Tcp);
    }
    let (producer, consumer) = match address() {
        Some(address) => {
            let mut listener = Listener::bind(address, &config)?;
            let address = listener.local_addr();
            let consumer = thread::spawn(move || consume(listener.accept(None)?));
            (Opening::dial(address, &config)?, consumer)
        }
        None => {
            let (producer, consumer) = Opening::pair(Default::default(), &config)?;
            (producer, thread::spawn(move || consume(consumer)))
        }
    };
    produce(producer)?;
    join(consumer)
}

fn produce(mut opening: Opening) -> Result {
    // A receive's tag is where its bytes are.
    let answers = opening.memory(ANSWERS * Token::BYTES, Rights::empty())?;
    let answer = |tag: u64| answers.span(tag as usize..tag as usize + Token::BYTES);
    for tag in (0..ANSWERS).map(|index| (index * Token::BYTES) as u64) {
        opening.post_recv(tag, answer(tag))?;
    }
    let mut queue = opening.establish()?;
    let words = queue.memory(HEADER.len() + TEXT.len(), Rights::empty())?;
    words.copy_from(0, &[HEADER, TEXT].concat());

    let (mut slots, mut credits, mut sent, mut expected) = (None, 0, 0, 0);
    loop {
        let Completion::Received { tag, len, imm } = queue.wait(None)? else { continue };
        let mut bytes = vec![0; len];
        answers.copy_to(tag as usize, &mut bytes);
        queue.post_recv(tag, answer(tag))?;
        let Some(returned) = imm else {
            let sum = u64::from_be_bytes(bytes[..].try_into()?);
            let provider = queue.provider();
            println!(
                "{provider}: {sent} records through {SLOTS} slots, intact: {}",
                sum == expected
            );
            return Ok(());
        };
        let slots = *slots.insert(slots.map_or_else(|| Token::from_bytes(&bytes), Ok)?);
        credits += returned;

        while credits > 0 && sent < RECORDS {
            // The device joins the header and an ending of the text.
            let skip = sent as usize % TEXT.len();
            let body = HEADER.len() + skip..HEADER.len() + TEXT.len();
            let record = [words.span(0..HEADER.len()), words.span(body)];
            let slot = slots.part(slot_of(sent) as u64..)?;
            queue.post(sent.into(), Request::write(Payload::Gather(&record), slot, Some(sent)))?;
            expected = add(add(expected, HEADER), &TEXT[skip..]);
            (credits, sent) = (credits - 1, sent + 1);
        }
    }
}

fn consume(mut opening: Opening) -> Result {
    let slots = opening.memory(SLOTS as usize * SLOT_BYTES, Rights::WRITE)?;
    // Each immediate consumes a receive, and leaves its buffer alone.
    let unused = opening.memory(1, Rights::empty())?;
    (0..SLOTS).try_for_each(|_| opening.post_recv(0, unused.span(0..1)))?;
    let mut queue = opening.establish()?;
    queue.post(0, Request::send(Payload::Inline(&slots.token().to_bytes()), Some(SLOTS)))?;

    let (mut record, mut sum) = ([0; SLOT_BYTES], 0);
    loop {
        let (number, len) = match queue.wait(None) {
            Ok(Completion::Written { imm, len: Some(len), .. }) => (imm, len),
            Ok(_) => continue,
            Err(error) if error.kind() == ErrorKind::Disconnected => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let record = record.get_mut(..len).ok_or("a record is longer than its slot")?;
        slots.copy_to(slot_of(number), record);
        sum = add(sum, record);
        // The receive has to be back before its credit is.
        queue.post_recv(0, unused.span(0..1))?;
        if number == RECORDS - 1 {
            queue.post(0, Request::send(Payload::Inline(&sum.to_be_bytes()), None))?;
        } else if number % BATCH == BATCH - 1 {
            queue.post(0, Request::send(Payload::Inline(&[]), Some(BATCH)))?;
        }
    }
}

fn slot_of(number: u32) -> usize {
    (number % SLOTS) as usize * SLOT_BYTES
}

/// A sum that depends on the order.
fn add(sum: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(sum, |sum, &byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
}
