//! Looks up backends' DNS names, and says when to ask again.

use crate::{config::Name, control::Answer};
use hickory_resolver::{
    Resolver, TokioResolver,
    config::{NameServerConfig, ResolverConfig},
    lookup::Lookup,
    net::{NetError, runtime::TokioRuntimeProvider},
    proto::rr::RecordType,
};
use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};
use tokio::{sync::Semaphore, task::JoinSet};

const SHORTEST_TTL: Duration = Duration::from_secs(1);
const LONGEST_TTL: Duration = Duration::from_mins(5);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// Keeps a config with thousands of names from flooding the name servers.
static IN_FLIGHT: Semaphore = Semaphore::const_new(128);

/// Asks `servers`, or else the host's own, for both families. Returns how long the answer holds.
pub async fn resolve(host: &str, servers: &[SocketAddr]) -> (Answer, Duration) {
    let _permit = IN_FLIGHT.acquire().await;
    let results = match resolver(servers) {
        Ok(resolver) => query(&resolver, host).await,
        Err(error) => [Err(error.clone()), Err(error)],
    };
    let expiry = results.iter().flatten().map(Lookup::valid_until).min();
    let ttl = expiry.map_or(AFTER_FAILURE, |expiry| expiry - Instant::now());
    let [v4, v6] = results.map(addresses);
    (Answer { v4, v6 }, ttl.clamp(SHORTEST_TTL, LONGEST_TTL))
}

/// Looks up each of `hosts` once, all at the same time.
pub async fn resolve_all(hosts: BTreeSet<&Name>, servers: &[SocketAddr]) -> Vec<(Name, Answer)> {
    let lookups = hosts.into_iter().map(|host| {
        let (host, servers) = (host.clone(), servers.to_vec());
        async move {
            let (answer, _) = resolve(&host, &servers).await;
            (host, answer)
        }
    });
    let lookups: JoinSet<_> = lookups.collect();
    lookups.join_all().await
}

/// Made anew for each lookup, which follows edits to /etc/resolv.conf and /etc/hosts.
fn resolver(servers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let server = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        server
    };
    let mut builder = if servers.is_empty() {
        Resolver::builder_tokio()?
    } else {
        let config = ResolverConfig::from_name_servers(servers.iter().map(server).collect());
        Resolver::builder_with_config(config, TokioRuntimeProvider::default())
    };
    let options = builder.options_mut();
    (options.timeout, options.attempts, options.cache_size) = (QUERY_TIMEOUT, 1, 0);
    builder.build()
}

async fn query(resolver: &TokioResolver, host: &str) -> [Result<Lookup, NetError>; 2] {
    let types = [RecordType::A, RecordType::AAAA];
    let (v4, v6) = tokio::join!(resolver.lookup(host, types[0]), resolver.lookup(host, types[1]));
    let mut results = [v4, v6];
    // A family with no answer goes on down the search list, and reports only how the last name
    // fared. The name that the other family found says whether it truly has no records.
    let found = results.iter().flatten().next().map(|lookup| lookup.query().name().clone());
    for (result, record_type) in results.iter_mut().zip(types) {
        if let (Err(error), Some(name)) = (&result, &found)
            && error.is_no_records_found()
        {
            *result = resolver.lookup(name.clone(), record_type).await;
        }
    }
    results
}

fn addresses(result: Result<Lookup, NetError>) -> Result<Vec<IpAddr>, String> {
    match result {
        Ok(lookup) => {
            let addresses = lookup.answers().iter().filter_map(|record| record.data.ip_addr());
            Ok(addresses.map(|ip| ip.to_canonical()).collect())
        }
        Err(error) if error.is_nx_domain() => Err("no such name".into()),
        Err(error) if error.is_no_records_found() => Ok(Vec::new()),
        Err(error) => Err(error.to_string()),
    }
}
