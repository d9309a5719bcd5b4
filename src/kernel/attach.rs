//! Decides which interfaces get the programs, and keeps them there.
//!
//! Every interface that is served has the program at TC, which works everywhere. Some cards also
//! have it at XDP, in front, for speed. Putting XDP on a card or taking it off can reset the card,
//! which then loses its addresses and routes. So an interface stays served, at the hooks that it
//! was given, for as long as it exists or until the config changes.

use super::{
    pins::Pins,
    programs::{PROBE, Programs, TC, XDP, loaded},
};
use crate::{
    config::{self, Hook},
    host::{Interface, Interfaces, hooks::Place, netlink::Netlink, offloads},
    plane::Fault,
    sys::ethtool,
};
use anyhow::{Context, bail};
use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::AsFd,
    time::{Duration, Instant},
};

const PLACES: [(Place, &str); 3] =
    [(Place::Xdp, XDP), (Place::Ingress, TC), (Place::Egress, PROBE)];

/// The drivers that `hook = "auto"` trusts with XDP. They keep the link up when a program is
/// attached, and replace one with no reset.
const XDP_DRIVERS: [&str; 2] = ["mlx5_core", "virtio_net"];

/// The least time between two attachments at XDP on one card. It doubles each time, so that a
/// fight with another tool cannot keep resetting the card.
const XDP_PAUSE: Duration = Duration::from_secs(5);

/// The interfaces on which clients arrive: those listed, else all that have an address.
pub fn client_side(config: &config::PacketSettings, interfaces: &Interfaces) -> BTreeSet<u32> {
    let is_wanted = |interface: &&Interface| match &config.interfaces {
        Some(names) => names.contains(&interface.name),
        None => interface.addresses.iter().any(|address| address.is_global),
    };
    let wanted = interfaces.iter().filter(|interface| interface.mac.is_some()).filter(is_wanted);
    // XDP runs in a card's driver, so for a VLAN that nobody named it goes on the card.
    let on_card = config.hook == Hook::Xdp && config.interfaces.is_none();
    wanted.map(|i| i.vlan.filter(|_| on_card).map_or(i.index, |(card, _)| card)).collect()
}

/// What attaching needs.
pub struct HostView<'a> {
    pub netlink: &'a Netlink,
    pub interfaces: &'a Interfaces,
    pub pins: &'a Pins,
}

/// Where our programs should be.
pub struct Attachments {
    config: config::PacketSettings,
    /// The interfaces that have had the program at TC.
    served: BTreeSet<u32>,
    /// The cards that should have it at XDP too.
    accelerated: BTreeMap<u32, Card>,
}

#[derive(Default)]
struct Card {
    /// The id of the last program of ours that was seen there.
    program: Option<u32>,
    attempts: u32,
    next_attempt: Option<Instant>,
}

impl Attachments {
    /// Chooses each card's hook. What an earlier run chose stands, unless `config` forbids it.
    pub fn choose(host: &HostView, config: &config::PacketSettings) -> Self {
        let (mut served, mut accelerated) = (BTreeSet::new(), BTreeMap::new());
        let client_side = client_side(config, host.interfaces);
        for interface in host.interfaces.iter() {
            let program = interface.xdp.filter(|&id| is_our_xdp(Some(host.pins), id));
            let has_tc = Place::Ingress.occupant(host.netlink, interface).is_some();
            let is_client_side = client_side.contains(&interface.index);
            let stays = config.interfaces.is_none() || is_client_side;
            let is_trusted = || {
                ethtool::driver(&interface.name).is_ok_and(|driver| XDP_DRIVERS.contains(&&*driver))
            };
            let has_xdp = match config.hook {
                Hook::Tc => false,
                Hook::Xdp => program.is_some() && stays,
                Hook::Auto if program.is_some() => stays && interface.kind.is_none(),
                Hook::Auto => is_client_side && !has_tc && interface.xdp.is_none() && is_trusted(),
            };
            if (has_tc || program.is_some()) && stays {
                served.insert(interface.index);
            }
            if has_xdp {
                accelerated.insert(interface.index, Card { program, ..Card::default() });
            }
        }
        Self { config: config.clone(), served, accelerated }
    }

