//! Backends by DNS name, against a name server of our own.

use super::*;
use hickory_resolver::proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record},
};
use maglev_testkit::{PATIENCE, free_address, free_port};
use std::{
    net::{IpAddr, UdpSocket},
    sync::{Arc, Mutex},
    thread,
};

#[derive(Clone)]
enum Behaviour {
    Answer(&'static [&'static str]),
    Fail(ResponseCode),
    Silence,
}

/// Gives every name the same records, with a TTL of one second.
struct NameServer {
    address: SocketAddr,
    behaviour: Arc<Mutex<Behaviour>>,
}

impl NameServer {
    fn start(behaviour: Behaviour) -> Self {
        let (address, behaviour) = (free_address(), Arc::new(Mutex::new(behaviour)));
        let (socket, shared) = (UdpSocket::bind(address).unwrap(), behaviour.clone());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        thread::spawn(move || {
            let mut bytes = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut bytes) {
                let query = Message::from_vec(&bytes[..length]).unwrap();
                if let Some(reply) = reply(query, &shared.lock().unwrap()) {
                    socket.send_to(&reply.to_vec().unwrap(), client).unwrap();
                }
            }
        });
        Self { address, behaviour }
    }

    fn set(&self, behaviour: Behaviour) {
        *self.behaviour.lock().unwrap() = behaviour;
    }

    fn config(&self, listen: SocketAddr, backend: &str) -> String {
        service("web", listen, &[format!("{backend:?}")], "")
            + &format!("[dns]\nservers = [\"{}\"]\n", self.address)
    }
}

fn reply(query: Message, behaviour: &Behaviour) -> Option<Message> {
    let question = query.queries[0].clone();
    let mut reply = query.into_response();
    match behaviour {
        Behaviour::Answer(addresses) => {
            let records = addresses.iter().map(|ip| RData::from(ip.parse::<IpAddr>().unwrap()));
            let records = records.filter(|data| data.record_type() == question.query_type());
            reply.add_answers(
                records.map(|data| Record::from_rdata(question.name().clone(), 1, data)),
            );
        }
        Behaviour::Fail(code) => reply.metadata.response_code = *code,
        Behaviour::Silence => return None,
    }
    Some(reply)
}

fn addresses(balancer: &Balancer) -> String {
    let backends =
        first_service(balancer).backends.into_iter().filter(|b| b.state != State::Removed);
    backends.map(|backend| backend.address.ip().to_string()).collect::<Vec<_>>().join(" ")
}

fn backends_on(port: u16, ips: [&str; 2]) -> [Backend; 2] {
    let start = |ip: &str| {
        Backend::start(&Host::local(), ip, &[SocketAddr::new(ip.parse().unwrap(), port)])
    };
    ips.map(start)
}

#[test]
fn backends_follow_a_names_records_of_both_families() {
    let (listen, port) = (free_address(), free_port());
    let _backends = backends_on(port, ["127.0.0.2", "127.0.0.3"]);
    let server = NameServer::start(Behaviour::Answer(&["127.0.0.2", "::1"]));
    let balancer = Balancer::start(MAGLEV, &server.config(listen, &format!("db.test:{port}")));
    assert_eq!(addresses(&balancer), "127.0.0.2 ::1");
    let held = connect_to(listen, "127.0.0.2");
    server.set(Behaviour::Answer(&["127.0.0.3"]));
    wait_until("the new record is used", || addresses(&balancer) == "127.0.0.3");
    assert_eq!(answering(listen), "127.0.0.3");
    assert!(echoes(&held));
}

#[test]
fn the_last_good_set_outlives_every_kind_of_dns_failure() {
    let port = free_port();
    let _backends = backends_on(port, ["127.0.0.2", "127.0.0.3"]);
    let survive = |trouble: Behaviour| {
        let (server, listen) =
            (NameServer::start(Behaviour::Answer(&["127.0.0.2", "127.0.0.3"])), free_address());
        let balancer = Balancer::start(MAGLEV, &server.config(listen, &format!("db.test:{port}")));
        let generation = client(&balancer).status(None).unwrap().generation;
        server.set(trouble);
        wait_until("status warns", || !first_service(&balancer).warnings.is_empty());
        assert_eq!(answering(listen), "127.0.0.2 127.0.0.3");
        server.set(Behaviour::Answer(&["127.0.0.3", "127.0.0.2"]));
        wait_until("the warning clears", || first_service(&balancer).warnings.is_empty());
        assert_eq!(client(&balancer).status(None).unwrap().generation, generation);
    };
    let codes = [ResponseCode::ServFail, ResponseCode::NXDomain, ResponseCode::Refused];
    let troubles =
        codes.map(Behaviour::Fail).into_iter().chain([Behaviour::Silence, Behaviour::Answer(&[])]);
    thread::scope(|scope| troubles.for_each(|trouble| drop(scope.spawn(move || survive(trouble)))));
}

#[test]
fn a_mistyped_name_fails_check_and_cannot_empty_a_running_service() {
    let (a, listen) = (Backend::local("a"), free_address());
    let server = NameServer::start(Behaviour::Fail(ResponseCode::NXDomain));
    let balancer = Balancer::start(MAGLEV, &server.config(listen, &a.address.to_string()));
    balancer.write_config(&server.config(listen, "typo.test:80"));
    let file = balancer.folder().join("maglev.toml");
    let cause = "cannot resolve typo.test: no such name";
    assert_has(&refusal(Command::new(MAGLEV).args(["check", "-c"]).arg(file)), cause);
    assert_has(&refusal(&mut balancer.command(&["reload"])), cause);
    assert_eq!(answering(listen), "a");
}
