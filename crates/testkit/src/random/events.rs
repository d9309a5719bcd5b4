//! The random run's events: what an operator does to the balancer, and what happens to its host.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use strum::{Display, EnumString, VariantArray};
use tempfile::TempDir;

use super::journal::{ExpectedFault, Journal};
use super::{BACKENDS, Mode};
use crate::lab::{Family::V4, PORT};
use crate::rig::{CHECK_PORT, Rig, UDP_PORT, is_served, pin_dir};
use crate::{Balancer, PATIENCE, Signal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Event {
    /// A reload that adds a backend, or removes one.
    AddOrRemove,
    Reweight,
    /// A reload with another `table_size`.
    Resize,
    /// One of the `maglev backend` commands.
    Command,
    /// A backend's check port closes or opens.
    Health,
    Upgrade,
    /// SIGKILL, and a start.
    Kill,
    /// SIGTERM, and a start.
    Stop,
    LinkDown,
    RemoveAddress,
    RemoveRoute,
    FlushNeighbours,
    /// A bridge with an address appears or disappears, as it does with containers.
    Bridge,
    RemoveQdisc,
    RemoveFilter,
    DeletePins,
    DeletePinFolder,
    DeleteSocket,
}

impl Event {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Every event that `mode` must survive, with the daily ones several times.
    pub(super) fn round(mode: Mode) -> Vec<Self> {
        use Event::*;
        let times = |event| match event {
            // Until the repair, NAT's replies go to the host, which resets their connections.
            RemoveQdisc | RemoveFilter if mode == Mode::Nat => 0,
            Kill | Stop | RemoveQdisc | RemoveFilter | DeletePins | DeletePinFolder => {
                usize::from(mode != Mode::Proxy)
            }
            Command => 5,
            AddOrRemove | Reweight | Health => 3,
            _ => 1,
        };
        Self::ALL.iter().flat_map(|&event| std::iter::repeat_n(event, times(event))).collect()
    }
}

/// Four checks in a row must fail, so an outage shorter than [`SHORT_OUTAGE`] takes no backend
/// down.
const CHECKS: &str = r#"kind = "tcp", interval = "200ms", timeout = "2s", rise = 1, fall = 4"#;
const SHORT_OUTAGE: Duration = Duration::from_millis(450);
/// How long the checks may take to see that a backend is reachable again.
const RECOVERY: Duration = Duration::from_millis(2500);
const SERVICES: [(&str, u16); 2] = [("tcp", PORT), ("udp", UDP_PORT)];

/// The part of the config that events change.
#[derive(Clone, Copy)]
struct Settings {
    /// `None` for a backend that is not in the file. Backend 0 never changes, so one always serves.
    weights: [Option<u32>; BACKENDS],
    table_size: u32,
}

impl Settings {
    fn config(&self, mode: Mode, pin_dir: &Path) -> String {
        let forward = match mode {
            Mode::SecondChance => "forward = \"gue\"\nsecond_chance = true".into(),
            Mode::Nat => "forward = \"nat\"\nallow = \"everyone\"".into(),
            _ => format!("forward = \"{mode}\""),
        };
        let (address, table_size) = (V4.service().ip(), self.table_size);
        let services = SERVICES.map(|(protocol, port)| {
            let backends = self.weights.iter().enumerate().filter_map(|(n, weight)| {
                let (ip, weight) = (V4.backend(n).ip(), (*weight)?);
                Some(format!(r#"{{ name = "{n}", address = "{ip}:{port}", weight = {weight} }},"#))
            });
            let backends: String = backends.collect();
            format!(
                r#"[[service]]
                name = "{protocol}"
                protocol = "{protocol}"
                listen = "{address}:{port}"
                {forward}
                table_size = {table_size}
                fail_open = true
                health = {{ port = {CHECK_PORT}, {CHECKS} }}
                backends = [{backends}]
                "#
            )
        });
        format!("{}[packet]\nflows = 131072\npin_dir = {pin_dir:?}\n", services.concat())
    }
}

/// Causes the events. An error from one of its steps is a failure of the balancer.
pub(super) struct Operator {
    balancer: Balancer,
    pin_dir: TempDir,
    rig: Rig,
    mode: Mode,
    rng: Rng,
    journal: Journal,
    settings: Settings,
    /// The services and backends for which `maglev backend remove` is in force.
    removed: BTreeSet<(&'static str, usize)>,
    has_bridge: bool,
}

type Outcome = Result<(), String>;

impl Operator {
    pub fn start(rig: Rig, maglev: &Path, mode: Mode, rng: Rng, journal: Journal) -> Self {
        let settings = Settings { weights: [Some(1); BACKENDS], table_size: 65537 };
        let pin_dir = pin_dir();
        let balancer =
            Balancer::start_on(rig.host(), maglev, &settings.config(mode, pin_dir.path()));
        let removed = BTreeSet::new();
        Self { balancer, pin_dir, rig, mode, rng, journal, settings, removed, has_bridge: false }
    }

    /// What the balancer has logged since its last start.
    pub fn log(&self) -> String {
        self.balancer.process.output()
    }

    pub fn cause(&mut self, event: Event) {
        let (start, n) = (Instant::now(), self.rng.usize(1..BACKENDS));
        let (address, mut next) = (format!("{}/24 dev eth0", V4.balancer(0)), self.settings);
        let outcome = match event {
            Event::AddOrRemove => {
                next.weights[n] = next.weights[n].xor(Some(1));
                self.reload(next)
            }
            Event::Reweight => {
                next.weights[n] = self.rng.choice([0, 1, 2, 5, 20]);
                self.reload(next)
            }
            Event::Resize => {
                let sizes = [251, 4099, 65537, 100_003].into_iter();
                let others: Vec<_> = sizes.filter(|&size| size != next.table_size).collect();
                next.table_size = others[self.rng.usize(..others.len())];
                self.reload(next)
            }
            Event::Command => self.command(n),
            Event::Health => self.toggle_health(n),
            Event::Upgrade => self.ask("upgrade"),
            Event::Kill => self.restart("SIGKILL", Signal::KILL),
            Event::Stop => self.restart("SIGTERM", Signal::TERM),
            Event::LinkDown => self.outage("ip link set eth0 down", "ip link set eth0 up"),
            Event::RemoveAddress => self
                .outage(&format!("ip address del {address}"), &format!("ip address add {address}")),
            Event::RemoveRoute => self.outage("ip route del default", "true"),
            Event::FlushNeighbours => self.damage("ip neighbour flush all"),
            Event::Bridge => self.toggle_bridge(),
            Event::RemoveQdisc => self.damage("tc qdisc del dev eth0 clsact"),
            Event::RemoveFilter => self.damage("tc filter del dev eth0 ingress"),
            Event::DeletePins => self.delete_pins(false),
            Event::DeletePinFolder => self.delete_pins(true),
            Event::DeleteSocket => self.delete_socket(),
        };
        if let Err(why) = outcome {
            self.journal.fail(start, format!("{event}: {why}"));
        }
    }

    fn ask(&self, command: &str) -> Outcome {
        self.journal.event(format!("maglev {command}"));
        self.balancer.try_ask(&command.split_whitespace().collect::<Vec<_>>()).map(drop)
    }

    fn reload(&mut self, next: Settings) -> Outcome {
        let Settings { weights, table_size } = next;
        let weights = weights.map(|weight| weight.map_or("-".into(), |w| w.to_string())).join(" ");
        self.journal.event(format!("reload with weights {weights} and table_size {table_size}"));
        self.balancer.write_config(&next.config(self.mode, self.pin_dir.path()));
        match self.balancer.try_ask(&["reload"]) {
            Ok(_) => self.settings = next,
            // The manual says that second chance refuses a new table size.
            Err(_) if self.mode == Mode::SecondChance && table_size != self.settings.table_size => {
                self.balancer.write_config(&self.settings.config(self.mode, self.pin_dir.path()));
            }
            Err(why) => return Err(why),
        }
        Ok(())
    }

    fn command(&mut self, n: usize) -> Outcome {
        // A command for a backend that is not in the file would be refused.
        let Some(n) = (n..BACKENDS).chain(1..n).find(|&n| self.settings.weights[n].is_some())
        else {
            return self.ask("backend reset tcp 0");
        };
        let (service, _) = SERVICES[self.rng.usize(..SERVICES.len())];
        let actions: &[_] = match self.removed.remove(&(service, n)) {
            true => &["enable", "reset"],
            false => &["drain", "drain", "enable", "weight", "remove", "reset"],
        };
        let action = actions[self.rng.usize(..actions.len())];
        if action == "remove" {
            self.removed.insert((service, n));
        }
        let weight = if action == "weight" { self.rng.u8(1..9).to_string() } else { String::new() };
        self.ask(format!("backend {action} {service} {n} {weight}").trim_end())
    }

    /// One backend at most fails its check, so that the UDP flows of the others must stay.
    fn toggle_health(&mut self, n: usize) -> Outcome {
        if let Some(n) = (0..BACKENDS).find(|&n| !self.rig.is_healthy(n)) {
            self.journal.event(format!("the check port of backend {n} opens"));
            self.rig.set_healthy(n, true);
            self.journal.end_excuse(&ExpectedFault::BackendDown(n.to_string()), RECOVERY);
        } else {
            self.journal.event(format!("the check port of backend {n} closes"));
            self.journal.begin_excuse(ExpectedFault::BackendDown(n.to_string()));
            self.rig.set_healthy(n, false);
        }
        Ok(())
    }

    fn restart(&mut self, name: &str, signal: Signal) -> Outcome {
        self.journal.event(format!("{name}, and a start"));
        self.balancer.end(signal);
        sleep(Duration::from_millis(self.rng.u64(..300)));
        self.balancer.try_start()
    }

    fn toggle_bridge(&mut self) -> Outcome {
        self.has_bridge = !self.has_bridge;
        self.damage(match self.has_bridge {
            true => "ip link add guests up type bridge; ip address add 172.30.0.1/24 dev guests",
            false => "ip link del guests",
        })
    }

    /// Cuts the host off for a moment, and then restores its settings as a network manager would.
    fn outage(&mut self, cut: &str, restore: &str) -> Outcome {
        let seconds = f64::from(self.rng.u8(..150)) / 1000.0;
        self.journal.begin_excuse(ExpectedFault::NoNetwork);
        let route = "ip route replace default via 10.0.0.1";
        let outcome = self.damage(&format!("{cut}; sleep {seconds}; {restore}; {route}"));
        self.journal.end_excuse(&ExpectedFault::NoNetwork, Duration::ZERO);
        outcome
    }

    /// Runs `script` on the balancer's host, and waits until new connections are served again.
    fn damage(&self, script: &str) -> Outcome {
        self.journal.event(script.into());
        let start = Instant::now();
        let all_down = (0..BACKENDS).map(|n| ExpectedFault::BackendDown(n.to_string()));
        all_down.clone().for_each(|excuse| self.journal.begin_excuse(excuse));
        self.rig.host().sh(script);
        let outcome = repaired("new connections are not served", || {
            is_served(&self.rig.lab.router, V4.service(), Duration::from_millis(200))
        });
        for excuse in all_down {
            match start.elapsed() < SHORT_OUTAGE {
                true => self.journal.cancel_excuse(&excuse),
                false => self.journal.end_excuse(&excuse, RECOVERY),
            }
        }
        outcome
    }

    /// Waits for the pins to return, since a stop before that must lose the flows.
    fn delete_pins(&self, with_folder: bool) -> Outcome {
        self.journal.event(format!(
            "the {} deleted",
            if with_folder { "pin folder is" } else { "pins are" }
        ));
        let folder = entries(self.pin_dir.path()).pop().ok_or("there is no pin folder")?;
        let pins = entries(&folder);
        // The balancer may be pinning again already, so some of this can fail.
        pins.iter().for_each(|pin| drop(fs::remove_file(pin)));
        if with_folder {
            drop(fs::remove_dir_all(&folder));
        }
        repaired("the pins are missing", || pins.iter().all(|pin| pin.exists()))
    }

    fn delete_socket(&self) -> Outcome {
        self.journal.event("the control socket is deleted".into());
        fs::remove_file(self.balancer.folder().join("control.sock")).map_err(|e| e.to_string())?;
        repaired("the control socket is missing", || self.balancer.try_ask(&["status"]).is_ok())
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Waits for the balancer to repair some damage. Unlike `wait_until`, it does not panic, so that
/// the report can name the events.
fn repaired(damage: &str, mut is_repaired: impl FnMut() -> bool) -> Outcome {
    let start = Instant::now();
    while !is_repaired() {
        if start.elapsed() > PATIENCE {
            return Err(format!("{damage} after {PATIENCE:?}"));
        }
        sleep(Duration::from_millis(20));
    }
    Ok(())
}
