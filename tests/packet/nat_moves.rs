//! NAT's flows move to a table of another size, on the bench and under real traffic.

use crate::{bench::*, nat::*, site::*, under};
use maglev_lb::kernel::{Maps, SessionMove};
use maglev_packet::state::{Arrays, Map, nat};
use maglev_testkit::{
    Load, LoadShape,
    lab::Family::{self, V4},
    packets::*,
    wait_until,
};
use std::{collections::BTreeSet, sync::Arc};

/// Moves the flows, and calls `between` after the first copy, the second copy and the swap.
fn resize(bench: &mut Bench, rows: u32, mut between: impl FnMut(&mut Bench, usize)) {
    let new = Arc::new(bench.path.maps.with_nat_table_in_memory(rows));
    let mut moving = SessionMove::begin(bench.path.maps.clone(), new.clone()).unwrap();
    between(bench, 0);
    moving.copy_again().unwrap();
    between(bench, 1);
    bench.path.maps = new;
    between(bench, 2);
    moving.finish();
}

fn exported(maps: &Maps) -> Vec<nat::NatFlow> {
    let mut flows: Vec<_> =
        (0..maps.rows(Map::Sessions)).filter_map(|row| nat::export(maps, row)).collect();
    flows.sort_by_key(|flow| (flow.reply.source, flow.reply.destination_port));
    flows
}

#[test]
fn a_move_to_any_size_keeps_all_that_is_known_of_each_flow() {
    let mut random = fastrand::Rng::with_seed(13);
    let mut bench = Bench::new(Place::Native, 4096, &pool(0..3, ""));
    let mut open = Vec::new();
    for round in 0..8 {
        for n in round * 100..round * 100 + 100 {
            let syn = Segment::new(SYN, random.u32(..), 0);
            let flow = Connection::begin(&mut bench, stranger(n), V4.service(), &syn);
            match n % 5 {
                0 => {}
                1 => flow.complete(&mut bench).close_from_backend(&mut bench),
                2 => flow.complete(&mut bench).ask(&mut bench, FIN | ACK, 1, 1),
                _ => open.push(flow.complete(&mut bench)),
            }
        }
        bench.wait(random.u32(..50));
        let (before, live) = (exported(&bench.path.maps), bench.live_flows());
        resize(&mut bench, random.u32(1024..5000), |_, _| {});
        assert_eq!((exported(&bench.path.maps), bench.live_flows()), (before, live));
        open.iter().for_each(|flow| flow.works(&mut bench));
    }
}

#[test]
fn no_port_is_given_out_twice_after_flows_were_moved_off_their_home_rows() {
    let mut bench = bench(Place::Native, "protocol = 'udp'\nidle_timeout = '1s'");
    bench.path.maps.root().unwrap().set_host_ports(1724, u16::MAX);
    let asked: Vec<_> = (0..600).map(|n| query(&mut bench, n).unwrap()).collect();
    resize(&mut bench, 1024, |_, _| {});
    for (n, &source) in (0..).zip(&asked).step_by(2) {
        assert_eq!(reply(&mut bench, source), Some(stranger(n).ip()));
    }
    // The flows expire. Those that await a reply still hold their ports.
    bench.wait(5);
    let later: BTreeSet<_> = (600..1500).filter_map(|n| query(&mut bench, n)).collect();
    assert!(later.len() > 100 && asked.iter().skip(1).step_by(2).all(|held| !later.contains(held)));
}

#[test]
fn a_handshake_or_a_close_may_straddle_any_step_of_a_move() {
    for first in 0..3 {
        for second in first..3 {
            let mut bench = bench(Place::Native, "");
            let closing = Connection::open(&mut bench, stranger(0), 0);
            let opening =
                Connection::begin(&mut bench, stranger(1), V4.service(), &Segment::new(SYN, 7, 0));
            resize(&mut bench, 1024, |bench, step| {
                if step == first {
                    opening.answer(bench, SYN | ACK, 0, 1);
                    closing.ask(bench, FIN | ACK, 1, 1);
                }
                if step == second {
                    opening.ask(bench, ACK, 1, 1);
                    closing.answer(bench, FIN | ACK, 1, 2);
                    closing.ask(bench, ACK, 2, 2);
                }
            });
            bench.wait(1000);
            assert_eq!(bench.live_flows(), 1, "steps {first} and {second}");
            opening.works(&mut bench);
        }
    }
}

