//! networkd, which removes what it did not configure, and drops an address with its carrier.

use crate::*;
use std::time::{Duration, Instant};

/// How long the emulated card takes to get its carrier back.
const RESET: Duration = Duration::from_secs(3);
/// A card that has been left alone for this long has settled.
const QUIET: Duration = Duration::from_secs(6);

fn nat(name: &str, listen: SocketAddr, rest: &str) -> String {
    service(name, listen, &format!("forward = \"nat\"\nallow = \"everyone\"\n{rest}"))
}

#[test]
#[ignore = "needs root and QEMU"]
fn routes_an_announced_address_and_forwarding_outlast_a_restart_of_networkd() {
    let guest = Guest::boot();
    let _servers = [0, 1].map(|n| guest.lab.server(n, false));
    let [announced, by_proxy] = ["10.0.0.50:80", "10.100.0.2:80"].map(|a| a.parse().unwrap());
    let services = [
        nat("routed", V4.service(), ""),
        nat("announced", announced, "announce_address = true"),
        service("proxied", by_proxy, "free_bind = true"),
        "[fleet]\nroute_table = 100\n[packet]\nflows = 16384".into(),
    ];
    guest.configure(&services.concat());
    guest.sh("systemctl start maglev");
    let routes = || guest.sh("ip route show table all | grep 'table 100' || true");
    wait_until("the routes are there", || routes().lines().count() == 3);
    let before = routes();
    let held = [V4.service(), announced].map(|to| connect(&guest, to));

    guest.sh("systemctl restart systemd-networkd");
    // networkd has cleaned up by the time that it calls the card configured.
    guest.sh("/lib/systemd/systemd-networkd-wait-online -i eth0");
    wait_until("the routes are back", || routes() == before);
    guest.lab.router.ip("neighbour flush all");
    held.iter().for_each(assert_echoes);
    for to in [V4.service(), announced] {
        assert_echoes(&connect(&guest, to));
    }
    guest.sh("maglev ready");
}

/// Does what Intel's drivers do: drops the carrier for a while whenever the XDP program changes.
/// Returns how often that happened, once the card has been quiet.
fn reset_at_each_xdp_change(guest: &Guest) -> usize {
    let program = || guest.sh("ip link show eth0 | grep -o 'prog/xdp id [0-9]*' || true");
    let (mut last, mut resets, mut has_carrier) = (String::new(), 0, true);
    let mut since = Instant::now();
    loop {
        let now = program();
        if now != last {
            (last, resets, has_carrier, since) = (now, resets + 1, false, Instant::now());
            assert!(resets <= 4, "the card keeps being reset");
            guest.set_carrier(false);
            wait_until("networkd drops the address", || !guest.has_address("10.0.0.2"));
        } else if !has_carrier && since.elapsed() > RESET {
            guest.set_carrier(true);
            wait_until("networkd adds the address", || guest.has_address("10.0.0.2"));
            (has_carrier, since) = (true, Instant::now());
        } else if since.elapsed() > QUIET && guest.unit("ActiveState") != "activating" {
            return resets;
        }
    }
}

#[test]
#[ignore = "needs root and QEMU"]
fn a_card_that_loses_its_carrier_at_each_xdp_change_settles_and_forwards() {
    let guest = Guest::boot();
    let _servers = [0, 1].map(|n| guest.lab.server(n, false));
    guest.configure(&nat("web", V4.service(), "[packet]\nhook = \"auto\"\nflows = 16384"));
    guest.sh("systemctl start --no-block maglev");
    assert_eq!(reset_at_each_xdp_change(&guest), 1);
    wait_until("it is ready", || guest.sh("maglev ready || true") == "ready");
    assert_echoes(&connect(&guest, V4.service()));
}
