//! Prime table sizes, and arithmetic modulo them without division.

use crate::Error;
use std::fmt;

/// The number of slots in a [`Table`](crate::Table). It is prime, so that any step visits every slot.
///
/// ```
/// use maglev_hash::TableSize;
///
/// assert_eq!(TableSize::new(65537)?, TableSize::DEFAULT);
/// let refusal = TableSize::new(1000).unwrap_err();
/// assert_eq!(refusal.to_string(), "table size 1000 is not prime: use 1009");
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableSize(u32);

impl TableSize {
    /// 65537, the Maglev paper's default.
    pub const DEFAULT: Self = Self(65537);
    /// The largest prime below 2²⁴.
    pub const MAX: Self = Self(16_777_213);

    /// Checks that `size` is prime and at most [`MAX`](Self::MAX).
    pub fn new(size: u64) -> Result<Self, Error> {
        match Self::at_least(size) {
            None => Err(Error::TableTooLarge(size)),
            Some(next) if u64::from(next.0) != size => Err(Error::NotPrime { size, next }),
            Some(prime) => Ok(prime),
        }
    }

    /// The smallest size that is not below `size`, if there is one.
    pub fn at_least(size: u64) -> Option<Self> {
        let from = u32::try_from(size).ok()?.max(2);
        (from..=Self::MAX.0).find(|n| (2..=n.isqrt()).all(|d| n % d != 0)).map(Self)
    }

    /// The smallest size that gives this many backends 100 slots each, and so shares within 1%.
    pub fn recommended(backends: usize) -> Self {
        Self::at_least((backends as u64).saturating_mul(100)).unwrap_or(Self::MAX)
    }

    /// Checks that each of this many backends can have a slot.
    pub fn check_fits(self, backends: usize) -> Result<(), Error> {
        if backends <= self.0 as usize {
            return Ok(());
        }
        Err(Error::TableTooSmall { size: self.0, backends, enough: Self::recommended(backends) })
    }

    /// The number of slots.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl Default for TableSize {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl fmt::Display for TableSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A divisor with its reciprocal, for Barrett reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Modulus {
    divisor: u64,
    reciprocal: u64,
}

impl Modulus {
    /// `divisor` is at least 1.
    pub fn new(divisor: u64) -> Self {
        Self { divisor, reciprocal: u64::MAX / divisor }
    }

    /// `value % divisor`. The estimated quotient is short by one at most.
    #[inline]
    pub fn reduce(self, value: u64) -> u64 {
        let quotient = ((u128::from(value) * u128::from(self.reciprocal)) >> 64) as u64;
        let rest = value - quotient * self.divisor;
        rest.min(rest.wrapping_sub(self.divisor))
    }

    /// `a × b % divisor`, for a divisor of 32 bits.
    #[inline]
    pub fn multiply(self, a: u32, b: u32) -> u32 {
        self.reduce(u64::from(a) * u64::from(b)) as u32
    }

    /// What each value must be multiplied by to give 1, for a prime divisor and values below it.
    /// One inversion of their product serves them all (Montgomery's trick).
    pub fn inverses(self, values: &[u32]) -> Vec<u32> {
        let mut product = 1;
        let running = |&value: &u32| {
            let next = self.multiply(product, value);
            std::mem::replace(&mut product, next)
        };
        let mut inverses: Vec<u32> = values.iter().map(running).collect();

        // Fermat: the inverse is the power `divisor − 2`.
        let (mut inverse, mut exponent) = (1, self.divisor - 2);
        while exponent != 0 {
            if exponent & 1 == 1 {
                inverse = self.multiply(inverse, product);
            }
            product = self.multiply(product, product);
            exponent >>= 1;
        }
        for (before, &value) in inverses.iter_mut().zip(values).rev() {
            *before = self.multiply(*before, inverse);
            inverse = self.multiply(inverse, value);
        }
        inverses
    }
}

/// `sum % size`, for a sum below twice the size.
#[inline]
pub(crate) fn wrap(sum: u32, size: u32) -> u32 {
    sum.min(sum.wrapping_sub(size))
}
