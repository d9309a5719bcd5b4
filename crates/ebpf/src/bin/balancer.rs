//! The balancer's programs, and the maps behind [`Tables`].
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "this target's atomics have no compare_exchange")]

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
use core::sync::atomic::AtomicU64;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps};
use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_jiffies64, bpf_loop};
use aya_ebpf::macros::{btf_map, classifier, map, xdp};
use aya_ebpf::maps::ProgramArray;
use aya_ebpf::programs::{TcContext, XdpContext};
use maglev_ebpf::{ScratchMap, Skb, Xdp};
use maglev_packet::tables::{JIFFY_SHIFT, Map, Row};
use maglev_packet::{Scratch, Tables, Verdict, balance, first_stage, opaque, probe, second_stage};

#[xdp(frags)]
pub fn maglev_xdp(context: XdpContext) -> u32 {
    let mut frame = Xdp::new(&context);
    if let Some(verdict) = first_stage(&mut frame, &Maps) {
        return frame.act(verdict);
    }
    // SAFETY: nothing here needs dropping.
    unsafe { MAGLEV_STAGES.tail_call(&context, 0) };
    // The kernel empties the array if its pin and the daemon both go. TC then does the work.
    frame.act(Verdict::Pass)
}

#[xdp(frags)]
pub fn maglev_xdp_2(context: XdpContext) -> u32 {
    let mut frame = Xdp::new(&context);
    let verdict = second_stage(&mut frame, &Maps);
    frame.act(verdict)
}

#[classifier]
pub fn maglev_tc(context: TcContext) -> i32 {
    let mut frame = Skb::new(&context);
    if frame.is_for_another_host() {
        return frame.act(Verdict::Pass);
    }
    let verdict = balance(&mut frame, &Maps);
    frame.act(verdict)
}

/// Runs at TC egress.
#[classifier]
pub fn maglev_probe(context: TcContext) -> i32 {
    let mut frame = Skb::new(&context);
    match probe::send(&mut frame, &Maps) {
        Verdict::Forward if frame.stays() => frame.act(Verdict::Pass),
        verdict => frame.act(verdict),
    }
}

/// Tells the daemon the time. It is only ever run by hand.
#[xdp]
pub fn maglev_clock(_: XdpContext) -> u32 {
    Maps.now()
}

/// The loader sets this to the kernel's `jiffy_scale`.
#[unsafe(no_mangle)]
static MAGLEV_JIFFY: aya_ebpf::Global<u64> = aya_ebpf::Global::new(0);

/// No program reads this. Writing to a map of maps returns only when every running program has
/// finished, which is how the daemon knows that no packet still uses a retired table.
#[btf_map]
static MAGLEV_BARRIER: ArrayOfMaps<Array<u32, 1>, 1> = ArrayOfMaps::new();

#[btf_map]
static MAGLEV_SCRATCH: ScratchMap = ScratchMap::new();

/// Holds XDP's second stage.
#[map]
static MAGLEV_STAGES: ProgramArray = ProgramArray::with_max_entries(1, 0);

struct Maps;

/// Declares the arrays, whose sizes the daemon sets.
macro_rules! arrays {
    ($($map:ident: $name:ident,)*) => {
        $(
            #[btf_map]
            static $name: Array<[u64; Map::$map.words()], 1, { BPF_F_MMAPABLE as usize }> = Array::new();
        )*

        #[inline(always)]
        fn lookup(map: Map, index: u32) -> Option<*const u64> {
            match map {
                $(Map::$map => $name.get_ptr(index).map(<*const _>::cast),)*
            }
        }
    };
}

arrays! {
    Arena: MAGLEV_ARENA,
    Backends: MAGLEV_BACKENDS,
    Counters: MAGLEV_COUNTERS,
    Flows: MAGLEV_FLOWS,
    Recent: MAGLEV_SYNS,
    Fragments: MAGLEV_FRAGS,
    Probes: MAGLEV_PROBES,
    Sessions: MAGLEV_SESSIONS,
    SessionIndex: MAGLEV_INDEX,
}

impl Tables for Maps {
    #[inline(always)]
    fn row<const WORDS: usize>(&self, map: Map, index: u32) -> Option<&Row<WORDS>> {
        let Some(row) = lookup(map, index).filter(|_| WORDS == map.words()) else {
            core::hint::cold_path();
            return None;
        };
        // Otherwise the optimiser may add an offset before the test, which the verifier refuses.
        let row = if map == Map::Arena { opaque(row as usize) as *const u64 } else { row };
        // SAFETY: the row has that many aligned words, lives as long as the program, and is only
        // ever accessed atomically.
        Some(unsafe { &*row.cast() })
    }

    #[inline(always)]
    fn now(&self) -> u32 {
        // SAFETY: the helper takes no arguments. The kernel inlines it, as it does no other clock.
        let jiffies = unsafe { bpf_jiffies64() };
        (jiffies.wrapping_mul(MAGLEV_JIFFY.load()) >> JIFFY_SHIFT) as u32
    }

    #[inline(always)]
    fn cpu(&self) -> u32 {
        // SAFETY: the helper takes no arguments.
        unsafe { bpf_get_smp_processor_id() }
    }

    #[inline(always)]
    fn exchange(&self, word: &AtomicU64, old: u64, new: u64) -> bool {
        // SAFETY: the pointer comes from an atomic.
        unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(word.as_ptr(), old, new).1 }
    }

    #[inline(always)]
    fn with_scratch(&self, work: impl FnOnce(&mut Scratch) -> Verdict) -> Verdict {
        maglev_ebpf::with_scratch(&MAGLEV_SCRATCH, work)
    }

    #[inline(always)]
    fn repeat<F: FnMut() -> bool>(&self, limit: u32, step: &mut F) {
        extern "C" fn call<F: FnMut() -> bool>(_index: u32, step: &mut F) -> u64 {
            u64::from(!step())
        }
        /// The kernel runs no loop at all that asks for more.
        const MOST: u32 = 1 << 23;
        // SAFETY: the kernel passes `step` back to `call`, and only during this call.
        unsafe { bpf_loop(limit.min(MOST), call::<F> as *mut c_void, (&raw mut *step).cast(), 0) };
    }
}
