use super::*;

fn by_name(rest: &str) -> String {
    service_file(0, "\"db.test:80\"", rest)
}

fn ready(n: u8) -> Endpoint {
    address(n).ip().into()
}

fn update(endpoints: Result<Vec<Endpoint>, String>) -> SourceUpdate {
    SourceUpdate { source: EndpointSource::Dns("db.test".into()), endpoints }
}

fn records(v4: &[u8]) -> SourceUpdate {
    update(Ok(v4.iter().copied().map(ready).collect()))
}

fn timeout() -> SourceUpdate {
    update(Err("timed out".into()))
}

fn dual_stack() -> SourceUpdate {
    update(Ok(vec![ready(1), "fd00::1".parse::<std::net::IpAddr>().unwrap().into()]))
}

fn answer(sim: &mut Sim, update: SourceUpdate) {
    sim.control.discovered(update, sim.now);
    sim.wait(Duration::ZERO);
    sim.pass_first_checks();
}

#[test]
fn failures_and_another_order_leave_the_last_good_set() {
    let mut sim = Sim::new(&by_name(""));
    assert!(sim.web().starting);
    answer(&mut sim, records(&[1, 2]));
    assert_eq!(sim.serving(), "10.0.0.1:80 10.0.0.2:80");
    let good = sim.web();
    for (next, warnings) in [(timeout(), 1), (records(&[2, 1, 2]), 0)] {
        answer(&mut sim, next);
        assert!(Arc::ptr_eq(&good, &sim.web()));
        assert_eq!(sim.control.backend_lists()[0].warnings.len(), warnings);
    }
    answer(&mut sim, records(&[3, 2]));
    assert_eq!(sim.serving(), "10.0.0.2:80 10.0.0.3:80");
}

#[test]
fn an_update_with_no_endpoints_empties_the_pool() {
    let mut sim = Sim::new(&by_name(""));
    answer(&mut sim, records(&[]));
    assert!(!sim.web().starting && sim.control.is_settled());
    answer(&mut sim, records(&[1]));
    answer(&mut sim, records(&[]));
    assert_eq!((sim.web().backends.len(), sim.fingerprint()), (0, None));
}

#[test]
fn endpoints_bring_their_own_ports_and_weights() {
    let mut sim = Sim::new(&service_file(0, "{ address = 'db.test:80', weight = 2 }", ""));
    let on_port = |port, weight| Endpoint { port: Some(port), weight, ..ready(1) };
    answer(&mut sim, update(Ok(vec![ready(1), on_port(81, 3), on_port(82, 0)])));
    assert_eq!(sim.serving(), "10.0.0.1:80 10.0.0.1:81");
    let listed = "{ address = '10.0.0.1:80', weight = 2 }, { address = '10.0.0.1:81', weight = 6 },
                  { address = '10.0.0.1:82', weight = 0 }";
    assert_eq!(sim.fingerprint(), Sim::new(&service_file(0, listed, "")).fingerprint());

    answer(&mut sim, update(Ok(vec![on_port(81, u32::MAX)])));
    assert_eq!(sim.web().backends[0].weight, crate::config::limits::WEIGHT);
}

#[test]
fn an_endpoint_on_another_port_is_left_out_under_direct_return() {
    let mut sim = Sim::new(&by_name("forward = 'l2'"));
    answer(&mut sim, update(Ok(vec![ready(1), Endpoint { port: Some(81), ..ready(2) }])));
    assert_eq!(sim.serving(), "10.0.0.1:80");
    assert!(sim.control.backend_lists()[0].warnings[0].contains("cannot change the port"));
}

fn in_every_state() -> SourceUpdate {
    let draining = Endpoint { state: EndpointState::Draining, ..ready(2) };
    let down = Endpoint { state: EndpointState::Down, ..ready(3) };
    update(Ok(vec![ready(1), draining, down]))
}

