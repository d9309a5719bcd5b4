//! The settings of the whole process: the `[admin]`, `[proxy]`, `[packet]` and `[fleet]` sections.

use super::Keyword;
use maglev_api::default_sockets;
use std::{
    env,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

#[derive(Clone, Debug, PartialEq)]
pub struct AdminSettings {
    pub http: Option<SocketAddr>,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProxySettings {
    pub threads: usize,
    /// How long connections may go on after SIGTERM.
    pub shutdown_timeout: Duration,
    /// `-` is standard output.
    pub access_log: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PacketSettings {
    /// When absent, the host's routes decide.
    pub interfaces: Option<Vec<String>>,
    pub hook: Hook,
    /// How many flows the flow table is sized for.
    pub flows: u32,
    pub pin_dir: Option<PathBuf>,
}

/// Where the packet path attaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Auto,
    Xdp,
    Tc,
}

impl Keyword for Hook {
    const WORDS: &[(&str, Self)] = &[("auto", Self::Auto), ("xdp", Self::Xdp), ("tc", Self::Tc)];
}

/// How a balancer works beside others.
#[derive(Clone, Debug, PartialEq)]
pub struct FleetSettings {
    /// The kernel routing table in which BIRD finds the addresses to announce.
    pub route_table: Option<u32>,
    /// How long routers take to act on a withdrawal.
    pub withdraw_delay: Duration,
    /// The balancers' read-only admin addresses. The list may include this balancer's own.
    pub peers: Vec<SocketAddr>,
}

/// Each balancer on a host has its own socket, so the default state folder is named after that.
pub(super) fn default_state_dir(socket: &Path) -> PathBuf {
    let own = folder_from("XDG_STATE_HOME")
        .or_else(|| Some(env::home_dir()?.join(".local/state")))
        .filter(|_| !rustix::process::geteuid().is_root());
    let base = folder_from("STATE_DIRECTORY")
        .unwrap_or_else(|| own.unwrap_or_else(|| "/var/lib".into()).join("maglev"));
    if default_sockets().iter().any(|usual| usual == socket) {
        return base;
    }
    base.join(socket.to_string_lossy().trim_start_matches('/').replace('/', "-"))
}

fn folder_from(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute())
}
