//! The stack budget of the committed eBPF objects. This needs neither root nor a build of the
//! balancer. `scripts/test-stock-kernel` compares its figures with those of Linux 6.1's verifier.

use maglev_testkit::ebpf::{CallGraph, STACK_BUDGET, objects};

#[test]
fn no_call_chain_passes_the_stack_budget() {
    let mut too_deep = 0;
    for graph in
        objects().iter().flat_map(|object| CallGraph::of_each_program(object).into_values())
    {
        let chains = graph.chains();
        let over = chains.iter().filter(|chain| chain.stack() > STACK_BUDGET).count();
        chains.iter().take(over.clamp(1, 20)).for_each(|chain| println!("{chain}"));
        too_deep += over;
    }
    assert!(too_deep == 0, "{too_deep} call chains use more than {STACK_BUDGET} bytes of stack");
}
