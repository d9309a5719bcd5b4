//! Sends health checks of direct-return backends the way that their traffic goes.

use super::Maps;
use crate::{config::ForwardMode, net};
use arc_swap::ArcSwapOption;
use maglev_packet::{
    Protocol,
    stages::probe,
    state::{backend::BackendId, probes},
};
use socket2::Socket;
use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

/// Small enough to fit in any tunnel on a link of 1,280 bytes.
const SEGMENT: u32 = 1140;

/// A mode, a service's address and a backend's.
pub(super) type CheckPath = (ForwardMode, IpAddr, IpAddr);

/// The ways that the packet path can steer a check, as of its latest change.
#[derive(Default)]
pub struct Steering(ArcSwapOption<(Arc<Maps>, HashMap<CheckPath, BackendId>)>);

/// Keeps a check's packets steered. Dropping it ends the connection first.
pub struct Steered {
    maps: Arc<Maps>,
    socket: Socket,
    port: u16,
}

impl Steering {
    pub(super) fn set(&self, ways: Option<(Arc<Maps>, HashMap<CheckPath, BackendId>)>) {
        self.0.store(ways.map(Arc::new));
    }

    /// A socket for checking `backend`, and the address to connect it to, if it can be steered.
    pub fn open(
        &self,
        (forward, service): (ForwardMode, IpAddr),
        backend: SocketAddr,
        protocol: Protocol,
    ) -> io::Result<Option<(Socket, SocketAddr, Steered)>> {
        let ways = self.0.load();
        let way = (forward, service, backend.ip());
        let Some((maps, &id)) =
            ways.as_deref().and_then(|(maps, ids)| Some((maps, ids.get(&way)?)))
        else {
            return Ok(None);
        };
        let stand_in = probe::stand_in(service.into(), backend.ip().into()).into();
        let to = SocketAddr::new(stand_in, backend.port());
        if stand_in != backend.ip() && net::source_towards(to).is_err() {
            return Ok(None);
        }
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // A TCP check and a UDP one can be given the same port number, though seldom twice.
        for _ in 0..8 {
            let socket = net::socket(to, protocol)?;
            if protocol == Protocol::Tcp {
                socket.set_tcp_mss(SEGMENT)?;
            }
            socket.bind(&SocketAddr::new(any, 0).into())?;
            let port = socket.local_addr()?.as_socket().map_or(0, |local| local.port());
            let copy = socket.try_clone()?;
            if probes::register(&**maps, port, protocol as u8, to.port(), id) {
                return Ok(Some((socket, to, Steered { maps: maps.clone(), socket: copy, port })));
            }
        }
        Err(io::ErrorKind::AddrNotAvailable.into())
    }
}

impl Drop for Steered {
    fn drop(&mut self) {
        // This sends a reset at once. A later goodbye would miss the service's address, and
        // leave the backend with a connection that never ends.
        let _ = rustix::net::connect_unspec(&self.socket);
        probes::unregister(&*self.maps, self.port);
    }
}
