//! A backend's record: where it is, how packets are wrapped for it, and the next hop towards it.

use core::sync::atomic::AtomicU64;

use crate::service::Listener;
use crate::tables::{Bits, HIGH, LOW, Map, Row, Word};
use crate::tunnel::Mode;
use crate::wire::{Header, ethernet};
use crate::{Address, Family, Frame, Tables, Verdict};

/// Names one backend of one service in tables and flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub u16);

impl Id {
    pub const NONE: Self = Self(0);
    /// Stands for "the flow table has work to do" where one word must say so.
    pub(crate) const UNSETTLED: Self = Self(1);
    /// The ids below this have no backend: their counters count other things.
    pub const FIRST: Self = Self(32);
    /// One more than the highest id.
    pub const COUNT: u32 = 1 << 15;

    #[inline(always)]
    pub(crate) fn or(self, other: Self) -> Self {
        if self == Self::NONE { other } else { self }
    }

    /// Up to four ids as one word.
    pub fn pack(ids: impl IntoIterator<Item = Self>) -> u64 {
        ids.into_iter().zip(0..4).fold(0, |word, (id, n)| word | u64::from(id.0) << (16 * n))
    }

    #[inline(always)]
    pub fn unpack(word: u64, n: u32) -> Self {
        Self((word >> (16 * (n % 4))) as u16)
    }
}

/// The two addresses of an Ethernet header, each as a 48-bit number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Macs {
    pub destination: u64,
    pub source: u64,
}

impl Macs {
    pub fn new(destination: [u8; 6], source: [u8; 6]) -> Self {
        let number = |[a, b, c, d, e, f]: [u8; 6]| u64::from_be_bytes([0, 0, a, b, c, d, e, f]);
        Self { destination: number(destination), source: number(source) }
    }

    #[inline(always)]
    pub(crate) fn of(header: &impl Header) -> Self {
        let join = |high: u32, low: u16| u64::from(high) << 16 | u64::from(low);
        let destination =
            join(header.get(ethernet::DESTINATION_HIGH), header.get(ethernet::DESTINATION_LOW));
        let source = join(header.get(ethernet::SOURCE_HIGH), header.get(ethernet::SOURCE_LOW));
        Self { destination, source }
    }

    #[inline(always)]
    pub(crate) fn read(frame: &mut impl Frame) -> Option<Self> {
        Some(Self::of(frame.bytes::<{ ethernet::LEN }>(0)?))
    }

    #[inline(always)]
    pub(crate) fn write(self, header: &mut impl Header) {
        header.set(ethernet::DESTINATION_HIGH, (self.destination >> 16) as u32);
        header.set(ethernet::DESTINATION_LOW, self.destination as u16);
        header.set(ethernet::SOURCE_HIGH, (self.source >> 16) as u32);
        header.set(ethernet::SOURCE_LOW, self.source as u16);
    }

    /// Writes the whole Ethernet header of a packet of `family`.
    #[inline(always)]
    pub(crate) fn address(self, frame: &mut impl Frame, family: Family) -> Option<()> {
        let header = frame.bytes::<{ ethernet::LEN }>(0)?;
        self.write(header);
        header.set(ethernet::TYPE, family.ether_type());
        Some(())
    }

    #[inline(always)]
    pub(crate) fn swapped(self) -> Self {
        Self { destination: self.source, source: self.destination }
    }
}

/// The way out of this host towards somewhere. Interface 0 means that none is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hop {
    pub macs: Macs,
    pub interface: u32,
    pub mtu: u16,
    pub vlan: u16,
}

impl Hop {
    const MAC: Bits = Bits::new(0, 48);
    const BESIDE_MAC: Bits = Bits::new(48, 16);

