//! Makes each change of the table under live flows, in each way, and judges what it does to them.
//!
//! A case is named `MODE/CHANGE/WAY`, or `MODE/CHANGE/WAY/back` when it undoes the change. With
//! `MAGLEV_CASE` set, only the cases whose names contain its value run.

use crate::{
    config::{Config, Mode, SERVICES},
    flows::check_all,
    site::{Running, Site, Way},
    table::{Change, Direction, changes},
};
use maglev_testkit::{lab::Family::V4, rig::is_served};
use std::time::{Duration, Instant};

struct Case<'a> {
    name: String,
    change: &'a Change,
    way: Way,
    from: Config,
    to: Config,
}

fn cases(mode: Mode, change: &Change) -> Vec<Case<'_>> {
    // A proxy's connections end with its process.
    let ways: &[_] = match mode {
        Mode::Proxy => &[Way::Reload, Way::Upgrade],
        _ => &[Way::Reload, Way::Upgrade, Way::Kill, Way::Stop],
    };
    let case = |way: Way, is_back: bool| {
        let (before, after) = change.configs(mode);
        let (from, to, suffix) =
            if is_back { (after, before, "/back") } else { (before, after, "") };
        Case { name: format!("{mode}/{}/{way}{suffix}", change.name), change, way, from, to }
    };
    let each_way = |is_back| ways.iter().map(move |&way| case(way, is_back));
    match change.direction {
        Direction::Either => {
            ways.iter().enumerate().map(|(n, &way)| case(way, n % 2 == 1)).collect()
        }
        Direction::Both => each_way(false).chain(each_way(true)).collect(),
        Direction::Forward => each_way(false).collect(),
    }
}

enum Verdict {
    Harmless,
    Refused(String),
    EndsFlows(&'static str),
}

struct Walk<'a> {
    site: &'a Site,
    /// Starting a balancer takes most of the time, so a case goes on with this one if it can.
    running: Option<Running<'a>>,
    cases_run: usize,
    failures: Vec<String>,
}

impl<'a> Walk<'a> {
    fn run(&mut self, case: &Case) {
        let start = Instant::now();
        let mut running = self.balancer_for(case);
        let verdict = judge(self.site, &mut running, case);
        let line = match &verdict {
            Ok(Verdict::Harmless) => "harmless".into(),
            Ok(Verdict::Refused(why)) => format!("refused: {}", why.lines().last().unwrap_or("")),
            Ok(Verdict::EndsFlows(why)) => format!("may end flows: {why}"),
            Err(why) => format!("FAILED: {why}"),
        };
        let line = format!("{} ({:.1?}): {line}", case.name, start.elapsed());
        println!("{line}");
        self.cases_run += 1;
        match verdict {
            Err(_) => self.failures.push(line),
            Ok(Verdict::Refused(_)) => {
                self.running = Some(running);
                self.run_for_each_service(case);
            }
            // Otherwise the next case needs flows that began under its own config.
            Ok(_)
                if case.change.direction == Direction::Either
                    || case.change.ends_flows.is_some() =>
            {
                self.running = Some(running);
            }
            Ok(_) => {}
        }
    }

    /// One service's refusal could hide that the same change breaks the other service's flows.
    fn run_for_each_service(&mut self, case: &Case) {
        for service in SERVICES {
            let to = case.from.with_service_of(&case.to, service);
            if to != case.from && to != case.to {
                let name = format!("{}/{service}", case.name);
                self.run(&Case { name, to, from: case.from.clone(), ..*case });
            }
        }
    }

    fn balancer_for(&mut self, case: &Case) -> Running<'a> {
        // The packet path gets an address that is only routed to it, unless the proxy needs it too.
        let holds_address = case.from.uses_proxy() || case.to.uses_proxy();
        let fits = |running: &Running| {
            running.config == case.from && running.holds_address == holds_address
        };
        let reused = self.running.take().filter(fits);
        reused.unwrap_or_else(|| self.site.start(&case.from, holds_address))
    }
}

fn judge(site: &Site, running: &mut Running, case: &Case) -> Result<Verdict, String> {
    let Case { change, way, to, .. } = case;
    let warned = match way {
        Way::Reload | Way::Upgrade => Some(running.plan_refuses(to)?),
        Way::Kill | Way::Stop => None,
    };
    let verdict = match (running.change(to, *way)?, change.ends_flows) {
        (Some(why), _) if !change.may_be_refused => return Err(format!("refused: {why}")),
        (Some(why), _) if warned == Some(false) => {
            return Err(format!("refused with no warning from plan: {why}"));
        }
        (Some(why), _) => Verdict::Refused(why),
        // An upgrade can change settings that a reload cannot.
        (None, _) if warned == Some(true) && *way == Way::Reload => {
            return Err("accepted, though plan said that it would be refused".into());
        }
        (None, None) => Verdict::Harmless,
        (None, Some(why)) => {
            running.flows.clear();
            if change.closes_service {
                reopen(site, running, case)?;
            }
            Verdict::EndsFlows(why)
        }
    };
    let what = if matches!(verdict, Verdict::Refused(_)) { "refused" } else { "accepted" };
    running.wait_for_checks()?;
    check_all(&running.flows).map_err(|broken| format!("{what}, and broke {broken}"))?;
    running.open_new_flows().map_err(|why| format!("{what}, and then failed {why}"))?;
    Ok(verdict)
}

/// Checks that the service is closed, and then undoes the change in the same way.
fn reopen(site: &Site, running: &mut Running, case: &Case) -> Result<(), String> {
    if is_served(&site.rig.lab.client, V4.service(), Duration::from_millis(100)) {
        return Err("accepted, but new clients are still served".into());
    }
    match running.change(&case.from, case.way)? {
        Some(why) => Err(format!("the way back is refused: {why}")),
        None => Ok(()),
    }
}

fn walk(mode: Mode) {
    let wanted = std::env::var("MAGLEV_CASE").unwrap_or_default();
    // A case for one service runs after the case for both.
    let wanted = wanted.trim_end_matches("/tcp").trim_end_matches("/udp");
    let site = Site::new();
    let mut walk = Walk { site: &site, running: None, cases_run: 0, failures: Vec::new() };
    for change in changes(mode) {
        for case in cases(mode, &change).iter().filter(|case| case.name.contains(wanted)) {
            walk.run(case);
        }
        walk.running = None;
    }
    let Walk { cases_run, failures, .. } = { walk };
    // Otherwise a failure would print the output of all the site's processes.
    drop(site);
    assert!(cases_run > 0, "no case of {mode} has {wanted:?} in its name");
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
}

macro_rules! walks {
    ($($name:ident: $mode:ident),*) => {$(
        #[test]
        #[ignore = "needs root, nginx and openssl"]
        fn $name() {
            walk(Mode::$mode);
        }
    )*};
}

walks!(proxy: Proxy, nat: Nat, tracked: Tracked, untracked: Untracked, second_chance: SecondChance);
