//! A network with a service of every kind, and a `maglev` binary that can be replaced.

use maglev_testkit::{
    Backend, Balancer, Host,
    lab::Family::{self, V4, V6},
    rig::Rig,
    wait_until,
};
use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use tempfile::TempDir;

/// The port of every service and backend.
const PORT: u16 = 7000;
const BACKENDS: usize = 4;
/// A service whose only backend is down, so that its packets are dropped.
const CLOSED: &str = "10.100.0.99:7000";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Proxy,
    Nat,
    L2,
    Gue,
    SecondChance,
}

pub struct TestService {
    pub name: String,
    pub mode: Mode,
    pub protocol: &'static str,
    pub listen: SocketAddr,
    family: Family,
}

impl TestService {
    fn all() -> Vec<Self> {
        let mut services = Vec::new();
        let modes = [Mode::Proxy, Mode::Nat, Mode::L2, Mode::Gue, Mode::SecondChance];
        for (mode, n) in modes.into_iter().zip(10..) {
            for (family, ip) in [(V4, format!("10.100.0.{n}")), (V6, format!("fd64::{n}"))] {
                let listen = SocketAddr::new(ip.parse().unwrap(), PORT);
                // Second chance keeps only TCP flows.
                let protocols = if mode == Mode::SecondChance { 1 } else { 2 };
                services.extend(["tcp", "udp"].into_iter().take(protocols).map(|protocol| {
                    let name = format!("{mode:?}-{family:?}-{protocol}").to_lowercase();
                    Self { name, mode, protocol, listen, family }
                }));
            }
        }
        services
    }

    fn config(&self, nat_has_allow: bool) -> String {
        let Self { name, protocol, listen, .. } = self;
        let forward = match self.mode {
            Mode::Proxy => "forward = 'proxy'",
            Mode::Nat if nat_has_allow => "forward = 'nat'\nallow = 'everyone'",
            Mode::Nat => "forward = 'nat'",
            Mode::L2 => "forward = 'l2'",
            Mode::Gue => "forward = 'gue'",
            Mode::SecondChance => "forward = 'gue'\nsecond_chance = true",
        };
        let backend = |n| format!("{{ name = '{n}', address = '{}' }}", backend(self.family, n));
        let backends = (0..BACKENDS).map(backend).collect::<Vec<_>>().join(", ");
        format!(
            "[[service]]
            name = '{name}'
            protocol = '{protocol}'
            listen = '{listen}'
            {forward}
            backends = [{backends}]
            table_size = 251
            idle_timeout = '10m'
            health = {{ kind = 'tcp', timeout = '10s' }}
            "
        )
    }
}

fn backend(family: Family, n: usize) -> SocketAddr {
    (family.backend(n).ip(), PORT).into()
}

pub struct Site {
    pub services: Vec<TestService>,
    rig: Rig,
    _servers: Vec<Backend>,
    /// Holds the symbolic link by which the balancer is started.
    folder: TempDir,
}

impl Site {
    /// Installs `binary` on the balancer's host. The backends run its agent, and are not upgraded.
    pub fn new(binary: &Path) -> Self {
        let (mut rig, services) = (Rig::new(BACKENDS), TestService::all());
        rig.relay_balancer_link();
        let mut direct = Vec::new();
        for service in services.iter().filter(|service| service.protocol == "tcp") {
            let ip = service.listen.ip().to_string();
            match service.mode {
                Mode::Proxy => rig.host().address("lo", &ip),
                Mode::Nat => {}
                Mode::L2 | Mode::Gue | Mode::SecondChance => {
                    rig.lab.backends.iter().for_each(|host| host.address("lo", &ip));
                    direct.push(service.listen);
                }
            }
        }
        rig.start_agents(binary);
        let serve = |(n, host): (usize, _)| {
            let addresses = [&Family::BOTH.map(|family| backend(family, n))[..], &direct].concat();
            Backend::start(host, &n.to_string(), &addresses)
        };
        let _servers = rig.lab.backends.iter().enumerate().map(serve).collect();
        let site = Self { services, rig, _servers, folder: TempDir::new().unwrap() };
        site.install(binary);
        site
    }

    pub fn client(&self) -> &Host {
        &self.rig.lab.client
    }

    fn link(&self) -> PathBuf {
        self.folder.path().join("maglev")
    }

    pub fn install(&self, binary: &Path) {
        let new = self.link().with_extension("new");
        symlink(binary, &new).and_then(|()| fs::rename(&new, self.link())).unwrap();
    }

    pub fn config(&self, hook: &str, nat_has_allow: bool) -> String {
        let services: String = self.services.iter().map(|s| s.config(nat_has_allow)).collect();
        format!(
            "packet = {{ hook = '{hook}', flows = 65536 }}
            fleet = {{ route_table = 100, withdraw_delay = '1ms' }}
            proxy.threads = 2
            {services}
            [[service]]
            name = 'closed'
            protocol = 'udp'
            listen = '{CLOSED}'
            forward = 'l2'
            backends = ['{}']
            health = {{ kind = 'tcp', timeout = '100ms' }}",
            backend(V4, 0)
        )
    }

    /// Returns once every service is announced and uses all its backends.
    pub fn start(&self, config: &str) -> Balancer {
        let balancer = Balancer::start_on(self.rig.host(), self.link(), config);
        wait_until("every backend is up", || {
            let serving = balancer.metric("maglev_service_serving_backends", &[]);
            serving as usize == self.services.len() * BACKENDS && self.has_routes()
        });
        balancer
    }

    pub fn has_routes(&self) -> bool {
        self.rig.host().ip("route show table all").contains("table 100")
    }

    /// Has the packet path count some drops, which nothing later adds to.
    pub fn cause_drops(&self, balancer: &Balancer) {
        wait_until("drops are counted", || {
            self.client().udp(CLOSED.parse().unwrap()).send(b"lost").unwrap();
            balancer.metric("maglev_drops_total", &[("reason", "no_backend")]) >= 3.0
        });
    }
}
