use super::*;

fn by_name(rest: &str) -> String {
    service_file(0, "\"db.test:80\"", rest)
}

fn records(v4: &[u8]) -> Answer {
    Answer { v4: Ok(v4.iter().map(|&n| address(n).ip()).collect()), v6: Ok(Vec::new()) }
}

fn timeout() -> Answer {
    Answer { v4: Err("timed out".into()), v6: Err("timed out".into()) }
}

fn dual_stack() -> Answer {
    Answer { v6: Ok(vec!["fd00::1".parse().unwrap()]), ..records(&[1]) }
}

fn answer(sim: &mut Sim, answer: Answer) {
    sim.control.resolved(&"db.test".into(), answer, sim.now);
    sim.wait(Duration::ZERO);
    sim.pass_first_checks();
}

#[test]
fn failures_empty_answers_and_rotation_leave_the_last_good_set() {
    let mut sim = Sim::new(&by_name(""));
    assert!(sim.web().starting);
    answer(&mut sim, records(&[1, 2]));
    assert_eq!(sim.serving(), "10.0.0.1:80 10.0.0.2:80");
    let good = sim.web();
    for (next, warnings) in [(timeout(), 1), (records(&[]), 1), (records(&[2, 1, 2]), 0)] {
        answer(&mut sim, next);
        assert!(Arc::ptr_eq(&good, &sim.web()));
        assert_eq!(sim.control.rosters()[0].warnings.len(), warnings);
    }
    answer(&mut sim, records(&[3, 2]));
    assert_eq!(sim.serving(), "10.0.0.2:80 10.0.0.3:80");
}

#[test]
fn a_family_goes_only_when_dns_says_so() {
    let mut sim = Sim::new(&by_name(""));
    answer(&mut sim, dual_stack());
    answer(&mut sim, Answer { v6: Err("timed out".into()), ..records(&[2]) });
    assert_eq!(sim.serving(), "10.0.0.2:80 [fd00::1]:80");
    answer(&mut sim, records(&[2]));
    assert_eq!(sim.serving(), "10.0.0.2:80");
}

#[test]
fn records_that_the_service_cannot_use_are_left_out() {
    let mut sim = Sim::new(&by_name("forward = \"nat\"\nallow = \"everyone\"\ntable_size = 2"));
    answer(&mut sim, dual_stack());
    assert_eq!(sim.serving(), "10.0.0.1:80");
    answer(&mut sim, records(&[1, 2, 3]));
    assert_eq!(sim.serving(), "10.0.0.1:80 10.0.0.2:80");
    assert!(sim.control.rosters()[0].warnings[0].contains("too small"));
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
    assert!(sim.try_command(&Command::new(Action::Enable, "web", "10.0.0.1:80")).is_err());
}

#[test]
fn a_reload_to_a_dns_name_keeps_verdicts_and_is_refused_if_nothing_would_be_left() {
    let mut sim = Sim::new(&web(&[1, 2], ""));
    sim.results(2, "---");
    let reloaded = |answer| {
        let config = Config::parse(&by_name("")).unwrap();
        sim.control.reloaded(config, vec![("db.test".into(), answer)], sim.now)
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
    assert!(sim.control.rosters()[0].warnings[0].contains("leads back here"));
    assert_eq!(sim.control.snapshot().services[1].backends.len(), 1);
}
