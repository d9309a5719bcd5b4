//! What a service's open flows depend on, and whether a new config would break them.
//!
//! [`keeps_flows`] is called for a reload, for an upgrade, and for a start that finds flows in the
//! kernel.

use super::{
    Config, DirectOptions, Encapsulation, ForwardMode, Forwarding, HashOn, Keyword, Listener,
    NatOptions, Pool, Protocol, ProxyOptions, ServiceConfig,
};
use anyhow::bail;
use std::{collections::HashMap, net::UdpSocket};

/// What keeps a flow's packets going to the same backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// The proxy's sockets.
    Sockets,
    /// A NAT session.
    Session,
    /// An entry in the flow table.
    Entry(SlotMapping),
    /// Second chance's chain of the backends that have owned the flow's slot.
    Chain(SlotMapping),
    /// Only the flow's slot, so the flow breaks when the slot goes to another backend.
    Slot,
}

/// What decides a flow's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotMapping {
    pub count: u32,
    pub hash_on: HashOn,
}

/// The parts of a service that its open flows depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowNeeds {
    pub listener: Listener,
    pub mode: ForwardMode,
    pub affinity: Affinity,
}

/// Whether a running service has flows. Each variant allows fewer changes than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    Idle,
    /// It has flows, and each is on the backend that owns the flow's slot.
    OnTheirSlots,
    InUse,
}

impl FlowNeeds {
    /// The patterns here name every field. So a new key does not compile until someone has decided
    /// what it means for open flows.
    pub fn of(service: &ServiceConfig) -> Self {
        // A field that is ignored is of one of two kinds. Most are read only when a flow begins.
        // The timeouts, `on_down` and `announce_address` exist to end flows or to attract traffic.
        let ServiceConfig { listener, pool, forwarding, name: _, allow: _, idle_timeout: _ } =
            service;
        let &Pool {
            table_size,
            hash_on,
            backends: _,
            algorithm: _,
            health: _,
            ejection: _,
            fail_open: _,
            on_down: _,
            drain_timeout: _,
        } = pool;
        let slots = SlotMapping { count: table_size.get(), hash_on };
        let affinity = match forwarding {
            Forwarding::Proxy(ProxyOptions {
                connect_timeout: _,
                retries: _,
                send_proxy: _,
                accept_proxy: _,
                slow_start: _,
                load_bound: _,
                max_connections: _,
                keepalive: _,
                replies: _,
                free_bind: _,
            }) => Affinity::Sockets,
            Forwarding::Nat(NatOptions { source: _, replies: _, announce_address: _ }) => {
                Affinity::Session
            }
            Forwarding::Direct(DirectOptions {
                tracking,
                announce_address: _,
                encapsulation:
                    Encapsulation::L2
                    | Encapsulation::Ipip { sources: _ }
                    | Encapsulation::Gre { sources: _ }
                    | Encapsulation::Gue { sources: _, second_chance: _ },
            }) => match (service.has_second_chance(), tracking) {
                (true, _) => Affinity::Chain(slots),
                (false, true) => Affinity::Entry(slots),
                (false, false) => Affinity::Slot,
            },
        };
        Self { listener: *listener, mode: forwarding.mode(), affinity }
    }

    /// The highest usage at which changing to `next` breaks no flow.
    fn survives(&self, next: &Self) -> Usage {
        use Affinity::{Chain, Entry, Session, Slot, Sockets};
        match (self.affinity, next.affinity) {
            (old, new) if old == new => Usage::InUse,
            (Entry(_) | Slot, Entry(_)) | (Slot, Chain(_)) => Usage::InUse,
            // NAT passes the packets of the host's own TCP connections up to the host.
            (Sockets, Session) if self.listener.protocol == Protocol::Tcp => Usage::InUse,
            (Entry(old), Chain(new)) if old == new => Usage::OnTheirSlots,
            _ => Usage::Idle,
        }
    }

    /// Whether `next` would take packets that belong to this service's flows.
    fn loses_packets_to(&self, next: &Self) -> bool {
        let (old, new) = (self.listener, next.listener);
        let host_has_address = || UdpSocket::bind((new.ip(), 0)).is_ok();
        old.protocol == new.protocol
            && (old.port() == new.port() || old.has_every_port() || new.has_every_port())
            && (old.ip() == new.ip() || old.is_wildcard_for(new.ip()) && host_has_address())
    }

