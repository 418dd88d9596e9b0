//! Our half of the script in `peer.c`.

use immring_core::provider::{Capabilities, Event, Imm, QueuePair};
use immring_verbs::Driver;

use crate::Device;
use crate::end::{End, INBOX, Role, TARGET};

const SIZES: [usize; 8] = [0, 1, 33, 80, 81, 4095, 4096, 100_003];

/// The numbers that stand for the peer's raw bytes, and how it prints those bytes.
const IMMEDIATES: [(u32, &str); 2] = [(0x0102_0304, "01 02 03 04"), (0x89ab_cdef, "89 ab cd ef")];

#[derive(Clone, Copy)]
enum Salt {
    OurWrite,
    OurSend,
    TheirWrite,
    TheirSend,
}

fn pattern(len: usize, salt: Salt) -> Vec<u8> {
    (0..len).map(|at| ((at + len + 50 * salt as usize) % 251) as u8).collect()
}

/// Runs the whole script, passing our end through `interlude` before each size. Returns what the
/// peer printed.
pub(crate) fn run<D: Driver>(
    device: Device,
    role: Role,
    mut interlude: impl FnMut(End<D>) -> End<D>,
) -> String {
    let (mut end, mut peer) = End::<D>::open(device, role);
    for len in SIZES {
        end = interlude(end);
        let give = |end: &mut End<D>| {
            end.write(&pattern(len, Salt::OurWrite), None);
            end.send(&pattern(len, Salt::OurSend));
        };
        end.in_turn(give, |end| {
            assert_eq!(end.receive().completion.event, Event::Received(len as u32));
            assert!(end.bytes(TARGET, len) == pattern(len, Salt::TheirWrite), "WRITE of {len}");
            assert!(end.bytes(INBOX, len) == pattern(len, Salt::TheirSend), "SEND of {len}");
        });
    }
    let has_immediates = end.qp.limits().capabilities.contains(Capabilities::IMMEDIATE);
    if has_immediates {
        for (len, (value, _)) in [0, 5000].into_iter().zip(IMMEDIATES) {
            let imm = Imm::new(value);
            let give = |end: &mut End<D>| end.write(&pattern(len, Salt::OurWrite), Some(imm));
            end.in_turn(give, |end| {
                assert_eq!(end.receive().completion.event, Event::Immediate(imm));
                assert!(end.bytes(TARGET, len) == pattern(len, Salt::TheirWrite), "WRITE of {len}");
            });
        }
    }
    let [of_write, of_send] = IMMEDIATES.map(|(value, _)| has_immediates.then(|| Imm::new(value)));
    for len in SIZES {
        let give = |end: &mut End<D>| {
            end.gather(&pattern(len, Salt::OurWrite), true, of_write);
            end.gather(&pattern(len, Salt::OurSend), false, of_send);
        };
        end.in_turn(give, |end| {
            let write = of_write.map(|imm| (Event::Immediate(imm), of_write));
            for (event, imm) in write.into_iter().chain([(Event::Received(len as u32), of_send)]) {
                let report = end.receive();
                let facts = (report.completion.event, report.imm, report.len);
                assert_eq!(facts, (event, imm, Some(len as u32)));
            }
            assert!(end.bytes(TARGET, len) == pattern(len, Salt::TheirWrite), "WRITE of {len}");
            assert!(end.bytes(INBOX, len) == pattern(len, Salt::TheirSend), "SEND of {len}");
        });
    }
    end.drain();
    peer.finish()
}

fn printed_for_data() -> String {
    SIZES.map(|len| format!("data {len}\n")).concat()
}

pub(crate) fn printed_on_siw() -> String {
    printed_for_data() + &SIZES.map(|len| format!("gathered send {len}\n")).concat()
}

pub(crate) fn printed_on_rxe() -> String {
    let [(_, write), (_, send)] = IMMEDIATES;
    let lists =
        |len| format!("gathered write {len} with {write}\ngathered send {len} with {send}\n");
    let immediates = IMMEDIATES.map(|(_, raw)| format!("immediate {raw}\n"));
    printed_for_data() + &immediates.concat() + &SIZES.map(lists).concat()
}

mod in_guest {
    use std::convert::identity;

    use immring_rxe::Rxe;
    use immring_siw::Siw;

    use super::{End, Role, printed_on_rxe, printed_on_siw, run};
    use crate::{RXE, SIW, alone};

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn rxe_exchanges_sends_and_writes_with_no_immediate_in_the_wrong_byte_order() {
        let _turn = alone();
        for role in [Role::Connecting, Role::Accepting] {
            assert_eq!(run::<Rxe>(RXE, role, identity), printed_on_rxe());
        }
    }

    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn siw_exchanges_sends_and_writes() {
        let _turn = alone();
        for role in [Role::Connecting, Role::Accepting] {
            assert_eq!(run::<Siw>(SIW, role, identity), printed_on_siw());
        }
    }

    /// Takes an end's queues apart, and builds new ones from their descriptions.
    macro_rules! hand_over {
        ($provider:ident) => {
            |mut end: End<_>| {
                let (qp, doorbell) = $provider::QueuePair::into_parts(end.qp);
                let (cq, owner) = $provider::CompletionQueue::into_parts(end.cq);
                // SAFETY: the parts of live queues, whose former owners are gone.
                unsafe {
                    end.qp = $provider::QueuePair::new(qp, doorbell).unwrap();
                    end.cq = $provider::CompletionQueue::new(cq, owner).unwrap();
                }
                end
            }
        };
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn connected_queues_carry_on_from_their_descriptions() {
        let _turn = alone();
        assert_eq!(run::<Rxe>(RXE, Role::Accepting, hand_over!(immring_rxe)), printed_on_rxe());
        assert_eq!(run::<Siw>(SIW, Role::Accepting, hand_over!(immring_siw)), printed_on_siw());
    }
}
