//! A lab with one balancer in one forward mode, and the steps that tests of real traffic share.

use maglev_testkit::{
    Backend, Balancer, Host, Identity, PATIENCE, Process, greeting,
    lab::{Family, Lab},
    pattern, uninterrupted, wait_until,
};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    thread,
};

pub const MAGLEV: &str = env!("CARGO_BIN_EXE_maglev");
/// Quick to fall, but patient enough for a busy machine.
pub const CHECKS: &str =
    r#"health = { kind = "tcp", interval = "300ms", timeout = "2s", fall = 2 }"#;

pub struct Site {
    pub lab: Lab,
    pub forward: &'static str,
    pub hook: &'static str,
    pub agents: Vec<Process>,
}

impl Site {
    /// Tunnels end in `maglev agent`.
    pub fn new(forward: &'static str, hook: &'static str, backends: usize) -> Self {
        let mut site = Self::without_agents(forward, hook, backends);
        if site.is_direct() && forward != "l2" {
            site.agents = site.lab.agents(MAGLEV);
        }
        site
    }

    pub fn without_agents(forward: &'static str, hook: &'static str, backends: usize) -> Self {
        let site = Self { lab: Lab::new(1, backends), forward, hook, agents: Vec::new() };
        if hook == "xdp" {
            site.lab.suit_xdp();
        }
        if site.is_direct() {
            site.lab.hold_services();
        }
        site
    }

    pub fn is_direct(&self) -> bool {
        self.forward != "nat"
    }

    pub fn host(&self) -> &Host {
        &self.lab.balancers[0]
    }

    pub fn servers(&self) -> Vec<Backend> {
        (0..self.lab.backends.len()).map(|n| self.lab.server(n, self.is_direct())).collect()
    }

    /// A service of `family` on backends of `over`, each a number and a weight.
    pub fn weighted(
        &self,
        family: Family,
        over: Family,
        backends: &[(usize, u32)],
        keys: &str,
    ) -> String {
        let entry = |&(n, weight): &(usize, u32)| {
            format!("{{ name = \"{n}\", address = \"{}\", weight = {weight} }}", over.backend(n))
        };
        let (backends, forward) =
            (backends.iter().map(entry).collect::<Vec<_>>().join(", "), self.forward);
        let (name, listen) =
            (if keys.contains("\"udp\"") { "udp" } else { "tcp" }, family.service());
        let allow = if keys.contains("allow") { "" } else { "allow = 'everyone'" };
        format!(
            "[[service]]\nname = \"{name}-{family:?}\"\nlisten = \"{listen}\"\nforward = \"{forward}\"\n\
             backends = [{backends}]\n{allow}\n{keys}\n"
        )
    }

    pub fn service(
        &self,
        family: Family,
        backends: impl IntoIterator<Item = usize>,
        keys: &str,
    ) -> String {
        self.weighted(
            family,
            family,
            &backends.into_iter().map(|n| (n, 1)).collect::<Vec<_>>(),
            keys,
        )
    }

    /// TCP and UDP services of both families on every backend, over the other family if `mixed`.
    pub fn services(&self, mixed: bool) -> String {
        let all: Vec<_> = (0..self.lab.backends.len()).map(|n| (n, 1)).collect();
        let mut text = String::new();
        for (family, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
            for keys in ["", "protocol = \"udp\""] {
                text += &self.weighted(family, if mixed { other } else { family }, &all, keys);
            }
        }
        text
    }

    pub fn config(&self, services: &str) -> String {
        format!("{services}\n[packet]\nhook = \"{}\"\nflows = 16384\n", self.hook)
    }

    pub fn start(&self, services: &str) -> Balancer {
        Balancer::start_on(self.host(), MAGLEV, &self.config(services))
    }

    #[track_caller]
    pub fn connect(&self, family: Family) -> (TcpStream, Identity) {
        let stream = self.lab.client.connect(family.service()).unwrap();
        let identity = greeting(&stream).unwrap();
        (stream, identity)
    }

