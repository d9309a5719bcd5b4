use crate::{answer, assert_refused, command, run};
use maglev_hash::{Algorithm, Backends, Fill, Placement, TableSize};
use maglev_testkit::wait_until;
use std::io::{BufRead, BufReader, Write};

const ABC: &str = "lookup --backend a --backend b --backend c";

#[test]
fn prints_envoys_table() {
    let table = answer("lookup --slots --table-size 7 --backend 95 94 93 92 91 90", "");
    assert_eq!(table, "92\n95\n90\n93\n94\n91\n90\n");
}

#[test]
fn every_algorithm_answers_as_the_library_does() {
    let backends = Backends::new(["c", "a", "b"]).unwrap();
    let keys: String = (0..200).map(|n| format!("{{user{}}} {n}\n", n / 2)).collect();
    for (arguments, algorithm) in [
        ("Maglev", Algorithm::Table(Fill::Maglev, TableSize::DEFAULT)),
        ("ring --points 7", Algorithm::Ring { points: 7 }),
        ("ring --as-table", Algorithm::Table(Fill::Ring { points: 160 }, TableSize::DEFAULT)),
        ("rendezvous", Algorithm::Rendezvous),
        ("modulo", Algorithm::Modulo),
        ("jump", Algorithm::Jump),
        ("slots", Algorithm::Slots { count: 16384 }),
        ("slots --table-size 1024", Algorithm::Slots { count: 1024 }),
        ("ketama", Algorithm::Ketama),
        ("nginx", Algorithm::Nginx),
        ("allocated", Algorithm::Allocated { tokens: 16, replicas: 3 }),
    ] {
        let placement = algorithm.build(&backends).unwrap();
        let line = |key| {
            let names: Vec<_> = placement.replicas(key).map(|backend| backend.name()).collect();
            format!("{key}\t{}\t{}\n", names[0], names[1])
        };
        let printed =
            answer(&format!("lookup --backend c a b --replicas 2 --algorithm {arguments}"), &keys);
        assert_eq!(printed, keys.lines().map(line).collect::<String>(), "{arguments}");
    }
}

#[test]
fn weights_set_the_shares_of_the_table() {
    let table = answer("lookup --slots --backend small --backend big=1000", "");
    assert_eq!(table.lines().filter(|&name| name == "small").count(), 65);
    assert_eq!(table.lines().count(), 65537);
}

#[test]
fn weight_zero_and_down_move_only_that_backends_slots() {
    let whole = answer(&format!("{ABC} --slots --table-size 251"), "");
    let down = answer(&format!("{ABC} --slots --table-size 251 --down b"), "");
    assert_eq!(answer("lookup --backend a b=0 c --slots --table-size 251", ""), down);
    for (before, after) in whole.lines().zip(down.lines()) {
        assert_eq!(before == after, before != "b");
    }
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    assert_eq!(answer(ABC, "\u{feff}one\r\n\r\ntwo\r\n\nthree"), answer(ABC, "one\ntwo\nthree\n"));
    assert_eq!(answer(ABC, ""), "");
    assert_eq!(run("lookup --backend a", b"\xff\x00 \n").stdout, b"\xff\x00 \ta\n");
}

#[test]
fn each_key_is_answered_before_the_next_is_read() {
    let mut child = command("lookup --backend a").spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for (sent, expected) in [("one\ntw", "one\ta"), ("o\n", "two\ta")] {
        input.write_all(sent.as_bytes()).unwrap();
        assert_eq!(answers.next().unwrap().unwrap(), expected);
    }
    drop(answers);
    // One key may not do: a child that another thread is starting holds our end for a moment.
    wait_until("it ends for want of a reader", || input.write_all(b"key\n").is_err());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (arguments, reason) in [
        ("--backend a", "two backends are named \"a\""),
        ("--backend d=heavy", "must be a whole number"),
        ("--backend =2", "name is empty"),
        ("--backend d\te", "cannot hold tabs"),
        ("--table-size 1000", "not prime: use 1009"),
        ("--table-size 2", "too small for 3 backends: use 307"),
        ("--algorithm jump --backend d=2", "jump hash has no weights"),
        ("--algorithm ring --backend d=4294967295", "lower the weights"),
        ("--algorithm ketama --slots", "has no slots"),
        ("--replicas 4", "only 3 backends"),
        ("--down d", "no backend named \"d\""),
        ("--down a --down b --down c", "no backend can take keys"),
    ] {
        assert_refused(&format!("{ABC} {arguments}"), b"key\n", reason);
    }
    assert_refused(ABC, &[b"key\n".as_slice(), &[b'x'; 2 << 20]].concat(), "line 2 is longer");
    assert_refused(ABC, b"\xff\xfek\0\n\0", "UTF-16");
}

#[test]
fn a_setting_that_has_no_effect_is_pointed_out() {
    let output = run(&format!("{ABC} --points 5"), b"");
    assert_eq!(output.stderr, b"warning: --points has no effect on maglev\n");
}
