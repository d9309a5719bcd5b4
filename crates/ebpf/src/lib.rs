//! The kernel's side of [`maglev_packet`]'s traits. The programs themselves are under `bin/`.
#![cfg(target_arch = "bpf")]
#![no_std]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "a constant offset needs no check")]

mod skb;
mod xdp;

use aya_ebpf::btf_maps::PerCpuArray;
use maglev_packet::opaque;
pub use skb::Skb;
pub use xdp::Xdp;

/// Lends `work` this CPU's working memory, which `map` holds as plain words.
///
/// # Safety
///
/// All zeros must be a valid `T`, and `map` must hold nothing else. Only a program at ingress may
/// call this, once, since a CPU handles one arriving packet at a time.
#[inline(always)]
pub unsafe fn with_scratch<T, R, const WORDS: usize>(
    map: &ScratchMap<WORDS>,
    work: impl FnOnce(&mut T) -> R,
) -> Option<R> {
    const { assert!(size_of::<T>() <= 8 * WORDS) };
    // SAFETY: the caller's promise.
    map.get_ptr_mut(0).map(|scratch| work(unsafe { &mut *scratch.cast() }))
}

pub type ScratchMap<const WORDS: usize> = PerCpuArray<[u64; WORDS], 1>;

/// The `N` bytes at offset `at` of the packet that lies between `data` and `end`.
///
/// # Safety
///
/// The two must be the packet's bounds, and stay so while the result lives.
#[inline(always)]
unsafe fn window<'a, const N: usize>(
    data: usize,
    end: usize,
    at: usize,
) -> Option<&'a mut [u8; N]> {
    /// No header that the parser accepts lies further in.
    const FURTHEST: usize = 4096;
    // The optimiser would rework these checks into forms that the verifier cannot follow.
    let at = if core::intrinsics::is_val_statically_known(at) {
        at
    } else {
        opaque(Some(opaque(at)).filter(|&at| at <= FURTHEST)?)
    };
    let start = opaque(data + at);
    if opaque(start + N) > end {
        core::hint::cold_path();
        return None;
    }
    // SAFETY: the bytes are inside the packet, whose address is not null.
    unsafe {
        core::hint::assert_unchecked(start != 0);
        Some(&mut *(start as *mut [u8; N]))
    }
}

/// Reads a field of a program's context, which a helper may have changed since the last read.
macro_rules! field {
    ($context:expr, $name:ident) => {
        // SAFETY: the kernel passes a valid context, and checks each access to it.
        unsafe { (&raw const (*$context).$name).read_volatile() }
    };
}
use field;

/// The verifier rejects any program that can reach this.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// The kernel keeps some helpers for programs that are compatible with the GPL, as MIT is.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Calls a kernel helper whose result is 0 on success.
macro_rules! helper {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the verifier checks every argument of a helper.
        (unsafe { aya_ebpf::helpers::$name($($argument),*) } == 0).then_some(())
    };
}
use helper;
