//! A frame at XDP.

use aya_ebpf::bindings::{xdp_action, xdp_md};
use aya_ebpf::helpers::{bpf_redirect, bpf_xdp_get_buff_len};
use maglev_packet::{Family, Frame, Room, Verdict};

use crate::{field, helper};

pub struct Xdp {
    context: *mut xdp_md,
    leaves_by: u32,
}

impl Xdp {
    #[inline(always)]
    pub fn new(context: &aya_ebpf::programs::XdpContext) -> Self {
        Self { context: context.ctx, leaves_by: 0 }
    }

    /// The program's return value.
    #[inline(always)]
    pub fn act(self, verdict: Verdict) -> u32 {
        match verdict {
            Verdict::Forward if self.leaves_by != self.interface() => {
                // SAFETY: the helper takes only numbers.
                unsafe { bpf_redirect(self.leaves_by, 0) as u32 }
            }
            Verdict::Forward | Verdict::Reply => xdp_action::XDP_TX,
            Verdict::Pass => xdp_action::XDP_PASS,
            Verdict::Drop(_) => xdp_action::XDP_DROP,
        }
    }

    /// The whole length, with any further buffers of a jumbo frame.
    #[inline(always)]
    fn len(&self) -> usize {
        // SAFETY: the context is valid.
        unsafe { bpf_xdp_get_buff_len(self.context) as usize }
    }

    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        (field!(self.context, data) as usize, field!(self.context, data_end) as usize)
    }
}

impl Frame for Xdp {
    #[inline(always)]
    fn bytes<const N: usize>(&mut self, at: usize) -> Option<&mut [u8; N]> {
        let (data, end) = self.bounds();
        // SAFETY: only methods that borrow the frame mutably can move its bounds.
        unsafe { crate::window(data, end, at) }
    }

    #[inline(always)]
    fn holds(&self, len: usize) -> bool {
        let (data, end) = self.bounds();
        len <= end - data || len <= self.len()
    }

    #[inline(always)]
    fn grow(&mut self, by: usize, _: Room) -> Option<()> {
        helper!(bpf_xdp_adjust_head(self.context, -(by as i32)))
    }

    #[inline(always)]
    fn shrink(&mut self, by: usize, _: Option<Family>) -> Option<()> {
        helper!(bpf_xdp_adjust_head(self.context, by as i32))
    }

    #[inline(always)]
    fn truncate(&mut self, len: usize) -> Option<()> {
        let change = len as i32 - self.len() as i32;
        helper!(bpf_xdp_adjust_tail(self.context, change))
    }

    #[inline(always)]
    fn interface(&self) -> u32 {
        field!(self.context, ingress_ifindex)
    }

    #[inline(always)]
    fn mtu(&self) -> u16 {
        crate::mtu(self.context.cast())
    }

    #[inline(always)]
    fn leave_by(&mut self, interface: u32) {
        self.leaves_by = interface;
    }
}
