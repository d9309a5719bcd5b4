//! The dashboard: its embedded files, and the one report that it polls.

use super::status::{find_service, status};
use crate::{config::Name, daemon::Handle, snapshot::ServiceSnapshot};
use axum::{Router, http::header, routing::get};
use maglev_api::Status;
use serde::Serialize;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/dashboard/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/dashboard/main.js", SCRIPT, include_str!("main.js")),
    ("/dashboard/backends.js", SCRIPT, include_str!("backends.js")),
    ("/dashboard/charts.js", SCRIPT, include_str!("charts.js")),
    ("/dashboard/page.js", SCRIPT, include_str!("page.js")),
];

/// The browser loads nothing from elsewhere, and refuses to turn any string into markup.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
                      require-trusted-types-for 'script'";

pub fn files<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}

/// One service in full and a summary of each of the others, so that a poll stays small on a large
/// balancer.
#[derive(Serialize)]
pub struct Overview {
    services: Vec<ServiceSummary>,
    status: Status,
    strip: Option<SlotSample>,
}

#[derive(Serialize)]
struct ServiceSummary {
    name: Name,
    serving: usize,
    failing: usize,
    backends: usize,
}

/// Evenly spaced slots of the table, which the dashboard draws as a strip.
#[derive(Serialize)]
struct SlotSample {
    slots: Vec<usize>,
    owners: Vec<Name>,
    shift: Option<LastMoves>,
}

#[derive(Serialize)]
struct LastMoves {
    seconds_ago: u64,
    before: Vec<Name>,
    moved: Vec<usize>,
}

impl Overview {
    /// Shows the service called `name` in full, or the first service if there is no name.
    pub fn gather(daemon: &Handle, name: Option<&str>) -> anyhow::Result<Self> {
        let snapshot = &daemon.view().snapshot;
        let named = name.map(|name| find_service(snapshot, name)).transpose()?;
        let shown = named.or(snapshot.services.first().map(|first| &**first));
        Ok(Self {
            services: snapshot.services.iter().map(|service| ServiceSummary::of(service)).collect(),
            status: status(daemon, shown.map(|service| &*service.config.name))?,
            strip: shown.filter(|service| !service.slots().is_empty()).map(SlotSample::of),
        })
    }
}

impl ServiceSummary {
    fn of(ServiceSnapshot { config, backends, .. }: &ServiceSnapshot) -> Self {
        Self {
            name: config.name.clone(),
            serving: backends.iter().filter(|backend| backend.serving).count(),
            failing: backends.iter().filter(|backend| backend.down || backend.ejected).count(),
            backends: backends.len(),
        }
    }
}

impl SlotSample {
    fn of(service: &ServiceSnapshot) -> Self {
        let shift = service.last_moves.as_ref().map(|shift| LastMoves {
            seconds_ago: shift.at.elapsed().as_secs(),
            before: shift.before.clone(),
            moved: shift.moved.clone(),
        });
        Self { slots: service.sampled_slots().collect(), owners: service.sampled_owners(), shift }
    }
}
