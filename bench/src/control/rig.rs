//! A balancer with very many services, and one namespace that plays its clients and backends.

use maglev_testkit::{Backend, Balancer, Host};
use std::{
    fmt::Write as _,
    io::Write,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::Instant,
};

const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 1);
/// The world holds every address from here to 10.127.255.255.
const FIRST_BACKEND: Ipv4Addr = Ipv4Addr::new(10, 64, 1, 0);
const BULK_PORT: u16 = 8000;
const AGENT_PORT: u16 = 8001;
/// The one service that carries connections, and whose backends can be made to fail.
pub const WATCHED: SocketAddr = SocketAddr::new(IpAddr::V4(SERVICE), 80);

#[derive(Clone, clap::Args)]
pub struct Shape {
    #[arg(long, default_value_t = 1000)]
    pub services: u16,
    /// Backends in each service
    #[arg(long, default_value_t = 10)]
    pub backends: u32,
    /// Give every service the same backends, and with them the one that is made to fail
    #[arg(long)]
    pub shared: bool,
    #[arg(long, default_value = "proxy", value_parser = ["proxy", "nat"])]
    pub forward: String,
}

/// The backend whose check is to fail, and when it first did.
#[derive(Default)]
pub struct Fault {
    pub backend: Option<IpAddr>,
    pub since: Option<Instant>,
}

pub struct Rig {
    pub world: Host,
    pub host: Host,
    pub watched: [Backend; 2],
    pub fault: Arc<Mutex<Fault>>,
    pub shape: Shape,
}

impl Rig {
    pub fn new(shape: Shape) -> anyhow::Result<Self> {
        let (world, host) = (Host::namespace(), Host::namespace());
        host.veth("eth0", &world, "eth0");
        host.address("eth0", "10.0.0.1/24");
        host.address("lo", &format!("{SERVICE}/32"));
        host.ip("route add 10.64.0.0/10 via 10.0.0.2");
        world.address("eth0", "10.0.0.2/24");
        world.ip("route add local 10.64.0.0/10 dev lo");
        world.ip(&format!("route add {SERVICE} via 10.0.0.1"));

        // Ten thousand machines would have ten thousand accept queues.
        world.sysctl("net/core/somaxconn", "65535");
        let listen = |port| {
            let listener = world.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))?;
            anyhow::Ok(rustix::net::listen(&listener, 65535).map(|()| listener)?)
        };
        let (bulk, agent) = (listen(BULK_PORT)?, listen(AGENT_PORT)?);
        let fault = Arc::<Mutex<Fault>>::default();
        let shared = fault.clone();
        thread::spawn(move || bulk.incoming().for_each(drop));
        thread::spawn(move || answer_checks(&agent, &shared));
        let watched = [1, 2].map(|n| {
            let address = SocketAddr::from(([10, 64, 0, n], 80));
            Backend::start(&world, &address.ip().to_string(), &[address])
        });
        Ok(Self { world, host, watched, fault, shape })
    }

    /// Returns once /healthz answers 200.
    pub fn start(&self, maglev: &Path, config: &str) -> Balancer {
        Balancer::start_on(&self.host, maglev, config)
    }

    /// `edition(service)` says how many of that service's backends have been replaced so far.
    pub fn config(&self, edition: impl Fn(u32) -> u32) -> String {
        let Shape { services, backends, shared, forward } = &self.shape;
        let [a, b] = self.watched.each_ref().map(Backend::toml);
        let health = format!(
            r#"health = {{ port = {AGENT_PORT}, expect = "ok", interval = "200ms", rise = 1, fall = 1 }}"#
        );
        let mut text = format!(
            r#"[[service]]
            name = "watched"
            listen = "{WATCHED}"
            forward = "{forward}"
            allow = "everyone"
            hash_on = "source"
            backends = [{a}, {b}]
            {health}
            "#
        );
        for service in 0..u32::from(*services) {
            let pool = if *shared { 0 } else { service };
            let first = edition(service);
            let members = (first..first + backends).map(|n| {
                let offset = (n * u32::from(*services) + pool) % (1 << 21);
                format!("{}:{BULK_PORT}", Ipv4Addr::from(u32::from(FIRST_BACKEND) + offset))
            });
            let watched = self.watched.iter().filter(|_| *shared).map(|b| b.address.to_string());
            let (members, port) = (Vec::from_iter(members.chain(watched)), 1000 + service);
            let health = if *shared { &health } else { "" };
            let _ = writeln!(
                text,
                "[[service]]\nname = \"s{service}\"\nlisten = \"{SERVICE}:{port}\"\n\
                 forward = \"{forward}\"\nallow = \"everyone\"\nbackends = {members:?}\n{health}"
            );
        }
        text
    }
}

fn answer_checks(agent: &TcpListener, fault: &Mutex<Fault>) {
    for mut probe in agent.incoming().flatten() {
        let mut fault = fault.lock().expect("no panic under this lock");
        if probe.local_addr().is_ok_and(|local| Some(local.ip()) == fault.backend) {
            fault.since.get_or_insert_with(Instant::now);
        } else {
            // A probe that has given up will be sent again.
            let _ = probe.write_all(b"ok");
        }
    }
}
