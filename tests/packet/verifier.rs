//! How much of the verifier's limits each committed program uses, by the verifier's own account.

use aya::{
    EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError},
};
use maglev_testkit::ebpf::{CallGraph, STACK_BUDGET, objects};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::Write;

/// The verifier gives up after following this many instructions.
const INSTRUCTION_LIMIT: u32 = 1_000_000;
/// The kernel adds this to a frame when it inlines `bpf_loop`. That comes after it has checked the
/// stack's limit, but before it logs the frames' sizes.
const INLINED_LOOP_BYTES: u32 = 24;

/// The verifier's statistics for `program`.
///
/// aya returns the verifier's log only if the load fails. So the process is allowed no new file
/// descriptor, which fails the load at its last step, after the verifier has passed the program.
/// That limit applies to all threads, and `scripts/test-stock-kernel` runs one test at a time.
fn statistics(program: &mut Program) -> String {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
    let loaded = match program {
        Program::Xdp(program) => program.load(),
        Program::SchedClassifier(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    setrlimit(Resource::Nofile, limit).unwrap();
    match loaded {
        Err(ProgramError::LoadError { io_error, verifier_log })
            if io_error.raw_os_error() == Some(libc::EMFILE) =>
        {
            verifier_log.to_string()
        }
        other => panic!("the verifier did not pass the program: {other:?}"),
    }
}

/// The word after `label` in the verifier's log.
fn figure<'a>(log: &'a str, label: &str) -> &'a str {
    log.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()).expect(log)
}

#[test]
fn every_program_keeps_to_its_share_of_the_verifiers_limits() {
    let rows = [1 << 20; maglev_packet::state::Map::ALL.len()];
    let mut loader = EbpfLoader::new();
    loader.btf(None).verifier_log_level(VerifierLogLevel::STATS);
    // The verifier treats this as a constant, and any value but 0 takes the same paths.
    loader.override_global("MAGLEV_JIFFY", &1_u64, false);
    // It also skips code that the maps' sizes rule out, so none of them may look unused.
    loader.override_global::<&[u32]>("MAGLEV_ROWS", &rows, false);
    let mut too_large = Vec::new();
    for object in objects() {
        let mut ebpf = loader.load(&object).unwrap();
        for (name, mut graph) in CallGraph::of_each_program(&object) {
            let log = statistics(ebpf.program_mut(&name).unwrap());
            let depths: Vec<_> = figure(&log, "stack depth").split('+').collect();
            assert_eq!(depths.len(), graph.0.len(), "the functions of {name}");
            for (function, depth) in graph.0.iter_mut().zip(depths) {
                let mut depth = depth.parse().unwrap();
                // The verifier may round up to a whole word.
                let counted = function.stack.next_multiple_of(8);
                if function.has_loop && depth > counted {
                    depth -= INLINED_LOOP_BYTES;
                }
                assert!(depth <= counted, "{} uses {depth}, not {counted}", function.name);
                function.stack = depth;
            }
            let stack = graph.chains()[0].stack();
            let instructions: u32 = figure(&log, "processed").parse().unwrap();
            let percent = f64::from(instructions) * 100.0 / f64::from(INSTRUCTION_LIMIT);
            // Unlike `println!`, this shows even when the test passes.
            let line =
                format!("{instructions:7} instructions ({percent:4.1}%), {stack:3} bytes of stack");
            write!(std::io::stdout(), "\n{name:16} {line} ").unwrap();
            if instructions > INSTRUCTION_LIMIT / 2 || stack > STACK_BUDGET {
                too_large.push(name);
            }
        }
    }
    assert!(
        too_large.is_empty(),
        "{too_large:?} pass half the instruction limit, or {STACK_BUDGET} bytes of stack"
    );
}
