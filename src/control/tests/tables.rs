use super::*;
use maglev_api::ServiceChange;
use proptest::{prelude::*, sample::subsequence};

fn client(n: u32) -> SocketAddr {
    (std::net::Ipv4Addr::from(0x0b00_0000 + n), 1000).into()
}

#[test]
fn weight_0_takes_no_new_flows_and_moves_nobody_else() {
    let text = |weight| {
        let third = format!("{{ address = \"10.0.0.3:80\", name = \"3\", weight = {weight} }}");
        service_file(0, &(pool(&[1, 2]) + &third), "")
    };
    let mut sim = Sim::new(&text(1));
    let before = sim.web();
    sim.reload(&text(0));
    assert_eq!((sim.serving().as_str(), &sim.web().evicted[..]), ("1 2", &[][..]));
    assert_eq!(sim.web().slots_moved, before.slots().iter().filter(|&&b| b == 2).count() as u64);
    assert_eq!(sim.fingerprint(), Sim::new(&text(0)).fingerprint());
}

#[test]
fn a_newcomers_slots_move_once() {
    let mut sim = Sim::new(&web(&[2, 3], ""));
    let before = sim.web();
    sim.reload(&web(&[1, 2, 3], ""));
    assert_eq!((sim.serving().as_str(), sim.web().slots_moved), ("2 3", 0));
    sim.pass_first_checks();
    assert_eq!(
        sim.web().slots_moved,
        SlotMoves::between(&before, &sim.web(), Instant::now()).slots_moved()
    );
}

#[test]
fn a_replacement_that_has_passed_already_joins_in_one_change() {
    let (mut sim, text) = (Sim::new(&web(&[1, 2, 3], "")), web(&[1, 2, 4], ""));
    let probes = |text: &str| replacements(sim.control.snapshot(), &Config::parse(text).unwrap());
    assert!(probes(&web(&[1, 2, 3, 4], "")).is_empty(), "nobody is replaced");
    let probes = Vec::from_iter(probes(&text));
    assert_eq!(Vec::from_iter(probes.iter().map(|probe| probe.address)), [address(4)]);

    let planned = sim.control.plan(sim.reloaded(&text), sim.now).services[0].moved;
    sim.control = sim.reloaded(&text);
    sim.control.passed_already(&probes[0], sim.now);
    sim.wait(Duration::ZERO);
    assert_eq!(sim.serving(), "1 2 4");
    assert_eq!(sim.web().slots_moved, (planned * 65537.0).round() as u64);
}

#[test]
fn five_hundred_services_on_one_pool_share_its_probes_and_its_table() {
    let text: String = (0..500).map(|n| service_file(n, &pool(&[1, 2, 3]), "")).collect();
    let mut sim = Sim::new(&text);
    let ids: std::collections::HashSet<_> = sim.control.probes().map(|(id, _)| id).collect();
    assert_eq!(ids.len(), 3);
    let generation = sim.control.snapshot().generation;
    sim.results(2, "---");
    assert_eq!(sim.serving(), "1 3");
    let snapshot = sim.control.snapshot().clone();
    assert_eq!(snapshot.generation, generation + 1);
    assert!(snapshot.services.iter().all(|service| service.table == sim.web().table));
    assert_eq!(sim.control.take_notices().len(), 1);
}

#[test]
fn a_service_stays_the_same_object_while_nothing_about_it_changes() {
    let mut sim = Sim::new(&(web(&[1, 2], "") + &service_file(1, &pool(&[3]), "")));
    let before = sim.web();
    sim.results(1, "+--+");
    sim.results(3, "---");
    sim.reload(&(web(&[2, 1], "") + &service_file(2, &pool(&[4]), "")));
    sim.command(Action::Enable, "1");
    assert!(Arc::ptr_eq(&before, &sim.web()));
}

