//! A service's `[service.health]` section.

use super::{
    Forward, Keyword, OnDown, Protocol, Service,
    limits::{CHECK_BYTES, HOUR, MILLISECOND, SECOND},
    reader::{Result, Section, Value},
};
use hyper::http::uri::{Authority, PathAndQuery};
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use std::{net::SocketAddr, ops::RangeInclusive, time::Duration};

/// How a backend is probed, and how many results make a verdict.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Health {
    pub check: Check,
    pub port: Option<u16>,
    pub interval: Duration,
    pub timeout: Duration,
    /// Each wait is longer or shorter than `interval` by up to this much.
    pub jitter: Duration,
    pub rise: u32,
    pub fall: u32,
    /// Whether a probe opens with a PROXY header, if the service's connections do.
    pub send_proxy: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Check {
    Tcp {
        send: Vec<u8>,
        expect: Vec<u8>,
    },
    Udp {
        send: Vec<u8>,
        expect: Vec<u8>,
    },
    Http(Http),
    /// Whether the backend's host answers on the link. It stands in where the file names no check.
    Neighbour,
}

impl Check {
    /// Whether it only asks if the port is open.
    pub fn only_connects(&self) -> bool {
        matches!(self, Self::Tcp { send, expect } if send.is_empty() && expect.is_empty())
    }
}

