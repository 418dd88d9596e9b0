//! The rules that the NIC enforces.

use core::fmt;

macro_rules! violations {
    (
        silent { $($silent:ident: $silent_text:literal,)* }
        answered { $($answered:ident: $answered_text:literal,)* }
    ) => {
        /// A broken rule. `Debug` gives its name and `Display` its meaning.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Violation {
            $(#[doc = $silent_text] $silent,)*
            $(#[doc = $answered_text] $answered,)*
        }

        impl Violation {
            /// Whether verbs defines an error for this mistake.
            ///
            /// On hardware the others may hang, corrupt data or go unnoticed.
            pub fn has_defined_error(self) -> bool {
                matches!(self, $(Self::$answered)|*)
            }
        }

        impl fmt::Display for Violation {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$silent => $silent_text,)*
                    $(Self::$answered => $answered_text,)*
                })
            }
        }
    };
}

violations! {
    silent {
        SendBeforeReady: "a send was posted before the queue pair reached RTS",
        SendQueueOverrun: "the send record went backwards, or past slots that no completion has freed",
        ReceiveQueueOverrun: "the receive record went backwards, or past the ring's capacity",
        CqOverrun: "the completion queue is full, going by its consumer index record",
        ConsumerIndexAhead: "the consumer index counts completions that were never written",
        WrongWqeCounter: "the control segment's index is not the WQE's place in the queue",
        WrongQpNumber: "the control segment names another queue pair",
        UnknownOpcode: "the opcode is not one that this queue pair executes",
        ReservedBits: "a reserved field of the WQE is not zero",
        WrongDs: "ds disagrees with the opcode, the segments or the doorbell record",
        EmptySegment: "a data segment has a byte count of zero",
        TooManySegments: "a WQE has more than the 30 data segments that the driver grants",
        MisplacedInline: "a READ or atomic has an inline segment",
        ReadsNotNegotiated: "a READ or atomic was posted although max_rd_atomic is zero",
        MissingDoorbell: "the send record advanced but no doorbell register was written",
        MissingRecord: "the doorbell register names a WQE that the send record does not cover",
        WrongDoorbell: "the doorbell register does not hold the last WQE's first eight bytes",
        WrongBlueFlame: "the BlueFlame copy differs from the WQE",
        MissingArmDoorbell: "the arm record changed but the arm register was not written",
        WrongArmDoorbell: "the arm register differs from the arm record and queue number",
        WrongArmSequence: "the arm sequence number does not follow the events delivered",
        WrongPsn: "the sender's first PSN is not the one that the receiver expects",
        WrongMtu: "the two ends have different path MTUs",
        WrongPath: "the two ends disagree on each other's GID or on the RoCE version",
    }
    answered {
        UnknownKey: "the key names no registered memory",
        WrongProtectionDomain: "the key belongs to another protection domain",
        AccessDenied: "the memory was not registered for this access",
        OutOfBounds: "the access leaves the registered range",
        OperationDisabled: "the responder's access flags do not allow this operation",
        MisalignedAtomic: "an atomic's address is not a multiple of eight",
        WrongLength: "the message is too long for the transport, or an atomic is not eight bytes",
        ReceiveTooShort: "the message is longer than the posted receive",
        MissingReceive: "no receive was posted and the RNR retries ran out",
    }
}
