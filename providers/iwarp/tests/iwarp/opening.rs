//! MPA's request and reply.

use immring_core::Role;
use immring_core::provider::{Event, Flags, QueuePair, Remote, Source, Status};
use immring_iwarp::{Device, Failure, Mismatch, Options};

use crate::frames::{
    REPLY, REQUEST, SINK, asking_for_crc, hex, read, send, split, terminate, write,
};
use crate::rig::Lone;

const NOWHERE: Remote = Remote { addr: 0, key: 0 };

fn request(rest: &str) -> Vec<u8> {
    [&REQUEST[..16], &hex(rest)].concat()
}

fn reply(rest: &str) -> Vec<u8> {
    [&REPLY[..16], &hex(rest)].concat()
}

fn with_a_send_posted(role: Role) -> Lone {
    let mut end = Lone::new(role, Options::default());
    // SAFETY: the queue has room.
    unsafe { end.queue.send(Source::Inline(&[]), Flags::empty()) };
    end.queue.ring().unwrap();
    end
}

#[test]
fn the_connector_speaks_first_and_then_waits_for_the_reply() {
    let end = with_a_send_posted(Role::Connector);
    assert_eq!(end.said(), REQUEST);
    for byte in reply("1002 0007 0010 0010 616263") {
        assert_eq!(end.said(), []);
        end.hear(&[byte]);
    }
    assert_eq!(end.said(), send(1, b""));

    let mut options = Options::default();
    options.crc = true;
    let end = Lone::new(Role::Connector, options);
    end.nic.serve();
    assert_eq!(end.said(), asking_for_crc(REQUEST));
}

#[test]
fn each_request_gets_its_reply_and_no_frame_before_the_peers_first() {
    let (empty_write, empty_read) = (write(NOWHERE, b""), read(1, NOWHERE, 0));
    let long = format!("0001 0200 {}", "ab".repeat(512));
    for (asked, answered, first) in [
        ("0001 0000", "0001 0000", &empty_write),
        (&*long, "0001 0000", &empty_write),
        ("0002 0000", "0002 0000", &empty_write),
        ("1002 0004 0008 0004", "1002 0004 0004 0008", &empty_write),
        ("1002 0006 0080 0080 ffff", "1002 0004 0020 0020", &empty_write),
        // Peer-to-peer mode, by the message that says "ready".
        ("1002 0004 c010 c010", "1002 0004 8010 8010", &empty_write),
        ("1002 0004 8010 4010", "1002 0004 8010 4010", &empty_read),
        ("1002 0004 c010 0010", "1002 0004 c010 0010", &send(1, b"")),
    ] {
        let mut end = with_a_send_posted(Role::Acceptor);
        request(asked).chunks(1).for_each(|byte| end.hear(byte));
        assert_eq!(end.said(), reply(answered), "{asked}");
        end.hear(first);
        assert!(end.said().ends_with(&send(1, b"")), "{asked}");
        assert_eq!(end.events(), [], "{asked}");
    }
}

#[test]
fn a_request_that_cannot_be_met_is_rejected() {
    for (asked, answered, mismatch) in [
        (request("9002 0004 0010 0010"), reply("3002 0004 0010 0010"), Mismatch::Markers),
        (request("0003 0000"), reply("2002 0000"), Mismatch::Revision(3)),
        (request("0000 0000"), reply("2001 0000"), Mismatch::Revision(0)),
        (request("4001 0000"), reply("6001 0000"), Mismatch::Crc),
        (request("0001 0201"), vec![], Mismatch::PrivateData),
        (request("1002 0003"), vec![], Mismatch::PrivateData),
        (REPLY.to_vec(), vec![], Mismatch::Stranger),
        (b"GET /\r\n".to_vec(), vec![], Mismatch::Stranger),
    ] {
        let mut end = with_a_send_posted(Role::Acceptor);
        end.nic.0.socket.borrow_mut().staging.clear();
        end.hear(&asked);
        assert_eq!((end.failure(), end.said()), (Some(mismatch.into()), answered));
        assert!(end.output.borrow().is_shut);
        assert_eq!(end.events(), [Event::Failed(Status::BadResponse)]);
    }
}

#[test]
fn a_reply_that_cannot_be_met_ends_the_connection() {
    for (answered, mismatch) in [
        (reply("2002 0000"), Mismatch::Rejected),
        (reply("8001 0000"), Mismatch::Markers),
        (reply("0009 0000"), Mismatch::Revision(9)),
        (reply("1002 0004 0010 0021"), Mismatch::ReadDepth),
        (b"HTTP/1.1 400".to_vec(), Mismatch::Stranger),
    ] {
        let end = with_a_send_posted(Role::Connector);
        end.said();
        end.hear(&answered);
        assert_eq!(end.failure(), Some(mismatch.into()));
        match mismatch {
            Mismatch::ReadDepth => assert_eq!(terminate(&end.said()), [0x20, 6]),
            _ => assert_eq!(end.said(), []),
        }
    }
}

#[test]
fn no_more_reads_leave_than_the_peer_takes() {
    for (answered, depth) in [
        ("0001 0000", 1),
        ("1002 0004 3fff 3fff", 1),
        ("1002 0004 0003 0001", 3),
        ("1002 0004 0100 0001", 32),
        ("1002 0004 0000 0001", 0),
    ] {
        let mut end = Lone::new(Role::Connector, Options::default());
        let into = end.local(0, 1);
        // SAFETY: the queue has room, and the memory is the end's own.
        (0..40).for_each(|_| unsafe { end.queue.read(SINK, into, Flags::empty()) });
        end.nic.serve();
        end.said();
        end.hear(&reply(answered));
        match depth {
            0 => assert_eq!(end.failure(), Some(Failure::NoReads)),
            _ => assert_eq!(split(&end.said()).len(), depth, "{answered}"),
        }
    }
}

#[test]
fn private_data_follows_the_depths_if_there_are_any() {
    let mut options = Options::default();
    options.private_data = Some([0xee; 8]);
    for (asked, answered, heard) in [
        ("0001 0009 010101010101010102", "0001 0008", Some([1; 8])),
        ("1002 000c 0001 0001 0101010101010101", "1002 000c 0001 0001", Some([1; 8])),
        ("1002 000b 0001 0001 01010101010101", "1002 000c 0001 0001", None),
    ] {
        let end = Lone::new(Role::Acceptor, options);
        end.hear(&request(asked));
        assert_eq!(end.said(), [reply(answered), vec![0xee; 8]].concat());
        assert_eq!(end.nic.with(|connection| connection.peer_private_data()), heard);
    }
}
