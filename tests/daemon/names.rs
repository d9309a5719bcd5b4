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
    /// Each name's one address. No other name exists.
    Zone(&'static [(&'static str, &'static str)]),
    /// Ignores this many queries, and then answers.
    Late(u32, &'static [&'static str]),
    Fail(ResponseCode),
    Silence,
}

/// Its records have a TTL of one second.
struct NameServer {
    address: SocketAddr,
    behaviour: Arc<Mutex<Behaviour>>,
}

impl NameServer {
    fn start(behaviour: Behaviour) -> Self {
        Self::start_at(&Host::local(), free_address(), behaviour)
    }

    fn start_at(host: &Host, address: SocketAddr, behaviour: Behaviour) -> Self {
        let behaviour = Arc::new(Mutex::new(behaviour));
        let (socket, shared) = (host.run(|| UdpSocket::bind(address)).unwrap(), behaviour.clone());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        thread::spawn(move || {
            let mut bytes = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut bytes) {
                let query = Message::from_vec(&bytes[..length]).unwrap();
                if let Some(reply) = reply(query, &mut shared.lock().unwrap()) {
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

fn reply(query: Message, behaviour: &mut Behaviour) -> Option<Message> {
    let question = query.queries[0].clone();
    let mut reply = query.into_response();
    reply.metadata.recursion_available = true;
    let mut answer = |addresses: &[&str]| {
        let records = addresses.iter().map(|ip| RData::from(ip.parse::<IpAddr>().unwrap()));
        let records = records.filter(|data| data.record_type() == question.query_type());
        reply.add_answers(records.map(|data| Record::from_rdata(question.name().clone(), 1, data)));
    };
    match behaviour {
        Behaviour::Answer(addresses) | Behaviour::Late(0, addresses) => answer(addresses),
        Behaviour::Zone(zone) => {
            match zone.iter().find(|one| one.0 == question.name().to_ascii()) {
                Some((_, address)) => answer(&[address]),
                None => reply.metadata.response_code = ResponseCode::NXDomain,
            }
        }
        Behaviour::Late(ignored, _) => {
            *ignored -= 1;
            return None;
        }
        Behaviour::Fail(code) => reply.metadata.response_code = *code,
        Behaviour::Silence => return None,
    }
    Some(reply)
}

fn addresses(balancer: &Balancer) -> String {
    let backends =
        first_service(balancer).backends.into_iter().filter(|b| b.state != BackendState::Removed);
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

#[test]
fn name_servers_are_asked_in_order() {
    let resolved = |first: Behaviour, second: Behaviour| {
        let [first, second] = [first, second].map(NameServer::start);
        let file = first.config(free_address(), &format!("db.test:{}", free_port()));
        let servers = format!("{}\", \"{}", first.address, second.address);
        addresses(&Balancer::start(MAGLEV, &file.replace(&first.address.to_string(), &servers)))
    };
    let (answer, nxdomain) =
        (Behaviour::Answer(&["127.0.0.3"]), Behaviour::Fail(ResponseCode::NXDomain));
    assert_eq!(resolved(Behaviour::Late(1, &["127.0.0.2"]), nxdomain.clone()), "127.0.0.2");
    assert_eq!(resolved(nxdomain, answer.clone()), "");
    assert_eq!(resolved(Behaviour::Fail(ResponseCode::ServFail), answer.clone()), "127.0.0.3");
    assert_eq!(resolved(Behaviour::Silence, answer), "127.0.0.3");
}

#[test]
fn a_restart_while_dns_fails_keeps_the_last_good_set() {
    let (listen, port) = (free_address(), free_port());
    let _backends = backends_on(port, ["127.0.0.2", "127.0.0.3"]);
    let server = NameServer::start(Behaviour::Answer(&["127.0.0.2", "127.0.0.3"]));
    let mut balancer = Balancer::start(MAGLEV, &server.config(listen, &format!("db.test:{port}")));
    server.set(Behaviour::Fail(ResponseCode::ServFail));
    let warns = |balancer: &Balancer| !first_service(balancer).warnings.is_empty();
    wait_until("status warns", || warns(&balancer));
    balancer.restart();
    assert_eq!(answering(listen), "127.0.0.2 127.0.0.3");
    wait_until("status warns again", || warns(&balancer));

    let folders = std::fs::read_dir(balancer.folder().join("state")).unwrap();
    let stored = folders.flatten().next().unwrap().path().join("dns/db.test");
    assert!(stored.exists());
    balancer.reload(&server.config(listen, &format!("127.0.0.2:{port}")));
    wait_until("the name is forgotten", || !stored.exists());
}

#[test]
#[ignore = "needs root"]
fn names_resolve_as_they_do_for_other_programs_on_the_host() {
    let (host, folder) = (Host::namespace(), tempfile::TempDir::new().unwrap());
    let zone = Behaviour::Zone(&[
        ("db.search.test.", "127.0.0.2"),
        ("db.own.test.", "127.0.0.66"),
        ("listed.search.test.", "127.0.0.67"),
        ("pinned.test.", "::1"),
    ]);
    let first = NameServer::start_at(&host, ([127, 0, 0, 1], 53).into(), zone);
    let nxdomain = Behaviour::Fail(ResponseCode::NXDomain);
    let _second = NameServer::start_at(&host, ([127, 0, 0, 2], 53).into(), nxdomain);
    let (here, binary) = (folder.path().display(), folder.path().join("maglev"));
    host.sh(&format!(
        r#"cd {here}
        printf 'nameserver 127.0.0.1\nnameserver 127.0.0.2\nsearch search.test\n' > resolv.conf
        printf '127.0.0.3 listed\n127.0.0.4 pinned.test\n' > hosts
        echo 'hosts: files dns' > nsswitch.conf
        cat > maglev <<'END'
#!/usr/bin/env -S unshare --mount --uts sh -e
for file in resolv.conf hosts nsswitch.conf; do mount --bind {here}/$file /etc/$file; done
hostname balancer.own.test
exec {MAGLEV} "$@"
END
        chmod +x maglev"#
    ));
    let names = ["'db:80'", "'listed:80'", "'pinned.test:80'"].map(String::from);
    let balancer = Balancer::start_on(&host, binary, &service("web", free_address(), &names, ""));
    assert_eq!(addresses(&balancer), "127.0.0.2 127.0.0.3 127.0.0.4");
    first.set(Behaviour::Zone(&[("db.search.test.", "127.0.0.5")]));
    wait_until("the TTL ends", || addresses(&balancer) == "127.0.0.3 127.0.0.4 127.0.0.5");
}
