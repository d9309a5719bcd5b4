//! Upgrades under a service manager. `tests/systemd` has the real one.

use super::*;
use maglev_testkit::{PATIENCE, Process, free_address};
use std::{fs, os::unix::net::UnixDatagram};

fn parent_of(pid: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim().into()
}

#[test]
fn a_failed_upgrade_changes_nothing_and_a_successor_is_an_orphan_when_it_is_named() {
    let (a, listen, folder) = (Backend::local("a"), free_address(), tempfile::tempdir().unwrap());
    let [file, notify, socket] = ["file", "notify", "socket"].map(|name| folder.path().join(name));
    let admin = format!("[admin]\nhttp = false\nsocket = {socket:?}\nstate_dir = \"state\"");
    let config = web(listen, &[&a], &admin);
    fs::write(&file, &config).unwrap();
    let manager = UnixDatagram::bind(&notify).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let message = || {
        let mut text = [0; 64];
        let len = maglev_testkit::uninterrupted(|| manager.recv(&mut text)).unwrap();
        String::from_utf8_lossy(&text[..len]).trim().to_owned()
    };
    let mut run = Command::new(MAGLEV);
    let old = Process::spawn(run.args(["run", "-c"]).arg(&file).env("NOTIFY_SOCKET", &notify));
    assert_eq!(message(), "READY=1");
    let (held, _) = connect(listen);
    let mut upgrade = Command::new(MAGLEV);
    upgrade.args(["upgrade", "--socket"]).arg(&socket);

    let taken = service("taken", a.address, &[format!("\"{}\"", free_address())], "");
    fs::write(&file, taken + &config).unwrap();
    assert_has(&refusal(&mut upgrade), "cannot listen on");

    fs::write(&file, &config).unwrap();
    // A request that is never finished keeps the old process for a moment after the handover.
    let _idler = std::os::unix::net::UnixStream::connect(&socket).unwrap();
    let mut upgrading = Process::spawn(&mut upgrade);
    let named = message();
    let new = named.strip_prefix("MAINPID=").expect(&named);
    let parent = parent_of(new);
    assert_ne!(parent, old.id().to_string());
    assert_ne!(parent_of(&parent), old.id().to_string());
    assert!(upgrading.wait().success() && echoes(&held));
    assert_eq!(Client { socket: Some(socket) }.status(None).unwrap().pid.to_string(), new);
}
