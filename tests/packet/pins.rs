//! What outlives the daemon: XDP's stages, and maps that are missing or of another version.

use crate::{site::*, under};
use maglev_testkit::{Balancer, lab::Family::V4};
use std::{fs, path::PathBuf};

fn pins(site: &Site) -> PathBuf {
    site.host().run(|| maglev_lb::kernel::pin_folder(None)).unwrap()
}

under!(a_killed_daemons_stages_go_on_forwarding: nat = "nat" "xdp", ipip = "ipip" "xdp");

fn a_killed_daemons_stages_go_on_forwarding(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 1);
    let _servers = site.servers();
    // With `allow`, even direct return's SYNs need the later stages.
    let service = site.service(V4, [0], &format!("allow = '{}'", V4.client()));
    for pins_die in [false, true] {
        let mut balancer = site.start(&service);
        let (stream, _) = site.connect(V4);
        balancer.kill();
        if pins_die {
            // The kernel then empties XDP's array of stages, and TC does their work.
            fs::remove_dir_all(pins(&site)).unwrap();
        } else {
            site.host().sh("tc filter delete dev eth0 ingress");
        }
        assert_echoes(&stream, 100_000);
        if site.is_direct() || pins_die {
            assert_echoes(&site.connect(V4).0, 100_000);
        }
    }
}

under!(a_start_makes_missing_maps_and_refuses_flows_that_it_cannot_read: nat = "nat" "tc", l2 = "l2" "tc");

fn a_start_makes_missing_maps_and_refuses_flows_that_it_cannot_read(
    forward: &'static str,
    hook: &'static str,
) {
    let site = Site::new(forward, hook, 2);
    let _servers = site.servers();
    let mut balancer = site.start(&site.service(V4, [0], ""));
    let (stream, _) = site.connect(V4);
    balancer.reload(&site.config(&site.service(V4, [1], "")));
    let pin = |name| pins(&site).join(name);

    // As a release leaves them that has two maps fewer, and an older version of a third.
    balancer.kill();
    ["MAGLEV_DROPS", "MAGLEV_IN_USE"].map(pin).iter().for_each(|pin| fs::remove_file(pin).unwrap());
    fs::rename(pin("MAGLEV2_SYNS"), pin("MAGLEV_SYNS")).unwrap();
    balancer.restart();
    assert_eq!(balancer.status()["flow_table"]["used"], 1);
    assert_echoes(&stream, 10);
    assert!(
        ["MAGLEV_DROPS", "MAGLEV_IN_USE", "MAGLEV2_SYNS"].map(pin).iter().all(|pin| pin.exists())
    );
    assert!(pin("MAGLEV_SYNS").exists(), "the old process needs it if an upgrade fails");

    // As a later release leaves them, once its programs are gone. NAT's index is lost too.
    balancer.kill();
    site.host().sh("tc filter delete dev eth0 ingress");
    fs::remove_file(pin("MAGLEV_INDEX")).unwrap();
    fs::rename(pin("MAGLEV_SESSIONS"), pin("MAGLEV9_SESSIONS")).unwrap();
    let mut refused =
        Balancer::spawn(site.host(), MAGLEV, &site.config(&site.service(V4, [1], "")));
    assert!(!refused.process.wait().success());
    let said = refused.process.output();
    assert!(said.contains("MAGLEV9_SESSIONS has layout 9"), "{said}");
    fs::rename(pin("MAGLEV9_SESSIONS"), pin("MAGLEV_SESSIONS")).unwrap();
    balancer.restart();
    assert_echoes(&stream, 10);
}
