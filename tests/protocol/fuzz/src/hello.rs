//! Any first message. The handshake ends, and a link that results keeps to both ends' sizes.

use arbitrary::{Result, Unstructured};
use immring_core::{Role, Service};

use crate::rig::Rig;

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let mut rig = Rig::arbitrary(input)?;
    rig.params.service =
        *input.choose(&[Service::Messages, Service::LatestWriter, Service::LatestReader])?;
    let mut setup = rig.setup(*input.choose(&[Role::Acceptor, Role::Connector])?);
    assert_eq!(setup.poll(), Ok(false));
    setup.nudge();

    // The input is laid over a valid HELLO, so that zeros reach every check.
    let valid = rig.peer_hello(false).into_iter().chain(std::iter::repeat(0));
    let hello: Vec<u8> = input.bytes(input.len())?.iter().zip(valid).map(|(a, b)| a ^ b).collect();
    rig.deliver_send(&hello);
    _ = setup.poll();
    rig.finish_requests(u32::MAX);
    let verdict = setup.poll();
    let link = setup.finish();
    if verdict.is_err() {
        assert!(link.try_send(&[]).is_err_and(|error| error.is_fatal()));
        assert!(link.try_recv().is_err_and(|error| error.is_fatal()));
        return Ok(());
    }

    assert_eq!(verdict, Ok(true), "the handshake hangs");
    assert!(hello.starts_with(b"immring\0") && hello[8] <= 1 && hello[9] >= 1);
    let field = |at: usize| u32::from_be_bytes(hello[at..at + 4].try_into().unwrap());
    assert_eq!(link.ring_size(), field(28).min(rig.params.ring_size) as usize);
    assert_eq!(link.max_message(), field(32).min(rig.params.max_message) as usize);
    assert_eq!(link.try_send(&vec![0; link.max_message()]), Ok(()));
    Ok(())
}
