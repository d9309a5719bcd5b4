//! The `[admin]` section, and where the control socket and the state are kept by default.

use super::reader::{Result, Section, Value};
use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Admin {
    pub http: Option<SocketAddr>,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
}

impl Admin {
    pub(super) fn read(section: &mut Section) -> Result<Self> {
        let address = |text: &str| {
            text.parse().map_err(|_| format!("{text:?} is not IP:PORT, such as \"127.0.0.1:9900\""))
        };
        let http = section.get("http", |v| v.unless_false(|v| v.parsed(address)))?;
        let socket = section.get("socket", Value::path)?;
        let socket = socket.unwrap_or_else(|| usual_sockets().remove(0));
        Ok(Self {
            http: http.unwrap_or(Some((Ipv4Addr::LOCALHOST, 9900).into())),
            state_dir: section.get("state_dir", Value::path)?.unwrap_or_else(|| state_dir(&socket)),
            socket,
        })
    }
}

/// Where a balancer's control socket is when nobody has said. This user's default comes first.
pub fn usual_sockets() -> Vec<PathBuf> {
    let user = rustix::process::geteuid();
    let mut folders = Vec::new();
    if !user.is_root() {
        folders.extend(folder_from("XDG_RUNTIME_DIR").map(|folder| folder.join("maglev")));
        folders.push(env::temp_dir().join(format!("maglev-{}", user.as_raw())));
    }
    folders.push("/run/maglev".into());
    folders.iter().map(|folder| folder.join("control.sock")).collect()
}

/// Balancers on one host differ in their sockets, so each socket gets its own state.
fn state_dir(socket: &Path) -> PathBuf {
    let own = folder_from("XDG_STATE_HOME")
        .or_else(|| Some(env::home_dir()?.join(".local/state")))
        .filter(|_| !rustix::process::geteuid().is_root());
    let base = folder_from("STATE_DIRECTORY")
        .unwrap_or_else(|| own.unwrap_or_else(|| "/var/lib".into()).join("maglev"));
    if usual_sockets().iter().any(|usual| usual == socket) {
        return base;
    }
    base.join(socket.to_string_lossy().trim_start_matches('/').replace('/', "-"))
}

fn folder_from(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute())
}
