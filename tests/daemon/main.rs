//! The `maglev` binary as an operator meets it: reloads, checks, commands and the admin API.

mod admin;
mod checks;
mod commands;
mod disturbances;
mod examples;
mod memory;
mod names;
mod readiness;
mod reloads;
mod running;
mod socket;
mod supervised;

use maglev_api::{BackendState, BackendStatus, Client, ServiceStatus};
use maglev_testkit::{Backend, Balancer, Host, greeting, stdout_of, wait_until};
use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
};

const MAGLEV: &str = env!("CARGO_BIN_EXE_maglev");

/// Quick checks, with time to answer on a loaded machine.
const QUICK: &str = "[service.health]\ninterval = \"20ms\"\ntimeout = \"20s\"\n";

const UNCHECKED: &str = "health = { kind = \"none\" }\n";

fn service(name: &str, listen: SocketAddr, backends: &[String], rest: &str) -> String {
    let backends = backends.join(", ");
    format!(
        "[[service]]\nname = {name:?}\nlisten = \"{listen}\"\nbackends = [{backends}]\n{rest}\n"
    )
}

fn web(listen: SocketAddr, backends: &[&Backend], rest: &str) -> String {
    let backends: Vec<_> = backends.iter().map(|backend| backend.toml()).collect();
    service("web", listen, &backends, rest)
}

/// `backend` as a list's element, with one more key.
fn with(backend: &Backend, key: &str) -> String {
    backend.toml().replace(" }", &format!(", {key} }}"))
}

/// A stand-in for `maglev` that runs the shell commands `before` ahead of `maglev run`, also in
/// an upgrade.
fn wrapper(folder: &Path, before: &str) -> PathBuf {
    let (draft, script) = (folder.join("draft"), folder.join("maglev"));
    let run = format!("exec -a \"$0\" '{MAGLEV}' \"$@\"");
    let text = format!("#!/bin/bash -e\nif [ $1 = run ]; then {before}; fi\n{run}");
    fs::write(&draft, text).unwrap();
    // Linux would refuse to run a file that a fork of this process still had open.
    stdout_of(Command::new("install").args([&draft, &script]));
    script
}

fn client(balancer: &Balancer) -> Client {
    Client { socket: Some(balancer.folder().join("control.sock")) }
}

#[track_caller]
fn first_service(balancer: &Balancer) -> ServiceStatus {
    client(balancer).status(None).unwrap().services.remove(0)
}

#[track_caller]
fn backend(balancer: &Balancer, name: &str) -> BackendStatus {
    first_service(balancer).backends.into_iter().find(|b| &*b.name == name).expect(name)
}

#[track_caller]
fn wait_for_state(balancer: &Balancer, name: &str, state: BackendState) {
    wait_until(&format!("{name} is {state}"), || backend(balancer, name).state == state);
}

#[track_caller]
fn connect(listen: SocketAddr) -> (TcpStream, String) {
    let stream = Host::local().connect(listen).unwrap();
    let name = greeting(&stream).unwrap().name;
    (stream, name)
}

/// A connection that has landed on the backend called `name`.
fn connect_to(listen: SocketAddr, name: &str) -> TcpStream {
    (0..1000).map(|_| connect(listen)).find(|(_, found)| found == name).expect(name).0
}

/// Who answers 100 new connections.
fn answering(listen: SocketAddr) -> String {
    let names: BTreeSet<_> = (0..100).map(|_| connect(listen).1).collect();
    Vec::from_iter(names).join(" ")
}

fn echoes(mut stream: &TcpStream) -> bool {
    let mut reply = [0; 4];
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut reply)).is_ok()
        && reply == *b"ping"
}

/// Runs a command that must fail, and returns all that it said.
#[track_caller]
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(1), "{command:?}: {said}");
    said
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
