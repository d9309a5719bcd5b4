//! Sessions whose listener was replaced by another that covers the same address.
//!
//! The kernel spreads clients over the new listener's sockets in another way, so a client's next
//! datagram may reach a worker that does not have its session. That worker claims it from here.

use super::SavedSession;
use socket2::Socket;
use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::sync::oneshot;

/// A client's address, and the one of ours that it uses.
pub type Ends = (SocketAddr, SocketAddr);

pub struct Stray {
    pub socket: Arc<Socket>,
    pub saved: SavedSession,
    /// Tells the worker that has the session to let go of it.
    pub claimed: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Strays {
    all: Mutex<HashMap<Ends, Stray>>,
    /// There are seldom any, and then a new session takes no lock.
    any: AtomicBool,
}

impl Strays {
    pub fn insert(&self, ends: Ends, stray: Stray) {
        let mut all = self.all.lock().expect("nothing panics under this lock");
        all.insert(ends, stray);
        self.any.store(true, Relaxed);
    }

    pub fn take(&self, ends: Ends) -> Option<Stray> {
        if !self.any.load(Relaxed) {
            return None;
        }
        let mut all = self.all.lock().expect("nothing panics under this lock");
        let stray = all.remove(&ends);
        self.any.store(!all.is_empty(), Relaxed);
        stray
    }
}
