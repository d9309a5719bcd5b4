//! One table of frames and what must become of them, natively, at XDP and at TC.

use crate::bench::*;
use maglev_testkit::{
    lab::Family::{self, V4, V6},
    packets::*,
};
use std::net::SocketAddr;

/// What a frame must become, given what came out, from which only free choices may be read.
type Expect = Box<dyn Fn(&[u8]) -> Fate>;

pub struct Fixture {
    about: String,
    pub frame: Vec<u8>,
    expect: Expect,
}

/// A service for each mode, transport and pair of families, told apart by port.
const MODES: [(&str, bool); 8] = [
    ("l2", false),
    ("ipip", false),
    ("ipip", true),
    ("gre", false),
    ("gre", true),
    ("gue", false),
    ("gue", true),
    ("nat", false),
];
const TAGGED: u16 = 20;
const EMPTY: u16 = 21;

fn at(family: Family, port: u16) -> SocketAddr {
    (family.service().ip(), port).into()
}

fn other(family: Family, mixed: bool) -> Family {
    if mixed == (family == V4) { V6 } else { V4 }
}

pub fn services() -> String {
    let mut text = String::new();
    for (family, protocol) in [(V4, "tcp"), (V4, "udp"), (V6, "tcp"), (V6, "udp")] {
        let keys = |forward| format!("forward = \"{forward}\"\nprotocol = \"{protocol}\"");
        for (port, (forward, mixed)) in (1..).zip(MODES) {
            let backend =
                (other(family, mixed).backend(0).ip(), if forward == "nat" { 80 } else { port });
            text += &service(at(family, port), [backend.into()], &keys(forward));
        }
        text +=
            &service(at(family, TAGGED), [(family.backend(9).ip(), TAGGED).into()], &keys("l2"));
        let drained = format!("[{{ address = \"{}\", weight = 0 }}]", family.backend(0).ip());
        text += &service(at(family, EMPTY), [], &keys("l2")).replace("[]", &drained);
        let all_ports = SocketAddr::new(family.balancer(50), 1);
        text += &service(all_ports, [SocketAddr::new(family.backend(0).ip(), 1)], &keys("l2"))
            .replace(":1\"]", "\"]")
            .replace(":1\"", ":*\"");
    }
    text
}

fn onward(packet: &Ip) -> Fate {
    Fate::Sent(packet.frame(NEXT_HOP, BALANCER, 0))
}

fn back(packet: &Ip) -> Fate {
    Fate::Sent(packet.frame(ROUTER, BALANCER, 0))
}

/// `inner` as `forward` must send it. The flow label, id and source port are the sender's choice.
fn wrapped(forward: &str, outer: Family, inner: &Ip, seen: &[u8]) -> Fate {
    if forward == "l2" {
        return onward(inner);
    }
    let seen = Ip::read(seen);
    let (kind, number) = if inner.from.is_ipv4() { ([0x08, 0], 4) } else { ([0x86, 0xdd], 41) };
    let (from, to) = (outer.balancer(0), outer.backend(0).ip());
    let mut packet = match forward {
        "ipip" => Ip::new(from, to, number, inner.bytes()),
        "gre" => Ip::new(from, to, 47, [&[0, 0], &kind, &inner.bytes()[..]].concat()),
        _ => {
            assert!(seen.source().port() >= 0xc000);
            let gue = [&[0, number, 0, 0], &inner.bytes()[..]].concat();
            let mut packet = Ip::udp((from, seen.source().port()).into(), (to, 6080).into(), &gue);
            packet.payload[6..8].fill(0);
            packet
        }
    };
    packet.class = inner.class;
    packet.dont_fragment = inner.dont_fragment || inner.fragment.is_some() || inner.from.is_ipv6();
    if outer == V6 || !packet.dont_fragment {
        packet.label = seen.label;
    }
    onward(&packet)
}

