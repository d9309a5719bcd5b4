//! The kernel's maps behind [`Arrays`].

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_or};
use core::sync::atomic::AtomicU64;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps};
use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_jiffies64, bpf_loop};
use aya_ebpf::macros::btf_map;
use maglev_packet::opaque;
use maglev_packet::state::{Arrays, Map, Row, clock::JIFFY_SHIFT};

/// The loader sets this to the number of rows in each map. It belongs to one load, so old and new
/// programs can run side by side over tables of different sizes.
#[unsafe(no_mangle)]
static MAGLEV_ROWS: [u32; Map::ALL.len()] = [0; _];

/// The loader sets this to the kernel's `jiffy_scale`, or to 0 for a clock that tests move.
#[unsafe(no_mangle)]
static MAGLEV_JIFFY: aya_ebpf::Global<u64> = aya_ebpf::Global::new(0);

/// The time, if [`MAGLEV_JIFFY`] is 0. Otherwise the verifier removes the code that reads this.
#[unsafe(no_mangle)]
static mut MAGLEV_TEST_TIME: u32 = 0;

/// No program reads this. Writing to a map of maps returns only when every running program has
/// finished, which is how the daemon knows that no packet still uses a retired table.
#[btf_map]
static MAGLEV_BARRIER: ArrayOfMaps<Array<u32, 1>, 1> = ArrayOfMaps::new();

pub struct KernelMaps;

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
    ServiceDrops: MAGLEV_DROPS,
    Recent: MAGLEV2_SYNS,
    Fragments: MAGLEV_FRAGS,
    Probes: MAGLEV_PROBES,
    Sessions: MAGLEV_SESSIONS,
    SessionIndex: MAGLEV_INDEX,
    RowsInUse: MAGLEV_IN_USE,
}

impl Arrays for KernelMaps {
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
    fn rows(&self, map: Map) -> u32 {
        // SAFETY: it is a reference. A volatile read keeps the compiler from assuming the zeros.
        unsafe { core::ptr::read_volatile(&MAGLEV_ROWS[map as usize]) }
    }

    #[inline(always)]
    fn now(&self) -> u32 {
        // SAFETY: the helper takes no arguments. The kernel inlines it, as it does no other clock.
        let jiffies = unsafe { bpf_jiffies64() };
        let scale = MAGLEV_JIFFY.load();
        if scale == 0 {
            core::hint::cold_path();
            // SAFETY: it is one aligned word, which only the loader writes.
            return unsafe { (&raw const MAGLEV_TEST_TIME).read_volatile() };
        }
        (jiffies.wrapping_mul(scale) >> JIFFY_SHIFT) as u32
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
    fn set_bits(&self, word: &AtomicU64, bits: u64) {
        // SAFETY: the pointer comes from an atomic.
        unsafe { atomic_or::<_, _, { SeqCst }>(word.as_ptr(), bits) };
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
