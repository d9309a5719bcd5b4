//! What agents do with chains that no balancer wrote.

use crate::site::Site;
use maglev_testkit::{
    Host,
    lab::Family,
    packets::{ACK, Ip, Segment},
    wait_until,
};
use std::net::{IpAddr, UdpSocket};

const GUE_PORT: u16 = 6080;

/// Sends backend 0 an ACK of no connection. `head` is the chain's count, tried and fallback.
fn send(from: &Host, family: Family, head: [u8; 3], chain: &[IpAddr]) {
    let octets = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let private: Vec<_> =
        head.into_iter().chain([0]).chain(chain.iter().flat_map(octets)).collect();
    let fixed = [private.len() as u8 / 4, if family == Family::V4 { 4 } else { 41 }, 0, 0];
    let inner = Ip::tcp((family.client(), 5000).into(), family.service(), &Segment::new(ACK, 1, 1));
    let socket = from.udp((family.backend(0).ip(), GUE_PORT).into());
    socket.send(&[&fixed[..], &private, &inner.bytes()].concat()).unwrap();
}

#[test]
#[ignore = "needs root and outside programs"]
fn every_chain_ends_inside_the_allowed_networks_with_one_reset() {
    let site = Site::new(1, 2);
    let outsider = site.lab.client.run(|| UdpSocket::bind(("::", GUE_PORT))).unwrap();
    outsider.set_nonblocking(true).unwrap();
    let mut expected = vec![0, 0];
    for family in Family::BOTH {
        let ([a, b], outside) = ([0, 1].map(|n| family.backend(n).ip()), family.client());
        let cases: [(_, &[_], usize); 9] = [
            ([1, 0, 0], &[b], 1),
            ([7, 0, 0], &[b, a, b, a, b, a, b], 1),
            ([2, 0, 2], &[b, a], 1),
            ([1, 1, 1], &[b], 1),
            ([1, 0, 0], &[outside], 0),
            ([2, 0, 0], &[b, outside], 1),
            ([1, 1, 1], &[outside], 0),
            ([200, 0, 0], &[b], 0),
            ([1, 200, 200], &[b], 0),
        ];
        for (head, chain, last) in cases {
            send(&site.lab.balancers[0], family, head, chain);
            expected[last] += 1;
            wait_until("it is reset", || {
                site.resets().iter().sum::<u64>() >= expected.iter().sum()
            });
            assert_eq!(site.resets(), expected, "{head:?} {chain:?}");
        }
    }
    wait_until("the agent says why", || site.agents[0].output().contains("not passed on to"));
    assert!(outsider.recv(&mut [0]).is_err());
}

#[test]
#[ignore = "needs root and outside programs"]
fn a_tunnel_from_elsewhere_is_neither_unwrapped_nor_passed_on() {
    let site = Site::new(1, 2);
    for (family, counter) in Family::BOTH.into_iter().zip(["UdpNoPorts", "Udp6NoPorts"]) {
        send(&site.lab.client, family, [1, 0, 0], &[family.backend(1).ip()]);
        wait_until("the host has refused it", || site.lab.backends[0].counter(counter) == 1);
    }
    assert_eq!(site.resets(), [0, 0]);
}
