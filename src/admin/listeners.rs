//! The read-only HTTP address and the control socket: binding them, and accepting on them.

use super::{
    routes,
    socket::{Acceptor, ControlSocket, FileId},
};
use crate::{config::AdminSettings, daemon::Handle};
use anyhow::Context;
use axum::Router;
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
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};
use tokio::{runtime, sync::watch, task::JoinHandle, time::timeout};

/// Beyond this many connections the oldest gives way, so that idlers cannot shut anyone out.
const CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const HEADER_BYTES: usize = 32 << 10;
const HTTP_TIMEOUT: Duration = Duration::from_secs(15);
/// How long an exiting process waits for the requests that it has begun.
const LAST_REQUESTS: Duration = Duration::from_millis(500);

pub struct Listeners {
    /// The admin address, with what it was configured as.
    http: Option<(SocketAddr, TcpListener)>,
    socket: Arc<ControlSocket>,
    /// A predecessor's control socket, if the config has moved it.
    abandoned: Option<ControlSocket>,
    accepting: watch::Sender<bool>,
}

/// The listeners as configured, for a successor to compare with its own config.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedListeners {
    http: Option<SocketAddr>,
    path: PathBuf,
    /// If a predecessor leaves this out, the file that is at `path` is taken to be its own.
    file: Option<FileId>,
}

/// A predecessor's listeners, each with what it was configured as.
#[derive(Default)]
pub struct Inherited {
    socket: Option<ControlSocket>,
    http: Option<(SocketAddr, OwnedFd)>,
}

impl Inherited {
    /// Takes what [`Listeners::save`] gave.
    pub fn new(SavedListeners { http, path, file }: SavedListeners, sockets: Vec<OwnedFd>) -> Self {
        let (mut sockets, file) = (sockets.into_iter(), file.or_else(|| FileId::at(&path)));
        let socket = sockets.next().map(|socket| ControlSocket::inherit(path, socket, file));
        Self { socket, http: http.zip(sockets.next()) }
    }
}

impl Listeners {
    /// Binds whatever is not `inherited`.
    pub fn bind(config: &AdminSettings, mut inherited: Inherited) -> anyhow::Result<Self> {
        let path = &config.socket;
        let kept = inherited.socket.take_if(|old| old.path == *path);
        let socket = kept.map_or_else(|| ControlSocket::bind(path), Ok).with_context(|| {
            format!(
                "cannot open the control socket {} (see --socket, or `socket` under [admin])",
                path.display()
            )
        })?;
        let mut listeners = Self {
            http: None,
            socket: Arc::new(socket),
            abandoned: inherited.socket,
            accepting: watch::Sender::new(true),
        };
        if let Some(address) = config.http {
            let kept = inherited.http.filter(|(old, _)| *old == address);
            let http = kept.map_or_else(|| TcpListener::bind(address), |(_, http)| Ok(http.into()));
            let http = http.with_context(|| {
                format!("cannot listen on the admin address {address} (see --http, or `http` under [admin])")
            })?;
            http.set_nonblocking(true)?;
            listeners.http = Some((address, http));
        }
        Ok(listeners)
    }

    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref()?.1.local_addr().ok()
    }

    /// Answers requests on `runtime`.
    pub fn serve(&mut self, runtime: &runtime::Handle, daemon: &Arc<Handle>) -> io::Result<()> {
        let _context = runtime.enter();
        self.socket.set_owns_file(true);
        self.abandoned.take().inspect(|dropped| dropped.set_owns_file(true));
        let socket = Acceptor::new(self.socket.clone())?;
        let accepting = || self.accepting.subscribe();
        runtime.spawn(accept(socket, routes::control(daemon), SOCKET_TIMEOUT, accepting()));
        if let Some((address, http)) = &self.http {
            let http = tokio::net::TcpListener::from_std(http.try_clone()?)?;
            let routes = routes::read_only(daemon, address.ip());
            runtime.spawn(accept(http, routes, HTTP_TIMEOUT, accepting()));
        }
        Ok(())
    }

    pub fn save(&self) -> io::Result<(SavedListeners, Vec<OwnedFd>)> {
        let (socket, file) = self.socket.save()?;
        let mut saved = SavedListeners { http: None, path: self.socket.path.clone(), file };
        let mut sockets = vec![socket];
        if let Some((address, http)) = &self.http {
            saved.http = Some(*address);
            sockets.push(http.try_clone()?.into());
        }
        Ok((saved, sockets))
    }

    /// Leaves new requests, and the socket's file, to a successor.
    pub fn let_go(&mut self) {
        self.socket.set_owns_file(false);
        self.accepting.send_replace(false);
    }

    /// Takes no more requests, and waits briefly for those under way.
    pub async fn finish(&self) {
        self.accepting.send_replace(false);
        drop(timeout(LAST_REQUESTS, self.accepting.closed()).await);
    }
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
