//! A unit that is short of memory, and a disk that does not answer.

use crate::*;

#[test]
#[ignore = "needs root and QEMU"]
fn a_config_that_does_not_fit_in_the_cgroup_is_refused() {
    let guest = Guest::boot();
    let _servers = [0, 1].map(|n| guest.lab.server(n, false));
    let small = service("web", proxied(), "");
    guest.configure(&small);
    guest
        .sh("systemctl start maglev; systemctl set-property --runtime system.slice MemoryMax=400M");
    let held = connect(&guest, proxied());
    let pool = |n| {
        format!(
            "[[service]]\nname = \"s{n}\"\nlisten = \"127.0.0.1:{n}\"\ntable_size = 5000011\n\
             backends = \"127.0.0.2:{n}\"\nhealth = {{ kind = \"none\" }}\n"
        )
    };
    guest.configure(&(small + &(2000..2060).map(pool).collect::<String>()));
    for command in ["plan", "reload", "upgrade"] {
        let said = guest.sh(&format!("! maglev {command}"));
        assert!(said.contains("more memory, and the cgroup's limit leaves"), "{said}");
    }
    assert_echoes(&held);
}

#[test]
#[ignore = "needs root, QEMU and e2fsprogs"]
fn health_changes_go_on_while_a_command_waits_for_the_disk() {
    let guest = Guest::boot();
    let [first, second] = [0, 1].map(|n| guest.lab.server(n, false));
    guest.configure(&service(
        "web",
        proxied(),
        "[fleet]\nroute_table = 100\nwithdraw_delay = \"1ms\"",
    ));
    guest.sh("modprobe -a loop ext4; truncate -s 16M /tmp/disk; mkfs.ext4 -q /tmp/disk
        mount --mkdir -o loop /tmp/disk /var/lib/maglev; systemctl start maglev");
    let state = |n| {
        let status: serde_json::Value = guest.sh("maglev status --json").parse().unwrap();
        status["services"][0]["backends"][n]["state"].clone()
    };
    let weigh = format!("backend weight web {} 2", V4.backend(1));
    for (n, server, command) in [(0, first, &*weigh), (1, second, "withdraw")] {
        guest.sh(&format!(
            "fsfreeze -f /var/lib/maglev; maglev {command} >/tmp/said && touch /tmp/{n} &"
        ));
        let threads = format!("cat /proc/{}/task/*/wchan || true", guest.unit("MainPID"));
        wait_until("it waits for the disk", || guest.sh(&threads).contains("percpu_rwsem_wait"));
        drop(server);
        wait_until("the backend is down", || state(n) == "down");
        guest.sh(&format!("test ! -e /tmp/{n}; fsfreeze -u /var/lib/maglev"));
        wait_until("the command succeeds", || {
            guest.sh("ls /tmp").lines().any(|f| f == n.to_string())
        });
    }
}
