//! A virtual machine that takes the place of the lab's first balancer.

use maglev_testkit::{Process, lab::Lab, wait_until};
use std::{
    env, fs,
    io::{self, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    thread,
    time::Duration,
};
use tempfile::TempDir;

/// How long a boot or a command may take. The guest's CPUs are emulated.
const PATIENCE: Duration = Duration::from_mins(8);
/// Comes before a command's exit status.
const END: &str = "--end--";

pub struct Guest {
    pub lab: Lab,
    shell: Console,
    monitor: Console,
    _qemu: Process,
    _folder: TempDir,
}

impl Guest {
    /// Returns once the card has its address, with the binary installed and its units stopped.
    pub fn boot() -> Self {
        let (lab, folder) = (Lab::new(1, 2), TempDir::new().unwrap());
        lab.set_mtu(1500);
        let host = &lab.balancers[0];
        host.bridge("switch");
        host.sh("ip address flush dev eth0; ip tuntap add tap0 mode tap
            ip link set eth0 master switch; ip link set tap0 up master switch");
        let listeners = ["shell", "monitor"].map(|name| {
            let listener = UnixListener::bind(folder.path().join(name)).unwrap();
            listener.set_nonblocking(true).unwrap();
            listener
        });
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/test-systemd");
        let mut qemu = Process::spawn(host.command(script).arg("--guest").arg(folder.path()));
        let [shell, monitor] = listeners.map(|listener| Console::accept(&listener, &mut qemu));
        shell.read_until("booted\n").expect("the guest boots");
        let guest = Self { lab, shell, monitor, _qemu: qemu, _folder: folder };
        guest.install(&binary());
        wait_until("the card has its address", || guest.has_address("10.0.0.2"));
        guest
    }

    /// Puts a file of this machine in the binary's place, as a package manager does.
    pub fn install(&self, binary: &str) {
        let binary = fs::canonicalize(binary).expect(binary);
        let binary = binary.display();
        self.sh(&format!("cp '/mnt{binary}' /usr/bin/new; mv /usr/bin/new /usr/bin/maglev"));
    }

    pub fn configure(&self, config: &str) {
        self.sh(&format!("mkdir -p /etc/maglev; cat >/etc/maglev/maglev.toml <<'E'\n{config}\nE"));
    }

    /// Runs a script as root, stopping at its first failure, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let (output, status) = self.run(script).expect(script);
        assert_eq!(status, "0", "{script}\n{output}");
        output
    }

    fn run(&self, script: &str) -> io::Result<(String, String)> {
        self.shell.send(&format!("(set -e\n{script}\n) </dev/null; echo {END} $? {END}"))?;
        let output = self.shell.read_until(&format!(" {END}\n"))?;
        let (output, status) = output.rsplit_once(END).expect("the shell printed it");
        Ok((output.trim().into(), status.trim().into()))
    }

    /// One of the properties that systemd keeps for the balancer's unit.
    pub fn unit(&self, property: &str) -> String {
        self.sh(&format!("systemctl show --value -p {property} maglev"))
    }

    pub fn has_address(&self, address: &str) -> bool {
        self.sh("ip address").contains(&format!("inet {address}/"))
    }

    pub fn set_carrier(&self, on: bool) {
        self.monitor.send(if on { "set_link card on" } else { "set_link card off" }).unwrap();
        self.monitor.read_until("(qemu) ").unwrap();
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if thread::panicking()
            && let Ok((log, _)) =
                self.run("journalctl -n 60 -u maglev -u maglev-agent -u systemd-networkd")
        {
            eprintln!("---- the guest's journal ----\n{log}");
        }
    }
}

/// The build under test.
pub fn binary() -> String {
    env::var("MAGLEV_BINARY").unwrap_or(env!("CARGO_BIN_EXE_maglev").into())
}

/// One of QEMU's character devices.
struct Console(UnixStream);

impl Console {
    fn accept(listener: &UnixListener, qemu: &mut Process) -> Self {
        let mut accepted = None;
        qemu.wait_until_ready(|| {
            accepted = listener.accept().ok();
            accepted.is_some()
        });
        let (stream, _) = accepted.unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    fn send(&self, line: &str) -> io::Result<()> {
        writeln!(&self.0, "{line}")
    }

    /// Returns what came before `end`, and reads nothing beyond it.
    fn read_until(&self, end: &str) -> io::Result<String> {
        let (mut text, mut byte) = (Vec::new(), [0]);
        while !text.ends_with(end.as_bytes()) {
            (&self.0).read_exact(&mut byte)?;
            text.extend(byte);
        }
        Ok(String::from_utf8_lossy(&text[..text.len() - end.len()]).into())
    }
}
