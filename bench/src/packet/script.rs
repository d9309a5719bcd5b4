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
    /// If not 0, the flows come from the driver's list, in turn. It then holds the next one's index.
    pub listed: u64,
}

/// The length of the driver's list of flows.
pub const LIST_LEN: u32 = 1 << 21;

impl Script {
    /// What is added to the source address, the destination address and the ports for a flow.
    #[inline(always)]
    pub fn additions(&self, flow: u32) -> Option<[u32; 3]> {
        let port = (flow.wrapping_mul(0x9e37_79b9) >> 17) + 1024;
        Some([flow, flow.checked_rem(self.services)?, port << 16])
    }
}
