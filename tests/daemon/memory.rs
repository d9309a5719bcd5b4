//! Requests that would not fit under a limit on memory. `tests/systemd` has those for cgroups.

use super::*;
use maglev_testkit::free_address;

#[test]
fn a_config_that_does_not_fit_is_refused_by_plan_and_reload() {
    let (a, listen, folder) = (Backend::local("a"), free_address(), tempfile::tempdir().unwrap());
    let small = web(listen, &[&a], "");
    let pool = |n| {
        let backends = [1, n + 2].map(|port| format!("\"127.0.0.2:{port}\""));
        let rest = format!("table_size = 5000011\n{UNCHECKED}");
        service(&format!("s{n}"), free_address(), &backends, &rest)
    };
    let large_tables = small.clone() + &(0..90).map(pool).collect::<String>();
    let large_text = format!("{small}unknown = [{}]", "{a=1},".repeat(2_000_000));
    // The number of threads and heaps decides how much a process takes before it does anything.
    let few = "export RAYON_NUM_THREADS=2 MALLOC_ARENA_MAX=2";
    for (option, limit) in [("-d 400000", "RLIMIT_DATA"), ("-v 900000", "RLIMIT_AS")] {
        let with_threads = |file: &str| format!("{file}\n[proxy]\nthreads = 2");
        let limited = wrapper(folder.path(), &format!("{few}; ulimit {option}"));
        let balancer = Balancer::start(limited, &with_threads(&small));
        let (held, _) = connect(listen);
        for file in [&large_tables, &large_text] {
            balancer.write_config(&with_threads(file));
            for command in ["plan", "reload"] {
                let said = refusal(&mut balancer.command(&[command]));
                assert_has(&said, &format!("more memory, and {limit} leaves"));
            }
        }
        balancer.reload(&with_threads(&(small.clone() + &pool(0))));
        assert!(echoes(&held));
    }
}
