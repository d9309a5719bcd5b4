//! Prometheus metrics.
//!
//! Rare events go through the `metrics` recorder. The metrics of services and backends are written
//! from the status at each scrape. So each data plane can count in its own way, nothing is kept
//! between scrapes, and a backend's series disappear when the backend is removed.

mod process;
mod services;
mod text;

use crate::snapshot::TABLE_BUILDS;
use maglev_api::Status;
use metrics::{counter, describe_counter, describe_histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use std::{sync::LazyLock, time::Duration};
use text::{MetricKind, MetricsText, labels};

const RELOADS: &str = "maglev_reloads_total";

static RECORDER: LazyLock<PrometheusHandle> = LazyLock::new(|| {
    let handle = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.01, 0.1, 1.0])
        .and_then(PrometheusBuilder::install_recorder)
        .expect("this is the process's only recorder");
    describe_counter!(RELOADS, "Reloads, by result.");
    describe_histogram!(TABLE_BUILDS, "Time taken to build a pool's table.");
    for result in ["success", "failure"] {
        counter!(RELOADS, "result" => result).increment(0);
    }
    handle
});

/// Starts recording. The future keeps samples from piling up while nobody scrapes.
pub fn install() -> impl Future<Output = ()> {
    let recorder = LazyLock::force(&RECORDER);
    async {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            recorder.run_upkeep();
        }
    }
}

pub fn reloaded(succeeded: bool) {
    counter!(RELOADS, "result" => if succeeded { "success" } else { "failure" }).increment(1);
}

/// The body of /metrics.
pub fn render(status: &Status) -> String {
    let mut text = MetricsText(RECORDER.render());
    let version = labels(&[("version", &status.version)]);
    text.family("build_info", MetricKind::Gauge, "The running version.").sample(&version, 1);
    text.gauge("ready", "Whether /healthz answers 200.", status.ready);
    let faults = status.faults.len() as u64;
    text.gauge("faults", "Problems on the host that it has not been able to repair.", faults);
    let reloaded = status.reload_error.is_none();
    text.gauge("last_reload_successful", "Whether the latest reload was accepted.", reloaded);
    text.gauge(
        "overrides",
        "Backends that are overridden by command.",
        status.overrides.len() as u64,
    );
    if let Some(announcements) = &status.announcements {
        text.gauge("withdrawn", "Whether it is withdrawn by command.", announcements.withdrawn);
        let count = announcements.addresses.len() as u64;
        text.gauge("announced_addresses", "Service addresses that it announces.", count);
    }
    if let Some(table) = status.flow_table {
        text.gauge("flow_table_entries", "Entries in use in the kernel's flow table.", table.used);
        text.gauge("flow_table_capacity", "Entries that the flow table can hold.", table.capacity);
        let help = "Packets whose flow found no room in the flow table.";
        text.family("untracked_packets_total", MetricKind::Counter, help)
            .sample("", table.untracked_packets);
    }
    let mut drops = text.family(
        "drops_total",
        MetricKind::Counter,
        "The packet path's drops for all services, and lost access log lines.",
    );
    for (reason, &count) in &status.drops {
        drops.sample(&labels(&[("reason", reason)]), count);
    }
    process::write(&mut text, status.started);
    services::write(&mut text, &status.services);
    text.0
}
