//! What a service's open flows depend on, and whether another config would still give them that.
//!
//! A reload, an upgrade and a start that finds flows in the kernel all ask [`keeps_flows`].

use super::{Config, Forward, HashOn, Keyword, Protocol, ProxyOptions, Service, service::covers};
use anyhow::bail;
use std::{
    collections::HashMap,
    net::{SocketAddr, UdpSocket},
};

/// How a flow's packets keep finding its backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// The proxy's sockets.
    Sockets,
    /// A NAT session.
    Session,
    /// An entry in the flow table.
    Entry(Slots),
    /// Its slot's chain.
    Chain(Slots),
    /// Its slot alone, so it breaks whenever that moves.
    Slot,
}

/// What decides a flow's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    pub count: u32,
    pub hash_on: HashOn,
}

/// A service as its open flows know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serving {
    pub listen: SocketAddr,
    pub protocol: Protocol,
    pub forward: Forward,
    pub affinity: Affinity,
}

/// Whether a running service has flows, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    Idle,
    /// Each is on the backend that owns its slot.
    OnTheirSlots,
    InUse,
}

impl Serving {
    /// Every key is named here, so a new one does not compile until someone has decided what it
    /// means for open flows.
    pub fn of(service: &Service) -> Self {
        let &Service {
            listen,
            protocol,
            forward,
            table_size,
            hash_on,
            tracking,
            second_chance: _,
            // These are read when a flow begins, and the flow keeps the outcome.
            name: _,
            algorithm: _,
            points: _,
            fail_open: _,
            preserve_client: _,
            source_addresses: _,
            allow: _,
            health: _,
            passive: _,
            backends: _,
            proxy:
                ProxyOptions {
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
                },
            // These are there to end flows, or to say whether the traffic comes here at all.
            idle_timeout: _,
            on_down: _,
            drain_timeout: _,
            announce_address: _,
        } = service;
        let slots = Slots { count: table_size.get(), hash_on };
        let affinity = match forward {
            Forward::Proxy => Affinity::Sockets,
            Forward::Nat => Affinity::Session,
            _ if service.has_second_chance() => Affinity::Chain(slots),
            _ if tracking => Affinity::Entry(slots),
            _ => Affinity::Slot,
        };
        Self { listen, protocol, forward, affinity }
    }

    /// The most usage with which this service's flows would survive under `next`.
    fn survives(&self, next: &Self) -> Usage {
        use Affinity::{Chain, Entry, Session, Slot, Sockets};
        match (self.affinity, next.affinity) {
            (old, new) if old == new => Usage::InUse,
            (Entry(_) | Slot, Entry(_)) | (Slot, Chain(_)) => Usage::InUse,
            // NAT leaves the host's own connections to it.
            (Sockets, Session) if self.protocol == Protocol::Tcp => Usage::InUse,
            (Entry(old), Chain(new)) if old == new => Usage::OnTheirSlots,
            _ => Usage::Idle,
        }
    }

    /// Whether the packet path, serving `next`, would take packets of this service's flows.
    fn loses_packets_to(&self, next: &Self) -> bool {
        let (old, new) = (self.listen, next.listen);
        let is_hosts = || UdpSocket::bind((new.ip(), 0)).is_ok();
        self.protocol == next.protocol
            && (old.port() == new.port() || old.port() == 0 || new.port() == 0)
            && (old.ip() == new.ip() || covers(old.ip(), new.ip()) && is_hosts())
    }

    fn describe(&self) -> String {
        let forward = self.forward.word();
        match self.affinity {
            Affinity::Chain(_) => format!("{forward} with second chance"),
            Affinity::Slot => format!("{forward} without tracking"),
            _ => forward.into(),
        }
    }
}

/// Fails if `next` would take over flows of a `running` service, and break them. A service that
/// `next` leaves out is meant to end.
pub fn keeps_flows(
    running: &[Serving],
    next: &Config,
    mut usage: impl FnMut(&Serving) -> Usage,
) -> anyhow::Result<()> {
    let next: Vec<_> = next.services.iter().map(|service| Serving::of(service)).collect();
    let by_listener = |all: &[Serving]| -> HashMap<_, _> {
        all.iter().map(|one| ((one.protocol, one.listen), *one)).collect()
    };
    let (before, after) = (by_listener(running), by_listener(&next));
    let added: Vec<_> =
        next.iter().filter(|new| !before.contains_key(&(new.protocol, new.listen))).collect();
    for old in running {
        let same = after.get(&(old.protocol, old.listen));
        // A service on every port does not take the port of another that stays in the packet path.
        let stays = same.is_some_and(|same| same.forward.is_packet());
        let others = added.iter().copied().filter(|new| match new.forward.is_packet() {
            true => old.loses_packets_to(new) && !(stays && new.listen.port() == 0),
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
                old.listen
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
            let running = [Serving::of(&config(old).services[0])];
            for usage in [Idle, OnTheirSlots, InUse] {
                let is_kept = keeps_flows(&running, &config(new), |_| usage).is_ok();
                assert_eq!(is_kept, usage <= most, "{old:?} to {new:?} when {usage:?}");
            }
        }
    }
}
