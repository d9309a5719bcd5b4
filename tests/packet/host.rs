//! What other tools do to the host under a running balancer.

use crate::{site::*, under};
use maglev_testkit::{Process, lab::Family::V4, wait_until};

under!(losing_an_address_or_a_route_detaches_nothing: l2_xdp = "l2" "xdp", nat_tc = "nat" "tc");

fn losing_an_address_or_a_route_detaches_nothing(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let _servers = site.servers();
    let balancer = site.start(&site.service(V4, [0], "health.kind = \"none\""));
    let (host, (stream, _)) = (site.host(), site.connect(V4));
    let programs =
        || host.sh("ip link show eth0 | grep xdp || true; tc filter show dev eth0 ingress");
    let before = programs();
    let monitor = Process::spawn(host.command("tc").arg("monitor"));

    // A container's bridge comes, and the card loses its addresses, as it does with its carrier.
    host.sh("ip address flush dev eth0; ip link add docker0 up type bridge");
    host.address("docker0", "172.17.0.1/16");
    wait_until("the bridge is served", || {
        host.sh("tc filter show dev docker0 ingress").contains("maglev")
    });
    assert_eq!(programs(), before);
    host.sh("ip link delete docker0; ip address add 10.0.0.2/24 dev eth0");
    assert_echoes(&stream, 1000);
    assert_eq!(programs(), before);

    // Nor does a new process move it, though it finds no address there.
    host.sh("ip address flush dev eth0; ip link add other up type bridge");
    host.address("other", "172.17.0.1/16");
    if hook == "tc" {
        balancer.ask(&["upgrade"]);
        assert!(programs().contains("maglev"));
    }
    assert!(
        !monitor.output().lines().any(|l| l.starts_with("deleted filter") && l.contains("eth0"))
    );
}
