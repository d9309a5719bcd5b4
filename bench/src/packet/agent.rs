//! Nanoseconds a packet in `maglev agent`.
//!
//! A test run cannot restore a frame that a TC program has unwrapped, so each packet is a run of
//! its own. The times include the kernel's reading of its clock, and nothing is subtracted.

use crate::median;
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use maglev_lb::kernel::agent::{Agent, Settings};
use maglev_testkit::{
    Host,
    lab::Family::V4,
    packets::{ACK, Ip, Segment},
};
use std::net::SocketAddr;

const RUNS: usize = 50_000;
const PASS: u32 = u32::MAX;
const REDIRECT: u32 = 7;

pub fn run() -> anyhow::Result<()> {
    let (client, backend) = (SocketAddr::new(V4.client(), 40000), V4.backend(0).ip());
    let plain = Ip::tcp(client, V4.service(), &Segment::new(ACK, 1, 1));
    let gue = |chain: &[u8]| {
        let header = [chain.len() as u8 / 4, 4, 0, 0];
        let payload = [&header, chain, &plain.bytes()].concat();
        Ip::udp((V4.balancer(0), 50000).into(), (backend, 6080).into(), &payload)
    };
    let cases = [
        ("other traffic", plain.clone(), PASS),
        ("unwrapping GUE", gue(&[]), PASS),
        ("looking for a socket, and passing on", gue(&[1, 0, 0, 0, 10, 0, 0, 102]), REDIRECT),
    ];
    Host::namespace().run(|| {
        let (allow, services) = (vec!["10.0.0.0/24".parse()?], vec![V4.service().ip().into()]);
        let mut agent = Agent::load(Settings { interfaces: Vec::new(), allow, services })?;
        let program: &mut SchedClassifier = agent.program()?.try_into()?;
        for (name, packet, action) in cases {
            let frame = packet.frame([0; 6], [2; 6], 0);
            let time = |_| {
                let result = program
                    .test_run(TestRunOptions { data_in: Some(&frame), ..TestRunOptions::new() })?;
                anyhow::ensure!(
                    result.return_value == action,
                    "{name}: action {}",
                    result.return_value
                );
                Ok(result.duration.as_nanos() as f64)
            };
            println!("{name:40}{:>6.0} ns", median((0..RUNS).map(time).collect::<Result<_, _>>()?));
        }
        Ok(())
    })
}
