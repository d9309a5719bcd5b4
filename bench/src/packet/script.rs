//! What the benchmark tells its eBPF driver. Both are compiled with this file.

/// A frame, and how to vary it. Offsets are of the 32-bit fields that are added to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Script {
    pub random: u64,
    /// Big-endian words. The bytes after the last whole one are left alone.
    pub frame: [u64; 9],
    pub len: u32,
    pub flows: u32,
    pub services: u32,
    pub client_at: u32,
    pub service_at: u32,
    pub ports_at: u32,
}
