//! Choosing an algorithm at run time.

use crate::{
    Backends, Error, Fill, Jump, Modulo, Placement, Rendezvous, Ring, Slots, Stop, Table, TableSize,
};

/// An algorithm with its settings.
///
/// ```
/// use maglev_hash::{Algorithm, Backends, Placement};
///
/// let backends = Backends::new(["a", "b", "c"])?;
/// for algorithm in [Algorithm::Ketama, Algorithm::Jump, Algorithm::Ring { points: 100 }] {
///     assert_eq!(algorithm.build(&backends)?.replicas("user:42").count(), 3);
/// }
/// # Ok::<(), maglev_hash::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// [`Table::new`]. Maglev is `Table(Fill::Maglev, size)`.
    Table(Fill, TableSize),
    /// [`Ring::new`].
    Ring {
        /// Points for each unit of weight.
        points: u32,
    },
    /// [`Ring::allocated`].
    Allocated {
        /// Tokens for each unit of weight.
        tokens: u32,
        /// The longest replica lists whose load is evened.
        replicas: usize,
    },
    /// [`Ring::ketama`].
    Ketama,
    /// [`Ring::nginx`].
    Nginx,
    /// [`Rendezvous`].
    Rendezvous,
    /// [`Jump`].
    Jump,
    /// [`Slots::new`].
    Slots {
        /// How many slots there are.
        count: u32,
    },
    /// [`Modulo`].
    Modulo,
}

impl Algorithm {
    /// Places keys on these backends.
    pub fn build(self, backends: &Backends) -> Result<AnyPlacement, Error> {
        use AnyPlacement as Any;
        Ok(match self {
            Self::Table(fill, size) => Any::Table(Table::new(fill, backends, size)?),
            Self::Ring { points } => Any::Ring(Ring::new(backends, points)?),
            Self::Allocated { tokens, replicas } => {
                Any::Ring(Ring::allocated(backends, tokens, replicas)?)
            }
            Self::Ketama => Any::Ring(Ring::ketama(backends)),
            Self::Nginx => Any::Ring(Ring::nginx(backends)?),
            Self::Rendezvous => Any::Rendezvous(Rendezvous::new(backends)),
            Self::Jump => Any::Jump(Jump::new(backends)?),
            Self::Slots { count } => Any::Slots(Slots::new(backends, count)?),
            Self::Modulo => Any::Modulo(Modulo::new(backends)),
        })
    }
}

/// What [`Algorithm::build`] makes.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant holds the type of its name")]
pub enum AnyPlacement {
    Table(Table),
    Ring(Ring),
    Rendezvous(Rendezvous),
    Jump(Jump),
    Slots(Slots),
    Modulo(Modulo),
}

macro_rules! forward {
    ($(fn $method:ident(&self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        #[inline]
        fn $method(&self $(, $argument: $type)*) -> $output {
            match self {
                Self::Table(inner) => inner.$method($($argument),*),
                Self::Ring(inner) => inner.$method($($argument),*),
                Self::Rendezvous(inner) => inner.$method($($argument),*),
                Self::Jump(inner) => inner.$method($($argument),*),
                Self::Slots(inner) => inner.$method($($argument),*),
                Self::Modulo(inner) => inner.$method($($argument),*),
            }
        }
    )*};
}

impl Placement for AnyPlacement {
    forward! {
        fn backends(&self) -> &Backends;
        fn hash(&self, key: &[u8]) -> u64;
        fn first_stop(&self, hash: u64) -> Stop;
        fn next_stop(&self, hash: u64, previous: Stop) -> Stop;
        fn reachable(&self) -> usize;
        fn memory(&self) -> usize;
    }
}
