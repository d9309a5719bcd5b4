//! The systemd units, and the binary with no more than they allow it.

use crate::*;
use maglev_testkit::{
    Balancer, Host, Load, LoadShape, Process, Signal,
    lab::{Family, Lab},
    stdout_of, wait_until,
};
use std::{env, fs, process::Command};
use tempfile::TempDir;

const UNITS: [&str; 2] = ["maglev.service", "maglev-agent.service"];

/// The words of one setting in a unit.
fn setting(unit: &str, key: &str) -> Vec<String> {
    let text = read(&format!("deploy/systemd/{unit}"));
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    value.expect(key).split(' ').map(Into::into).collect()
}

#[test]
#[ignore = "needs systemd"]
fn systemd_verifies_the_units_and_finds_them_hardened() {
    let folder = TempDir::new().unwrap();
    for unit in UNITS {
        let path = folder.path().join(unit);
        let text = read(&format!("deploy/systemd/{unit}")).replace("/usr/bin/maglev", MAGLEV);
        fs::write(&path, text).unwrap();
        // Without the last option, a setting that it cannot read is only a warning.
        let verify = ["verify", "--man=no", "--recursive-errors=no"];
        stdout_of(Command::new("systemd-analyze").args(verify).arg(&path));
        let security = ["security", "--offline=yes", "--threshold=30"];
        stdout_of(Command::new("systemd-analyze").args(security).arg(&path));
        assert_eq!(setting(unit, "AmbientCapabilities"), setting(unit, "CapabilityBoundingSet"));
    }
}

/// Scripts that stand in for `maglev`, one for each unit. They run a copy of it as nobody, with the
/// unit's capabilities and view of /sys/fs/bpf, with no PATH, and with this checkout hidden.
struct Jail(TempDir);

impl Jail {
    /// `MAGLEV_BINARY` names another build to try, as scripts/test-packages does.
    fn new() -> Self {
        let jail = Self(TempDir::new().unwrap());
        let (home, checkout) = (jail.0.path().display(), env!("CARGO_MANIFEST_DIR"));
        let binary = env::var("MAGLEV_BINARY").unwrap_or(MAGLEV.into());
        Host::local().sh(&format!(
            "cd '{home}'; chmod 755 .; install '{binary}' maglev
            mkdir pins; mount -t bpf -o mode=700 bpf pins; chown nobody pins"
        ));
        for unit in UNITS {
            let allowed = setting(unit, "CapabilityBoundingSet").join(",");
            let allowed = format!("-all,{}", allowed.to_lowercase().replace("cap_", "+"));
            let script = format!(
                r#"#!/usr/bin/env -S unshare --mount sh -e
                if [ "$1" = run ]; then chown nobody "$(dirname "$3")"; fi
                cd /
                mount -t tmpfs -o mode=755 tmpfs /sys/fs/bpf
                mount --mkdir --bind '{home}/pins' /sys/fs/bpf/maglev
                mount -t tmpfs tmpfs '{checkout}'
                exec setpriv --reuid nobody --regid nogroup --clear-groups --no-new-privs \
                    --bounding-set={allowed} --inh-caps={allowed} --ambient-caps={allowed} \
                    env PATH=/nowhere '{home}/maglev' "$@""#
            );
            // Linux would refuse to run a file that a fork of this process still had open.
            fs::write(jail.script("draft"), script).unwrap();
            stdout_of(Command::new("install").args([jail.script("draft"), jail.script(unit)]));
        }
        jail
    }

    fn script(&self, unit: &str) -> PathBuf {
        self.0.path().join(unit)
    }

    fn agent(&self, host: &Host) -> Process {
        let mut words = setting(UNITS[1], "ExecStart").split_off(1);
        assert_eq!(words.pop().unwrap(), "$OPTIONS");
        let mut command = host.command(self.script(UNITS[1]));
        command.args(words).args(["--interface", "eth0", "--allow", "10.0.0.0/24"]);
        let agent = Process::spawn(&mut command);
        wait_until("the agent is ready", || agent.output().contains("ready"));
        agent
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        drop(Command::new("umount").arg("--lazy").arg(self.0.path().join("pins")).status());
    }
}

/// Goes through a crash, a restart, an upgrade and a stop, under load.
fn lives_through_everything(forward: &str, hook: &str) {
    let (jail, lab, direct) = (Jail::new(), Lab::new(1, 2), forward != "nat");
    let (host, address) = (&lab.balancers[0], Family::V4.service());
    if hook == "xdp" {
        lab.suit_xdp();
    }
    let mut agents = Vec::new();
    if direct {
        lab.hold_services();
        agents.extend(lab.backends.iter().map(|host| jail.agent(host)));
    }
    let _servers = [0, 1].map(|n| lab.server(n, direct));
    let backends = [0, 1].map(|n| named(&n.to_string(), Family::V4.backend(n)));
    let packet = format!(
        "forward = \"{forward}\"\nallow = \"everyone\"\n[packet]\nhook = \"{hook}\"\nflows = 16384"
    );
    let proxied = (Family::V4.balancer(0), 443).into();
    let announced = format!(
        "forward = \"{forward}\"\nallow = \"everyone\"\nannounce_address = true\nprotocol = \"udp\""
    );
    let config = [
        service("low-port", proxied, &backends, UNCHECKED),
        service("announced", ([10, 0, 0, 50], 80).into(), &backends, &announced),
        service("web", address, &backends, &packet),
    ];
    let mut balancer = Balancer::start_on(host, jail.script(UNITS[0]), &config.concat());
    let process = fs::read_to_string(format!("/proc/{}/status", balancer.process.id())).unwrap();
    assert!(process.contains("Uid:\t65534") && process.contains("CapEff:\t000000c000003400"));

    let load =
        Load::start(&lab.client, address, LoadShape { connections: 40, ..Default::default() });
    // From here on, half of the connections live by the flow table alone.
    balancer.ask(&["backend", "drain", "web", "0"]);
    balancer.kill();
    load.wait_for_progress();
    balancer.restart();
    load.wait_for_progress();
    for (agent, host) in agents.iter_mut().zip(&lab.backends) {
        agent.signal(Signal::TERM);
        assert!(agent.wait().success());
        load.wait_for_progress();
        *agent = jail.agent(host);
    }
    balancer.ask(&["upgrade"]);
    assert!(balancer.process.wait().success());
    balancer.ask(&["reload"]);
    load.wait_for_progress();
    let report = load.finish();
    report.assert_clean();
    assert_eq!(report.held.len(), 2);

    let attached = || host.sh("ip link show eth0; tc filter show dev eth0 ingress");
    assert!(attached().contains("maglev_") || attached().contains("prog/xdp"));
    host.sh(&format!("kill {}", balancer.status()["pid"]));
    wait_until("nothing is attached", || {
        !attached().contains("maglev_") && !attached().contains("prog/xdp")
    });
    let log = balancer.process.output();
    assert!(!log.contains("not permitted") && !log.contains("denied"), "{log}");
}

#[test]
#[ignore = "needs root"]
fn confined_nat_at_tc() {
    lives_through_everything("nat", "tc");
}

#[test]
#[ignore = "needs root and ethtool"]
fn confined_gue_at_xdp_with_agents() {
    lives_through_everything("gue", "xdp");
}

#[test]
#[ignore = "needs root"]
fn confined_demo() {
    let jail = Jail::new();
    let host = Host::namespace();
    let output = stdout_of(host.command(jail.script(UNITS[0])).args(["demo", "--duration", "1s"]));
    assert!(output.contains("0 connections broken, 0 refused"), "{output}");
}
