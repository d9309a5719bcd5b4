//! A packet path on the bench: it is handed frames and the time.

use aya::programs::{Program, TestRun, TestRunOptions};
use maglev_lb::{
    config::Config,
    control::Control,
    kernel::{Offline, programs},
    snapshot::Snapshot,
};
use maglev_packet::{
    Verdict,
    stages::balance,
    state::Arrays,
    wire::{Buffer, Hop, Macs},
};
use maglev_testkit::{lab::Family, packets::Ip};
use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Instant,
};

pub const ROUTER: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// That of the interface that a test run's frames come by.
pub const BALANCER: [u8; 6] = [0; 6];
pub const NEXT_HOP: [u8; 6] = [2, 0, 0, 0, 0, 3];
/// Backend 9 is behind this VLAN.
pub const VLAN: u16 = 7;
const HEADROOM: usize = 256;

/// Where the forwarding logic runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Native,
    Xdp,
    Tc,
}

/// What became of a frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Passed(Vec<u8>),
    Sent(Vec<u8>),
    Dropped,
}

pub struct Bench {
    pub path: Offline,
    place: Place,
    clock: Arc<AtomicU32>,
    control: Control,
}

/// A service named after its `listen`, with further `keys`.
pub fn service(
    listen: SocketAddr,
    backends: impl IntoIterator<Item = SocketAddr>,
    keys: &str,
) -> String {
    let backends: Vec<_> = backends.into_iter().map(|backend| backend.to_string()).collect();
    let name = format!("{listen}{}", if keys.contains("udp") { "/udp" } else { "" });
    let allow = if keys.contains("allow") { "" } else { "allow = 'everyone'" };
    format!(
        "[[service]]\nname = \"{name}\"\nlisten = \"{listen}\"\nbackends = {backends:?}\n\
         health.kind = \"none\"\ntable_size = 1009\n{allow}\n{keys}\n"
    )
}

pub fn client(family: Family, port: u16) -> SocketAddr {
    (family.client(), port).into()
}

fn route(backend: IpAddr) -> (Hop, IpAddr) {
    let family = if backend.is_ipv4() { Family::V4 } else { Family::V6 };
    let vlan = if backend == family.backend(9).ip() { VLAN } else { 0 };
    let macs = Macs::new(NEXT_HOP, BALANCER);
    // A test run's frames come by interface 1. Backend 8 is behind another.
    let interface = 1 + u32::from(backend == family.backend(8).ip());
    (Hop { macs, interface, mtu: 1500, vlan }, family.balancer(0))
}

impl Bench {
    pub fn new(place: Place, flows: u32, services: &str) -> Self {
        let config = Config::parse(&format!("{services}\n[packet]\nflows = {flows}")).unwrap();
        let mut control = Control::new(config, Default::default(), Instant::now()).unwrap();
        let (snapshot, clock) =
            (control.publish(Instant::now()).unwrap(), Arc::new(AtomicU32::new(1 << 22)));
        let path = match place {
            Place::Native => Offline::native(&snapshot, clock.clone()),
            _ => Offline::in_kernel(&snapshot, Some(clock.clone())),
        };
        let mut bench = Self { path: path.unwrap(), place, clock, control };
        bench.apply(&snapshot);
        bench
    }

    pub fn reload(&mut self, services: &str) {
        let mut config = Config::parse(services).unwrap();
        config.packet = self.snapshot().config.packet.clone();
        self.control = self.control.reloaded(config, Vec::new(), Instant::now()).unwrap();
        self.control.publish(Instant::now());
        self.apply(&self.snapshot());
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.control.snapshot().clone()
    }

    pub fn apply(&mut self, snapshot: &Arc<Snapshot>) {
        self.path.apply(snapshot, route).unwrap();
    }

    /// Publishes the first service as `change` leaves it.
    pub fn alter(&mut self, change: impl FnOnce(&mut maglev_lb::snapshot::ServiceSnapshot)) {
        let mut snapshot = Snapshot::clone(&self.snapshot());
        change(Arc::make_mut(&mut snapshot.services[0]));
        self.apply(&Arc::new(snapshot));
    }

