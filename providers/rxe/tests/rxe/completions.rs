use immring_core::provider::{Completion, CompletionQueue as _, Event, Fault, Imm, Status, Ticket};
use immring_rxe::{CompletionQueue, CompletionQueueDescription};

use crate::kernel::{CONSUMER, Calls, Memory, PRODUCER, entry};

fn open<'a>(memory: &'a Memory, polled: u32, calls: &'a Calls) -> CompletionQueue<&'a Calls> {
    let description = CompletionQueueDescription { ring: memory.ring(), polled };
    // SAFETY: the result cannot outlive `memory`.
    unsafe { CompletionQueue::new(description, calls) }.unwrap()
}

fn complete(memory: &Memory, id: u64, status: u32, opcode: u32) {
    let mut bytes = entry(48, &[(8, status), (12, opcode), (20, 300), (28, 17)], &[(0, id)]);
    bytes[24..28].copy_from_slice(&[1, 2, 3, 4]);
    let producer = memory.word(PRODUCER);
    memory.set(memory.slot(producer), &bytes);
    memory.set(PRODUCER, &((producer + 1) % 4).to_ne_bytes());
}

fn decode(status: u32, opcode: u32) -> Event {
    let (memory, calls) = (Memory::new(4, 64, 0), Calls::default());
    complete(&memory, 9, status, opcode);
    open(&memory, 0, &calls).poll().unwrap().event
}

#[test]
fn successes_are_told_apart() {
    for opcode in 0..=4 {
        assert_eq!(decode(0, opcode), Event::Finished(Ticket(9)));
    }
    assert_eq!(decode(0, 128), Event::Received(300));
    assert_eq!(decode(0, 129), Event::Immediate(Imm::new(0x0102_0304)));
    assert_eq!(decode(0, 5), Event::Failed(Status::Malformed));
}

#[test]
fn failures_are_named_whatever_the_opcode() {
    for (code, status) in [
        (1, Status::LocalLength),
        (2, Status::LocalOperation),
        (4, Status::LocalProtection),
        (5, Status::Flushed),
        (6, Status::Bind),
        (7, Status::BadResponse),
        (8, Status::LocalAccess),
        (9, Status::RemoteInvalidRequest),
        (10, Status::RemoteAccess),
        (11, Status::RemoteOperation),
        (12, Status::RetriesExhausted),
        (13, Status::ReceiverNotReady),
        (16, Status::RemoteAborted),
        (21, Status::Other(21)),
        (256, Status::Malformed),
    ] {
        assert_eq!([decode(code, 0), decode(code, 129)], [Event::Failed(status); 2]);
    }
}

#[test]
fn entries_come_in_order_across_wraps_and_hand_overs() {
    let mut polled = u32::MAX - 7;
    let (memory, calls) = (Memory::new(4, 64, polled), Calls::default());
    for round in 0..12 {
        let mut cq = open(&memory, polled, &calls);
        let ids = round * 10..round * 10 + round % 4;
        ids.clone().for_each(|id| complete(&memory, id.into(), 0, 1));
        for id in ids {
            assert_eq!(
                cq.poll(),
                Some(Completion { queue: 17, event: Event::Finished(Ticket(id)) })
            );
        }
        assert_eq!(cq.poll(), None);
        assert_eq!(memory.word(CONSUMER), memory.word(PRODUCER));
        polled = cq.into_parts().0.polled;
    }
}

#[test]
fn arming_calls_the_kernel() {
    let (memory, calls) = (Memory::new(4, 64, 0), Calls::default());
    let mut cq = open(&memory, 0, &calls);
    calls.fail_next.set(Some(13));
    assert_eq!((cq.arm(), cq.arm()), (Err(Fault::Arm(13)), Ok(())));
    assert_eq!(calls.count.get(), 2);
}
