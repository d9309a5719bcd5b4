//! Decides which interfaces get the programs, at which hook, and keeps it so.

use super::{
    host::{Interface, Interfaces, hooks::Place, netlink::Netlink},
    pins::Pins,
    programs::{PROBE, Programs, TC, XDP},
};
use crate::config::{self, Hook};
use anyhow::{Context, bail};
use aya::programs::{ProgramInfo, loaded_programs};
use std::{collections::BTreeSet, os::fd::AsFd};

const PLACES: [(Place, &str); 3] =
    [(Place::Xdp, XDP), (Place::Ingress, TC), (Place::Egress, PROBE)];

/// The interfaces on which clients arrive: those listed, else all that have an address.
pub fn client_side(config: &config::Packet, interfaces: &Interfaces) -> BTreeSet<u32> {
    let is_wanted = |interface: &&Interface| match &config.interfaces {
        Some(names) => names.contains(&interface.name),
        None => interface.addresses.iter().any(|address| address.is_global),
    };
    let wanted = interfaces.iter().filter(|interface| interface.mac.is_some()).filter(is_wanted);
    // XDP runs in a card's driver, so for a VLAN that nobody named it goes on the card.
    let on_card = config.hook == Hook::Xdp && config.interfaces.is_none();
    wanted.map(|i| i.vlan.filter(|_| on_card).map_or(i.index, |(card, _)| card)).collect()
}

/// Which hook to try first. Between virtual interfaces TC is both faster and safer: it keeps
/// large segments, and XDP loses packets whose checksum the sender left to a card.
pub fn first_choice(config: &config::Packet, wanted: &[&Interface]) -> Place {
    match config.hook {
        Hook::Xdp => Place::Xdp,
        Hook::Auto if wanted.iter().all(|interface| interface.kind.is_none()) => Place::Xdp,
        Hook::Auto | Hook::Tc => Place::Ingress,
    }
}

/// Where our programs are.
#[derive(Default)]
pub struct Attachments {
    /// The places that hold a program of the current load.
    current: BTreeSet<(u32, Place)>,
    /// A driver refused XDP under `hook = "auto"`.
    fell_back: bool,
    pub hook: Option<Place>,
}

/// What attaching needs.
pub struct Site<'a> {
    pub netlink: &'a Netlink,
    pub interfaces: &'a Interfaces,
    pub pins: &'a Pins,
}

impl Attachments {
    /// Notes that the programs were loaded again, so that every place is out of date.
    pub fn outdate(&mut self) {
        self.current.clear();
    }

    /// Puts the programs on the `wanted` interfaces, and then takes ours from everywhere else.
    pub fn keep(
        &mut self,
        site: &Site,
        programs: &mut Programs,
        config: &config::Packet,
        wanted: &BTreeSet<u32>,
        with_probes: bool,
    ) -> anyhow::Result<()> {
        let wanted: Vec<_> =
            wanted.iter().filter_map(|&index| site.interfaces.get(index)).collect();
        let hook = if self.fell_back { Place::Ingress } else { first_choice(config, &wanted) };
        let places =
            |hook| [Some(hook), with_probes.then_some(Place::Egress)].into_iter().flatten();
        let all = |hook| -> BTreeSet<_> {
            wanted.iter().flat_map(|i| places(hook).map(|place| (i.index, place))).collect()
        };
        if self.current == all(hook) {
            return Ok(());
        }
        let mut attach_at =
            |hook| places(hook).try_for_each(|place| self.attach(site, programs, &wanted, place));
        let hook = match attach_at(hook) {
            Err(error) if config.hook == Hook::Auto && hook == Place::Xdp => {
                tracing::info!("using TC: {error:#}");
                attach_at(Place::Ingress)?;
                self.fell_back = true;
                Place::Ingress
            }
            result => result.map(|()| hook)?,
        };
        (self.current, self.hook) = (all(hook), Some(hook));
        // The host's view of its XDP programs is older than what was just attached.
        let interfaces = Interfaces::read(site.netlink)?;
        detach(&Site { interfaces: &interfaces, ..*site }, &self.current)?;
        let names: Vec<_> = wanted.iter().map(|interface| &*interface.name).collect();
        let hook = if hook == Place::Xdp { "XDP" } else { "TC" };
        tracing::info!("the packet path is at {hook} on {}", names.join(", "));
        Ok(())
    }