    pub fn wait(&self, seconds: u32) {
        self.clock.fetch_add(seconds, Ordering::Relaxed);
    }

    pub fn service_drops(&self, service: usize, reason: &str) -> u64 {
        self.path.traffic().services[service].drops.get(reason).copied().unwrap_or(0)
    }

    pub fn live_flows(&self) -> u64 {
        self.path.traffic().flow_table.unwrap().used
    }

    pub fn drops(&self, reason: &str) -> u64 {
        self.path.traffic().drops[reason]
    }

    /// Sends a packet from the router.
    pub fn send(&mut self, packet: &Ip) -> Fate {
        self.run(&packet.frame(BALANCER, ROUTER, 0)).unwrap()
    }

    /// Sends a packet, which must come out again.
    #[track_caller]
    pub fn pass(&mut self, packet: &Ip) -> Ip {
        match self.send(packet) {
            Fate::Sent(frame) => Ip::read(&frame),
            fate => panic!("{packet:?} was not sent on: {fate:?}"),
        }
    }

    /// Fails if the kernel will not run a program on such a frame. What XDP passes on goes to TC.
    pub fn run(&mut self, frame: &[u8]) -> Option<Fate> {
        match self.place {
            Place::Native => Some(run_natively(&*self.path.maps, frame)),
            Place::Tc => self.run_program(programs::TC, frame),
            Place::Xdp => match self.run_program(programs::XDP, frame)? {
                Fate::Passed(seen) => {
                    assert_eq!(seen, frame, "XDP changed a frame that it left to TC");
                    self.run_program(programs::TC, frame)
                }
                fate => Some(fate),
            },
        }
    }

    /// Runs one of the kernel's programs alone.
    pub fn run_program(&mut self, name: &str, frame: &[u8]) -> Option<Fate> {
        let mut out = vec![0; frame.len() + HEADROOM];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut out),
            ..TestRunOptions::new()
        };
        let programs = self.path.programs.as_mut()?;
        programs.set_test_time(self.clock.load(Ordering::Relaxed)).unwrap();
        let (result, [pass, send, drop]) = match programs.get(name).unwrap() {
            Program::Xdp(program) => (program.test_run(options).ok()?, [2, 3, 1]),
            Program::SchedClassifier(program) => {
                (program.test_run(options).ok()?, [u32::MAX, 7, 2])
            }
            _ => unreachable!(),
        };
        out.truncate(result.data_size_out as usize);
        Some(match result.return_value {
            action if action == pass => Fate::Passed(out),
            action if action == send => Fate::Sent(out),
            action if action == drop => Fate::Dropped,
            action => panic!("{name} returned {action}"),
        })
    }
}

/// Moves a VLAN tag out of the bytes and back, as the kernel does round TC.
pub fn run_natively(arrays: &impl Arrays, frame: &[u8]) -> Fate {
    let (tag, untagged) = match frame.get(12..18) {
        Some(&[0x81, 0, high, low, ..]) if high | low != 0 => {
            (u16::from_be_bytes([high, low]), [&frame[..12], &frame[16..]].concat())
        }
        _ => (0, frame.into()),
    };
    // Stale bytes in the headroom must not show in a new header.
    let mut memory = [&[0xa5; HEADROOM], &untagged[..]].concat();
    let mut buffer = Buffer::new(&mut memory, HEADROOM);
    (buffer.mtu, buffer.tag) = (u16::MAX, tag);
    let verdict = balance(&mut buffer, arrays);
    let mut out = buffer.as_bytes().to_vec();
    if buffer.tag != 0 {
        out.splice(12..12, [[0x81, 0], buffer.tag.to_be_bytes()].concat());
    }
    match verdict {
        Verdict::Pass => Fate::Passed(out),
        Verdict::Forward | Verdict::Reply => Fate::Sent(out),
        Verdict::Drop(_) => Fate::Dropped,
    }
}
