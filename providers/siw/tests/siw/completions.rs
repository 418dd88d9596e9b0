use immring_core::provider::{Completion, CompletionQueue as _, Event, Status, Ticket};
use immring_siw::{CompletionQueue, CompletionQueueDescription};

use crate::kernel::{Memory, SLOTS};

fn open(memory: &Memory, polled: u32) -> CompletionQueue<&Memory> {
    let description = CompletionQueueDescription { ring: memory.ring(), polled };
    unsafe { CompletionQueue::new(description, memory) }.unwrap()
}

fn complete(memory: &Memory, position: u32, status: u16, opcode: u8) {
    let at = memory.slot(position);
    assert_eq!(memory.get(at + 8), [0], "the kernel would report an overflow");
    memory.set(at, &u64::from(position).to_ne_bytes());
    memory.set(at + 8, &[1, opcode]);
    memory.set(at + 10, &status.to_ne_bytes());
    memory.set(at + 12, &300u32.to_ne_bytes());
    memory.set(at + 24, &17u64.to_ne_bytes());
}

fn decode(status: u16, opcode: u8) -> Event {
    let memory = Memory::new(32);
    complete(&memory, 9, status, opcode);
    open(&memory, 9).poll().unwrap().event
}

#[test]
fn successes_are_told_apart() {
    for opcode in [0, 1, 3] {
        assert_eq!(decode(0, opcode), Event::Finished(Ticket(9)));
    }
    assert_eq!(decode(0, 8), Event::Received(300));
    assert_eq!(decode(0, 4), Event::Failed(Status::Malformed));
}

#[test]
fn failures_are_named_whatever_the_opcode() {
    for (code, status) in [
        (1, Status::LocalLength),
        (2, Status::LocalProtection),
        (3, Status::LocalOperation),
        (4, Status::Flushed),
        (5, Status::BadResponse),
        (6, Status::LocalAccess),
        (7, Status::RemoteAccess),
        (8, Status::RemoteInvalidRequest),
        (9, Status::Other(9)),
        (256, Status::Malformed),
    ] {
        assert_eq!([decode(code, 0), decode(code, 8)], [Event::Failed(status); 2]);
    }
}

#[test]
fn entries_come_in_order_across_wraps_and_hand_overs() {
    let (memory, mut polled) = (Memory::new(32), u32::MAX - 11);
    for count in 0..=SLOTS {
        let mut cq = open(&memory, polled);
        let positions = (0..count).map(|i| polled.wrapping_add(i));
        positions.clone().for_each(|position| complete(&memory, position, 0, 0));
        for id in positions {
            assert_eq!(
                cq.poll(),
                Some(Completion { queue: 17, event: Event::Finished(Ticket(id)) })
            );
        }
        assert_eq!(cq.poll(), None);
        polled = cq.into_parts().0.polled;
    }
}

#[test]
fn arming_sets_the_word_after_the_last_entry() {
    let memory = Memory::new(32);
    open(&memory, 5).arm().unwrap();
    assert_eq!(memory.get(SLOTS as usize * 32), 3u32.to_ne_bytes());
}
