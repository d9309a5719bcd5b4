//! The kit must be able to fail, or the tests built on it show nothing.

use maglev_testkit::{
    Backend, Host, Load, LoadShape, Nginx, PATIENCE, greeting, udp_identity, uninterrupted,
};
use std::{net::UdpSocket, thread};

#[test]
fn load_tells_a_steady_backend_from_one_that_goes_away() {
    let backend = Backend::local("a");
    let shape = LoadShape { connections: 10, ..LoadShape::default() };
    let report = Load::start(&Host::local(), backend.address, shape).finish();
    report.assert_clean();
    assert_eq!(report.held["a"], 10);

    let load = Load::start(&Host::local(), backend.address, shape);
    drop(backend);
    load.wait_for_progress();
    let report = load.finish();
    assert!(report.broken.len() >= 10 && !report.failed_connects.is_empty(), "{report:?}");
}

#[test]
#[ignore = "needs root and nginx"]
fn hosts_reach_each_other_through_a_bridge() {
    let [switch, client, server] = [(); 3].map(|()| Host::namespace());
    switch.bridge("br0");
    for (host, port, address) in [(&client, "p1", "10.0.0.1/24"), (&server, "p2", "10.0.0.2/24")] {
        switch.plug("br0", port, host, "eth0");
        host.address("eth0", address);
    }
    let [echo, web] = ["10.0.0.2:7", "10.0.0.2:80"].map(|address| address.parse().unwrap());
    let _servers = (Backend::start(&server, "a", &[echo]), Nginx::http(&server, "web", &[web]));

    let stream = client.connect(echo).unwrap();
    assert_eq!(greeting(&stream).unwrap().client, stream.local_addr().unwrap());
    assert_eq!(udp_identity(&client.udp(echo)).unwrap().name, "a");
    assert_eq!(client.get(web, "/").unwrap(), (200, "web 10.0.0.1\n".to_owned()));
    Load::start(&client, echo, LoadShape::default()).finish().assert_clean();
}

/// The kernel finishes links and IPv6 addresses in the background, under a lock that all
/// namespaces share.
#[test]
#[ignore = "needs root"]
fn a_new_address_works_at_once_while_other_namespaces_come_and_go() {
    let try_addresses = || {
        for _ in 0..10 {
            let [host, peer] = [(); 2].map(|()| Host::namespace());
            host.veth("eth0", &peer, "eth0");
            for (n, device) in (1..10).zip(["eth0", "lo"].into_iter().cycle()) {
                let ip = format!("fd00::{n}");
                host.address(device, &ip);
                let socket = host.run(|| UdpSocket::bind((&*ip, 7))).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                socket.send_to(b"x", (&*ip, 7)).unwrap();
                assert_eq!(uninterrupted(|| socket.recv(&mut [0; 2])).unwrap(), 1);
            }
        }
    };
    thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(try_addresses))));
}
