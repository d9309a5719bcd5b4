//! The configs in deploy/examples, at their own addresses, before the real servers.

use super::*;
use maglev_testkit::{
    Nginx, Process, Signal,
    lab::{Family, Lab},
    stdout_of,
};
use std::{fs, net::TcpListener, os::unix::fs::PermissionsExt, path::Path, process::Stdio};
use tempfile::TempDir;

/// One segment: a client at 10.0.0.2, the balancer at .10, and servers at .11 and .12.
struct Site {
    client: Host,
    balancer: Host,
    servers: [Host; 2],
    _switch: Host,
}

impl Site {
    fn new() -> Self {
        let switch = Host::namespace();
        switch.bridge("br0");
        let [client, balancer, first, second] = [2, 10, 11, 12].map(|n| {
            let host = Host::namespace();
            switch.plug("br0", &format!("port{n}"), &host, "eth0");
            host.address("eth0", &format!("10.0.0.{n}/24"));
            host
        });
        Self { client, balancer, servers: [first, second], _switch: switch }
    }

    /// The distinct outputs of `runs` runs of a script on the client.
    fn answers(&self, runs: usize, script: &str) -> String {
        let script = format!("for _ in $(seq {runs}); do {script}; done");
        let output = self.client.sh(&script);
        Vec::from_iter(output.lines().collect::<BTreeSet<_>>()).join(", ")
    }
}

struct Postgres {
    process: Process,
    _folder: TempDir,
}

impl Postgres {
    fn start(host: &Host, name: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let script = format!(
            "PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH
            echo secret > password
            initdb --no-sync -D data -A scram-sha-256 --pwfile password
            echo 'host all all samenet scram-sha-256' >> data/pg_hba.conf
            exec postgres -D data -h '*' -k '' -c cluster_name={name} -c fsync=off"
        );
        let mut command = host.command("setpriv");
        command.args(["--reuid=postgres", "--regid=postgres", "--clear-groups", "sh", "-ec"]);
        Self { process: Process::spawn(command.arg(script).current_dir(&folder)), _folder: folder }
    }
}

