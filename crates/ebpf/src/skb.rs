//! A frame at TC, where it may be a batch of segments with its checksum still to be made.

use aya_ebpf::bindings::{
    __sk_buff, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
    BPF_F_ADJ_ROOM_ENCAP_L4_GRE, BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO,
    BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, TC_ACT_SHOT, TC_ACT_UNSPEC,
    bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
};
use aya_ebpf::helpers::{bpf_csum_update, bpf_redirect};
use maglev_packet::Verdict;
use maglev_packet::wire::{BackendMode, ChecksumChange, Family, Frame, Room};

use crate::{field, helper};

const VLAN_ETHER_TYPE: u16 = 0x8100;

pub struct Skb {
    context: *mut __sk_buff,
    leaves_by: u32,
}

impl Skb {
    #[inline(always)]
    pub fn new(context: &aya_ebpf::programs::TcContext) -> Self {
        Self { context: context.skb.skb, leaves_by: 0 }
    }

    #[inline(always)]
    pub fn context(&self) -> *mut __sk_buff {
        self.context
    }

    /// A card filters these out, but a veth or a tap delivers whatever a bridge floods.
    #[inline(always)]
    pub fn is_for_another_host(&self) -> bool {
        const PACKET_OTHERHOST: u32 = 3;
        field!(self.context, pkt_type) == PACKET_OTHERHOST
    }

    /// Whether the verdict to forward names the interface that the frame is on.
    #[inline(always)]
    pub fn stays(&self) -> bool {
        self.leaves_by == self.interface()
    }

    /// The program's return value.
    #[inline(always)]
    pub fn act(self, verdict: Verdict) -> i32 {
        let interface = match verdict {
            // Later filters still run.
            Verdict::Pass => return TC_ACT_UNSPEC,
            Verdict::Drop(_) => return TC_ACT_SHOT,
            Verdict::Forward => self.leaves_by,
            Verdict::Reply => self.interface(),
        };
        // SAFETY: the helper takes only numbers.
        unsafe { bpf_redirect(interface, 0) as i32 }
    }

    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        (field!(self.context, data) as usize, field!(self.context, data_end) as usize)
    }

    #[inline(always)]
    fn len(&self) -> usize {
        field!(self.context, len) as usize
    }

    /// Segments keep their size. If they no longer fit, the sender is told to send smaller ones.
    #[inline(always)]
    fn adjust(&mut self, by: i32, flags: u32) -> Option<()> {
        let flags = u64::from(flags | BPF_F_ADJ_ROOM_FIXED_GSO);
        helper!(bpf_skb_adjust_room(self.context, by, BPF_ADJ_ROOM_MAC, flags))
    }

    /// Adds `difference` to a checksum. The kernel knows whether the field is final or a seed.
    #[inline(always)]
    fn add_to_checksum(&mut self, at: usize, difference: u16, flags: u32) -> Option<()> {
        const FOUR_BYTES: u32 = 4;
        let (to, flags) = (u64::from(difference.to_be()), u64::from(flags | FOUR_BYTES));
        helper!(bpf_l4_csum_replace(self.context, at as u32, 0, to, flags))
    }
}

impl Frame for Skb {
    #[inline(always)]
    fn bytes<const N: usize>(&mut self, at: usize) -> Option<&mut [u8; N]> {
        let (data, end) = self.bounds();
        // SAFETY: only methods that borrow the frame mutably can move its bounds.
        unsafe { crate::window(data, end, at) }
    }

    #[inline(always)]
    fn holds(&self, len: usize) -> bool {
        len <= self.len()
    }

    #[inline(always)]
    fn grow(&mut self, by: usize, room: Room) -> Option<()> {
        let Room::Tunnel(mode, family) = room else { return self.adjust(by as i32, 0) };
        let network = match family {
            Family::V4 => BPF_F_ADJ_ROOM_ENCAP_L3_IPV4,
            Family::V6 => BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
        };
        let transport = match mode {
            BackendMode::Gre => BPF_F_ADJ_ROOM_ENCAP_L4_GRE,
            BackendMode::Gue => BPF_F_ADJ_ROOM_ENCAP_L4_UDP,
            _ => 0,
        };
        self.adjust(by as i32, network | transport)
    }

    #[inline(always)]
    fn shrink(&mut self, by: usize, change: Option<Family>) -> Option<()> {
        // Before Linux 6.3 this is the only way to change a frame's family. It also adds or
        // removes the difference between the two IP headers.
        let mut by = by as i32;
        if let Some(family) = change {
            helper!(bpf_skb_change_proto(self.context, family.ether_type().to_be(), 0))?;
            by += if family == Family::V6 { 20 } else { -20 };
        }
        self.adjust(-by, 0)
    }

    #[inline(always)]
    fn truncate(&mut self, len: usize) -> Option<()> {
        helper!(bpf_skb_change_tail(self.context, len as u32, 0))
    }

    #[inline(always)]
    fn interface(&self) -> u32 {
        field!(self.context, ifindex)
    }

    #[inline(always)]
    fn mtu(&self) -> u16 {
        let mut mtu = 0;
        helper!(bpf_check_mtu(self.context.cast(), 0, &raw mut mtu, 0, 0));
        mtu.min(u16::MAX.into()) as u16
    }

    #[inline(always)]
    fn leave_by(&mut self, interface: u32) {
        self.leaves_by = interface;
    }

    #[inline(always)]
    fn pull(&mut self, len: usize) {
        let (data, end) = self.bounds();
        if len > end - data {
            let len = len.min(self.len()) as u32;
            helper!(bpf_skb_pull_data(self.context, len));
        }
    }

    #[inline(always)]
    fn segment_size(&self) -> Option<u16> {
        Some(field!(self.context, gso_size) as u16).filter(|&size| size != 0)
    }

    #[inline(always)]
    fn patch_checksum(&mut self, at: usize, change: &ChecksumChange) -> Option<()> {
        let optional = if change.optional { BPF_F_MARK_MANGLED_0 } else { 0 };
        self.add_to_checksum(at, change.pseudo_header, optional | BPF_F_PSEUDO_HDR)?;
        if change.family == Family::V6 {
            // The kernel keeps a card's sum of the whole frame right for IPv4, whose header
            // checksum hides a change of address. IPv6 has none.
            // SAFETY: the context is valid.
            unsafe { bpf_csum_update(self.context, change.pseudo_header.to_be().into()) };
        }
        self.add_to_checksum(at, change.body, optional)
    }

    /// The kernel has already moved the tag out of the bytes.
    #[inline(always)]
    fn tag(&self) -> u16 {
        if field!(self.context, vlan_present) == 0 {
            0
        } else {
            field!(self.context, vlan_tci) as u16
        }
    }

    #[inline(always)]
    fn set_tag(&mut self, tag: u16) -> Option<()> {
        if tag == self.tag() {
            return Some(());
        }
        helper!(bpf_skb_vlan_pop(self.context))?;
        if tag == 0 {
            return Some(());
        }
        helper!(bpf_skb_vlan_push(self.context, VLAN_ETHER_TYPE.to_be(), tag))
    }
}
