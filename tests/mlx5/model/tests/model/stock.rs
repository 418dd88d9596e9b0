//! Debian's RDMA tools, as a server and a client in two processes.

use std::net::TcpListener;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use immring_mlx5_model::{Options, Port};

use crate::{bounded, compile, succeeded};

/// Connecting to find out would use up the server's one client.
fn is_listening(port: u16) -> bool {
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|t| fs::read_to_string(t).unwrap_or_default());
    tables.concat().lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    })
}

/// Returns what the server and the client printed.
fn run_pair(port: Port, line: &str) -> [String; 2] {
    let fabric = Options::new().port(port).pedantic().start().unwrap();
    let tcp_port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let command = || {
        let mut words = line.split(' ');
        let mut command = bounded(&fabric, words.next().unwrap());
        command.args(words).args(["-d", "mlx5_0", "-p", &tcp_port.to_string()]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    };
    let mut server = command().spawn().unwrap();
    while !is_listening(tcp_port) && server.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(10));
    }
    let client = command().arg("127.0.0.1").output().unwrap();
    let server = server.wait_with_output().unwrap();
    let printed = [succeeded(&server), succeeded(&client)];
    fabric.finish().unwrap();
    printed
}

/// With `-c` the server reports corruption, yet exits with success.
fn ping_pong(port: Port, program_and_flags: &str) {
    for output in run_pair(port, &format!("{program_and_flags} -c -n 100")) {
        assert!(output.contains("100 iters in") && !output.contains("invalid data"), "{output}");
    }
}

#[test]
fn ibv_rc_pingpong_on_infiniband() {
    ping_pong(Port::InfiniBand, "ibv_rc_pingpong -s 100000");
    ping_pong(Port::InfiniBand, "ibv_rc_pingpong -s 20 -e");
}

#[test]
fn ibv_rc_pingpong_on_roce() {
    ping_pong(Port::Roce, "ibv_rc_pingpong -g 3 -s 20");
    ping_pong(Port::Roce, "ibv_rc_pingpong -g 0 -s 100000 -e");
}

#[test]
fn datagrams_and_shared_receive_queues() {
    ping_pong(Port::InfiniBand, "ibv_ud_pingpong -e");
    ping_pong(Port::InfiniBand, "ibv_srq_pingpong -e -r 32");
}

#[test]
fn ib_write_bw_on_both_ports() {
    for port in [Port::InfiniBand, Port::Roce] {
        let [_, client] = run_pair(port, "ib_write_bw -F -N -s 65536 -n 512");
        let is_result = |line: &str| line.split_whitespace().take(2).eq(["65536", "512"]);
        assert!(client.lines().any(is_result), "{client}");
    }
}

#[test]
fn ucx_sends_active_messages_over_rc_mlx5() {
    let program = compile("am_short", &["-luct", "-lucs"]);
    let fabric = Options::new().stepped().pedantic().start().unwrap();
    let output = succeeded(&bounded(&fabric, program).arg("5000").output().unwrap());
    assert!(output.contains("5000 messages"), "{output}");
    fabric.finish().unwrap();
}
