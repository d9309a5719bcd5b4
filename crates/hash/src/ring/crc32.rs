//! CRC32, with a quick way for keys as short as a client's IPv4 address.

use crc::{CRC_32_ISO_HDLC, Crc, Table};
use crc32fast::Hasher;
use std::sync::LazyLock;

/// Row `n` of its tables holds what a byte adds to the CRC when `n` more bytes follow it.
static TABLES: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);
/// Copying a hasher saves asking again what the processor can do.
static FRESH: LazyLock<Hasher> = LazyLock::new(Hasher::new);

/// The CRC crates take a key under 16 bytes one dependent step a byte, and that would be most of
/// a lookup. Leading zeros do not change a CRC, so here such a key is padded to one whole block.
#[inline]
pub(super) fn crc32(key: &[u8]) -> u32 {
    let (..16, Some(&head), Some(&tail)) = (key.len(), key.first_chunk(), key.last_chunk()) else {
        let mut hasher = FRESH.clone();
        hasher.update(key);
        return hasher.finalize();
    };
    let [head, tail] = [head, tail].map(|half| u128::from(u64::from_le_bytes(half)));
    let padding = 8 * (16 - key.len());
    let block = (head << padding | tail << 64) ^ (u128::from(u32::MAX) << padding);
    let rows = TABLES.table().iter().rev();
    rows.zip(block.to_le_bytes()).fold(u32::MAX, |crc, (row, byte)| crc ^ row[usize::from(byte)])
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_agrees_with_crc32fast() {
        let bytes: Vec<u8> = (1..40u8).map(|byte| byte.wrapping_mul(151)).collect();
        for len in 0..bytes.len() {
            assert_eq!(super::crc32(&bytes[..len]), crc32fast::hash(&bytes[..len]));
        }
    }
}
