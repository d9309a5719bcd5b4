use super::*;

const BACKUP: &str = "{ address = \"10.0.0.9:80\", name = \"9\", backup = true }";

#[test]
fn the_first_result_decides_and_later_ones_need_rise_or_fall_in_a_row() {
    let mut sim = Sim::cold(&web(&[1, 2], ""));
    assert!(sim.web().starting && sim.web().table.is_none() && !sim.control.is_settled());
    sim.results(1, "+");
    sim.results(2, "-");
    assert!(!sim.web().starting && sim.control.is_settled());
    for (results, serving) in
        [("+-+", "1"), ("+", "1 2"), ("--+--", "1 2"), ("????", "1 2"), ("-", "1")]
    {
        sim.results(2, results);
        assert_eq!(sim.serving(), serving, "after {results}");
    }
    assert_eq!(sim.web().backends[1].health_changes, 2);
    assert_eq!(sim.web().backends[1].failure.as_deref(), Some("refused"));
}

#[test]
fn a_silent_backend_does_not_hold_up_the_start() {
    let mut sim = Sim::cold(&web(&[1, 2], ""));
    sim.results(1, "+");
    sim.wait(SECOND / 10);
    assert!(sim.web().starting);
    assert_eq!(sim.serving(), "1");
}

#[test]
fn a_backend_that_is_down_stays_down_through_reloads_until_it_passes() {
    let mut sim = Sim::new(&web(&[1, 2], ""));
    sim.results(2, "---");
    for rest in ["", "table_size = 251", "[service.health]\nkind = \"http\"\nport = 81"] {
        sim.reload(&web(&[2, 1], rest));
        assert_eq!(sim.serving(), "1");
    }
    sim.results(2, "++");
    assert!((sim.web().share(1) - 0.5).abs() < 0.001);
}

#[test]
fn a_service_hears_of_a_verdict_that_its_probe_took_over() {
    let slower = "[service.health]\ninterval = \"9s\"";
    let both = |rest| web(&[1], slower) + &service_file(1, &pool(&[1]), rest);
    let mut sim = Sim::new(&service_file(1, &pool(&[1]), ""));
    sim.reload(&both(""));
    assert!(sim.web().starting);
    sim.reload(&both(slower));
    assert_eq!(sim.serving(), "1");
}

#[test]
fn replacing_every_backend_leaves_no_gap() {
    let mut sim = Sim::new(&web(&[1], ""));
    sim.reload(&web(&[2, 3], ""));
    assert_eq!(sim.serving(), "2 3");
    sim.results(2, "-");
    sim.results(3, "+");
    assert_eq!(sim.serving(), "3");
}

#[test]
fn backups_serve_only_while_no_primary_can() {
    let mut sim = Sim::cold(&service_file(0, &(pool(&[1, 2]) + BACKUP), ""));
    sim.results(9, "+");
    sim.wait(SECOND);
    assert_eq!(sim.serving(), "");
    sim.pass_first_checks();
    assert_eq!(sim.fingerprint(), Sim::new(&web(&[1, 2], "")).fingerprint());
    sim.results(1, "---");
    assert_eq!(sim.serving(), "2");
    sim.command(Action::Drain, "2");
    assert_eq!(sim.serving(), "9");
    sim.results(1, "++");
    assert_eq!(sim.serving(), "1");
}

#[test]
fn with_none_up_flows_are_refused_unless_the_service_fails_open() {
    for (rest, serving) in [("", ""), ("fail_open = true\non_down = \"close\"", "1 2")] {
        let mut sim = Sim::new(&web(&[1, 2, 3], rest));
        sim.command(Action::Drain, "3");
        sim.results(1, "---");
        sim.results(2, "---");
        assert_eq!(sim.serving(), serving);
        assert_eq!(sim.web().evicted, []);
    }
}

#[test]
fn only_udp_and_on_down_close_end_the_flows_of_a_backend_that_is_down() {
    let udp = "protocol = \"udp\"\n[service.health]\nkind = \"tcp\"";
    for (rest, ends) in [("", false), ("on_down = \"close\"", true), (udp, true)] {
        let mut sim = Sim::new(&web(&[1, 2], rest));
        sim.results(2, "---");
        assert_eq!(sim.web().evicts(address(2)), ends);
        sim.reload(&web(&[1], rest));
        assert_eq!(sim.web().evicts(address(2)), ends);
        assert!(!sim.web().evicts(address(1)));
    }
}

#[test]
fn the_drain_deadline_runs_from_the_drain_through_reloads_and_removal() {
    let rest = "drain_timeout = \"10s\"";
    let mut sim = Sim::new(&web(&[1, 2, 3], rest));
    sim.command(Action::Drain, "2");
    sim.command(Action::Drain, "3");
    sim.wait(9 * SECOND);
    sim.reload(&web(&[1, 2], rest));
    assert_eq!(sim.web().evicted, []);
    sim.wait(SECOND);
    assert_eq!(sim.web().evicted, [address(2), address(3)]);
    sim.command(Action::Enable, "2");
    sim.control.still_in_use(&[], sim.now);
    sim.wait(3600 * SECOND);
    assert_eq!(sim.web().evicted, []);
    assert_eq!(sim.control.next_deadline(), None);
}

