//! HTTP and HTTPS checks.

use super::{
    exchange::{Exchange, ProbeConnection, ProbeReply},
    tls::Connector,
};
use crate::{
    config::{Http, unbracket},
    control::Probe,
};
use anyhow::{Context, ensure};
use http_body_util::{BodyExt, Empty};
use hyper::{Request, body::Bytes, client::conn::http1, header, http::uri::Authority};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

pub async fn check(
    probe: &Probe,
    mut stream: TcpStream,
    check: &Http,
    tls: Option<&Connector>,
    exchange: &mut Exchange,
) -> anyhow::Result<()> {
    let host = match (&check.host, &probe.host) {
        (Some(host), _) => host.clone(),
        (None, Some(name)) => name.trim_end_matches('.').parse()?,
        // Under direct return, the backend answers as the service.
        (None, None) => probe.via.map_or(probe.address, |via| via.1).to_string().parse()?,
    };
    let Some(tls) = tls else {
        let result = get(&mut stream, check, &host, &mut exchange.reply).await;
        exchange.connection = Some(ProbeConnection::Http(stream));
        return result;
    };
    let name = ServerName::try_from(unbracket(host.host()).to_owned())?;
    let mut stream = Box::new(tls.connect(name, stream).await.context("TLS")?);
    let result = get(&mut stream, check, &host, &mut exchange.reply).await;
    exchange.connection = Some(ProbeConnection::Https(stream));
    result
}

async fn get(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    check: &Http,
    host: &Authority,
    body: &mut Option<ProbeReply>,
) -> anyhow::Result<()> {
    let request = Request::get(check.path.clone())
        .header(header::HOST, host.as_str())
        .header(header::USER_AGENT, concat!("maglev/", env!("CARGO_PKG_VERSION")))
        .header(header::CONNECTION, "close")
        .body(Empty::<Bytes>::new())?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async {
        let mut response = sender.send_request(request).await?;
        let status = response.status().as_u16();
        ensure!(check.status.iter().any(|range| range.contains(&status)), "HTTP status {status}");
        let body = body.insert(ProbeReply::new(&check.expect));
        while !body.is_satisfied()? {
            let frame = response.frame().await.with_context(|| body.mismatch())??;
            body.bytes.extend(frame.data_ref().into_iter().flatten());
        }
        Ok(())
    };
    // The connection's errors also reach `exchange`, so only that result is used.
    let drive = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        result = exchange => result,
        never = drive => never,
    }
}
