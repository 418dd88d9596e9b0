//! SENDs and immediates, each judged twice: by the link, and by the rules of `docs/wire.md`.

use arbitrary::{Result, Unstructured};
use immring_core::{Error, Mode, Notify, Params};

use crate::rig::{ABLE, PEER_RECEIVES, Rig};

const RING: u32 = 512;
const LARGEST_RECORD: u32 = 8 + RING / 4;
const FIN: u8 = 1;
const FIN_ACK: u8 = 2;

/// What the peer may still do.
struct Allowance {
    mode: Mode,
    written: u32,
    credits: u32,
    freed: u32,
    flags: u8,
}

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let mut params = Params::new(RING);
    params.notify = *input.choose(&[Notify::Auto, Notify::Send, Notify::Poll])?;
    // So many that the link has no cause to answer, which would change the allowance.
    params.receives = 64;
    let rig = Rig::new(params, ABLE);
    let link = rig.link(false);
    link.try_send(&[0; 88]).unwrap();
    let mode = link.recv_mode();
    let credits = 1 + u32::from(!mode.is_polled());
    let mut may = Allowance { mode, written: RING, credits, freed: 96, flags: FIN };
    if input.arbitrary()? {
        link.shutdown().unwrap();
        may.credits += 1;
        may.flags |= FIN_ACK;
    }
    assert!(may.credits <= PEER_RECEIVES);

    for _ in 0..16 {
        let answers = link.stats().control_sends;
        let choice = input.int_in_range(0..=2)?;
        let legal = if choice == 0 {
            let value = input.arbitrary()?;
            rig.deliver_immediate(value);
            may.immediate(value)
        } else {
            let bytes = if choice == 1 {
                let len = input.arbitrary::<u8>()?.into();
                input.bytes(len)?.to_vec()
            } else {
                may.near_the_limits(input)?
            };
            rig.deliver_send(&bytes);
            may.send(&bytes)
        };
        _ = link.poll();
        if legal.is_none() {
            assert!(matches!(link.failure(), Some(Error::Protocol(_))), "accepted");
            break;
        }
        assert_eq!(link.failure(), None, "refused");
        may.credits += (link.stats().control_sends - answers) as u32;
    }
    Ok(())
}

impl Allowance {
    /// A control SEND whose amounts are each nothing, all that is allowed, or one unit more.
    /// Random bytes would seldom land on a limit.
    fn near_the_limits(&self, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
        let mut near = |limit: u32, unit| input.choose(&[0, limit, limit + unit]).copied();
        let words =
            [1 << 24 | near(self.credits, 1)?, near(self.freed, 8)?, near(self.written, 8)?];
        Ok(words.map(u32::to_be_bytes).concat())
    }

    fn immediate(&mut self, value: u32) -> Option<()> {
        require(self.mode == Mode::Imm && self.flags & FIN != 0)?;
        self.take((value >> 12) * 8, value >> 5 & 127, (value & 31) * (RING / 32))
    }

    fn send(&mut self, bytes: &[u8]) -> Option<()> {
        let (&[kind, flags, c0, c1, f0, f1, f2, f3], rest) = bytes.split_first_chunk()?;
        let written = match kind {
            1 => u32::from_be_bytes(rest.try_into().ok()?),
            2 if !rest.is_empty() => rest.len() as u32,
            _ => return None,
        };
        require(kind == 1 || RING - self.written + written <= RING + LARGEST_RECORD)?;
        require(written == 0 || (!self.mode.is_polled() && self.flags & FIN != 0))?;
        require(flags & !self.flags == 0)?;
        self.flags &= !flags;
        let (credits, freed) = (u16::from_be_bytes([c0, c1]), u32::from_be_bytes([f0, f1, f2, f3]));
        self.take(written, credits.into(), freed)
    }

    fn take(&mut self, written: u32, credits: u32, freed: u32) -> Option<()> {
        self.written = self.written.checked_sub(written)?;
        self.credits = self.credits.checked_sub(credits)?;
        self.freed = self.freed.checked_sub(freed)?;
        require((written | freed).is_multiple_of(8))
    }
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}
