//! A small network for the packet path: a client, a router, and a segment behind it that holds
//! the balancers and the backends.
//!
//! ```text
//! client ── router ──┬── balancers   10.0.0.2…    fd00::2…
//! 10.9.0.2           └── backends    10.0.0.101…  fd00::101…
//! fd09::2                services    10.100.0.1   fd64::1
//! ```

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};

use crate::{Backend, Host, Process};

/// The port of every service and backend.
pub const PORT: u16 = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn service(self) -> SocketAddr {
        (SERVICES.address(self, 1), PORT).into()
    }

    pub fn client(self) -> IpAddr {
        FRONT.address(self, 2)
    }

    pub fn balancer(self, n: usize) -> IpAddr {
        SEGMENT.address(self, 2 + n)
    }

    /// Where balancer `n` can have its read-only admin address, for its peers to reach.
    pub fn admin(self, n: usize) -> SocketAddr {
        (self.balancer(n), 9900).into()
    }

    pub fn backend(self, n: usize) -> SocketAddr {
        (SEGMENT.address(self, 101 + n), PORT).into()
    }
}

/// The prefixes of a /24 and a /64. The router is number 1 on each that has hosts.
struct Network(&'static str, &'static str);

const FRONT: Network = Network("10.9.0.", "fd09::");
const SEGMENT: Network = Network("10.0.0.", "fd00::");
const SERVICES: Network = Network("10.100.0.", "fd64::");

impl Network {
    fn address(&self, family: Family, n: usize) -> IpAddr {
        let prefix = if family == Family::V4 { self.0 } else { self.1 };
        format!("{prefix}{n}").parse().expect("an address")
    }

    /// Gives `device` both addresses numbered `n`.
    #[track_caller]
    fn give(&self, host: &Host, device: &str, n: usize) {
        for (family, length) in Family::BOTH.into_iter().zip([24, 64]) {
            host.address(device, &format!("{}/{length}", self.address(family, n)));
        }
    }

    /// Makes `host` number `n`, with default routes by the router.
    #[track_caller]
    fn join(&self, host: &Host, n: usize) {
        self.give(host, "eth0", n);
        for family in Family::BOTH {
            host.ip(&format!("route add default via {}", self.address(family, 1)));
        }
    }
}

/// Every host's interface is `eth0`. On the router, the client's link is `front`, the segment is
/// the bridge `lan`, and its ports are `lb0`… and `be0`….
pub struct Lab {
    pub client: Host,
    pub router: Host,
    pub balancers: Vec<Host>,
    pub backends: Vec<Host>,
}

impl Lab {
    /// The segment's MTU leaves room for any tunnel around the client's 1,500 bytes. The router
    /// sends the services' traffic to all the balancers.
    #[track_caller]
    pub fn new(balancers: usize, backends: usize) -> Self {
        let (client, router) = (Host::namespace(), Host::namespace());
        router.veth("front", &client, "eth0");
        router.bridge("lan");
        router.sh("cd /proc/sys/net
            echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding
            echo 1 >ipv4/fib_multipath_hash_policy; echo 1 >ipv6/fib_multipath_hash_policy
            echo 0 >ipv4/conf/all/send_redirects; echo 0 >ipv4/conf/lan/send_redirects
            ip link set lan address 02:00:00:00:00:01");
        FRONT.give(&router, "front", 1);
        FRONT.join(&client, 2);
        let join = |port: String, n| {
            let host = Host::namespace();
            router.plug("lan", &port, &host, "eth0");
            SEGMENT.join(&host, n);
            host
        };
        let balancers = (0..balancers).map(|n| join(format!("lb{n}"), 2 + n)).collect();
        let backends = (0..backends).map(|n| join(format!("be{n}"), 101 + n)).collect();
        SEGMENT.give(&router, "lan", 1);
        let lab = Self { client, router, balancers, backends };
        lab.set_mtu(1700);
        lab.route_services(0..lab.balancers.len());
        lab
    }

    /// Gives balancer `n` its addresses and default routes, after its `eth0` has been replaced.
    #[track_caller]
    pub(crate) fn connect_balancer(&self, n: usize) {
        SEGMENT.join(&self.balancers[n], 2 + n);
    }

    /// Sets the MTU of the whole segment.
    #[track_caller]
    pub fn set_mtu(&self, mtu: u32) {
        for (kind, hosts) in [("lb", &self.balancers), ("be", &self.backends)] {
            for (n, host) in hosts.iter().enumerate() {
                self.router.ip(&format!("link set {kind}{n} mtu {mtu}"));
                host.ip(&format!("link set eth0 mtu {mtu}"));
            }
        }
    }

    /// Has the router spread the services' flows over these balancers.
    #[track_caller]
    pub fn route_services(&self, balancers: impl Iterator<Item = usize> + Clone) {
        for (family, network) in Family::BOTH.into_iter().zip(["10.100.0.0/16", "fd64::/64"]) {
            let hops = balancers.clone().map(|n| format!(" nexthop via {}", family.balancer(n)));
            self.router.ip(&format!("route replace {network}{}", hops.collect::<String>()));
        }
    }

    /// Has the router choose a flow's balancer by its addresses and ports alone, as hardware does.
    /// Linux would use a hash that the client's socket leaves on its packets, and can change at any
    /// time.
    #[track_caller]
    pub fn hash_by_headers(&self) {
        for family in ["ipv4", "ipv6"] {
            self.router.sysctl(&format!("net/{family}/fib_multipath_hash_fields"), "0x37");
            self.router.sysctl(&format!("net/{family}/fib_multipath_hash_policy"), "3");
        }
    }

    /// Makes the balancers' links behave as a wire does, which XDP on a veth needs.
    #[track_caller]
    pub fn suit_xdp(&self) {
        for n in 0..self.balancers.len() {
            self.router.sh(&format!("ethtool -K lb{n} tx off gro on"));
        }
    }

    /// Gives the backends the services' addresses, for direct return.
    #[track_caller]
    pub fn hold_services(&self) {
        for host in &self.backends {
            host.sh("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
                echo 2 >/proc/sys/net/ipv4/conf/all/arp_announce");
            for family in Family::BOTH {
                host.address("lo", &family.service().ip().to_string());
            }
        }
    }

    /// Starts `maglev agent` on every backend.
    #[track_caller]
    pub fn agents(&self, maglev: impl AsRef<OsStr>) -> Vec<Process> {
        let start = |host: &Host| {
            let arguments = ["agent", "--interface", "eth0", "--allow", "10.0.0.0/24", "fd00::/64"];
            Process::spawn(host.command(&maglev).args(arguments))
        };
        let mut agents: Vec<_> = self.backends.iter().map(start).collect();
        for agent in &mut agents {
            crate::wait_until("the agent is ready", || {
                assert!(agent.exited().is_none(), "the agent ended: {}", agent.output());
                agent.output().contains("ready")
            });
        }
        agents
    }

    /// Starts a server named "0", "1"… on backend `n`: on the services' addresses for direct
    /// return, else on the backend's own.
    #[track_caller]
    pub fn server(&self, n: usize, direct: bool) -> Backend {
        let addresses = Family::BOTH.map(|f| if direct { f.service() } else { f.backend(n) });
        Backend::start(&self.backends[n], &n.to_string(), &addresses)
    }
}
