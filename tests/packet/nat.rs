//! NAT services and flows on the bench.

use crate::bench::*;
use maglev_testkit::{lab::Family::V4, packets::*};
use std::net::{IpAddr, SocketAddr};

pub fn pool(backends: impl IntoIterator<Item = usize>, keys: &str) -> String {
    let backends = backends.into_iter().map(|n| V4.backend(n));
    service(V4.service(), backends, &format!("forward = \"nat\"\n{keys}"))
}

pub fn bench(place: Place, keys: &str) -> Bench {
    Bench::new(place, 65536, &pool([0], keys))
}

/// A bench whose host leaves NAT only the ports from 1024 to 1055.
pub fn cramped(place: Place, keys: &str) -> Bench {
    let bench = bench(place, keys);
    maglev_packet::state::Arrays::root(&*bench.path.maps).unwrap().set_host_ports(1056, u16::MAX);
    bench
}

pub fn stranger(n: u32) -> SocketAddr {
    ((0x0b00_0000 + n).to_be_bytes(), 40000).into()
}

/// A connection whose ends both started counting at `start`.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub client: SocketAddr,
    pub service: SocketAddr,
    pub source: SocketAddr,
    pub backend: SocketAddr,
    pub start: u32,
}

impl Connection {
    #[track_caller]
    pub fn begin(
        bench: &mut Bench,
        client: SocketAddr,
        service: SocketAddr,
        syn: &Segment,
    ) -> Self {
        let seen = bench.pass(&Ip::tcp(client, service, syn));
        Self {
            client,
            service,
            source: seen.source(),
            backend: (seen.to, 80).into(),
            start: syn.sequence,
        }
    }

    #[track_caller]
    pub fn open(bench: &mut Bench, client: SocketAddr, start: u32) -> Self {
        Self::begin(bench, client, V4.service(), &Segment::new(SYN, start, 0)).complete(bench)
    }

    #[track_caller]
    pub fn complete(self, bench: &mut Bench) -> Self {
        self.answer(bench, SYN | ACK, 0, 1);
        self.ask(bench, ACK, 1, 1);
        self
    }

    pub fn segment(&self, flags: u8, sent: u32, seen: u32) -> Segment {
        Segment::new(flags, self.start.wrapping_add(sent), self.start.wrapping_add(seen))
    }

    #[track_caller]
    pub fn ask(&self, bench: &mut Bench, flags: u8, sent: u32, seen: u32) {
        let segment = self.segment(flags, sent, seen).with_timestamp(1000);
        let seen = bench.pass(&Ip::tcp(self.client, self.service, &segment));
        assert_eq!(seen.bytes(), Ip::tcp(self.source, self.backend, &segment).bytes(), "{self:?}");
    }

    #[track_caller]
    pub fn answer(&self, bench: &mut Bench, flags: u8, sent: u32, seen: u32) {
        let segment = self.segment(flags, sent, seen);
        let seen = bench.pass(&Ip::tcp(self.backend, self.source, &segment));
        assert_eq!(seen.bytes(), Ip::tcp(self.service, self.client, &segment).bytes(), "{self:?}");
    }

    #[track_caller]
    pub fn works(&self, bench: &mut Bench) {
        self.ask(bench, ACK, 1, 1);
        self.answer(bench, ACK, 1, 1);
    }

    pub fn close_from_client(&self, bench: &mut Bench) {
        self.ask(bench, FIN | ACK, 1, 1);
        self.answer(bench, FIN | ACK, 1, 2);
        self.ask(bench, ACK, 2, 2);
    }

    pub fn close_from_backend(&self, bench: &mut Bench) {
        self.answer(bench, FIN | ACK, 1, 1);
        self.ask(bench, FIN | ACK, 1, 2);
        self.answer(bench, ACK, 2, 2);
    }
}

pub fn fill(bench: &mut Bench) -> Vec<Connection> {
    (0..32).map(|n| Connection::open(bench, stranger(n), n << 27)).collect()
}

pub fn syn_from(n: u32) -> Ip {
    Ip::tcp(stranger(n), V4.service(), &Segment::new(SYN, 5, 0))
}

/// Sends a datagram from a client, and returns the source that the backend sees, if it gets there.
pub fn query(bench: &mut Bench, n: u32) -> Option<SocketAddr> {
    match bench.send(&Ip::udp(stranger(n), V4.service(), b"?")) {
        Fate::Sent(frame) => Some(Ip::read(&frame).source()),
        _ => None,
    }
}

/// Sends a datagram from backend 0, and returns the client that gets it, if any does.
pub fn reply(bench: &mut Bench, to: SocketAddr) -> Option<IpAddr> {
    match bench.send(&Ip::udp(V4.backend(0), to, b"!")) {
        Fate::Sent(frame) => Some(Ip::read(&frame).to).filter(|&to| to != V4.backend(0).ip()),
        _ => None,
    }
}
