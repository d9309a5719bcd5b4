//! Direct return over time: which backend a flow's packets reach as the table changes.

use crate::{bench::*, direct::*};
use maglev_packet::{HashOn, Protocol, flow_hash};
use maglev_testkit::{lab::Family::V4, packets::*};

everywhere!(a_flow_goes_where_the_proxy_would_send_it);
fn a_flow_goes_where_the_proxy_would_send_it(place: Place) {
    for (keys, on) in [("", HashOn::FiveTuple), ("hash_on = \"source\"", HashOn::Source)] {
        let mut bench = bench(place, 0..5, keys);
        let service = bench.snapshot().services[0].clone();
        for (port, backend) in PORTS.zip(bench.each(SYN, 0)) {
            let hash = flow_hash(on, Protocol::Tcp, client(V4, port), V4.service());
            assert_eq!(usize::from(service.slots()[(hash % 1009) as usize]), backend);
            assert_eq!(service.choose(client(V4, port), V4.service()), Some(backend));
        }
    }
}

everywhere!(syns_leave_the_flow_table_alone_until_slots_move);
fn syns_leave_the_flow_table_alone_until_slots_move(place: Place) {
    let mut bench = bench(place, 0..4, "");
    bench.each(SYN, 0);
    assert_eq!(bench.live_flows(), 0);
    bench.reload(&pool(0..5, ""));
    bench.each(SYN, 10);
    assert!((30..100).contains(&bench.live_flows()), "about a fifth of the slots moved");
    bench.wait(2 * 3600);
    bench.each(SYN, 20);
    assert_eq!(bench.live_flows(), 0);
}

everywhere!(connections_stay_through_any_change_until_they_idle_out);
fn connections_stay_through_any_change_until_they_idle_out(place: Place) {
    let mut bench = bench(place, 0..3, "");
    let first = bench.connect_each(0);
    for next in [
        pool(0..6, ""),
        pool(4..6, ""),
        pool(4..6, "").replace("ipip", "gre"),
        pool(4..6, "").replace("1009", "2003"),
        pool(7..9, "hash_on = \"source\""),
    ] {
        bench.reload(&next);
        bench.wait(3590);
        bench.path.tidy();
        assert_eq!(bench.each(ACK, 5), first);
    }
    assert_eq!(bench.live_flows(), 300);
    bench.wait(3700);
    assert_eq!(bench.live_flows(), 0);
    assert!(bench.each(ACK, 5).iter().all(|&backend| backend >= 7));
}

everywhere!(a_reused_port_reaches_a_live_backend_however_its_last_connection_ended);
fn a_reused_port_reaches_a_live_backend_however_its_last_connection_ended(place: Place) {
    for goodbye in [FIN | ACK, RST, ACK] {
        let mut bench = bench(place, 0..2, "");
        bench.connect_each(0);
        bench.reload(&pool(2..4, ""));
        // The old connections keep their slots marked, long after the move.
        for _ in 0..3 {
            bench.wait(3000);
            bench.each(ACK, 5);
        }
        bench.each(goodbye, 5);
        assert!(bench.connect_each(1000).iter().all(|&backend| backend >= 2));
    }
}

everywhere!(a_handshake_survives_changes_between_its_syn_and_its_ack);
fn a_handshake_survives_changes_between_its_syn_and_its_ack(place: Place) {
    for forgotten in [false, true] {
        let mut bench = bench(place, 0..2, "");
        let first = bench.each(SYN, 0);
        if forgotten {
            bench.flood(SYN, 0..100_000);
        }
        bench.reload(&pool(2..4, ""));
        bench.wait(20);
        bench.reload(&pool(4..6, ""));
        assert_eq!(bench.each(ACK, 1), first);
        bench.wait(600);
        assert_eq!(bench.each(ACK, 1), first);
    }
}

/// Each kind of change that gives flows of backends 0 and 1 another owner.
fn changes() -> [String; 4] {
    let resized = pool(0..2, "").replace("1009", "2003");
    [pool(2..4, ""), pool(0..5, ""), resized, pool(0..2, "hash_on = 'source'")]
}

