//! What surrounds the balancer: the dashboard, monitoring, the units, the packages and the manual.

mod browser;
mod dashboard;
mod imports;
mod keepalived;
mod manual;
mod monitoring;
mod units;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

const MAGLEV: &str = env!("CARGO_BIN_EXE_maglev");

/// Markup, quotes, a backslash, a line break and a would-be sample.
const HOSTILE: &str = "<img src=x onerror=alert(1)>\"'} 1\nfake_metric 2 \\ &amp; #?%";

/// A file of this repository.
fn ours(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[track_caller]
fn read(path: &str) -> String {
    std::fs::read_to_string(ours(path)).expect(path)
}

fn quoted(text: &str) -> String {
    serde_json::to_string(text).unwrap()
}

fn service(name: &str, listen: SocketAddr, backends: &[String], rest: &str) -> String {
    let (name, backends) = (quoted(name), backends.join(", "));
    format!("[[service]]\nname = {name}\nlisten = \"{listen}\"\nbackends = [{backends}]\n{rest}\n")
}

fn named(name: &str, address: SocketAddr) -> String {
    format!("{{ name = {}, address = \"{address}\" }}", quoted(name))
}

const UNCHECKED: &str = "health = { kind = \"none\" }";

/// Backends that nobody connects to.
fn pool(size: u16) -> Vec<String> {
    (0..size).map(|n| named(&format!("b{n}"), ([127, 0, 0, 1], 1000 + n).into())).collect()
}
