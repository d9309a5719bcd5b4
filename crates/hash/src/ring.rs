//! Hash rings: where each kind puts its points, and how a key finds the next one.

use crate::{
    Backend, Backends, Error, Placement, Stop, TableSize, owners::counts, placement::scatter,
};
use xxhash_rust::xxh64::xxh64;

static CRC32: crc::Crc<u32, crc::Table<16>> =
    crc::Crc::<u32, crc::Table<16>>::new(&crc::CRC_32_ISO_HDLC);

#[derive(Clone, Copy, Debug)]
enum KeyHash {
    Xxh64,
    Crc32,
}

/// Backends own points on a circle, and a key goes to the first point at or after its hash.
#[derive(Clone, Debug)]
pub struct Ring {
    backends: Backends,
    key_hash: KeyHash,
    positions: Vec<u32>,
    owners: Vec<u16>,
    reachable: usize,
}

impl Ring {
    /// Points for each unit of weight, unless another number is chosen.
    pub const DEFAULT_POINTS: u32 = 160;
    /// The most points on one ring.
    pub const MAX_POINTS: u32 = 1 << 25;

    /// A ring with `points` virtual nodes for each unit of weight.
    pub fn new(backends: &Backends, points: u32) -> Result<Self, Error> {
        let mut all = Vec::with_capacity(Self::count_points(backends, points)?);
        for (index, backend) in backends.iter().enumerate() {
            all.extend(virtual_nodes(backend, points).map(|position| (position, index as u16)));
        }
        Ok(Self::from_points(backends, KeyHash::Xxh64, all))
    }

    /// The ring of nginx's `hash ... consistent`. Name each backend as its `server` line does.
    pub fn nginx(backends: &Backends) -> Result<Self, Error> {
        Self::nginx_at(backends, |index| backends[index].name())
    }

    /// As [`nginx`](Self::nginx), where `server(index)` gives the address on a backend's `server` line.
    pub fn nginx_at<S: AsRef<str>>(
        backends: &Backends,
        server: impl Fn(usize) -> S,
    ) -> Result<Self, Error> {
        let mut all = Vec::with_capacity(Self::count_points(backends, 160)?);
        for (index, backend) in backends.iter().enumerate() {
            let server = server(index);
            let server = server.as_ref();
            let (host, port) = match (server.split_at_checked(5), server.rsplit_once(':')) {
                (Some((scheme, path)), _) if scheme.eq_ignore_ascii_case("unix:") => (path, ""),
                (_, Some((host, port))) if port.bytes().all(|b| b.is_ascii_digit()) => (host, port),
                _ => (server, ""),
            };
            let mut base = CRC32.digest();
            [host, "\0", port].iter().for_each(|part| base.update(part.as_bytes()));
            let mut position = 0u32;
            for _ in 0..160 * backend.weight() {
                let mut digest = base.clone();
                digest.update(&position.to_le_bytes());
                position = digest.finalize();
                all.push((position, index as u16));
            }
        }
        Ok(Self::from_points(backends, KeyHash::Crc32, all))
    }

    /// How many points these backends make, if a ring can have that many.
    pub fn count_points(backends: &Backends, points: u32) -> Result<usize, Error> {
        match u128::from(backends.total_weight()) * u128::from(points) {
            0 => Err(Error::NoPoints),
            count if count > Self::MAX_POINTS.into() => Err(Error::TooManyPoints(count)),
            count => Ok(count as usize),
        }
    }

    fn from_points(backends: &Backends, key_hash: KeyHash, mut points: Vec<(u32, u16)>) -> Self {
        points.sort_unstable();
        let (positions, owners): (Vec<_>, Vec<_>) = points.into_iter().unzip();
        let reachable = counts(&owners, backends.len()).iter().filter(|&&n| n > 0).count();
        Self { backends: backends.clone(), key_hash, positions, owners, reachable }
    }

    fn stop(&self, point: usize) -> Stop {
        let point = if point == self.owners.len() { 0 } else { point };
        Stop { backend: self.owners[point], cursor: point as u64 }
    }
}

impl Placement for Ring {
    fn backends(&self) -> &Backends {
        &self.backends
    }

    fn hash(&self, key: &[u8]) -> u64 {
        match self.key_hash {
            KeyHash::Xxh64 => xxh64(key, 0),
            KeyHash::Crc32 => CRC32.checksum(key).into(),
        }
    }

    fn first_stop(&self, hash: u64) -> Stop {
        self.stop(self.positions.partition_point(|&position| position < hash as u32))
    }

    fn next_stop(&self, _: u64, previous: Stop) -> Stop {
        self.stop(previous.cursor as usize + 1)
    }

    fn reachable(&self) -> usize {
        self.reachable
    }

    fn memory(&self) -> usize {
        size_of_val(&*self.positions) + size_of_val(&*self.owners)
    }
}

fn virtual_nodes(backend: &Backend, points: u32) -> impl Iterator<Item = u32> {
    let seed = xxh64(backend.name().as_bytes(), 0);
    (0..points * backend.weight()).map(move |node| scatter(seed, node.into()) as u32)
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
