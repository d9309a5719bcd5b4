//! `maglev lookup`, `maglev compare` and the `nginx` algorithm, as users run them.

mod compare;
mod lookup;
mod nginx;

use std::{
    io::Write,
    process::{Command, Output, Stdio},
};

const MAGLEV: &str = env!("CARGO_BIN_EXE_maglev");

/// `maglev` with these space-separated arguments, and pipes on every side.
fn command(arguments: &str) -> Command {
    let mut command = Command::new(MAGLEV);
    command
        .args(arguments.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn run(arguments: &str, input: &[u8]) -> Output {
    let mut child = command(arguments).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        // A command that refuses its input need not read all of it.
        scope.spawn(move || stdin.write_all(input).ok());
        child.wait_with_output().unwrap()
    })
}

#[track_caller]
fn answer(arguments: &str, input: &str) -> String {
    let output = run(arguments, input.as_bytes());
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(arguments: &str, input: &[u8], reason: &str) {
    let output = run(arguments, input);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{arguments}: {}", output.status);
    assert!(message.contains(reason), "{arguments}: {message}");
}
