//! The read-only HTTP address and the control socket: binding them, and accepting on them.

use super::routes;
use crate::{
    config::{Admin, usual_sockets},
    daemon::Handle,
};
use anyhow::{Context, bail, ensure};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::{Domain, SockAddr, Socket, Type};
use std::{
    collections::VecDeque,
    fs::{self, DirBuilder, Permissions},
    io,
    net::{SocketAddr, TcpListener},
    os::unix::{
        fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::{runtime, task::JoinHandle, time::timeout};

/// Beyond this many connections the oldest gives way, so that idlers cannot shut anyone out.
const CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const HEADER_BYTES: usize = 32 << 10;
const HTTP_TIMEOUT: Duration = Duration::from_secs(15);
/// Long enough for a reload of the largest config.
pub(super) const SOCKET_TIMEOUT: Duration = Duration::from_mins(5);

/// Removes the control socket's file when dropped.
pub struct Listeners {
    http: Option<TcpListener>,
    socket: UnixListener,
    path: PathBuf,
}

impl Listeners {
    pub fn bind(config: &Admin) -> anyhow::Result<Self> {
        let path = config.socket.clone();
        let socket = bind_socket(&path).with_context(|| {
            format!(
                "cannot open the control socket {} (see `socket` under [admin])",
                path.display()
            )
        })?;
        let mut listeners = Self { http: None, socket, path };
        if let Some(address) = config.http {
            let http = TcpListener::bind(address).with_context(|| {
                format!("cannot listen on the admin address {address} (see `http` under [admin])")
            })?;
            http.set_nonblocking(true)?;
            listeners.http = Some(http);
        }
        Ok(listeners)
    }

    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref()?.local_addr().ok()
    }

    /// Answers requests for as long as `runtime` runs.
    pub fn serve(&self, runtime: &runtime::Handle, daemon: &Arc<Handle>) -> io::Result<()> {
        let _context = runtime.enter();
        let socket = tokio::net::UnixListener::from_std(self.socket.try_clone()?)?;
        runtime.spawn(accept(socket, routes::control(daemon), SOCKET_TIMEOUT));
        if let Some(http) = &self.http {
            let http = tokio::net::TcpListener::from_std(http.try_clone()?)?;
            runtime.spawn(accept(http, routes::read_only(daemon), HTTP_TIMEOUT));
        }
        Ok(())
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn bind_socket(path: &Path) -> anyhow::Result<UnixListener> {
    let address = SockAddr::unix(path)?;
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // A default folder may be under /tmp, where anyone could have made it first.
    if usual_sockets().iter().any(|usual| usual == path) {
        let found = fs::symlink_metadata(folder)?;
        let ours = [0, rustix::process::geteuid().as_raw()].contains(&found.uid());
        ensure!(ours && found.mode() & 0o002 == 0, "others can write to {}", folder.display());
    }
    if let Ok(found) = fs::symlink_metadata(path) {
        ensure!(found.file_type().is_socket(), "a file that is no socket is in the way");
        match UnixStream::connect(path) {
            Ok(_) => bail!("another balancer is running on it"),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(error) => return Err(error.into()),
        }
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.bind(&address)?;
    // Nobody can connect before `listen`, so there is no moment at which it is open to all.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(1024)?;
    Ok(socket.into())
}

/// Serves one request on each connection, within `limit`.
async fn accept(mut listener: impl axum::serve::Listener, router: Router, limit: Duration) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let (stream, _) = listener.accept().await;
        open.retain(|task| !task.is_finished());
        if open.len() >= CONNECTIONS {
            open.pop_front().inspect(JoinHandle::abort);
        }
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(HEADER_BYTES)
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        open.push_back(tokio::spawn(timeout(limit, connection)));
    }
}
