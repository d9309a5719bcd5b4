//! The metrics of services and backends, which have the same names in every forward mode.

use super::text::{MetricKind, MetricsText, Number, labels};
use maglev_api::{BackendState, BackendStatus, Counters, Latency, ServiceStatus};
use std::collections::HashSet;

/// Services or backends, each with its labels.
type Series<'a, T> = [(String, &'a T)];

pub fn write(text: &mut MetricsText, all: &[ServiceStatus]) {
    let services: Vec<_> = all.iter().map(|s| (labels(&[("service", &s.name)]), s)).collect();
    let mut backends = Vec::new();
    for (service_labels, service) in &services {
        // A backend that moved to a new address may still have flows at the old one.
        let mut names = HashSet::with_capacity(service.backends.len());
        for backend in service.backends.iter().filter(|backend| names.insert(&backend.name)) {
            let own_labels = labels(&[("backend", &backend.name)]);
            backends.push((format!("{service_labels},{own_labels}"), backend));
        }
    }
    write_services(text, &services);
    write_traffic(text, "service", &services, |service| &service.traffic);
    write_traffic(text, "backend", &backends, |backend| &backend.traffic);
    backends.retain(|(_, backend)| backend.state != BackendState::Removed);
    write_backends(text, &backends);
}

fn write_services(text: &mut MetricsText, services: &Series<ServiceStatus>) {
    let mut info = text.family("service_info", MetricKind::Gauge, "How a service is configured.");
    for (_, s) in services {
        let pairs = [
            ("service", &*s.name),
            ("listen", &s.listen),
            ("protocol", &s.protocol),
            ("forward", &s.forward),
            ("algorithm", &s.algorithm),
        ];
        info.sample(&labels(&pairs), 1);
    }
    each(text, services, "service_serving_backends", "Backends that take new flows.", |s| {
        Some(s.backends.iter().filter(|backend| backend.serving).count() as u64)
    });
    // A sample is a float, which holds 48 bits exactly.
    each(text, services, "service_table_fingerprint", "The fingerprint's first 48 bits.", |s| {
        u64::from_str_radix(s.fingerprint.as_ref()?.get(..12)?, 16).ok()
    });
    each(text, services, "service_slots_moved_total", "Slots given to another backend.", |s| {
        Some(s.slots_moved)
    });
    each(text, services, "service_moving_slots", "Slots that wait for other balancers.", |s| {
        Some(s.second_chance?.moving_slots)
    });
    each(text, services, "service_forgotten_owners_total", "SharedOwners cut from chains.", |s| {
        Some(s.second_chance?.forgotten_owners)
    });
    each(text, services, "service_retries_total", "Connects tried on another backend.", |s| {
        Some(s.retries)
    });
    each(text, services, "service_warnings", "Warnings in status, such as DNS failures.", |s| {
        Some(s.warnings.len() as u64)
    });

    let help = "Packets dropped and flows refused, by reason.";
    let mut drops = text.family("service_drops_total", MetricKind::Counter, help);
    for (own_labels, service) in services {
        for (reason, &count) in &service.drops {
            drops.write("", own_labels, &format!(",{}", labels(&[("reason", reason)])), count);
        }
    }
    write_latency(text, services);
}

fn write_latency(text: &mut MetricsText, services: &Series<ServiceStatus>) {
    let help = "Time taken to connect to a backend.";
    let mut family = text.family("service_connect_duration_seconds", MetricKind::Histogram, help);
    let bounds = Latency::BOUNDS.iter().map(|bound| bound.as_secs_f64().to_string());
    let bounds: Vec<_> = bounds.chain(["+Inf".into()]).map(|le| format!(",le=\"{le}\"")).collect();
    for (own_labels, service) in services {
        let Some(latency) = service.connect_latency else { continue };
        let mut count = 0;
        for (bound, samples) in bounds.iter().zip(latency.buckets) {
            count += samples;
            family.write("_bucket", own_labels, bound, count);
        }
        family.write("_sum", own_labels, "", latency.sum.as_secs_f64());
        family.write("_count", own_labels, "", count);
    }
}

fn write_backends(text: &mut MetricsText, all: &Series<BackendStatus>) {
    each(text, all, "backend_up", "Whether its health check passes.", |b| b.healthy);
    each(text, all, "backend_serving", "Whether it takes new flows.", |b| Some(b.serving));
    each(text, all, "backend_draining", "Whether it is draining.", |b| Some(b.draining));
    each(text, all, "backend_ejected", "Whether failures ejected it.", |b| Some(b.ejected));
    each(text, all, "backend_weight", "Its weight.", |b| Some(u64::from(b.weight)));
    each(text, all, "backend_share_ratio", "Its share of the table.", |b| Some(b.share));
    each(text, all, "backend_health_changes_total", "Times it went down or came up.", |b| {
        Some(b.health_changes)
    });
}

fn write_traffic<T>(
    text: &mut MetricsText,
    of: &str,
    all: &Series<T>,
    traffic: fn(&T) -> &Counters,
) {
    let mut both_ways = |name: &str, help, values: fn(&Counters) -> [u64; 2]| {
        let mut family = text.family(&format!("{of}_{name}"), MetricKind::Counter, help);
        for (own_labels, item) in all {
            let [inward, outward] = values(traffic(item));
            family.write("", own_labels, ",direction=\"in\"", inward);
            family.write("", own_labels, ",direction=\"out\"", outward);
        }
    };
    both_ways("bytes_total", "Bytes from clients (in) and to them (out).", |c| {
        [c.bytes_in, c.bytes_out]
    });
    both_ways("packets_total", "Packets from clients (in) and to them (out).", |c| {
        [c.packets_in, c.packets_out]
    });
    each(text, all, &format!("{of}_flows_total"), "Flows begun.", |t| Some(traffic(t).flows));
    each(text, all, &format!("{of}_live_flows"), "Flows open now.", |t| traffic(t).live_flows);
    each(text, all, &format!("{of}_connect_failures_total"), "Connects that failed.", |t| {
        Some(traffic(t).connect_failures)
    });
}

/// One sample for each item that has a value. A name that ends in `_total` is a counter's.
fn each<T, N: Into<Number>>(
    text: &mut MetricsText,
    all: &Series<T>,
    name: &str,
    help: &str,
    value: impl Fn(&T) -> Option<N>,
) {
    let kind = if name.ends_with("_total") { MetricKind::Counter } else { MetricKind::Gauge };
    let mut family = text.family(name, kind, help);
    for (own_labels, item) in all {
        value(item).into_iter().for_each(|value| family.sample(own_labels, value));
    }
}
