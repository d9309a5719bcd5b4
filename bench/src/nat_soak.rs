//! NAT at scale: many connections at once, then many short ones, each checked against mix-ups.
//!
//! The backends close the short ones first, so every reused port meets a TIME_WAIT. The clients
//! are several hosts, whose clocks differ, and several processes, for the limit on open files.

use anyhow::{Context, ensure};
use maglev_testkit::{
    Balancer, Nginx, PATIENCE,
    lab::{Family::V4, Lab},
    wait_until,
};
use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

const BACKENDS: usize = 4;
const CLIENTS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Connections open at once
    #[arg(long, default_value_t = 100_000)]
    held: usize,
    /// Short connections after those
    #[arg(long, default_value_t = 1_000_000)]
    short: usize,
    /// The binary to run [default: a release build]
    #[arg(long)]
    maglev: Option<PathBuf>,
    /// Be the client with this number
    #[arg(long, hide = true)]
    client: Option<usize>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(number) = args.client {
        return client(number, args.held / CLIENTS, args.short / CLIENTS);
    }
    let maglev = args.maglev.map_or_else(crate::build_maglev, Ok)?;
    let lab = Lab::new(1, BACKENDS + CLIENTS);
    let (backends, clients) = lab.backends.split_at(BACKENDS);
    let nginx = |(n, host)| {
        let server = format!(
            "listen {} reuseport backlog=4096; return 200 \"$args {n}\\n\";",
            V4.backend(n)
        );
        Nginx::start(
            host,
            3,
            &format!("http {{ access_log off; keepalive_timeout 1h; server {{ {server} }} }}"),
        )
    };
    let _backends: Vec<_> = backends.iter().enumerate().map(nginx).collect();
    let addresses: Vec<_> = (0..BACKENDS).map(|n| V4.backend(n).to_string()).collect();
    let service = format!(
        "name = \"soak\"\nlisten = \"{}\"\nforward = \"nat\"\nallow = \"everyone\"",
        V4.service()
    );
    let balancer = Balancer::start_on(
        &lab.balancers[0],
        maglev,
        &format!("[[service]]\n{service}\nbackends = {addresses:?}"),
    );
    let open = || balancer.status()["flow_table"]["used"].as_u64().unwrap_or(0);

    let mut running = Vec::new();
    for (number, host) in clients.iter().enumerate() {
        let mut command = host.command(std::env::current_exe()?);
        command.args(
            format!("nat-soak --client {number} --held {} --short {}", args.held, args.short)
                .split(' '),
        );
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        running.push((BufReader::new(child.stdout.take().context("no pipe")?).lines(), child));
    }
    // Each client says a line at the end of a phase, its longest connect, and waits for one.
    let mut phase = || {
        let (start, mut longest) = (Instant::now(), 0);
        running
            .iter_mut()
            .try_for_each(|(_, child)| writeln!(child.stdin.as_mut().expect("piped")))?;
        for (lines, _) in &mut running {
            longest = longest.max(lines.next().context("a client failed")??.parse::<u64>()?);
        }
        anyhow::Ok(format!("in {:.0?}; the longest connect took {longest} ms", start.elapsed()))
    };
    println!("{} connections opened {}", args.held, phase()?);
    ensure!(open() == args.held as u64, "the table holds {} flows", open());
    phase()?;
    println!("each still has its own backend");
    println!("{} short connections {}", args.short, phase()?);
    wait_until("the table is empty", || open() == 0);

    let total = |hosts: &[maglev_testkit::Host], name| {
        hosts.iter().map(|host| host.counter(name)).sum::<u64>()
    };
    let (resent, refused) =
        (total(clients, "TcpExtTCPSynRetrans"), &balancer.status()["drops"]["no_source_port"]);
    println!("the table is empty; SYNs resent: {resent}; flows refused: {refused}");
    running.into_iter().try_for_each(|(_, mut child)| child.wait().map(drop))?;
    ensure!(resent == 0 && *refused == 0, "some connections stalled");
    Ok(())
}

fn client(number: usize, held: usize, short: usize) -> anyhow::Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )?;
    let phase = |work: &mut dyn FnMut(&mut Duration) -> anyhow::Result<()>| {
        ensure!(io::stdin().read_line(&mut String::new())? > 0, "the soak has ended");
        let mut longest = Duration::ZERO;
        work(&mut longest)?;
        println!("{}", longest.as_millis());
        Ok(())
    };
    let mut open = Vec::new();
    phase(&mut |longest| {
        (0..held).try_for_each(|n| {
            let stream = connect(longest)?;
            open.push((ask(&stream, number, n, "keep-alive")?, stream));
            Ok(())
        })
    })?;
    phase(&mut |_| {
        open.drain(..).enumerate().try_for_each(|(n, (backend, stream))| {
            ensure!(
                ask(&stream, number, n, "keep-alive")? == backend,
                "a connection changed backend"
            );
            Ok(())
        })
    })?;
    phase(&mut |longest| {
        (0..short).try_for_each(|n| {
            let mut stream = connect(longest)?;
            ask(&stream, number, n, "close")?;
            ensure!(stream.read(&mut [0])? == 0, "bytes came after the answer");
            Ok(())
        })
    })
}

fn connect(longest: &mut Duration) -> io::Result<TcpStream> {
    let start = Instant::now();
    let stream = TcpStream::connect_timeout(&V4.service(), PATIENCE)?;
    *longest = start.elapsed().max(*longest);
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// Makes a request that no other connection makes, and returns the backend that repeats it.
fn ask(
    mut stream: &TcpStream,
    client: usize,
    n: usize,
    connection: &str,
) -> anyhow::Result<String> {
    stream.write_all(
        format!("GET /?{client}-{n} HTTP/1.1\r\nHost: soak\r\nConnection: {connection}\r\n\r\n")
            .as_bytes(),
    )?;
    let mut lines = BufReader::new(stream)
        .lines()
        .skip_while(|line| line.as_ref().is_ok_and(|l| !l.is_empty()));
    let body = lines.nth(1).context("no answer")??;
    let backend = body.strip_prefix(&format!("{client}-{n} "));
    Ok(backend.with_context(|| format!("request {client}-{n} was answered {body:?}"))?.into())
}
