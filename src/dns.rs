//! DNS as a source of endpoints: looks up backends' names, and asks again when their TTLs end.
//!
//! Unless the config names its own servers, the addresses come from the host's resolver, so they
//! are the same as every other program gets. That resolver gives no TTL, so the name servers are
//! also asked, for the TTL.

mod answer;
mod records;
mod saved;

pub use saved::SavedAddresses;

use crate::{
    config::{EndpointSource, Name},
    control::SourceUpdate,
};
use answer::DnsAnswer;
use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    thread,
    time::Duration,
};
use tokio::{
    sync::{Semaphore, oneshot},
    task::JoinSet,
    time::sleep,
};

const SHORTEST_TTL: Duration = Duration::from_secs(1);
const LONGEST_TTL: Duration = Duration::from_mins(5);
/// For addresses that did not come from a name server.
const UNKNOWN_TTL: Duration = Duration::from_secs(5);
const AFTER_FAILURE: Duration = Duration::from_secs(2);

/// Keeps a config with thousands of names from flooding the name servers.
static IN_FLIGHT: Semaphore = Semaphore::const_new(128);

/// Looks `host` up at once, and again each time the answer expires. It never returns.
///
/// `known` holds the addresses that the control plane already has for the name.
pub async fn follow(
    host: &Name,
    servers: &[SocketAddr],
    files: &SavedAddresses,
    mut known: BTreeSet<IpAddr>,
    send: impl Fn(SourceUpdate),
) {
    let mut report = move |answer: DnsAnswer| send(answer.into_update(host, &mut known));
    let mut saved = files.load(host).await;
    let mut is_first = true;
    loop {
        let permit = IN_FLIGHT.acquire().await;
        let (mut answer, mut ttl) = resolve(host, servers).await;
        let is_good = answer.failure().is_none();
        if std::mem::take(&mut is_first) {
            // Report the first answer without waiting for its TTL. If DNS has failed, start with
            // the saved addresses.
            report(if is_good || saved.is_empty() {
                answer.clone()
            } else {
                DnsAnswer::of(&saved)
            });
        }
        if is_good && servers.is_empty() {
            ttl = compare(&mut answer, records::ask(host, servers).await);
        }
        drop(permit);
        let addresses = answer.addresses();
        report(answer);
        if is_good && addresses != saved {
            files.save(host, &addresses).await;
            saved = addresses;
        }
        sleep(ttl.clamp(SHORTEST_TTL, LONGEST_TTL)).await;
    }
}

/// Looks up each of `sources` once, all at the same time.
pub async fn resolve_all(
    sources: BTreeSet<&EndpointSource>,
    servers: &[SocketAddr],
) -> Vec<SourceUpdate> {
    let lookups = sources.into_iter().map(|EndpointSource::Dns(host)| {
        let (host, servers) = (host.clone(), servers.to_vec());
        async move {
            let _permit = IN_FLIGHT.acquire().await;
            let (answer, _) = resolve(&host, &servers).await;
            answer.into_update(&host, &mut BTreeSet::new())
        }
    });
    let lookups: JoinSet<_> = lookups.collect();
    lookups.join_all().await
}

/// Asks `servers`, or the host's resolver if there are none. Also returns how long the answer is
/// valid. For the host's resolver, that is only a default.
async fn resolve(host: &str, servers: &[SocketAddr]) -> (DnsAnswer, Duration) {
    if !servers.is_empty() {
        return records::ask(host, servers).await;
    }
    match getaddrinfo(host.into()).await {
        Ok(addresses) => (DnsAnswer::of(&addresses), UNKNOWN_TTL),
        Err(why) => (DnsAnswer { v4: Err(why.clone()), v6: Err(why) }, AFTER_FAILURE),
    }
}

/// `getaddrinfo` cannot be cancelled, so it runs on its own thread, which does not delay the
/// process's exit.
async fn getaddrinfo(host: String) -> Result<BTreeSet<IpAddr>, String> {
    let (sender, result) = oneshot::channel();
    let call = move || drop(sender.send((host, 0).to_socket_addrs()));
    let started = thread::Builder::new().name("maglev-resolver".into()).spawn(call);
    started.map_err(|error| error.to_string())?;
    match result.await.map_err(|error| error.to_string())? {
        Ok(found) => Ok(found.map(|address| address.ip().to_canonical()).collect()),
        Err(error) => {
            let text = error.to_string();
            Err(text.trim_start_matches("failed to lookup address information: ").into())
        }
    }
}

/// Compares the `answer` of the host's resolver with the name servers' records. Returns how long
/// the answer is valid.
fn compare(answer: &mut DnsAnswer, (records, ttl): (DnsAnswer, Duration)) -> Duration {
    let (ours, theirs) = (answer.addresses(), records.addresses());
    if !ours.is_disjoint(&theirs) {
        // The host's resolver leaves out a family whose query failed, and does not say so.
        for (family, records) in [(&mut answer.v4, records.v4), (&mut answer.v6, records.v6)] {
            if *family == Ok(Vec::new()) && records != *family {
                *family = Err("the host's resolver left a family out".into());
            }
        }
    }
    if ours == theirs { ttl } else { ttl.min(UNKNOWN_TTL) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_give_their_ttl_only_to_the_same_addresses_and_expose_a_failed_family() {
        let answer = |ip: &str| DnsAnswer::of(&[ip.parse().unwrap()].into());
        let (mut ours, minute) = (answer("10.0.0.1"), Duration::from_mins(1));
        assert_eq!(compare(&mut ours, (answer("10.0.0.1"), minute)), minute);
        assert_eq!(compare(&mut ours, (answer("fd00::1"), minute)), UNKNOWN_TTL);
        assert_eq!(ours.v6, Ok(Vec::new()));
        compare(
            &mut ours,
            (DnsAnswer { v6: Err("timed out".into()), ..answer("10.0.0.1") }, minute),
        );
        assert!(ours.v6.is_err());
    }
}
