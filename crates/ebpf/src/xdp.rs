//! A frame at XDP.

use aya_ebpf::bindings::{xdp_action, xdp_md};
use maglev_packet::Verdict;
use maglev_packet::wire::{Frame, Room};

use crate::{field, helper};

pub struct Xdp {
    context: *mut xdp_md,
}

impl Xdp {
    #[inline(always)]
    pub fn new(context: &aya_ebpf::programs::XdpContext) -> Self {
        Self { context: context.ctx }
    }

    /// The program's return value.
    #[inline(always)]
    pub fn act(self, verdict: Verdict) -> u32 {
        match verdict {
            Verdict::Forward | Verdict::Reply => xdp_action::XDP_TX,
            Verdict::Pass => xdp_action::XDP_PASS,
            Verdict::Drop(_) => xdp_action::XDP_DROP,
        }
    }

    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        (field!(self.context, data) as usize, field!(self.context, data_end) as usize)
    }
}

impl Frame for Xdp {
    const IS_XDP: bool = true;

    #[inline(always)]
    fn bytes<const N: usize>(&mut self, at: usize) -> Option<&mut [u8; N]> {
        let (data, end) = self.bounds();
        // SAFETY: only methods that borrow the frame mutably can move its bounds.
        unsafe { crate::window(data, end, at) }
    }

    /// A jumbo frame in several buffers looks cut short, so it goes to TC. Not every driver can
    /// send one from XDP.
    #[inline(always)]
    fn holds(&self, len: usize) -> bool {
        let (data, end) = self.bounds();
        len <= end - data
    }

    #[inline(always)]
    fn grow(&mut self, by: usize, _: Room) -> Option<()> {
        helper!(bpf_xdp_adjust_head(self.context, -(by as i32)))
    }

    #[inline(always)]
    fn interface(&self) -> u32 {
        field!(self.context, ingress_ifindex)
    }
}
