//! Hash rings, and how a key finds the next point on one.

mod allocate;
mod crc32;
mod points;

pub(crate) use points::fill;

use crate::{Backend, Backends, Error, Placement, Stop, owners::count_owning};
use xxhash_rust::xxh3::xxh3_64;

/// How many points a lookup compares at once.
const WINDOW: usize = 4;

#[derive(Clone, Copy, Debug)]
enum KeyHash {
    Xxh3,
    Crc32,
    Md5,
}

/// Backends own points on a circle of 2³² positions, and a key goes to the first point at or after
/// the low 32 bits of its hash. Its walk goes on round the circle. Where points coincide, the
/// backend whose name sorts first comes first.
///
/// ```
/// use maglev_hash::{Backends, Placement, Ring};
///
/// let ring = Ring::new(&Backends::new(["a", "b", "c", "d"])?, Ring::DEFAULT_POINTS)?;
/// let copies: Vec<&str> = ring.replicas("user:42").take(3).map(|b| b.name()).collect();
/// assert_eq!(copies[0], ring.lookup("user:42").name());
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ring {
    backends: Backends,
    key_hash: KeyHash,
    /// Sorted, and followed by a window of `u32::MAX`, at which every search stops.
    positions: Box<[u32]>,
    owners: Box<[u16]>,
    /// For each value of `position >> shift`, the first point that is not before it.
    index: Box<[u32]>,
    shift: u32,
    reachable: usize,
}

impl Ring {
    /// The usual number of points for each unit of weight.
    pub const DEFAULT_POINTS: u32 = 160;
    /// The usual number of allocated tokens for each unit of weight.
    pub const DEFAULT_TOKENS: u32 = 16;
    /// The most points on one ring.
    pub const MAX_POINTS: u32 = 1 << 25;
    /// The most allocated tokens on one ring.
    pub const MAX_TOKENS: u32 = 1 << 20;
    /// The longest replica lists that tokens can be allocated for.
    pub const MAX_REPLICAS: usize = 8;

    /// A ring with `points` virtual nodes for each unit of weight.
    pub fn new(backends: &Backends, points: u32) -> Result<Self, Error> {
        Self::count_points(backends, points)?;
        Ok(Self::build(backends, KeyHash::Xxh3, |_, backend| {
            points::virtual_nodes(backend, points)
        }))
    }

    /// The ring of nginx's `hash ... consistent`. Name each backend as its `server` line does.
    ///
    /// ```
    /// use maglev_hash::{Backends, Placement, Ring};
    ///
    /// let ring = Ring::nginx(&Backends::weighted([("10.0.0.1:443", 1), ("10.0.0.2:443", 2)])?)?;
    /// println!("{}", ring.lookup("198.51.100.7").name());
    /// # Ok::<(), maglev_hash::Error>(())
    /// ```
    pub fn nginx(backends: &Backends) -> Result<Self, Error> {
        Self::nginx_at(backends, |index| backends[index].name())
    }

    /// As [`nginx`](Self::nginx), where `server(index)` is the address on a backend's `server` line.
    pub fn nginx_at<S: AsRef<str>>(
        backends: &Backends,
        server: impl Fn(usize) -> S,
    ) -> Result<Self, Error> {
        Self::count_points(backends, points::NGINX_POINTS)?;
        Ok(Self::build(backends, KeyHash::Crc32, |index, backend| {
            points::nginx(server(index).as_ref(), backend.weight())
        }))
    }

    /// The ring of libketama, which memcached clients share.
    ///
    /// As there, a backend with less than a fortieth of the mean weight gets no points, and with
    /// unequal weights a change to one backend moves some keys between the others.
    pub fn ketama(backends: &Backends) -> Self {
        let total = backends.total_weight();
        Self::build(backends, KeyHash::Md5, |_, backend| {
            points::ketama(backend, total, backends.len())
        })
    }

    /// A ring on which backends join **in the order given**, and each places `tokens` points for
    /// each unit of its weight where they even the load most, as Cassandra's nodes do. The load is
    /// evened for every replication factor from 1 to `replicas`.
    ///
    /// To change the backends and keep the tokens already placed, use [`reallocate`](Self::reallocate).
    pub fn allocated(backends: &Backends, tokens: u32, replicas: usize) -> Result<Self, Error> {
        Self::allocate(Vec::new(), KeyHash::Xxh3, backends, tokens, replicas)
    }