    /// Pins the attached programs again, where their pins have gone.
    pub fn repair_pins(
        &self,
        programs: &mut Programs,
        pins: &Pins,
        with_probes: bool,
    ) -> anyhow::Result<()> {
        let used = [
            (TC, true),
            (PROBE, with_probes),
            (XDP, self.accelerated.values().any(|card| card.program.is_some())),
        ];
        let lost =
            used.into_iter().filter(|&(name, is_used)| is_used && !Programs::is_pinned(name, pins));
        lost.into_iter().try_for_each(|(name, _)| programs.pin(name, pins))
    }

    pub fn serves(&self, interface: u32) -> bool {
        self.served.contains(&interface)
    }

    /// Compares every interface with what it should have, and corrects the difference. `exits` are
    /// those by which backends are reached. Returns what could not be corrected.
    pub fn keep(
        &mut self,
        host: &HostView,
        programs: &mut Programs,
        exits: &BTreeSet<u32>,
        with_probes: bool,
    ) -> Vec<Fault> {
        let client_side = client_side(&self.config, host.interfaces);
        let exists = |index: &u32| host.interfaces.get(*index).is_some();
        self.served.retain(exists);
        self.accelerated.retain(|index, _| exists(index));
        let names = self.config.interfaces.iter().flatten();
        let missing = names.filter_map(|name| host.interfaces.ethernet(name).err());
        let mut faults: Vec<_> = missing.map(|error| Fault::outage(&error)).collect();

        let wanted = &(&self.served | &client_side) | exits;
        for interface in wanted.iter().filter_map(|&index| host.interfaces.get(index)) {
            let index = interface.index;
            let places = [Place::Ingress].into_iter().chain(with_probes.then_some(Place::Egress));
            let kept = places
                .into_iter()
                .try_for_each(|at| keep_tc(host, programs, interface, at, &mut faults));
            if let Err(error) = offloads::turn_lro_off(host.interfaces, interface).and(kept) {
                // A bridge that some other tool has just made is not how clients arrive.
                let is_needed = self.serves(index) || exits.contains(&index);
                let stops_traffic = is_needed || self.config.interfaces.is_some();
                faults.push(Fault { stops_traffic, ..Fault::outage(&error) });
                continue;
            }
            self.served.insert(index);
            if self.config.hook == Hook::Xdp && client_side.contains(&index) {
                self.accelerated.entry(index).or_default();
            }
            let Some(card) = self.accelerated.get_mut(&index) else { continue };
            match card.keep(host, programs, interface) {
                Err(error) if self.config.hook == Hook::Auto && card.program.is_none() => {
                    tracing::info!("{} has the packet path at TC alone: {error:#}", interface.name);
                    self.accelerated.remove(&index);
                }
                Err(error) => {
                    let refuses_start = self.config.hook == Hook::Xdp;
                    faults.push(Fault { refuses_start, ..Fault::warning(&error) });
                }
                Ok(()) => {}
            }
        }
        faults
    }

    /// Takes our programs from the places where the config no longer wants them.
    pub fn prune(&self, host: &HostView, with_probes: bool) -> anyhow::Result<()> {
        detach(host, |index, place| match place {
            Place::Xdp => self.accelerated.contains_key(&index),
            _ => self.serves(index) && (place == Place::Ingress || with_probes),
        })
    }
}

impl Card {
    fn keep(
        &mut self,
        host: &HostView,
        programs: &mut Programs,
        card: &Interface,
    ) -> anyhow::Result<()> {
        let id = programs.id(XDP)?;
        match card.xdp {
            Some(found) if found == id => return Ok(()),
            Some(found) if Some(found) != self.program => bail!(xdp_is_taken(card, found)),
            Some(_) => {}
            None if self.next_attempt.is_some_and(|at| Instant::now() < at) => {
                bail!("{} has the packet path at TC alone for now", card.name)
            }
            None => {
                self.next_attempt = Some(Instant::now() + XDP_PAUSE * (1 << self.attempts.min(10)));
                self.attempts += 1;
            }
        }
        attach(host, programs, card, Place::Xdp)?;
        self.program = Some(id);
        Ok(())
    }
}

