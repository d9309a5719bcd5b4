use super::*;

fn weigh(backend: &str, weight: u32) -> BackendCommand {
    BackendCommand { weight: Some(weight), ..BackendCommand::new(Action::Weight, "web", backend) }
}

#[test]
fn commands_give_the_table_that_the_same_file_would() {
    let mut sim = Sim::new(&web(&[1, 2, 3], ""));
    let add = BackendCommand {
        name: Some("4".into()),
        ..BackendCommand::new(Action::Add, "web", "10.0.0.4:80")
    };
    sim.try_command(&add).unwrap();
    sim.pass_first_checks();
    sim.command(Action::Remove, "10.0.0.1:80");
    assert_eq!(sim.fingerprint(), Sim::new(&web(&[2, 3, 4], "")).fingerprint());
    sim.try_command(&weigh("2", 2)).unwrap();
    assert!((sim.web().share(0) - 0.5).abs() < 0.001);

    ["1", "2", "4"].into_iter().for_each(|backend| sim.command(Action::Reset, backend));
    sim.pass_first_checks();
    assert_eq!(sim.fingerprint(), Sim::new(&web(&[1, 2, 3], "")).fingerprint());
    assert_eq!(**sim.control.overrides(), Overrides::default());
}

#[test]
fn enable_undoes_a_drain_a_removal_and_weight_0() {
    let idle = "{ address = \"10.0.0.4:80\", name = \"4\", weight = 0 }";
    let mut sim = Sim::new(&service_file(0, &(pool(&[1, 2, 3]) + idle), ""));
    sim.command(Action::Drain, "1");
    sim.command(Action::Remove, "2");
    sim.try_command(&weigh("3", 0)).unwrap();
    assert_eq!(sim.serving(), "");
    ["1", "2", "3", "4"].into_iter().for_each(|backend| sim.command(Action::Enable, backend));
    sim.pass_first_checks();
    assert_eq!(sim.serving(), "1 2 3 4");
    assert_eq!(sim.control.overrides().iter().count(), 1);
}

#[test]
fn a_drain_waits_for_its_backend_to_return_to_the_file() {
    let mut sim = Sim::new(&web(&[1, 2], ""));
    sim.command(Action::Drain, "2");
    sim.reload(&web(&[1], ""));
    sim.reload(&web(&[1, 2], ""));
    sim.pass_first_checks();
    assert_eq!(sim.serving(), "1");
    sim.reload(&service_file(1, &pool(&[1]), ""));
    sim.command(Action::Reset, "2");
    assert_eq!(sim.control.overrides().iter().count(), 0);
}

#[test]
fn an_added_backend_stays_removed_once_the_file_lists_it_too() {
    let mut sim = Sim::new(&web(&[1], ""));
    sim.command(Action::Add, "10.0.0.2:80");
    sim.reload(&web(&[1, 2], ""));
    sim.pass_first_checks();
    assert_eq!(sim.serving(), "1 2");
    sim.command(Action::Remove, "2");
    assert_eq!(sim.serving(), "1");
}

#[test]
fn a_drain_follows_a_backend_that_the_file_renames() {
    let mut sim = Sim::new(&service_file(0, &(pool(&[1]) + "\"10.0.0.2:80\""), ""));
    sim.command(Action::Drain, "10.0.0.2:80");
    sim.reload(&web(&[1, 2], ""));
    assert_eq!(sim.serving(), "1");
    sim.command(Action::Enable, "2");
    assert_eq!((sim.serving().as_str(), sim.control.overrides().iter().count()), ("1 2", 0));
}

#[test]
fn a_command_that_cannot_be_carried_out_changes_nothing() {
    let mut sim = Sim::new(&web(&[1, 2], "table_size = 2\nforward = \"l2\""));
    let command = |action, backend| BackendCommand::new(action, "web", backend);
    for (command, expected) in [
        (BackendCommand::new(Action::Drain, "mail", "1"), "no service is named \"mail\""),
        (command(Action::Drain, "7"), "has no backend \"7\""),
        (command(Action::Add, "10.0.0.1"), "already has backend \"1\""),
        (command(Action::Add, "10.0.0.3:81"), "cannot change the port"),
        (command(Action::Add, "10.0.0.3"), "too small for 3 backends"),
        (command(Action::Weight, "1"), "needs the new weight"),
        (weigh("1", u32::MAX), "from 0 to 1000000"),
        (
            BackendCommand { weight: Some(1), ..command(Action::Drain, "1") },
            "only `add` and `weight`",
        ),
    ] {
        let error = sim.try_command(&command).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!((sim.serving().as_str(), sim.control.overrides().iter().count()), ("1 2", 0));
}
