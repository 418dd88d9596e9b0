//! What a processor on the NIC has in place of registers.
//!
//! Each call becomes the register write that it stands for, so the model checks it as it does those:
//! an index that is not the doorbell record's breaks a rule.

use crate::queues::{ARM_REGISTER, SEND_REGISTER};
use crate::{Board, FIRST_QUEUE_PAIR};

impl Board<'_> {
    /// Announces a queue pair's send blocks up to `producer`. Unless it has always been rung this
    /// way, [`skip_to`](Self::skip_to) comes first.
    pub fn ring(&mut self, qp: u32, producer: u16) {
        let (config, _) = self.nic.query_qp(qp).expect("a queue pair");
        let rung = &mut self.rung[(qp - FIRST_QUEUE_PAIR) as usize];
        let new = u32::from(producer.wrapping_sub(*rung));
        assert!((1..=config.send_blocks).contains(&new), "rung from {rung} to {producer}");
        let (mut walked, mut word) = (0, [0u8; 8]);
        while walked < new {
            let block = (u32::from(*rung) + walked) % config.send_blocks;
            // SAFETY: the block lies in the send ring.
            word = unsafe { config.send_ring.add(block as usize * 64).cast::<[u8; 8]>().read() };
            walked += u32::from(word[7]).div_ceil(4).max(1);
        }
        assert_eq!(walked, new, "the index lies within a request");
        *rung = producer;
        // SAFETY: the register lies in the doorbell page.
        unsafe { config.uar.add(SEND_REGISTER).cast::<[u8; 8]>().write(word) };
    }

    /// Says how far a register has announced a queue pair's send blocks.
    pub fn skip_to(&mut self, qp: u32, producer: u16) {
        self.rung[(qp - FIRST_QUEUE_PAIR) as usize] = producer;
    }

    /// Arms a completion queue.
    pub fn arm(&mut self, cq: u32, consumer: u32, sequence: u8) {
        let config = self.nic.query_cq(cq).expect("a completion queue");
        let words = [u32::from(sequence) << 28 | consumer, cq].map(u32::to_be_bytes);
        // SAFETY: the register lies in the doorbell page.
        unsafe { config.uar.add(ARM_REGISTER).cast::<[[u8; 4]; 2]>().write(words) };
    }
}
