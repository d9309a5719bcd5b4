//! `maglev check`

use super::output::count;
use crate::{
    config::{AdminSettings, Config, Protocol},
    control::{Control, Overrides, SourceUpdate},
    daemon::StateDir,
    dns,
    fleet::routes,
    kernel, net,
};
use anyhow::{anyhow, ensure};
use rustix::fs::{Access, access};
use std::{
    collections::BTreeSet,
    io::{self, ErrorKind, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Instant,
};

/// The most warnings, and the most problems, that are printed.
const SHOWN: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// The config file
    #[arg(short, long, value_name = "FILE", default_value = "/etc/maglev/maglev.toml")]
    config: PathBuf,
    /// Check only the file, as on a machine that will not run it
    #[arg(long)]
    file_only: bool,
    /// Print what each service's backends need, as commands to run on them
    #[arg(long, conflicts_with = "file_only")]
    backend: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = Config::load(&args.config)?;
    let mut out = io::stdout().lock();
    if args.backend {
        return Ok(out.write_all(kernel::backend_setup(&config)?.as_bytes())?);
    }
    let services = count(config.services.len(), "service");
    let backends = count(config.services.iter().map(|s| s.pool.backends.len()).sum(), "backend");
    // Some loops between services are the same on every host.
    Control::new(config.clone(), Overrides::default(), Instant::now())
        .map_err(|why| anyhow!(why))?;
    writeln!(out, "{} is valid: {services}, {backends}", args.config.display())?;
    if args.file_only {
        return Ok(());
    }
    let findings = kernel::check::examine(&config)?;
    list(&mut out, "warning", &Vec::from_iter(findings.warnings))?;
    let mut problems = host_problems(&config)?;
    problems.extend(findings.problems);
    list(&mut out, "problem", &problems)?;
    ensure!(problems.is_empty(), "this host has {}", count(problems.len(), "problem"));
    Ok(writeln!(out, "this host can run it")?)
}

/// One missing route is a problem for every backend behind it, so the list is limited.
fn list(out: &mut impl Write, kind: &str, findings: &[String]) -> io::Result<()> {
    let (shown, rest) = findings.split_at(findings.len().min(SHOWN));
    shown.iter().try_for_each(|finding| writeln!(out, "{kind}: {finding}"))?;
    if rest.is_empty() { Ok(()) } else { writeln!(out, "and {} more", rest.len()) }
}

/// The problems that would stop this host from running the config, each with its fix.
fn host_problems(config: &Config) -> anyhow::Result<Vec<String>> {
    let mut problems = Vec::new();
    for service in &config.services {
        let Some(options) = service.forwarding.proxy_options() else { continue };
        let about = |problem| format!("service {:?}: {problem}", service.name);
        problems.extend(listener_problem(service.listener.address, options.free_bind).map(about));
    }
    let ips: BTreeSet<_> = config.services.iter().flat_map(|s| s.pool.listed_hosts()).collect();
    for ip in ips {
        if let Err(error) = net::source_towards(SocketAddr::new(ip, 9)) {
            problems.push(format!("backend {ip} cannot be reached: {error}: add a route to it"));
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answers = runtime.block_on(dns::resolve_all(config.sources(), &config.name_servers));
    let failures = answers.iter().filter_map(|update| update.endpoints.as_ref().err());
    problems.extend(failures.map(|why| format!("{why}: fix the name, or [dns]")));
    if !config.fleet.peers.is_empty() && config.admin.http.is_none_or(|a| a.ip().is_loopback()) {
        problems.push(
            "peers cannot read this balancer: give `http` under [admin] an address that they reach"
                .into(),
        );
    }
    if let Some(Err(error)) = config.fleet.route_table.map(routes::check) {
        problems.push(format!("{error:#}"));
    }
    problems.extend(path_problems(config));
    match StateDir::new(&config.admin.state_dir).overrides() {
        Ok(overrides) => problems.extend(backend_problems(config, overrides, answers)),
        Err(error) => problems.push(format!("{error:#}")),
    }
    Ok(problems)
}

/// Overrides that do not fit, and backends that are this balancer's own listeners.
fn backend_problems(
    config: &Config,
    overrides: Overrides,
    answers: Vec<SourceUpdate>,
) -> Vec<String> {
    let now = Instant::now();
    let mut control = match Control::new(config.clone(), overrides, now) {
        Ok(control) => control,
        Err(why) => return vec![why],
    };
    answers.into_iter().for_each(|update| control.discovered(update, now));
    match net::own_addresses() {
        Ok(addresses) => control.set_own_addresses(addresses, now),
        Err(error) => return vec![format!("cannot read this host's addresses: {error}")],
    }
    control.loop_warnings().collect()
}

/// Checks the places that the balancer writes to. It creates missing folders, except for the access
/// log's.
fn path_problems(config: &Config) -> Vec<String> {
    let AdminSettings { socket, state_dir, .. } = &config.admin;
    let log = config.proxy.access_log.as_deref().filter(|&path| path != "-");
    let places = [
        ("access_log", log, 2),
        ("socket", socket.parent(), usize::MAX),
        ("state_dir", Some(state_dir.as_path()), usize::MAX),
    ];
    let problem = |(key, path, levels): (_, Option<&Path>, _)| {
        let nearest = path?.ancestors().take(levels).find(|place| place.exists());
        let error = access(nearest.unwrap_or(path?), Access::WRITE_OK).err()?;
        Some(format!("cannot write to {}: {error}: fix that, or change `{key}`", path?.display()))
    };
    places.into_iter().filter_map(problem).collect()
}

/// A port in use is not a problem, since the balancer itself may be what is using it.
fn listener_problem(listen: SocketAddr, free_bind: bool) -> Option<String> {
    // A TCP socket that never listens takes no traffic from anyone.
    let bind = || {
        let socket = net::socket(listen, Protocol::Tcp)?;
        socket.set_reuse_address(true)?;
        socket.bind(&listen.into())
    };
    let error = bind().err()?;
    let fix = match error.kind() {
        ErrorKind::AddrInUse => return None,
        ErrorKind::AddrNotAvailable if free_bind => return None,
        ErrorKind::AddrNotAvailable => "add the address to this host, or set free_bind = true",
        ErrorKind::PermissionDenied => "run as root, or grant CAP_NET_BIND_SERVICE",
        _ => "choose another address",
    };
    Some(format!("cannot listen on {listen}: {error}: {fix}"))
}
