use crate::{answer, assert_refused};
use serde_json::Value;

fn report(arguments: &str) -> Value {
    serde_json::from_str(&answer(&format!("compare --json {arguments}"), "")).unwrap()
}

/// A figure from each row, by its JSON pointer.
fn column(report: &Value, pointer: &str) -> Vec<f64> {
    let rows = report["algorithms"].as_array().unwrap();
    rows.iter().map(|row| row.pointer(pointer).unwrap().as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_near(actual: &[f64], expected: &[(f64, f64)]) {
    assert_eq!(actual.len(), expected.len());
    for (value, (centre, tolerance)) in actual.iter().zip(expected) {
        assert!((value - centre).abs() <= *tolerance, "{actual:?} against {expected:?}");
    }
}

/// The textbook's figures are one sample and ours are another. The tolerances are about three
/// standard errors of their difference, from the keys and from the points or slots.
#[test]
fn agrees_with_the_textbook_run() {
    let run = report("--keys 8000 --points 100 --algorithm modulo,ring,rendezvous,jump");
    assert_near(&[run["ideal"]["moved"]["add"].as_f64().unwrap()], &[(0.091, 0.0005)]);
    assert_near(
        &column(&run, "/moved/add"),
        &[(0.908, 0.014), (0.094, 0.04), (0.089, 0.014), (0.093, 0.014)],
    );
    assert_near(
        &column(&run, "/busiest"),
        &[(1.03, 0.08), (1.09, 0.2), (1.06, 0.08), (1.05, 0.08)],
    );

    // Its fixed slots move 11.2% at 1.23, as slots handed out by chance do. Explicit moves do better.
    let by_chance = report("--as-table --table-size 1021 --algorithm rendezvous");
    assert_near(&column(&by_chance, "/moved/add"), &[(0.112, 0.04)]);
    assert_near(&column(&by_chance, "/busiest"), &[(1.23, 0.22)]);
    let explicit = report("--keys 8000 --table-size 1024 --algorithm slots");
    assert_near(&column(&explicit, "/moved/add"), &[(0.091, 0.01)]);
    assert_near(&column(&explicit, "/busiest"), &[(1.05, 0.06)]);
}

#[test]
fn a_ninth_cache_multiplies_misses_as_in_the_textbook() {
    let run = report("--backends 8 --keys 8000 --hit-ratio 0.95 --algorithm modulo,ring");
    assert_near(&column(&run, "/miss_multiplier/add"), &[(18.0, 0.4), (3.0, 0.6)]);
}

#[test]
fn one_point_a_server_cascades_and_a_hundred_do_not() {
    let run = report("--keys 8000 --algorithm ring --points 1,100 --capacity 1.5");
    assert_eq!(column(&run, "/cascade"), [10.0, 1.0]);
}

#[test]
fn a_cascade_stops_at_a_backend_that_can_take_the_load() {
    let cascade = |capacity: f64| {
        let pool = "--backend a=1 b=1 c=2 --target a --as-table --algorithm maglev";
        column(&report(&format!("{pool} --capacity {capacity}")), "/cascade")
    };
    assert_eq!([cascade(1.3), cascade(1.4)], [[3.0], [1.0]]);
}

/// The paper's figures are one sample each, so they are held against our mean over several pools.
/// The tolerances are twice the standard deviation from pool to pool.
#[test]
fn agrees_with_section_5_3_of_the_maglev_paper() {
    for (size, pools, ring, rendezvous) in
        [(65537, 6, (1.297, 0.05), (1.495, 0.11)), (655_373, 2, (1.103, 0.03), (1.123, 0.03))]
    {
        let mut means = [0.0; 3];
        for pool in 0..pools {
            let names: Vec<_> = (0..1000).map(|n| format!("{pool}-{n}")).collect();
            let settings =
                "--as-table --points 1000 --replicas 1 --algorithm maglev,ring,rendezvous";
            let run =
                report(&format!("{settings} --table-size {size} --backend {}", names.join(" ")));
            for (mean, busiest) in means.iter_mut().zip(column(&run, "/busiest")) {
                *mean += busiest / f64::from(pools);
            }
        }
        assert_near(&means, &[(1.0, 1000.0 / f64::from(size)), ring, rendezvous]);
    }
}

#[test]
fn no_backend_is_owed_more_than_one_replica_of_each_key() {
    let run = report("--backend a b=100 c d e --target b --keys 5000 --algorithm rendezvous");
    assert_near(&[run["ideal"]["copied"]["remove"].as_f64().unwrap()], &[(1.0 / 3.0, 1e-9)]);
    assert_near(&column(&run, "/busiest_with_replicas"), &[(1.0, 0.05)]);
}

#[test]
fn minimal_algorithms_move_and_copy_the_ideal_share() {
    let run = report(
        "--backend a=1 b=2 c=1 d=2 e=2 f=2 g=2 --target c --keys 20000 --algorithm rendezvous,slots",
    );
    for (event, ideal) in [
        ("add", 1.0 / 13.0),
        ("remove", 1.0 / 12.0),
        ("fail", 1.0 / 12.0),
        ("reweight", 2.0 / 13.0 - 1.0 / 12.0),
    ] {
        assert_near(&[run["ideal"]["moved"][event].as_f64().unwrap()], &[(ideal, 1e-9)]);
        assert_near(&column(&run, &format!("/moved/{event}")), &[(ideal, 0.01); 2]);
        assert_near(&column(&run, &format!("/copied/{event}"))[..1], &[(ideal, 0.015)]);
    }
}

#[test]
fn the_table_shows_every_algorithm_that_can_serve() {
    let text = answer("compare --keys 500 --backend a b=2 c", "");
    for name in
        ["ideal", "maglev", "ring", "rendezvous", "modulo", "slots", "ketama", "nginx", "allocated"]
    {
        assert_eq!(
            text.lines().filter(|line| line.starts_with(name)).count(),
            2,
            "{name} in {text}"
        );
    }
    assert!(text.contains("jump is left out: jump hash has no weights"), "{text}");
}

#[test]
fn a_service_brings_its_backends_and_settings() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = r#"
        [[service]]
        name = "one"
        listen = "127.0.0.1:80"
        backends = ["localhost:1"]
        [[service]]
        name = "two"
        listen = "127.0.0.1:81"
        algorithm = "ring"
        table_size = 1009
        points = 9
        backends = ["127.0.0.1:1", { address = "127.0.0.1:2", weight = 3 }, { address = "127.0.0.1:3", weight = 0 }]
    "#;
    std::fs::write(&file, config).unwrap();
    let path = file.path().display();
    let run = report(&format!("-c {path} --service two --as-table --algorithm ring"));
    assert_eq!((&run["backends"], &run["ideal"]["moved"]["remove"]), (&2.into(), &0.75.into()));
    assert_eq!([column(&run, "/table_size"), column(&run, "/points")], [[1009.0], [9.0]]);
    assert_refused(&format!("compare -c {path}"), b"", "--service: one, two");
    assert_refused(&format!("compare -c {path} --service one"), b"", "use --backends N");
}

#[test]
fn sweeps_show_the_balance_improving_and_are_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plot.svg");
    for (arguments, drawn) in [
        ("--sweep points --algorithm ring --keys 5000", "points for each unit of weight"),
        ("--sweep table-size --algorithm maglev --as-table", "slots"),
        ("--algorithm ring,maglev --points 1 --keys 5000", "maglev"),
    ] {
        let busiest =
            column(&report(&format!("{arguments} --plot {}", path.display())), "/busiest");
        assert!(busiest[0] > 1.2 && busiest[busiest.len() - 1] < 1.15, "{busiest:?}");
        let svg = std::fs::read_to_string(&path).unwrap();
        assert!(svg.starts_with("<svg") && svg.contains(drawn), "{svg}");
    }
}

#[test]
fn bad_arguments_are_refused_with_their_cause() {
    for (arguments, reason) in [
        ("--backend only", "at least 2 backends"),
        ("--hit-ratio 95", "as in 0.95"),
        ("--capacity nan", "1 or more"),
        ("--target nobody", "no backend named"),
        ("--table-size 100", "not prime: use 101"),
        ("--as-table --algorithm jump", "services cannot use jump"),
        ("--algorithm jump --backend a b=2", "no weights"),
        ("--plot maglev.toml", "end maglev.toml with .svg"),
    ] {
        assert_refused(&format!("compare {arguments}"), b"", reason);
    }
}
