//! NAT over time: source ports, TCP's states, and what forged or stale packets can do.

use crate::{bench::*, nat::*};
use maglev_testkit::{lab::Family::V4, packets::*};
use std::{collections::BTreeSet, net::SocketAddr};

everywhere!(source_ports_are_unique_and_leave_the_hosts_alone);
fn source_ports_are_unique_and_leave_the_hosts_alone(place: Place) {
    let mut bench = Bench::new(place, 1 << 20, &pool([0], ""));
    let all: Vec<_> = (0..34_000).map(|n| Connection::open(&mut bench, stranger(n), n)).collect();
    let ports: BTreeSet<_> = all.iter().map(|connection| connection.source.port()).collect();
    assert_eq!(ports.len(), all.len());
    assert!(ports.iter().all(|port| *port >= 1024 && !(32768..=60999).contains(port)));
    all.iter().step_by(7).for_each(|connection| connection.works(&mut bench));
}

everywhere!(several_source_addresses_share_the_flows);
fn several_source_addresses_share_the_flows(place: Place) {
    let mut bench = bench(place, "source_addresses = [\"10.5.0.1\", \"10.5.0.2\"]");
    let sources = (0..4).map(|n| Connection::open(&mut bench, stranger(n), 0).source.to_string());
    assert_eq!(
        Vec::from_iter(sources),
        ["10.5.0.1:1024", "10.5.0.2:1024", "10.5.0.1:1025", "10.5.0.2:1025"]
    );
}

everywhere!(running_out_of_ports_refuses_new_flows_until_one_closes);
fn running_out_of_ports_refuses_new_flows_until_one_closes(place: Place) {
    let mut bench = cramped(place, "");
    let all = fill(&mut bench);
    assert_eq!(bench.send(&syn_from(100)), Fate::Dropped);
    assert_eq!(bench.drops("no_source_port"), 1);
    all.iter().for_each(|connection| connection.works(&mut bench));
    all[20].close_from_client(&mut bench);
    assert_eq!(Connection::open(&mut bench, stranger(100), 0).source, all[20].source);
}

everywhere!(a_full_table_keeps_its_established_flows);
fn a_full_table_keeps_its_established_flows(place: Place) {
    let mut bench = Bench::new(place, 1024, &pool(0..3, ""));
    let mut all = Vec::new();
    for n in 0..1100 {
        if bench.send(&syn_from(n)) != Fate::Dropped {
            all.push(Connection::open(&mut bench, stranger(n), 5));
        }
    }
    assert!((1000..=1024).contains(&all.len()), "{} flows fit", all.len());
    assert_eq!(bench.drops("no_source_port"), 1100 - all.len() as u64);
    all.iter().for_each(|connection| connection.works(&mut bench));
}

everywhere!(the_longest_closed_port_is_reused_first);
fn the_longest_closed_port_is_reused_first(place: Place) {
    let mut bench = cramped(place, "");
    let all = fill(&mut bench);
    for n in [9, 3, 27] {
        all[n].close_from_client(&mut bench);
        bench.wait(10);
    }
    let reused = [100, 101, 102].map(|n| Connection::open(&mut bench, stranger(n), 0).source);
    assert_eq!(reused, [9, 3, 27].map(|n| all[n].source));
}

everywhere!(a_port_in_time_wait_is_reused_only_as_the_backend_would_accept);
fn a_port_in_time_wait_is_reused_only_as_the_backend_would_accept(place: Place) {
    let mut random = fastrand::Rng::with_seed(6);
    for timestamp in [999, 1001].repeat(10) {
        let mut bench = cramped(place, "");
        let all: Vec<_> =
            (0..32).map(|n| Connection::open(&mut bench, stranger(n), random.u32(..))).collect();
        all.iter().for_each(|connection| connection.close_from_backend(&mut bench));
        let syn = Segment::new(SYN, random.u32(..), 0).with_timestamp(timestamp);
        for _resent in 0..2 {
            let seen = bench.pass(&Ip::tcp(stranger(100), V4.service(), &syn));
            let old = all.iter().find(|old| old.source == seen.source()).unwrap();
            // The old connections' last timestamp was 1000.
            let expected = if timestamp > 1000 {
                syn.clone()
            } else {
                Segment { options: vec![1; 12], ..syn.clone() }
            };
            assert_eq!(seen.bytes(), Ip::tcp(old.source, old.backend, &expected).bytes());
            assert!(timestamp > 1000 || syn.sequence.wrapping_sub(old.start + 2).cast_signed() > 0);
        }
    }
}

