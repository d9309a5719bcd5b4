//! The balancer's programs: an entry for each hook, and XDP's further stages.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "this target's atomics have no compare_exchange")]

mod maps;

use aya_ebpf::macros::{btf_map, classifier, map, xdp};
use aya_ebpf::maps::ProgramArray;
use aya_ebpf::programs::{TcContext, XdpContext};
use maglev_ebpf::{ScratchMap, Skb, Xdp};
use maglev_packet::Verdict;
use maglev_packet::stages::{self, Context, Stage, probe};
use maglev_packet::state::Arrays;
use maps::KernelMaps;

#[xdp(frags)]
pub fn maglev_xdp(hook: XdpContext) -> u32 {
    let mut frame = Xdp::new(&hook);
    if let Some(verdict) = stages::fast(&mut frame, &KernelMaps) {
        return frame.act(verdict);
    }
    jump::<{ Stage::Classify as u32 }>(&hook);
    frame.act(Verdict::Pass)
}

#[xdp(frags)]
pub fn maglev_classify(hook: XdpContext) -> u32 {
    xdp_stage(Stage::Classify, &hook)
}

#[xdp(frags)]
pub fn maglev_direct(hook: XdpContext) -> u32 {
    xdp_stage(Stage::Direct, &hook)
}

#[xdp(frags)]
pub fn maglev_nat(hook: XdpContext) -> u32 {
    xdp_stage(Stage::NatForward, &hook)
}

/// Runs a stage, and jumps to the next. A frame that needs a stage which XDP lacks goes to TC.
#[inline(always)]
fn xdp_stage(stage: Stage, hook: &XdpContext) -> u32 {
    let mut frame = Xdp::new(hook);
    let verdict = with_context(|context| {
        stage.run(&mut frame, &KernelMaps, context).unwrap_or_else(|| {
            match context.next() {
                Stage::Direct => jump::<{ Stage::Direct as u32 }>(hook),
                Stage::NatForward => jump::<{ Stage::NatForward as u32 }>(hook),
                Stage::Classify | Stage::NatOpen | Stage::Reply => {}
            }
            Verdict::Pass
        })
    });
    frame.act(verdict)
}

/// A tail call. It returns only if the array has no such program, which the kernel sees to once
/// the array's pin and the daemon are both gone. TC then does the work.
///
/// It is written in assembly so that the compiler cannot merge two calls into one with a variable
/// index. Only a constant index becomes a direct jump.
#[inline(always)]
fn jump<const STAGE: u32>(hook: &XdpContext) {
    const TAIL_CALL: u32 = 12;
    // SAFETY: this is the helper's calling convention, and nothing here needs dropping.
    unsafe {
        core::arch::asm!(
            "r3 = {stage}",
            "call {helper}",
            stage = const STAGE,
            helper = const TAIL_CALL,
            inout("r1") hook.ctx => _,
            inout("r2") &raw const MAGLEV_STAGES => _,
            out("r0") _, out("r3") _, out("r4") _, out("r5") _,
        );
    }
}

#[classifier]
pub fn maglev_tc(hook: TcContext) -> i32 {
    /// A function of its own, so that its stack frame does not lie under the other stages'.
    #[inline(never)]
    fn fast(frame: &mut Skb) -> Option<Verdict> {
        stages::fast(frame, &KernelMaps)
    }
    let mut frame = Skb::new(&hook);
    if frame.is_for_another_host() {
        return frame.act(Verdict::Pass);
    }
    let verdict = fast(&mut frame).unwrap_or_else(|| {
        with_context(|context| stages::after_fast(&mut frame, &KernelMaps, context))
    });
    frame.act(verdict)
}

/// Runs at TC egress.
#[classifier]
pub fn maglev_probe(hook: TcContext) -> i32 {
    let mut frame = Skb::new(&hook);
    match probe::send(&mut frame, &KernelMaps) {
        Verdict::Forward if frame.stays() => frame.act(Verdict::Pass),
        verdict => frame.act(verdict),
    }
}

/// Tells the daemon the time. It is never attached.
#[xdp]
pub fn maglev_clock(_: XdpContext) -> u32 {
    KernelMaps.now()
}

#[inline(always)]
fn with_context(work: impl FnOnce(&mut Context) -> Verdict) -> Verdict {
    // SAFETY: zeros are a valid `Context`, and each program at ingress calls this once.
    unsafe { maglev_ebpf::with_scratch(&MAGLEV_SCRATCH, work) }.unwrap_or(Verdict::Pass)
}

#[btf_map]
static MAGLEV_SCRATCH: ScratchMap<{ size_of::<Context>().div_ceil(8) }> = ScratchMap::new();

/// XDP's programs, by [`Stage`].
#[map]
static MAGLEV_STAGES: ProgramArray = ProgramArray::with_max_entries(Stage::Reply as u32, 0);
