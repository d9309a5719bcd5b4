//! UDP. Each client gets a session with its own socket, which is connected to the backend. The
//! socket that a reply arrives on shows which client it is for.

mod giving_way;
mod moving;
mod offers;

pub use offers::OfferedSessions;

use giving_way::Exchange;

use super::{
    chooser::ProxiedService,
    counters::Direction,
    flow::{End, ProxyFlow, RefusalReason, SavedFlow},
    worker::Worker,
};
use crate::sys::{
    datagrams::{self, BATCH},
    socket::{Watched, discard_icmp_errors, report_icmp_errors, watch_shared},
};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket};
use std::{
    array,
    cell::{Cell, OnceCell, RefCell},
    collections::{HashMap, VecDeque},
    future::poll_fn,
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    pin::pin,
    ptr,
    rc::{Rc, Weak},
    sync::Arc,
    time::Instant,
};
use tokio::{
    io::Interest,
    task::{AbortHandle, spawn_local, yield_now},
    time::sleep_until,
};

/// A session's identity, with addresses as the listening socket gives them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
struct SessionKey {
    client: SocketAddr,
    /// For a wildcard listener: the address that the client sent to. Replies must come from it.
    local: Option<IpAddr>,
}

/// One listening socket and its sessions. The kernel always brings a client to the same socket.
pub struct UdpRelay {
    socket: Watched<Arc<Socket>>,
    pub address: SocketAddr,
    pub service: RefCell<Arc<ProxiedService>>,
    sessions: RefCell<HashMap<SessionKey, Rc<UdpSession>>>,
    /// The sessions that may give way to new ones, oldest first. Some have ended or gone on since.
    answered: RefCell<VecDeque<Weak<UdpSession>>>,
}

pub struct UdpSession {
    socket: Watched<Arc<Socket>>,
    flow: RefCell<ProxyFlow>,
    state: Cell<UdpSessionState>,
    /// A weak reference, so that the listening socket closes as soon as it is no longer served.
    relay: RefCell<Weak<UdpRelay>>,
    task: OnceCell<AbortHandle>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct UdpSessionState {
    key: SessionKey,
    /// The `replies` option: how many replies are expected for each request. The session ends when
    /// `owed`, the count of missing replies, reaches 0.
    replies: Option<u32>,
    owed: u64,
    /// It is among the [`OfferedSessions`].
    #[serde(default)]
    pub on_offer: bool,
    #[serde(default)]
    exchange: Exchange,
}

/// A session, as one process hands it to the next. Its socket travels beside it.
#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    pub flow: SavedFlow,
    pub state: UdpSessionState,
}

/// Registers a session's socket, which is connected to its backend.
pub fn watch_session(socket: Socket) -> io::Result<Watched<Arc<Socket>>> {
    report_icmp_errors(&socket, socket.domain()? == Domain::IPV6)?;
    watch_shared(socket.into())
}

impl UdpRelay {
    pub fn new(
        socket: Watched<Arc<Socket>>,
        address: SocketAddr,
        service: Arc<ProxiedService>,
    ) -> Self {
        Self {
            socket,
            address,
            service: service.into(),
            sessions: RefCell::default(),
            answered: RefCell::default(),
        }
    }

    pub async fn run(self: Rc<Self>, worker: Rc<Worker>) {
        while let Ok(mut ready) = poll_fn(|cx| self.socket.poll_read_ready(cx)).await {
            match self.forward_requests(&worker) {
                // Let the tasks that carry replies run, even during a flood.
                Ok(BATCH) => yield_now().await,
                Err(error) if error.kind() != ErrorKind::WouldBlock => {}
                _ => ready.clear_ready(),
            }
        }
    }

    /// Passes on one batch, with one system call for each client in it. Returns its size.
    fn forward_requests(self: &Rc<Self>, worker: &Rc<Worker>) -> io::Result<usize> {
        let batch = &mut *worker.batch.borrow_mut();
        let count = batch.receive(self.socket.get_ref())?;
        let key =
            |index| SessionKey { client: batch.sender(index), local: batch.destination(index) };
        let mut arrivals: Vec<_> = (0..count).map(|index| (key(index), index)).collect();
        arrivals.sort_unstable();
        let now = Instant::now();
        for group in arrivals.chunk_by(|a, b| a.0 == b.0) {
            let Some(session) = self.session(worker, group[0].0) else { continue };
            let payloads: [_; BATCH] = array::from_fn(|n| {
                group.get(n).map_or(&[][..], |&(_, index)| batch.payload(index))
            });
            session.flow.borrow_mut().active = now;
            if let Err(end) = session.send_requests(worker, &payloads[..group.len()]) {
                self.end(worker, &session, end);
            }
        }
        Ok(count)
    }

