//! Under each limit of the environment, `doctor` names it and says what connecting then does.

use std::iter;
use std::process::{Command, Stdio};

use immring_mlx5_model::Options;
use serde_json::Value;

use crate::process::{PATIENCE, PROMPT, Running, program, run, with_words};
use crate::site::Site;

#[test]
fn auto_falls_back_when_the_direct_provider_refuses() {
    let fabric = Options::new().start().unwrap();
    let launch = move |words: &str| {
        let mut command = with_words(fabric.command(program()), words);
        command.env("MLX5_QP_SIGNATURE", "1");
        command
    };
    let (ended, text) = run(&mut launch("doctor --timeout 120"));
    ended.succeeded();
    assert!(text.contains("provider verbs") && text.contains("MLX5_QP_SIGNATURE"), "{text}");
    let site = Site::at("127.0.0.1").with("--bootstrap tcp").launched_by(launch);
    let ends = site.exchange_with(100_000, ["", "--verbose"]);
    assert_eq!(ends.each_ref().map(|end| end.stat("provider")), ["verbs"; 2]);
    assert!(ends[1].stderr.contains("falling back to the verbs provider"));
}

/// The address of the device's interface, or of a container's.
const IP: &str = "198.18.0.1";
const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// `doc0`, which a test may spoil.
struct Device {
    node: String,
}

impl Device {
    fn add(driver: &str) -> Self {
        let script = format!(
            "ip link add doc0if type dummy; ip link set doc0if addrgenmode none up
            ip address add {IP}/24 dev doc0if; rdma link add doc0 type {driver} netdev doc0if
            cd /sys/class/infiniband_verbs; grep -lx doc0 */ibdev"
        );
        let (ended, file) = run(Command::new("sh").args(["-ec", &script]));
        ended.succeeded();
        Self { node: file.replace("/ibdev\n", "") }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        _ = Command::new("sh")
            .args(["-c", "rdma link delete doc0; ip link delete doc0if"])
            .status();
    }
}

/// Namespaces in which only one device is seen.
struct Machine {
    _holder: Running,
    enter: String,
}

impl Machine {
    /// `prepare` runs in the new mount namespace, and `wrap` goes before each command.
    fn new(Device { node }: &Device, prepare: &str, wrap: &str) -> Self {
        let script = format!(
            "mount -t tmpfs none /mnt; cp -a /dev/infiniband/rdma_cm /dev/infiniband/{node} /mnt
            mount --bind /mnt /dev/infiniband
            hold='echo $$ >&2; read never'
            {prepare}
            eval \"$hold\""
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script]).stdin(Stdio::piped());
        let mut holder = Running::start(&mut command);
        let pid = holder.line(PATIENCE).unwrap();
        assert!(pid.parse::<u32>().is_ok(), "{pid}");
        Self { _holder: holder, enter: format!("nsenter --target {pid} --mount --net {wrap}") }
    }

    /// By descriptor, since another user may not be able to reach the build directory.
    fn immring(&self, words: &str) -> Command {
        let script = format!("exec {} /proc/self/fd/3 \"$@\" 3<\"$0\"", self.enter);
        let mut command = Command::new("sh");
        command.args(["-c", &script, &program()]);
        with_words(command, words)
    }

    fn connect(&self, bootstrap: &str) -> Result<(), String> {
        let pipe = |words: &str| {
            let words = format!("pipe {words} --bootstrap {bootstrap} --connect-timeout 120");
            Running::start(&mut self.immring(&words))
        };
        let mut listener = pipe(&format!("--listen {IP}:0"));
        let mut lines = iter::from_fn(|| listener.line(PATIENCE));
        let Some(address) = lines.find_map(|it| Some(it.strip_prefix("listening on ")?.to_owned()))
        else {
            return Err(listener.wait(PROMPT).stderr);
        };
        let client = pipe(&address).wait(PATIENCE);
        if !client.status.success() {
            return Err(client.stderr);
        }
        listener.wait(PROMPT).succeeded();
        Ok(())
    }

    /// Returns the report, once its verdict on each bootstrap has matched an attempt.
    /// A failure by rdma_cm has to mention `cause`.
    #[track_caller]
    fn agree(&self, case: &str, cause: &str) -> (Value, Vec<&'static str>) {
        let (ended, json) = run(&mut self.immring("doctor --json --timeout 120"));
        let report: Value = serde_json::from_str(&json).unwrap_or_else(|_| panic!("{ended:?}"));
        let attempts = ["cm", "tcp"].map(|bootstrap| (bootstrap, self.connect(bootstrap)));
        println!("{case}\n  doctor: {}\n  connect: {attempts:?}", report["problems"]);
        assert!(attempts[0].1.as_ref().err().is_none_or(|error| error.contains(cause)), "{cause}");
        let working: Vec<_> = attempts.iter().filter(|it| it.1.is_ok()).map(|it| it.0).collect();
        let said = report["devices"][0]["ports"][0]["bootstraps"].as_array();
        assert_eq!(said.cloned().unwrap_or_default(), working, "{case}");
        assert_eq!(report["usable"], !working.is_empty(), "{case}");
        assert_eq!(ended.status.success(), !working.is_empty(), "{case}");
        (report, working)
    }
}