#[test]
fn new_flows_wait_during_a_move_and_not_after_it_fails_or_its_daemon_dies() {
    let mut bench = bench(Place::Native, "");
    resize(&mut bench, 4096, |bench, _| assert_eq!(bench.send(&syn_from(0)), Fate::Dropped));
    assert_eq!(bench.drops("resizing"), 3);
    let all: Vec<_> = (0..1100).map(|n| Connection::open(&mut bench, stranger(n), 0)).collect();
    let begin = |bench: &Bench, rows| {
        let maps = &bench.path.maps;
        SessionMove::begin(maps.clone(), maps.with_nat_table_in_memory(rows).into())
    };
    assert!(begin(&bench, 1024).is_err_and(|error| error.to_string().contains("would not fit")));
    Connection::open(&mut bench, stranger(2000), 0);
    std::mem::forget(begin(&bench, 2048).unwrap());
    bench.wait(3);
    Connection::open(&mut bench, stranger(2001), 0);
    all.iter().for_each(|flow| flow.works(&mut bench));
}

#[test]
fn flows_that_change_and_open_during_the_first_copy_still_fit() {
    let mut bench = bench(Place::Native, "");
    let mut all: Vec<_> = (0..400).map(|n| Connection::open(&mut bench, stranger(n), 0)).collect();
    resize(&mut bench, 1024, |bench, step| {
        if step == 0 {
            // Once the hold has lapsed, this looks like traffic that the first copy has missed.
            bench.wait(40);
            all.iter().for_each(|flow| flow.works(bench));
            all.extend((400..600).map(|n| Connection::open(bench, stranger(n), 0)));
        }
    });
    all.iter().for_each(|flow| flow.works(&mut bench));
}

under!(flows_changes_under_live_traffic: tc = "nat" "tc", xdp = "nat" "xdp");

fn flows_changes_under_live_traffic(forward: &'static str, hook: &'static str) {
    let site = Site::new(forward, hook, 2);
    let _servers = site.servers();
    let mut balancer = site.start(&site.services(false));
    let sized =
        |flows: u64| site.config(&site.services(false)).replace("16384", &flows.to_string());
    let families = Family::BOTH.into_iter().cycle().take(200);
    let idle: Vec<_> = families
        .map(|family| (site.connect(family).0, site.lab.client.udp(family.service())))
        .collect();
    let sources = |balancer: &maglev_testkit::Balancer| {
        idle.iter().for_each(|(tcp, udp)| (assert_echoes(tcp, 10), assert_udp_echoes(udp, 10)).1);
        let flows: Vec<serde_json::Value> =
            serde_json::from_str(&balancer.ask(&["flows", "--json"])).unwrap();
        let udp = flows.iter().filter(|flow| flow["service"].as_str().unwrap().starts_with("udp"));
        udp.map(|flow| format!("{} {}", flow["client"], flow["source"])).collect::<BTreeSet<_>>()
    };
    let before = sources(&balancer);
    balancer.reload(&sized(1024));
    assert_eq!(sources(&balancer), before);

    balancer.reload(&sized(50_001));
    let load = Load::start(&site.lab.client, V4.service(), LoadShape::default());
    for (flows, way) in
        [(300_007, "reload"), (70_001, "upgrade"), (200_003, "restart"), (60_013, "reload")]
    {
        load.wait_for_progress();
        balancer.write_config(&sized(flows));
        if way == "restart" {
            balancer.kill();
            balancer.restart();
        } else {
            balancer.ask(&[way]);
        }
        wait_until("the size is in effect", || {
            balancer.status()["flow_table"]["capacity"] == flows
        });
        assert_eq!(sources(&balancer), before, "{way}");
    }
    load.finish().assert_clean();
    assert_eq!(drops(&balancer, "unknown_flow"), 0);

    let _more: Vec<_> = (0..700).map(|_| site.connect(V4)).collect();
    balancer.reload(&sized(1024));
    wait_until("it says that they do not fit", || {
        balancer.process.output().contains("would not fit")
    });
    assert_eq!(balancer.status()["flow_table"]["capacity"], 60_013);
    assert_eq!(sources(&balancer), before);
}