    /// Finds or opens the client's session. Returns `None` if the client is refused.
    fn session(self: &Rc<Self>, worker: &Rc<Worker>, key: SessionKey) -> Option<Rc<UdpSession>> {
        if let Some(session) = self.sessions.borrow().get(&key) {
            return Some(session.clone());
        }
        let service = self.service.borrow();
        let chooser = service.chooser.load_full()?;
        let local = (key.local.unwrap_or(self.address.ip()), self.address.port()).into();
        if let Some(session) = self.claim(worker, key.client, local) {
            return Some(session);
        }
        let (mut flow, room) = ProxyFlow::begin(&service, &chooser, key.client, local);
        let dialled = (flow
            .check_allowed(chooser.config())
            .and_then(|()| room.or_else(|full| self.make_room(worker).ok_or(full))))
        .and_then(|()| flow.dial(worker, &chooser, &mut Vec::new(), |_| Ok(())))
        .and_then(|socket| watch_session(socket).or(Err(RefusalReason::OutOfMemory)));
        if let Err(RefusalReason::OutOfDescriptors | RefusalReason::OutOfPorts) = dialled {
            // The socket closes a moment later, so this helps the next client.
            self.make_room(worker);
        }
        let socket = dialled.map_err(|refusal| flow.record(worker, End::Refused(refusal))).ok()?;
        flow.count_begun(worker);
        let state = UdpSessionState {
            key,
            replies: chooser.options.replies,
            owed: 0,
            on_offer: false,
            exchange: Exchange::New,
        };
        Some(self.insert(worker, flow, state, socket))
    }

    pub fn insert(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        flow: ProxyFlow,
        state: UdpSessionState,
        socket: Watched<Arc<Socket>>,
    ) -> Rc<UdpSession> {
        let session = Rc::new(UdpSession {
            socket,
            flow: flow.into(),
            state: state.into(),
            relay: RefCell::default(),
            task: OnceCell::new(),
        });
        let task = spawn_local(session.clone().run(worker.clone()));
        session.task.get_or_init(|| task.abort_handle());
        self.adopt(worker, &session);
        session
    }

    fn end(&self, worker: &Worker, session: &UdpSession, end: End) {
        let key = session.state.get().key;
        if !self.sessions.borrow().get(&key).is_some_and(|own| ptr::eq(&**own, session)) {
            return;
        }
        self.sessions.borrow_mut().remove(&key);
        session.withdraw_offer(worker);
        session.task.get().inspect(|task| task.abort());
        session.flow.borrow().record(worker, end);
    }

    pub fn sessions(&self) -> Vec<Rc<UdpSession>> {
        self.sessions.borrow().values().cloned().collect()
    }

    /// Ends the sessions that `condition` picks. A client's next datagram opens a new one.
    pub fn end_where(&self, worker: &Worker, end: End, condition: impl Fn(&ProxyFlow) -> bool) {
        for session in self.sessions().iter().filter(|session| condition(&session.flow.borrow())) {
            self.end(worker, session, end);
        }
    }
}

impl UdpSession {
    pub fn socket(&self) -> &Socket {
        self.socket.get_ref()
    }

    pub fn save(&self) -> SavedSession {
        SavedSession { flow: self.flow.borrow().save(), state: self.state.get() }
    }

    async fn run(self: Rc<Self>, worker: Rc<Worker>) {
        let relay = || self.relay.borrow().upgrade();
        let deadline = || self.flow.borrow().idle_deadline().into();
        let mut timer = pin!(sleep_until(deadline()));
        let end = loop {
            tokio::select! {
                biased;
                Ok(mut ready) = self.socket.ready(Interest::READABLE | Interest::ERROR) => {
                    match relay().map(|relay| self.return_replies(&worker, &relay)) {
                        Some(Ok(true)) => yield_now().await,
                        Some(Ok(false)) => ready.clear_ready(),
                        Some(Err(end)) => break end,
                        None => return,
                    }
                }
                () = &mut timer => match deadline() {
                    later if later > timer.deadline() => timer.as_mut().reset(later),
                    _ => break End::IdleTimeout,
                },
            }
        };
        relay().inspect(|relay| relay.end(&worker, &self, end));
    }

