//! What TCP through a service must do, whichever way the service forwards it.

use crate::site::*;
use maglev_testkit::{Load, LoadShape, Nginx, greeting, pattern, stdout_of, wait_for};
use std::{
    collections::BTreeSet,
    io::Write,
    net::{Shutdown, SocketAddr, TcpStream},
    thread,
};

/// Makes a module that runs every behaviour at `$site`.
macro_rules! behaviours {
    ($module:ident, $site:expr $(, $ignore:meta)?) => {
        behaviours!(@each $module, $site, [$(#[$ignore])?],
            a_half_closed_side_gets_the_late_reply_whole
            a_reset_is_passed_on_as_a_reset
            a_reset_after_a_half_close_is_passed_on
            a_slow_reader_gets_every_byte_of_a_closed_stream
            a_silent_client_gets_the_banner
            draining_the_last_backend_keeps_its_transfer
            a_flow_goes_where_explain_says
            no_connection_breaks_in_a_hundred_reloads
            no_connection_breaks_in_an_upgrade_that_fails_or_succeeds
        );
    };
    (@each $module:ident, $site:expr, $attributes:tt, $($test:ident)*) => {
        mod $module {
            use super::*;
            $(behaviours!(@one $test, $site, $attributes);)*
        }
    };
    (@one $test:ident, $site:expr, [$($attributes:tt)*]) => {
        #[test]
        $($attributes)*
        fn $test() {
            super::$test(&$site);
        }
    };
}

behaviours!(proxy, Site::loopback());
behaviours!(proxy_in_namespaces, Site::namespaces("proxy"), ignore = "needs root");
behaviours!(nat, Site::namespaces("nat"), ignore = "needs root");

/// Runs `test` on a new connection's two ends, with the client's first and then the backend's.
fn both_ways(site: &Site, test: impl Fn(TcpStream, TcpStream)) {
    let (_balancer, listener) = site.start_bare("");
    let (client, server) = site.pair(&listener);
    test(client, server);
    let (client, server) = site.pair(&listener);
    test(server, client);
}

fn a_half_closed_side_gets_the_late_reply_whole(site: &Site) {
    both_ways(site, |mut asker, mut answerer| {
        asker.write_all(b"question").unwrap();
        asker.shutdown(Shutdown::Write).unwrap();
        assert_receives(&answerer, b"question");
        assert_ends(&answerer);
        let reply = &pattern(1, 1 << 20);
        thread::scope(|scope| {
            scope.spawn(move || answerer.write_all(reply).unwrap());
            assert_receives(&asker, reply);
        });
        assert_ends(&asker);
    });
}

fn a_reset_is_passed_on_as_a_reset(site: &Site) {
    both_ways(site, |mut quitter, mut other| {
        other.write_all(b"hello").unwrap();
        assert_receives(&quitter, b"hello");
        quitter.write_all(b"last words").unwrap();
        reset(quitter);
        assert_receives(&other, b"last words");
        assert_reset(&other);
    });
}

fn a_reset_after_a_half_close_is_passed_on(site: &Site) {
    both_ways(site, |quitter, other| {
        quitter.shutdown(Shutdown::Write).unwrap();
        assert_ends(&other);
        reset(quitter);
        wait_for("the reset arrives", || other.take_error().unwrap());
    });
}

fn a_slow_reader_gets_every_byte_of_a_closed_stream(site: &Site) {
    let bytes = &pattern(2, 64 << 20);
    both_ways(site, |mut writer, reader| {
        let sent = fill(&writer, bytes);
        thread::scope(|scope| {
            scope.spawn(move || writer.write_all(&bytes[sent..]).unwrap());
            bytes.chunks(3000).for_each(|sip| assert_receives(&reader, sip));
        });
        assert_ends(&reader);
    });
}

fn a_silent_client_gets_the_banner(site: &Site) {
    let backends = site.backends(1);
    let _balancer = site.start(&backends, "");
    assert_eq!(site.greeted().1, "0");
}

fn draining_the_last_backend_keeps_its_transfer(site: &Site) {
    let (balancer, listener) = site.start_bare("");
    let (client, mut server) = site.pair(&listener);
    let bytes = &pattern(3, 32 << 20);
    let sent = fill(&server, bytes);
    balancer.ask(&["backend", "drain", "test", &listener.local_addr().unwrap().to_string()]);
    site.assert_refused();
    thread::scope(|scope| {
        scope.spawn(move || server.write_all(&bytes[sent..]).unwrap());
        assert_receives(&client, bytes);
    });
    assert_ends(&client);
}

/// `explain` knows nothing of forward modes, so this also shows that they agree with each other.
fn a_flow_goes_where_explain_says(site: &Site) {
    let backends = site.backends(4);
    let balancer = site.start(&backends, "");
    let mut met = BTreeSet::new();
    for _ in 0..24 {
        let stream = site.connect();
        let client = stream.local_addr().unwrap().to_string();
        let explained = balancer.ask(&["explain", "--json", "test", &client]);
        let explained: serde_json::Value = serde_json::from_str(&explained).unwrap();
        let name = greeting(&stream).unwrap().name;
        assert_eq!(explained["backend"]["name"], name, "{explained}");
        met.insert(name);
    }
    assert!(met.len() > 1);
}

fn no_connection_breaks_in_a_hundred_reloads(site: &Site) {
    let backends = site.backends(6);
    let balancer = site.start(&backends[..4], "");
    let load = Load::start(
        &site.client,
        site.service,
        LoadShape {
            connections: 1000,
            pause: std::time::Duration::from_millis(100),
            ..<_>::default()
        },
    );
    for round in 0..100 {
        // A window slides over the backends, adding one and removing one. Its first is drained.
        let weights = [0, 1, 1 + round % 3, 2];
        let listed = weights.iter().enumerate().map(|(place, weight)| {
            with(&backends[(round + place) % backends.len()], &format!("weight = {weight}"))
        });
        balancer.reload(&site.config(listed, ""));
        if round % 25 == 0 {
            load.wait_for_progress();
        }
    }
    let report = load.finish();
    report.assert_clean();
    assert_eq!(report.held.values().sum::<usize>(), 1000);
    assert!(report.short.len() > 4, "no added backend was used: {:?}", report.short);
}

fn no_connection_breaks_in_an_upgrade_that_fails_or_succeeds(site: &Site) {
    let backends = site.backends(3);
    let balancer = site.start(&backends[..2], "");
    let load = Load::start(&site.client, site.service, LoadShape::default());
    // The new process finds this out only after it has started its data planes.
    let unbindable = format!(
        "[[service]]\nname = \"x\"\nlisten = \"10.99.0.1:80\"\nbackends = [{}]",
        backends[0].toml()
    );
    balancer.write_config(&site.config(&backends, &unbindable));
    let said = balancer.command(&["upgrade"]).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&said).contains("cannot listen on 10.99.0.1:80"));
    load.wait_for_progress();
    for listed in [&backends[..], &backends[1..]] {
        balancer.write_config(&site.config(listed, ""));
        balancer.ask(&["upgrade"]);
        load.wait_for_progress();
    }
    load.finish().assert_clean();
}

#[test]
#[ignore = "needs root, nginx, curl and wrk"]
fn curl_and_wrk_reach_nginx_through_the_proxy() {
    let site = Site::namespaces("proxy");
    let addresses: [SocketAddr; 2] = [(); 2].map(|()| site.server_address());
    let _servers = [0, 1].map(|n| Nginx::http(&site.servers, &format!("web{n}"), &[addresses[n]]));
    let _balancer = site.start(addresses, "");
    let url = format!("http://{}/", site.service);

    let mut curl = site.client.command("curl");
    curl.args(["--silent", "--fail", "--noproxy", "*", "--header", "Connection: close"]);
    let pages = stdout_of(curl.args([&url; 40]));
    assert_eq!(BTreeSet::from_iter(pages.lines()), ["web0 10.2.0.1", "web1 10.2.0.1"].into());

    let report = stdout_of(site.client.command("wrk").args(["-t1", "-c20", "-d1", &url]));
    let clean = !report.contains("Socket errors") && !report.contains("Non-2xx");
    assert!(clean && report.contains("requests in") && !report.contains(" 0 requests"), "{report}");
}
