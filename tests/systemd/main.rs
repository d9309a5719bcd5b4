//! The units under a real systemd, on a host whose network belongs to networkd. Run these with
//! `scripts/test-systemd`.

mod guest;
mod lifecycle;
mod network;
mod resources;

use guest::Guest;
use maglev_testkit::{greeting, lab::Family::V4, wait_until};
use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

fn proxied() -> SocketAddr {
    (V4.balancer(0), 80).into()
}

/// A service over the lab's two backends. An emulated CPU needs a long time for a check.
fn service(name: &str, listen: SocketAddr, rest: &str) -> String {
    let backends = [0, 1].map(|n| V4.backend(n).to_string());
    format!(
        "[[service]]\nname = {name:?}\nlisten = \"{listen}\"\nbackends = {backends:?}\n\
         health = {{ timeout = \"20s\" }}\n{rest}\n"
    )
}

/// A connection from the lab's client that a backend has greeted.
#[track_caller]
fn connect(guest: &Guest, to: SocketAddr) -> TcpStream {
    let stream = guest.lab.client.connect(to).unwrap();
    greeting(&stream).unwrap();
    stream
}

#[track_caller]
fn assert_echoes(mut stream: &TcpStream) {
    let mut reply = [0; 4];
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut reply)).expect("an echo");
    assert_eq!(&reply, b"ping");
}
