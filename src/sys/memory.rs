//! The allocator's settings.

/// Gives every allocation of a table's size a mapping of its own, which goes back to the system
/// when it is freed. Left alone, glibc moves them into its heaps after the first is freed, and
/// tables that come and go then leave holes that make the process grow.
pub fn return_freed_tables() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}
