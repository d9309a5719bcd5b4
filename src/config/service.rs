//! A service, and the facts that follow from its listener, pool and forwarding together.

use super::{
    AllowList, DirectOptions, Encapsulation, ForwardMode, Forwarding, Listener, Name, OnDown, Pool,
    Protocol, ProxyDuty, ProxyOptions,
    limits::{HOUR, SECOND},
};
use std::{net::IpAddr, time::Duration};

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceConfig {
    pub name: Name,
    pub listener: Listener,
    /// The only clients served, or `None` for everyone.
    pub allow: Option<AllowList>,
    pub idle_timeout: Duration,
    pub pool: Pool,
    pub forwarding: Forwarding,
}

impl ServiceConfig {
    /// A service that allows every client, and has its protocol's default idle timeout.
    pub fn new(name: Name, listener: Listener, pool: Pool, forwarding: Forwarding) -> Self {
        let idle_timeout = if listener.protocol == Protocol::Tcp { HOUR } else { 60 * SECOND };
        Self { name, listener, allow: None, idle_timeout, pool, forwarding }
    }

    pub fn mode(&self) -> ForwardMode {
        self.forwarding.mode()
    }

    pub fn allows(&self, client: IpAddr) -> bool {
        self.allow.as_ref().is_none_or(|allow| allow.contains(client))
    }

    /// What the proxy must do for this service, if anything.
    pub fn proxy_duty(&self) -> Option<ProxyDuty> {
        match &self.forwarding {
            Forwarding::Proxy(options) => {
                Some(ProxyDuty { options: options.clone(), is_optional: false })
            }
            // Packets from clients on this host never reach the packet path. So the proxy serves
            // those clients, if the host has the address and the port is free.
            Forwarding::Nat(nat) if !self.listener.has_every_port() => {
                // The host gets an announced address only after the listener is bound.
                let options = ProxyOptions { free_bind: nat.announce_address, ..<_>::default() };
                Some(ProxyDuty { options, is_optional: true })
            }
            Forwarding::Nat(_) | Forwarding::Direct(_) => None,
        }
    }

    /// Whether it uses second chance, which works only for TCP. Its flows are then not recorded.
    pub fn has_second_chance(&self) -> bool {
        use Encapsulation::Gue;
        let Forwarding::Direct(direct) = &self.forwarding else { return false };
        matches!(direct.encapsulation, Gue { second_chance: true, .. })
            && self.listener.protocol == Protocol::Tcp
    }

    /// Whether a data plane keeps an entry for each flow. Under second chance it does not, because
    /// the entry could name a backend that only passes the flow on to another.
    pub fn counts_flows(&self) -> bool {
        !matches!(self.forwarding, Forwarding::Direct(DirectOptions { tracking: false, .. }))
            && !self.has_second_chance()
    }

    /// Whether its flows are in the flow table of direct return.
    pub fn uses_flow_table(&self) -> bool {
        self.mode().is_direct_return() && self.counts_flows()
    }

    /// Whether the flows of a backend that goes down must end.
    pub fn evicts_when_down(&self) -> bool {
        self.listener.protocol == Protocol::Udp || self.pool.on_down == OnDown::Close
    }

    /// Whether the balancer opens a TCP connection of its own to the backend for each client.
    pub(super) fn is_tcp_proxy(&self) -> bool {
        self.listener.protocol == Protocol::Tcp && !self.mode().is_packet()
    }

    /// Whether failures of real traffic can be counted against a backend. They cannot when a UDP
    /// service has every port: any client could get a backend ejected by sending to a closed port.
    pub(super) fn can_eject(&self) -> bool {
        self.is_tcp_proxy()
            || self.listener.protocol == Protocol::Udp && !self.listener.has_every_port()
    }
}