/// Another tool's filter that cannot be got ahead of is a fault, though it may do no harm.
fn keep_tc(
    host: &HostView,
    programs: &mut Programs,
    on: &Interface,
    at: Place,
    faults: &mut Vec<Fault>,
) -> anyhow::Result<()> {
    let filters = at.filters(host.netlink, on.index);
    if filters.ours != Some((at.priority(&filters), programs.id(program_at(at))?)) {
        return attach(host, programs, on, at);
    }
    faults.extend(filters.rival().map(|priority| {
        Fault::warning(&anyhow::anyhow!(
            "a TC filter of priority {priority} on {} runs before the packet path, and may keep \
             packets from it: give that filter a priority above 1",
            on.name
        ))
    }));
    Ok(())
}

fn program_at(place: Place) -> &'static str {
    PLACES.into_iter().find(|&(known, _)| known == place).expect("it is listed").1
}

fn attach(
    host: &HostView,
    programs: &mut Programs,
    on: &Interface,
    at: Place,
) -> anyhow::Result<()> {
    let name = program_at(at);
    let program = programs.get(name)?;
    let attached = at.attach(host.netlink, on.index, program.fd()?.as_fd());
    attached.map_err(|error| refusal(on, at, &error))?;
    if at != Place::Egress {
        let hook = if at == Place::Xdp { "XDP" } else { "TC" };
        tracing::info!("attached the packet path at {hook} on {}", on.name);
    }
    programs.pin(name, host.pins)
}

/// The driver's own words, where it gave any, say what it needs.
fn refusal(interface: &Interface, place: Place, error: &std::io::Error) -> anyhow::Error {
    let (name, kind) = (&interface.name, interface.kind.as_deref().unwrap_or("a card"));
    let advice = match place {
        Place::Xdp if interface.vlan.is_some() => {
            "list the card that carries the VLAN, or set hook = \"tc\""
        }
        Place::Xdp => "hook = \"tc\" works on any interface",
        _ => "it needs a clsact queueing discipline, not an ingress one, and a kernel with cls_bpf",
    };
    let what = if place == Place::Xdp { "native XDP" } else { "a TC filter" };
    anyhow::anyhow!("{name} ({kind}) refused {what}: {error}: {advice}")
}

pub fn xdp_is_taken(Interface { name, .. }: &Interface, program: u32) -> String {
    format!("{name} already has XDP program {program}: remove it, or set hook = \"tc\"")
}

/// Without its pin, only CAP_SYS_ADMIN can tell.
pub fn is_our_xdp(pins: Option<&Pins>, id: u32) -> bool {
    let program = pins.and_then(|pins| pins.program(XDP, id)).or_else(|| loaded(id));
    program.is_some_and(|program| program.name_as_str() == Some(XDP))
}

/// The name and the id of any balancing program of ours that is attached. One at TC comes first,
/// since it uses every map.
pub fn find_attached(
    netlink: &Netlink,
    interfaces: &Interfaces,
    pins: Option<&Pins>,
) -> Option<(&'static str, u32)> {
    let at_tc = interfaces.iter().find_map(|i| Some((TC, Place::Ingress.occupant(netlink, i)?)));
    let mut at_xdp = interfaces.iter().filter_map(|interface| interface.xdp);
    at_tc.or_else(|| at_xdp.find(|&id| is_our_xdp(pins, id)).map(|id| (XDP, id)))
}

/// Takes our programs from every place but those that `stay`.
pub fn detach(host: &HostView, stay: impl Fn(u32, Place) -> bool) -> anyhow::Result<()> {
    for (place, name) in PLACES {
        for interface in host.interfaces.iter().filter(|i| !stay(i.index, place)) {
            let occupant = place.occupant(host.netlink, interface);
            if occupant.is_some_and(|id| place != Place::Xdp || is_our_xdp(Some(host.pins), id)) {
                let detached = place.detach(host.netlink, interface.index);
                detached.with_context(|| format!("cannot take {name} from {}", interface.name))?;
            }
        }
        if !host.interfaces.iter().any(|interface| stay(interface.index, place)) {
            host.pins.remove(name);
        }
    }
    Ok(())
}