everywhere!(a_handshake_survives_any_change_in_a_flood);
fn a_handshake_survives_any_change_in_a_flood(place: Place) {
    for next in changes() {
        for (resends, next_again) in [(0, false), (1, false), (3, true)] {
            let mut bench = Bench::new(place, 1 << 20, &pool(0..2, ""));
            let first = bench.each(SYN, 0);
            bench.flood(SYN, 0..40_000);
            bench.reload(&next);
            if next_again {
                bench.reload(&pool(5..7, "").replace("1009", "3001"));
            }
            for _ in 0..resends {
                bench.wait(1);
                assert_eq!(bench.each(SYN, 0), first, "{next}");
            }
            bench.path.restart();
            bench.apply(&bench.snapshot());
            assert_eq!(bench.each(ACK, 1), first, "{next}");
        }
    }
}

everywhere!(a_resent_syn_follows_the_first_under_second_chance);
fn a_resent_syn_follows_the_first_under_second_chance(place: Place) {
    let pool = |backends| pool(backends, "second_chance = true").replace("ipip", "gue");
    let mut bench = Bench::new(place, 1024, &pool(0..2));
    let first = bench.each(SYN, 0);
    bench.reload(&pool(2..4));
    let second = bench.each(SYN, 1000);
    bench.reload(&pool(4..6));
    bench.wait(1);
    assert_eq!((bench.each(SYN, 0), bench.each(SYN, 1000)), (first, second));
    assert!(bench.each(SYN, 2000).iter().all(|&backend| backend >= 4));
}

everywhere!(a_resent_syn_leaves_a_backend_that_is_silent_at_once_and_a_removed_one_in_time);
fn a_resent_syn_leaves_a_backend_that_is_silent_at_once_and_a_removed_one_in_time(place: Place) {
    for is_silent in [true, false] {
        let mut bench = bench(place, [0], "");
        assert_eq!(bench.tcp(1, SYN, 0), 0);
        bench.reload(&pool([1], ""));
        bench.alter(|service| {
            service.silent = is_silent.then_some(V4.backend(0)).into_iter().collect()
        });
        assert_eq!(bench.tcp(1, SYN, 0), usize::from(is_silent));
        for _ in 0..4 {
            bench.wait(2);
            bench.tcp(1, SYN, 0);
        }
        assert_eq!((bench.tcp(1, SYN, 0), bench.tcp(1, ACK, 1)), (1, 1));
    }
}

everywhere!(a_service_that_tracks_flows_again_keeps_each_syn_with_its_ack);
fn a_service_that_tracks_flows_again_keeps_each_syn_with_its_ack(place: Place) {
    let other = service(
        (V4.service().ip(), 81).into(),
        [V4.backend(0).ip()].map(|ip| (ip, 81).into()),
        "forward = 'l2'",
    );
    for between in [other, pool(0..2, "tracking = false")] {
        let mut bench = bench(place, 0..2, "");
        bench.connect_each(0);
        bench.reload(&between);
        bench.reload(&pool(0..6, ""));
        assert!(bench.connect_each(1000).contains(&5));
    }
}

everywhere!(a_half_closed_flow_counts_while_it_downloads_and_keeps_its_backend_while_it_waits);
fn a_half_closed_flow_counts_while_it_downloads_and_keeps_its_backend_while_it_waits(place: Place) {
    let mut bench = bench(place, 0..2, "");
    let first = bench.connect_each(0);
    bench.each(FIN | ACK, 1);
    assert_eq!(bench.live_flows(), 300);
    bench.reload(&pool(2..4, ""));
    // This is also how it looks when the backend has closed first.
    bench.wait(4);
    assert_eq!(bench.live_flows(), 0);
    for round in 1..4 {
        bench.wait(3000);
        bench.path.tidy();
        assert_eq!(
            Vec::from_iter(PORTS.map(|port| bench.acknowledge(port, 2, 1000 * round))),
            first
        );
        bench.wait(100);
        assert_eq!(bench.live_flows(), 300);
    }
}

