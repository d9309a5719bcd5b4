//! Looks up backends' DNS names, and asks again when their TTLs end.
//!
//! Unless the config names its own servers, the addresses come from the host's resolver, so they
//! are those that every other program gets. That gives no TTL, so the name servers are asked too.

mod records;
mod stored;

pub use stored::Stored;

use crate::{config::Name, control::Answer};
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

/// Looks `host` up at once, and again whenever the answer runs out, for ever.
pub async fn follow(host: &str, servers: &[SocketAddr], stored: &Stored, report: impl Fn(Answer)) {
    let mut saved = stored.load(host).await;
    let mut is_first = true;
    loop {
        let permit = IN_FLIGHT.acquire().await;
        let (mut answer, mut ttl) = resolve(host, servers).await;
        let is_good = answer.failure().is_none();
        if std::mem::take(&mut is_first) {
            // A start does not wait for the TTL, and does without DNS if it must.
            report(if is_good || saved.is_empty() { answer.clone() } else { Answer::of(&saved) });
        }
        if is_good && servers.is_empty() {
            ttl = compare(&mut answer, records::ask(host, servers).await);
        }
        drop(permit);
        let addresses = answer.addresses();
        report(answer);
        if is_good && addresses != saved {
            stored.save(host, &addresses).await;
            saved = addresses;
        }
        sleep(ttl.clamp(SHORTEST_TTL, LONGEST_TTL)).await;
    }
}

/// Looks up each of `hosts` once, all at the same time.
pub async fn resolve_all(hosts: BTreeSet<&Name>, servers: &[SocketAddr]) -> Vec<(Name, Answer)> {
    let lookups = hosts.into_iter().map(|host| {
        let (host, servers) = (host.clone(), servers.to_vec());
        async move {
            let _permit = IN_FLIGHT.acquire().await;
            let (answer, _) = resolve(&host, &servers).await;
            (host, answer)
        }
    });
    let lookups: JoinSet<_> = lookups.collect();
    lookups.join_all().await
}

/// Asks `servers`, or else the host's resolver. Returns when to ask again, if nothing more is learnt.
async fn resolve(host: &str, servers: &[SocketAddr]) -> (Answer, Duration) {
    if !servers.is_empty() {
        return records::ask(host, servers).await;
    }
    match getaddrinfo(host.into()).await {
        Ok(addresses) => (Answer::of(&addresses), UNKNOWN_TTL),
        Err(why) => (Answer { v4: Err(why.clone()), v6: Err(why) }, AFTER_FAILURE),
    }
}

/// The call cannot be cancelled, so it has a thread that an exit does not wait for.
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

/// Holds the host's `answer` against the name servers' records. Returns how long it is good for.
fn compare(answer: &mut Answer, (records, ttl): (Answer, Duration)) -> Duration {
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
        let answer = |ip: &str| Answer::of(&[ip.parse().unwrap()].into());
        let (mut ours, minute) = (answer("10.0.0.1"), Duration::from_mins(1));
        assert_eq!(compare(&mut ours, (answer("10.0.0.1"), minute)), minute);
        assert_eq!(compare(&mut ours, (answer("fd00::1"), minute)), UNKNOWN_TTL);
        assert_eq!(ours.v6, Ok(Vec::new()));
        compare(&mut ours, (Answer { v6: Err("timed out".into()), ..answer("10.0.0.1") }, minute));
        assert!(ours.v6.is_err());
    }
}
