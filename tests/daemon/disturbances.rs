//! Logs that nobody reads, full disks and stray signals, none of which may touch the traffic.

use super::*;
use maglev_testkit::{
    Process, Signal, free_address,
    lab::{Family::V4, Lab},
};
use std::{
    fs::File,
    io::{BufRead, BufReader},
    os::unix::fs::OpenOptionsExt,
};
use tempfile::TempDir;

const STRAYS: [Signal; 9] = [
    Signal::HUP,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::IO,
    Signal::PIPE,
    Signal::POWER,
    Signal::WINCH,
    Signal::XFSZ,
];

/// A named pipe that is held open and not read.
struct Pipe {
    folder: TempDir,
    path: PathBuf,
    end: File,
}

impl Pipe {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("pipe");
        stdout_of(Command::new("mkfifo").arg(&path));
        let mut options = File::options();
        let end = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&path);
        Self { folder, path, end: end.unwrap() }
    }

    fn full() -> Self {
        let pipe = Self::new();
        while (&pipe.end).write(&[b'\n'; 4096]).is_ok() {}
        pipe
    }

    /// A stand-in for `maglev` whose log goes here.
    fn maglev(&self) -> PathBuf {
        wrapper(self.folder.path(), &format!("exec 2>{:?}", self.path))
    }

    /// Adds what is in the pipe to `text`.
    fn read_into(&self, text: &mut String) {
        let mut bytes = Vec::new();
        (&self.end).read_to_end(&mut bytes).expect_err("it has a writer, so it has no end");
        *text += str::from_utf8(&bytes).unwrap();
    }
}

#[test]
fn a_stalled_or_closed_log_holds_up_neither_health_nor_a_stop() {
    for is_closed in [false, true] {
        let ([a, b], listen, pipe) = (["a", "b"].map(Backend::local), free_address(), Pipe::full());
        let file = web(listen, &[&a, &b], QUICK);
        let mut balancer = Balancer::start(pipe.maglev(), &file);
        let _open = (!is_closed).then_some(pipe.end);
        drop(a);
        wait_for_state(&balancer, "a", BackendState::Down);
        balancer.reload(&file);
        assert_eq!(answering(listen), "b");
        assert!(balancer.stop().success());
    }
}

#[test]
fn a_start_that_fails_ends_although_its_log_is_stalled() {
    let pipe = Pipe::full();
    let mut balancer = Balancer::spawn(&Host::local(), pipe.maglev(), "not a config");
    assert_eq!(balancer.process.wait().code(), Some(1));
}

#[test]
fn a_log_that_is_read_again_says_how_much_it_lost_and_gets_the_last_line() {
    let (a, pipe) = (Backend::local("a"), Pipe::full());
    let mut balancer = Balancer::start(pipe.maglev(), &web(free_address(), &[&a], ""));
    balancer.stop();
    // Each override is a line at the start and at each reload.
    let drained: serde_json::Map<_, _> =
        (0..10_000).map(|n| (n.to_string(), serde_json::json!({ "drained": true }))).collect();
    let stored = serde_json::json!({ "version": 1, "overrides": { "web": drained } });
    let config = maglev_lb::config::Config::load(&balancer.folder().join("maglev.toml")).unwrap();
    let state = balancer.folder().join("state").join(config.admin.state_dir.file_name().unwrap());
    fs::create_dir_all(&state).unwrap();
    fs::write(state.join("overrides.json"), stored.to_string()).unwrap();
    balancer.restart();
    (0..3).for_each(|_| drop(balancer.ask(&["reload"])));

    let mut log = String::new();
    wait_until("the loss is reported", || {
        pipe.read_into(&mut log);
        log.contains("lines of this log were lost")
    });
    assert!(balancer.stop().success());
    pipe.read_into(&mut log);
    assert!(log.ends_with(" stopped\n"));
}

#[test]
fn stray_signals_do_nothing_and_sigquit_drains() {
    let (a, listen) = (Backend::local("a"), free_address());
    let mut balancer = Balancer::start(MAGLEV, &web(listen, &[&a], ""));
    let (held, _) = connect(listen);
    STRAYS.into_iter().for_each(|signal| balancer.process.signal(signal));
    wait_until("SIGHUP has reloaded", || balancer.process.output().contains("reloaded"));
    balancer.process.signal(Signal::QUIT);
    wait_until("it stops accepting", || TcpStream::connect(listen).is_err());
    assert!(echoes(&held));
    drop(held);
    assert!(balancer.process.wait().success());
}

#[test]
fn a_sighup_during_an_upgrade_reaches_the_new_process() {
    let (a, folder) = (Backend::local("a"), TempDir::new().unwrap());
    let [begun, go] = ["begun", "go"].map(|name| folder.path().join(name));
    let pause = format!("touch {begun:?}; until [ -e {go:?} ]; do sleep 0.01; done");
    let maglev = wrapper(folder.path(), &format!("[ -z \"$MAGLEV_UPGRADE\" ] || {{ {pause}; }}"));
    let balancer = Balancer::start(maglev, &web(free_address(), &[&a], ""));
    let mut upgrade = Process::spawn(&mut balancer.command(&["upgrade"]));
    wait_until("the upgrade has begun", || begun.exists());
    balancer.process.signal(Signal::HUP);
    // By the time of its answer, the old process has seen the signal.
    balancer.status();
    fs::write(go, "").unwrap();
    assert!(upgrade.wait().success());
    wait_until("it has reloaded", || balancer.process.output().contains("reloaded"));
}

