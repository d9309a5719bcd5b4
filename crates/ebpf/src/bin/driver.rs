//! The packet benchmark's driver. It writes the frame of a random flow, then jumps to the program
//! under test, so that one test run covers many flows.
#![no_std]
#![no_main]

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_TX};
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::{Array, ProgramArray};
use aya_ebpf::programs::XdpContext;
use maglev_ebpf::Xdp;
use maglev_packet::Value;
use maglev_packet::wire::{Frame, Room};

#[path = "../../../../bench/src/packet/script.rs"]
mod script;
use script::{LIST_LEN, Script};

#[map]
static SCRIPT: Array<Script> = Array::with_max_entries(1, 0);

/// Additions for flows that no formula gives, such as NAT's replies.
#[map]
static LIST: Array<[u32; 3]> = Array::with_max_entries(LIST_LEN, 0);

#[map]
static TARGET: ProgramArray = ProgramArray::with_max_entries(1, 0);

// A jump needs both programs to agree on whether they handle jumbo frames.
#[xdp]
pub fn driver(context: XdpContext) -> u32 {
    drive(&context)
}

#[xdp(frags)]
pub fn driver_frags(context: XdpContext) -> u32 {
    drive(&context)
}

/// The least that a program can do to send a frame on. Its time is subtracted from the others'.
#[xdp]
pub fn swap(context: XdpContext) -> u32 {
    let mut frame = Xdp::new(&context);
    let Some(macs) = frame.bytes::<12>(0) else { return XDP_ABORTED };
    let (destination, source) = macs.split_at_mut(6);
    let exchange = |a: &mut [u8], b: &mut [u8]| {
        let (high, low) = (u32::read(a)?, u16::read(&a[4..])?);
        u32::read(b)?.write(a).and(u16::read(&b[4..])?.write(&mut a[4..]))?;
        high.write(b).and(low.write(&mut b[4..]))
    };
    exchange(destination, source);
    XDP_TX
}

#[inline(always)]
fn drive(context: &XdpContext) -> u32 {
    if write(context).is_some() {
        // SAFETY: nothing here needs dropping.
        unsafe { TARGET.tail_call(context, 0) };
    }
    XDP_ABORTED
}

#[inline(always)]
fn write(context: &XdpContext) -> Option<()> {
    // SAFETY: the benchmark runs on one core, so nothing else uses the script.
    let script = unsafe { &mut *SCRIPT.get_ptr_mut(0)? };
    let mut frame = Xdp::new(context);
    // Undo what the last run did to the length.
    frame.grow(
        (script.len as usize).wrapping_sub(context.data_end() - context.data()),
        Room::Plain,
    )?;
    for (n, &word) in script.frame.iter().enumerate() {
        let Some(bytes) = frame.bytes::<8>(n * 8) else { break };
        word.write(bytes)?;
    }

    script.random = script.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    let flow = (((script.random >> 32) * u64::from(script.flows)) >> 32) as u32;
    let [source, destination, ports] = if script.listed == 0 {
        script.additions(flow)?
    } else {
        script.listed += 1;
        *LIST.get(script.listed as u32 % LIST_LEN)?
    };
    let mut add = |at: u32, amount: u32| {
        let field = frame.bytes::<4>(at as usize)?;
        u32::read(field)?.wrapping_add(amount).write(field)
    };
    add(script.client_at, source)?;
    add(script.service_at, destination)?;
    add(script.ports_at, ports)
}
