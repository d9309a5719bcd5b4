use super::*;

const SECOND_CHANCE: &str = "forward = \"gue\"\nsecond_chance = true";

/// Backend 2 has just been removed.
fn without_2(rest: &str) -> Sim {
    let mut sim = Sim::new(&web(&[1, 2], rest));
    sim.reload(&web(&[1], rest));
    sim
}

/// Lets `seconds` pass while a data plane sends to backend 2, which may be replying.
fn send_to_2(sim: &mut Sim, seconds: u64, replying: bool) {
    for second in 1..=seconds {
        sim.wait(SECOND);
        let replies = if replying { second } else { 0 };
        let removed = RemovedBackend { service: "web".into(), address: address(2), replies };
        sim.control.still_in_use(&[removed], sim.now);
    }
    sim.wait(Duration::ZERO);
}

fn probe_of_2(sim: &Sim) -> Option<Arc<Probe>> {
    let mut probes = sim.control.probes().map(|(_, probe)| probe.clone());
    probes.find(|probe| probe.address.ip() == address(2).ip())
}

#[test]
fn a_removed_backend_is_probed_while_it_is_in_use_and_the_verdict_matters() {
    let close = "on_down = \"close\"";
    for (rest, matters) in [("", false), (UDP, true), (close, true), (SECOND_CHANCE, true)] {
        let mut sim = without_2(rest);
        send_to_2(&mut sim, 2, false);
        assert_eq!(probe_of_2(&sim).is_some(), matters, "{rest}");
        sim.control.still_in_use(&[], sim.now);
        sim.wait(Duration::ZERO);
        assert_eq!((probe_of_2(&sim), sim.control.next_deadline()), (None, None));
    }
}

#[test]
fn a_removed_backend_that_goes_down_is_evicted_even_if_it_was_never_listed() {
    for (rest, results) in [(UDP, "_"), ("on_down = \"close\"", "---")] {
        for mut sim in [without_2(rest), Sim::new(&web(&[1], rest))] {
            send_to_2(&mut sim, 1, false);
            assert!(sim.control.is_settled() && sim.web().evicted.is_empty());
            sim.results(2, results);
            assert_eq!(sim.web().evicted, [address(2)], "{rest}");
        }
    }
}

#[test]
fn icmp_errors_evict_a_removed_udp_backend() {
    let mut sim = without_2(UDP);
    sim.connects(2, "----");
    assert_eq!(sim.web().evicted, []);
    sim.connects(2, "-");
    assert_eq!(sim.web().evicted, [address(2)]);
}

#[test]
fn a_removed_udp_backend_keeps_its_flows_while_it_shows_life() {
    for (result, replying, keeps) in [("+", false, true), ("~", true, true), ("~", false, false)] {
        let mut sim = without_2(UDP);
        sim.results(2, result);
        send_to_2(&mut sim, 59, false);
        assert_eq!(sim.web().evicted, []);
        send_to_2(&mut sim, 600, replying);
        assert_eq!(sim.web().evicted.is_empty(), keeps, "{result} {replying}");
    }
}

#[test]
fn a_removed_backend_keeps_the_check_that_it_had() {
    let check = |path| format!("on_down = 'close'\nhealth = {{ kind = 'http', path = '{path}' }}");
    let mut sim = Sim::new(&web(&[2], &check("/old")));
    let before = probe_of_2(&sim).unwrap();
    sim.reload(&web(&[1], &check("/new")));
    assert_eq!(probe_of_2(&sim).unwrap().health, before.health);
}

#[test]
fn second_chance_hears_at_once_of_a_silent_removed_host_and_evicts_nobody() {
    let mut sim = without_2(&format!("{SECOND_CHANCE}\non_down = \"close\""));
    let health = probe_of_2(&sim).unwrap().health.clone();
    assert_eq!((health.interval, health.timeout), (SECOND, SECOND));
    for (result, silent) in [("_", true), ("-", false), ("_", true), ("+", false)] {
        sim.results(2, result);
        assert_eq!((sim.web().is_silent(address(2)), sim.web().evicted.len()), (silent, 0));
    }
}
