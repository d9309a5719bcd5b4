//! The network in which the walk runs, and a balancer in it with flows on every backend.

use crate::{
    MAGLEV,
    config::{Config, SERVICES},
    flows::{CLIENT_ADDRESSES, Flow},
};
use maglev_testkit::{
    Balancer, Nginx, Signal,
    lab::Family::V4,
    rig::{Rig, pin_dir},
    stdout_of, wait_for,
};
use std::{net::SocketAddr, path::Path, process::Command};
use tempfile::TempDir;

/// A network in which every config of the walk works.
pub struct Site {
    pub rig: Rig,
    files: TempDir,
    _web_servers: Vec<Nginx>,
}

impl Site {
    pub fn new() -> Self {
        let mut rig = Rig::new(5);
        rig.relay_balancer_link();
        rig.start_agents(Path::new(MAGLEV));
        rig.lab.client.ip(&format!("route add local {CLIENT_ADDRESSES} dev lo"));
        rig.lab.router.ip(&format!("route add {CLIENT_ADDRESSES} via {}", V4.client()));
        // Two for `source_addresses`, and one in the service's subnet for `announce_address`.
        for address in ["10.0.0.50/24", "10.0.0.51/24", "10.100.0.2/24"] {
            rig.host().address("eth0", address);
        }
        for (n, host) in rig.lab.backends.iter().enumerate() {
            // For `preserve_client`. Direct return answers from the service's address instead.
            host.ip(&format!("rule add from {} to {CLIENT_ADDRESSES} table 9", V4.backend(n).ip()));
            host.ip(&format!("route add default via {} table 9", V4.balancer(0)));
            // For the checks of a service whose `listen` has moved.
            host.address("lo", "10.100.0.2");
        }
        let files = TempDir::new().unwrap();
        let _web_servers = web_servers(&rig, files.path());
        Self { rig, files, _web_servers }
    }

    /// Starts a balancer that knows nothing of earlier ones, and opens flows through it.
    pub fn start(&self, config: &Config, holds_address: bool) -> Running<'_> {
        // After a failure, the last balancer may have left anything behind.
        self.rig.host().sh(&format!(
            "tc qdisc del dev eth0 clsact || true
            ip link set eth0 xdp off
            ip route flush table 100 || true
            ip address flush to {}",
            V4.service().ip()
        ));
        if holds_address {
            self.rig.hold_service_address();
        }
        let pins = pin_dir();
        let file = self.file(config, &pins);
        let mut balancer = Balancer::spawn_at(self.rig.host(), http(config), MAGLEV, &file);
        balancer.set_admin(http(config), socket(config));
        balancer.wait_until_ready();
        let (config, flows) = (config.clone(), Vec::new());
        let mut running = Running { flows, balancer, pins, site: self, config, holds_address };
        running.open_flows_and_drain();
        running
    }

    fn file(&self, config: &Config, pins: &TempDir) -> String {
        let [files, pins] = [&self.files, pins].map(|folder| folder.path().to_str().unwrap());
        config.file().replace("{files}", files).replace("{pins}", pins)
    }
}

/// For the `http` and `https` checks. Their certificate is `cert.pem` in `folder`.
fn web_servers(rig: &Rig, folder: &Path) -> Vec<Nginx> {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2
        -subj /CN=backend.test -addext subjectAltName=DNS:backend.test
        -addext basicConstraints=critical,CA:FALSE -keyout key.pem -out cert.pem";
    stdout_of(Command::new("openssl").args(arguments.split_whitespace()).current_dir(folder));
    let folder = folder.display();
    let config = format!(
        "http {{ access_log off; server {{
            listen 8080; listen 8443 ssl; return 200;
            ssl_certificate {folder}/cert.pem; ssl_certificate_key {folder}/key.pem;
        }} }}"
    );
    rig.lab.backends.iter().map(|host| Nginx::start(host, 1, &config)).collect()
}

fn http(config: &Config) -> SocketAddr {
    config.text("admin", "http").parse().unwrap()
}

fn socket(config: &Config) -> &str {
    config.text("admin", "socket").trim_start_matches("{folder}/")
}