    /// Reads three words. A new neighbour address changes only one, so no packet sees it torn.
    #[inline(always)]
    pub(crate) fn load<const N: usize>(row: &Row<N>, at: usize) -> Self {
        let (to, from) = (row[at].get(), row[at + 1].get());
        Self {
            macs: Macs { destination: Self::MAC.of(to), source: Self::MAC.of(from) },
            mtu: Self::BESIDE_MAC.of(to) as u16,
            vlan: Self::BESIDE_MAC.of(from) as u16,
            interface: row[at + 2].get() as u32,
        }
    }

    #[inline(always)]
    pub(crate) fn store<const N: usize>(&self, row: &Row<N>, at: usize) {
        row[at].set(Self::MAC.put(self.macs.destination) | Self::BESIDE_MAC.put(self.mtu));
        row[at + 1].set(Self::MAC.put(self.macs.source) | Self::BESIDE_MAC.put(self.vlan));
        row[at + 2].set(self.interface.into());
    }

    /// Whether a frame of type `F` can go this way. XDP can only send it back out, untagged.
    #[inline(always)]
    pub(crate) fn suits<F: Frame>(&self, frame: &F) -> bool {
        !F::IS_XDP || self.interface == frame.interface() && self.vlan == 0
    }

    /// Sends a packet of `family` this way.
    #[inline(always)]
    pub(crate) fn send(&self, frame: &mut impl Frame, family: Family) -> Option<Verdict> {
        self.macs.address(frame, family)?;
        frame.set_tag(self.vlan)?;
        frame.leave_by(self.interface);
        Some(Verdict::Forward)
    }
}

/// What a backend's id stands for. None of it changes while the id is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub service: Listener,
    pub address: Address,
    /// 0 keeps the port that the client asked for.
    pub port: u16,
    pub mode: Mode,
}

/// Which flows a backend that takes no new ones may keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keeps {
    All = 0,
    /// UDP flows and handshakes go elsewhere.
    Connections = 1,
    /// Its connections are reset too.
    Nothing = 2,
}

#[derive(Clone, Copy)]
pub struct Backend<'a>(&'a Row<16>);

impl<'a> Backend<'a> {
    // The first cache line holds all that direct return reads.
    const HOP: usize = 0;
    const STATE: usize = 3;
    const ADDRESS: usize = 4;
    const SOURCE: usize = 6;
    const SERVICE_ADDRESS: usize = 8;
    const SERVICE: usize = 10;
    const PORT_CURSOR: usize = 11;
    const EXHAUSTED: usize = 12;
    const SILENT: usize = 13;
    const UNREACHABLE: usize = 14;

    const PORT: Bits = Bits::new(0, 16);
    const MODE: Bits = Bits::new(16, 7);
    const IS_V6: Bits = Bits::new(23, 1);
    const KEEPS: Bits = Bits::new(24, 8);
    const IDLE_TIMEOUT: Bits = HIGH;

    #[inline(always)]
    pub fn get(tables: &'a impl Tables, id: Id) -> Option<Self> {
        tables.row(Map::Backends, id.0.into()).map(Self)
    }

    /// Gives an unused record to a backend.
    pub fn assign(self, identity: &Identity) {
        self.release();
        identity.address.store(self.0, Self::ADDRESS);
        identity.service.address.store(self.0, Self::SERVICE_ADDRESS);
        self.0[Self::STATE].set(
            Self::PORT.put(identity.port)
                | Self::MODE.put(identity.mode as u8)
                | Self::IS_V6.put(identity.address.family() == Family::V6),
        );
        self.0[Self::SERVICE].set(identity.service.pack());
    }

    pub fn release(self) {
        self.0.iter().rev().for_each(|word| word.set(0));
    }

    /// Who has this record, if anyone does.
    pub fn identity(self) -> Option<Identity> {
        (self.0[Self::SERVICE].get() != 0).then(|| Identity {
            service: self.service(),
            address: self.address(),
            port: self.port(),
            mode: self.mode(),
        })
    }

    pub fn set_hop(self, hop: &Hop) {
        hop.store(self.0, Self::HOP);
    }

