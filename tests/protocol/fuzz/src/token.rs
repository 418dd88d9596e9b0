//! Any bytes as a token, and any transfer on it. What is posted stays within the stated grant.

use arbitrary::{Result, Unstructured};
use immring_core::Params;
use immring_core::provider::Atomic;
use immring_core::transfer::{Operation, Token, Transfer, Transfers};

use crate::rig::{ABLE, Rig, TRANSFER_KEY};

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let operations =
        [(Operation::Write, 2), (Operation::Read, 4), (Operation::Atomic(Atomic::FetchAdd(1)), 8)];
    let (operation, right) = *input.choose(&operations)?;
    let (offset, len) = input.arbitrary()?;
    let bytes = input.bytes(input.len())?;
    let Ok(token) = Token::from_bytes(bytes) else { return Ok(()) };
    assert_eq!(Token::from_bytes(&token.to_bytes()), Ok(token));

    let field = |at: usize| u128::from(u64::from_be_bytes(bytes[at..at + 8].try_into().unwrap()));
    let (start, size) = (field(8), field(16));
    let rig = Rig::new(Params::new(256), ABLE);
    let link = rig.link(false).with_transfers(Transfers::default());
    let transfer =
        Transfer { operation, local_addr: 0, local_key: TRANSFER_KEY, len, token, offset };
    // SAFETY: the rig's device never touches memory under this key.
    let started = unsafe { link.try_start(&transfer, None) }.is_ok();

    let mut next = start + u128::from(offset);
    let is_word = len == 8 && next.is_multiple_of(8);
    let inside = next + u128::from(len) <= start + size;
    assert_eq!(started, bytes[1] & right != 0 && inside && (right != 8 || is_word));
    for (remote, len) in rig.take_remote_spans() {
        assert_eq!((remote.addr.into(), &remote.key.to_be_bytes()[..]), (next, &bytes[4..8]));
        next += u128::from(len);
        assert!(started && next <= start + size);
    }
    Ok(())
}