everywhere!(flows_do_not_return_when_their_deadlines_wrap);
fn flows_do_not_return_when_their_deadlines_wrap(place: Place) {
    for hours in (26..150).step_by(7) {
        for was_forwarding in [false, true] {
            let mut bench = bench(place, 0..2, "");
            bench.connect_each(0);
            bench.path.tidy();
            bench.wait(hours * 3600);
            if was_forwarding {
                bench.tcp(1, ACK, 1);
            }
            bench.path.resume(was_forwarding);
            bench.apply(&bench.snapshot());
            assert_eq!(bench.live_flows(), u64::from(was_forwarding), "after {hours} hours");
        }
    }
}

everywhere!(a_lower_idle_timeout_applies_to_silent_flows_too);
fn a_lower_idle_timeout_applies_to_silent_flows_too(place: Place) {
    let mut bench = bench(place, 0..2, "");
    bench.connect_each(0);
    bench.reload(&pool(0..2, "idle_timeout = '10s'"));
    bench.path.tidy();
    bench.wait(100);
    assert_eq!(bench.live_flows(), 0);
}

#[test]
fn no_new_flow_is_reset_while_a_backend_is_evicted_and_restored() {
    let place = Place::Native;
    let mut bench = bench(place, 0..2, "");
    let snapshot = bench.snapshot();
    let evicted = Bench::new(place, 1024, &pool([1], "")).snapshot();
    let mut evicted = maglev_lb::snapshot::Snapshot::clone(&evicted);
    std::sync::Arc::make_mut(&mut evicted.services[0]).evicted = vec![V4.backend(0)];
    let (evicted, maps) = (std::sync::Arc::new(evicted), bench.path.maps.clone());
    std::thread::scope(|scope| {
        let changes =
            scope.spawn(|| (0..300).for_each(|n| bench.apply([&evicted, &snapshot][n % 2])));
        for port in (1..u16::MAX).cycle().take_while(|_| !changes.is_finished()) {
            let syn = Ip::tcp(client(V4, port), V4.service(), &Segment::new(SYN, 0, 0));
            let mut memory = [&[0; 64], &syn.frame(BALANCER, ROUTER, 0)[..]].concat();
            let verdict = maglev_packet::stages::balance(
                &mut maglev_packet::wire::Buffer::new(&mut memory, 64),
                &*maps,
            );
            assert_ne!(verdict, maglev_packet::Verdict::Reply);
        }
    });
}

everywhere!(a_closed_flow_stops_counting_but_its_port_can_carry_another);
fn a_closed_flow_stops_counting_but_its_port_can_carry_another(place: Place) {
    let mut bench = bench(place, 0..2, "");
    let first = bench.connect_each(0);
    bench.each(FIN | ACK, 1);
    PORTS.for_each(|port| _ = bench.acknowledge(port, 2, 2));
    assert_eq!(bench.live_flows(), 0);
    bench.wait(10);
    assert_eq!(bench.connect_each(1000), first);
    assert_eq!(bench.live_flows(), 300);
    bench.reload(&pool(2..4, ""));
    bench.wait(1000);
    assert_eq!(bench.each(ACK, 1001), first);
}

everywhere!(a_half_closed_flow_keeps_its_backend_while_it_acknowledges);
fn a_half_closed_flow_keeps_its_backend_while_it_acknowledges(place: Place) {
    let mut bench = bench(place, 0..2, "");
    let first = bench.connect_each(0);
    bench.each(FIN | ACK, 1);
    bench.reload(&pool(2..4, ""));
    for round in 0..10 {
        bench.wait(100);
        bench.flood(ACK, round * 3000..(round + 1) * 3000);
        assert_eq!(bench.each(ACK, 2), first);
    }
}

everywhere!(floods_evict_no_connection_and_lock_out_no_new_one);
fn floods_evict_no_connection_and_lock_out_no_new_one(place: Place) {
    let mut bench = bench(place, 0..3, "");
    let first = bench.connect_each(0);
    bench.flood(ACK, 0..10_240);
    bench.reload(&pool(3..6, ""));
    bench.flood(SYN, 20_000..30_240);
    bench.wait(100);
    assert_eq!(bench.each(ACK, 5), first);
    let new = bench.tcp(1, SYN, 0);
    assert_eq!((bench.tcp(1, ACK, 1), new >= 3), (new, true));
    bench.reload(&pool(6..9, ""));
    bench.wait(100);
    assert_eq!(bench.tcp(1, ACK, 1), new);
}

