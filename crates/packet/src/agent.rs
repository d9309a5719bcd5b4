//! One frame through the agent on a backend: it unwraps tunnels and gives second chances.

use crate::verdict::Verdict;
use crate::wire::header::{Header, ethernet, gre, gue, gue_chain, ipv4, ipv6, tcp, udp};
use crate::wire::parse::{Packet, PacketKind};
use crate::wire::{Address, Family, Frame, Macs, Protocol, Tuple, rewrite};

/// The agent's lists of networks, which share one prefix tree.
#[derive(Clone, Copy, Debug)]
pub enum List {
    /// Where tunnel packets may come from, and be passed on to.
    Allowed = 0,
    /// The addresses for which packets are unwrapped.
    Services = 1,
}

impl List {
    /// A key of the prefix tree: the list's number in 32 bits, then the address.
    #[inline(always)]
    pub fn key(self, address: Address) -> [u32; 5] {
        let Address { high, low } = address;
        [self as u32, (high >> 32) as u32, high as u32, (low >> 32) as u32, low as u32]
            .map(u32::to_be)
    }
}

/// What the agent asks of the backend that it runs on.
pub trait Host<F: Frame> {
    fn lists(&self, list: List, address: Address) -> bool;

    /// What the sockets here make of this TCP flow. `ack` gives the offsets of the IP and TCP
    /// headers of a packet that may complete a SYN cookie.
    fn claim(&self, frame: &mut F, tuple: &Tuple, ack: Option<(usize, usize)>) -> Claim;

    /// Notes that a chain named a backend outside the allowed networks.
    fn refuse(&self, _next: Address) {}
}

/// A backend's claim on a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    None,
    /// A socket in TIME_WAIT, as Linux also shows one that was closed and awaits the client's FIN.
    /// The client may have used the port again since, with another backend.
    Closed,
    Open,
}

/// Working memory for one packet, which eBPF keeps off its small stack. All zeros is a valid value.
pub struct Scratch {
    outer: Packet,
    packet: Packet,
}

impl Scratch {
    pub const EMPTY: Self = Self { outer: Packet::EMPTY, packet: Packet::EMPTY };
}

/// A tunnel's headers.
struct Wrapper<'a> {
    outer: &'a Packet,
    /// The offset of the inner packet.
    end: usize,
}

/// The fields at the start of a chain. See [`gue_chain`].
struct ChainHead {
    /// Their offset.
    at: usize,
    count: u8,
    tried: u8,
    fallback: u8,
    doubtful: u8,
}

/// Decides what becomes of a frame that arrives at a backend. [`Verdict::Forward`] means that the
/// host must route it: its outer destination is now another backend.
#[inline(always)]
pub fn receive<F: Frame>(frame: &mut F, host: &impl Host<F>, scratch: &mut Scratch) -> Verdict {
    let Scratch { outer, packet } = scratch;
    if !outer.read_ip(frame, ethernet::LEN) || outer.kind != PacketKind::Whole {
        return Verdict::Pass;
    }
    let Some(wrapper) = Wrapper::parse(frame, outer, packet) else { return Verdict::Pass };
    if !host.lists(List::Allowed, outer.tuple.source)
        || !host.lists(List::Services, packet.tuple.destination)
    {
        return Verdict::Pass;
    }
    let (inner, class) = (packet.family, packet.class);
    let Some(class) = with_outer_mark(class, outer.class) else { return Verdict::FAILED };
    if wrapper.chain(frame).is_some() {
        let claim = wrapper.claim(frame, host, packet);
        if claim != Claim::Open && wrapper.pass_on(frame, host, packet, claim).is_some() {
            return Verdict::Forward;
        }
    }
    wrapper.unwrap(frame, inner, class).map_or(Verdict::FAILED, |()| Verdict::Pass)
}

impl<'a> Wrapper<'a> {
    /// Reads what follows the `outer` IP header, up to the end of the inner one.
    #[inline(always)]
    fn parse(frame: &mut impl Frame, outer: &'a Packet, packet: &mut Packet) -> Option<Self> {
        frame.pull(outer.transport as usize + udp::LEN);
        let at = outer.transport as usize;
        let (inner, len) = match outer.tuple.protocol {
            gre::PROTOCOL => {
                let header = frame.bytes::<{ gre::LEN }>(at)?;
                let plain = header.get(gre::FLAGS_AND_VERSION) == 0;
                (
                    Family::with(Family::ether_type, header.get(gre::TYPE)).filter(|_| plain)?,
                    gre::LEN,
                )
            }
            protocol if protocol == Protocol::Udp as u8 => {
                if frame.bytes::<{ udp::LEN }>(at)?.get(udp::PORTS) as u16 != gue::PORT {
                    return None;
                }
                frame.pull(at + gue::LEN);
                let header = frame.bytes::<{ gue::LEN }>(at)?;
                let words = usize::from(header.get(gue::EXTRA_WORDS));
                let plain = words < 32 && header.get(gue::FLAGS) == 0;
                let inner = Family::with(Family::as_payload, header.get(gue::PROTOCOL));
                (inner.filter(|_| plain)?, gue::LEN + words * 4)
            }
            protocol => (Family::with(Family::as_payload, protocol)?, 0),
        };
        let end = at + len;
        (packet.read_ip(frame, end) && packet.family == inner).then_some(Self { outer, end })
    }