#[track_caller]
fn assert_names(report: &Value, cause: &str, fix: &str) {
    let says = |text: &Value, words| text.as_str().unwrap().contains(words);
    match &report["problems"].as_array().unwrap()[..] {
        [] => assert_eq!(cause, ""),
        [only] => {
            assert!(!cause.is_empty() && says(&only["problem"], cause) && says(&only["fix"], fix))
        }
        several => panic!("{several:?}"),
    }
}

mod in_guest {
    use super::*;

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn doctor_agrees_with_connect_under_each_limit() {
        let memlock = |bytes: usize| format!("prlimit --memlock={bytes} {NOBODY}");
        let channel = immring::Config::new().locked_bytes().unwrap();
        let efa = immring_quirks::planted("no-reliable-connections");
        let efa = format!("env {}", efa.map(|(name, value)| format!("{name}={value}")).join(" "));
        #[rustfmt::skip]
        let table = [
            // Preparation, wrapper, the bootstraps that work, connect's error, doctor's cause and fix.
            ("", &*memlock(channel * 3 / 2), "cm tcp", "", "", ""),
            ("", &memlock(channel - 4096), "", "ulimit -l", "locked-memory limit is", "--memlock"),
            ("", "prlimit --nofile=10", "", "ulimit -n", "10 descriptors", "--nofile"),
            ("", &format!("prlimit --nproc=1 {NOBODY}"), "", "ulimit -u", "threads", "--nproc"),
            ("chmod 600 /mnt/uverbs*", NOBODY, "", "read and write", "cannot be used", "chmod"),
            ("chmod 600 /mnt/rdma_cm", NOBODY, "tcp", "read and write", "rdma_cm is not", "chmod"),
            ("rm /mnt/rdma_cm", "", "tcp", "rdma_ucm", "rdma_cm is not", "modprobe rdma_ucm"),
            ("rm /mnt/uverbs*", "", "", "no RDMA device", "not open to programs", "ib_uverbs"),
            ("", "env IMMRING_LIBIBVERBS=/none", "", "libibverbs1", "libibverbs.so", "install"),
            ("", "env IMMRING_LIBRDMACM=/none", "tcp", "librdmacm1", "librdmacm.so", "install"),
            ("mount -t tmpfs none /etc/libibverbs.d", "", "", "providers", "no plug-in", "install"),
            ("", &efa, "", "reliable connections", "no reliable connections", "TRANSPORT=tcp"),
            // These two last, and in this order, since they outlive their namespace.
            ("ip link set doc0if down", "", "", "doc0 is down", "is not active", "doc0if up"),
            ("ip address flush doc0if; ip link set doc0if up", "", "", "an IP address",
                "no IP address", "dev doc0if"),
        ];
        let device = Device::add("rxe");
        for (prepare, wrap, expected, error, cause, fix) in table {
            let case = format!("{prepare} {wrap}");
            let (report, working) = Machine::new(&device, prepare, wrap).agree(case.trim(), error);
            assert_eq!(working.join(" "), expected);
            assert_names(&report, cause, fix);
        }
    }

    /// Its `eth0` has the index that the device's interface has outside.
    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_container_sees_devices_not_their_interfaces() {
        let prepare = format!(
            "index=$(cat /sys/class/net/doc0if/ifindex)
            ip address flush doc0if; ip address add 198.18.1.1/24 dev doc0if
            exec unshare --net sh -ec \"ip link set lo up; ip link add eth0 index $index type dummy
                ip link set eth0 up; ip address add {IP}/24 dev eth0; $hold\""
        );
        for driver in ["rxe", "siw"] {
            let device = Device::add(driver);
            let (report, working) =
                Machine::new(&device, &prepare, "").agree(driver, "this network namespace");
            assert!(working.is_empty());
            assert_eq!(report["devices"][0]["ports"][0]["addresses"], serde_json::json!([]));
            assert_names(&report, "no interface here", "--network=host");
        }
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_sandbox_has_no_sys() {
        for (driver, expected) in [("rxe", "cm tcp"), ("siw", "cm")] {
            let device = Device::add(driver);
            let machine = Machine::new(&device, "mount -t tmpfs none /sys", "");
            let (report, working) = machine.agree(driver, "");
            assert_eq!(working.join(" "), expected);
            assert_eq!(report["devices"][0]["provider"], "verbs");
            assert!(report["warnings"].to_string().contains("sysfs does not give"), "{report}");
            assert_names(&report, "", "");
        }
    }
}