/// The ICMP error about `packet`. The quoted transport checksum is the sender's choice.
fn error(packet: &Ip, kinds: [[u8; 2]; 2], detail: u32, seen: &[u8]) -> Fate {
    let bytes = packet.bytes();
    let header = bytes.len() - packet.payload.len();
    let mut quoted = bytes[..if bytes.len() > 128 { 128 } else { header + 8 }].to_vec();
    let checksum = header + if packet.protocol == 6 { 16 } else { 6 };
    quoted[checksum..][..2].copy_from_slice(&Ip::read(seen).payload[8 + checksum..][..2]);
    back(&Ip::icmp(packet.to, packet.from, kinds, detail, &quoted))
}

struct Table(Vec<Fixture>, Family);

impl Table {
    fn frame(&mut self, about: &str, frame: Vec<u8>, expect: impl Fn(&[u8]) -> Fate + 'static) {
        self.0.push(Fixture {
            about: format!("{:?}: {about}", self.1),
            frame,
            expect: Box::new(expect),
        });
    }

    fn add(&mut self, about: &str, packet: Ip, expect: impl Fn(&Ip, &[u8]) -> Fate + 'static) {
        self.frame(about, packet.frame(BALANCER, ROUTER, 0), move |seen| expect(&packet, seen));
    }

    fn untouched(&mut self, about: &str, frame: Vec<u8>) {
        self.frame(about, frame.clone(), move |_| Fate::Passed(frame.clone()));
    }
}

pub fn all() -> Vec<Fixture> {
    let table = |family| {
        let mut table = Table(Vec::new(), family);
        for (port, (forward, mixed)) in (1..).zip(MODES).filter(|(_, mode)| mode.0 != "nat") {
            direct(&mut table, at(family, port), forward, other(family, mixed));
        }
        nat(&mut table, at(family, MODES.len() as u16));
        answers(&mut table);
        not_ours(&mut table);
        table.0
    };
    Family::BOTH.into_iter().flat_map(table).collect()
}

fn direct(table: &mut Table, to: SocketAddr, forward: &'static str, outer: Family) {
    let (family, from) = (table.1, client(table.1, 40000));
    let tcp = |flags, len| Ip::tcp(from, to, &Segment::new(flags, 1000, 2000).with_data(len));
    let udp = |len| Ip::udp(from, to, &maglev_testkit::pattern(2, len));
    let overhead = match forward {
        "l2" => 0,
        _ => {
            (if outer == V4 { 20 } else { 40 })
                + [("ipip", 0), ("gre", 4), ("gue", 12)].iter().find(|m| m.0 == forward).unwrap().1
        }
    };
    let fits = 1500 - overhead - tcp(ACK, 0).bytes().len();
    let quoted = Ip::tcp(to, from, &Segment::new(ACK, 1, 1).with_data(100)).bytes();
    let mut carried = vec![
        ("a SYN", tcp(SYN, 0)),
        ("its ACK", tcp(ACK, 0)),
        ("data", tcp(ACK, 101)),
        ("a packet that just fits", tcp(ACK, fits)),
        ("DSCP and ECN", Ip { class: 0xb9, ..tcp(ACK, 1) }),
        ("options", Ip { options: true, ..tcp(ACK, 1) }),
        ("a packet that may be fragmented", Ip { dont_fragment: false, label: 77, ..tcp(ACK, 1) }),
        ("a router's too-big", Ip::icmp(family.balancer(60), to.ip(), TOO_BIG, 1300, &quoted)),
        ("a FIN", tcp(FIN | ACK, 0)),
        ("a reset", tcp(RST, 0)),
        ("an empty datagram", udp(0)),
        ("a datagram", udp(33)),
    ];
    let fragments = Ip { options: true, ..udp(2500) }.fragments(to.port().into(), 1000);
    carried.extend(fragments.into_iter().map(|fragment| ("a fragment", fragment)));
    for (what, packet) in carried {
        let about = format!("{forward} over {outer:?} carries {what}");
        table.add(&about, packet, move |packet, seen| wrapped(forward, outer, packet, seen));
    }
    let about = format!("{forward} over {outer:?} says what would fit");
    table.add(&about, tcp(ACK, fits + 1), move |packet, seen| {
        error(packet, TOO_BIG, 1500 - overhead as u32, seen)
    });
    if family == V4 {
        let packet = Ip { dont_fragment: false, ..tcp(ACK, fits + 1) };
        table.add(&format!("{forward} cannot fragment"), packet, |_, _| Fate::Dropped);
    }
}