    fn attach(
        &mut self,
        site: &Site,
        programs: &mut Programs,
        wanted: &[&Interface],
        place: Place,
    ) -> anyhow::Result<()> {
        let (_, name) =
            PLACES.into_iter().find(|&(known, _)| known == place).expect("it is listed");
        let missing = wanted.iter().filter(|i| !self.current.contains(&(i.index, place)));
        let missing: Vec<_> = missing.collect();
        if place == Place::Xdp {
            missing.iter().try_for_each(|interface| check_xdp_is_free(site.pins, interface))?;
        }
        let program = programs.get(name)?;
        for interface in missing {
            let attached = place.attach(site.netlink, interface.index, program.fd()?.as_fd());
            attached.map_err(|error| refusal(interface, place, &error))?;
            self.current.insert((interface.index, place));
        }
        site.pins.replace(name, |path| program.pin(path))
    }
}

fn refusal(interface: &Interface, place: Place, error: &std::io::Error) -> anyhow::Error {
    let (name, kind) = (&interface.name, interface.kind.as_deref().unwrap_or("a card"));
    let mend = match place {
        Place::Xdp if interface.vlan.is_some() => {
            "list the card that carries the VLAN, or set hook = \"tc\""
        }
        Place::Xdp if interface.kind.is_none() => {
            "turn LRO off or lower the MTU, or set hook = \"tc\""
        }
        Place::Xdp => "set hook = \"tc\"",
        _ => "it needs a clsact queue, not an ingress one, and a kernel with cls_bpf",
    };
    let what = if place == Place::Xdp { "native XDP" } else { "a TC filter" };
    anyhow::anyhow!("{name} ({kind}) refused {what}: {error}: {mend}")
}

pub fn xdp_is_taken(Interface { name, .. }: &Interface, program: u32) -> String {
    format!("{name} already has XDP program {program}: remove it, or set hook = \"tc\"")
}

fn check_xdp_is_free(pins: &Pins, interface: &Interface) -> anyhow::Result<()> {
    match interface.xdp {
        Some(id) if ours(pins, XDP, id).is_none() => bail!(xdp_is_taken(interface, id)),
        _ => Ok(()),
    }
}

/// The program with this id, if it is one that we loaded as `name`. Without its pin, only
/// CAP_SYS_ADMIN can tell.
fn ours(pins: &Pins, name: &str, id: u32) -> Option<ProgramInfo> {
    let pinned = ProgramInfo::from_pin(pins.path(name)).ok();
    let mut known = pinned.into_iter().chain(loaded_programs().map_while(Result::ok));
    known.find(|program| program.id() == id).filter(|program| program.name_as_str() == Some(name))
}

/// Any balancing program of ours that is attached.
pub fn find_attached(site: &Site) -> Option<ProgramInfo> {
    site.interfaces.iter().find_map(|interface| {
        let mut balancing = PLACES.into_iter().filter(|&(place, _)| place != Place::Egress);
        balancing.find_map(|(place, name)| {
            ours(site.pins, name, place.occupant(site.netlink, interface)?)
        })
    })
}

/// Takes our programs from every place but those to `keep`.
pub fn detach(site: &Site, keep: &BTreeSet<(u32, Place)>) -> anyhow::Result<()> {
    for (place, name) in PLACES {
        for interface in site.interfaces.iter().filter(|i| !keep.contains(&(i.index, place))) {
            let occupant = place.occupant(site.netlink, interface);
            if occupant.is_some_and(|id| place != Place::Xdp || ours(site.pins, name, id).is_some())
            {
                let detached = place.detach(site.netlink, interface.index);
                detached.with_context(|| format!("cannot take {name} from {}", interface.name))?;
            }
        }
        if !keep.iter().any(|&(_, kept)| kept == place) {
            site.pins.remove(name);
        }
    }
    Ok(())
}