    fn send_requests(&self, worker: &Worker, payloads: &[&[u8]]) -> Result<(), End> {
        let send = |payloads: &[&[u8]]| datagrams::send(self.socket(), payloads, None, None);
        if let Some(error) = self.pass_on(worker, Direction::In, payloads, send) {
            self.handle_error(worker, &error)?;
        }
        self.note_exchange(Exchange::after_requests, payloads.len());
        self.update_owed_replies(|owed, each| owed + each * payloads.len() as u64)
    }

    /// Passes on one batch, and returns whether more may be waiting.
    fn return_replies(self: &Rc<Self>, worker: &Worker, relay: &UdpRelay) -> Result<bool, End> {
        let batch = &mut *worker.batch.borrow_mut();
        let count = match batch.receive(self.socket()) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return self.handle_error(worker, &error).map(|()| true),
        };
        let payloads: [_; BATCH] = array::from_fn(|index| batch.payload(index));
        let SessionKey { client, local } = self.state.get().key;
        self.pass_on(worker, Direction::Out, &payloads[..count], |payloads| {
            datagrams::send(relay.socket.get_ref(), payloads, Some(client), local)
        });
        let mut flow = self.flow.borrow_mut();
        flow.active = Instant::now();
        flow.report_success(worker);
        self.update_owed_replies(|owed, _| owed.saturating_sub(count as u64))?;
        if self.note_exchange(Exchange::after_replies, count) == Exchange::Answered {
            relay.list_as_answered(self);
        }
        Ok(count == BATCH)
    }

    /// Sends and counts `payloads`. A datagram that cannot be sent is dropped, as a congested
    /// router would do. Returns the last error.
    fn pass_on(
        &self,
        worker: &Worker,
        direction: Direction,
        mut payloads: &[&[u8]],
        send: impl Fn(&[&[u8]]) -> io::Result<usize>,
    ) -> Option<io::Error> {
        let (mut flow, mut failure) = (self.flow.borrow_mut(), None);
        while !payloads.is_empty() {
            let done = match send(payloads) {
                Ok(sent) => {
                    let bytes: usize = payloads[..sent].iter().map(|payload| payload.len()).sum();
                    flow.count_traffic(worker, direction, sent as u64, bytes as u64);
                    sent
                }
                Err(error) => {
                    worker.refuse(&flow.service, RefusalReason::SendFailed, 1);
                    failure = Some(error);
                    1
                }
            };
            payloads = &payloads[done..];
        }
        failure
    }

    fn has_stale_source(&self) -> bool {
        let own = self.socket().local_addr().ok().and_then(|own| own.as_socket());
        let backend = self.flow.borrow().backend.as_ref().map(|backend| backend.address);
        let now = backend.and_then(|backend| crate::net::source_towards(backend).ok());
        now.is_some_and(|now| own.is_some_and(|own| own.ip() != now))
    }

    /// Counts `error` against the backend if it says that the backend cannot be reached.
    fn handle_error(&self, worker: &Worker, error: &io::Error) -> Result<(), End> {
        let by_icmp = discard_icmp_errors(self.socket());
        let ends = match error.raw_os_error().unwrap_or(0) {
            libc::ECONNREFUSED => true,
            // These errors may be brief (RFC 1122, 3.2.2.1), so the session stays until the backend
            // is ejected.
            libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EHOSTDOWN | libc::ENONET if by_icmp => {
                false
            }
            libc::ENOPROTOOPT | libc::EACCES if by_icmp => false,
            // This host has lost its route, or the session's source address, which is not the
            // backend's fault. A new socket helps only if there is now a route from another
            // address.
            libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EINVAL => {
                let end = End::Refused(RefusalReason::SendFailed);
                return if self.has_stale_source() { Err(end) } else { Ok(()) };
            }
            _ => return Ok(()),
        };
        self.flow.borrow().report_failure(worker);
        if ends { Err(End::Refused(RefusalReason::ConnectFailed)) } else { Ok(()) }
    }

    /// Sets the count of missing replies to `update(count, replies for each request)`. The session
    /// ends when the count is 0.
    fn update_owed_replies(&self, update: impl FnOnce(u64, u64) -> u64) -> Result<(), End> {
        let state = self.state.get();
        let Some(each) = state.replies else { return Ok(()) };
        let owed = update(state.owed, each.into());
        self.state.set(UdpSessionState { owed, ..state });
        if owed == 0 { Err(End::Closed) } else { Ok(()) }
    }
}