#[test]
#[ignore = "needs root and postgresql"]
fn postgres_sessions_are_spread_evenly_and_a_drain_waits_for_them() {
    const PSQL: &str = "PGPASSWORD=secret psql -XAtq -h 10.0.0.10 -U postgres";
    let site = Site::new();
    let mut servers =
        [1, 2].map(|n| Postgres::start(&site.servers[n - 1], &format!("replica-{n}")));
    for server in &mut servers {
        wait_until("PostgreSQL is up", || server.process.output().contains("ready to accept"));
    }
    let file = include_str!("../../deploy/examples/postgres.toml");
    let balancer = Balancer::start_on(&site.balancer, MAGLEV, file);
    let live = || {
        first_service(&balancer)
            .backends
            .iter()
            .map(|b| b.traffic.live_flows.unwrap())
            .collect::<Vec<_>>()
    };

    let sessions = (1..=6).map(|count| {
        let mut psql = site.client.command("sh");
        let session = psql.args(["-c", PSQL]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        wait_until("the session is open", || live().iter().sum::<u64>() == count);
        session.unwrap()
    });
    let sessions: Vec<_> = sessions.collect();
    assert_eq!(live(), [3, 3]);

    let drain = ["backend", "drain", "--wait", "replicas", "replica-1"];
    let mut draining = Process::spawn(&mut balancer.command(&drain));
    wait_for_state(&balancer, "replica-1", BackendState::Draining);
    assert_eq!(site.answers(5, &format!("{PSQL} -c 'show cluster_name'")), "replica-2");
    assert!(draining.exited().is_none());
    let on_replica_1 = sessions.into_iter().map(|mut session| {
        session.stdin.take().unwrap().write_all(b"show cluster_name;\n").unwrap();
        let output = session.wait_with_output().unwrap();
        assert!(output.status.success());
        usize::from(output.stdout == b"replica-1\n")
    });
    assert_eq!(on_replica_1.sum::<usize>(), 3);
    assert!(draining.wait().success());

    // While it waits for a session to end, PostgreSQL still listens, but turns clients away.
    let mut last = site.client.command("sh");
    let mut last =
        last.args(["-c", PSQL]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    last.stdin.as_ref().unwrap().write_all(b"select 1;\n").unwrap();
    last.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    servers[1].process.signal(Signal::TERM);
    wait_for_state(&balancer, "replica-2", BackendState::Down);
    assert_has(&backend(&balancer, "replica-2").failure.unwrap(), "FATAL");
    assert!(last.wait_with_output().unwrap().status.success());
    servers[0].process.signal(Signal::INT);
    servers.iter_mut().for_each(|server| assert!(server.process.wait().success()));
}

/// MariaDB counts a client's errors only if it can look the client's name up.
fn start_mariadb(host: &Host, folder: &Path) -> Process {
    let script = format!(
        "echo '{} balancer' > hosts; echo 'hosts: files' | cat - /etc/nsswitch.conf > all
        awk '!seen[$1]++' all > nsswitch.conf
        mount --bind hosts /etc/hosts; mount --bind nsswitch.conf /etc/nsswitch.conf
        echo 'create user visitor;' > init.sql
        options=\"--no-defaults --user=root --datadir=$PWD/data --innodb-log-file-size=8M\"
        mariadb-install-db $options --skip-test-db --force
        exec mariadbd $options --port=80 --socket=$PWD/socket --init-file=$PWD/init.sql",
        Family::V4.balancer(0)
    );
    let mut command = host.command("unshare");
    let server = Process::spawn(command.args(["-m", "sh", "-ec", &script]).current_dir(folder));
    wait_until("MariaDB is up", || server.output().contains("ready for connections"));
    server
}

#[test]
#[ignore = "needs root, mariadb-server and mariadb-client"]
fn mariadb_still_serves_after_300_default_checks_in_every_mode() {
    let (lab, folder) = (Lab::new(1, 1), TempDir::new().unwrap());
    let (host, database, listen) = (&lab.balancers[0], &lab.backends[0], Family::V4.service());
    lab.hold_services();
    host.address("lo", &listen.ip().to_string());
    let (server, _agents) = (start_mariadb(database, folder.path()), lab.agents(MAGLEV));
    for forward in ["proxy", "nat", "l2", "gue"] {
        let rest = format!(
            "forward = {forward:?}\nallow = 'everyone'\nhealth.interval = '10ms'\n[packet]\nflows = 1024\nhook = 'tc'"
        );
        let file = service("db", listen, &[format!("'{}'", Family::V4.backend(0))], &rest);
        let mut balancer = Balancer::start_on(host, MAGLEV, &file);
        let before = host.counter("TcpActiveOpens");
        wait_until("300 checks have run", || host.counter("TcpActiveOpens") > before + 300);
        let ask = format!("mariadb --no-defaults -N -u visitor -h {} -P 80", listen.ip());
        assert_eq!(lab.client.sh(&format!("{ask} -e 'select 42'")), "42\n", "{forward}");
        // A busy machine can send a reset so late that the handshake ends first.
        let aborted = server.output().matches("Aborted connection").count();
        assert!(aborted < 10, "{forward}: {}", server.output());
        balancer.stop();
    }
}

#[test]
#[ignore = "needs openssl"]
fn an_https_check_says_goodbye_as_tls_asks() {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
    let folder = TempDir::new().unwrap();
    make_certificates(folder.path());
    let certificate = CertificateDer::from_pem_file(folder.path().join("site.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(folder.path().join("site.key")).unwrap();
    #[allow(deprecated, reason = "the balancer's checks use ring too")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    let config = config.with_single_cert(vec![certificate], key).unwrap();
    let listener = TcpListener::bind(maglev_testkit::free_address()).unwrap();
    let backends = [format!("'{}'", listener.local_addr().unwrap())];
    let rest = "health = { kind = 'https', verify = false, interval = '1h', timeout = '20s' }";
    let file = service("web", maglev_testkit::free_address(), &backends, rest);
    let _balancer = Balancer::spawn(&Host::local(), MAGLEV, &file);
    let session = rustls::ServerConnection::new(config.into()).unwrap();
    let mut stream = rustls::StreamOwned::new(session, listener.accept().unwrap().0);
    assert_ne!(stream.read(&mut [0; 999]).unwrap(), 0);
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9999\r\n\r\nand so on").unwrap();
    // Without a close_notify, this is an error.
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

/// Makes ca.pem, and site.pem and site.key for www.example.com.
fn make_certificates(folder: &Path) {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let script = format!(
        "{new} -subj /CN=authority -keyout ca.key -out ca.pem
        {new} -subj /CN=site -keyout site.key -out site.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:www.example.com"
    );
    stdout_of(Command::new("sh").args(["-ec", &script]).current_dir(folder));
}

#[test]
#[ignore = "needs root, nginx, curl and openssl"]
fn tls_passes_through_to_nginx_which_sees_the_client_and_is_checked_over_https() {
    let (site, folder) = (Site::new(), TempDir::new().unwrap());
    make_certificates(folder.path());
    let here = folder.path().display();
    let _servers = [1, 2].map(|n| {
        let config = format!(
            r#"http {{ access_log off; server {{
                listen 443 ssl proxy_protocol;
                set_real_ip_from 10.0.0.10;
                real_ip_header proxy_protocol;
                ssl_certificate {here}/site.pem;
                ssl_certificate_key {here}/site.key;
                location = /healthz {{ if (-f {here}/sick-{n}) {{ return 503; }} return 200; }}
                location / {{ return 200 "web-{n} $remote_addr\n"; }}
            }} }}"#
        );
        Nginx::start(&site.servers[n - 1], 1, &config)
    });
    let example = include_str!("../../deploy/examples/tls-passthrough.toml");
    let file = example.replace("# ca = \"/etc/maglev", &format!("ca = \"{here}"));
    let balancer = Balancer::start_on(&site.balancer, MAGLEV, &file);
    let curl = format!(
        "curl -sS --noproxy '*' --cacert {here}/ca.pem --resolve www.example.com:443:10.0.0.10 https://www.example.com/"
    );
    assert_eq!(site.answers(30, &curl), "web-1 10.0.0.2, web-2 10.0.0.2");
    fs::write(folder.path().join("sick-1"), "").unwrap();
    wait_for_state(&balancer, "web-1", BackendState::Down);
    assert_eq!(backend(&balancer, "web-1").failure.as_deref(), Some("HTTP status 503"));
    assert_eq!(site.answers(10, &curl), "web-2 10.0.0.2");
    drop(balancer);

    let failure =
        |file: &str| backend(&Balancer::start_on(&site.balancer, MAGLEV, file), "web-2").failure;
    assert_has(&failure(example).unwrap(), "UnknownIssuer");
    assert_has(
        &failure(&file.replace("www.example", "mail.example")).unwrap(),
        "not valid for name",
    );
    assert_eq!(failure(&format!("{example}verify = false\n")), None);
}

fn dig_reaches_every_server_that_is_up(file: &str) {
    let site = Site::new();
    let mut servers = [1, 2].map(|n| {
        let options = format!(
            "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --host-record=localhost,127.0.0.1 \
             --txt-record=who.test,server-{n}"
        );
        let server = Process::spawn(site.servers[n - 1].command("dnsmasq").args(options.split(' ')));
        wait_until("dnsmasq is up", || server.output().contains("started"));
        server
    });
    let balancer = Balancer::start_on(&site.balancer, MAGLEV, file);
    let questions = "who.test TXT ".repeat(30);
    let dig = |over| site.answers(1, &format!("dig +short +tries=1 {over} @10.0.0.10 {questions}"));
    assert_eq!(["+notcp", "+tcp"].map(dig), [r#""server-1", "server-2""#; 2]);
    servers[0].kill();
    wait_until("both services know", || {
        let status = client(&balancer).status(None).unwrap();
        status.services.iter().all(|service| service.backends[0].state == BackendState::Down)
    });
    assert_eq!(["+notcp", "+tcp"].map(dig), [r#""server-2""#; 2]);
}

const DNS: &str = include_str!("../../deploy/examples/dns.toml");

#[test]
#[ignore = "needs root, dnsmasq and dig"]
fn dns_is_served_over_udp_and_tcp_by_the_proxy() {
    dig_reaches_every_server_that_is_up(DNS);
}

#[test]
#[ignore = "needs root, dnsmasq and dig"]
fn dns_is_served_over_udp_and_tcp_by_nat() {
    let file = DNS
        .replace("forward = \"proxy\"", "forward = \"nat\"\nallow = \"everyone\"")
        .replace("replies = 1\n", "");
    dig_reaches_every_server_that_is_up(&(file + "[packet]\nflows = 65536\n"));
}

#[test]
#[ignore = "needs root"]
fn drain_wait_is_refused_where_flows_are_not_counted() {
    let site = Site::new();
    let rest =
        "forward = \"ipip\"\ntracking = false\nhealth.kind = \"none\"\n[packet]\nflows = 1024";
    let file = service("web", ([10, 0, 0, 100], 80).into(), &["\"10.0.0.11\"".into()], rest);
    let balancer = Balancer::start_on(&site.balancer, MAGLEV, &file);
    let drain = ["backend", "drain", "--wait", "web", "10.0.0.11"];
    assert_has(&refusal(&mut balancer.command(&drain)), "does not count flows");
    assert_eq!(backend(&balancer, "10.0.0.11:80").state, BackendState::Up);
}
