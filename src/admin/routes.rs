//! The JSON API, /metrics, /healthz and /readyz. Only the control socket has routes that change
//! anything.

use super::{
    dashboard::{self, Overview},
    explain,
    reports::Reports,
    status::{self, find_service},
};
use crate::{
    config::{ConfigText, ForwardMode, limits, normal, unbracket},
    daemon::Handle,
    fleet::peers,
    footprint, metrics,
    snapshot::ServiceSnapshot,
    sys::memory::FreeMemory,
    upgrade::ProcessInfo,
};
use anyhow::Context;
use axum::{
    Json, Router,
    body::{Body, Bytes, HttpBody},
    extract::{
        DefaultBodyLimit, Query, Request, State,
        rejection::{BytesRejection, QueryRejection},
    },
    http::{StatusCode, header, uri::Authority},
    middleware::map_request,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use maglev_api::{
    Announcements, BackendChanged, BackendCommand, ErrorBody, ExplainQuery, Explanation,
    PlanRequest, Reloaded, ServiceQuery, Upgraded,
};
use serde::{Serialize, de::DeserializeOwned};
use std::{net::IpAddr, sync::Arc};
use tokio::task::spawn_blocking;

#[derive(Clone)]
struct RouteState {
    daemon: Arc<Handle>,
    reports: Arc<Reports>,
}

/// The routes of an admin address that is bound to `address`.
pub fn read_only(daemon: &Arc<Handle>, address: IpAddr) -> Router {
    let routes = finish(read_only_routes(), daemon);
    if address.to_canonical().is_loopback() {
        return routes.layer(map_request(refuse_foreign_host));
    }
    routes
}

pub fn control(daemon: &Arc<Handle>) -> Router {
    let routes = read_only_routes()
        .route("/v1/flows", get(flows))
        .route("/v1/reload", post(reload))
        .route("/v1/upgrade", post(upgrade))
        .route("/v1/withdraw", post(async |api| set_withdrawn(api, true).await))
        .route("/v1/announce", post(async |api| set_withdrawn(api, false).await))
        .route("/v1/plan", post(plan))
        .route("/v1/backend", post(backend))
        .layer(DefaultBodyLimit::max(limits::REQUEST_BYTES))
        .layer(map_request(refuse_body_too_large_for_memory));
    finish(routes, daemon)
}

fn read_only_routes() -> Router<RouteState> {
    dashboard::files()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/metrics", get(scrape))
        .route("/v1/status", get(status))
        .route("/v1/overview", get(overview))
        .route("/v1/explain", get(explain))
        .route("/v1/owners", get(owners))
}

fn finish(routes: Router<RouteState>, daemon: &Arc<Handle>) -> Router {
    let refuse = |code, text: &'static str| async move || ErrorReply(code, text.into());
    routes
        .fallback(refuse(StatusCode::NOT_FOUND, "no such path on this listener"))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "wrong method"))
        .with_state(RouteState { daemon: daemon.clone(), reports: Arc::default() })
}

/// A web page can point its own DNS name at loopback, and then read the replies as its own. Its
/// requests still carry that name, which is how they differ from a local client's.
async fn refuse_foreign_host(request: Request) -> Result<Request, ErrorReply> {
    let is_local = |host: Authority| {
        let name = host.host().trim_end_matches('.').to_ascii_lowercase();
        name.rsplit('.').next() == Some("localhost") || unbracket(&name).parse::<IpAddr>().is_ok()
    };
    let mut hosts = request.headers().get_all(header::HOST).iter().filter(|host| !host.is_empty());
    if hosts.all(|host| Authority::try_from(host.as_bytes()).is_ok_and(is_local)) {
        return Ok(request);
    }
    let why = "on loopback, the Host header must be localhost or an IP address";
    Err(ErrorReply(StatusCode::FORBIDDEN, why.into()))
}

/// A body is in memory up to three times while it is read and decoded.
async fn refuse_body_too_large_for_memory(request: Request) -> Result<Request, ErrorReply> {
    let size = request.body().size_hint().upper().unwrap_or(u64::MAX);
    footprint::ensure_fits(
        "the request",
        3 * size.min(limits::REQUEST_BYTES as u64),
        FreeMemory::own,
    )?;
    Ok(request)
}

async fn healthz(State(api): State<RouteState>) -> (StatusCode, &'static str) {
    match &*api.daemon.view() {
        view if view.ready => (StatusCode::OK, "ok\n"),
        view if view.stopping => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
    }
}

async fn readyz(State(api): State<RouteState>) -> (StatusCode, String) {
    match api.daemon.view().why_not_ready() {
        None => (StatusCode::OK, "ready\n".into()),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    }
}

async fn scrape(State(api): State<RouteState>) -> Result<Response, ErrorReply> {
    let render = |daemon: &Handle| Ok(metrics::render(&status::status(daemon, None)?).into());
    api.report("text/plain; version=0.0.4; charset=utf-8", render).await
}

