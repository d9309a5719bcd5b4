//! The probe of a backend that has no check: whether its host answers ARP or neighbour discovery.
//!
//! The kernel keeps a neighbour entry for each directly connected address that it has sent to. One
//! thread reads all entries once a second, and asks the kernel to confirm those of backends. A
//! backend behind a router has no entry, so its state is unknown.

use crate::{control::ProbeResult, host::netlink::Netlink};
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{
        NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
    },
    route::{RouteAttribute, RouteMessage, RouteType},
};
use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError},
    thread,
    time::{Duration, Instant},
};
use tokio::sync::watch;

const ROUND: Duration = Duration::from_secs(1);
/// An entry is confirmed again once it is this old, in the kernel's hundredths of a second.
const FRESH_FOR: u32 = 150;
/// The most entries that one round confirms. In a larger pool they take turns.
const CONFIRMATIONS: usize = 500;
/// Long enough for the kernel's three requests to the known Ethernet address, and a broadcast.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(3500);
/// The discard port (RFC 863).
const DISCARD: u16 = 9;

type Hosts = Mutex<HashMap<IpAddr, watch::Sender<Option<ProbeResult>>>>;

pub struct Neighbours {
    hosts: Arc<Hosts>,
    started: Once,
}

impl Neighbours {
    pub fn new() -> Self {
        Self { hosts: Arc::default(), started: Once::new() }
    }

    /// Reports the state of `address`, and then each change of it.
    pub async fn watch(&self, address: IpAddr, report: impl Fn(ProbeResult)) {
        if address.is_loopback() {
            return report(ProbeResult::Passed);
        }
        let mut outcomes = lock(&self.hosts).entry(address).or_default().subscribe();
        self.started.call_once(|| self.start());
        loop {
            outcomes.borrow_and_update().clone().map(&report);
            let Ok(()) = outcomes.changed().await else { return };
        }
    }

    fn start(&self) {
        let hosts = Arc::downgrade(&self.hosts);
        let started = thread::Builder::new().name("maglev-neighbours".into()).spawn(move || {
            let (mut unanswered_since, mut failing) = (HashMap::new(), false);
            while let Some(result) =
                hosts.upgrade().map(|hosts| round(&hosts, &mut unanswered_since))
            {
                if let (Err(error), false) = (&result, failing) {
                    tracing::warn!("cannot read this host's neighbour entries: {error}");
                }
                failing = result.is_err();
                thread::sleep(ROUND);
            }
        });
        if let Err(error) = started {
            tracing::warn!("cannot start the thread that watches unchecked backends: {error}");
        }
    }
}

fn lock(hosts: &Hosts) -> MutexGuard<'_, HashMap<IpAddr, watch::Sender<Option<ProbeResult>>>> {
    hosts.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Updates the result of every watched address. `unanswered_since` holds, for each address that
/// does not answer, when that began.
fn round(hosts: &Hosts, unanswered_since: &mut HashMap<IpAddr, Instant>) -> io::Result<()> {
    lock(hosts).retain(|_, outcomes| !outcomes.is_closed());
    let hosts = lock(hosts).clone();
    let earlier = std::mem::take(unanswered_since);
    if hosts.is_empty() {
        return Ok(());
    }
    let (netlink, now) = (Netlink::open()?, Instant::now());
    let entries = NeighbourEntry::read_all(&netlink)?;
    let mut aged = Vec::new();
    for (&address, outcomes) in &hosts {
        let (entry, since) = (entries.get(&address), earlier.get(&address).copied());
        let outcome = match entry.map(|entry| entry.state) {
            Some(NeighbourState::Reachable) => Some(ProbeResult::Passed),
            Some(NeighbourState::Probe) => {
                unanswered_since.insert(address, since.unwrap_or(now));
                None
            }
            // No entry means "unknown" only for a host that was not failing. The kernel also drops
            // the entries of hosts that are lost.
            None if since.is_none() => Some(ProbeResult::Presumed),
            None | Some(NeighbourState::Incomplete | NeighbourState::Failed) => {
                match link_to(&netlink, address) {
                    Some(interface) => {
                        let since =
                            *unanswered_since.entry(address).or_insert(since.unwrap_or(now));
                        resolve(&netlink, interface, address);
                        (now - since >= ANSWER_TIMEOUT).then(|| lost(address))
                    }
                    None => Some(ProbeResult::Presumed),
                }
            }
            Some(_) => Some(ProbeResult::Presumed),
        };
        aged.extend(entry.filter(|entry| entry.needs_confirming()));
        if outcome.is_some() && *outcomes.borrow() != outcome {
            outcomes.send_replace(outcome);
        }
    }
    aged.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.age));
    for entry in aged.into_iter().take(CONFIRMATIONS) {
        // This needs CAP_NET_ADMIN. Without it, the kernel confirms entries when the proxy's
        // traffic uses them, which is slower.
        if entry.confirm(&netlink).is_err_and(|e| e.kind() == io::ErrorKind::PermissionDenied) {
            break;
        }
    }
    Ok(())
}

