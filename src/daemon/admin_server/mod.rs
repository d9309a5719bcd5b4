//! The read-only HTTP address and the control socket: binding them, and accepting on them.

mod control_socket;

use super::Handle;
use crate::config::AdminSettings;
use anyhow::Context;
use axum::Router;
use control_socket::{ControlAcceptor, ControlSocket, FileId};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use maglev_api::SOCKET_TIMEOUT;
use serde::{Deserialize, Serialize};
use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    os::fd::OwnedFd,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};
use tokio::{runtime::Runtime, sync::watch, task::JoinHandle, time::timeout};

/// With more connections than this, the oldest is closed. So idle clients cannot block others.
const MAX_CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const HEADER_BYTES: usize = 32 << 10;
const HTTP_TIMEOUT: Duration = Duration::from_secs(15);
/// How long an exiting process waits for the requests that it has begun.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

/// Makes the routers that answer requests. The daemon owns the sockets, but not the API on them.
pub struct AdminRoutes {
    pub control: fn(&Arc<Handle>) -> Router,
    /// It is given the address that the listener is bound to.
    pub read_only: fn(&Arc<Handle>, IpAddr) -> Router,
}

pub struct AdminServer {
    /// The configured admin address, and its listener.
    http: Option<(SocketAddr, TcpListener)>,
    socket: Arc<ControlSocket>,
    /// The old process's control socket, if an upgrade changes the socket's path.
    abandoned: Option<ControlSocket>,
    accepting: watch::Sender<bool>,
    runtime: Runtime,
}

/// The sockets' configured addresses, which the new process of an upgrade compares with its config.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedAdminSockets {
    http: Option<SocketAddr>,
    path: PathBuf,
    /// Earlier releases do not send this. The file at `path` is then assumed to be the socket's.
    file: Option<FileId>,
}

/// The old process's sockets in an upgrade, each with its configured address.
#[derive(Default)]
pub struct InheritedSockets {
    socket: Option<ControlSocket>,
    http: Option<(SocketAddr, OwnedFd)>,
}

impl InheritedSockets {
    /// Takes what [`AdminServer::save`] gave.
    pub fn new(
        SavedAdminSockets { http, path, file }: SavedAdminSockets,
        sockets: Vec<OwnedFd>,
    ) -> Self {
        let (mut sockets, file) = (sockets.into_iter(), file.or_else(|| FileId::at(&path)));
        let socket = sockets.next().map(|socket| ControlSocket::inherit(path, socket, file));
        Self { socket, http: http.zip(sockets.next()) }
    }
}

impl AdminServer {
    /// Binds whatever is not `inherited`.
    pub fn bind(
        config: &AdminSettings,
        mut inherited: InheritedSockets,
        runtime: Runtime,
    ) -> anyhow::Result<Self> {
        let path = &config.socket;
        let kept = inherited.socket.take_if(|old| old.path == *path);
        let socket = kept.map_or_else(|| ControlSocket::bind(path), Ok).with_context(|| {
            format!(
                "cannot open the control socket {} (see --socket, or `socket` under [admin])",
                path.display()
            )
        })?;
        let mut server = Self {
            http: None,
            socket: Arc::new(socket),
            abandoned: inherited.socket,
            accepting: watch::Sender::new(true),
            runtime,
        };
        if let Some(address) = config.http {
            let kept = inherited.http.filter(|(old, _)| *old == address);
            let http = kept.map_or_else(|| TcpListener::bind(address), |(_, http)| Ok(http.into()));
            let http = http.with_context(|| {
                format!("cannot listen on the admin address {address} (see --http, or `http` under [admin])")
            })?;
            http.set_nonblocking(true)?;
            server.http = Some((address, http));
        }
        Ok(server)
    }

    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref()?.1.local_addr().ok()
    }

    /// Starts answering requests.
    pub fn serve(&mut self, routes: AdminRoutes, daemon: &Arc<Handle>) -> io::Result<()> {
        let runtime = &self.runtime;
        let _context = runtime.enter();
        self.socket.set_owns_file(true);
        self.abandoned.take().inspect(|dropped| dropped.set_owns_file(true));
        let socket = ControlAcceptor::new(self.socket.clone())?;
        let accepting = || self.accepting.subscribe();
        runtime.spawn(accept(socket, (routes.control)(daemon), SOCKET_TIMEOUT, accepting()));
        if let Some((address, http)) = &self.http {
            let http = tokio::net::TcpListener::from_std(http.try_clone()?)?;
            let routes = (routes.read_only)(daemon, address.ip());
            runtime.spawn(accept(http, routes, HTTP_TIMEOUT, accepting()));
        }
        Ok(())
    }

    pub fn save(&self) -> io::Result<(SavedAdminSockets, Vec<OwnedFd>)> {
        let (socket, file) = self.socket.save()?;
        let mut saved = SavedAdminSockets { http: None, path: self.socket.path.clone(), file };
        let mut sockets = vec![socket];
        if let Some((address, http)) = &self.http {
            saved.http = Some(*address);
            sockets.push(http.try_clone()?.into());
        }
        Ok((saved, sockets))
    }

    /// Leaves new requests, and the socket's file, to a successor.
    pub fn leave_to_successor(&mut self) {
        self.socket.set_owns_file(false);
        self.accepting.send_replace(false);
    }

    /// Takes no more requests, and waits briefly for those under way.
    pub fn shut_down(self) {
        self.accepting.send_replace(false);
        drop(self.runtime.block_on(async { timeout(EXIT_TIMEOUT, self.accepting.closed()).await }));
        // The runtime's tasks hold the daemon's handle, and the data planes end when that is
        // dropped.
        self.runtime.shutdown_timeout(Duration::from_secs(1));
    }
}

/// Serves one request on each connection, within `limit`. It drops `accepting` when all are done.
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
        if open.len() >= MAX_CONNECTIONS {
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
