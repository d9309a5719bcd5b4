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
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use std::{
    collections::VecDeque,
    fs::{self, DirBuilder, Permissions},
    io,
    net::{SocketAddr, TcpListener},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    os::unix::{
        fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::{runtime, sync::watch, task::JoinHandle, time::timeout};

/// Beyond this many connections the oldest gives way, so that idlers cannot shut anyone out.
const CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const HEADER_BYTES: usize = 32 << 10;
const HTTP_TIMEOUT: Duration = Duration::from_secs(15);
/// Long enough for a reload of the largest config.
pub(super) const SOCKET_TIMEOUT: Duration = Duration::from_mins(5);
/// How long an exiting process waits for the requests that it has begun.
const LAST_REQUESTS: Duration = Duration::from_millis(500);

/// Removes the control socket's file when dropped, unless another process serves it.
pub struct Listeners {
    saved: SavedListeners,
    http: Option<TcpListener>,
    socket: UnixListener,
    owns_file: bool,
    /// A predecessor's control socket, if the config has moved it.
    abandoned: Option<PathBuf>,
    accepting: watch::Sender<bool>,
}

/// The listeners as configured, for a successor to compare with its own config.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedListeners {
    http: Option<SocketAddr>,
    path: PathBuf,
}

/// A predecessor's listeners, each with what it was configured as.
#[derive(Default)]
pub struct Inherited {
    socket: Option<(PathBuf, OwnedFd)>,
    http: Option<(SocketAddr, OwnedFd)>,
}

impl Inherited {
    /// Takes what [`Listeners::save`] gave.
    pub fn new(saved: SavedListeners, sockets: Vec<OwnedFd>) -> Self {
        let mut sockets = sockets.into_iter();
        Self { socket: Some(saved.path).zip(sockets.next()), http: saved.http.zip(sockets.next()) }
    }
}

impl Listeners {
    /// Binds whatever is not `inherited`.
    pub fn bind(config: &Admin, mut inherited: Inherited) -> anyhow::Result<Self> {
        let path = config.socket.clone();
        let (socket, owns_file) = match inherited.socket.take_if(|(old, _)| *old == path) {
            Some((_, socket)) => (Ok(socket.into()), false),
            None => (bind_socket(&path), true),
        };
        let socket = socket.with_context(|| {
            format!(
                "cannot open the control socket {} (see --socket, or `socket` under [admin])",
                path.display()
            )
        })?;
        let mut listeners = Self {
            saved: SavedListeners { http: config.http, path },
            http: None,
            socket,
            owns_file,
            abandoned: inherited.socket.map(|(old, _)| old),
            accepting: watch::Sender::new(true),
        };
        if let Some(address) = config.http {
            let kept = inherited.http.filter(|(old, _)| *old == address);
            let http = kept.map_or_else(|| TcpListener::bind(address), |(_, http)| Ok(http.into()));
            let http = http.with_context(|| {
                format!("cannot listen on the admin address {address} (see --http, or `http` under [admin])")
            })?;
            http.set_nonblocking(true)?;
            listeners.http = Some(http);
        }
        Ok(listeners)
    }

    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref()?.local_addr().ok()
    }

    /// Answers requests on `runtime`.
    pub fn serve(&mut self, runtime: &runtime::Handle, daemon: &Arc<Handle>) -> io::Result<()> {
        let _context = runtime.enter();
        self.owns_file = true;
        self.abandoned.take().map(fs::remove_file);
        let socket = tokio::net::UnixListener::from_std(self.socket.try_clone()?)?;
        let accepting = || self.accepting.subscribe();
        runtime.spawn(accept(socket, routes::control(daemon), SOCKET_TIMEOUT, accepting()));
        if let Some(http) = &self.http {
            let http = tokio::net::TcpListener::from_std(http.try_clone()?)?;
            runtime.spawn(accept(http, routes::read_only(daemon), HTTP_TIMEOUT, accepting()));
        }
        Ok(())
    }

    pub fn save(&self) -> (SavedListeners, Vec<BorrowedFd<'_>>) {
        let sockets = [self.socket.as_fd()].into_iter().chain(self.http.as_ref().map(AsFd::as_fd));
        (self.saved.clone(), sockets.collect())
    }

    /// Leaves new requests, and the socket's file, to a successor.
    pub fn let_go(&mut self) {
        self.owns_file = false;
        self.accepting.send_replace(false);
    }

    /// Takes no more requests, and waits briefly for those under way.
    pub async fn finish(&self) {
        self.accepting.send_replace(false);
        drop(timeout(LAST_REQUESTS, self.accepting.closed()).await);
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if self.owns_file {
            let _ = fs::remove_file(&self.saved.path);
        }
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

/// Serves one request on each connection, within `limit`. Holds `accepting` until all are done.
async fn accept(
    mut listener: impl axum::serve::Listener,
    router: Router,
    limit: Duration,
    mut accepting: watch::Receiver<bool>,
) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let (stream, _) = tokio::select! {
            biased;
            _ = accepting.wait_for(|accepting| !accepting) => break,
            accepted = listener.accept() => accepted,
        };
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
    for request in open {
        drop(request.await);
    }
}
