//! Starting, checking and stopping.

use super::*;
use maglev_api::{Action, BackendCommand};
use maglev_testkit::{Process, Signal, free_address, stdout_of};
use std::fs;

#[test]
fn one_command_runs_a_balancer_without_a_file() {
    let ([a, b], listen) = (["a", "b"].map(Backend::local), free_address());
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("control.sock");
    let run_on = |listen: SocketAddr, backends: String| {
        let mut run = Command::new(MAGLEV);
        run.args(
            format!("run --listen {listen} --http 127.0.0.1:0 --backend {backends}").split(' '),
        );
        run.arg("--socket").arg(&socket).env("STATE_DIRECTORY", folder.path());
        run
    };
    let run = |backends| run_on(listen, backends);
    assert!(
        refusal(&mut run("127.0.0.1".into()))
            .starts_with("error: backends: \"127.0.0.1\" has no port")
    );

    let mut process = Process::spawn(&mut run(format!("{} {}", a.address, b.address)));
    let client = Client { socket: Some(socket.clone()) };
    process.wait_until_ready(|| client.status(None).is_ok_and(|status| status.ready));
    assert_eq!(answering(listen), "a b");
    assert_has(&client.reload().unwrap_err().to_string(), "without a file");
    assert_has(&refusal(&mut run(a.address.to_string())), "another balancer is running");

    client.command(&BackendCommand::new(Action::Drain, "default", &a.address.to_string())).unwrap();

    process.signal(Signal::INT);
    assert!(process.wait().success() && !socket.exists());
    assert_has(
        &refusal(Command::new(MAGLEV).args(["status", "--socket"]).arg(&socket)),
        "no answer",
    );

    // The drain belongs to the service on that address, and to no other.
    for (listen, overrides) in [(free_address(), 0), (listen, 1)] {
        let mut process = Process::spawn(&mut run_on(listen, a.address.to_string()));
        process.wait_until_ready(|| client.status(None).is_ok());
        assert_eq!(client.status(None).unwrap().overrides.len(), overrides);
        process.signal(Signal::INT);
        process.wait();
    }
}

#[test]
fn check_finds_an_access_log_that_cannot_be_opened() {
    let (a, folder) = (Backend::local("a"), tempfile::tempdir().unwrap());
    let rest =
        "[proxy]\naccess_log = \"logs/access\"\n[admin]\nsocket = \"new/s\"\nstate_dir = \"a/b\"";
    fs::write(folder.path().join("maglev.toml"), web(free_address(), &[&a], rest)).unwrap();
    let mut check = Command::new(MAGLEV);
    check.args(["check", "-c", "maglev.toml"]).current_dir(&folder);
    assert_has(&refusal(&mut check), "logs/access: No such file");
    fs::create_dir(folder.path().join("logs")).unwrap();
    assert_has(&stdout_of(&mut check), "this host can run it");
}

#[test]
fn a_file_in_the_sockets_place_is_left_alone() {
    let a = Backend::local("a");
    let mut balancer = Balancer::start(MAGLEV, &web(free_address(), &[&a], ""));
    balancer.stop();
    let path = balancer.folder().join("control.sock");
    fs::write(&path, "precious").unwrap();
    let file = balancer.folder().join("maglev.toml");
    assert_has(&refusal(Command::new(MAGLEV).args(["run", "-c"]).arg(file)), "not a socket");
    assert_eq!(fs::read_to_string(path).unwrap(), "precious");
}

#[test]
fn sigterm_waits_for_connections_until_they_end_a_second_signal_or_the_deadline() {
    for (timeout, ending) in [("1h", "close"), ("1h", "signal"), ("50ms", "deadline")] {
        let (a, listen) = (Backend::local("a"), free_address());
        let rest = format!("[proxy]\nshutdown_timeout = \"{timeout}\"");
        let mut balancer = Balancer::start(MAGLEV, &web(listen, &[&a], &rest));
        let (held, _) = connect(listen);
        balancer.process.signal(Signal::TERM);
        wait_until("it stops accepting", || TcpStream::connect(listen).is_err());
        if ending != "deadline" {
            assert!(echoes(&held));
            assert_eq!(Host::local().get(balancer.http(), "/healthz").unwrap().0, 503);
            assert_has(&refusal(&mut balancer.command(&["reload"])), "shutting down");
        }
        match ending {
            "close" => drop(held),
            "signal" => balancer.process.signal(Signal::TERM),
            _ => {}
        }
        assert!(balancer.process.wait().success(), "{ending}");
    }
}

#[test]
#[ignore = "needs root"]
fn check_names_what_the_host_lacks_and_passes_once_it_is_fixed() {
    let (host, file) = (Host::namespace(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, include_str!("../../deploy/examples/postgres.toml")).unwrap();
    let check = || {
        let mut check = host.command(MAGLEV);
        check.args(["check", "-c"]).arg(file.path());
        check
    };
    assert_has(&stdout_of(check().arg("--file-only")), "is valid: 1 service, 2 backends");
    let said = refusal(&mut check());
    assert_has(&said, "add the address to this host, or set free_bind = true");
    assert_has(&said, "backend 10.0.0.11 cannot be reached");
    host.address("lo", "10.0.0.10/24");
    assert_has(&stdout_of(&mut check()), "this host can run it");
}