everywhere!(half_open_flows_give_way_and_forged_acks_establish_none);
fn half_open_flows_give_way_and_forged_acks_establish_none(place: Place) {
    let mut bench = cramped(place, "");
    let before = Connection::open(&mut bench, stranger(0), 0);
    for n in 1..500 {
        let forged =
            Connection::begin(&mut bench, stranger(n), V4.service(), &Segment::new(SYN, 0, 0));
        forged.answer(&mut bench, SYN | ACK, 0, 1);
        forged.ask(&mut bench, ACK, 1, 1 << 30);
    }
    before.works(&mut bench);
    Connection::open(&mut bench, stranger(500), 0).works(&mut bench);
    bench.wait(40);
    assert_eq!(bench.live_flows(), 2);
}

everywhere!(only_a_reset_or_fin_that_fits_the_connection_ends_it);
fn only_a_reset_or_fin_that_fits_the_connection_ends_it(place: Place) {
    let mut bench = bench(place, "");
    let connection = Connection::open(&mut bench, stranger(0), u32::MAX - 1);
    connection.works(&mut bench);
    for sent in [1 << 20, 1 << 31, u32::MAX] {
        connection.ask(&mut bench, FIN | ACK, sent, 1);
        connection.ask(&mut bench, RST, sent, 0);
        connection.answer(&mut bench, RST, sent, 0);
        connection.ask(&mut bench, SYN, sent, 0);
        bench.wait(1000);
        assert_eq!(bench.live_flows(), 1);
    }
    connection.works(&mut bench);
    // One in the window, which the backend does not take: the client shows that it is there.
    connection.ask(&mut bench, RST, 100, 0);
    connection.works(&mut bench);
    assert_eq!(bench.live_flows(), 1);
    connection.ask(&mut bench, RST, 1, 0);
    assert_eq!(bench.live_flows(), 0);
}

everywhere!(each_state_has_its_timeout_and_an_expired_flow_is_reset);
fn each_state_has_its_timeout_and_an_expired_flow_is_reset(place: Place) {
    let mut bench = bench(place, "");
    let [established, closing, closed] =
        [0, 1, 2].map(|n| Connection::open(&mut bench, stranger(n), 0));
    bench.send(&syn_from(3));
    closing.ask(&mut bench, FIN | ACK, 1, 1);
    closing.answer(&mut bench, ACK, 1, 2);
    closed.close_from_backend(&mut bench);
    for (seconds, live) in [(29, 3), (6, 2), (300, 2), (3260, 2), (40, 0)] {
        bench.wait(seconds);
        assert_eq!(bench.live_flows(), live, "after {seconds} more seconds");
    }
    let late = Ip::tcp(established.client, V4.service(), &Segment::new(ACK, 1, 77));
    let reset = Ip::tcp(V4.service(), established.client, &Segment::new(RST, 77, 0));
    assert_eq!(bench.pass(&late).bytes(), reset.bytes());
    let late = Ip::tcp(established.backend, established.source, &Segment::new(ACK, 1, 1));
    assert!(matches!(bench.send(&late), Fate::Passed(_)), "the host resets it");
}

everywhere!(flows_and_handshakes_survive_changes_and_a_reused_port_starts_afresh);
fn flows_and_handshakes_survive_changes_and_a_reused_port_starts_afresh(place: Place) {
    let mut bench = bench(place, "");
    let [staying, closed] = [0, 1].map(|n| Connection::open(&mut bench, stranger(n), 0));
    let opening =
        Connection::begin(&mut bench, stranger(2), V4.service(), &Segment::new(SYN, 0, 0));
    closed.close_from_client(&mut bench);
    bench.path.restart();
    bench.reload(&pool([1], "").replace("1009", "2003"));
    opening.complete(&mut bench).works(&mut bench);
    assert_eq!(Connection::open(&mut bench, closed.client, 5000).backend, V4.backend(1));
    bench.wait(1000);
    assert_eq!(bench.path.tidy(), 2);
    staying.works(&mut bench);
}

everywhere!(one_client_port_to_two_services_on_one_backend_gets_each_reply_from_its_own);
fn one_client_port_to_two_services_on_one_backend_gets_each_reply_from_its_own(place: Place) {
    let second = SocketAddr::new(V4.service().ip(), 81);
    let services = pool([0], "") + &service(second, [V4.backend(0)], "forward = \"nat\"");
    let mut bench = Bench::new(place, 65536, &services);
    let open = |to| {
        Connection::begin(&mut bench, stranger(0), to, &Segment::new(SYN, 0, 0))
            .complete(&mut bench)
    };
    let both = [V4.service(), second].map(open);
    both.iter().for_each(|connection| connection.works(&mut bench));
}

