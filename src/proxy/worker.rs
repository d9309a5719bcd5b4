//! The worker threads. Each has a tokio runtime of its own and owns its flows, so relaying takes
//! no lock. Other threads reach a worker only by sending it a job.

use super::{
    access_log::AccessLog,
    chooser::ProxiedService,
    descriptors::Descriptors,
    flow::{End, ProxyFlow, RefusalReason, ServiceByListener},
    tcp, udp,
};
use crate::{
    config::{Listener, Protocol},
    plane::Feedback,
    sys,
};
use socket2::Socket;
use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    io,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};
use tokio::{
    runtime::{Builder, LocalOptions, LocalRuntime},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::{JoinHandle, spawn_local},
};

/// How many tasks run between two polls for new events. It is high enough that a burst is seldom
/// split.
const BURST: u32 = 256;

/// The least time between two warnings of a shortage.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// What all workers have in common.
pub struct WorkerContext {
    pub workers: usize,
    pub feedback: Feedback,
    pub descriptors: Descriptors,
    pub access_log: Option<AccessLog>,
    pub offers: udp::OfferedSessions,
    pub last_warning: Mutex<Option<Instant>>,
}

pub struct Worker {
    pub index: usize,
    pub shared: Arc<WorkerContext>,
    pub connections: tcp::Connections,
    pub batch: RefCell<sys::datagrams::Batch>,
    /// While this is set the worker runs jobs and nothing else, so no byte moves.
    pub frozen: Cell<bool>,
    /// By listener, then by the socket's index among that listener's sockets.
    listeners: RefCell<HashMap<Listener, HashMap<usize, Listening>>>,
    /// Tasks that must be gone, with their sockets, before the current job counts as done.
    closing: RefCell<Vec<JoinHandle<()>>>,
}

struct Listening {
    task: JoinHandle<()>,
    kind: ListenerKind,
}

enum ListenerKind {
    Tcp(Rc<tcp::TcpAcceptor>),
    Udp(Rc<udp::UdpRelay>),
}

impl Worker {
    /// Serves this worker's share of a listener's sockets. After an upgrade to fewer threads there
    /// are more sockets than workers, because closing one would reset the clients in its queue. For
    /// a socket that is already served, only the service changes.
    pub fn listen(
        self: &Rc<Self>,
        listen: Listener,
        sockets: &[Arc<Socket>],
        service: &Arc<ProxiedService>,
    ) -> io::Result<()> {
        for (place, socket) in
            sockets.iter().enumerate().skip(self.index).step_by(self.shared.workers)
        {
            if let Some(served) =
                self.listeners.borrow().get(&listen).and_then(|all| all.get(&place))
            {
                match &served.kind {
                    ListenerKind::Tcp(acceptor) => acceptor.service.replace(service.clone()),
                    ListenerKind::Udp(relay) => relay.service.replace(service.clone()),
                };
                continue;
            }
            let (socket, service) = (sys::socket::watch_shared(socket.clone())?, service.clone());
            let address = listen.address;
            let (task, kind) = match listen.protocol {
                Protocol::Tcp => {
                    let acceptor =
                        Rc::new(tcp::TcpAcceptor { socket, address, service: service.into() });
                    (spawn_local(acceptor.clone().run(self.clone())), ListenerKind::Tcp(acceptor))
                }
                Protocol::Udp => {
                    let relay = Rc::new(udp::UdpRelay::new(socket, address, service));
                    (spawn_local(relay.clone().run(self.clone())), ListenerKind::Udp(relay))
                }
            };
            let mut listeners = self.listeners.borrow_mut();
            listeners.entry(listen).or_default().insert(place, Listening { task, kind });
        }
        Ok(())
    }

    /// Stops serving a listener. Its TCP connections continue, including the queued ones. Its UDP
    /// sessions continue only if another listener has a socket that they can reply from.
    pub fn stop_listening(self: &Rc<Self>, listen: Listener) {
        let sockets = self.listeners.borrow_mut().remove(&listen).unwrap_or_default();
        for (place, Listening { task, kind }) in sockets {
            match kind {
                ListenerKind::Tcp(_) if self.frozen.get() => {}
                ListenerKind::Tcp(acceptor) => acceptor.accept_queued(self),
                ListenerKind::Udp(relay) => relay.close(self, place),
            }
            task.abort();
            self.closing.borrow_mut().push(task);
        }
    }

    /// The UDP sockets served here, each with its index among its listener's sockets.
    pub fn relays(&self) -> Vec<(usize, Rc<udp::UdpRelay>)> {
        let listeners = self.listeners.borrow();
        let relays = listeners.values().flatten().filter_map(|(&place, one)| match &one.kind {
            ListenerKind::Udp(relay) => Some((place, relay.clone())),
            ListenerKind::Tcp(_) => None,
        });
        relays.collect()
    }

    /// A socket of the UDP listener that takes datagrams for `local`. The one with index `place` is
    /// preferred, if this worker has it.
    pub fn relay_for(&self, local: SocketAddr, place: usize) -> Option<Rc<udp::UdpRelay>> {
        let listeners = self.listeners.borrow();
        let sockets = Listener::covering(Protocol::Udp, local).find_map(|at| listeners.get(&at))?;
        match &sockets.get(&place).or_else(|| sockets.values().next())?.kind {
            ListenerKind::Udp(relay) => Some(relay.clone()),
            ListenerKind::Tcp(_) => None,
        }
    }