/// How a new config reaches the balancer.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Way {
    Reload,
    Upgrade,
    /// SIGKILL, and a start.
    Kill,
    /// SIGTERM, and a start.
    Stop,
}

pub struct Running<'a> {
    /// First, so that their resets still pass the balancer on drop.
    pub flows: Vec<Flow>,
    pub balancer: Balancer,
    pins: TempDir,
    site: &'a Site,
    pub config: Config,
    pub holds_address: bool,
}

impl Running<'_> {
    /// Only a flow whose slot has moved shows that the balancer has lost its state. Some slots
    /// move twice, since for a while a packet with no entry goes to one earlier owner.
    fn open_flows_and_drain(&mut self) {
        for service in SERVICES {
            for backend in ["0", "1"] {
                self.open_flows_on(service, &[backend]);
                if self.config.keeps_flows(service) {
                    let name = self.config.text(service, "name");
                    self.balancer.ask(&["backend", "drain", name, backend]);
                }
            }
            self.open_flows_on(service, &["2", "3"]);
        }
    }

    /// Opens flows until each of `backends` has five.
    fn open_flows_on(&mut self, service: &'static str, backends: &[&str]) {
        let has_enough = |flows: &[Flow], backend: &str| {
            flows.iter().filter(|f| f.service == service && f.identity.name == backend).count() >= 5
        };
        while !backends.iter().all(|backend| has_enough(&self.flows, backend)) {
            assert!(self.flows.len() < 1000, "{service} flows do not reach {backends:?}");
            let flow = Flow::open(&self.site.rig.lab.client, service, &self.config);
            self.flows.push(flow.expect("a flow before the change"));
        }
    }

    /// Opens a few flows of each service, which later checks include.
    pub fn open_new_flows(&mut self) -> Result<(), String> {
        for service in SERVICES.repeat(3) {
            let flow = Flow::open(&self.site.rig.lab.client, service, &self.config);
            self.flows.push(flow.map_err(|error| format!("a new {service} flow: {error}"))?);
        }
        Ok(())
    }

    /// Waits for the first check of each new backend, since its result moves slots. All must pass.
    pub fn wait_for_checks(&self) -> Result<(), String> {
        wait_for("every backend has had a check", || {
            let status = self.balancer.status();
            let services = status["services"].as_array().unwrap().iter();
            let mut backends = services.flat_map(|service| service["backends"].as_array().unwrap());
            match backends.find(|b| b["state"] == "checking" || b["state"] == "down") {
                Some(backend) if backend["state"] == "checking" => None,
                Some(backend) => Some(Err(format!("a backend is down: {backend}"))),
                None => Some(Ok(())),
            }
        })
    }

    /// Whether `maglev plan` warns that a reload would refuse `next`.
    pub fn plan_refuses(&self, next: &Config) -> Result<bool, String> {
        self.write(next);
        let plan = self.balancer.try_ask(&["plan"]).map_err(|why| format!("plan failed: {why}"))?;
        Ok(plan.contains("would be refused"))
    }

    /// Returns the balancer's reason if it refuses `next`. It then runs the old config again.
    pub fn change(&mut self, next: &Config, way: Way) -> Result<Option<String>, String> {
        self.write(next);
        let outcome = match way {
            Way::Reload | Way::Upgrade => self.balancer.try_ask(&[&way.to_string()]).map(drop),
            Way::Kill | Way::Stop => {
                self.balancer.end(if way == Way::Kill { Signal::KILL } else { Signal::TERM });
                self.balancer.set_admin(http(next), socket(next));
                self.balancer.try_start()
            }
        };
        match outcome {
            Ok(()) => self.config = next.clone(),
            Err(_) => self.write(&self.config),
        }
        self.balancer.set_admin(http(&self.config), socket(&self.config));
        if let (Err(refusal), Way::Kill | Way::Stop) = (&outcome, way) {
            let started = self.balancer.try_start();
            started
                .map_err(|why| format!("refused ({refusal}), and so is the old config: {why}"))?;
        }
        Ok(outcome.err())
    }

    fn write(&self, config: &Config) {
        self.balancer.write_config(&self.site.file(config, &self.pins));
    }
}
