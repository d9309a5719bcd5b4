//! Accepting TCP connections, and the table in which a worker keeps them.
//!
//! A connection's state lives in the table and its task only drives it, so that a job can end or
//! hand over any connection at any stage without the task's help.

mod connection;
mod header;
mod pipe;
mod stream;

pub use connection::{Connection, SavedConnection};

use super::{
    descriptors::Descriptors,
    flow::{End, Flow, Refusal},
    route::Service,
    worker::Worker,
};
use crate::sys::socket::Watched;
use slab::Slab;
use socket2::Socket;
use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};
use stream::Buffers;
use tokio::{
    task::{AbortHandle, spawn_local},
    time::{Sleep, sleep, sleep_until},
};

/// How long to leave clients in the queue when there is nothing to accept them with.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

/// The most connections taken from a listener that is closing, so that a flood cannot hold it open.
const LAST_ACCEPTS: usize = 65_536;

/// One listening socket.
pub struct Acceptor {
    pub socket: Watched<Arc<Socket>>,
    pub address: SocketAddr,
    pub service: Arc<Service>,
}

impl Acceptor {
    pub async fn run(self: Rc<Self>, worker: Rc<Worker>) {
        while let Ok(mut ready) = poll_fn(|cx| self.socket.poll_read_ready(cx)).await {
            match self.accept(&worker) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready.clear_ready(),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) => sleep(SHORTAGE_PAUSE).await,
            }
        }
    }

    /// Takes the connections that closing the socket would reset.
    pub fn accept_queued(&self, worker: &Rc<Worker>) {
        let _ = (0..LAST_ACCEPTS).try_for_each(|_| self.accept(worker));
    }

    fn accept(&self, worker: &Rc<Worker>) -> io::Result<()> {
        let (socket, client) =
            self.socket.get_ref().accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        let local = match self.address.ip().is_unspecified() {
            true => socket.local_addr()?.as_socket(),
            false => Some(self.address),
        };
        let route = self.service.route.load();
        let (Some(route), Some(client), Some(local)) = (&*route, client.as_socket(), local) else {
            unreachable!("a listener has a route, and IP addresses");
        };
        let (flow, room) = Flow::begin(&self.service, route.config(), client, local);
        let spare = worker.shared.descriptors.check(&socket).or(Err(Refusal::OutOfDescriptors));
        match room.and(spare) {
            Ok(()) => Connections::insert(worker, Connection::accepted(flow, socket)?),
            Err(refusal) => {
                connection::reset_on_close(&socket);
                flow.record(worker, End::Refused(refusal));
            }
        }
        Ok(())
    }
}

/// A worker's connections, and the buffers that they take turns with.
pub struct Connections {
    table: RefCell<Slab<(Connection, AbortHandle)>>,
    buffers: RefCell<Buffers>,
}

impl Connections {
    pub fn new(descriptors: Descriptors) -> Self {
        Self { table: RefCell::default(), buffers: RefCell::new(Buffers::new(descriptors)) }
    }

    pub fn insert(worker: &Rc<Worker>, connection: Connection) {
        let mut table = worker.connections.table.borrow_mut();
        let (key, worker) = (table.vacant_key(), worker.clone());
        let task = spawn_local(async move {
            let mut timer = pin!(sleep_until(worker.connections.deadline(key)));
            let end = poll_fn(|cx| worker.connections.poll(&worker, key, timer.as_mut(), cx)).await;
            let (connection, _) = worker.connections.table.borrow_mut().remove(key);
            connection.close(&worker, end);
        });
        table.insert((connection, task.abort_handle()));
    }

    fn deadline(&self, key: usize) -> tokio::time::Instant {
        self.table.borrow()[key].0.deadline().into()
    }

    fn poll(
        &self,
        worker: &Worker,
        key: usize,
        mut timer: Pin<&mut Sleep>,
        cx: &mut Context,
    ) -> Poll<End> {
        let (connection, _) = &mut self.table.borrow_mut()[key];
        let buffers = &mut self.buffers.borrow_mut();
        loop {
            if let Poll::Ready(end) = connection.poll(worker, buffers, cx) {
                return Poll::Ready(end);
            }
            // Traffic keeps putting the deadline off. The timer follows only once it has fired.
            let deadline = connection.deadline().into();
            if deadline < timer.deadline() || timer.is_elapsed() && deadline > timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            ready!(timer.as_mut().poll(cx));
            if deadline <= timer.deadline()
                && let Err(end) = connection.expire(worker)
            {
                return Poll::Ready(end);
            }
        }
    }

    /// Resets the connections that `condition` picks.
    pub fn end_where(&self, worker: &Worker, end: End, condition: impl Fn(&Flow) -> bool) {
        let mut table = self.table.borrow_mut();
        let picked = table.iter().filter(|(_, (connection, _))| condition(&connection.flow));
        for key in picked.map(|(key, _)| key).collect::<Vec<_>>() {
            let (connection, task) = table.remove(key);
            // An aborted task is never polled again, so its key is free for another.
            task.abort();
            connection.close(worker, end);
        }
    }

    /// Lends every connection to `visit`.
    pub fn with_all<T>(&self, visit: impl FnOnce(Vec<&mut Connection>) -> T) -> T {
        visit(self.table.borrow_mut().iter_mut().map(|(_, (connection, _))| connection).collect())
    }
}
