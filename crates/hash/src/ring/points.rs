//! Where the hashed rings put each backend's points.

use super::Ring;
use crate::{Backend, Backends, Error, TableSize, placement::scatter};
use md5::{Digest, Md5};
use std::iter::successors;
use xxhash_rust::xxh64::xxh64;

/// nginx's points for each unit of weight.
pub(super) const NGINX_POINTS: u32 = 160;

pub(super) fn virtual_nodes(backend: &Backend, points: u32) -> impl Iterator<Item = u32> {
    let seed = xxh64(backend.name().as_bytes(), 0);
    (0..points * backend.weight()).map(move |node| scatter(seed, node.into()) as u32)
}

/// Each point is the CRC32 of the host, a zero byte, the port and the point before it.
pub(super) fn nginx(server: &str, weight: u32) -> impl Iterator<Item = u32> + use<> {
    let (host, port) = match (server.split_at_checked(5), server.rsplit_once(':')) {
        (Some((scheme, path)), _) if scheme.eq_ignore_ascii_case("unix:") => (path, ""),
        (_, Some((host, port))) if port.bytes().all(|b| b.is_ascii_digit()) => (host, port),
        _ => (server, ""),
    };
    let mut base = crc32fast::Hasher::new();
    [host, "\0", port].iter().for_each(|part| base.update(part.as_bytes()));
    let next = move |previous: &u32| {
        let mut crc = base.clone();
        crc.update(&previous.to_le_bytes());
        Some(crc.finalize())
    };
    successors(Some(0), next).skip(1).take((NGINX_POINTS * weight) as usize)
}

/// Four points from each digest of `NAME-i`.
pub(super) fn ketama(
    backend: &Backend,
    total_weight: u64,
    servers: usize,
) -> impl Iterator<Item = u32> {
    // libketama's mix of widths, which gives 39 digests instead of 40 at 61 equal servers.
    let share = backend.weight() as f32 / total_weight as f32;
    let digests = (f64::from(share) * 40.0 * servers as f64) as f32 as u32;
    (0..digests).flat_map(|index| md5_words(format!("{}-{index}", backend.name()).as_bytes()))
}

pub(super) fn md5_words(text: &[u8]) -> [u32; 4] {
    let digest = u128::from_le_bytes(Md5::digest(text).into());
    [0, 32, 64, 96].map(|shift| (digest >> shift) as u32)
}

/// The owners of slots that lie evenly round the ring, each at the start of its own arc.
///
/// Only the first point in an arc wins anything. Were the order within arcs left to chance, some
/// backends would come first more often than others, so each backend's points take their places
/// within their arcs from a golden-ratio sequence, which covers early and late places evenly.
pub(crate) fn fill(backends: &Backends, points: u32, size: TableSize) -> Result<Vec<u16>, Error> {
    const EMPTY: u64 = u64::MAX;
    Ring::count_points(backends, points)?;
    let mut firsts = vec![EMPTY; size.get() as usize];
    for (index, backend) in backends.iter().enumerate() {
        let mut place = xxh64(backend.name().as_bytes(), 1) as u32;
        for position in virtual_nodes(backend, points) {
            let first = &mut firsts[((u64::from(position) * u64::from(size.get())) >> 32) as usize];
            *first = (*first).min(u64::from(place) << 16 | index as u64);
            place = place.wrapping_add(0x9e37_79b9);
        }
    }
    let mut next = firsts.iter().copied().find(|&first| first != EMPTY).unwrap_or(0);
    let mut slots = vec![0; firsts.len()];
    for (slot, &first) in slots.iter_mut().zip(&firsts).rev() {
        next = if first == EMPTY { next } else { first };
        *slot = next as u16;
    }
    Ok(slots)
}
