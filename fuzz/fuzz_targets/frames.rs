//! Runs of frames through the balancer, the probe path and the agent. Nothing may panic or
//! overflow, and what the balancer leaves to the host must be untouched.
//!
//! Each frame of the input is a length, a template's number, seconds to wait, and bytes that are
//! xored into the template, so that the fuzzer starts from packets that reach every service.
#![no_main]

use maglev_packet::{
    Verdict,
    agent::{self, Scratch},
    stages::{balance, probe},
    state::{
        Arrays, Map, Row, ServiceAddress,
        backend::{BackendId, BackendIdentity, BackendRow},
        chain,
        directory::Directory,
        probes,
        service::{Flags, ServiceRow, ServiceSettings},
        slots::SlotTable,
    },
    wire::{Address, BackendMode, Buffer, Hop, Macs, Tuple},
};
use maglev_testkit::{lab::Family, packets::*};
use std::{
    cell::Cell,
    net::SocketAddr,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

const MODES: [BackendMode; 5] =
    [BackendMode::L2, BackendMode::Ipip, BackendMode::Gre, BackendMode::Gue, BackendMode::Nat];
const HEADROOM: usize = 256;

struct Small {
    arrays: Vec<Vec<AtomicU64>>,
    now: Cell<u32>,
}

impl Arrays for Small {
    fn row<const WORDS: usize>(&self, map: Map, index: u32) -> Option<&Row<WORDS>> {
        let rows = self.arrays[map as usize].as_chunks().0;
        let is_hashed = matches!(map, Map::Recent | Map::Fragments);
        rows.get(if is_hashed { index as usize % rows.len() } else { index as usize })
    }

    fn rows(&self, map: Map) -> u32 {
        if map == Map::Sessions { 8 } else { 2 }
    }

    fn now(&self) -> u32 {
        self.now.get()
    }

    fn cpu(&self) -> u32 {
        0
    }

    fn exchange(&self, word: &AtomicU64, old: u64, new: u64) -> bool {
        word.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }

    fn set_bits(&self, word: &AtomicU64, bits: u64) {
        word.fetch_or(bits, Relaxed);
    }

    fn repeat<F: FnMut() -> bool>(&self, limit: u32, step: &mut F) {
        (0..limit).all(|_| step());
    }
}

/// A service for each mode, family and transport, on ports 1 to 5, with tables of a few flows.
fn tables() -> Small {
    let rows = |map: Map| if map == Map::Arena { 300 } else { 64 };
    let zeros = |&map: &Map| (0..rows(map) * map.words()).map(|_| AtomicU64::new(0)).collect();
    let tables = Small { arrays: Map::ALL.iter().map(zeros).collect(), now: Cell::new(1 << 22) };
    let (root, directory) = (tables.root().unwrap(), Directory { start: 1, rows: 150 });
    root.set_host_ports(1030, 65535);
    directory.publish(root);
    let arena = |row: u32| &tables.arrays[Map::Arena as usize][row as usize * 8..];
    let list = |listener: &ServiceAddress, settings: &ServiceSettings| {
        let row = directory.places(&listener.key()).find(|&row| arena(row)[2].load(Relaxed) == 0);
        ServiceRow(tables.row(Map::Arena, row.unwrap()).unwrap()).write(&listener.key(), settings);
    };
    let (mut id, mut free) = (BackendId::FIRST, 160);
    for family in Family::BOTH {
        let address = family.service().ip().into();
        list(&ServiceAddress::of_address(address), &ServiceSettings::default());
        for (protocol, (port, mode)) in
            [6, 17].into_iter().flat_map(|p| (1..).zip(MODES).map(move |m| (p, m)))
        {
            let service = ServiceAddress { address, port, protocol };
            let backend = BackendRow::get(&tables, id).unwrap();
            backend.assign(&BackendIdentity {
                service,
                address: family.backend(0).ip().into(),
                port: 80,
                mode,
            });
            backend.set_source(family.balancer(0).into());
            backend.set_hop(&Hop {
                macs: Macs { destination: 3, source: 2 },
                interface: 1,
                mtu: 200,
                vlan: port % 2,
            });
            backend.set_idle_timeout(100);
            probes::register(&tables, id.0, protocol, 80, id);
            let table = SlotTable::new(1, 1, |_| free);
            table.write(&arena(free)[..16], &[id], &[0]);
            // One word serves as a history's summary, and as a chain of three.
            arena(free + 2)[0].store(BackendId::pack([BackendId(3), id, id, id]), Relaxed);
            let flags = Flags::default()
                .with(Flags::TRACKING, mode != BackendMode::Gue)
                .with(Flags::NAT, mode == BackendMode::Nat);
            let (history, chains) =
                if mode == BackendMode::Gue { (0, free + 2) } else { (free + 2, 0) };
            list(
                &service,
                &ServiceSettings {
                    flags,
                    table,
                    history,
                    chains,
                    idle_timeout: 100,
                    ..ServiceSettings::default()
                },
            );
            (id, free) = (BackendId(id.0 + 1), free + 3);
        }
    }
    tables
}

static TEMPLATES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut packets = Vec::new();
    for family in Family::BOTH {
        let client = SocketAddr::new(family.client(), 40000);
        let services = (1..=6).map(|port| (client, SocketAddr::new(family.service().ip(), port)));
        let (balancer, backend) = (family.balancer(0), family.backend(0));
        for (from, to) in
            services.chain([(backend, (balancer, 1024).into()), ((balancer, 33).into(), backend)])
        {
            for segment in
                [Segment::new(SYN, 0, 0), Segment::new(SYN | ACK, 0, 1), Segment::new(ACK, 1, 1)]
            {
                packets.push(Ip::tcp(from, to, &segment.with_timestamp(9)));
            }
            let datagram = Ip { options: true, ..Ip::udp(from, to, &[0; 170]) };
            packets.extend(datagram.fragments(1, 96));
            packets.push(Ip::icmp(
                from.ip(),
                to.ip(),
                TOO_BIG,
                1280,
                &Ip::udp(to, from, &[]).bytes(),
            ));
            packets.extend([
                datagram,
                Ip::udp(from, to, &[]),
                Ip::icmp(from.ip(), to.ip(), ECHO, 0, &[]),
            ]);
        }
    }
    packets.iter().map(|packet| packet.frame([0, 0, 0, 0, 0, 2], [0, 0, 0, 0, 0, 1], 0)).collect()
});