#[test]
#[ignore = "needs root"]
fn a_stalled_log_and_stray_signals_disturb_neither_the_packet_path_nor_the_agent() {
    for forward in ["nat", "gue"] {
        let (lab, pipe, is_direct) = (Lab::new(1, 2), Pipe::full(), forward != "nat");
        let start_agent = |host: &Host| {
            let script = format!(
                "exec '{MAGLEV}' agent --interface eth0 --allow 10.0.0.0/24 2>{:?}",
                pipe.path
            );
            let agent = Process::spawn(host.command("sh").args(["-c", &script]));
            wait_until("it unwraps", || host.sh("tc filter show dev eth0 ingress").contains("bpf"));
            agent
        };
        let mut agents = Vec::new();
        if is_direct {
            lab.hold_services();
            agents.extend(lab.backends.iter().map(start_agent));
        }
        let [first, _second] = [0, 1].map(|n| lab.server(n, is_direct));
        let backends =
            [0, 1].map(|n| format!("{{ address = \"{}\", name = \"{n}\" }}", V4.backend(n)));
        let rest =
            format!("forward = {forward:?}\nallow = \"everyone\"\n{QUICK}[packet]\nflows = 16384");
        let file = service("web", V4.service(), &backends, &rest);
        let mut balancer = Balancer::start_on(&lab.balancers[0], pipe.maglev(), &file);
        for process in agents.iter().chain([&balancer.process]) {
            STRAYS.into_iter().for_each(|signal| process.signal(signal));
        }
        drop(first);
        wait_for_state(&balancer, "0", BackendState::Down);
        for _ in 0..20 {
            assert_eq!(greeting(lab.client.connect(V4.service()).unwrap()).unwrap().name, "1");
        }
        assert!(balancer.stop().success());
        for agent in &mut agents {
            agent.signal(Signal::TERM);
            assert!(agent.wait().success());
        }
    }
}

/// A balancer that logs to `log`, and a way to make it log many lines at once.
fn logging(maglev: &Path, log: &Path) -> (Balancer, impl Fn() + use<>) {
    let (listen, unused) = (free_address(), format!("\"{}\"", free_address()));
    let rest =
        format!("protocol = \"udp\"\nallow = [\"127.9.9.9\"]\n[proxy]\naccess_log = {log:?}");
    let balancer = Balancer::start(maglev, &service("web", listen, &[unused], &rest));
    let refused = Host::local().udp(listen);
    (balancer, move || (0..100).for_each(|_| drop(refused.send(b"x"))))
}

fn has_lost_lines(balancer: &Balancer) -> bool {
    balancer.status()["drops"]["access_log_line"].as_u64() > Some(0)
}

#[track_caller]
fn assert_whole_lines(log: &str) {
    assert!(log.ends_with('\n'), "{:?}", log.lines().last());
    for line in log.lines() {
        serde_json::from_str::<serde_json::Value>(line).expect(line);
    }
}

#[test]
fn an_access_log_that_runs_out_of_room_holds_only_whole_lines() {
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("access.log");
    let (mut balancer, make_lines) = logging(&wrapper(folder.path(), "ulimit -f 61"), &log);
    wait_until("lines are lost", || {
        make_lines();
        has_lost_lines(&balancer)
    });
    assert!(balancer.stop().success());
    assert_whole_lines(&fs::read_to_string(log).unwrap());
}

#[test]
fn an_upgrade_leaves_whole_lines_in_an_access_log_that_is_stalled() {
    let pipe = Pipe::new();
    let (mut balancer, make_lines) = logging(MAGLEV.as_ref(), &pipe.path);
    let flows = || balancer.status()["services"][0]["drops"].take();
    let refused = || flows().as_object().unwrap().values().filter_map(|n| n.as_u64()).sum::<u64>();
    wait_until("the pipe has overflowed", || {
        make_lines();
        refused() > 2000
    });
    balancer.ask(&["upgrade"]);
    assert!(balancer.process.wait().success());
    let mut log = String::new();
    pipe.read_into(&mut log);
    assert_whole_lines(&log);
}

#[test]
fn an_access_log_on_a_pipe_needs_no_reader_at_the_start() {
    let Pipe { path, folder: _folder, end } = Pipe::new();
    drop(end);
    let (_balancer, make_lines) = logging(MAGLEV.as_ref(), &path);
    let end = File::options().read(true).write(true).open(&path).unwrap();
    make_lines();
    assert_has(&BufReader::new(end).lines().next().unwrap().unwrap(), "\"service\":\"web\"");
}
