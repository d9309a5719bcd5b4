//! Makes room for new clients when a UDP service is full.
//!
//! Only one kind of session gives way: one that was a single request, has had a single reply, and
//! has been quiet since. That is what a DNS query looks like. Each listening socket
//! gives up its own oldest one.

use super::{UdpRelay, UdpSession, UdpSessionState};
use crate::proxy::{flow::End, worker::Worker};
use serde::{Deserialize, Serialize};
use std::{
    rc::{Rc, Weak},
    time::Duration,
};

/// With the default limit of 16,384 sessions, this allows as many queries a second.
const QUIET: Duration = Duration::from_secs(1);

/// What a session has carried so far.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Exchange {
    New,
    Asked,
    Answered,
    /// Anything more, or not known.
    #[default]
    Longer,
}

impl Exchange {
    pub fn after_requests(self, count: usize) -> Self {
        if (self, count) == (Self::New, 1) { Self::Asked } else { Self::Longer }
    }

    pub fn after_replies(self, count: usize) -> Self {
        if (self, count) == (Self::Asked, 1) { Self::Answered } else { Self::Longer }
    }
}

impl UdpSession {
    pub(super) fn note_exchange(
        &self,
        after: fn(Exchange, usize) -> Exchange,
        count: usize,
    ) -> Exchange {
        let state = self.state.get();
        let exchange = after(state.exchange, count);
        self.state.set(UdpSessionState { exchange, ..state });
        exchange
    }

    /// With `replies`, a session that is still open awaits more of them.
    fn can_give_way(&self) -> bool {
        let state = self.state.get();
        state.exchange == Exchange::Answered && state.replies.is_none()
    }
}

impl UdpRelay {
    pub(super) fn list_as_answered(&self, session: &Rc<UdpSession>) {
        if session.can_give_way() {
            self.oldest_answered();
            self.answered.borrow_mut().push_back(Rc::downgrade(session));
        }
    }

    /// Ends a session that can give way, if there is one.
    pub(super) fn make_room(&self, worker: &Worker) -> Option<()> {
        let oldest = self
            .oldest_answered()
            .filter(|session| session.flow.borrow().active.elapsed() >= QUIET)?;
        self.answered.borrow_mut().pop_front();
        self.end(worker, &oldest, End::GaveWay);
        Some(())
    }

    /// It also drops the entries before that one, which no longer count.
    fn oldest_answered(&self) -> Option<Rc<UdpSession>> {
        let mut answered = self.answered.borrow_mut();
        let still_counts =
            |entry: &Weak<UdpSession>| entry.upgrade().filter(|session| session.can_give_way());
        while answered.pop_front_if(|entry| still_counts(entry).is_none()).is_some() {}
        answered.front().and_then(still_counts)
    }
}
