//! Sessions whose listener was replaced by another that covers the same address.
//!
//! The kernel spreads clients differently over the new listener's sockets, so a client's next
//! datagram may reach a worker that does not have its session. Such sessions are put on offer here,
//! and that worker claims them.

use super::SavedSession;
use crate::proxy::flow::Ends;
use socket2::Socket;
use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::sync::oneshot;

pub struct OfferedSession {
    pub socket: Arc<Socket>,
    pub saved: SavedSession,
    /// Tells the worker that has the session to let go of it.
    pub claimed: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct OfferedSessions {
    all: Mutex<HashMap<Ends, OfferedSession>>,
    /// Whether `all` has any entry. Usually it has none, and then opening a session takes no lock.
    any: AtomicBool,
}

impl OfferedSessions {
    pub fn insert(&self, ends: Ends, offer: OfferedSession) {
        let mut all = self.all.lock().expect("nothing panics under this lock");
        all.insert(ends, offer);
        self.any.store(true, Relaxed);
    }

    pub fn take(&self, ends: Ends) -> Option<OfferedSession> {
        if !self.any.load(Relaxed) {
            return None;
        }
        let mut all = self.all.lock().expect("nothing panics under this lock");
        let offer = all.remove(&ends);
        self.any.store(!all.is_empty(), Relaxed);
        offer
    }
}
