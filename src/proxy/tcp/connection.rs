//! One TCP connection, from accept to close: admit, read a PROXY header, connect, relay.

mod saved;

pub use saved::SavedConnection;

use super::{
    header,
    peer::{Peer, reset_on_close},
    stream::{Buffers, Stream, StreamError},
};
use crate::{
    proxy::{
        chooser::Chooser,
        counters::Direction,
        flow::{End, Ends, ProxyFlow, RefusalReason},
        listener::set_connection_options,
        worker::Worker,
    },
    sys::socket::{defer_handshake_ack, unacknowledged},
};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::{
    io::{self, ErrorKind},
    mem,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

/// After one side resets, the other side still gets the bytes that were sent before. If it takes
/// none for this long, the rest are dropped.
const SALVAGE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connection {
    pub flow: ProxyFlow,
    stage: ConnectionStage,
    client: Peer,
    backend: Option<Peer>,
    /// From client to backend. The streams are boxed because they then fill gaps between the
    /// runtime's aligned allocations. That makes an idle connection an eighth smaller.
    upstream: Box<Stream>,
    downstream: Box<Stream>,
    /// When the current stage times out. `Relaying` uses the idle timeout instead.
    due: Instant,
    /// Backends that could not be reached.
    tried: Vec<SocketAddr>,
    /// The count of unacknowledged bytes when it was last read. If it changes, a slow reader is
    /// still reading.
    queued: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ConnectionStage {
    Accepted,
    AwaitingHeader,
    Connecting,
    Relaying,
    /// One side has reset. The other side gets the bytes that were sent before that, and then a
    /// reset.
    Salvaging {
        failed: ConnectionSide,
        /// The failed side sent a FIN before its reset, so the other side gets a FIN too.
        finished: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ConnectionSide {
    Client,
    Backend,
}

/// `Ok` once the stage has changed, `Err` when the connection is over.
type StageResult = Result<(), End>;

impl From<RefusalReason> for End {
    fn from(refusal: RefusalReason) -> Self {
        Self::Refused(refusal)
    }
}

impl Connection {
    pub fn accepted(flow: ProxyFlow, socket: Socket) -> io::Result<Self> {
        Ok(Self {
            stage: ConnectionStage::Accepted,
            client: Peer::new(socket)?,
            backend: None,
            upstream: Box::default(),
            downstream: Box::default(),
            due: flow.idle_deadline(),
            tried: Vec::new(),
            queued: 0,
            flow,
        })
    }

    /// Does all the work that is possible without blocking. If [`Self::deadline`] comes before it
    /// is ready, call [`Self::expire`].
    pub fn poll(&mut self, worker: &Worker, buffers: &mut Buffers, cx: &mut Context) -> Poll<End> {
        loop {
            let step = match self.stage {
                ConnectionStage::Accepted => self.admit(worker, buffers),
                ConnectionStage::AwaitingHeader => ready!(self.poll_header(worker, buffers, cx)),
                ConnectionStage::Connecting => ready!(self.poll_connect(worker, buffers, cx)),
                ConnectionStage::Relaying => ready!(self.poll_relay(worker, buffers, cx)),
                ConnectionStage::Salvaging { failed, finished } => {
                    ready!(self.poll_salvage(worker, buffers, failed, finished))
                }
            };
            if let Err(end) = step {
                return Poll::Ready(end);
            }
        }
    }

    fn chooser(&self) -> Result<Arc<Chooser>, RefusalReason> {
        self.flow.service.chooser.load_full().ok_or(RefusalReason::NoBackend)
    }

    fn admit(&mut self, worker: &Worker, buffers: &mut Buffers) -> StageResult {
        let chooser = self.chooser()?;
        let options = &chooser.options;
        if options.accept_proxy.iter().any(|network| network.contains(&self.flow.client.ip())) {
            (self.stage, self.due) =
                (ConnectionStage::AwaitingHeader, Instant::now() + options.connect_timeout);
            return Ok(());
        }
        // If the client's request has already arrived, it can be sent with the last ACK of the
        // backend's handshake.
        match self.upstream.read_ahead(&self.client, buffers) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(End::ClientReset),
            _ => self.open(worker, &chooser, (self.flow.client, self.flow.local)),
        }
    }

    fn poll_header(
        &mut self,
        worker: &Worker,
        buffers: &mut Buffers,
        cx: &mut Context,
    ) -> Poll<StageResult> {
        let header = loop {
            match ready!(self.upstream.poll_read_ahead(&self.client, buffers, cx)) {
                // A health check that connects and closes is not counted as a bad header.
                Ok(0) if !self.upstream.holds_bytes() => return Poll::Ready(Err(End::Closed)),
                Ok(0) => return Poll::Ready(Err(RefusalReason::BadProxyHeader.into())),
                Ok(_) => {}
                Err(_) => return Poll::Ready(Err(End::ClientReset)),
            }
            if let Some(header) = header::parse(self.upstream.held())? {
                break header;
            }
        };
        self.upstream.hold(self.upstream.held()[header.len..].to_vec());
        self.upstream.uncounted -= header.len as u64;
        let ends = header.ends.unwrap_or((self.flow.client, self.flow.local));
        self.flow.client = ends.0;
        Poll::Ready(self.open(worker, &*self.chooser()?, ends))
    }

    /// Checks the client and connects to a backend. The real client is known by now.
    fn open(&mut self, worker: &Worker, chooser: &Chooser, ends: Ends) -> StageResult {
        self.flow.check_allowed(chooser.config())?;
        if let Some(version) = chooser.options.send_proxy {
            self.upstream.hold([&header::encode(version, ends), self.upstream.held()].concat());
        }
        self.dial(worker, chooser)
    }

    fn dial(&mut self, worker: &Worker, chooser: &Chooser) -> StageResult {
        let (options, speaks_first) = (&chooser.options, self.upstream.holds_bytes());
        self.flow.active = Instant::now();
        let socket = self.flow.dial(worker, chooser, &mut self.tried, |socket| {
            set_connection_options(socket, options.keepalive)?;
            if speaks_first { defer_handshake_ack(socket) } else { Ok(()) }
        })?;
        self.backend = Some(Peer::new(socket).or(Err(RefusalReason::OutOfMemory))?);
        (self.stage, self.due) =
            (ConnectionStage::Connecting, self.flow.active + options.connect_timeout);
        Ok(())
    }

    fn poll_connect(
        &mut self,
        worker: &Worker,
        buffers: &mut Buffers,
        cx: &mut Context,
    ) -> Poll<StageResult> {
        let backend = self.backend.as_ref().expect("dialled");
        // A write succeeds only on a connected socket, so a failed connect has sent nothing.
        let connected = ready!(match self.upstream.holds_bytes() {
            true => self.upstream.poll_write(backend, buffers, cx),
            false => backend.poll_connected(cx),
        });
        match connected {
            Ok(()) => self.stage = ConnectionStage::Relaying,
            // The backend accepted and then reset. It may have sent something for the client first.
            Err(error)
                if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) =>
            {
                self.fail(ConnectionSide::Backend, &error);
            }
            Err(_) => return Poll::Ready(self.retry(worker)),
        }
        self.tried = Vec::new();
        self.flow.service.counters.count_connect(self.flow.active.elapsed());
        self.flow.count_begun(worker);
        self.flow.report_success(worker);
        Poll::Ready(Ok(()))
    }

    fn retry(&mut self, worker: &Worker) -> StageResult {
        self.flow.report_failure(worker);
        self.tried.extend(self.flow.backend.as_ref().map(|backend| backend.address));
        self.backend = None;
        self.dial(worker, &*self.chooser()?)
    }

    fn poll_relay(
        &mut self,
        worker: &Worker,
        buffers: &mut Buffers,
        cx: &mut Context,
    ) -> Poll<StageResult> {
        let outcome = self.poll_streams(buffers, cx);
        self.count(worker);
        Poll::Ready(match ready!(outcome) {
            Ok(()) => Err(End::Closed),
            Err((side, error)) => {
                self.fail(side, &error);
                Ok(())
            }
        })
    }

    /// Ready once both sides have finished, or one has failed.
    fn poll_streams(
        &mut self,
        buffers: &mut Buffers,
        cx: &mut Context,
    ) -> Poll<Result<(), (ConnectionSide, io::Error)>> {
        let (client, backend) = (&self.client, self.backend.as_ref().expect("connected"));
        let blame = |source, sink| {
            move |fault| match fault {
                StreamError::Source(error) => (source, error),
                StreamError::Sink(error) => (sink, error),
            }
        };
        let (up, down) = (
            blame(ConnectionSide::Client, ConnectionSide::Backend),
            blame(ConnectionSide::Backend, ConnectionSide::Client),
        );
        let sent = self.upstream.poll_relay(client, backend, buffers, cx).map_err(up)?;
        let answered = self.downstream.poll_relay(backend, client, buffers, cx).map_err(down)?;
        if sent.is_ready() && answered.is_ready() {
            // Closing the sockets sends any FIN that is still owed.
            return Poll::Ready(Ok(()));
        }
        self.upstream.shut(backend).map_err(up)?;
        self.downstream.shut(client).map_err(down)?;
        for (stream, source, side) in [
            (&self.upstream, client, ConnectionSide::Client),
            (&self.downstream, backend, ConnectionSide::Backend),
        ] {
            if !stream.is_reading()
                && let Poll::Ready(error) = source.poll_failure(cx)
            {
                return Poll::Ready(Err((side, error)));
            }
        }
        Poll::Pending
    }

    /// Whether a short message waits for [`Self::write_deferred`].
    pub fn has_deferred(&self) -> bool {
        self.stage == ConnectionStage::Relaying
            && (self.upstream.deferred || self.downstream.deferred)
    }

    /// Returns whether all went out. If not, the connection must be polled.
    pub fn write_deferred(&mut self, buffers: &mut Buffers) -> bool {
        let (ConnectionStage::Relaying, Some(backend)) = (self.stage, &self.backend) else {
            return true;
        };
        if let Err(error) = self.upstream.write_deferred(backend, buffers) {
            self.fail(ConnectionSide::Backend, &error);
        } else if let Err(error) = self.downstream.write_deferred(&self.client, buffers) {
            self.fail(ConnectionSide::Client, &error);
        }
        self.stage == ConnectionStage::Relaying
            && !self.upstream.holds_bytes()
            && !self.downstream.holds_bytes()
    }

    fn count(&mut self, worker: &Worker) {
        let mut active = false;
        for (stream, direction) in
            [(&mut self.upstream, Direction::In), (&mut self.downstream, Direction::Out)]
        {
            active |= mem::take(&mut stream.moved);
            if stream.uncounted > 0 {
                self.flow.count_traffic(worker, direction, 0, mem::take(&mut stream.uncounted));
            }
        }
        if active {
            self.flow.active = Instant::now();
        }
    }

    fn fail(&mut self, failed: ConnectionSide, error: &io::Error) {
        // Linux reports a reset that follows the peer's FIN as a broken pipe.
        self.stage =
            ConnectionStage::Salvaging { failed, finished: error.kind() == ErrorKind::BrokenPipe };
        self.flow.active = Instant::now();
    }

    /// Sending a reset would discard the bytes that the other side has not received yet. So this
    /// stage waits until the last byte is acknowledged. The kernel has no event for that, so it
    /// polls on a timer.
    fn poll_salvage(
        &mut self,
        worker: &Worker,
        buffers: &mut Buffers,
        failed: ConnectionSide,
        finished: bool,
    ) -> Poll<StageResult> {
        let backend = self.backend.as_ref().expect("connected");
        let (stream, from, to, end) = match failed {
            ConnectionSide::Client => (&mut self.upstream, &self.client, backend, End::ClientReset),
            ConnectionSide::Backend => {
                (&mut self.downstream, backend, &self.client, End::BackendReset)
            }
        };
        let passed = stream.salvage(from, to, buffers);
        let sink_failed = passed.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
            || (finished && stream.shut(to).is_err())
            || to.has_failed();
        let queued = unacknowledged(to.socket()).unwrap_or(0);
        self.count(worker);
        self.note_queue(queued);
        let stalled = self.flow.active.elapsed();
        if sink_failed || (passed.is_ok() && queued == 0) || stalled > SALVAGE_TIMEOUT {
            return Poll::Ready(Err(end));
        }
        self.due = Instant::now() + (stalled / 4).max(Duration::from_millis(2));
        Poll::Pending
    }

    /// If the count of bytes that the kernel still has to deliver has changed, the flow is not
    /// idle.
    fn note_queue(&mut self, queued: u32) {
        if mem::replace(&mut self.queued, queued) != queued {
            self.flow.active = Instant::now();
        }
    }

    pub fn deadline(&self) -> Instant {
        if self.stage == ConnectionStage::Relaying { self.flow.idle_deadline() } else { self.due }
    }

    pub fn expire(&mut self, worker: &Worker) -> StageResult {
        match self.stage {
            ConnectionStage::Accepted | ConnectionStage::Salvaging { .. } => Ok(()),
            ConnectionStage::AwaitingHeader => Err(RefusalReason::BadProxyHeader.into()),
            ConnectionStage::Connecting => self.retry(worker),
            ConnectionStage::Relaying => {
                let queued = self.sockets().filter_map(|socket| unacknowledged(socket).ok());
                self.note_queue(queued.fold(0, u32::wrapping_add));
                if self.deadline() > Instant::now() { Ok(()) } else { Err(End::IdleTimeout) }
            }
        }
    }

    /// The client's socket, then the backend's if there is one.
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        [Some(&self.client), self.backend.as_ref()].into_iter().flatten().map(Peer::socket)
    }

    pub fn close(self, worker: &Worker, end: End) {
        if !matches!(end, End::Closed | End::HandedOver) {
            self.sockets().for_each(reset_on_close);
        }
        self.flow.record(worker, end);
    }
}
