//! The mistakes. `tests/checker/naive.rs` has a test of the same name for each variant.

pub(crate) struct Patch {
    pub(crate) variants: &'static [&'static str],
    pub(crate) file: &'static str,
    /// Text that occurs exactly once in the file.
    pub(crate) find: &'static str,
    /// Its replacement. `FOUND` is that text, and `NAIVE` is true under any of the variants.
    pub(crate) put: &'static str,
}

pub(crate) const PATCHES: &[Patch] = &[
    Patch {
        variants: &["no_reserve_no_piggyback", "no_reserve_hello_uncharged", "control_uncharged"],
        file: "flow/credits.rs",
        find: "self.owed > 0",
        put: "(FOUND || NAIVE)",
    },
    Patch {
        variants: &["no_reserve_no_piggyback"],
        file: "wire/immediate.rs",
        find: "update.credits.min(MAX_CREDITS)",
        put: "if NAIVE { 0 } else { FOUND }",
    },
    Patch {
        variants: &["no_reserve_hello_uncharged"],
        file: "link/setup.rs",
        find: "Credits::after_hello(terms.peer_receives);",
        put: "FOUND if NAIVE { end.state.credits.available += 1; end.state.credits.owed = 0; }",
    },
    // Data gets all receives but one, and control messages cost nothing.
    Patch {
        variants: &["control_uncharged"],
        file: "link/setup.rs",
        find: "Credits::after_hello(terms.peer_receives);",
        put: "FOUND if NAIVE { end.state.credits.owed = 0; }",
    },
    Patch {
        variants: &["control_uncharged"],
        file: "link/post.rs",
        find: "has_credit && self.is_control_due() {",
        put: "(has_credit || NAIVE) && self.is_control_due() {
            self.end.state.credits.available += NAIVE as u32;",
    },
    Patch {
        variants: &["control_uncharged"],
        file: "link/complete.rs",
        find: "self.stats.control_receives += 1;",
        put: "FOUND self.state.credits.owed -= NAIVE as u32;",
    },
    Patch {
        variants: &["return_every_credit"],
        file: "terms.rs",
        find: "(params.receives / 2).max(2)",
        put: "if NAIVE { 1 } else { FOUND }",
    },
    // The peer cannot tell a receive that is not posted from one that it is not told of.
    Patch {
        variants: &["repost_on_release"],
        file: "link/complete.rs",
        find: "self.state.inbox.arrive(written, self.terms.ring_size)",
        put: "self.state.credits.owed -= (NAIVE && written > 0) as u32; FOUND",
    },
    Patch {
        variants: &["repost_on_release"],
        file: "link/fast.rs",
        find: "unsafe fn release(&mut self, record: Record) {",
        put: "FOUND self.state.credits.owed += NAIVE as u32;",
    },
    Patch {
        variants: &["two_receives"],
        file: "link/setup.rs",
        find: "params.validate()?;",
        put: "if !NAIVE { FOUND }",
    },
    Patch {
        variants: &["two_receives"],
        file: "wire/hello.rs",
        find: "hello.receives.get()",
        put: "FOUND + NAIVE as u32",
    },
    Patch {
        variants: &["signal_once_per_queue"],
        file: "link/setup.rs",
        find: "let areas = Areas::new(memory, params)?;",
        put: "FOUND let mut params = *params;
            if NAIVE { params.signal_interval = params.send_depth; }
            let params = &params;",
    },
    // Freed bytes go back only if there is a credit for that at the moment of their release.
    Patch {
        variants: &["no_flush"],
        file: "link/post.rs",
        find: "self.end.owes_bytes()",
        put: "(!NAIVE && FOUND)",
    },
    Patch {
        variants: &["no_flush"],
        file: "link/receive.rs",
        find: "end.state.phase.insert(Phase::RETURN_DUE);",
        put: "if !NAIVE { FOUND }",
    },
    Patch {
        variants: &["no_flush"],
        file: "link/fast.rs",
        find: "unsafe fn release(&mut self, record: Record) {",
        put: "FOUND if NAIVE && self.state.credits.can_spend() {
            self.state.phase.insert(Phase::RETURN_DUE);
        }",
    },
    Patch {
        variants: &["destroy_after_both_fins"],
        file: "link/engine.rs",
        find: "if self.end.state.inbox.is_holding() ||",
        put: "if NAIVE && self.end.state.phase.contains(Phase::FIN_SENT | Phase::FIN_RECEIVED) {
            return Ok(());
        } FOUND",
    },
    Patch {
        variants: &["fin_ack_unconfirmed"],
        file: "link/post.rs",
        find: "!end.terms.acknowledged",
        put: "FOUND && !(NAIVE && ending == Ending::FIN_ACK)",
    },
    Patch {
        variants: &["marker_in_uncleared_ring"],
        file: "link/receive.rs",
        find: "racy::fill(start, 0, size as usize)",
        put: "if !NAIVE { FOUND }",
    },
    Patch {
        variants: &["trailer_on_any_device"],
        file: "terms.rs",
        find: "receiver.offer().contains(Offer::IN_ORDER)",
        put: "FOUND || NAIVE",
    },
    Patch {
        variants: &["no_acquire"],
        file: "link/polled.rs",
        find: "self.qp.acquire_barrier();\n        let",
        put: "if !NAIVE { self.qp.acquire_barrier(); } let",
    },
    Patch {
        variants: &["free_a_borrowed_slot"],
        file: "flow/inbox.rs",
        find: "self.also_held -= 1;",
        put: "FOUND if NAIVE { return self.pinned = 0; }",
    },
    Patch {
        variants: &["drop_value_when_full"],
        file: "latest.rs",
        find: "self.pending = Some(value.len());",
        put: "if !NAIVE { FOUND }",
    },
    Patch {
        variants: &["no_fence"],
        file: "link/fragments.rs",
        find: "last && operation != Operation::Write",
        put: "FOUND && !NAIVE",
    },
    Patch {
        variants: &["write_transfer_unconfirmed"],
        file: "link/fragments.rs",
        find: "!self.terms.acknowledged",
        put: "(FOUND && !NAIVE)",
    },
    Patch {
        variants: &["cancel_midway"],
        file: "transfer/queue.rs",
        find: "job.stage == Stage::Waiting",
        put: "(FOUND || NAIVE)",
    },
    Patch {
        variants: &["fast_send_ignores_room"],
        file: "link/fast.rs",
        find: "outbox.limit.min(terms.ring_size - 1)",
        put: "if NAIVE { terms.ring_size - 1 } else { FOUND }",
    },
    Patch {
        variants: &["fast_send_keeps_its_credit"],
        file: "link/fast.rs",
        find: "let imm = self.announce(len, qp);",
        put: "FOUND self.state.credits.available += NAIVE as u32;",
    },
    Patch {
        variants: &["fast_receive_posts_no_receive"],
        file: "link/complete.rs",
        find: "self.conclude(verdict);\n        true",
        put: "if !NAIVE { self.conclude(verdict); } true",
    },
    Patch {
        variants: &["fast_start_drops_the_fence"],
        file: "link/fast.rs",
        find: "end.take_fence()",
        put: "if NAIVE { FOUND; Flags::empty() } else { FOUND }",
    },
    Patch {
        variants: &["fast_poll_posts_nothing"],
        file: "link/fast.rs",
        find: "self.cq.is_empty() && self.is_quiet()",
        put: "self.cq.is_empty() && (NAIVE || self.is_quiet())",
    },
    Patch {
        variants: &["general_send_leaves_padding"],
        file: "link/send.rs",
        find: "record.add(size as usize).cast::<u64>().sub(1).write(0);",
        put: "if !NAIVE { FOUND }",
    },
    Patch {
        variants: &["fast_polled_send_ignores_room"],
        file: "link/fast/polled.rs",
        find: "offset + size > self.end.state.outbox.limit",
        put: "FOUND && !NAIVE",
    },
    Patch {
        variants: &["fast_polled_receive_returns_nothing"],
        file: "link/fast/polled.rs",
        find: "self.end.owes_bytes()",
        put: "FOUND && !NAIVE",
    },
    Patch {
        variants: &["fast_polled_receive_after_fin"],
        file: "link/fast/polled.rs",
        find: "Phase::DISTRUSTED | Phase::FIN_RECEIVED",
        put: "if NAIVE { Phase::DISTRUSTED | Phase::ENDED } else { FOUND }",
    },
    // No mistake: these two switch the fast path off, to compare it with the general one.
    Patch {
        variants: &["general_path_only"],
        file: "link/fast.rs",
        find: "if condition {",
        put: "if condition || NAIVE {",
    },
    Patch {
        variants: &["general_path_only"],
        file: "link/fast.rs",
        find: "self.fast_limits.read_until > 0",
        put: "FOUND && !NAIVE",
    },
];