everywhere!(a_syn_that_a_full_table_cannot_record_goes_where_its_ack_will);
fn a_syn_that_a_full_table_cannot_record_goes_where_its_ack_will(place: Place) {
    let mut bench = bench(place, 0..2, "");
    let first = bench.connect_each(0);
    // A second packet makes each of these established.
    (0..6000).flat_map(|n| [n, n]).for_each(|n| bench.flood(ACK, n..n + 1));
    bench.reload(&pool(2..4, ""));
    for port in 1..300 {
        assert_eq!(bench.tcp(port, SYN, 0), bench.tcp(port, ACK, 1));
    }
    assert!(bench.path.traffic().flow_table.unwrap().untracked_packets > 300);
    assert_eq!(bench.each(ACK, 5), first);
}

everywhere!(udp_stays_on_a_backend_that_is_removed_and_leaves_one_that_is_evicted);
fn udp_stays_on_a_backend_that_is_removed_and_leaves_one_that_is_evicted(place: Place) {
    let udp = "protocol = \"udp\"";
    let mut bench = bench(place, 0..2, udp);
    let first = bench.datagrams();
    bench.reload(&pool(1..3, udp));
    assert_eq!(bench.datagrams(), first);
    bench.alter(|service| service.evicted = vec![V4.backend(0)]);
    for (before, after) in first.into_iter().zip(bench.datagrams()) {
        assert!(after != 0 && (before == 0 || after == before));
    }
}

everywhere!(an_evicted_backends_connections_are_reset);
fn an_evicted_backends_connections_are_reset(place: Place) {
    let mut bench = bench(place, [0], "");
    bench.connect_each(0);
    bench.reload(&pool([1], ""));
    bench.alter(|service| service.evicted = vec![V4.backend(0)]);
    let (from, to) = (client(V4, PORTS.start), V4.service());
    let answer = bench.pass(&Ip::tcp(from, to, &Segment::new(ACK, 5, 6)));
    assert_eq!(answer.bytes(), Ip::tcp(to, from, &Segment::new(RST, 6, 0)).bytes());
    assert!(bench.connect_each(1000).iter().all(|&backend| backend == 1));
}

everywhere!(a_backends_id_is_held_while_anything_can_name_it);
fn a_backends_id_is_held_while_anything_can_name_it(place: Place) {
    let mut bench = bench(place, 0..2, "");
    let kept = bench.tcp(1, SYN, 0);
    bench.tcp(1, ACK, 1);
    bench.reload(&pool([2], ""));
    bench.wait(59);
    assert_eq!(bench.path.tidy(), 3, "a handshake may still be under way");
    bench.wait(3000);
    assert_eq!(bench.path.tidy(), 2);
    assert_eq!(bench.tcp(1, FIN | ACK, 1), kept);
    bench.acknowledge(1, 2, 2);
    assert_eq!(bench.path.tidy(), 2, "the last packets are still to come");
    bench.wait(200);
    assert_eq!(bench.path.tidy(), 1);
    assert_eq!(bench.path.traffic().services[0].total.packets_in, 4);
}

everywhere!(a_services_totals_keep_the_traffic_of_freed_backends_through_restarts);
fn a_services_totals_keep_the_traffic_of_freed_backends_through_restarts(place: Place) {
    let mut bench = bench(place, 0..2, "");
    for round in 1..5 {
        bench.each(SYN, round);
        bench.reload(&pool(round as usize * 2..round as usize * 2 + 2, ""));
        bench.wait(100);
        assert_eq!(bench.path.tidy(), 2);
        bench.path.restart();
        bench.apply(&bench.snapshot());
        let sent = u64::from(round) * PORTS.len() as u64;
        assert_eq!(bench.path.traffic().services[0].total.packets_in, sent);
    }
}

