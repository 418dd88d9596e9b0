//! `--transport`, and the two transports that need no device.

use std::io::{Read, Write};
use std::thread;

use crate::bad_input::assert_refused;
use crate::pipe::assert_ran_as;
use crate::process::{PATIENCE, immring, unprivileged};
use crate::site::Site;
use crate::streams::MIB;

#[test]
fn the_flag_beats_the_environment_and_auto_takes_what_is_there() {
    let site = Site::at("127.0.0.1").launched_by(|words| {
        let mut command = immring(words);
        command.env("IMMRING_TRANSPORT", "tcp").env("IMMRING_LIBIBVERBS", "/nonexistent");
        command
    });
    let (auto, shm) = ("--transport auto", "--transport shm");
    for (flags, provider) in [
        (["", ""], "tcp"),
        ([shm, shm], "shm"),
        ([auto, auto], "shm"),
        ([auto, ""], "tcp"),
        (["", auto], "tcp"),
    ] {
        assert_ran_as(&site.exchange_with(1000, flags), provider, "imm");
    }
}

#[test]
fn an_unknown_transport_is_refused_with_the_choices() {
    let listen = |flags| immring(&format!("pipe --listen 127.0.0.1:0 {flags}"));
    assert_refused(&mut listen("--transport udp"), &["udp", "rdma, tcp, shm, auto"]);
    let causes = ["IMMRING_TRANSPORT", "rdma, tcp, shm or auto"];
    assert_refused(listen("").env("IMMRING_TRANSPORT", "udp"), &causes);
}

/// Calls `each` with the next MiB of a stream in which no word comes twice, or in the other.
fn for_each_block(stream: u64, len: u64, mut each: impl FnMut(&[u8])) {
    let (mut block, mut word) = (vec![[0; 8]; MIB as usize / 8], stream);
    for _ in 0..len / MIB {
        for bytes in &mut block {
            word = word.wrapping_add(0x9e37_79b9_7f4a_7c16);
            *bytes = word.to_le_bytes();
        }
        each(block.as_flattened());
    }
}

fn carries_both_ways_at_once(transport: &str, len: u64) {
    for (ip, mode) in
        [("127.0.0.1", "imm"), ("127.0.0.1", "send"), ("127.0.0.1", "poll"), ("::1", "imm")]
    {
        let site = Site::at(ip).with(&format!("--transport {transport} --notify {mode} --stats"));
        let mut ends = site.launched_by(|words| unprivileged(0, words)).open_pipes();
        thread::scope(|scope| {
            for (stream, end) in (0..).zip(&mut ends) {
                let (mut input, mut output) = (end.stdin(), end.stdout());
                scope.spawn(move || for_each_block(stream, len, |it| input.write_all(it).unwrap()));
                scope.spawn(move || {
                    let mut found = vec![0; MIB as usize];
                    for_each_block(1 - stream, len, |sent| {
                        output.read_exact(&mut found).unwrap();
                        assert!(found == sent, "the copy differs");
                    });
                    assert_eq!(output.read(&mut found).unwrap(), 0, "more came than was sent");
                });
            }
        });
        for end in ends.map(|end| end.wait(PATIENCE)) {
            assert_eq!(end.succeeded().stat("provider"), transport);
            assert!(end.stat("mode").starts_with(mode), "{end:?}");
        }
        println!("{transport} at {ip}, {mode} mode: {len} bytes each way");
    }
}

#[test]
fn a_user_with_no_privilege_and_no_locked_memory_streams_in_each_mode() {
    ["tcp", "shm"].into_iter().for_each(|it| carries_both_ways_at_once(it, 8 * MIB));
}

mod deep {
    #[test]
    #[ignore = "takes long: run `cargo xtask test --deep`"]
    fn a_user_with_no_privilege_and_no_locked_memory_streams_1_gib_in_each_mode() {
        ["tcp", "shm"].into_iter().for_each(|it| super::carries_both_ways_at_once(it, 1 << 30));
    }
}