fn nat(table: &mut Table, to: SocketAddr) {
    let (family, from) = (table.1, client(table.1, 40000));
    // The first port that NAT gives out.
    let (source, backend) = (SocketAddr::new(family.balancer(0), 1024), family.backend(0));
    let mut both_ways =
        |about: &str, build: &dyn Fn(SocketAddr, SocketAddr) -> Ip, inward: bool| {
            let (packet, expected) = match inward {
                true => (build(from, to), onward(&build(source, backend))),
                false => (build(backend, source), back(&build(to, from))),
            };
            let frame = packet.frame(BALANCER, if inward { ROUTER } else { NEXT_HOP }, 0);
            table.frame(&format!("nat translates {about}"), frame, move |_| expected.clone());
        };
    let tcp = |segment: Segment| move |from, to| Ip::tcp(from, to, &segment);
    both_ways("a SYN", &tcp(Segment::new(SYN, 99, 0).with_timestamp(5)), true);
    both_ways("its answer", &tcp(Segment::new(SYN | ACK, 499, 100)), false);
    for inward in [true, false] {
        let data =
            tcp(if inward { Segment::new(ACK, 100, 500) } else { Segment::new(ACK, 500, 100) }
                .with_data(101));
        both_ways("data", &data, inward);
        both_ways("data after options", &|from, to| Ip { options: true, ..data(from, to) }, inward);
        both_ways("a datagram", &|from, to| Ip::udp(from, to, b"hello"), inward);
        for quoted in [28 + 20 * usize::from(family == V6), 100] {
            let about = |from: SocketAddr, to: SocketAddr| {
                Ip::icmp(from.ip(), to.ip(), TOO_BIG, 1300, &data(to, from).bytes()[..quoted])
            };
            both_ways("an error, with what it quotes", &about, inward);
        }
        let unreachable = |from: SocketAddr, to: SocketAddr| {
            Ip::icmp(from.ip(), to.ip(), PORT_UNREACHABLE, 0, &Ip::udp(to, from, b"hello").bytes())
        };
        both_ways("an error about a datagram", &unreachable, inward);
    }
    // Data that makes the translated checksum come to zero, which is sent as all ones.
    let cancelling = Ip::udp(source, backend, &[0, 0]).payload[6..8].to_vec();
    assert_eq!(Ip::udp(source, backend, &cancelling).payload[6..8], [0xff, 0xff]);
    both_ways("a checksum that comes to zero", &|from, to| Ip::udp(from, to, &cancelling), true);
    let unchecked = |from, to| {
        let mut packet = Ip::udp(from, to, b"no checksum");
        packet.payload[6..8].fill(0);
        packet
    };
    both_ways("a datagram with no checksum", &unchecked, true);

    for (from, to, source, backend, inward) in
        [(from, to, source, backend, true), (backend, source, to, from, false)]
    {
        let datagram = |from, to| Ip::udp(from, to, &maglev_testkit::pattern(3, 2500));
        for (n, fragment) in datagram(from, to).fragments(5, 1000).into_iter().enumerate() {
            let frame = fragment.frame(BALANCER, if inward { ROUTER } else { NEXT_HOP }, 0);
            table.frame("nat translates a fragment", frame, move |seen| {
                let id = if family == V4 {
                    Ip::read(seen).label
                } else {
                    u32::from_be_bytes(seen[58..62].try_into().unwrap())
                };
                let expected = &datagram(source, backend).fragments(id, 1000)[n];
                if inward { onward(expected) } else { back(expected) }
            });
        }
    }
    let stranger = Ip::tcp(client(family, 40001), to, &Segment::new(ACK, 7, 8));
    table.add("nat resets an unknown flow", stranger, move |_, _| {
        back(&Ip::tcp(to, client(family, 40001), &Segment::new(RST, 8, 0)))
    });
    let big = Ip::udp(from, to, &[0; 1500]);
    table.add("nat says what would fit", big, |packet, seen| error(packet, TOO_BIG, 1500, seen));
}

