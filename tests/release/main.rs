//! Today's build takes over from each release in `commits.txt`, under live flows, and loses
//! nothing.
//!
//! The tests use only the binaries, so they hold whatever the pinned state looks like.

mod flows;
mod site;

use flows::{Flow, check_all, with_traffic};
use maglev_testkit::{Balancer, Signal, stdout_of, wait_until};
use serde_json::{Value, json};
use site::{Mode, Site, TestService};
use std::{collections::BTreeMap, path::PathBuf, process::Command};

/// These backends are drained one after the other, so some slots move twice. For a while, a packet
/// that has no flow entry goes to one earlier owner of its slot, which would hide a lost entry.
const DRAINED: [&str; 2] = ["0", "1"];
/// This backend's flows send nothing during the change, so no packet can rebuild their state, and
/// its counters cannot climb back unseen.
const QUIET: &str = DRAINED[0];

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Upgrade,
    KillAndStart,
}

impl Way {
    /// A proxy's flows and counters end with its process.
    fn keeps(self, service: &TestService) -> bool {
        self == Self::Upgrade || service.mode != Mode::Proxy
    }
}

fn take_over_from_each_release(way: Way, hook: &str) {
    for commit in include_str!("commits.txt").lines().filter(|line| !line.starts_with('#')) {
        println!("from {commit}");
        take_over(commit, way, hook);
    }
}

fn take_over(commit: &str, way: Way, hook: &str) {
    let site = Site::new(&build_release(commit));
    // This release refuses `allow` under `nat`, and every later one requires it.
    let mut balancer = site.start(&site.config(hook, commit != "05b28ad"));
    let kept: Vec<_> = site.services.iter().filter(|service| way.keeps(service)).collect();
    let mut flows = open_flows_and_drain(&site, &balancer);
    flows.retain(|flow| way.keeps(flow.service));
    balancer.ask(&["withdraw"]);
    site.cause_drops(&balancer);
    check_all(&flows);
    let before = balancer.status();
    assert!(before["version"].as_str().unwrap().ends_with(commit), "{}", before["version"]);

    site.install(env!("CARGO_BIN_EXE_maglev").as_ref());
    balancer.write_config(&site.config(hook, true));
    let (quiet, busy): (Vec<_>, Vec<_>) = flows.into_iter().partition(|f| f.backend() == QUIET);
    let mut opened = with_traffic(&site, &kept, &busy, || match way {
        Way::Upgrade => drop(balancer.ask(&["upgrade"])),
        Way::KillAndStart => {
            balancer.end(Signal::KILL);
            balancer.try_start().unwrap();
        }
    });

    let after = balancer.status();
    assert_eq!(after["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(after["overrides"], before["overrides"]);
    assert_no_count_fell(&all_drops(&before), &all_drops(&after), "drops");
    for service in &kept {
        assert_same_table_and_counts(&before, &after, service);
        wait_for_live_flows(&balancer, service, &quiet);
    }
    for service in &site.services {
        opened.extend((0..10).map(|_| Flow::open(&site, service)));
    }
    for flow in &opened {
        assert!(!DRAINED.contains(&flow.backend()), "{flow} began on a drained backend");
    }
    let flows: Vec<_> = [quiet, busy, opened].into_iter().flatten().collect();
    check_all(&flows);
    assert_still_withdrawn(&site, &balancer);

    // The adopted state must also last through the new build's own changes.
    for service in &site.services {
        balancer.ask(&["backend", "enable", &service.name, QUIET]);
    }
    balancer.ask(&["upgrade"]);
    check_all(&flows);
}

fn build_release(commit: &str) -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/build-release");
    stdout_of(Command::new(script).arg(commit)).trim().into()
}

/// Gives each service flows on all four backends, and drains two of those.
fn open_flows_and_drain<'a>(site: &'a Site, balancer: &Balancer) -> Vec<Flow<'a>> {
    let mut all = Vec::new();
    for service in &site.services {
        let mut flows: Vec<Flow> = Vec::new();
        for backend in ["0", "1", "2", "3"] {
            while flows.iter().filter(|flow| flow.backend() == backend).count() < 6 {
                assert!(flows.len() < 500, "{} does not use backend {backend}", service.name);
                flows.push(Flow::open(site, service));
            }
            if DRAINED.contains(&backend) {
                balancer.ask(&["backend", "drain", &service.name, backend]);
            }
        }
        all.extend(flows);
    }
    all
}

/// The element of a list in status that has this name.
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|element| element["name"] == name);
    found.unwrap_or_else(|| panic!("{name} is not in {list}"))
}

fn assert_same_table_and_counts(
    before: &Value,
    after: &Value,
    TestService { name, .. }: &TestService,
) {
    let [before, after] = [before, after].map(|status| named(&status["services"], name));
    assert_eq!(after["fingerprint"], before["fingerprint"], "{name}");
    assert_no_count_fell(&before["traffic"], &after["traffic"], name);
    let [before, after] = [before, after].map(|service| named(&service["backends"], QUIET));
    assert_eq!(after["draining"], true, "{name}");
    assert_ne!(before["traffic"]["bytes_in"], 0, "{name}");
    assert_no_count_fell(&before["traffic"], &after["traffic"], &format!("{name}/{QUIET}"));
}

/// Drops by reason. Releases differ in whether they count a drop for its service.
fn all_drops(status: &Value) -> Value {
    let mut sums = BTreeMap::<_, u64>::new();
    for part in status["services"].as_array().unwrap().iter().chain([status]) {
        for (reason, count) in part["drops"].as_object().unwrap() {
            *sums.entry(reason).or_default() += count.as_u64().unwrap();
        }
    }
    json!(sums)
}

fn assert_no_count_fell(before: &Value, after: &Value, what: &str) {
    for (key, count) in before.as_object().unwrap().iter().filter(|(key, _)| *key != "live_flows") {
        let now = after[key].as_u64().unwrap_or(0);
        assert!(now >= count.as_u64().unwrap(), "{what}: {key} fell from {count} to {now}");
    }
}

/// `maglev backend drain --wait` relies on this count.
fn wait_for_live_flows(balancer: &Balancer, service: &TestService, quiet: &[Flow]) {
    let open = quiet.iter().filter(|flow| flow.service.name == service.name).count();
    wait_until(&format!("{} counts {open} flows on backend {QUIET}", service.name), || {
        let status = balancer.status();
        let service = named(&status["services"], &service.name);
        service["counts_flows"] == false
            || named(&service["backends"], QUIET)["traffic"]["live_flows"] == open
    });
}

fn assert_still_withdrawn(site: &Site, balancer: &Balancer) {
    assert_eq!(balancer.status()["announcements"]["withdrawn"], true);
    assert!(!site.has_routes());
    balancer.ask(&["announce"]);
    wait_until("the routes are back", || site.has_routes());
}

macro_rules! cases {
    ($($name:ident: $way:ident, $hook:literal;)*) => {$(
        #[test]
        #[ignore = "needs root, and the repository's history"]
        fn $name() {
            take_over_from_each_release(Way::$way, $hook);
        }
    )*};
}

cases! {
    an_upgrade_loses_nothing_at_xdp: Upgrade, "xdp";
    an_upgrade_loses_nothing_at_tc: Upgrade, "tc";
    a_kill_and_a_start_lose_nothing_at_xdp: KillAndStart, "xdp";
    a_kill_and_a_start_lose_nothing_at_tc: KillAndStart, "tc";
}
