//! The proxy's part in an upgrade: listeners, live flows and counters go to another process.
//!
//! For a while both processes hold the same sockets, so at least one of them must be frozen: its
//! workers then move no bytes. Nothing here changes the old process's flows. If the new process
//! fails, the old one thaws and continues.

use super::{
    BoundListener, Proxy,
    counters::SavedCounters,
    flow::{End, ProxyFlow, SavedFlow},
    tcp::{Connection, Connections, SavedConnection},
    udp::{SavedSession, watch_session},
    worker::Worker,
};
use crate::{
    config::{Listener, Name, Protocol},
    plane::DataPlane,
    upgrade::{Channel, Parcel},
};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::{io, net::SocketAddr, os::fd::AsFd, rc::Rc, sync::Arc};

/// The new process gives the parcels to its workers in turn, while it receives further ones.
const FLOWS_PER_PARCEL: usize = 100;

#[derive(Serialize, Deserialize)]
struct SavedListener {
    tcp: bool,
    address: SocketAddr,
    sockets: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Saved {
    Connections(Vec<SavedConnection>),
    /// The sessions of one UDP socket. `place` is its index among the sockets bound to `address`.
    Sessions {
        address: SocketAddr,
        place: usize,
        sessions: Vec<SavedSession>,
    },
    /// This comes last.
    Counters(Vec<(Name, SavedCounters)>),
}

impl Proxy {
    /// Shares the listeners, and goes on serving them.
    pub fn give_listeners(&self, channel: &Channel) -> io::Result<()> {
        let (mut saved, mut sockets) = (Vec::new(), Vec::new());
        for (&Listener { protocol, address }, listener) in &self.state().listeners {
            let tcp = protocol == Protocol::Tcp;
            saved.push(SavedListener { tcp, address, sockets: listener.sockets.len() });
            sockets.extend(listener.sockets.iter().cloned());
        }
        channel.send(&saved, &[], &sockets.iter().map(|socket| socket.as_fd()).collect::<Vec<_>>())
    }

    /// Freezes this proxy, which must not have had a snapshot yet, and takes the old process's
    /// listeners.
    pub fn take_listeners(&self, channel: &Channel) -> io::Result<()> {
        self.workers.each(|worker| worker.frozen.set(true));
        let Parcel { value, descriptors, .. } = channel.receive::<Vec<SavedListener>>()?;
        let mut sockets = descriptors.into_iter().map(|descriptor| Arc::new(descriptor.into()));
        let mut state = self.state();
        state.inheriting = true;
        for SavedListener { tcp, address, sockets: count } in value {
            let protocol = if tcp { Protocol::Tcp } else { Protocol::Udp };
            let listener =
                BoundListener { sockets: sockets.by_ref().take(count).collect(), serving: None };
            state.listeners.insert(Listener { protocol, address }, listener);
        }
        Ok(())
    }

    /// Freezes the proxy, and sends its flows and counters.
    pub fn give_flows(&self, channel: &Channel) -> io::Result<()> {
        let shared = channel.clone();
        let given = self.workers.each(move |worker| {
            worker.frozen.set(true);
            give_connections(worker, &shared)?;
            give_sessions(worker, &shared)
        });
        given.into_iter().collect::<io::Result<()>>()?;
        let services = self.services();
        let counters = services.iter().map(|one| (one.name.clone(), one.counters.save(&one.name)));
        channel.send(&Saved::Counters(counters.collect()), &[], &[])
    }

    /// Takes the flows and counters, after [`Self::take_listeners`] and a first snapshot.
    pub fn take_flows(&self, channel: &Channel) -> io::Result<()> {
        let (workers, by_listener) = (self.shared.workers, self.state().service_by_listener());
        let restore = |saved: SavedFlow, protocol| {
            let service = self.state().service(&saved.service);
            let mut flow = ProxyFlow::restore(saved, protocol, service, workers);
            flow.follow_listener(&by_listener, workers);
            flow
        };
        let mut pending: Vec<Box<dyn FnOnce() -> io::Result<()>>> = Vec::new();
        loop {
            let Parcel { value, bytes, descriptors } = channel.receive()?;
            let mut sockets = descriptors.into_iter().map(Socket::from);
            match value {
                Saved::Connections(saved) => {
                    let restore =
                        |one: SavedConnection| (restore(one.flow, Protocol::Tcp), one.state);
                    let saved: Vec<_> = saved.into_iter().map(restore).collect();
                    let job = move |worker: &Rc<Worker>| {
                        let mut bytes = &bytes[..];
                        saved.into_iter().try_for_each(|(flow, state)| {
                            let connection =
                                Connection::restore(flow, state, &mut sockets, &mut bytes);
                            connection.map(|connection| Connections::insert(worker, connection))
                        })
                    };
                    pending.push(Box::new(self.workers.send(pending.len() % workers, job)));
                }
                Saved::Sessions { address, place, sessions } => {
                    let restore = |one: SavedSession| (restore(one.flow, Protocol::Udp), one.state);
                    let saved: Vec<_> = sessions.into_iter().map(restore).collect();
                    let job = move |worker: &Rc<Worker>| {
                        for ((flow, state), socket) in saved.into_iter().zip(sockets) {
                            // The new config may have nothing at the session's address.
                            let Some(relay) = worker.relay_for(flow.local, place) else { continue };
                            let session = relay.insert(worker, flow, state, watch_session(socket)?);
                            if state.on_offer || relay.address != address {
                                session.offer(worker);
                            }
                        }
                        Ok(())
                    };
                    pending.push(Box::new(self.workers.send(place % workers, job)));
                }
                Saved::Counters(services) => {
                    for (name, saved) in services {
                        self.state().service(&name).counters.restore(saved, workers);
                    }
                    return pending.into_iter().try_for_each(|outcome| outcome());
                }
            }
        }
    }

    /// Closes this process's copies of the sockets that it handed over. Otherwise they would stay
    /// open after the new process closes them.
    pub fn release_sockets(&self) {
        drop(self.last_traffic.set(self.traffic(None)));
        self.workers.each(|worker| worker.end_where(End::HandedOver, |_| true));
        self.stop();
        self.thaw();
    }

    /// Starts to relay again. Call it once the other process will no longer touch the sockets.
    pub fn thaw(&self) {
        self.state().inheriting = false;
        self.workers.each(|worker| {
            worker.frozen.set(false);
            worker.end_where(End::Evicted, ProxyFlow::is_evicted);
        });
    }
}

fn give_connections(worker: &Worker, channel: &Channel) -> io::Result<()> {
    worker.connections.with_all(|mut all| {
        all.chunks_mut(FLOWS_PER_PARCEL).try_for_each(|some| {
            let mut bytes = Vec::new();
            let saved = some.iter_mut().map(|connection| connection.save(&mut bytes));
            let saved = Saved::Connections(saved.collect::<io::Result<_>>()?);
            let sockets = some.iter().flat_map(|connection| connection.sockets());
            channel.send(&saved, &bytes, &sockets.map(Socket::as_fd).collect::<Vec<_>>())
        })
    })
}

fn give_sessions(worker: &Worker, channel: &Channel) -> io::Result<()> {
    for (place, relay) in worker.relays() {
        for some in relay.sessions().chunks(FLOWS_PER_PARCEL) {
            let sessions = some.iter().map(|session| session.save()).collect();
            let sockets: Vec<_> = some.iter().map(|session| session.socket().as_fd()).collect();
            channel.send(
                &Saved::Sessions { address: relay.address, place, sessions },
                &[],
                &sockets,
            )?;
        }
    }
    Ok(())
}
