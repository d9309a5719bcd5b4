//! Direct-return services and flows on the bench.

use crate::bench::*;
use maglev_testkit::{lab::Family::V4, packets::*};
use std::{net::SocketAddr, ops::Range};

pub const PORTS: Range<u16> = 10_000..10_300;

pub fn pool(backends: impl IntoIterator<Item = usize>, keys: &str) -> String {
    let backends = backends.into_iter().map(|n| V4.backend(n));
    service(V4.service(), backends, &format!("forward = \"ipip\"\n{keys}"))
}

pub fn bench(place: Place, backends: impl IntoIterator<Item = usize>, keys: &str) -> Bench {
    Bench::new(place, 1024, &pool(backends, keys))
}

impl Bench {
    /// The number of the backend that a packet reaches.
    #[track_caller]
    pub fn reaches(&mut self, packet: &Ip) -> usize {
        let to = self.pass(packet).to;
        (0..9).find(|&n| V4.backend(n).ip() == to).expect("it went to a backend")
    }

    #[track_caller]
    pub fn tcp(&mut self, port: u16, flags: u8, sequence: u32) -> usize {
        self.reaches(&Ip::tcp(client(V4, port), V4.service(), &Segment::new(flags, sequence, 1)))
    }

    #[track_caller]
    pub fn acknowledge(&mut self, port: u16, sequence: u32, acknowledged: u32) -> usize {
        let segment = Segment::new(ACK, sequence, acknowledged);
        self.reaches(&Ip::tcp(client(V4, port), V4.service(), &segment))
    }

    /// Where this packet goes from each of [`PORTS`].
    #[track_caller]
    pub fn each(&mut self, flags: u8, sequence: u32) -> Vec<usize> {
        PORTS.map(|port| self.tcp(port, flags, sequence)).collect()
    }

    #[track_caller]
    pub fn connect_each(&mut self, sequence: u32) -> Vec<usize> {
        let connect = |port| {
            let backend = self.tcp(port, SYN, sequence);
            assert_eq!(self.tcp(port, ACK, sequence + 1), backend, "the ACK left its SYN");
            backend
        };
        PORTS.map(connect).collect()
    }

    pub fn datagrams(&mut self) -> Vec<usize> {
        PORTS.map(|port| self.reaches(&Ip::udp(client(V4, port), V4.service(), b"x"))).collect()
    }

    /// Sends one packet from each of some other clients.
    pub fn flood(&mut self, flags: u8, clients: Range<u32>) {
        for n in clients {
            let from = SocketAddr::from(((0x0b00_0000 + n).to_be_bytes(), 5));
            self.reaches(&Ip::tcp(from, V4.service(), &Segment::new(flags, n, 1)));
        }
    }
}