fn answers(table: &mut Table) {
    let (family, from) = (table.1, client(table.1, 40000));
    let (empty, address) = (at(family, EMPTY), family.service().ip());
    let syn = Ip::tcp(from, empty, &Segment::new(SYN, 41, 0).with_timestamp(1).with_data(3));
    table.add("a SYN with no backend is reset", syn, move |_, _| {
        back(&Ip::tcp(empty, from, &Segment::new(RST | ACK, 0, 45)))
    });
    table.add("a reset is not answered", Ip::tcp(from, empty, &Segment::new(RST, 1, 0)), |_, _| {
        Fate::Dropped
    });
    let group = if family == V4 { "224.0.0.1:9" } else { "[ff02::1]:9" };
    table.add("a group is not answered", Ip::udp(group.parse().unwrap(), empty, b"x"), |_, _| {
        Fate::Dropped
    });
    table.add(
        "a datagram with no backend is refused",
        Ip::udp(from, empty, b"x"),
        |packet, seen| error(packet, PORT_UNREACHABLE, 0, seen),
    );
    table.add(
        "a ping is answered",
        Ip::icmp(from.ip(), address, ECHO, 0x0001_0002, b"abc"),
        move |_, _| back(&Ip::icmp(address, from.ip(), ECHO_REPLY, 0x0001_0002, b"abc")),
    );
    let any_port = Ip::udp(from, (family.balancer(50), 54321).into(), b"x");
    table.add("a service on all ports takes any", any_port, |packet, _| onward(packet));

    let plain = Ip::udp(from, at(family, 1), b"x");
    table.frame("a tag comes off", plain.frame(BALANCER, ROUTER, 5), {
        let plain = plain.clone();
        move |_| onward(&plain)
    });
    let tagged = Ip::udp(from, at(family, TAGGED), b"x");
    let expected = Fate::Sent(tagged.frame(NEXT_HOP, BALANCER, VLAN));
    table.frame("a tag is changed", tagged.frame(BALANCER, ROUTER, 5), move |_| expected.clone());
    let ping = Ip::icmp(from.ip(), address, ECHO, 0, b"").frame(BALANCER, ROUTER, 5);
    let pong =
        Fate::Sent(Ip::icmp(address, from.ip(), ECHO_REPLY, 0, b"").frame(ROUTER, BALANCER, 5));
    table.frame("an answer keeps its tag", ping, move |_| pong.clone());
}

fn not_ours(table: &mut Table) {
    let (family, from) = (table.1, client(table.1, 40000));
    let frame = |packet: Ip| packet.frame(BALANCER, ROUTER, 0);
    let (served, host) = (at(family, 1), SocketAddr::new(family.balancer(0), 1));
    let syn = |to| Ip::tcp(from, to, &Segment::new(SYN, 1, 0));
    table.untouched("another port", frame(syn(at(family, 22))));
    table.untouched("another address", frame(syn(host)));
    table.untouched("another address, with a tag", syn(host).frame(BALANCER, ROUTER, 5));
    table.untouched("another protocol", frame(Ip { protocol: 132, ..syn(served) }));
    table.untouched("a ping for the host", frame(Ip::icmp(from.ip(), host.ip(), ECHO, 0, b"")));
    let about_host = Ip::udp(host, from, b"x").bytes();
    table.untouched(
        "an error for the host",
        frame(Ip::icmp(from.ip(), host.ip(), TOO_BIG, 1300, &about_host)),
    );
    let about_service = Ip::udp(served, from, b"x").bytes();
    table.untouched(
        "an error sent to one address about another",
        frame(Ip::icmp(from.ip(), host.ip(), TOO_BIG, 1300, &about_service)),
    );
    for fragment in Ip::udp(from, host, &[1; 200]).fragments(900, 104) {
        table.untouched("a fragment for the host", frame(fragment));
    }
    table.untouched(
        "a fragment before its first",
        frame(Ip::udp(from, served, &[1; 200]).fragments(901, 104).remove(1)),
    );
    table.untouched(
        "half a TCP header",
        frame(Ip { payload: syn(served).payload[..12].into(), ..syn(served) }),
    );
    let whole = frame(Ip::udp(from, served, &[1; 50]));
    table.untouched("a packet cut short", whole[..whole.len() - 1].into());
    table.untouched("ARP", [&BALANCER[..], &ROUTER, &[8, 6], &[0; 46]].concat());
}

