//! A lab whose backends run agents, and the steps that these tests share.

use maglev_testkit::{
    Backend, Balancer, Host, Process, greeting,
    lab::{Family, Lab},
    wait_until,
};
use std::{
    io::{self, Read, Write},
    net::TcpStream,
};

pub const MAGLEV: &str = env!("CARGO_BIN_EXE_maglev");
pub const UNCHECKED: &str = r#"health.kind = "none""#;
pub const CHECKED: &str =
    r#"health = { kind = "tcp", interval = "200ms", timeout = "2s", rise = 1, fall = 2 }"#;

pub struct Site {
    pub lab: Lab,
    pub agents: Vec<Process>,
}

impl Site {
    pub fn new(balancers: usize, backends: usize) -> Self {
        let lab = Lab::new(balancers, backends);
        lab.hold_services();
        lab.hash_by_headers();
        Self { agents: lab.agents(MAGLEV), lab }
    }

    pub fn servers(&self) -> Vec<Backend> {
        (0..self.lab.backends.len()).map(|n| self.lab.server(n, true)).collect()
    }

    pub fn start(&self, n: usize, config: &str) -> Balancer {
        let mut balancer =
            Balancer::spawn_at(&self.lab.balancers[n], Family::V4.admin(n), MAGLEV, config);
        balancer.wait_until_ready();
        balancer
    }

    /// A connection, and the number of its backend.
    #[track_caller]
    pub fn connect(&self, family: Family) -> (TcpStream, usize) {
        let stream = self.lab.client.connect(family.service()).unwrap();
        let backend = greeting(&stream).unwrap().name.parse().unwrap();
        (stream, backend)
    }

    /// The resets that each backend has sent.
    pub fn resets(&self) -> Vec<u64> {
        self.lab.backends.iter().map(|host| host.counter("TcpOutRsts")).collect()
    }
}

/// A service with second chance, named after its family, on backends of the family `over`.
pub fn service(family: Family, over: Family, backends: &[usize], keys: &str) -> String {
    let entry = |&n: &usize| format!("{{ name = \"{n}\", address = \"{}\" }}", over.backend(n));
    format!(
        "[[service]]\nname = \"{family:?}\"\nlisten = \"{}\"\nforward = \"gue\"\ntracking = false\n\
         second_chance = true\ntable_size = 1009\nbackends = [{}]\n{keys}\n",
        family.service(),
        backends.iter().map(entry).collect::<Vec<_>>().join(", ")
    )
}

/// One service of each family.
pub fn services(backends: &[usize], keys: &str) -> String {
    Family::BOTH.map(|family| service(family, family, backends, keys)).concat()
}

#[track_caller]
pub fn settle(balancer: &Balancer) {
    wait_until("every slot has moved", || {
        balancer.metric("maglev_service_moving_slots", &[]) == 0.0
    });
}

/// Sends so many bytes, and checks that they come back.
pub fn echo(mut stream: &TcpStream, len: usize) -> io::Result<()> {
    let (sent, mut got) = (maglev_testkit::pattern(7, len), vec![0; len]);
    stream.write_all(&sent)?;
    stream.read_exact(&mut got)?;
    assert!(got == sent, "other bytes came back");
    Ok(())
}

/// The TCP sockets of `host` in a state, as `ss` names it.
pub fn sockets(host: &Host, state: &str) -> usize {
    host.sh(&format!("ss --no-header --tcp state {state}")).lines().count()
}
