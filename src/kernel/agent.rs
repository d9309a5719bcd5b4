//! Runs the agent's program on a backend.

use super::programs;
use crate::{
    config::network,
    host::{
        Interfaces,
        hooks::Place,
        netlink::{HostChange, Monitor, Netlink},
    },
};
use anyhow::Context;
use aya::{
    Ebpf, EbpfLoader,
    maps::{
        Array,
        lpm_trie::{Key, LpmTrie},
    },
};
use ipnet::IpNet;
use maglev_packet::{agent::List, wire::Address};
use std::{collections::BTreeSet, net::IpAddr, os::fd::AsFd};

const PROGRAM: &str = "maglev_agent";

#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    /// An interface on which tunnel packets arrive
    #[arg(long = "interface", value_name = "IFACE", required = true)]
    pub interfaces: Vec<String>,
    /// Networks of the balancers and of the other backends; no other tunnel is unwrapped
    #[arg(long, value_name = "CIDR", required = true, num_args = 1.., value_parser = network)]
    pub allow: Vec<IpNet>,
    /// Service addresses [default: those on lo, loopback aside, as they come and go]
    #[arg(long = "service", value_name = "CIDR", num_args = 1.., value_parser = network)]
    pub services: Vec<IpNet>,
}

pub struct Agent {
    settings: Settings,
    ebpf: Ebpf,
    netlink: Netlink,
    monitor: Monitor,
    services: BTreeSet<IpNet>,
    has_attached: bool,
}

impl Agent {
    /// Loads the program and its list of allowed networks, and attaches nothing.
    pub fn load(settings: Settings) -> anyhow::Result<Self> {
        programs::check_privileges()?;
        let ebpf =
            EbpfLoader::new().btf(None).load(programs::AGENT).context("cannot load the agent")?;
        let (netlink, monitor) = (Netlink::open()?, Monitor::open()?);
        let mut agent = Self {
            settings,
            ebpf,
            netlink,
            monitor,
            services: BTreeSet::new(),
            has_attached: false,
        };
        for network in agent.settings.allow.clone() {
            agent.list(List::Allowed, network, true)?;
        }
        agent
            .settings
            .services
            .clone()
            .into_iter()
            .try_for_each(|n| agent.list(List::Services, n, true))?;
        Ok(agent)
    }

    /// Attaches it, in place of any that an earlier agent left.
    pub fn start(settings: Settings) -> anyhow::Result<Self> {
        let mut agent = Self::load(settings)?;
        let interfaces = Interfaces::read(&agent.netlink)?;
        agent
            .settings
            .interfaces
            .iter()
            .try_for_each(|name| interfaces.ethernet(name).map(drop))?;
        agent.follow_host()?;
        if agent.settings.services.is_empty() && agent.services.is_empty() {
            tracing::warn!(
                "lo has no service address yet: `ip address add ADDRESS dev lo` gives it one"
            );
        }
        Ok(agent)
    }

    pub fn program(&mut self) -> anyhow::Result<&mut aya::programs::Program> {
        programs::verified(&mut self.ebpf, PROGRAM)
    }

    /// Whether [`Self::follow_host`] has work.
    pub fn has_news(&self) -> bool {
        self.monitor.drain() == HostChange::Anything
    }

    /// Catches up with the addresses on `lo`, and with interfaces and filters that have changed.
    pub fn follow_host(&mut self) -> anyhow::Result<()> {
        let interfaces = Interfaces::read(&self.netlink)?;
        if self.settings.services.is_empty() {
            let on_lo = interfaces.iter().filter(|i| i.name == "lo").flat_map(|lo| &lo.addresses);
            let addresses = on_lo.map(|own| own.network.addr()).filter(|own| !own.is_loopback());
            let services: BTreeSet<_> = addresses.map(IpNet::from).collect();
            for &network in std::mem::take(&mut self.services).symmetric_difference(&services) {
                self.list(List::Services, network, services.contains(&network))?;
            }
            self.services = services;
        }
        let program = programs::verified(&mut self.ebpf, PROGRAM)?;
        let id = program.info()?.id();
        for interface in interfaces.iter().filter(|i| self.settings.interfaces.contains(&i.name)) {
            let filters = Place::Agent.filters(&self.netlink, interface.index);
            // Once this one has run, any other program there is a newer agent's.
            let is_in_place = filters.ours.is_some_and(|(priority, program)| match program == id {
                true => priority == Place::Agent.priority(&filters),
                false => self.has_attached,
            });
            if !is_in_place {
                let attached =
                    Place::Agent.attach(&self.netlink, interface.index, program.fd()?.as_fd());
                attached.with_context(|| format!("{} refused a TC filter", interface.name))?;
                tracing::info!("unwrapping on {}", interface.name);
            }
        }
        self.has_attached = true;
        Ok(())
    }

    /// A backend that a chain has named since the last call, though it is not allowed.
    pub fn take_refused(&mut self) -> anyhow::Result<Option<IpAddr>> {
        let map = self.ebpf.map_mut("MAGLEV_REFUSED").context("the agent lacks a map")?;
        let mut refused = Array::<_, [u64; 2]>::try_from(map)?;
        let [high, low] = refused.get(&0, 0)?;
        refused.set(0, [0; 2], 0)?;
        Ok((high | low != 0).then(|| Address { high, low }.into()))
    }

    fn list(&mut self, list: List, network: IpNet, listed: bool) -> anyhow::Result<()> {
        let map = self.ebpf.map_mut("MAGLEV_LISTS").context("the agent has no lists")?;
        let mut lists = LpmTrie::<_, [u32; 5], u8>::try_from(map)?;
        let data = list.key(network.network().into());
        let host_bits = network.max_prefix_len() - network.prefix_len();
        let key = Key::new(8 * size_of_val(&data) as u32 - u32::from(host_bits), data);
        Ok(if listed { lists.insert(&key, 1, 0) } else { lists.remove(&key) }?)
    }

    /// Detaches the program, unless a newer agent has replaced it.
    pub fn stop(mut self) -> anyhow::Result<()> {
        let id = self.program()?.info()?.id();
        detach_if(&self.netlink, &Interfaces::read(&self.netlink)?, |occupant| occupant == id)
    }
}

/// Detaches any agent's program.
pub(super) fn detach(netlink: &Netlink, interfaces: &Interfaces) -> anyhow::Result<()> {
    detach_if(netlink, interfaces, |_| true)
}

fn detach_if(
    netlink: &Netlink,
    interfaces: &Interfaces,
    wanted: impl Fn(u32) -> bool,
) -> anyhow::Result<()> {
    let held = interfaces.iter().filter(|i| Place::Agent.occupant(netlink, i).is_some_and(&wanted));
    held.into_iter().try_for_each(|interface| {
        let detached = Place::Agent.detach(netlink, interface.index);
        detached.with_context(|| format!("cannot take the agent from {}", interface.name))
    })
}
