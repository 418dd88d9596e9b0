//! `immring perf`: the shape of its output, never the speed.

use crate::bad_input::assert_refused;
use crate::process::immring;

#[test]
fn impossible_runs_are_refused() {
    for (words, cause) in [
        ("bw --count 0", "--count"),
        ("lat --batch 0", "--batch"),
        ("bw --size many", "--size"),
        ("write --pages 0", "--pages"),
        ("jitter", "possible values: lat, bw"),
    ] {
        assert_refused(&mut immring(&format!("perf {words} --listen 127.0.0.1:0")), &[cause]);
    }
}

mod any_device {
    use serde_json::Value;

    use crate::bad_input::assert_refused;
    use crate::process::{Ended, PATIENCE, PROMPT, Running, run};
    use crate::site::Site;

    /// Returns how the listener ended, and what the client printed.
    fn measure(test: &str, flags: &str) -> (Ended, String) {
        let site = Site::given();
        let (listener, address) =
            Running::listen(&mut site.listener(&format!("perf {test} --stats")));
        let (client, report) = run(&mut site.client(&format!("perf {test} {flags}"), &address));
        client.succeeded();
        let listener = listener.wait(PATIENCE);
        listener.succeeded();
        (listener, report)
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn bw_prints_rates_as_json() {
        let (listener, report) = measure("bw", "--size 100 --count 1000 --batch 64 --json");
        let report: Value = serde_json::from_str(&report).unwrap();
        let rate = |name| report[name].as_f64().unwrap();
        assert!((rate("bytes_per_sec") / rate("msgs_per_sec") - 100.0).abs() < 1e-6, "{report}");
        assert!(listener.count("messages received") >= 1000);
        assert!(listener.count("receives consumed by data") < 100, "the messages were batched");
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn lat_prints_quantiles_as_json() {
        let (listener, report) = measure("lat", "--size 0 --count 20 --json");
        let report: Value = serde_json::from_str(&report).unwrap();
        let time = |name| report["latency_ns"][name].as_f64().unwrap();
        assert!(0.0 < time("p50") && time("p50") <= time("p99") && time("mean") > 0.0, "{report}");
        assert!(listener.count("messages sent") >= 20);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn write_and_read_move_every_page_and_print_rates() {
        for test in ["write", "read"] {
            let site = Site::given();
            let (listener, address) = Running::listen(&mut site.listener(&format!("perf {test}")));
            let words = format!("perf {test} --size 1000 --pages 5 --count 9 --json --stats");
            let (client, report) = run(&mut site.client(&words, &address));
            assert_eq!(client.succeeded().count("transfers"), 9);
            assert_eq!(client.count("bytes transferred"), 45_000);
            listener.wait(PATIENCE).succeeded();
            let report: Value = serde_json::from_str(&report).unwrap();
            let rate = |name| report[name].as_f64().unwrap();
            let each = rate("bytes_per_sec") / rate("transfers_per_sec");
            assert!((each - 5000.0).abs() < 1e-6 && report["pages"] == 5, "{report}");
        }
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn pages_beyond_the_pool_are_refused_with_the_limit() {
        let site = Site::given();
        let (_listener, address) = Running::listen(&mut site.listener("perf read"));
        assert_refused(&mut site.client("perf read --size 1GiB", &address), &["1 byte to 1 GiB"]);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn tables_are_the_default_and_lat_has_a_histogram() {
        let (_, table) = measure("bw", "--size 64KiB --count 10");
        assert!(
            ["65,536 bytes", "messages", "B/s"].iter().all(|text| table.contains(text)),
            "{table}"
        );
        let (_, table) = measure("lat", "--size 3 --count 20");
        assert!(["p50", "p99", "mean", "#"].iter().all(|text| table.contains(text)), "{table}");
        let buckets = table.lines().filter(|line| line.starts_with("up to"));
        let counts = buckets.map(|line| line.split_whitespace().nth(3).unwrap().parse::<u64>());
        assert_eq!(counts.sum::<Result<u64, _>>(), Ok(20), "{table}");
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn an_oversized_message_is_refused_with_the_limit() {
        let site = Site::given();
        let (listener, address) = Running::listen(&mut site.listener("perf bw --ring-size 4KiB"));
        let mut client = site.client("perf bw --size 1025", &address);
        assert_refused(&mut client, &["longer than the 1024 bytes", "raise the largest message"]);
        listener.wait(PROMPT).failed(&["disconnected"]);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn a_client_of_another_kind_is_named() {
        for (words, cause) in [("perf lat", "the other test"), ("pipe", "without asking for a run")]
        {
            let site = Site::given();
            let (listener, address) = Running::listen(&mut site.listener("perf bw"));
            assert_refused(&mut site.client(words, &address), &["disconnected"]);
            listener.wait(PROMPT).failed(&[cause]);
        }
    }
}
