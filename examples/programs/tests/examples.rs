//! Every example runs, and prints what it should.

use std::process::Command;
use std::time::{Duration, Instant};

macro_rules! example {
    ($name:literal) => {
        Command::new(env!(concat!("CARGO_BIN_EXE_", $name)))
    };
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The examples that run on any device, or without an address on the simulated one.
fn check_protocols(address: &[&str]) {
    assert_eq!(
        output(example!("ping-pong").args(address)),
        "100 round trips by poll (marker); data consumed 0 receives\n"
    );
    let samples = output(example!("telemetry").args(address));
    assert_eq!(samples.lines().last(), Some("Sample { requests: 100000, bytes: 409600000 }"));
    assert_eq!(
        output(example!("block-server").args(address)),
        "stored and loaded 4 blocks of 131072 bytes\n"
    );
    assert_eq!(
        output(example!("http").args(address)),
        "200 OK: 1048576 bytes came back, equal: true\n"
    );
}

#[test]
fn protocols_on_sim() {
    check_protocols(&[]);
}

fn check_credits(provider: &str, arguments: &[&str]) {
    assert_eq!(
        output(example!("credits").args(arguments)),
        format!("{provider}: 1000 records through 8 slots, intact: true\n")
    );
}

#[test]
fn credits_on_sim() {
    check_credits("sim", &[]);
    assert!(!include_str!("../src/bin/credits.rs").contains("unsafe"));
}

#[test]
fn sim() {
    assert_eq!(output(&mut example!("sim")), "hello from firmware\n");
}

#[test]
fn client_and_server_are_short_safe_and_in_the_guide() {
    let sources = [include_str!("../src/bin/client.rs"), include_str!("../src/bin/server.rs")];
    assert!(sources.iter().map(|source| source.lines().count()).sum::<usize>() <= 30);
    for source in sources {
        assert!(!source.contains("unsafe"));
        let main = &source[source.find("fn main").unwrap()..];
        assert!(include_str!("../../../docs/guide.md").contains(main));
    }
}

fn check_client_and_server(transport: &str, address: &str) {
    let mut server =
        example!("server").env("IMMRING_TRANSPORT", transport).arg(address).spawn().unwrap();
    // The server says nothing, so the client tries until it is listening.
    let deadline = Instant::now() + Duration::from_secs(60);
    let answers = loop {
        let client = example!("client")
            .env("IMMRING_TRANSPORT", transport)
            .args([address, "ring", "bell"])
            .output()
            .unwrap();
        if !String::from_utf8_lossy(&client.stderr).contains("ConnectionRefused")
            || Instant::now() > deadline
        {
            break client;
        }
    };
    if !answers.status.success() {
        server.kill().unwrap();
    }
    assert!(server.wait().unwrap().success(), "{answers:?}");
    assert_eq!(answers.stdout, b"RING\nBELL\n");
}

#[test]
fn client_and_server_without_a_device() {
    for transport in ["tcp", "shm", "auto"] {
        let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        check_client_and_server(transport, &free.to_string());
    }
}

/// Both ways of fetching pages, on whichever transport `IMMRING_TRANSPORT` is set to.
fn check_pages(transport: &str, address: &str) {
    use std::io::BufRead;
    let path =
        std::env::temp_dir().join(format!("immring-pages-{}-{transport}", std::process::id()));
    std::fs::write(
        &path,
        (0..8).map(|n| format!("{:4096}", format!("page {n}"))).collect::<String>(),
    )
    .unwrap();
    let server = || {
        let mut server = example!("page-server");
        server.env("IMMRING_TRANSPORT", transport).arg(address).arg(&path);
        server
    };
    let expected: String =
        (0..5).map(|n| format!("timed out, and then got page {n}  \n")).collect();
    assert_eq!(output(server().arg("5")), expected);

    let mut server = server().stderr(std::process::Stdio::piped()).spawn().unwrap();
    let listening =
        std::io::BufReader::new(server.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let address = listening.trim_start_matches("listening on ");
    let fetched =
        example!("fetch").env("IMMRING_TRANSPORT", transport).arg(address).output().unwrap();
    server.kill().and_then(|()| server.wait()).and_then(|_| std::fs::remove_file(path)).unwrap();
    assert_eq!(fetched.stdout, b"page 7  \npage 0  \npage 2  \n", "{fetched:?}");
}

#[test]
fn pages_without_a_device() {
    ["tcp", "shm"].into_iter().for_each(|transport| check_pages(transport, "127.0.0.1:0"));
    let source = include_str!("../src/bin/fetch.rs");
    assert!(source.lines().count() <= 25 && !source.contains("unsafe"));
    assert!(
        include_str!("../../../docs/guide.md").contains(&source[source.find("use ").unwrap()..])
    );
}

mod on_model {
    use super::*;

    #[test]
    #[ignore = "needs the mlx5 model: run `cargo xtask test`"]
    fn mlx5() {
        assert_eq!(output(&mut example!("mlx5")), "mlx5: no library call carried this\n");
    }

    #[test]
    #[ignore = "needs the mlx5 model: run `cargo xtask test`"]
    fn credits() {
        check_credits("mlx5", &["127.0.0.1:0", "mlx5_0"]);
    }
}

mod in_guest {
    use super::*;

    fn check_device(ip: &str) {
        let any_port = format!("{ip}:0");
        check_protocols(&[&any_port]);
        check_pages("rdma", &any_port);
        assert_eq!(
            output(example!("hub").arg(&any_port)),
            "served 4 clients through 1 completion queue\n"
        );
        check_client_and_server("rdma", &format!("{ip}:7471"));
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn rxe() {
        assert_eq!(
            output(example!("rxe").arg("192.0.2.1:0")),
            "rxe in imm mode: 100 messages in 1 WRITE\n"
        );
        check_device("192.0.2.1");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn credits_on_rxe() {
        check_credits("rxe", &["192.0.2.1:0"]);
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn siw() {
        assert_eq!(
            output(example!("siw").arg("198.51.100.1:0")),
            "siw in send mode: 1048576 bytes\n"
        );
        check_device("198.51.100.1");
    }
}