    /// An [`allocated`](Self::allocated) ring for other backends, on which those that stay keep
    /// their tokens, as many as their weights now allow. Only the missing tokens are placed.
    ///
    /// ```
    /// use maglev_hash::{Backends, Ring};
    ///
    /// let before = Ring::allocated(&Backends::new(["a", "b", "c"])?, 16, 3)?;
    /// let after = before.reallocate(&Backends::new(["a", "c", "d"])?, 16, 3)?;
    /// let kept = before.points().filter(|(_, owner)| owner.name() != "b");
    /// assert!(kept.eq(after.points().filter(|(_, owner)| owner.name() != "d")));
    /// # Ok::<(), maglev_hash::Error>(())
    /// ```
    pub fn reallocate(
        &self,
        backends: &Backends,
        tokens: u32,
        replicas: usize,
    ) -> Result<Self, Error> {
        let staying = |(position, owner): (u32, &Backend)| {
            Some((position, backends.index_of(owner.name())? as u16))
        };
        Self::allocate(
            self.points().filter_map(staying).collect(),
            self.key_hash,
            backends,
            tokens,
            replicas,
        )
    }

    fn allocate(
        placed: Vec<(u32, u16)>,
        key_hash: KeyHash,
        backends: &Backends,
        tokens: u32,
        replicas: usize,
    ) -> Result<Self, Error> {
        count_up_to(Self::MAX_TOKENS, backends, tokens)?;
        if !(1..=Self::MAX_REPLICAS).contains(&replicas) {
            return Err(Error::Replicas(replicas));
        }
        let positions = allocate::allocate(placed, backends, tokens, replicas);
        Ok(Self::build(backends, key_hash, |index, _| positions[index].iter().copied()))
    }

    /// Every point's position and owner, in order.
    pub fn points(&self) -> impl ExactSizeIterator<Item = (u32, &Backend)> {
        let points = self.positions.iter().zip(&self.owners);
        points.map(|(&position, &owner)| (position, &self.backends[usize::from(owner)]))
    }

    /// How many points these backends make at `points` a unit of weight, if a ring can have that many.
    pub fn count_points(backends: &Backends, points: u32) -> Result<usize, Error> {
        count_up_to(Self::MAX_POINTS, backends, points)
    }

    fn build<'a, I: Iterator<Item = u32>>(
        backends: &'a Backends,
        key_hash: KeyHash,
        positions_of: impl Fn(usize, &'a Backend) -> I,
    ) -> Self {
        let mut points = Vec::new();
        for (index, backend) in backends.iter().enumerate() {
            points
                .extend(positions_of(index, backend).map(|at| u64::from(at) << 16 | index as u64));
        }
        points.sort_unstable();
        let owners: Box<[u16]> = points.iter().map(|&point| point as u16).collect();
        let positions = points.iter().map(|point| (point >> 16) as u32);
        let positions: Box<[u32]> = positions.chain([u32::MAX; WINDOW]).collect();

        // About one point to an entry, so that a window nearly always holds the answer. An index
        // that is outgrowing the cache gets half as many entries.
        let bits = owners.len().ilog2() + u32::from(owners.len() < 1 << 15);
        let shift = u32::BITS - bits;
        let mut index = vec![0; 1 << bits].into_boxed_slice();
        positions[..owners.len()].iter().for_each(|at| index[(at >> shift) as usize] += 1);
        index.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));

        let reachable = count_owning(&owners, backends.len());
        Self { backends: backends.clone(), key_hash, positions, owners, index, shift, reachable }
    }

    #[inline]
    fn stop(&self, point: usize) -> Stop {
        match self.owners.get(point) {
            Some(&backend) => Stop { backend, cursor: point as u64 },
            None => Stop { backend: self.owners[0], cursor: 0 },
        }
    }
}

impl Placement for Ring {
    #[inline]
    fn backends(&self) -> &Backends {
        &self.backends
    }

    #[inline]
    fn hash(&self, key: &[u8]) -> u64 {
        match self.key_hash {
            KeyHash::Xxh3 => xxh3_64(key),
            KeyHash::Crc32 => crc32::crc32(key).into(),
            KeyHash::Md5 => points::md5_words(key)[0].into(),
        }
    }

    #[inline]
    fn first_stop(&self, hash: u64) -> Stop {
        let position = hash as u32;
        let mut point = self.index[(position >> self.shift) as usize] as usize;
        loop {
            let window = &self.positions[point..point + WINDOW];
            let before = window.iter().map(|&at| u32::from(at < position)).sum::<u32>() as usize;
            point += before;
            if before < WINDOW {
                return self.stop(point);
            }
        }
    }

    #[inline]
    fn next_stop(&self, _: u64, previous: Stop) -> Stop {
        self.stop(previous.cursor as usize + 1)
    }

    fn reachable(&self) -> usize {
        self.reachable
    }

    fn memory(&self) -> usize {
        size_of_val(&*self.positions) + size_of_val(&*self.owners) + size_of_val(&*self.index)
    }
}

fn count_up_to(limit: u32, backends: &Backends, points: u32) -> Result<usize, Error> {
    match u128::from(backends.total_weight()) * u128::from(points) {
        0 => Err(Error::NoPoints),
        points if points > limit.into() => Err(Error::TooManyPoints { points, limit }),
        points => Ok(points as usize),
    }
}
