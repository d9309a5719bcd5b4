//! What eBPF needs and LLVM has no safe form of: atomic loads and stores for Linux 6.1, unaligned
//! ones that are not split into bytes, and values that the optimiser or the verifier leaves alone.

use core::sync::atomic::AtomicU64;

/// Relaxed access to a shared word. What the word points to is ordered by that dependency.
pub(crate) trait Word {
    fn get(&self) -> u64;
    fn set(&self, value: u64);
}

/// A big-endian value at the start of some bytes of a frame.
pub trait Value: Copy + Default {
    fn read(bytes: &[u8]) -> Option<Self>;
    fn write(self, bytes: &mut [u8]) -> Option<()>;
}

/// Hides a value from the optimiser, though not from the verifier.
#[inline(always)]
pub fn opaque(value: usize) -> usize {
    #[cfg(target_arch = "bpf")]
    let value = ebpf::opaque(value);
    value
}

/// Returns `value`, and makes the verifier forget its range. `unknown` is any number that it knows
/// nothing about. Linux 6.1 checks a loop again for each range that its variables can have.
#[inline(always)]
pub(crate) fn without_range(value: u64, unknown: u64) -> u64 {
    opaque((value ^ unknown) as usize) as u64 ^ unknown
}

/// `0..count`, as a loop that is not unrolled. Unrolled ones use up eBPF's 512 bytes of stack.
#[inline(always)]
pub(crate) fn steps(count: usize) -> impl Iterator<Item = usize> {
    let mut next = 0;
    core::iter::from_fn(move || {
        let step = opaque(next);
        next = step.wrapping_add(1);
        (step < count).then_some(step)
    })
}

#[cfg(not(target_arch = "bpf"))]
mod native {
    use super::{AtomicU64, Value, Word};
    use core::sync::atomic::Ordering::Relaxed;

    impl Word for AtomicU64 {
        #[inline(always)]
        fn get(&self) -> u64 {
            self.load(Relaxed)
        }

        #[inline(always)]
        fn set(&self, value: u64) {
            self.store(value, Relaxed);
        }
    }

    macro_rules! values {
        ($($integer:ty),*) => {$(
            impl Value for $integer {
                #[inline(always)]
                fn read(bytes: &[u8]) -> Option<Self> {
                    Some(Self::from_be_bytes(*bytes.first_chunk()?))
                }

                #[inline(always)]
                fn write(self, bytes: &mut [u8]) -> Option<()> {
                    *bytes.first_chunk_mut()? = self.to_be_bytes();
                    Some(())
                }
            }
        )*};
    }
    values!(u8, u16, u32, u64);
}

#[cfg(target_arch = "bpf")]
#[expect(unsafe_code, reason = "see the module's comment")]
mod ebpf {
    use super::{AtomicU64, Value, Word};

    #[inline(always)]
    pub fn opaque(mut value: usize) -> usize {
        // SAFETY: the instruction does nothing, and the kernel compiles it to nothing.
        unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
        value
    }

    impl Word for AtomicU64 {
        #[inline(always)]
        fn get(&self) -> u64 {
            // SAFETY: an aligned volatile word is one instruction, and atomic on a 64-bit kernel.
            unsafe { self.as_ptr().read_volatile() }
        }

        #[inline(always)]
        fn set(&self, value: u64) {
            // SAFETY: as for reading.
            unsafe { self.as_ptr().write_volatile(value) }
        }
    }

    macro_rules! values {
        ($($integer:ty),*) => {$(
            impl Value for $integer {
                #[inline(always)]
                fn read(bytes: &[u8]) -> Option<Self> {
                    let bytes = bytes.get(..size_of::<Self>())?;
                    // SAFETY: the length is right. A volatile access stays the one instruction,
                    // and the verifier refuses that wherever its alignment would matter.
                    Some(Self::from_be(unsafe { bytes.as_ptr().cast::<Self>().read_volatile() }))
                }

                #[inline(always)]
                fn write(self, bytes: &mut [u8]) -> Option<()> {
                    let bytes = bytes.get_mut(..size_of::<Self>())?;
                    // SAFETY: as for reading.
                    unsafe { bytes.as_mut_ptr().cast::<Self>().write_volatile(self.to_be()) };
                    Some(())
                }
            }
        )*};
    }
    values!(u8, u16, u32, u64);
}
