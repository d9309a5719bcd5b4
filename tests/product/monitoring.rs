//! The files for Prometheus and Grafana, against a real Prometheus.

use crate::*;
use maglev_testkit::{
    Backend, Balancer, Host, Load, LoadShape, Process, free_address, greeting,
    lab::{Family, Lab},
    pattern, stdout_of, wait_for, wait_until,
};
use serde_json::Value;
use std::{
    fs::{self, File},
    io::{Read, Write},
    process::Command,
};

fn promtool(arguments: &[&str]) -> Command {
    let mut command = Command::new("promtool");
    command.args(arguments).current_dir(ours("deploy/prometheus"));
    command
}

#[test]
#[ignore = "needs prometheus"]
fn every_alert_passes_its_unit_test() {
    stdout_of(&mut promtool(&["check", "config", "prometheus.yml"]));
    stdout_of(&mut promtool(&["test", "rules", "alerts.test.yml"]));
    let tests = read("deploy/prometheus/alerts.test.yml");
    for line in read("deploy/prometheus/alerts.yml").lines() {
        let alert = line.split_once("- alert: ").map(|(_, name)| format!("- alertname: {name}\n"));
        assert!(alert.is_none_or(|alert| tests.contains(&alert)), "no test of {line}");
    }
}

/// Scrapes one balancer with the shipped config, only faster.
struct Prometheus {
    host: Host,
    address: SocketAddr,
    _process: Process,
}

impl Prometheus {
    fn start(host: &Host, balancer: &Balancer) -> Self {
        let (folder, address) = (balancer.folder(), free_address());
        let config = read("deploy/prometheus/prometheus.yml")
            .replace("15s", "500ms")
            .replace("127.0.0.1:9900", &balancer.http().to_string());
        fs::write(folder.join("prometheus.yml"), config).unwrap();
        fs::copy(ours("deploy/prometheus/alerts.yml"), folder.join("alerts.yml")).unwrap();
        let mut command = host.command("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=samples"]);
        command.arg(format!("--web.listen-address={address}")).current_dir(folder);
        let mut process = Process::spawn(&mut command);
        process.wait_until_ready(|| matches!(host.get(address, "/-/ready"), Ok((200, _))));
        Self { host: host.clone(), address, _process: process }
    }

    /// Each series' labels and value.
    #[track_caller]
    fn query(&self, query: &str) -> Vec<(Value, f64)> {
        let encoded = serde_urlencoded::to_string([("query", query)]).unwrap();
        let (status, body) =
            self.host.get(self.address, &format!("/api/v1/query?{encoded}")).unwrap();
        assert_eq!(status, 200, "{query}: {body}");
        let reply: Value = serde_json::from_str(&body).unwrap();
        let series = reply["data"]["result"].as_array().unwrap().iter();
        series
            .map(|s| (s["metric"].clone(), s["value"][1].as_str().unwrap().parse().unwrap()))
            .collect()
    }

    #[track_caller]
    fn wait_for_value(&self, query: &str, value: usize) -> Value {
        wait_for(&format!("{query} is {value}"), || {
            self.query(query)
                .pop()
                .filter(|(_, found)| *found == value as f64)
                .map(|(labels, _)| labels)
        })
    }
}

/// The queries of the panels and of the variables, as Grafana sends them with "All" chosen.
fn grafana_queries() -> Vec<String> {
    let text = read("deploy/grafana/maglev.json")
        .replace("$instance", ".*")
        .replace("$service", ".*")
        .replace("$__rate_interval", "1m");
    let board: Value = serde_json::from_str(&text).unwrap();
    let panels = board["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let variables = board["templating"]["list"].as_array().unwrap().iter().filter_map(|variable| {
        let call = variable["query"].as_str()?.strip_prefix("label_values(")?;
        Some(call.rsplit_once(',')?.0)
    });
    targets
        .map(|target| target["expr"].as_str().unwrap())
        .chain(variables)
        .map(Into::into)
        .collect()
}

