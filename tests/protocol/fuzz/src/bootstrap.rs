//! Any TCP stream as bootstrap frames. How the stream is cut up changes nothing.

use arbitrary::{Result, Unstructured};
use immring_verbs::Frame;

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let cut = usize::from(input.arbitrary::<u16>()?);
    let mut stream = input.bytes(input.len())?;
    while let Ok(Some((frame, len))) = Frame::parse(stream) {
        assert_eq!(Frame::parse(&stream[..cut % len]), Ok(None));
        assert_eq!(Frame::parse(&stream[..len]), Ok(Some((frame, len))));
        let again = frame.to_bytes();
        assert_eq!(Frame::parse(&again), Ok(Some((frame, again.len()))));
        stream = &stream[len..];
    }
    Ok(())
}
