//! Help and shell completions.

use std::process::Command;

use crate::process::{immring, run};

const CONNECTION_FLAGS: &str = "--listen --notify --ring-size --wait --device --provider \
    --bootstrap --connect-timeout --peer-timeout --retransmit-timeout --stats --verbose \
    --max-message --spin --receives --send-depth --signal-interval --max-inline --ib-port \
    --gid-index --mtu --transport --allow-other-users --transfer-window";

#[track_caller]
fn assert_prints(words: &str, expected: &str) -> String {
    let (ended, text) = run(&mut immring(words));
    ended.succeeded();
    for word in expected.split_whitespace() {
        assert!(text.contains(word), "`{words}` does not mention {word}:\n{text}");
    }
    text
}

#[test]
fn help_covers_every_command_and_flag() {
    assert_prints("--help", "pipe perf doctor completions");
    assert_prints("pipe --help", &format!("{CONNECTION_FLAGS} --loopback Examples:"));
    assert_prints(
        "perf --help",
        &format!("{CONNECTION_FLAGS} --size --count --batch --pages --json"),
    );
    assert_prints("doctor --help", "--json --test --device --timeout");
    assert_prints("--version", env!("CARGO_PKG_VERSION"));
}

#[test]
fn completions_complete() {
    for shell in ["zsh", "fish"] {
        assert_prints(&format!("completions {shell}"), "pipe ring-size");
    }
    let script = assert_prints("completions bash", "pipe");
    let complete = "COMP_WORDS=(immring pipe --ri); COMP_CWORD=2
        _immring immring --ri pipe; echo ${COMPREPLY[@]}";
    let (ended, words) = run(Command::new("bash").args(["-c", &format!("{script}\n{complete}")]));
    ended.succeeded();
    assert_eq!(words, "--ring-size\n");
}