    /// Connects from a given port of the client.
    #[track_caller]
    pub fn connect_from(&self, port: u16) -> (TcpStream, Identity) {
        let socket = self.lab.client.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.bind(&SocketAddr::new(Family::V4.client(), port).into()).unwrap();
        socket.connect_timeout(&Family::V4.service().into(), PATIENCE).unwrap();
        let stream = TcpStream::from(socket);
        let identity = greeting(&stream).unwrap();
        (stream, identity)
    }

    /// A fault in offloads loses nearly every large segment. Reordering between two busy cores
    /// makes the client resend some that were not lost, which the backend reports as duplicates.
    #[track_caller]
    pub fn assert_little_was_lost(&self) {
        let names = ["TcpOutSegs", "TcpRetransSegs", "TcpExtTCPDSACKRecvSegs"];
        let [sent, resent, duplicates] = names.map(|name| self.lab.client.counter(name));
        let lost = resent.saturating_sub(duplicates);
        assert!(lost * 20 < sent, "{} lost {lost} segments of {sent}", self.forward);
    }

    /// Sends TCP and UDP both ways in both families, and checks whom the backends see.
    #[track_caller]
    pub fn assert_carries(&self, bytes: usize) {
        for family in Family::BOTH {
            let seen_as = if self.is_direct() { family.client() } else { family.balancer(0) };
            for _ in 0..4 {
                let (stream, identity) = self.connect(family);
                assert_eq!(identity.client.ip(), seen_as);
                assert_echoes(&stream, bytes / 4);
                assert_udp_echoes(&self.lab.client.udp(family.service()), 1200);
            }
        }
    }
}

/// Uploads so many bytes while downloading them again.
#[track_caller]
pub fn assert_echoes(mut stream: &TcpStream, len: usize) {
    let (sent, mut got) = (pattern(len as u64, len), vec![0; len]);
    thread::scope(|scope| {
        let (mut writer, sent) = (stream, &sent);
        scope.spawn(move || writer.write_all(sent).unwrap());
        stream.read_exact(&mut got).unwrap();
    });
    assert!(got == sent, "other bytes came back");
}

#[track_caller]
pub fn assert_udp_echoes(socket: &std::net::UdpSocket, len: usize) {
    let (sent, mut got) = (pattern(len as u64, len), vec![0; len + 1]);
    socket.send(&sent).unwrap();
    let received = uninterrupted(|| socket.recv(&mut got)).unwrap();
    assert!(got[..received] == sent, "other bytes came back");
}

/// Sends a reset now, even if a child that another thread is starting holds the socket too.
pub fn reset(stream: TcpStream) {
    rustix::net::connect_unspec(&stream).unwrap();
}

/// The programs on `eth0`.
pub fn attached(host: &Host) -> String {
    host.sh("ip link show eth0 | grep xdp || true; for at in ingress egress; do tc filter show dev eth0 $at; done")
}

pub fn drops(balancer: &Balancer, reason: &str) -> u64 {
    balancer.status()["drops"][reason].as_u64().unwrap()
}

/// The status of a backend of the first service.
pub fn backend(balancer: &Balancer, n: usize) -> Value {
    balancer.status()["services"][0]["backends"][n].take()
}

#[track_caller]
pub fn wait_for_state(balancer: &Balancer, n: usize, state: &str) {
    wait_until(&format!("backend {n} is {state}"), || backend(balancer, n)["state"] == state);
}

/// Makes a module of tests that run `$test` on each of these modes and hooks.
#[macro_export]
macro_rules! under {
    ($test:ident: $($name:ident = $forward:literal $hook:literal),* $(,)?) => {
        mod $test {
            $(
                #[test]
                #[ignore = "needs root and outside programs"]
                fn $name() {
                    super::$test($forward, $hook);
                }
            )*
        }
    };
}