    /// The packet's chain, if it has a valid one with somewhere left to go.
    #[inline(always)]
    fn chain(&self, frame: &mut impl Frame) -> Option<ChainHead> {
        let at = Some(self.outer.transport as usize + gue::LEN).filter(|&at| at < self.end)?;
        let head = frame.bytes::<{ gue_chain::HEAD_LEN }>(at)?;
        let (count, tried) = (head.get(gue_chain::COUNT), head.get(gue_chain::TRIED));
        let (fallback, doubtful) = (head.get(gue_chain::FALLBACK), head.get(gue_chain::DOUBTFUL));
        let is_valid = fallback <= count
            && usize::from(count) <= gue_chain::MAX_COUNT
            && at + gue_chain::len(count.into(), self.outer.family) <= self.end;
        (is_valid && (tried < count || fallback != 0)).then_some(ChainHead {
            at,
            count,
            tried,
            fallback,
            doubtful,
        })
    }

    /// Readdresses the frame to the next backend of its chain, if the flow is not here.
    ///
    /// Each step uses up an address, so a chain ends. A flow that nobody has open then goes back,
    /// once, to a backend that has it closed; failing that, the last backend's stack resets it.
    #[inline(never)]
    fn pass_on<F: Frame>(
        &self,
        frame: &mut F,
        host: &impl Host<F>,
        packet: &Packet,
        claim: Claim,
    ) -> Option<()> {
        let (family, here) = (self.outer.family, self.outer.tuple.destination);
        let ChainHead { at, count, tried, fallback, doubtful } = self.chain(frame)?;
        // A closed socket is probably waiting for this FIN, so skip the hosts that may be dead.
        let is_awaited = packet.has(tcp::FIN) && (claim == Claim::Closed || fallback != 0);
        let goes_on = tried < count.saturating_sub(if is_awaited { doubtful } else { 0 });
        let (index, tried, fallback) = match (claim, goes_on) {
            (Claim::Open, _) | (Claim::Closed, false) => return None,
            (Claim::Closed, true) => (tried, tried + 1, tried + 1),
            (Claim::None, true) => (tried, tried + 1, fallback),
            (Claim::None, false) => (fallback.checked_sub(1)?, count, 0),
        };
        let place = at + gue_chain::len(index.into(), family);
        let next = rewrite::get_address(frame, place, family)?;
        if !host.lists(List::Allowed, next) {
            host.refuse(next);
            return None;
        }
        rewrite::put_address(frame, place, family, here)?;
        let head = frame.bytes::<{ gue_chain::HEAD_LEN }>(at)?;
        head.set(gue_chain::TRIED, tried);
        head.set(gue_chain::FALLBACK, fallback);
        frame.bytes::<{ udp::LEN }>(self.outer.transport as usize)?.set(udp::CHECKSUM, 0);
        rewrite::addresses(frame, ethernet::LEN, family, here, next)?;
        Some(())
    }

    #[inline(never)]
    fn claim<F: Frame>(&self, frame: &mut F, host: &impl Host<F>, packet: &mut Packet) -> Claim {
        if !packet.read(frame, self.end)
            || !packet.tuple.is_tcp()
            || packet.is_syn()
            || packet.kind == PacketKind::LaterFragment
        {
            return Claim::Open;
        }
        let is_ack = packet.tcp_flags & (tcp::ACK | tcp::RST | tcp::SYN) == tcp::ACK;
        host.claim(frame, &packet.tuple, is_ack.then_some((self.end, packet.transport as usize)))
    }

    /// Leaves the inner packet, with `class` as its DSCP and ECN.
    #[inline(always)]
    fn unwrap(&self, frame: &mut impl Frame, inner: Family, class: u8) -> Option<()> {
        let macs = Macs::read(frame)?;
        let change = (inner != self.outer.family).then_some(inner);
        frame.shrink(self.end - ethernet::LEN, change)?;
        macs.address(frame, inner)?;
        if self.outer.class & ECN == NOT_CAPABLE {
            return Some(());
        }
        if inner == Family::V4 {
            let header = frame.bytes::<{ ipv4::LEN }>(ethernet::LEN)?;
            rewrite::set_ipv4(
                header,
                ipv4::START,
                header.get(ipv4::START) & !0xff | u16::from(class),
            );
        } else {
            let header = frame.bytes::<{ ipv6::LEN }>(ethernet::LEN)?;
            header
                .set(ipv6::START, header.get(ipv6::START) & !(0xff << 20) | u32::from(class) << 20);
        }
        Some(())
    }
}

/// The ECN field, and its values (RFC 3168 5).
const ECN: u8 = 0b11;
const NOT_CAPABLE: u8 = 0b00;
const CAPABLE_1: u8 = 0b01;
const CAPABLE_0: u8 = 0b10;
const CONGESTED: u8 = 0b11;

/// The inner packet's DSCP and ECN as it leaves the tunnel (RFC 6040 4.2). A packet that cannot
/// carry a mark of congestion is dropped in place of that.
#[inline(always)]
fn with_outer_mark(inner: u8, outer: u8) -> Option<u8> {
    match (inner & ECN, outer & ECN) {
        (NOT_CAPABLE, CONGESTED) => None,
        (_, mark @ CONGESTED) | (CAPABLE_0, mark @ CAPABLE_1) => Some(inner & !ECN | mark),
        _ => Some(inner),
    }
}