    /// Offers the sessions of UDP listeners that are about to close to all workers.
    pub fn offer_sessions(self: &Rc<Self>, closing: &[Listener]) {
        for (_, relay) in self.relays() {
            if closing.contains(&Listener { protocol: Protocol::Udp, address: relay.address }) {
                relay.sessions().iter().for_each(|session| session.offer(self));
            }
        }
    }

    /// Moves each flow to the service that now has its listener.
    pub fn follow_listeners(&self, by_listener: &ServiceByListener) {
        let workers = self.shared.workers;
        self.connections.with_all(|all| {
            all.into_iter()
                .for_each(|connection| connection.flow.follow_listener(by_listener, workers));
        });
        self.relays().iter().for_each(|(_, relay)| relay.follow_listeners(by_listener, workers));
    }

    /// Ends the flows that `condition` picks. TCP connections are reset.
    pub fn end_where(&self, end: End, condition: impl Fn(&ProxyFlow) -> bool) {
        self.connections.end_where(self, end, &condition);
        for (_, relay) in self.relays() {
            relay.end_where(self, end, &condition);
        }
    }

    /// Counts refusals. If the cause is a shortage that the operator can fix, it also logs a
    /// warning, at a limited rate.
    pub fn refuse(&self, service: &ProxiedService, refusal: RefusalReason, count: u64) {
        service.counters.count_refusals(refusal, count);
        let advice = match refusal {
            RefusalReason::OutOfDescriptors => {
                "out of file descriptors: raise the hard limit (ulimit -n)"
            }
            RefusalReason::OutOfPorts => "out of source ports: widen net.ipv4.ip_local_port_range",
            RefusalReason::OutOfMemory => "the kernel is out of memory for sockets",
            _ => return,
        };
        let Ok(mut last) = self.shared.last_warning.try_lock() else { return };
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!(service = ?service.name, "refusing new flows, {advice}");
        }
    }

    fn run(self: Rc<Self>, runtime: &LocalRuntime, mut jobs: UnboundedReceiver<Job>) {
        runtime.spawn_local(tcp::Connections::run_housekeeper(self.clone()));
        loop {
            let next = match self.frozen.get() {
                true => jobs.blocking_recv(),
                false => runtime.block_on(jobs.recv()),
            };
            let Some(job) = next else { return };
            let reply = {
                let _context = runtime.enter();
                job(&self)
            };
            if !self.frozen.get() {
                for task in self.closing.take() {
                    drop(runtime.block_on(task));
                }
            }
            reply();
        }
    }
}

/// Work for a worker's thread. It returns a function that reports its result to the sender.
type Job = Box<dyn FnOnce(&Rc<Worker>) -> Box<dyn FnOnce()> + Send>;

/// The worker threads, which end when this is dropped.
pub struct Workers {
    mailboxes: Vec<UnboundedSender<Job>>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Workers {
    pub fn start(shared: &Arc<WorkerContext>) -> io::Result<Self> {
        let mut workers = Self { mailboxes: Vec::new(), threads: Vec::new() };
        for index in 0..shared.workers {
            let (mailbox, jobs) = unbounded_channel();
            let (report_failure, failure) = mpsc::channel();
            let shared = shared.clone();
            let thread =
                thread::Builder::new().name(format!("proxy-{index}")).spawn(move || {
                    let mut builder = Builder::new_current_thread();
                    builder.event_interval(BURST);
                    let runtime = match builder.enable_all().build_local(LocalOptions::default()) {
                        Ok(runtime) => runtime,
                        Err(error) => return drop(report_failure.send(error)),
                    };
                    drop(report_failure);
                    let worker = Worker {
                        index,
                        connections: tcp::Connections::new(shared.descriptors),
                        shared,
                        batch: RefCell::new(sys::datagrams::Batch::new()),
                        frozen: Cell::new(false),
                        listeners: RefCell::default(),
                        closing: RefCell::default(),
                    };
                    Rc::new(worker).run(&runtime, jobs);
                })?;
            workers.mailboxes.push(mailbox);
            workers.threads.push(thread);
            if let Ok(error) = failure.recv() {
                return Err(error);
            }
        }
        Ok(workers)
    }

    /// Runs `job` on every worker at once, and returns when all have finished.
    pub fn each<T: Send + 'static>(
        &self,
        job: impl Fn(&Rc<Worker>) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let job = Arc::new(job);
        let pending = (0..self.mailboxes.len()).map(|index| {
            let job = job.clone();
            self.send(index, move |worker| job(worker))
        });
        pending.collect::<Vec<_>>().into_iter().map(|outcome| outcome()).collect()
    }

    /// Starts `job` on one worker. Returns a function that waits for the result.
    pub fn send<T: Send + 'static, F: FnOnce(&Rc<Worker>) -> T + Send + 'static>(
        &self,
        index: usize,
        job: F,
    ) -> impl FnOnce() -> T + use<T, F> {
        let (reply, outcome) = mpsc::channel();
        let _ = self.mailboxes[index].send(Box::new(move |worker| {
            let value = job(worker);
            Box::new(move || drop(reply.send(value)))
        }));
        move || outcome.recv().expect("workers run until they are dropped")
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.mailboxes.clear();
        for thread in self.threads.drain(..) {
            drop(thread.join());
        }
    }
}