everywhere!(preserve_client_keeps_the_address_and_changes_the_port_only_on_a_collision);
fn preserve_client_keeps_the_address_and_changes_the_port_only_on_a_collision(place: Place) {
    let (second, keys) =
        (SocketAddr::new(V4.service().ip(), 81), "forward = \"nat\"\npreserve_client = true");
    let services =
        [V4.service(), second].map(|listen| service(listen, [V4.backend(0)], keys)).concat();
    let mut bench = Bench::new(place, 65536, &services);
    for client in [stranger(0), SocketAddr::new(stranger(0).ip(), 700)] {
        let open = |to| {
            Connection::begin(&mut bench, client, to, &Segment::new(SYN, 0, 0)).complete(&mut bench)
        };
        let [first, colliding] = [V4.service(), second].map(open);
        assert_eq!((first.source, colliding.source.ip()), (client, client.ip()));
        assert_ne!(colliding.source, client);
        [first, colliding].iter().for_each(|connection| connection.works(&mut bench));
    }
}

everywhere!(clients_behind_one_address_do_not_share_fragment_ids);
fn clients_behind_one_address_do_not_share_fragment_ids(place: Place) {
    let mut bench = bench(place, "protocol = \"udp\"");
    let datagrams =
        [0, 1].map(|n| Ip::udp(stranger(n), V4.service(), &[n as u8; 2000]).fragments(7, 1200));
    let ids = [0, 1].map(|piece| [0, 1].map(|n| bench.pass(&datagrams[n][piece]).label));
    assert_eq!(ids[0], ids[1]);
    assert_ne!(ids[0][0], ids[0][1]);
}

everywhere!(a_udp_stream_moves_when_its_backend_is_evicted);
fn a_udp_stream_moves_when_its_backend_is_evicted(place: Place) {
    let mut bench = bench(place, "protocol = \"udp\"");
    let datagram = Ip::udp(stranger(0), V4.service(), b"x");
    assert_eq!(bench.pass(&datagram).to, V4.backend(0).ip());
    bench.reload(&pool([1], "protocol = \"udp\""));
    assert_eq!(bench.pass(&datagram).to, V4.backend(0).ip());
    bench.alter(|service| service.evicted = vec![V4.backend(0)]);
    assert_eq!(bench.pass(&datagram).to, V4.backend(1).ip());
}

everywhere!(a_udp_reply_reaches_the_client_that_asked_or_nobody);
fn a_udp_reply_reaches_the_client_that_asked_or_nobody(place: Place) {
    for idle_timeout in ["60s", "1s"] {
        let mut bench =
            cramped(place, &format!("protocol = \"udp\"\nidle_timeout = \"{idle_timeout}\""));
        let (mut random, mut delivered) = (fastrand::Rng::with_seed(12), 0);
        // When each reply is due, its address, and who asked.
        let mut awaited = Vec::new();
        for second in 0..300 {
            for n in second * 20..(second + 1) * 20 {
                // A resolver asks for both families from one port, and one answer may be slow.
                for _ in 0..random.u32(1..=2) {
                    let due = second + random.choice([0, 0, 0, 1, 5, 25]).unwrap();
                    awaited.extend(query(&mut bench, n).map(|source| (due, source, n)));
                }
            }
            for (_, source, n) in awaited.extract_if(.., |(due, ..)| *due == second) {
                let client = reply(&mut bench, source);
                assert!(client.is_none_or(|ip| ip == stranger(n).ip()), "{client:?} is not {n}");
                delivered += usize::from(client.is_some());
            }
            bench.wait(1);
        }
        assert!(delivered > 100 && bench.drops("no_source_port") > 1000);
    }
}

everywhere!(an_answered_udp_flow_frees_its_port_when_it_expires);
fn an_answered_udp_flow_frees_its_port_when_it_expires(place: Place) {
    let mut bench = cramped(place, "protocol = \"udp\"\nidle_timeout = \"1s\"");
    for n in 0..320 {
        let source = query(&mut bench, n).expect("a port is free");
        assert_eq!(reply(&mut bench, source), Some(stranger(n).ip()));
        bench.wait(if n % 20 == 19 { 2 } else { 0 });
    }
}