async fn status(
    State(api): State<RouteState>,
    query: Result<Query<ServiceQuery>, QueryRejection>,
) -> Result<Response, ErrorReply> {
    let Query(ServiceQuery { service }) = query?;
    api.json(move |daemon| status::status(daemon, service.as_deref())).await
}

async fn overview(
    State(api): State<RouteState>,
    query: Result<Query<ServiceQuery>, QueryRejection>,
) -> Result<Response, ErrorReply> {
    let Query(ServiceQuery { service }) = query?;
    api.json(move |daemon| Overview::gather(daemon, service.as_deref())).await
}

async fn flows(
    State(api): State<RouteState>,
    query: Result<Query<ServiceQuery>, QueryRejection>,
) -> Result<Response, ErrorReply> {
    let Query(ServiceQuery { service }) = query?;
    api.json(move |daemon| {
        let snapshot = &daemon.view().snapshot;
        let is_nat = |service: &ServiceSnapshot| service.config.mode() == ForwardMode::Nat;
        let named = service.as_deref().map(|name| find_service(snapshot, name)).transpose()?;
        anyhow::ensure!(
            named.map_or_else(|| snapshot.services.iter().any(|one| is_nat(one)), is_nat),
            "only flows under forward = \"nat\" can be listed"
        );
        Ok(daemon.packet_path().flows(service.as_deref()))
    })
    .await
}

async fn explain(
    State(api): State<RouteState>,
    query: Result<Query<ExplainQuery>, QueryRejection>,
) -> Result<Json<Explanation>, ErrorReply> {
    let query = query?.0;
    let explain = move || explain::explain(&api.daemon, &query);
    Ok(Json(spawn_blocking(explain).await.map_err(anyhow::Error::from)??))
}

async fn owners(
    State(api): State<RouteState>,
    query: Result<Query<ServiceQuery>, QueryRejection>,
) -> Result<Response, ErrorReply> {
    let name = query?.0.service.context("name a service, as in ?service=web")?;
    api.report("application/json", move |daemon| {
        let view = daemon.view();
        let owners = daemon.packet_path().owners(&find_service(&view.snapshot, &name)?.config);
        let owners = owners.context("the service has no second chance, or is still starting")?;
        Ok(serde_json::to_vec(&peers::OwnersReply::from(owners))?)
    })
    .await
}

async fn set_withdrawn(
    State(api): State<RouteState>,
    withdrawn: bool,
) -> Result<Json<Announcements>, ErrorReply> {
    api.daemon.set_withdrawn(withdrawn).await?;
    Ok(Json(api.daemon.view().announcements.clone().unwrap_or_default()))
}

async fn reload(State(api): State<RouteState>) -> Result<Json<Reloaded>, ErrorReply> {
    api.daemon.reload().await?;
    Ok(Json(status::reloaded(&api.daemon.view())))
}

async fn upgrade(State(api): State<RouteState>) -> Result<Json<Upgraded>, ErrorReply> {
    let ProcessInfo { pid, version } = api.daemon.upgrade().await?;
    Ok(Json(Upgraded { pid, version }))
}

async fn plan(
    State(api): State<RouteState>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ErrorReply> {
    let PlanRequest { path, text } = json(body)?;
    let plan = api.daemon.plan(ConfigText { path, text }).await?;
    api.json(|_| Ok(plan)).await
}

async fn backend(
    State(api): State<RouteState>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<BackendChanged>, ErrorReply> {
    let mut command: BackendCommand = json(body)?;
    for name in [&mut command.service, &mut command.backend] {
        *name = normal(name).to_string();
    }
    let service = command.service.clone();
    let backend = api.daemon.command(command).await?;
    Ok(Json(status::backend_changed(&api.daemon.view(), &service, backend)))
}

/// Takes any content type, since `curl -d` does not say that it sends JSON.
fn json<T: DeserializeOwned>(body: Result<Bytes, BytesRejection>) -> Result<T, ErrorReply> {
    let body = body.map_err(|error| ErrorReply(error.status(), error.body_text()))?;
    serde_json::from_slice(&body)
        .map_err(|error| ErrorReply(StatusCode::BAD_REQUEST, error.to_string()))
}

impl RouteState {
    async fn json<T: Serialize>(
        self,
        gather: impl FnOnce(&Handle) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<Response, ErrorReply> {
        self.report("application/json", |daemon| Ok(serde_json::to_vec(&gather(daemon)?)?)).await
    }

    async fn report(
        self,
        content_type: &'static str,
        render: impl FnOnce(&Handle) -> anyhow::Result<Vec<u8>> + Send + 'static,
    ) -> Result<Response, ErrorReply> {
        let report = self.reports.render(move || render(&self.daemon)).await?;
        Ok(([(header::CONTENT_TYPE, content_type)], Body::new(report)).into_response())
    }
}

struct ErrorReply(StatusCode, String);

impl From<anyhow::Error> for ErrorReply {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}"))
    }
}

impl From<QueryRejection> for ErrorReply {
    fn from(error: QueryRejection) -> Self {
        Self(error.status(), error.body_text())
    }
}

impl IntoResponse for ErrorReply {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}
