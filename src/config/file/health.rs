//! Reads a service's `[service.health]` section.

use super::reader::{Result, Section, TomlValue};
use crate::config::{
    Check, Ejection, Health, Http, Keyword, Protocol, ServiceConfig, Trust,
    limits::{self, SECOND},
    unbracket,
    validate::{CANNOT_EJECT, NEEDS_TCP_PROXY, check_payload},
};
use hyper::http::uri::{Authority, PathAndQuery};
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use std::{ops::RangeInclusive, sync::Arc, time::Duration};

#[derive(Clone, Copy, PartialEq)]
enum CheckKind {
    Tcp,
    Http,
    Https,
    Udp,
    None,
}

impl Keyword for CheckKind {
    const WORDS: &[(&str, Self)] = &[
        ("tcp", Self::Tcp),
        ("http", Self::Http),
        ("https", Self::Https),
        ("udp", Self::Udp),
        ("none", Self::None),
    ];
}

/// Sets the checks of the service's pool. Their defaults depend on its listener and forwarding.
pub fn read(s: &mut Section, service: &mut ServiceConfig) -> Result<()> {
    let stated = s.get("kind", TomlValue::keyword)?;
    let is_tcp = service.listener.protocol == Protocol::Tcp;
    let kind = stated.unwrap_or(if is_tcp { CheckKind::Tcp } else { CheckKind::None });
    let health = s.refusing(
        stated.is_none() && kind == CheckKind::None,
        "a UDP service has no check until `kind` names one",
        |s| read_active(s, kind),
    )?;
    s.refuse(!service.is_tcp_proxy(), &["send_proxy"], NEEDS_TCP_PROXY)?;
    let can_eject = service.can_eject();
    let ejection = s.refusing(!can_eject, CANNOT_EJECT, read_ejection)?;
    service.pool.health = (kind != CheckKind::None).then(|| Arc::new(health));
    service.pool.ejection = (can_eject && ejection.failures > 0).then_some(ejection);
    Ok(())
}

fn read_ejection(s: &mut Section) -> Result<Ejection> {
    // 0 turns ejection off.
    let failures = s.get("eject_after", |v| v.number(0..=*limits::RESULTS_IN_A_ROW.end()))?;
    let period = s.get("eject_for", |v| v.duration(limits::TIMEOUT))?;
    Ok(Ejection { failures: failures.unwrap_or(5), period: period.unwrap_or(10 * SECOND) })
}

fn read_active(s: &mut Section, kind: CheckKind) -> Result<Health> {
    let default = Health::new(read_check(s, kind)?);
    let interval = s.get("interval", |v| v.duration(limits::CHECK_INTERVAL))?;
    let interval = interval.unwrap_or(default.interval);
    let jitter = s.get("jitter", |v| v.duration(Duration::ZERO..=interval))?;
    Ok(Health {
        port: s.get("port", |v| v.number(limits::PORT))?,
        interval,
        timeout: s.get("timeout", |v| v.duration(limits::TIMEOUT))?.unwrap_or(default.timeout),
        jitter: jitter.unwrap_or(interval / 10),
        rise: s.get("rise", |v| v.number(limits::RESULTS_IN_A_ROW))?.unwrap_or(default.rise),
        fall: s.get("fall", |v| v.number(limits::RESULTS_IN_A_ROW))?.unwrap_or(default.fall),
        send_proxy: s.get("send_proxy", TomlValue::flag)?,
        check: default.check,
    })
}

fn read_check(s: &mut Section, kind: CheckKind) -> Result<Check> {
    let web = matches!(kind, CheckKind::Http | CheckKind::Https);
    let send =
        s.refusing(web, "needs kind = \"tcp\" or \"udp\"", |s| bytes(s, "send", "send_hex"))?;
    let expect = bytes(s, "expect", "expect_hex")?;
    let trust = s.refusing(kind != CheckKind::Https, "needs kind = \"https\"", read_trust)?;
    let http = s.refusing(!web, "needs kind = \"http\" or \"https\"", |s| {
        Ok(Http {
            path: s.get("path", |v| v.parsed(path))?.unwrap_or(PathAndQuery::from_static("/")),
            host: s.get("host", |v| v.parsed(host))?,
            status: s.get("status", |v| v.list(status))?.unwrap_or_else(|| vec![200..=399]),
            expect: expect.clone(),
            tls: (kind == CheckKind::Https).then_some(trust),
        })
    })?;
    Ok(match kind {
        CheckKind::Http | CheckKind::Https => Check::Http(http),
        CheckKind::Udp => Check::Udp { send, expect },
        CheckKind::Tcp | CheckKind::None => Check::Tcp { send, expect },
    })
}

/// Bytes given as text under one key, or as hexadecimal under another.
fn bytes(s: &mut Section, text_key: &'static str, hex_key: &'static str) -> Result<Vec<u8>> {
    let text = s.get(text_key, |v| Ok(v.text()?.as_bytes().to_vec()))?;
    let unhex = |digits: &str| hex::decode(digits.split_whitespace().collect::<String>());
    let hex = s.get(hex_key, |v| v.parsed(unhex))?;
    s.refuse(text.is_some(), &[hex_key], &format!("give this or `{text_key}`, not both"))?;
    let bytes = text.or(hex).unwrap_or_default();
    match check_payload(&bytes) {
        Ok(()) => Ok(bytes),
        Err(why) => s.refuse(true, &[text_key, hex_key], &why).map(|()| bytes),
    }
}

fn read_trust(s: &mut Section) -> Result<Trust> {
    let verify = s.get("verify", TomlValue::flag)?.unwrap_or(true);
    s.refuse(!verify, &["ca"], "verify = false would ignore this: remove one of them")?;
    let roots = s.get("ca", |value| {
        let path = value.path()?;
        let refusal = |why: String| value.error(format!("{}: {why}", path.display()));
        if !std::fs::metadata(&path).map_err(|error| refusal(error.to_string()))?.is_file() {
            return Err(refusal("not a file".into()));
        }
        let roots: Vec<_> = CertificateDer::pem_file_iter(&path)
            .and_then(Iterator::collect)
            .map_err(|error| refusal(error.to_string()))?;
        match rustls::RootCertStore::empty().add_parsable_certificates(roots.clone()) {
            (0, _) => Err(refusal("holds no certificate in PEM form".into())),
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
    let is_named = |host: &Authority| ServerName::try_from(unbracket(host.host())).is_ok();
    text.parse()
        .ok()
        .filter(|host| is_named(host) && !text.contains('@'))
        .ok_or_else(|| format!("{text:?} is not a host's name, such as \"example.com\""))
}

/// A code such as `200`, or a range such as `"200-299"`.
fn status(value: TomlValue) -> Result<RangeInclusive<u16>> {
    let Ok(text) = value.text() else {
        return value.number(limits::HTTP_STATUS).map(|code| code..=code);
    };
    let code =
        |text: &str| text.trim().parse().ok().filter(|code| limits::HTTP_STATUS.contains(code));
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    code(first)
        .zip(code(last))
        .map(|(first, last)| first..=last)
        .filter(|range| !range.is_empty())
        .ok_or_else(|| value.error(format!("{text:?} is not a code or a range like \"200-299\"")))
}