/// A backend that allows everyone, and claims flows by their port.
struct Anyone;

impl agent::Host<Buffer<'_>> for Anyone {
    fn lists(&self, _: agent::List, _: Address) -> bool {
        true
    }

    fn claim(&self, _: &mut Buffer, tuple: &Tuple, _: Option<(usize, usize)>) -> agent::Claim {
        use agent::Claim::*;
        [None, Closed, Open][usize::from(tuple.source_port) % 3]
    }
}

/// Runs `handle` on `frame`, and returns the verdict and what the frame became.
fn run(frame: &[u8], handle: impl FnOnce(&mut Buffer) -> Verdict) -> (Verdict, Vec<u8>) {
    let mut memory = [&[0; HEADROOM], frame].concat();
    let mut buffer = Buffer::new(&mut memory, HEADROOM);
    (handle(&mut buffer), buffer.as_bytes().into())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (tables, mut rest, mut last) = (tables(), input, Vec::new());
    while let [len, template, wait, more @ ..] = rest {
        let (noise, after) = more.split_at(more.len().min(usize::from(*len)));
        rest = after;
        tables.now.set(tables.now.get() + u32::from(wait % 64));
        // Past the templates comes what was last sent, which may be a tunnel packet.
        let mut frame = TEMPLATES.get(usize::from(*template)).unwrap_or(&last).clone();
        frame.resize(if *wait >= 192 { noise.len() } else { frame.len().max(noise.len()) }, 0);
        frame.iter_mut().zip(noise).for_each(|(byte, noise)| *byte ^= noise);

        run(&frame, |buffer| probe::send(buffer, &tables));
        let mut wrapped = frame.clone();
        let pass_on = |_| {
            let verdict;
            (verdict, wrapped) =
                run(&wrapped, |buffer| agent::receive(buffer, &Anyone, &mut { Scratch::EMPTY }));
            verdict == Verdict::Forward
        };
        assert!(!(0..chain::MAX_LEN * 5).all(pass_on), "a chain must end");
        let (verdict, sent) = run(&frame, |buffer| balance(buffer, &tables));
        let may_answer_a_check =
            sent.len() == frame.len() && frame.windows(3).any(|w| w[..] == [0, 80, 0]);
        assert!(verdict != Verdict::Pass || sent == frame || may_answer_a_check);
        last = sent;
    }
});