impl Service {
    /// Whether the flows of a backend that goes down must end.
    pub fn evicts_when_down(&self) -> bool {
        self.protocol == Protocol::Udp || self.on_down == OnDown::Close
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Http {
    pub path: PathAndQuery,
    pub host: Option<Authority>,
    pub status: Vec<RangeInclusive<u16>>,
    /// What the body must contain.
    pub expect: Vec<u8>,
    pub tls: Option<Trust>,
}

/// Which certificates an HTTPS check accepts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Trust {
    System,
    Roots(Vec<CertificateDer<'static>>),
    Anyone,
}

/// Ejection after failed connects or ICMP errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passive {
    pub failures: u32,
    pub period: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Tcp,
    Http,
    Https,
    Udp,
    None,
}

impl Keyword for Kind {
    const WORDS: &[(&str, Self)] = &[
        ("tcp", Self::Tcp),
        ("http", Self::Http),
        ("https", Self::Https),
        ("udp", Self::Udp),
        ("none", Self::None),
    ];
}

pub(super) fn read(
    s: &mut Section,
    listen: SocketAddr,
    protocol: Protocol,
    forward: Forward,
) -> Result<(Option<Health>, Option<Passive>)> {
    let stated = s.get("kind", Value::keyword)?;
    let kind = stated.unwrap_or(if protocol == Protocol::Tcp { Kind::Tcp } else { Kind::None });
    let health = s.refusing(
        stated.is_none() && kind == Kind::None,
        "a UDP service has no check until `kind` names one",
        |s| read_active(s, kind),
    )?;
    let proxied_tcp = forward == Forward::Proxy && protocol == Protocol::Tcp;
    s.refuse(!proxied_tcp, &["send_proxy"], "needs a proxied TCP service")?;
    if listen.port() == 0 && health.as_ref().is_some_and(|health| health.port.is_none()) {
        return Err(s.fault(
            "port",
            "a service on every port needs one to check, in [service.health], or kind = \"none\"",
        ));
    }
    // On every port, any client could get a backend ejected by sending to a port that is closed.
    let sees_failures = proxied_tcp || protocol == Protocol::Udp && listen.port() != 0;
    let passive =
        s.refusing(!sees_failures, "needs a proxied TCP service, or a UDP one on one port", |s| {
            Ok(Passive {
                failures: s.get("eject_after", |v| v.number(0..=1000))?.unwrap_or(5),
                period: s
                    .get("eject_for", |v| v.duration(MILLISECOND..=HOUR))?
                    .unwrap_or(10 * SECOND),
            })
        })?;
    Ok((health, Some(passive).filter(|passive| sees_failures && passive.failures > 0)))
}

fn read_active(s: &mut Section, kind: Kind) -> Result<Option<Health>> {
    let interval = s.get("interval", |v| v.duration(10 * MILLISECOND..=HOUR))?;
    let interval = interval.unwrap_or(2 * SECOND);
    let health = Health {
        check: read_check(s, kind)?,
        port: s.get("port", |v| v.number(1..=u16::MAX))?,
        interval,
        timeout: s.get("timeout", |v| v.duration(MILLISECOND..=HOUR))?.unwrap_or(2 * SECOND),
        jitter: s
            .get("jitter", |v| v.duration(Duration::ZERO..=interval))?
            .unwrap_or(interval / 10),
        rise: s.get("rise", |v| v.number(1..=1000))?.unwrap_or(2),
        fall: s.get("fall", |v| v.number(1..=1000))?.unwrap_or(3),
        send_proxy: s.get("send_proxy", Value::flag)?,
    };
    s.refuse(kind == Kind::Udp, &["send_proxy"], "needs a check over TCP")?;
    Ok((kind != Kind::None).then_some(health))
}

fn read_check(s: &mut Section, kind: Kind) -> Result<Check> {
    let web = matches!(kind, Kind::Http | Kind::Https);
    let send =
        s.refusing(web, "needs kind = \"tcp\" or \"udp\"", |s| bytes(s, "send", "send_hex"))?;
    let expect = bytes(s, "expect", "expect_hex")?;
    let trust = s.refusing(kind != Kind::Https, "needs kind = \"https\"", read_trust)?;
    let http = s.refusing(!web, "needs kind = \"http\" or \"https\"", |s| {
        Ok(Http {
            path: s.get("path", |v| v.parsed(path))?.unwrap_or(PathAndQuery::from_static("/")),
            host: s.get("host", |v| v.parsed(host))?,
            status: s.get("status", |v| v.list(status))?.unwrap_or_else(|| vec![200..=399]),
            expect: expect.clone(),
            tls: (kind == Kind::Https).then_some(trust),
        })
    })?;
    Ok(match kind {
        Kind::Http | Kind::Https => Check::Http(http),
        Kind::Udp if send.is_empty() => {
            return Err(s.fault("kind", "a UDP check needs `send` or `send_hex`, to get a reply"));
        }
        Kind::Udp => Check::Udp { send, expect },
        Kind::Tcp | Kind::None => Check::Tcp { send, expect },
    })
}

/// Bytes given as text under one key, or as hexadecimal under another.
fn bytes(s: &mut Section, text_key: &'static str, hex_key: &'static str) -> Result<Vec<u8>> {
    let text = s.get(text_key, |v| Ok(v.text()?.as_bytes().to_vec()))?;
    let unhex = |digits: &str| hex::decode(digits.split_whitespace().collect::<String>());
    let hex = s.get(hex_key, |v| v.parsed(unhex))?;
    s.refuse(text.is_some(), &[hex_key], &format!("give this or `{text_key}`, not both"))?;
    let bytes = text.or(hex).unwrap_or_default();
    let limit = format!("over the limit of {CHECK_BYTES} bytes");
    s.refuse(bytes.len() > CHECK_BYTES, &[text_key, hex_key], &limit).map(|()| bytes)
}

fn read_trust(s: &mut Section) -> Result<Trust> {
    let verify = s.get("verify", Value::flag)?.unwrap_or(true);
    s.refuse(!verify, &["ca"], "verify = false would ignore this: remove one of them")?;
    let roots = s.get("ca", |value| {
        let path = value.path()?;
        let fault = |why: String| value.fault(format!("{}: {why}", path.display()));
        if !std::fs::metadata(&path).map_err(|error| fault(error.to_string()))?.is_file() {
            return Err(fault("not a file".into()));
        }
        let roots: Vec<_> = CertificateDer::pem_file_iter(&path)
            .and_then(Iterator::collect)
            .map_err(|error| fault(error.to_string()))?;
        match rustls::RootCertStore::empty().add_parsable_certificates(roots.clone()) {
            (0, _) => Err(fault("holds no certificate in PEM form".into())),
            _ => Ok(roots),
        }
    })?;
    Ok(if verify { roots.map_or(Trust::System, Trust::Roots) } else { Trust::Anyone })
}

fn path(text: &str) -> std::result::Result<PathAndQuery, String> {
    text.parse()
        .ok()
        .filter(|path: &PathAndQuery| text.starts_with('/') && path.as_str() == text)
        .ok_or_else(|| format!("{text:?} is not a URL's path, such as \"/healthz\""))
}

fn host(text: &str) -> std::result::Result<Authority, String> {
    let is_named = |host: &Authority| ServerName::try_from(super::unbracket(host.host())).is_ok();
    text.parse()
        .ok()
        .filter(|host| is_named(host) && !text.contains('@'))
        .ok_or_else(|| format!("{text:?} is not a host's name, such as \"example.com\""))
}

/// A code such as `200`, or a range such as `"200-299"`.
fn status(value: Value) -> Result<RangeInclusive<u16>> {
    let Ok(text) = value.text() else {
        return value.number(100..=599).map(|code| code..=code);
    };
    let code = |text: &str| text.trim().parse().ok().filter(|code| (100..=599).contains(code));
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    code(first)
        .zip(code(last))
        .map(|(first, last)| first..=last)
        .filter(|range| !range.is_empty())
        .ok_or_else(|| value.fault(format!("{text:?} is not a code or a range like \"200-299\"")))
}
