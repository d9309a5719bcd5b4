//! Sends requests to a running balancer.

use crate::{
    Announcements, BackendChanged, BackendCommand, ErrorBody, ExplainQuery, Explanation,
    FlowStatus, Plan, PlanRequest, Reloaded, ServiceQuery, Status, Upgraded,
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, Response, StatusCode, body::Bytes, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use std::{env, fs, io, net::SocketAddr, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    time::timeout,
};

/// How long a request on the control socket may take. It allows for a reload of the largest config.
pub const SOCKET_TIMEOUT: Duration = Duration::from_mins(5);
/// A balancer that takes longer to say whether it is ready counts as not ready.
const READY_TIMEOUT: Duration = Duration::from_secs(5);

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ApiError {
    /// The balancer refused the request for this reason, and changed nothing.
    #[error("{0}")]
    Refused(String),
    #[error("not ready: {0}")]
    NotReady(String),
    /// The request may or may not have been carried out.
    #[error("no answer from a balancer at {} ({})", socket.display(), advice(source))]
    NoAnswer { socket: PathBuf, source: Cause },
    #[error("cannot read the balancer's reply")]
    BadReply(#[source] serde_json::Error),
    #[error(transparent)]
    Other(#[from] Cause),
}

fn advice(cause: &Cause) -> &'static str {
    match cause.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::PermissionDenied) => "run this as its user, or as root",
        _ => "see --socket",
    }
}

/// A client of the control socket. Every call blocks, so an async task must use `spawn_blocking`.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
pub struct Client {
    /// The balancer's control socket [default: this user's, else /run/maglev/control.sock]
    #[cfg_attr(feature = "clap", arg(long, value_name = "PATH", global = true))]
    pub socket: Option<PathBuf>,
}

impl Client {
    /// The balancer's status, with every service or with only one.
    pub fn status(&self, service: Option<&str>) -> Result<Status, ApiError> {
        self.get("/v1/status", &ServiceQuery { service: service.map(Into::into) })
    }

    /// The flows under NAT, of every service or of only one.
    pub fn flows(&self, service: Option<&str>) -> Result<Vec<FlowStatus>, ApiError> {
        self.get("/v1/flows", &ServiceQuery { service: service.map(Into::into) })
    }

    /// Fails, with the reason, unless the balancer should be given traffic.
    pub fn ready(&self) -> Result<(), ApiError> {
        let response = self.call(Method::GET, "/readyz", Vec::new(), READY_TIMEOUT)?;
        if response.status() == StatusCode::SERVICE_UNAVAILABLE {
            let reason = String::from_utf8_lossy(response.body());
            return Err(ApiError::NotReady(reason.trim_end().into()));
        }
        successful_body(response).map(drop)
    }

    /// Where a client's flow goes, and why.
    pub fn explain(&self, query: &ExplainQuery) -> Result<Explanation, ApiError> {
        self.get("/v1/explain", query)
    }

    /// Loads the config file again, and returns once it is live.
    pub fn reload(&self) -> Result<Reloaded, ApiError> {
        self.post("/v1/reload", &())
    }

    /// What would move if this config were loaded.
    pub fn plan(&self, config: &PlanRequest) -> Result<Plan, ApiError> {
        self.post("/v1/plan", config)
    }

    /// Overrides one backend, and returns once the change is saved and live.
    pub fn command(&self, command: &BackendCommand) -> Result<BackendChanged, ApiError> {
        self.post("/v1/backend", command)
    }

    /// Has the installed binary take over, and returns once it serves.
    pub fn upgrade(&self) -> Result<Upgraded, ApiError> {
        self.post("/v1/upgrade", &())
    }

    /// Stops announcing the services' addresses, and returns once routers have had time to act.
    pub fn withdraw(&self) -> Result<Announcements, ApiError> {
        self.post("/v1/withdraw", &())
    }

    /// Undoes [`Self::withdraw`].
    pub fn announce(&self) -> Result<Announcements, ApiError> {
        self.post("/v1/announce", &())
    }

    fn get<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T, ApiError> {
        decode(self.call(Method::GET, &uri(path, query)?, Vec::new(), SOCKET_TIMEOUT)?)
    }

    fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, ApiError> {
        let body = serde_json::to_vec(body).map_err(Cause::from)?;
        decode(self.call(Method::POST, path, body, SOCKET_TIMEOUT)?)
    }

    fn call(
        &self,
        method: Method,
        uri: &str,
        body: Vec<u8>,
        limit: Duration,
    ) -> Result<Response<Bytes>, ApiError> {
        let socket = self.socket.clone().unwrap_or_else(find_socket);
        let request = Request::builder().method(method).uri(uri).header(header::HOST, "localhost");
        let request = request.body(body.into()).map_err(Cause::from)?;
        let call = async { send(UnixStream::connect(&socket).await?, request, usize::MAX).await };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let response =
            runtime.map_err(Cause::from)?.block_on(async { timeout(limit, call).await? });
        response.map_err(|source| ApiError::NoAnswer { socket, source })
    }
}

/// Sends a GET request to a balancer's read-only admin address. It fails if the reply has more than
/// `max_bytes`, and has no timeout of its own.
pub async fn get_from<T: DeserializeOwned>(
    address: SocketAddr,
    path: &str,
    query: &impl Serialize,
    max_bytes: usize,
) -> Result<T, ApiError> {
    let request = Request::get(uri(path, query)?).header(header::HOST, address.to_string());
    let request = request.body(Full::default()).map_err(Cause::from)?;
    let stream = TcpStream::connect(address).await.map_err(Cause::from)?;
    decode(send(stream, request, max_bytes).await?)
}

/// The places where a control socket is by default. This user's own default comes first.
pub fn default_sockets() -> Vec<PathBuf> {
    let user = rustix::process::geteuid();
    let mut folders = Vec::new();
    if !user.is_root() {
        let runtime = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        folders.extend(runtime.filter(|path| path.is_absolute()).map(|path| path.join("maglev")));
        folders.push(env::temp_dir().join(format!("maglev-{}", user.as_raw())));
    }
    folders.push("/run/maglev".into());
    folders.iter().map(|folder| folder.join("control.sock")).collect()
}

/// The first default socket that belongs to this user or to root, else the last. Another user could
/// have made a socket in the temporary folder, so that is not trusted.
fn find_socket() -> PathBuf {
    let owners = [0, rustix::process::geteuid().as_raw()];
    let is_trusted = |path: &PathBuf| fs::metadata(path).is_ok_and(|f| owners.contains(&f.uid()));
    let mut sockets = default_sockets();
    sockets.remove(sockets.iter().position(is_trusted).unwrap_or(sockets.len() - 1))
}

fn uri(path: &str, query: &impl Serialize) -> Result<String, Cause> {
    Ok(format!("{path}?{}", serde_urlencoded::to_string(query)?))
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
    max_bytes: usize,
) -> Result<Response<Bytes>, Cause> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    Ok(Response::from_parts(head, Limited::new(body, max_bytes).collect().await?.to_bytes()))
}

fn decode<T: DeserializeOwned>(response: Response<Bytes>) -> Result<T, ApiError> {
    serde_json::from_slice(&successful_body(response)?).map_err(ApiError::BadReply)
}

fn successful_body(response: Response<Bytes>) -> Result<Bytes, ApiError> {
    let (status, body) = (response.status(), response.into_body());
    if status.is_success() {
        return Ok(body);
    }
    let reason = serde_json::from_slice(&body).map(|body: ErrorBody| body.error);
    Err(ApiError::Refused(reason.unwrap_or_else(|_| status.to_string())))
}
