//! What immring can still do when the kernel is at fault. Each test spoils a guest of its own.

mod deep {
    use std::net::TcpStream;
    use std::process::Command;
    use std::{env, thread};

    use immring::{Config, ErrorKind, Listener};
    use immring_guest::{Guest, Options, inside_guest};

    use crate::support::*;

    #[test]
    #[ignore = "needs QEMU: run `cargo xtask test --deep`"]
    fn health_checks_on_siw_never_leave_a_listener_silently_dead() {
        if inside_guest() {
            check_health();
            println!("verdict given");
            // The end of the process could crash the kernel before that is seen.
            return thread::sleep(PATIENCE);
        }
        let guest = Guest::boot(Options::default()).unwrap();
        let mut test = Command::new(env::current_exe().unwrap());
        test.args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
        guest.spawn(&test).unwrap().wait_for("verdict given", 2 * PATIENCE).unwrap();
    }

    /// A kernel without the bug goes on listening, and one with it is found out.
    fn check_health() {
        let listener = Listener::bind("198.51.100.1:0", &Config::new()).unwrap();
        let has_died = (0..200).any(|_| TcpStream::connect(listener.local_addr()).is_err());
        if has_died {
            let error = listener.accept_timeout(PATIENCE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NotListening);
            assert!(error.to_string().contains("health checks"), "{error}");
        } else {
            let (a, b) = crate::rig::join(&listener, &Config::new());
            assert_works(&a, &b);
        }
        println!("the listener died: {has_died}");
        forget(listener);
    }
}
