//! What status reads from the maps: each service's drops, and the live flows.

use crate::{bench::*, direct, nat};
use maglev_packet::state::{Arrays, Map, in_use};
use maglev_testkit::{lab::Family::V4, packets::*};
use std::net::SocketAddr;

fn on_port(port: u16, keys: &str) -> String {
    service(SocketAddr::new(V4.service().ip(), port), [(V4.backend(0).ip(), port).into()], keys)
}

fn packet(port: u16, flags: u8, len: usize) -> Ip {
    Ip::tcp(
        client(V4, 1),
        (V4.service().ip(), port).into(),
        &Segment::new(flags, 1, 1).with_data(len),
    )
}

everywhere!(drops_are_counted_for_their_service_and_in_the_total);
fn drops_are_counted_for_their_service_and_in_the_total(place: Place) {
    let closed = "allow = '192.0.2.0/24'\nforward = ";
    let services = [
        on_port(1, "forward = 'ipip'"),
        on_port(2, &format!("{closed}'ipip'")),
        on_port(3, &format!("{closed}'nat'")),
        on_port(4, "forward = 'nat'"),
    ];
    let mut bench = Bench::new(place, 1024, &services.concat());
    for (service, reason, packet) in [
        (0, "too_big", packet(1, ACK, 1460)),
        (1, "not_allowed", packet(2, SYN, 0)),
        (2, "not_allowed", packet(3, SYN, 0)),
        (3, "unknown_flow", packet(4, ACK, 0)),
    ] {
        (0..=service).for_each(|_| drop(bench.send(&packet)));
        assert_eq!(bench.service_drops(service, reason), service as u64 + 1, "{reason}");
    }
    assert_eq!(bench.drops("not_allowed"), 5);
    assert_eq!(bench.service_drops(0, "not_allowed"), 0);

    // The counts stay with their services, and a new service does not inherit a removed one's.
    bench.path.restart();
    bench.reload(&services[2..].concat());
    bench.reload(&[on_port(5, "forward = 'l2'"), services[2].clone()].concat());
    assert!(bench.path.traffic().services[0].drops.is_empty());
    assert_eq!((bench.service_drops(1, "not_allowed"), bench.drops("not_allowed")), (3, 5));
}

#[test]
fn a_dropped_reply_is_counted_for_its_service() {
    let mut bench = nat::bench(Place::Native, "");
    let flow = nat::Connection::open(&mut bench, nat::stranger(0), 0);
    bench.path.maps.root().unwrap().set_pauses_at(Some(1));
    let reply = Ip::tcp(flow.backend, flow.source, &flow.segment(ACK, 1, 1));
    assert_eq!(bench.send(&reply), Fate::Dropped);
    assert_eq!(bench.service_drops(0, "stopped"), 1);
}

#[test]
fn counting_flows_reads_only_the_rows_in_use() {
    for (table, services) in
        [(Map::Flows, direct::pool([0], "")), (Map::Sessions, nat::pool([0], ""))]
    {
        let mut bench = Bench::new(Place::Native, 1 << 20, &services);
        let marked = |bench: &Bench| in_use::marked_rows(&*bench.path.maps, table);
        for port in 1..=100 {
            for flags in [SYN, ACK] {
                bench.pass(&Ip::tcp(client(V4, port), V4.service(), &Segment::new(flags, 1, 1)));
            }
        }
        assert_eq!(bench.live_flows(), 100);
        assert!((90..=100).contains(&marked(&bench)));
        bench.wait(2 * 3600);
        // The first count clears the expired entries, and the second their marks.
        assert_eq!((bench.live_flows(), bench.live_flows(), marked(&bench)), (0, 0, 0));
    }
}
