//! TCP. This file accepts connections; `connection.rs` follows one from there.

mod connection;
mod header;
mod peer;
mod pipe;
mod stream;
mod table;

pub use connection::{Connection, SavedConnection};
pub use table::Connections;

use super::{
    chooser::ProxiedService,
    flow::{End, ProxyFlow, RefusalReason},
    worker::Worker,
};
use crate::sys::socket::Watched;
use socket2::Socket;
use std::{cell::RefCell, future::poll_fn, io, net::SocketAddr, rc::Rc, sync::Arc, time::Duration};
use tokio::time::sleep;

/// How long to pause when `accept` fails for lack of descriptors or memory. Clients wait in the
/// queue meanwhile.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

/// The most connections taken from a listener that is closing, so that a flood cannot hold it open.
const LAST_ACCEPTS: usize = 65_536;

/// One listening socket.
pub struct TcpAcceptor {
    pub socket: Watched<Arc<Socket>>,
    pub address: SocketAddr,
    pub service: RefCell<Arc<ProxiedService>>,
}

impl TcpAcceptor {
    pub async fn run(self: Rc<Self>, worker: Rc<Worker>) {
        while let Ok(mut ready) = poll_fn(|cx| self.socket.poll_read_ready(cx)).await {
            match self.accept(&worker) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready.clear_ready(),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // No client is refused here, so this only logs the warning.
                    RefusalReason::shortage(&error)
                        .inspect(|&why| worker.refuse(&self.service.borrow(), why, 0));
                    sleep(SHORTAGE_PAUSE).await;
                }
            }
        }
    }

    /// Accepts the queued connections, which would be reset when the socket closes.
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
        let service = self.service.borrow();
        let chooser = service.chooser.load();
        let (Some(chooser), Some(client), Some(local)) = (&*chooser, client.as_socket(), local)
        else {
            unreachable!("a listener has a chooser, and IP addresses");
        };
        let (flow, room) = ProxyFlow::begin(&service, chooser, client, local);
        let spare =
            worker.shared.descriptors.check(&socket).or(Err(RefusalReason::OutOfDescriptors));
        match room.and(spare) {
            Ok(()) => Connections::insert(worker, Connection::accepted(flow, socket)?),
            Err(refusal) => {
                peer::reset_on_close(&socket);
                flow.record(worker, End::Refused(refusal));
            }
        }
        Ok(())
    }
}