    /// Sets where NAT's first search for a source port starts.
    pub fn set_first_port(self, position: u16) {
        self.port_cursor().set((position % (u16::MAX - crate::nat::FIRST_PORT)).into());
    }

    /// Sets the host's address on the way to the backend.
    pub fn set_source(self, source: Address) {
        source.store(self.0, Self::SOURCE);
    }

    pub fn set_keeps(self, keeps: Keeps) {
        self.0[Self::STATE].set(Self::KEEPS.replace(self.0[Self::STATE].get(), keeps as u8));
    }

    /// Says that the backend's host does not answer at all.
    pub fn set_silent(self, is_silent: bool) {
        self.0[Self::SILENT].set(is_silent.into());
    }

    #[inline(always)]
    pub fn is_silent(self) -> bool {
        self.0[Self::SILENT].get() != 0
    }

    /// How many ICMP errors have said that NAT cannot reach it. CPUs may miss each other's.
    pub fn unreachable(self) -> u64 {
        self.0[Self::UNREACHABLE].get()
    }

    #[inline(always)]
    pub(crate) fn count_unreachable(self) {
        self.0[Self::UNREACHABLE].set(self.0[Self::UNREACHABLE].get().wrapping_add(1));
    }

    /// Repeats the service's idle timeout, in seconds, for replies, which find no service.
    pub fn set_idle_timeout(self, seconds: u32) {
        self.0[Self::STATE].set(Self::IDLE_TIMEOUT.replace(self.0[Self::STATE].get(), seconds));
    }

    #[inline(always)]
    pub fn hop(self) -> Hop {
        Hop::load(self.0, Self::HOP)
    }

    #[inline(always)]
    pub(crate) fn address(self) -> Address {
        Address::load(self.0, Self::ADDRESS)
    }

    #[inline(always)]
    pub(crate) fn source(self) -> &'a Row<2> {
        &self.0.as_chunks().0[Self::SOURCE / 2]
    }

    #[inline(always)]
    pub fn family(self) -> Family {
        if Self::IS_V6.of(self.0[Self::STATE].get()) == 0 { Family::V4 } else { Family::V6 }
    }

    #[inline(always)]
    pub(crate) fn service(self) -> Listener {
        let address = Address::load(self.0, Self::SERVICE_ADDRESS);
        Listener::unpack(address, LOW.of(self.0[Self::SERVICE].get()))
    }

    #[inline(always)]
    pub(crate) fn port(self) -> u16 {
        Self::PORT.of(self.0[Self::STATE].get()) as u16
    }

    #[inline(always)]
    pub(crate) fn mode(self) -> Mode {
        Mode::from_number(Self::MODE.of(self.0[Self::STATE].get()) as u8)
    }

    #[inline(always)]
    pub fn keeps(self) -> Keeps {
        match Self::KEEPS.of(self.0[Self::STATE].get()) {
            0 => Keeps::All,
            1 => Keeps::Connections,
            _ => Keeps::Nothing,
        }
    }

    #[inline(always)]
    pub fn idle_timeout(self) -> u32 {
        Self::IDLE_TIMEOUT.of(self.0[Self::STATE].get()) as u32
    }

    /// Where NAT's search for a source port starts next.
    #[inline(always)]
    pub(crate) fn port_cursor(self) -> &'a AtomicU64 {
        &self.0[Self::PORT_CURSOR]
    }

    /// The second in which NAT found no source port, if no flow has closed since.
    #[inline(always)]
    pub(crate) fn exhausted(self) -> &'a AtomicU64 {
        &self.0[Self::EXHAUSTED]
    }
}

/// Whether UDP flows and unfinished handshakes may stay with this backend.
#[inline(always)]
pub(crate) fn is_alive(tables: &impl Tables, id: Id) -> bool {
    Backend::get(tables, id).is_some_and(|backend| backend.keeps() == Keeps::All)
}
