//! The control socket's file, when others delete it or take its place.

use super::*;
use maglev_testkit::{Process, Signal, free_address};
use std::os::unix::fs::PermissionsExt;

fn pid_at(socket: &Path) -> Option<u32> {
    Client { socket: Some(socket.into()) }.status(None).ok().map(|status| status.pid)
}

/// A balancer whose control socket is `socket`.
fn start(folder: &Path, socket: &Path, backend: &Backend) -> Process {
    let (listen, backend) = (free_address(), backend.address);
    let mut run = Command::new(MAGLEV);
    run.args(format!("run --listen {listen} --http 127.0.0.1:0 --backend {backend}").split(' '));
    let mut process =
        Process::spawn(run.arg("--socket").arg(socket).env("STATE_DIRECTORY", folder));
    let pid = process.id();
    process.wait_until_ready(|| pid_at(socket) == Some(pid));
    process
}

#[test]
fn a_deleted_socket_or_folder_comes_back_also_after_an_upgrade() {
    let (a, folder) = (Backend::local("a"), tempfile::tempdir().unwrap());
    let socket = folder.path().join("run/control.sock");
    let _process = start(folder.path(), &socket, &a);
    for _ in 0..2 {
        let pid = pid_at(&socket);
        fs::remove_file(&socket).unwrap();
        wait_until("the socket is back", || pid_at(&socket) == pid);
        fs::remove_dir_all(socket.parent().unwrap()).unwrap();
        wait_until("the folder is back", || pid_at(&socket) == pid);
        assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
        stdout_of(Command::new(MAGLEV).args(["upgrade", "--socket"]).arg(&socket));
        assert_ne!(pid_at(&socket).unwrap(), pid.unwrap());
    }
}

#[test]
fn another_balancers_socket_is_left_alone_for_as_long_as_it_lives() {
    let (a, folder) = (Backend::local("a"), tempfile::tempdir().unwrap());
    let socket = folder.path().join("control.sock");
    let displace = |first: &Process| {
        first.signal(Signal::STOP);
        let state = || fs::read_to_string(format!("/proc/{}/stat", first.id())).unwrap();
        wait_until("it is paused", || state().contains(") T "));
        fs::remove_file(&socket).unwrap();
        let second = start(folder.path(), &socket, &a);
        first.signal(Signal::CONT);
        wait_until("it notices", || first.output().contains("another balancer is running on it"));
        second
    };
    let mut first = start(folder.path(), &socket, &a);
    let second = displace(&first);
    first.signal(Signal::TERM);
    assert!(first.wait().success());
    assert_eq!(pid_at(&socket), Some(second.id()));
    drop(second);

    let first = start(folder.path(), &socket, &a);
    displace(&first).kill();
    wait_until("the dead one's socket is replaced", || pid_at(&socket) == Some(first.id()));
}
