use crate::{MAGLEV, answer};
use maglev_testkit::{Backend, Balancer, Host, Nginx, free_address, greeting};
use socket2::{Domain, Socket, Type};
use std::{
    collections::HashSet,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

const WEIGHTS: [u32; 5] = [1, 2, 5, 1, 3];

/// Loopback addresses of every length as text.
fn clients() -> impl Iterator<Item = Ipv4Addr> {
    (1..=400u32).map(|n| Ipv4Addr::new(127, (n / 2) as u8, (n * 7) as u8, (n % 250 + 1) as u8))
}

/// The name of the backend that each client reaches.
fn reached_through(balancer: SocketAddr) -> Vec<String> {
    let reach = |client| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((client, 0)).into()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        socket.connect(&balancer.into()).unwrap();
        greeting(socket).unwrap().name
    };
    clients().map(reach).collect()
}

#[test]
#[ignore = "needs nginx with its stream module"]
fn nginx_and_maglev_send_the_same_clients_to_the_same_backends() {
    let addresses = WEIGHTS.map(|_| free_address());
    let _backends =
        addresses.map(|address| Backend::start(&Host::local(), &address.to_string(), &[address]));
    let pool = || addresses.iter().zip(WEIGHTS).enumerate();

    let [theirs, theirs_with_one_down, ours] = [(); 3].map(|()| free_address());
    let upstream = |listen: SocketAddr, down: Option<usize>| {
        let server = |(index, (address, weight))| {
            format!(
                "server {address} weight={weight} {};",
                if Some(index) == down { "down" } else { "" }
            )
        };
        let (name, servers) = (listen.port(), pool().map(server).collect::<String>());
        format!(
            "upstream u{name} {{ hash $remote_addr consistent; {servers} }}
            server {{ listen {listen}; proxy_pass u{name}; }}"
        )
    };
    let (whole, one_down) = (upstream(theirs, None), upstream(theirs_with_one_down, Some(1)));
    let _nginx = Nginx::start(&Host::local(), 1, &format!("stream {{ {whole} {one_down} }}"));

    // Names that sort the other way round must move nobody.
    let backend = |(index, (address, weight))| {
        format!(r#"{{ address = "{address}", weight = {weight}, name = "n{}" }},"#, 9 - index)
    };
    let backends: String = pool().map(backend).collect();
    let balancer = Balancer::start(
        MAGLEV,
        &format!(
            "[[service]]\nname = 'web'\nlisten = '{ours}'\nalgorithm = 'nginx'\nbackends = [{backends}]"
        ),
    );

    let expected = reached_through(theirs);
    assert_eq!(HashSet::<&String>::from_iter(&expected).len(), WEIGHTS.len());
    assert_eq!(reached_through(ours), expected);

    let arguments: String =
        pool().map(|(_, (address, weight))| format!(" --backend {address}={weight}")).collect();
    let keys: String = clients().map(|client| format!("{client}\n")).collect();
    let lines = answer(&format!("lookup --algorithm nginx{arguments}"), &keys);
    assert_eq!(
        lines.lines().map(|line| line.split_once('\t').unwrap().1).collect::<Vec<_>>(),
        expected
    );

    balancer.ask(&["backend", "drain", "web", "n8"]);
    assert_eq!(reached_through(ours), reached_through(theirs_with_one_down));
}
