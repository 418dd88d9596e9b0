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
            assert_eq!(end.receive(), Event::Received(len as u32));
            assert!(end.bytes(TARGET, len) == pattern(len, Salt::TheirWrite), "WRITE of {len}");
            assert!(end.bytes(INBOX, len) == pattern(len, Salt::TheirSend), "SEND of {len}");
        });
    }
    if end.qp.limits().capabilities.contains(Capabilities::IMMEDIATE) {
        for (len, (value, _)) in [0, 5000].into_iter().zip(IMMEDIATES) {
            let imm = Imm::new(value);
            let give = |end: &mut End<D>| end.write(&pattern(len, Salt::OurWrite), Some(imm));
            end.in_turn(give, |end| {
                assert_eq!(end.receive(), Event::Immediate(imm));
                assert!(end.bytes(TARGET, len) == pattern(len, Salt::TheirWrite), "WRITE of {len}");
            });
        }
    }
    end.drain();
    peer.finish()
}

pub(crate) fn printed_on_siw() -> String {
    SIZES.map(|len| format!("data {len}\n")).concat()
}

pub(crate) fn printed_on_rxe() -> String {
    printed_on_siw() + &IMMEDIATES.map(|(_, raw)| format!("immediate {raw}\n")).concat()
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
