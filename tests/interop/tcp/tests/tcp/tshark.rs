//! Wireshark's dissectors judge what two ends send each other.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Mutex;
use std::{fs, thread};

use immring::transfer::{Rights, Transfer};
use immring::{Channel, Listener, Notify};

use crate::frames::asking_for_crc;
use crate::support::*;

/// Passes one connection on, and returns it as `text2pcap` reads it: a packet for each frame.
fn relay(socket: &TcpListener, to: SocketAddr, crc: bool) -> String {
    let (client, server) = (socket.accept().unwrap().0, TcpStream::connect(to).unwrap());
    let capture = Mutex::new(String::new());
    let pass = |mut from: &TcpStream, mut to: &TcpStream, direction| {
        let mut forward = |packet: &[u8]| {
            let mut capture = capture.lock().unwrap();
            write!(capture, "{direction}\n000000").unwrap();
            packet.iter().for_each(|byte| write!(capture, " {byte:02x}").unwrap());
            capture.push('\n');
            drop(capture);
            _ = to.write_all(packet);
        };
        let (mut opening, mut len) = ([0; 32], [0; 2]);
        from.read_exact(&mut opening).unwrap();
        forward(&if crc { asking_for_crc(&opening) } else { opening.into() });
        while from.read_exact(&mut len).is_ok() {
            let mut frame = len.to_vec();
            frame.resize((usize::from(u16::from_be_bytes(len)) + 2).next_multiple_of(4) + 4, 0);
            from.read_exact(&mut frame[2..]).unwrap();
            forward(&frame);
        }
        _ = to.shutdown(Shutdown::Write);
    };
    both(|| pass(&client, &server, 'I'), || pass(&server, &client, 'O'));
    capture.into_inner().unwrap()
}

/// Every message but the immediate, which tshark does not know.
fn exercise(listener: &Listener, relay: SocketAddr) {
    let (a, b) = both(
        || patient(listener.accept_timeout(PATIENCE).unwrap()),
        || patient(Channel::connect(relay, &config().notify(Notify::Send)).unwrap()),
    );
    let (a, b) = converse(a, b, 6);
    write_and_read_back(&a, &b, 70_001);
    let word = b.shared_buffer(8).unwrap();
    let (grant, result) = (word.grant(.., Rights::ATOMIC | Rights::READ).unwrap(), a.buffer(8));
    let token = grant.token();
    let result = carry_out(&a, Transfer::fetch_add(token, 1, result.unwrap())).unwrap();
    let result = carry_out(&a, Transfer::compare_swap(token, 1, 2, result)).unwrap();
    drop(grant);
    carry_out(&a, Transfer::read(token, result)).unwrap_err();
}

fn output(command: &mut Command) -> String {
    let output = command.output().expect("install tshark, as `cargo xtask test` does");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn tshark_decodes_every_frame_and_finds_none_malformed() {
    for crc in [false, true] {
        let listener = Listener::bind(LOOPBACK, &config()).unwrap();
        let (socket, to) = (TcpListener::bind(LOOPBACK).unwrap(), listener.local_addr());
        let address = socket.local_addr().unwrap();
        let relay = thread::spawn(move || relay(&socket, to, crc));
        exercise(&listener, address);
        let (capture, folder) = (relay.join().unwrap(), tempfile::tempdir().unwrap());
        fs::write(folder.path().join("text"), &capture).unwrap();
        let convert = ["-q", "-D", "-T", "40000,40001", "text", "capture"];
        output(Command::new("text2pcap").args(convert).current_dir(&folder));

        let mut tshark = Command::new("tshark");
        tshark.args(["-n", "-V", "-r", "capture"]).current_dir(&folder);
        // These take any SEND for one of their own.
        for protocol in ["rpcordma", "smb_direct"] {
            tshark.args(["--disable-protocol", protocol]);
        }
        let decoded = output(&mut tshark);
        let complaint = ["Malformed", "Expert Info (Error", "Bad CRC"];
        let complaint = decoded.lines().find(|line| complaint.iter().any(|it| line.contains(it)));
        assert_eq!(complaint, None);
        // An atomic's own operation is printed in decimal.
        let opcode = |line| Some(str::split_once(line, "OpCode: ")?.1);
        let opcodes: Vec<_> =
            decoded.lines().filter_map(opcode).filter(|it| it.contains("(0x")).collect();
        let frames = capture.lines().count() / 2 - 2;
        assert_eq!(opcodes.len(), frames);
        assert_eq!(decoded.matches("Good CRC32").count(), if crc { frames } else { 0 });
        assert_eq!(BTreeSet::from_iter(&opcodes).len(), 7, "{opcodes:?}");
    }
}