everywhere!(a_backend_that_goes_on_sending_to_a_client_that_moved_reaches_no_other);
fn a_backend_that_goes_on_sending_to_a_client_that_moved_reaches_no_other(place: Place) {
    let udp = "protocol = \"udp\"";
    let mut bench = cramped(place, udp);
    let source = query(&mut bench, 0).unwrap();
    bench.reload(&pool([1], udp));
    bench.alter(|service| service.evicted = vec![V4.backend(0)]);
    query(&mut bench, 0).unwrap();
    bench.reload(&pool([0], udp));
    for n in 1..200 {
        query(&mut bench, n);
        assert_eq!(reply(&mut bench, source), None);
        bench.wait(1);
    }
}

everywhere!(a_reset_after_much_unacknowledged_data_ends_the_connection);
fn a_reset_after_much_unacknowledged_data_ends_the_connection(place: Place) {
    const SEGMENT: usize = 1400;
    let mut bench = bench(place, "");
    for (n, from_client) in [true, false].into_iter().enumerate() {
        let flow = Connection::open(&mut bench, stranger(n as u32), u32::MAX - 100_000);
        let (from, to) =
            if from_client { (flow.client, flow.service) } else { (flow.backend, flow.source) };
        let mut send = |flags, index: usize, len| {
            let segment = flow.segment(flags, 1 + (index * SEGMENT) as u32, 1).with_data(len);
            bench.pass(&Ip::tcp(from, to, &segment));
        };
        // Two CPUs reorder the segments, and the last few come after the reset.
        (0..50).chain(200..300).chain(50..200).for_each(|index| send(ACK, index, SEGMENT));
        send(RST | ACK, 310, 0);
        (300..310).for_each(|index| send(ACK, index, SEGMENT));
        assert_eq!(bench.live_flows(), 0);
    }
}

everywhere!(forged_data_does_not_make_room_for_a_forged_reset);
fn forged_data_does_not_make_room_for_a_forged_reset(place: Place) {
    let mut bench = bench(place, "");
    let flow = Connection::open(&mut bench, stranger(0), 0);
    for sent in [1 << 17, 1 << 24, 1 << 31] {
        for (flags, len) in [(ACK, 1), (FIN | ACK, 0)] {
            let forged = flow.segment(flags, sent, 1).with_data(len);
            bench.pass(&Ip::tcp(flow.client, flow.service, &forged));
            flow.ask(&mut bench, RST, sent + 1, 0);
            assert_eq!(bench.live_flows(), 1);
        }
    }
}

everywhere!(a_new_flow_is_not_refused_while_the_host_has_no_route);
fn a_new_flow_is_not_refused_while_the_host_has_no_route(place: Place) {
    let mut bench = bench(place, "");
    let snapshot = bench.snapshot();
    bench.path.apply(&snapshot, |backend| (Default::default(), backend)).unwrap();
    assert_eq!(bench.send(&syn_from(0)), Fate::Dropped);
}

everywhere!(when_ports_run_short_only_a_quiet_flow_with_one_answer_gives_way);
fn when_ports_run_short_only_a_quiet_flow_with_one_answer_gives_way(place: Place) {
    let mut bench = cramped(place, "protocol = 'udp'");
    let sources: Vec<_> = (0..32).map_while(|n| query(&mut bench, n)).collect();
    // Client 0 has had two replies and client 1 has asked twice. Those after 3 still wait.
    [0, 0, 1, 3].into_iter().for_each(|n| _ = reply(&mut bench, sources[n]).unwrap());
    query(&mut bench, 1);
    reply(&mut bench, sources[1]);
    bench.wait(1);
    reply(&mut bench, sources[2]);
    bench.wait(1);
    assert_eq!(query(&mut bench, 100), None);
    bench.wait(20);
    assert_eq!(
        [100, 101, 102].map(|n| query(&mut bench, n)),
        [Some(sources[3]), Some(sources[2]), None]
    );
}

everywhere!(with_replies_a_flow_ends_once_every_request_has_them);
fn with_replies_a_flow_ends_once_every_request_has_them(place: Place) {
    let mut bench = bench(place, "protocol = 'udp'\nreplies = 2");
    let source = [0, 0].map(|n| query(&mut bench, n))[1].unwrap();
    for _ in 0..4 {
        bench.wait(5);
        assert_eq!((bench.live_flows(), reply(&mut bench, source)), (1, Some(stranger(0).ip())));
    }
    bench.wait(2);
    assert_eq!(bench.live_flows(), 0);
}
