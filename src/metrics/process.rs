//! The process's own use of the machine.

use super::text::{MetricKind, MetricsText};
use rustix::{
    process::{Resource, getrlimit},
    time::{ClockId, clock_gettime},
};
use std::{fs, time::Duration};

pub fn write(text: &mut MetricsText, started: u64) {
    text.gauge("process_start_time_seconds", "When the process started, in Unix time.", started);
    let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    text.family("process_cpu_seconds_total", MetricKind::Counter, "CPU time used.")
        .sample("", cpu.as_secs_f64());
    if let Some(bytes) = resident_bytes() {
        text.gauge("process_resident_memory_bytes", "Resident memory.", bytes);
    }
    if let Ok(open) = fs::read_dir("/proc/self/fd") {
        text.gauge("process_open_fds", "Open descriptors.", open.count() as u64);
    }
    if let Some(limit) = getrlimit(Resource::Nofile).current {
        text.gauge("process_max_fds", "The limit on open descriptors.", limit);
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