    fn describe(&self) -> String {
        let mode = self.mode.word();
        match self.affinity {
            Affinity::Chain(_) => format!("{mode} with second chance"),
            Affinity::Slot => format!("{mode} without tracking"),
            _ => mode.into(),
        }
    }
}

/// Fails if a service of `next` would take over the flows of a `running` service and break them.
/// It does not protect the flows of a service that `next` simply removes.
pub fn keeps_flows(
    running: &[FlowNeeds],
    next: &Config,
    mut usage: impl FnMut(&FlowNeeds) -> Usage,
) -> anyhow::Result<()> {
    let next: Vec<_> = next.services.iter().map(|service| FlowNeeds::of(service)).collect();
    let by_listener = |all: &[FlowNeeds]| -> HashMap<_, _> {
        all.iter().map(|one| (one.listener, *one)).collect()
    };
    let (before, after) = (by_listener(running), by_listener(&next));
    let added: Vec<_> = next.iter().filter(|new| !before.contains_key(&new.listener)).collect();
    for old in running {
        let same = after.get(&old.listener);
        // In the packet path, a service on one port wins over a new service on every port.
        let stays = same.is_some_and(|same| same.mode.is_packet());
        let others = added.iter().copied().filter(|new| match new.mode.is_packet() {
            true => old.loses_packets_to(new) && !(stays && new.listener.has_every_port()),
            false => same.is_none() && new.loses_packets_to(old),
        });
        for new in same.into_iter().chain(others) {
            if old.survives(new) == Usage::InUse || usage(old) <= old.survives(new) {
                continue;
            }
            let change = match (old.affinity, new.affinity) {
                (Affinity::Chain(_), Affinity::Chain(_)) => {
                    "under second chance, a new `table_size` or `hash_on`".into()
                }
                _ => format!("going from {} to {}", old.describe(), new.describe()),
            };
            let counts_flows = !matches!(old.affinity, Affinity::Chain(_) | Affinity::Slot);
            let drain = if counts_flows { "drain its backends first, or " } else { "" };
            bail!(
                "{change} would break the flows to {}: {drain}remove the service in one reload \
                 and add it in the next",
                old.listener.address
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_refused_only_while_it_would_break_flows() {
        use Usage::{Idle, InUse, OnTheirSlots};
        let config = |text: &str| {
            let mut words = text.splitn(3, ' ');
            let [listen, forward, keys] = [(); 3].map(|()| words.next().unwrap_or_default());
            let backend = if listen.ends_with('*') { "10.0.0.2" } else { "10.0.0.2:80" };
            let text = format!(
                "[[service]]\nname = 'web'\nlisten = '{listen}'\nforward = '{forward}'\n{keys}\n\
                 allow = 'everyone'\nbackends = '{backend}'\nhealth.kind = 'none'"
            );
            Config::parse(&text.replace("OWN", "127.0.0.1:80")).unwrap()
        };
        let chained = "OWN gue second_chance = true";
        for (old, new, most) in [
            ("OWN proxy", "OWN nat", InUse),
            ("OWN proxy protocol = 'udp'", "OWN nat protocol = 'udp'", Idle),
            ("OWN l2", "OWN gue table_size = 251", InUse),
            ("OWN l2 tracking = false", "OWN ipip", InUse),
            ("OWN l2", "OWN l2 tracking = false", Idle),
            ("OWN gue", chained, OnTheirSlots),
            (chained, "OWN gue", Idle),
            (chained, "OWN gue second_chance = true\nhash_on = 'source'", Idle),
            ("OWN proxy", "127.0.0.9:80 l2", InUse),
            ("OWN nat", "OWN proxy", Idle),
            ("OWN nat", "0.0.0.0:80 proxy", Idle),
            ("OWN ipip", "OWN nat", Idle),
            ("OWN ipip", "127.0.0.1:* nat", Idle),
            ("OWN ipip", "127.0.0.1:* gre", InUse),
            ("0.0.0.0:80 proxy", "OWN l2", Idle),
            ("0.0.0.0:80 proxy", "192.0.2.1:80 l2", InUse),
        ] {
            let running = [FlowNeeds::of(&config(old).services[0])];
            for usage in [Idle, OnTheirSlots, InUse] {
                let is_kept = keeps_flows(&running, &config(new), |_| usage).is_ok();
                assert_eq!(is_kept, usage <= most, "{old:?} to {new:?} when {usage:?}");
            }
        }
    }
}