#[test]
#[ignore = "needs root and prometheus"]
fn prometheus_counts_the_bytes_sent_and_answers_every_query_that_we_ship() {
    let lab = Lab::new(1, 1);
    let host = &lab.balancers[0];
    let (_far, near) = (lab.server(0, false), Backend::start(host, "near", &[free_address()]));
    let (far, [proxied, counted, closed]) =
        (Family::V4.backend(0), [(); 3].map(|()| free_address()));
    let config = [
        service(
            "nat",
            Family::V4.service(),
            &[named("far", far)],
            "forward = \"nat\"\nallow = \"everyone\"",
        ),
        service("proxied", proxied, &[near.toml()], ""),
        service(HOSTILE, counted, &[named(HOSTILE, near.address)], ""),
        service("closed", closed, &[named("dead", free_address())], ""),
        "[packet]\nflows = 16384\n".into(),
    ];
    let balancer = Balancer::start_on(host, MAGLEV, &config.concat());
    let prometheus = Prometheus::start(host, &balancer);
    let shape = LoadShape { connections: 4, newcomers: 1, ..LoadShape::default() };
    let loads =
        [Load::start(host, proxied, shape), Load::start(&lab.client, Family::V4.service(), shape)];
    wait_until("a flow is refused", || host.connect(closed).and_then(greeting).is_err());

    let mut stream = host.connect(counted).unwrap();
    let hello = greeting(&stream).unwrap();
    let (block, blocks) = (pattern(1, 12_345), 100);
    for _ in 0..blocks {
        stream.write_all(&block).unwrap();
        stream.read_exact(&mut vec![0; block.len()]).unwrap();
    }
    let (sent, hello) = (blocks * block.len(), format!("{} {}\n", hello.name, hello.client).len());
    for (direction, bytes) in [("in", sent), ("out", sent + hello)] {
        let labels = format!("{{service={}, direction=\"{direction}\"}}", quoted(HOSTILE));
        prometheus.wait_for_value(&format!("maglev_service_bytes_total{labels}"), bytes);
        let labels =
            prometheus.wait_for_value(&format!("maglev_backend_bytes_total{labels}"), bytes);
        assert_eq!(labels["backend"], HOSTILE);
    }
    assert_eq!(prometheus.query("fake_metric"), []);

    let queries = grafana_queries();
    assert!(queries.len() > 20);
    let rules = read("deploy/prometheus/alerts.yml");
    let words = rules.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
    let alerted_on = words.filter(|word| word.starts_with("maglev_"));
    for query in queries.iter().map(String::as_str).chain(alerted_on) {
        wait_until(&format!("{query} has data"), || {
            prometheus.query(query).iter().any(|(_, value)| value.is_finite())
        });
    }
    prometheus.wait_for_value("ALERTS{alertname='MaglevServiceHasNoBackend', service='closed'}", 1);
    loads.into_iter().for_each(|load| load.finish().assert_clean());

    let scrape = balancer.folder().join("scrape");
    fs::write(&scrape, balancer.metrics()).unwrap();
    stdout_of(promtool(&["check", "metrics"]).stdin(File::open(scrape).unwrap()));
}

#[test]
#[ignore = "needs root"]
fn the_packet_path_counts_the_packets_and_bytes_sent() {
    let lab = Lab::new(1, 1);
    let _server = lab.server(0, false);
    let keys =
        "forward = \"nat\"\nallow = \"everyone\"\nprotocol = \"udp\"\n[packet]\nflows = 16384";
    let config = service("nat", Family::V4.service(), &[named("far", Family::V4.backend(0))], keys);
    let balancer = Balancer::start_on(&lab.balancers[0], MAGLEV, &config);
    let socket = lab.client.udp(Family::V4.service());
    for _ in 0..50 {
        socket.send(&[7; 1000]).unwrap();
        assert_eq!(socket.recv(&mut [0; 2000]).unwrap(), 1000);
    }
    for direction in ["in", "out"] {
        let count = |name| balancer.metric(name, &[("direction", direction)]);
        wait_until("all are counted", || count("maglev_backend_packets_total") == 50.0);
        // With the IP and UDP headers.
        assert_eq!(count("maglev_backend_bytes_total"), 50.0 * 1028.0);
    }
}

#[test]
fn scrapes_of_ten_thousand_backends_break_no_connection() {
    let (a, listen) = (Backend::local("a"), free_address());
    let large = service("large", free_address(), &pool(10_000), UNCHECKED);
    let balancer = Balancer::start(MAGLEV, &(service("web", listen, &[a.toml()], "") + &large));
    let load = Load::start(&Host::local(), listen, LoadShape::default());
    for _ in 0..3 {
        load.wait_for_progress();
        assert_eq!(balancer.metrics().matches("\nmaglev_backend_serving{").count(), 10_001);
    }
    load.finish().assert_clean();
}
