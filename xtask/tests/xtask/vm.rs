//! `cargo xtask vm`. These boot guests of their own.

mod two_hosts {
    use std::fs::{self, File};
    use std::process::Command;

    use crate::XTASK;

    #[test]
    #[ignore = "needs QEMU: run `cargo xtask test`"]
    fn streams_status_directory_and_environment_pass_through() {
        let directory = tempfile::tempdir().unwrap();
        let here = directory.path().canonicalize().unwrap();
        let bytes: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
        fs::write(here.join("input"), &bytes).unwrap();
        let script = "cat - input; echo changed >input; sleep 600 &
            echo \"$PWD $IMMRING_WORD <$1>\" >&2; exit 42";
        let output = Command::new(XTASK)
            .args(["vm", "--no-install", "--", "sh", "-ec", script, "sh", "two  'words'"])
            .current_dir(&here)
            .env("IMMRING_WORD", "kept")
            .stdin(File::open(here.join("input")).unwrap())
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(stderr, format!("{} kept <two  'words'>\n", here.display()));
        assert_eq!(output.status.code(), Some(42));
        assert!(output.stdout == bytes.repeat(2), "stdout differs");
        assert!(fs::read(here.join("input")).unwrap() == bytes, "the guest wrote to the host");
    }

    mod deep {
        use super::*;
        use crate::run;

        #[test]
        #[ignore = "needs QEMU: run `cargo xtask test --deep`"]
        fn a_timeout_a_missing_program_and_a_crash_have_their_own_statuses() {
            for (args, code, text) in [
                (&["--timeout", "1", "sleep", "600"][..], 124, "timed out"),
                (&["no-such-program"], 127, "cannot run no-such-program"),
                (&["sh", "-c", "echo c >/proc/sysrq-trigger"], 125, "Kernel panic"),
            ] {
                let result = run(Command::new(XTASK).args(["vm", "--no-install"]).args(args));
                assert!(result.0 == code && result.1.contains(text), "{result:?}");
            }
        }
    }
}
