//! Asks name servers for a name's A and AAAA records, unless /etc/hosts has the name.

use super::{AFTER_FAILURE, DnsAnswer, UNKNOWN_TTL};
use hickory_resolver::{
    Hosts, Resolver, TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts},
    lookup::Lookup,
    net::{NetError, runtime::TokioRuntimeProvider},
    proto::{op::Query, rr::RecordType},
    system_conf::read_system_conf,
};
use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const TYPES: [RecordType; 2] = [RecordType::A, RecordType::AAAA];

/// One result for each of [`TYPES`].
type Results = [Result<Lookup, NetError>; 2];

/// Asks `servers`, or else those of /etc/resolv.conf. Returns how long the answer holds.
pub async fn ask(host: &str, servers: &[SocketAddr]) -> (DnsAnswer, Duration) {
    if let Some([v4, v6]) = in_hosts_file(host) {
        return (DnsAnswer { v4: Ok(v4), v6: Ok(v6) }, UNKNOWN_TTL);
    }
    let results = match resolvers(servers) {
        Ok(resolvers) => query_in_turn(&resolvers, host).await,
        Err(error) => [Err(error.clone()), Err(error)],
    };
    let expiry = results.iter().flatten().map(Lookup::valid_until).min();
    let ttl = expiry.map_or(AFTER_FAILURE, |expiry| expiry - Instant::now());
    let [v4, v6] = results.map(|result| match result {
        Ok(lookup) => Ok(addresses(&lookup)),
        Err(error) if error.is_nx_domain() => Err("no such name".into()),
        Err(error) if error.is_no_records_found() => Ok(Vec::new()),
        Err(error) => Err(error.to_string()),
    });
    (DnsAnswer { v4, v6 }, ttl)
}

/// If /etc/hosts has the name for only one family, the name has no addresses of the other family.
fn in_hosts_file(host: &str) -> Option<[Vec<IpAddr>; 2]> {
    let hosts = Hosts::from_system().ok()?;
    let find = |kind| hosts.lookup_static_host(&Query::query(host.parse().ok()?, kind));
    let found = TYPES.map(|kind| find(kind).as_ref().map(addresses).unwrap_or_default());
    found.iter().any(|family| !family.is_empty()).then_some(found)
}

/// One resolver for each server, because a resolver with several servers asks them all at once.
/// They are created for each lookup, so that changes to /etc/resolv.conf take effect.
fn resolvers(servers: &[SocketAddr]) -> Result<Vec<TokioResolver>, NetError> {
    let server = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        server
    };
    let (config, mut options) = match servers {
        [] => read_system_conf()?,
        _ => {
            let servers = servers.iter().map(server).collect();
            (ResolverConfig::from_name_servers(servers), ResolverOpts::default())
        }
    };
    (options.timeout, options.attempts, options.cache_size) = (QUERY_TIMEOUT, 1, 0);
    options.use_hosts_file = ResolveHosts::Never;
    let (domain, mut search, servers) = config.into_parts();
    // The host's own domain is searched only if there is no search list.
    search.extend(domain.filter(|_| search.is_empty()));
    let resolver = |server| {
        let config = ResolverConfig::from_parts(None, search.clone(), vec![server]);
        let builder = Resolver::builder_with_config(config, TokioRuntimeProvider::default());
        builder.with_options(options.clone()).build()
    };
    servers.into_iter().map(resolver).collect()
}

/// The first server that answers decides, even if it says that there is no such name.
async fn query_in_turn(resolvers: &[TokioResolver], host: &str) -> Results {
    let is_answer = |result: &Result<_, NetError>| {
        result.as_ref().err().is_none_or(NetError::is_no_records_found)
    };
    let mut results = query(&resolvers[0], host).await;
    for resolver in &resolvers[1..] {
        if results.iter().all(is_answer) {
            break;
        }
        let next = results.iter_mut().zip(query(resolver, host).await);
        next.filter(|(result, _)| !is_answer(result)).for_each(|(result, next)| *result = next);
    }
    results
}

async fn query(resolver: &TokioResolver, host: &str) -> Results {
    let (v4, v6) = tokio::join!(resolver.lookup(host, TYPES[0]), resolver.lookup(host, TYPES[1]));
    let mut results = [v4, v6];
    // A query that finds nothing continues through the search list, and reports only the result for
    // the last name. So ask again, with the full name that the other family found.
    let found = results.iter().flatten().next().map(|lookup| lookup.query().name().clone());
    for (result, record_type) in results.iter_mut().zip(TYPES) {
        if let (Err(error), Some(name)) = (&result, &found)
            && error.is_no_records_found()
        {
            *result = resolver.lookup(name.clone(), record_type).await;
        }
    }
    results
}

fn addresses(lookup: &Lookup) -> Vec<IpAddr> {
    let addresses = lookup.answers().iter().filter_map(|record| record.data.ip_addr());
    addresses.map(|ip| ip.to_canonical()).collect()
}