#[test]
fn a_flows_next_candidate_is_where_it_goes_when_its_backend_fails() {
    for algorithm in ["maglev", "ring", "rendezvous", "modulo", "nginx"] {
        let mut sim = Sim::new(&web(&[1, 2, 3, 4], &format!("algorithm = \"{algorithm}\"")));
        let before = sim.web();
        sim.results(2, "---");
        let (after, local) = (sim.web(), before.config.listener.address);
        for client in (0..500).map(client) {
            let expected: Vec<_> = before.candidates(client, local).filter(|&b| b != 1).collect();
            assert_eq!(expected.len(), 3);
            assert_eq!(after.candidates(client, local).collect::<Vec<_>>(), expected);
            assert_eq!(after.choose(client, local), Some(expected[0]));
        }
    }
}

#[test]
fn a_plan_predicts_what_the_reload_moves() {
    let mut sim = Sim::new(&(web(&[1, 2, 3], "") + &service_file(1, &pool(&[1]), "")));
    sim.results(3, "---");
    let next = web(&[1, 2, 3, 4], "") + &service_file(2, &pool(&[1]), "");
    let plan = sim.control.plan(sim.reloaded(&next), sim.now);
    let changes: Vec<_> = plan.services.iter().map(|service| service.change).collect();
    assert_eq!(changes, [ServiceChange::Changed, ServiceChange::Removed, ServiceChange::Added]);

    let before = sim.web();
    sim.reload(&next);
    sim.pass_first_checks();
    let web = &plan.services[0];
    assert!(!web.estimated);
    assert_eq!(
        (web.moved * 65537.0).round() as u64,
        SlotMoves::between(&before, &sim.web(), Instant::now()).slots_moved()
    );
    assert_eq!(web.moves[0].to.as_deref(), Some("4"));
    assert_eq!((web.backends[3].before, web.backends[3].after), (None, Some(sim.web().share(3))));
}

#[test]
fn a_plan_estimates_a_change_of_table_size() {
    let sim = Sim::new(&web(&[1, 2, 3, 4], ""));
    let plan = sim.control.plan(sim.reloaded(&web(&[1, 2, 3, 4], "table_size = 251")), sim.now);
    assert!(plan.services[0].estimated && (plan.services[0].moved - 0.75).abs() < 0.01);
}

#[derive(Clone, Debug)]
enum Step {
    Reload(Vec<u8>),
    Results(u8, &'static str),
    Command(Action, u8),
    Wait,
}

fn members() -> impl Strategy<Value = Vec<u8>> {
    subsequence((1..=6).collect::<Vec<u8>>(), 1..=6).prop_shuffle()
}

fn step() -> impl Strategy<Value = Step> {
    let action = prop::sample::select(vec![Action::Drain, Action::Remove, Action::Enable]);
    prop_oneof![
        members().prop_map(Step::Reload),
        (1..=6u8, prop::sample::select(vec!["+", "-", "++", "---"]))
            .prop_map(|(n, results)| Step::Results(n, results)),
        (action, 1..=6u8).prop_map(|(action, n)| Step::Command(action, n)),
        Just(Step::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_table_depends_on_neither_order_nor_history(
        history in prop::collection::vec(step(), 0..20),
        last in members(),
        down in 1..=6u8,
    ) {
        const SMALL: &str = "table_size = 251";
        let mut sim = Sim::cold(&web(&[1, 2, 3], SMALL));
        for step in history {
            match step {
                Step::Reload(members) => sim.reload(&web(&members, SMALL)),
                Step::Results(n, results) => sim.results(n, results),
                // A command about an absent backend is refused, and changes nothing.
                Step::Command(action, n) => {
                    drop(sim.try_command(&BackendCommand::new(action, "web", &n.to_string())));
                }
                Step::Wait => sim.wait(SECOND),
            }
            sim.serving();
        }
        sim.reload(&web(&last, SMALL));
        for n in 1..=6u8 {
            drop(sim.try_command(&BackendCommand::new(Action::Reset, "web", &n.to_string())));
        }
        let mut sorted = last.clone();
        sorted.sort_unstable();
        let mut fresh = Sim::cold(&web(&sorted, SMALL));
        for n in 1..=6 {
            sim.results(n, if n == down { "---" } else { "++" });
            fresh.results(n, if n == down { "-" } else { "+" });
        }
        prop_assert_eq!(sim.fingerprint(), fresh.fingerprint());
        let (ours, theirs) = (sim.web(), fresh.web());
        prop_assert_eq!(ours.slots(), theirs.slots());
    }
}
