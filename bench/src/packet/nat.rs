//! NAT's rows of the packet benchmark. XDP opens no NAT flow, so the native build opens them first,
//! in the kernel's own maps.

use super::script::{LIST_LEN, Script};
use crate::median;
use anyhow::{Context, ensure};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use maglev_lb::kernel::{Offline, programs};
use maglev_packet::{Verdict, stages::balance, state::Arrays, wire::Buffer};
use maglev_testkit::packets::{ACK, Ip, SYN, Segment};
use std::net::{IpAddr, SocketAddr};

const FLOOD_PACKETS: u32 = 100_000;
const REDIRECT: u32 = 7;

/// Gives the packet of some kind between two ends.
pub type MakePacket = fn(SocketAddr, SocketAddr, &Segment) -> Ip;

pub const TCP: MakePacket = Ip::tcp;
pub const UDP: MakePacket = |from, to, _| Ip::udp(from, to, &[0; 12]);

/// The open flows of one row.
pub struct NatFlows {
    pub packet: MakePacket,
    /// The ends of flow 0, with no port for the client.
    pub first: (SocketAddr, SocketAddr),
    /// For each flow that is open: the backend's address and port, and NAT's.
    pub replies: Vec<(SocketAddr, SocketAddr)>,
}

impl NatFlows {
    fn ends(&self, script: &Script, flow: u32) -> (SocketAddr, SocketAddr) {
        let [client, service, ports] = script.additions(flow).expect("there is a service");
        let plus = |end: SocketAddr, more: u32| match end.ip() {
            IpAddr::V4(ip) => IpAddr::from(ip.to_bits().wrapping_add(more).to_be_bytes()),
            IpAddr::V6(ip) => IpAddr::from((ip.to_bits() + u128::from(more)).to_be_bytes()),
        };
        let (from, to) = self.first;
        ((plus(from, client), (ports >> 16) as u16).into(), (plus(to, service), to.port()).into())
    }

    /// Opens as many more flows as `script` needs.
    pub fn open(&mut self, ours: &Offline, script: &Script) -> anyhow::Result<()> {
        let maps = ours.maps.at_this_second();
        for flow in self.replies.len() as u32..script.flows {
            let (client, service) = self.ends(script, flow);
            let seen = pass(&maps, &(self.packet)(client, service, &Segment::new(SYN, 0, 0)))?;
            let reply = (SocketAddr::new(seen.to, service.port()), seen.source());
            pass(&maps, &(self.packet)(reply.0, reply.1, &Segment::new(SYN | ACK, 0, 1)))?;
            pass(&maps, &(self.packet)(client, service, &Segment::new(ACK, 1, 1)))?;
            self.replies.push(reply);
        }
        Ok(())
    }

    /// The driver's additions, to addresses that end in 32 zero bits, for random flows' replies.
    pub fn list_of_replies(&self, flows: u32) -> Vec<[u32; 3]> {
        let low = |end: SocketAddr| maglev_packet::wire::Address::from(end.ip()).low as u32;
        let mut random = fastrand::Rng::with_seed(1);
        let picks = (0..LIST_LEN).map(|_| self.replies[random.usize(..flows as usize)]);
        picks
            .map(|(from, to)| {
                [low(from), low(to), u32::from(from.port()) << 16 | u32::from(to.port())]
            })
            .collect()
    }

    /// The median nanoseconds in which TC opens a flow. A test run cannot restore a frame that TC
    /// has rewritten, so each packet is a run of its own, and nothing is subtracted.
    pub fn time_opening(&self, ours: &mut Offline, script: &Script) -> anyhow::Result<f64> {
        let programs = ours.programs.as_mut().context("it is not in the kernel")?;
        let program: &mut SchedClassifier = programs.get(programs::TC)?.try_into()?;
        let time = |flow| {
            let (client, service) = self.ends(script, (1 << 28) + flow);
            let frame = frame(&(self.packet)(client, service, &Segment::new(SYN, 0, 0)));
            let result = program
                .test_run(TestRunOptions { data_in: Some(&frame), ..TestRunOptions::new() })?;
            Ok((result.return_value == REDIRECT).then_some(result.duration.as_nanos() as f64))
        };
        let opened: Vec<_> = (0..FLOOD_PACKETS)
            .filter_map(|flow| time(flow).transpose())
            .collect::<anyhow::Result<_>>()?;
        ensure!(opened.len() as u32 > FLOOD_PACKETS / 2, "NAT opened only {} flows", opened.len());
        Ok(median(opened))
    }
}

/// A frame as it comes to the interface of a test run.
pub fn frame(packet: &Ip) -> Vec<u8> {
    packet.frame([0; 6], [0, 0, 0, 0, 0, 2], 0)
}

fn pass(maps: &impl Arrays, packet: &Ip) -> anyhow::Result<Ip> {
    let mut memory = frame(packet);
    let mut frame = Buffer::new(&mut memory, 0);
    let verdict = balance(&mut frame, maps);
    ensure!(verdict == Verdict::Forward, "NAT did not open a flow: {verdict:?}");
    Ok(Ip::read(frame.as_bytes()))
}
