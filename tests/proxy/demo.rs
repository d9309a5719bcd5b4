//! `maglev demo` and `maglev test-backend`.

use crate::{site::*, udp::assert_gets};
use maglev_testkit::{Host, Process, Signal, free_address, greeting, wait_until};
use std::process::Command;

#[test]
fn the_demo_breaks_nothing_and_moves_far_fewer_clients_than_mod_n() {
    let mut demo = Process::spawn(Command::new(MAGLEV).arg("demo").args(["--duration", "1h"]));
    wait_until("a backend is drained", || demo.output().contains("\ndrain "));
    demo.signal(Signal::INT);
    assert!(demo.wait().success());
    let output = demo.output();
    assert!(output.contains("0 connections broken, 0 refused"), "{output}");
    for row in output.lines().filter(|line| line.starts_with("add ") || line.starts_with("drain "))
    {
        let shares = row.split(' ').filter_map(|word| word.strip_suffix('%')?.parse().ok());
        let [slots, _, maglev, modulo] = shares.collect::<Vec<f64>>()[..] else { panic!("{row}") };
        assert!((16.0..18.0).contains(&slots) && (12.0..22.0).contains(&maglev), "{row}");
        assert!(modulo > 75.0, "{row}");
    }
}

#[test]
fn the_demo_ends_by_itself_with_a_summary() {
    let mut demo = Process::spawn(Command::new(MAGLEV).args(["demo", "--duration", "300ms"]));
    assert!(demo.wait().success());
    assert!(demo.output().contains("Summary"));
}

#[test]
fn a_test_backend_says_who_it_is_in_each_mode() {
    let start = |options: &[&str]| {
        let address = free_address();
        let mut command = Command::new(MAGLEV);
        command.args(["test-backend", "--listen", &address.to_string()]).args(options);
        let process = Process::spawn(&mut command);
        wait_until("it listens", || process.output().contains("listening"));
        (process, address)
    };
    let (_http, address) = start(&[]);
    let (status, page) = Host::local().get(address, "/any/path").unwrap();
    assert_eq!((status, greeting(page.as_bytes()).unwrap().name), (200, address.to_string()));

    let (_echo, address) = start(&["--mode", "echo", "--name", "two words"]);
    let stream = Host::local().connect(address).unwrap();
    assert_eq!(greeting(&stream).unwrap().name, "two words");
    assert_echoes(&stream);

    let (_udp, address) = start(&["--mode", "udp", "--name", "u"]);
    let socket = Host::local().udp(address);
    socket.send(b"ping").unwrap();
    assert_gets(&socket, format!("u {}\nping", socket.local_addr().unwrap()).as_bytes());
}
