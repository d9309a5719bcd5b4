//! Starting, reloading, upgrading and stopping.

use crate::*;
use std::env;

/// Stops the unit, which must wait for `held` and end well once that is closed.
#[track_caller]
fn assert_stop_drains(guest: &Guest, held: TcpStream) {
    guest.sh("systemctl stop --no-block maglev");
    wait_until("it stops accepting", || guest.lab.client.connect(proxied()).is_err());
    assert_eq!(guest.unit("SubState"), "stop-sigterm");
    assert_echoes(&held);
    drop(held);
    wait_until("the unit has stopped", || guest.unit("ActiveState") != "deactivating");
    assert_eq!(guest.unit("Result"), "success");
}

#[test]
#[ignore = "needs root and QEMU"]
fn a_stop_drains_whether_or_not_the_balancer_was_upgraded() {
    let guest = Guest::boot();
    let _servers = [0, 1].map(|n| guest.lab.server(n, false));
    guest.configure(&service("web", proxied(), "[proxy]\nshutdown_timeout = \"50s\""));
    for upgrades in 0..3 {
        let old = env::var("MAGLEV_OLD_BINARY").ok();
        old.iter().for_each(|old| guest.install(old));
        guest.sh("systemctl start maglev");
        let held = connect(&guest, proxied());
        old.iter().for_each(|_| guest.install(&guest::binary()));
        for _ in 0..upgrades {
            let said = guest.sh("maglev upgrade");
            assert!(said.ends_with(&format!("process {}", guest.unit("MainPID"))), "{said}");
            guest.sh("systemctl reload maglev");
            assert_echoes(&held);
        }
        assert_stop_drains(&guest, held);
    }
}

#[test]
#[ignore = "needs root and QEMU"]
fn the_agent_starts_under_its_unit_and_stays_attached_after_a_stop() {
    let guest = Guest::boot();
    guest.sh("echo 'OPTIONS=--interface eth0 --allow 10.0.0.0/24' >/etc/default/maglev-agent");
    guest.sh("systemctl start maglev-agent; systemctl stop maglev-agent");
    assert_eq!(guest.sh("systemctl show --value -p Result maglev-agent"), "success");
    assert!(guest.sh("tc filter show dev eth0 ingress").contains("bpf"));
}
