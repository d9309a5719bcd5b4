//! How a session moves to another listener, or to another worker.

use super::{
    SessionKey, UdpRelay, UdpSession, UdpSessionState, offers::OfferedSession, watch_session,
};
use crate::{
    config::Protocol,
    proxy::{
        flow::{End, Ends, ProxyFlow, ServiceByListener, canonical},
        worker::Worker,
    },
};
use std::{
    net::{IpAddr, SocketAddr},
    rc::Rc,
};
use tokio::{sync::oneshot, task::spawn_local};

impl UdpRelay {
    /// Attaches `session` to this listening socket. It may have begun on another.
    pub(super) fn adopt(self: &Rc<Self>, worker: &Worker, session: &Rc<UdpSession>) {
        let key = self.key_of(&session.flow.borrow());
        let existing = self.sessions.borrow().get(&key).cloned();
        existing.inspect(|existing| self.end(worker, existing, End::Shutdown));
        session.state.set(UdpSessionState { key, ..session.state.get() });
        session.relay.replace(Rc::downgrade(self));
        self.sessions.borrow_mut().insert(key, session.clone());
        self.list_as_answered(session);
    }

    fn key_of(&self, flow: &ProxyFlow) -> SessionKey {
        let as_given = |ip| match ip {
            IpAddr::V4(ip) if self.address.is_ipv6() => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        let mut client = flow.client;
        client.set_ip(as_given(client.ip()));
        SessionKey {
            client,
            local: self.address.ip().is_unspecified().then(|| as_given(flow.local.ip())),
        }
    }

    /// Gives each session to the listener that now covers its address, or else ends it.
    pub fn close(&self, worker: &Rc<Worker>, place: usize) {
        for session in self.sessions() {
            let covering = worker.relay_for(session.flow.borrow().local, place);
            match covering {
                Some(covering) => {
                    covering.adopt(worker, &session);
                    session.offer(worker);
                }
                None => self.end(worker, &session, End::Shutdown),
            }
        }
    }

    /// Takes over the session that another socket has for this client, if one is on offer.
    pub(super) fn claim(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        client: SocketAddr,
        local: SocketAddr,
    ) -> Option<Rc<UdpSession>> {
        let OfferedSession { socket, saved, claimed } =
            worker.shared.offers.take((canonical(client), canonical(local)))?;
        // If the receiver is gone, the session has already ended.
        claimed.send(()).ok()?;
        let socket = socket.try_clone().and_then(watch_session).ok()?;
        let service = self.service.borrow().clone();
        let flow = ProxyFlow::restore(saved.flow, Protocol::Udp, service, worker.shared.workers);
        Some(self.insert(worker, flow, UdpSessionState { on_offer: false, ..saved.state }, socket))
    }

    pub fn follow_listeners(&self, by_listener: &ServiceByListener, workers: usize) {
        for session in self.sessions.borrow().values() {
            session.flow.borrow_mut().follow_listener(by_listener, workers);
        }
    }
}

impl UdpSession {
    /// Puts this session on offer: the socket that gets the client's next datagram may claim it.
    pub fn offer(self: &Rc<Self>, worker: &Rc<Worker>) {
        self.state.set(UdpSessionState { on_offer: true, ..self.state.get() });
        let (claimed, claim) = oneshot::channel();
        let offer =
            OfferedSession { socket: self.socket.get_ref().share(), saved: self.save(), claimed };
        worker.shared.offers.insert(self.ends(), offer);
        let (session, worker) = (Rc::downgrade(self), worker.clone());
        spawn_local(async move {
            claim.await.ok()?;
            let session = session.upgrade()?;
            let relay = session.relay.borrow().upgrade()?;
            relay.end(&worker, &session, End::HandedOver);
            Some(())
        });
    }

    pub(super) fn withdraw_offer(&self, worker: &Worker) {
        if self.state.get().on_offer {
            worker.shared.offers.take(self.ends());
        }
    }

    fn ends(&self) -> Ends {
        let flow = self.flow.borrow();
        (flow.client, flow.local)
    }
}
