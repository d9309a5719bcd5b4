//! Talks to a running balancer over its control socket.

use super::{
    Changed, ExplainQuery, Explanation, Failure, Reloaded, Status, StatusQuery,
    listeners::SOCKET_TIMEOUT,
};
use crate::{
    config::{ConfigText, usual_sockets},
    control::{BackendCommand, Plan},
};
use anyhow::{Context, bail};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, StatusCode, body::Bytes, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use std::{fs, io, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixStream,
    time::timeout,
};

/// A balancer that takes longer to say whether it is ready counts as not ready.
const READY_TIMEOUT: Duration = Duration::from_secs(5);

/// Every call blocks, so none may be made from an async task.
#[derive(Clone, Debug, clap::Args)]
pub struct Client {
    /// The balancer's control socket [default: this user's, else /run/maglev/control.sock]
    #[arg(long, value_name = "PATH", global = true)]
    pub socket: Option<PathBuf>,
}

impl Client {
    pub fn status(&self, service: Option<&str>) -> anyhow::Result<Status> {
        self.get("/v1/status", &StatusQuery { service: service.map(Into::into) })
    }

    /// Fails, with the reason, unless the balancer should be given traffic.
    pub fn ready(&self) -> anyhow::Result<()> {
        match self.call(Method::GET, "/readyz", Vec::new(), READY_TIMEOUT)? {
            Answer(StatusCode::SERVICE_UNAVAILABLE, reason) => {
                bail!("not ready: {}", String::from_utf8_lossy(&reason).trim_end())
            }
            answer => answer.body().map(drop),
        }
    }

    pub fn explain(&self, query: &ExplainQuery) -> anyhow::Result<Explanation> {
        self.get("/v1/explain", query)
    }

    pub fn reload(&self) -> anyhow::Result<Reloaded> {
        self.post("/v1/reload", &())
    }

    pub fn plan(&self, source: &ConfigText) -> anyhow::Result<Plan> {
        self.post("/v1/plan", source)
    }

    pub fn command(&self, command: &BackendCommand) -> anyhow::Result<Changed> {
        self.post("/v1/backend", command)
    }

    pub fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &impl Serialize,
    ) -> anyhow::Result<T> {
        let uri = format!("{path}?{}", serde_urlencoded::to_string(query)?);
        self.call(Method::GET, &uri, Vec::new(), SOCKET_TIMEOUT)?.read()
    }

    pub fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.call(Method::POST, path, serde_json::to_vec(body)?, SOCKET_TIMEOUT)?.read()
    }

    fn call(
        &self,
        method: Method,
        uri: &str,
        body: Vec<u8>,
        limit: Duration,
    ) -> anyhow::Result<Answer> {
        let path = self.path();
        let request = Request::builder().method(method).uri(uri).header(header::HOST, "localhost");
        let request = request.body(Full::<Bytes>::from(body))?;
        let call = async { exchange(UnixStream::connect(&path).await?, request, usize::MAX).await };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = runtime.block_on(async { timeout(limit, call).await? });
        let silent = |error: anyhow::Error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            let is_shut_out = kind == Some(io::ErrorKind::PermissionDenied);
            let fix = if is_shut_out { "run this as its user, or as root" } else { "see --socket" };
            error.context(format!("no answer from a balancer at {} ({fix})", path.display()))
        };
        answer.map_err(silent)
    }

    /// A usual socket that a stranger has planted is passed over.
    fn path(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(|| {
            let owners = [0, rustix::process::geteuid().as_raw()];
            let ours = |path: &PathBuf| fs::metadata(path).is_ok_and(|f| owners.contains(&f.uid()));
            let mut usual = usual_sockets();
            usual.remove(usual.iter().position(ours).unwrap_or(usual.len() - 1))
        })
    }
}

/// What a balancer answered.
pub struct Answer(StatusCode, Bytes);

impl Answer {
    /// The reply, or the refusal as an error.
    pub fn read<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        serde_json::from_slice(&self.body()?).context("cannot read the balancer's reply")
    }

    fn body(self) -> anyhow::Result<Bytes> {
        let Self(status, body) = self;
        if !status.is_success() {
            bail!(serde_json::from_slice(&body).map_or(status.to_string(), |f: Failure| f.error));
        }
        Ok(body)
    }
}

/// Makes one request of a balancer, and takes at most `limit` bytes in answer.
pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
    limit: usize,
) -> anyhow::Result<Answer> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, limit).collect().await.map_err(anyhow::Error::from_boxed)?;
    Ok(Answer(head.status, body.to_bytes()))
}