fn lost(address: IpAddr) -> ProbeResult {
    let protocol = if address.is_ipv4() { "ARP" } else { "neighbour discovery" };
    ProbeResult::Silent(format!("its host does not answer {protocol}"))
}

struct NeighbourEntry {
    address: IpAddr,
    interface: u32,
    state: NeighbourState,
    /// The time since the host last answered, in hundredths of a second.
    age: u32,
    /// Another program manages the entry. If we changed it, that program would lose it.
    is_foreign: bool,
}

impl NeighbourEntry {
    /// Where an address has entries on several links, the one that answered last counts.
    fn read_all(netlink: &Netlink) -> io::Result<HashMap<IpAddr, Self>> {
        let messages = netlink.dump(Message::GetNeighbour(NeighbourMessage::default()))?;
        let mut entries: Vec<_> = messages.into_iter().filter_map(Self::read).collect();
        entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.age));
        Ok(entries.into_iter().map(|entry| (entry.address, entry)).collect())
    }

    fn read(message: Message) -> Option<Self> {
        let Message::NewNeighbour(NeighbourMessage { header, attributes, .. }) = message else {
            return None;
        };
        let (mut address, mut age) = (None, 0);
        let mut is_foreign = header.flags.contains(NeighbourFlags::ExtLearned);
        for attribute in attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => {
                    address = Some(ip.into());
                }
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => {
                    address = Some(ip.into());
                }
                NeighbourAttribute::CacheInfo(times) => age = times.confirmed,
                NeighbourAttribute::ExtFlags(flags) => is_foreign |= !flags.is_empty(),
                _ => {}
            }
        }
        let (interface, state) = (header.ifindex, header.state);
        Some(Self { address: address?, interface, state, age, is_foreign })
    }

    fn needs_confirming(&self) -> bool {
        use NeighbourState::{Delay, Reachable, Stale};
        matches!(self.state, Reachable | Stale | Delay) && self.age >= FRESH_FOR && !self.is_foreign
    }

    /// Makes the kernel ask the host now. The kernel keeps using the entry meanwhile.
    fn confirm(&self, netlink: &Netlink) -> io::Result<()> {
        let mut message = about(self.interface, self.address);
        message.header.state = NeighbourState::Probe;
        netlink.request(Message::NewNeighbour(message), 0).map(drop)
    }
}

/// Makes the kernel look again for a host that it has given up on. No traffic does that, because a
/// backend that is down gets none. Without CAP_NET_ADMIN, the only way is to send a datagram.
fn resolve(netlink: &Netlink, interface: u32, address: IpAddr) {
    let mut message = about(interface, address);
    message.header.flags = NeighbourFlags::Use;
    if netlink.request(Message::NewNeighbour(message), NLM_F_CREATE).is_err() {
        let to = SocketAddr::new(address, DISCARD);
        let socket = crate::net::socket(to, crate::config::Protocol::Udp);
        // The next round tries again.
        drop(socket.and_then(|socket| socket.send_to(&[], &to.into())));
    }
}

/// The interface that reaches `address`, if no router is on the way.
fn link_to(netlink: &Netlink, address: IpAddr) -> Option<u32> {
    let mut question = RouteMessage::default();
    question.header.address_family = family(address);
    question.header.destination_prefix_length = if address.is_ipv4() { 32 } else { 128 };
    question.attributes.push(RouteAttribute::Destination(address.into()));
    let Message::NewRoute(route) = netlink.request(Message::GetRoute(question), 0).ok()?.pop()?
    else {
        return None;
    };
    let mut interface = None;
    for attribute in route.attributes {
        match attribute {
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => return None,
            RouteAttribute::Oif(index) => interface = Some(index),
            _ => {}
        }
    }
    interface.filter(|_| route.header.kind == RouteType::Unicast)
}

fn about(interface: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    (message.header.family, message.header.ifindex) = (family(address), interface);
    message.attributes.push(NeighbourAttribute::Destination(address.into()));
    message
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