/// At TC a tag lies beside the bytes, where a test run neither puts it nor shows it.
pub fn suits(place: Place, frame: &[u8]) -> bool {
    place == Place::Native || frame.get(12..14) != Some(&[0x81, 0])
}

fn check(place: Place) {
    let mut bench = Bench::new(place, 65536, &services());
    for Fixture { about, frame, expect } in all().into_iter().filter(|f| suits(place, &f.frame)) {
        let fate = bench.run(&frame).expect(&about);
        let seen = match &fate {
            Fate::Passed(seen) | Fate::Sent(seen) => seen,
            Fate::Dropped => &frame,
        };
        let expected = expect(seen);
        assert!(fate == expected, "{about}:\n     got {fate:02x?}\nexpected {expected:02x?}");
    }
    // TC knows whom a frame is for. XDP can only tell that it is already on its way.
    let flooded = Ip::udp(client(V4, 1), at(V4, 1), b"x").frame(NEXT_HOP, ROUTER, 0);
    let fate = if place == Place::Tc { Fate::Passed(flooded.clone()) } else { Fate::Dropped };
    assert_eq!(bench.run(&flooded), Some(fate));
    let drops = bench.path.traffic().drops;
    assert_eq!(drops["fragment_out_of_order"], 2);
    assert_eq!((drops["too_big"], drops["cannot_fragment"], drops["no_backend"]), (16, 7, 8));
}

#[test]
fn every_fixture_holds_natively() {
    check(Place::Native);
}

#[test]
#[ignore = "needs root"]
fn every_fixture_holds_at_xdp() {
    check(Place::Xdp);
}

#[test]
#[ignore = "needs root"]
fn every_fixture_holds_at_tc() {
    check(Place::Tc);
}

#[test]
#[ignore = "needs root"]
fn xdp_forwards_what_it_is_sure_of_and_leaves_the_rest_to_tc() {
    let to = |port, n, forward| {
        service(
            at(V4, port),
            [(V4.backend(n).ip(), port).into()],
            &format!("forward = '{forward}'"),
        )
    };
    let services = [to(1, 0, "ipip"), to(2, 8, "ipip"), to(3, 9, "ipip"), to(4, 0, "nat")];
    let mut bench = Bench::new(Place::Xdp, 65536, &services.concat());
    let tcp = |port, flags, len| {
        Ip::tcp(client(V4, 1), at(V4, port), &Segment::new(flags, 1, 1).with_data(len))
    };
    for (about, packet, tag, is_sure) in [
        ("a SYN", tcp(1, SYN, 0), 0, true),
        ("a new flow", tcp(1, ACK, 0), 0, true),
        ("a known flow", tcp(1, ACK, 9), 0, true),
        ("a tagged frame", tcp(1, ACK, 9), 5, false),
        ("a packet that needs an answer", tcp(1, ACK, 1460), 0, false),
        ("an exit by another interface", tcp(2, SYN, 0), 0, false),
        ("an exit by a VLAN", tcp(3, SYN, 0), 0, false),
        ("a new NAT flow, whose tag the card may have stripped", tcp(4, SYN, 0), 0, false),
        ("a known NAT flow", tcp(4, ACK, 0), 0, true),
    ] {
        let frame = packet.frame(BALANCER, ROUTER, tag);
        let fate = bench.run_program(maglev_lb::kernel::programs::XDP, &frame).unwrap();
        assert!(matches!(fate, Fate::Sent(_)) == is_sure, "{about}");
        if !is_sure {
            assert_eq!(fate, Fate::Passed(frame), "{about}");
            assert!(matches!(bench.send(&packet), Fate::Sent(_)), "{about}");
        }
    }
    assert_eq!(bench.path.traffic().services[0].total.packets_in, 4);
}