#[test]
fn an_unchecked_backend_is_up_at_once_and_down_while_its_host_is_lost() {
    let mut sim = Sim::cold(&(web(&[1, 2], UDP) + &service_file(1, "\"10.0.0.2:81\"", UDP)));
    assert!(sim.control.is_settled() && sim.serving() == "1 2");
    let probes: std::collections::HashSet<_> = sim.control.probes().map(|(id, _)| id).collect();
    assert_eq!(probes.len(), 2, "one for each host");
    sim.results(2, "_");
    assert_eq!((sim.serving().as_str(), &sim.web().evicted[..]), ("1", &[address(2)][..]));
    sim.results(2, "~");
    assert_eq!(sim.serving(), "1 2");
}

#[test]
fn a_backend_that_is_down_shows_its_latest_failure() {
    let mut sim = Sim::new(&web(&[1, 2], ""));
    sim.results(2, "___");
    assert_eq!(sim.web().silent, [address(2)]);
    sim.results(2, "-");
    assert_eq!(sim.web().silent, []);
    assert_eq!(sim.web().backends[1].failure.as_deref(), Some("refused"));
}

#[test]
fn icmp_errors_eject_any_number_of_udp_backends_and_move_their_flows() {
    for forward in ["proxy", "l2", "gue"] {
        let mut sim = Sim::new(&web(&[1, 2, 3], &format!("{UDP}\nforward = {forward:?}")));
        (2..=3).for_each(|n| sim.connects(n, "-----"));
        assert_eq!(sim.serving(), "1");
        assert_eq!(sim.web().evicted, [address(2), address(3)]);
        sim.connects(1, "-----");
        assert_eq!((sim.serving().as_str(), sim.web().evicted.len()), ("1 2 3", 0));
    }
}

#[test]
fn a_reply_ends_the_ejections_when_every_udp_backend_is_ejected() {
    let mut sim = Sim::new(&web(&[1, 2], UDP));
    (1..=2).for_each(|n| sim.connects(n, "-----"));
    sim.connects(1, "+");
    assert_eq!((sim.serving().as_str(), sim.web().evicted.len()), ("1 2", 0));
    // The one that has not replied gets one more try.
    sim.connects(2, "-");
    assert_eq!(sim.web().evicted, [address(2)]);
}

#[test]
fn a_udp_port_that_stays_closed_gets_one_try_after_each_longer_ejection() {
    let mut sim = Sim::new(&web(&[1, 2], UDP));
    sim.connects(2, "----");
    for seconds in [10, 20, 40, 80, 80] {
        sim.connects(2, "-");
        sim.wait((seconds - 1) * SECOND);
        assert_eq!(sim.serving(), "1");
        sim.wait(SECOND);
        assert_eq!(sim.serving(), "1 2");
    }
    sim.connects(2, "+----");
    assert_eq!(sim.serving(), "1 2");
}

#[test]
fn rare_icmp_errors_do_not_add_up() {
    let mut sim = Sim::new(&web(&[1, 2], UDP));
    sim.connects(2, "-----");
    for _ in 0..10 {
        sim.wait(3600 * SECOND);
        sim.connects(2, "--");
        assert_eq!(sim.serving(), "1 2");
    }
}

#[test]
fn failed_connects_in_a_row_eject_a_backend_for_a_while() {
    let mut sim = Sim::new(&web(&[1, 2], ""));
    sim.connects(2, "----+----");
    assert_eq!(sim.serving(), "1 2");
    sim.connects(2, "-");
    assert_eq!(sim.serving(), "1");
    sim.wait(10 * SECOND);
    assert_eq!(sim.serving(), "1 2");
    assert_eq!(sim.web().backends[1].serving_since, Some(sim.now));
    assert_eq!(sim.web().backends[0].serving_since, None);
}

#[test]
fn ejection_never_empties_a_pool() {
    let mut sim = Sim::new(&web(&[1, 2, 3, 4], ""));
    (1..=4).for_each(|n| sim.connects(n, "-----"));
    assert_eq!(sim.serving(), "3 4");
    sim.results(3, "---");
    sim.command(Action::Drain, "4");
    assert_eq!(sim.serving(), "1 2");
}

#[test]
fn direct_return_services_each_probe_their_own_path() {
    let probes = |rest| {
        let sim = Sim::cold(&(web(&[1], rest) + &service_file(1, &pool(&[1]), rest)));
        sim.control.probes().map(|(id, _)| id).collect::<std::collections::HashSet<_>>().len()
    };
    assert_eq!(
        ["", "forward = \"nat\"\nallow = \"everyone\"", "forward = \"l2\""].map(probes),
        [1, 1, 2]
    );
}

#[test]
fn a_successor_starts_with_what_its_predecessor_knew() {
    let text = web(&[1, 2, 3, 4, 5], "drain_timeout = \"10s\"");
    let mut old = Sim::new(&text);
    old.results(2, "---");
    old.command(Action::Drain, "3");
    old.connects(4, "-----");
    old.wait(9 * SECOND);
    let memory = serde_json::to_string(&old.control.save(old.now)).unwrap();

    let overrides = Overrides::clone(old.control.overrides());
    let mut control = Control::new(Config::parse(&text).unwrap(), overrides, old.now).unwrap();
    control.restore(serde_json::from_str(&memory).unwrap(), old.now);
    let mut new = Sim { control, now: old.now };
    new.wait(Duration::ZERO);
    assert!(!new.web().starting);
    assert_eq!(new.web().backends, old.web().backends);
    new.wait(SECOND);
    assert_eq!((new.serving().as_str(), &new.web().evicted[..]), ("1 4 5", &[address(3)][..]));
}