everywhere!(a_restart_adopts_flows_and_serves_the_old_table_until_it_has_a_new_one);
fn a_restart_adopts_flows_and_serves_the_old_table_until_it_has_a_new_one(place: Place) {
    let mut bench = bench(place, 0..3, "");
    let first = bench.connect_each(0);
    bench.path.restart();
    bench.alter(|service| (service.starting, service.table) = (true, None));
    assert_eq!(bench.each(SYN, 77), first);
    // As when no backend's name resolves.
    bench.alter(|service| (service.backends, service.table) = (Vec::new(), None));
    assert_eq!(bench.each(SYN, 88), first);
    bench.reload(&pool(3..5, "").replace("1009", "2003"));
    bench.wait(100);
    assert_eq!(bench.each(ACK, 5), first);
    assert!(bench.connect_each(1000).iter().all(|&backend| backend >= 3));
}

everywhere!(no_connection_breaks_in_a_random_history);
fn no_connection_breaks_in_a_random_history(place: Place) {
    for seed in 0..10 {
        let (mut random, mut bench) = (fastrand::Rng::with_seed(seed), bench(place, 0..4, ""));
        // By port: the backend, the sequence number, and whether the handshake is done.
        let mut open = std::collections::BTreeMap::<u16, (usize, u32, bool)>::new();
        let mut serving: Vec<_> = (0..4).collect();
        for _ in 0..3000 {
            let port = random.u16(1..100);
            match (random.u8(..100), open.get(&port).copied()) {
                (0, _) => {
                    serving =
                        (0..9).filter(|&n| n == usize::from(port % 9) || random.bool()).collect();
                    bench.reload(&pool(serving.clone(), ""));
                }
                (1, _) => {
                    bench.wait(random.u32(..3000) * u32::from(open.values().all(|flow| flow.2)));
                    bench.path.tidy();
                    for (&port, flow) in &mut open {
                        assert_eq!(bench.tcp(port, ACK, flow.1 + 1), flow.0, "seed {seed}");
                        flow.2 = true;
                    }
                }
                (_, None) => {
                    let sequence = random.u32(..1 << 31);
                    let backend = bench.tcp(port, SYN, sequence);
                    assert!(serving.contains(&backend), "seed {seed}");
                    open.insert(port, (backend, sequence, false));
                }
                (dice, Some((backend, sequence, _))) => {
                    let flags = if dice < 30 { FIN | ACK } else { ACK };
                    assert_eq!(bench.tcp(port, flags, sequence + 1), backend, "seed {seed}");
                    open.insert(port, (backend, sequence, true));
                    open.retain(|&other, _| other != port || flags == ACK);
                }
            }
        }
    }
}

everywhere!(icmp_errors_are_limited_each_second);
fn icmp_errors_are_limited_each_second(place: Place) {
    let mut bench = bench(place, [0], "");
    let big = Ip::tcp(client(V4, 1), V4.service(), &Segment::new(ACK, 1, 1).with_data(1460));
    for _ in 0..2 {
        assert_eq!((0..1500).filter(|_| bench.send(&big) != Fate::Dropped).count(), 1000);
        bench.wait(1);
    }
    assert_eq!(bench.drops("too_big"), 3000);
}

everywhere!(outer_sources_vary_by_flow_and_not_within_one);
fn outer_sources_vary_by_flow_and_not_within_one(place: Place) {
    let mut bench = bench(
        place,
        [0],
        "source_addresses = [\"10.5.0.1\", \"fd05::1\", \"10.5.0.2\", \"10.5.0.3\"]",
    );
    let mut source = |port, flags| {
        bench.pass(&Ip::tcp(client(V4, port), V4.service(), &Segment::new(flags, 1, 1))).from
    };
    let sources: std::collections::BTreeSet<_> =
        PORTS.map(|port| source(port, SYN).to_string()).collect();
    assert_eq!(Vec::from_iter(sources), ["10.5.0.1", "10.5.0.2", "10.5.0.3"]);
    assert!(PORTS.into_iter().all(|port| source(port, SYN) == source(port, ACK)));
}
