//! The control socket and its file, which is made again if someone deletes it.

use anyhow::{bail, ensure};
use maglev_api::default_sockets;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use std::{
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::{
            fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{task::block_in_place, time};

/// How often to check that the file is still there.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Tells a socket's file from a later one at the same path. The kernel does not use an inode again
/// while a socket is bound to it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileId(u64, u64);

impl FileId {
    pub fn at(path: &Path) -> Option<Self> {
        fs::symlink_metadata(path).ok().map(|file| Self(file.dev(), file.ino()))
    }
}

/// Removes its file when dropped, unless another process serves the socket or has taken the path.
pub struct ControlSocket {
    pub path: PathBuf,
    bound: Mutex<(UnixListener, Option<FileId>)>,
    owns_file: AtomicBool,
}

impl ControlSocket {
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        let bound = Mutex::new((bind(path)?, FileId::at(path)));
        Ok(Self { path: path.into(), bound, owns_file: true.into() })
    }

    /// A socket that another process still serves.
    pub fn inherit(path: PathBuf, socket: OwnedFd, file: Option<FileId>) -> Self {
        Self { path, bound: Mutex::new((socket.into(), file)), owns_file: false.into() }
    }

    pub fn set_owns_file(&self, owns: bool) {
        self.owns_file.store(owns, Relaxed);
    }

    /// What [`Self::inherit`] takes.
    pub fn save(&self) -> io::Result<(OwnedFd, Option<FileId>)> {
        let (listener, file) = &*self.bound();
        Ok((listener.try_clone()?.into(), *file))
    }

    fn bound(&self) -> MutexGuard<'_, (UnixListener, Option<FileId>)> {
        self.bound.lock().expect("nothing panics under this lock")
    }

    fn is_ours(&self, file: Option<FileId>) -> bool {
        file.is_some() && file == self.bound().1
    }

    fn listener(&self) -> io::Result<tokio::net::UnixListener> {
        tokio::net::UnixListener::from_std(self.save()?.0.into())
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.owns_file.load(Relaxed) && self.is_ours(FileId::at(&self.path)) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Accepts on the control socket, and binds it again whenever its file has gone.
pub struct ControlAcceptor {
    socket: Arc<ControlSocket>,
    listener: tokio::net::UnixListener,
    checks: time::Interval,
    /// The file that was at the path at the last check.
    seen: Option<FileId>,
    has_warned: bool,
}

impl ControlAcceptor {
    pub fn new(socket: Arc<ControlSocket>) -> io::Result<Self> {
        let mut checks = time::interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        Ok(Self { listener: socket.listener()?, socket, checks, seen: None, has_warned: false })
    }

    fn check_file(&mut self) {
        let found = FileId::at(&self.socket.path);
        // A new file is left alone until the next check. It may belong to a balancer that is
        // starting and does not answer yet, which looks the same as one that has died.
        let is_new = std::mem::replace(&mut self.seen, found) != found && found.is_some();
        if is_new || self.socket.is_ours(found) || !self.socket.owns_file.load(Relaxed) {
            return;
        }
        let outcome = self.bind_again();
        let path = self.socket.path.display();
        match &outcome {
            Ok(()) => {
                tracing::warn!("the control socket {path} was missing, and has been made again")
            }
            Err(_) if self.has_warned => {}
            Err(error) => tracing::warn!("cannot restore the control socket {path}: {error:#}"),
        }
        self.has_warned = outcome.is_err();
    }

    fn bind_again(&mut self) -> anyhow::Result<()> {
        let (listener, file) = (bind(&self.socket.path)?, FileId::at(&self.socket.path));
        self.listener = tokio::net::UnixListener::from_std(listener.try_clone()?)?;
        *self.socket.bound() = (listener, file);
        Ok(())
    }
}

impl axum::serve::Listener for ControlAcceptor {
    type Io = tokio::net::UnixStream;
    type Addr = tokio::net::unix::SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            tokio::select! {
                accepted = axum::serve::Listener::accept(&mut self.listener) => return accepted,
                _ = self.checks.tick() => block_in_place(|| self.check_file()),
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.listener.local_addr()
    }
}

/// Replaces a socket file that nobody listens on, and no other file.
fn bind(path: &Path) -> anyhow::Result<UnixListener> {
    let address = SockAddr::unix(path)?;
    let open = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // A default folder may be under /tmp, where anyone could have made it first.
    if default_sockets().iter().any(|usual| usual == path) {
        let found = fs::symlink_metadata(folder)?;
        let ours = [0, rustix::process::geteuid().as_raw()].contains(&found.uid());
        ensure!(ours && found.mode() & 0o002 == 0, "others can write to {}", folder.display());
    }
    if let Ok(found) = fs::symlink_metadata(path) {
        ensure!(found.file_type().is_socket(), "a file that is not a socket is in the way");
        match open()?.connect(&address) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            // That error means a listener with a full queue.
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            _ => bail!("another balancer is running on it"),
        }
    }
    let socket = open()?;
    socket.bind(&address)?;
    // Nobody can connect before `listen`, so there is no moment at which it is open to all.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(1024)?;
    Ok(socket.into())
}