#[test]
fn an_endpoints_state_drains_it_or_takes_it_down_whatever_its_check_says() {
    let mut sim = Sim::new(&by_name("on_down = 'close'"));
    answer(&mut sim, records(&[1, 2, 3]));
    let before = sim.web();
    answer(&mut sim, in_every_state());
    sim.results(3, "++");
    assert_eq!(
        (sim.serving().as_str(), &sim.web().evicted[..]),
        ("10.0.0.1:80", &[address(3)][..])
    );
    let states = Vec::from_iter(sim.web().backends.iter().map(|b| (b.draining, b.down)));
    assert_eq!(states, [(false, false), (true, false), (false, true)]);

    answer(&mut sim, records(&[1, 2, 3]));
    assert_eq!(sim.web().slots(), before.slots());
    sim.results(1, "---");
    assert_eq!(sim.serving(), "10.0.0.2:80 10.0.0.3:80");
}

/// The state of a new process that was handed `saved`.
fn successor(saved: &str) -> Sim {
    let mut sim = Sim::cold(&by_name(""));
    sim.control.restore(serde_json::from_str(saved).unwrap(), sim.now);
    sim.pass_first_checks();
    sim
}

#[test]
fn an_upgrade_keeps_the_endpoints() {
    let mut old = Sim::new(&by_name(""));
    answer(&mut old, in_every_state());
    let new = successor(&serde_json::to_string(&old.control.save(old.now)).unwrap());
    assert_eq!(Vec::from_iter(new.control.sources()), Vec::from_iter(old.control.sources()));
    assert_eq!(new.serving(), "10.0.0.1:80");

    let plain = r#"{"lookups": {"db.test": {"addresses": ["10.0.0.7"], "failure": null}}}"#;
    assert_eq!(successor(plain).serving(), "10.0.0.7:80");
}

#[test]
fn records_that_the_service_cannot_use_are_left_out() {
    let mut sim = Sim::new(&by_name("forward = \"nat\"\nallow = \"everyone\"\ntable_size = 2"));
    answer(&mut sim, dual_stack());
    assert_eq!(sim.serving(), "10.0.0.1:80");
    answer(&mut sim, records(&[1, 2, 3]));
    assert_eq!(sim.serving(), "10.0.0.1:80 10.0.0.2:80");
    assert!(sim.control.backend_lists()[0].warnings[0].contains("too small"));
}

#[test]
fn a_command_applies_to_one_record_or_to_the_whole_name() {
    let mut sim = Sim::new(&by_name(""));
    answer(&mut sim, records(&[1, 2]));
    sim.command(Action::Drain, "10.0.0.2:80");
    answer(&mut sim, records(&[1]));
    answer(&mut sim, records(&[1, 2, 3]));
    assert_eq!(sim.serving(), "10.0.0.1:80 10.0.0.3:80");
    sim.command(Action::Drain, "db.test:80");
    assert_eq!(sim.serving(), "");
    assert!(sim.try_command(&BackendCommand::new(Action::Enable, "web", "10.0.0.1:80")).is_err());
}

#[test]
fn a_reload_to_a_dns_name_keeps_verdicts_and_is_refused_if_nothing_would_be_left() {
    let mut sim = Sim::new(&web(&[1, 2], ""));
    sim.results(2, "---");
    let reloaded = |answer| {
        let config = Config::parse(&by_name("")).unwrap();
        sim.control.reloaded(config, vec![answer], sim.now)
    };
    assert!(reloaded(timeout()).err().unwrap().contains("would have no backends"));
    sim.control = reloaded(records(&[1, 2])).unwrap();
    sim.wait(Duration::ZERO);
    assert_eq!(sim.serving(), "10.0.0.1:80");
}

#[test]
fn a_record_that_would_close_a_loop_of_wildcard_listeners_is_left_out() {
    let web = by_name("").replace("10.9.0.0:80", "0.0.0.0:81");
    let other = service_file(1, "'10.0.0.1:81'", "").replace("10.9.0.1:80", "[::]:80");
    let mut sim = Sim::new(&(web + &other));
    sim.control.set_own_addresses(vec![address(1).ip().into()], sim.now);
    answer(&mut sim, records(&[1, 2]));
    assert_eq!(sim.serving(), "10.0.0.2:80");
    assert!(sim.control.backend_lists()[0].warnings[0].contains("leads back here"));
    assert_eq!(sim.control.snapshot().services[1].backends.len(), 1);
}
