//! The control plane against a simulated clock, probes and sources.

mod commands;
mod health;
mod removed;
mod sources;
mod tables;

use super::*;
use crate::snapshot::{ServiceSnapshot, SlotMoves};
use std::{net::SocketAddr, time::Duration};

const SECOND: Duration = Duration::from_secs(1);

const UDP: &str = "protocol = \"udp\"";

/// Backend `n` is named `n`, and lives at 10.0.0.n.
fn address(n: u8) -> SocketAddr {
    ([10, 0, 0, n], 80).into()
}

fn pool(members: &[u8]) -> String {
    let backend = |&n| format!("{{ address = \"{}\", name = \"{n}\" }},", address(n));
    members.iter().map(backend).collect()
}

fn service_file(n: usize, backends: &str, rest: &str) -> String {
    let name = if n == 0 { "web".into() } else { format!("web{n}") };
    let listen = format!("10.9.{}.{}:80", n / 256, n % 256);
    format!(
        "[[service]]\nname = \"{name}\"\nlisten = \"{listen}\"\nbackends = [{backends}]\n{rest}\n"
    )
}

fn web(members: &[u8], rest: &str) -> String {
    service_file(0, &pool(members), rest)
}

struct Sim {
    control: Control,
    now: Instant,
}

impl Sim {
    /// A control plane that has just started, so nothing has been checked.
    fn cold(text: &str) -> Self {
        let now = Instant::now();
        let control = Control::new(Config::parse(text).unwrap(), Overrides::default(), now);
        let mut sim = Self { control: control.unwrap(), now };
        sim.wait(Duration::ZERO);
        sim
    }

    fn new(text: &str) -> Self {
        let mut sim = Self::cold(text);
        sim.pass_first_checks();
        sim
    }

    /// Lets time pass, waking only when the control plane asks, as the daemon does.
    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.control.publish(self.now);
        while let Some(at) = self.control.next_deadline().filter(|&at| at <= end) {
            self.control.publish(at);
        }
        self.now = end;
    }

    fn report(&mut self, outcome: &ProbeResult, which: impl Fn(&Control, ProbeId, &Probe) -> bool) {
        let probes = self.control.probes().filter(|(id, probe)| which(&self.control, *id, probe));
        for id in probes.map(|(id, _)| id).collect::<std::collections::HashSet<_>>() {
            self.control.probed(id, outcome.clone(), self.now);
        }
        self.wait(Duration::ZERO);
    }

    fn pass_first_checks(&mut self) {
        let unknown =
            |c: &Control, id, _: &Probe| *c.probes.verdict(Some(id)) == CheckVerdict::Unknown;
        self.report(&ProbeResult::Passed, unknown);
    }

    /// Reports results for backend `n`: `+` passes, `-` fails, `_` gets no answer, `~` is only
    /// presumed and `?` could not be run.
    fn results(&mut self, n: u8, results: &str) {
        for result in results.chars() {
            let outcome = match result {
                '+' => ProbeResult::Passed,
                '-' => ProbeResult::Failed("refused".into()),
                '_' => ProbeResult::Silent("no answer".into()),
                '~' => ProbeResult::Presumed,
                _ => ProbeResult::NotRun("no descriptors".into()),
            };
            self.report(&outcome, |_, _, probe| probe.address.ip() == address(n).ip());
        }
    }

    fn reloaded(&self, text: &str) -> Control {
        self.control.reloaded(Config::parse(text).unwrap(), Vec::new(), self.now).unwrap()
    }

    fn reload(&mut self, text: &str) {
        self.control = self.reloaded(text);
        self.wait(Duration::ZERO);
    }

    fn try_command(&mut self, command: &BackendCommand) -> Result<(), String> {
        self.control = self.control.commanded(command, self.now)?.0;
        self.wait(Duration::ZERO);
        Ok(())
    }

    #[track_caller]
    fn command(&mut self, action: Action, backend: &str) {
        self.try_command(&BackendCommand::new(action, "web", backend)).unwrap();
    }

    /// Reports connects to backend `n`: `+` succeeds and `-` fails.
    fn connects(&mut self, n: u8, results: &str) {
        for result in results.chars() {
            let connect = ConnectResult {
                service: "web".into(),
                backend: address(n),
                succeeded: result == '+',
            };
            self.control.connected(&connect, self.now);
        }
        self.wait(Duration::ZERO);
    }

    fn web(&self) -> Arc<ServiceSnapshot> {
        self.control.snapshot().services[0].clone()
    }

    /// The names of the backends that own slots, which must be just those that serve.
    #[track_caller]
    fn serving(&self) -> String {
        let web = self.web();
        for (index, backend) in web.backends.iter().enumerate() {
            assert_eq!(backend.serving, web.slots().contains(&(index as u16)), "{backend:?}");
        }
        let serving = web.backends.iter().filter(|backend| backend.serving);
        serving.map(|backend| &*backend.name).collect::<Vec<_>>().join(" ")
    }

    fn fingerprint(&self) -> Option<u64> {
        self.web().table.as_ref().map(|table| table.fingerprint())
    }
}
