//! Prometheus metrics.

use std::time::Duration;

pub fn table_built(took: Duration) {
    metrics::counter!("maglev_table_builds_total").increment(1);
    metrics::histogram!("maglev_table_build_duration_seconds").record(took);
}
