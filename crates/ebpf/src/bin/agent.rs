//! The agent's program, and the backend's side of [`Host`].
#![no_std]
#![no_main]

use aya_ebpf::bindings::{
    BPF_F_CURRENT_NETNS, BPF_F_NO_PREALLOC, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_sock,
};
use aya_ebpf::helpers::{
    bpf_redirect_neigh, bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_check_syncookie,
};
use aya_ebpf::macros::{btf_map, classifier, map};
use aya_ebpf::maps::Array;
use aya_ebpf::maps::lpm_trie::{Key, LpmTrie};
use aya_ebpf::programs::TcContext;
use maglev_ebpf::{ScratchMap, Skb, with_scratch};
use maglev_packet::Verdict;
use maglev_packet::agent::{self, Claim, Host, List, Scratch};
use maglev_packet::wire::{Address, Family, Frame, Tuple};

#[classifier]
pub fn maglev_agent(context: TcContext) -> i32 {
    let mut frame = Skb::new(&context);
    let receive = |scratch: &mut Scratch| agent::receive(&mut frame, &ThisHost, scratch);
    // SAFETY: zeros are a valid `Scratch`, and this program runs at ingress.
    match unsafe { with_scratch(&MAGLEV_SCRATCH, receive) }.unwrap_or(Verdict::Pass) {
        // SAFETY: without parameters, the helper looks up the route and the neighbour itself.
        Verdict::Forward => unsafe {
            bpf_redirect_neigh(frame.interface(), core::ptr::null_mut(), 0, 0) as i32
        },
        verdict => frame.act(verdict),
    }
}

#[map]
static MAGLEV_LISTS: LpmTrie<[u32; 5], u8> = LpmTrie::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);

/// The latest address to which a packet could not be passed on, for the log.
#[map]
static MAGLEV_REFUSED: Array<[u64; 2]> = Array::with_max_entries(1, 0);

#[btf_map]
static MAGLEV_SCRATCH: ScratchMap<{ size_of::<Scratch>().div_ceil(8) }> = ScratchMap::new();

struct ThisHost;

impl Host<Skb> for ThisHost {
    #[inline(always)]
    fn lists(&self, list: List, address: Address) -> bool {
        let key = list.key(address);
        MAGLEV_LISTS.get(Key::new(8 * size_of_val(&key) as u32, key)).is_some()
    }

    #[inline(always)]
    fn refuse(&self, next: Address) {
        if let Some(place) = MAGLEV_REFUSED.get_ptr_mut(0) {
            // SAFETY: it points into the map. A torn write would only garble a line of the log.
            unsafe { place.write_volatile([next.high, next.low]) };
        }
    }

    #[inline(always)]
    fn claim(&self, frame: &mut Skb, tuple: &Tuple, ack: Option<(usize, usize)>) -> Claim {
        match tuple.source.family() {
            Family::V4 => {
                let [from, to] = [tuple.source, tuple.destination].map(|a| (a.low as u32).to_be());
                claim::<3, 20>(frame, [from, to, ports(tuple)], ack)
            }
            Family::V6 => {
                let [_, a, b, c, d] = List::Allowed.key(tuple.source);
                let [_, e, f, g, h] = List::Allowed.key(tuple.destination);
                claim::<9, 40>(frame, [a, b, c, d, e, f, g, h, ports(tuple)], ack)
            }
        }
    }
}

#[inline(always)]
fn ports(tuple: &Tuple) -> u32 {
    (u32::from(tuple.source_port) << 16 | u32::from(tuple.destination_port)).to_be()
}

/// `key` is a `bpf_sock_tuple`, and `IP` the length of the family's header.
#[inline(always)]
fn claim<const WORDS: usize, const IP: usize>(
    frame: &mut Skb,
    mut key: [u32; WORDS],
    ack: Option<(usize, usize)>,
) -> Claim {
    // SAFETY: the key is as long as stated, and the socket is read only until its release.
    unsafe {
        let (context, len) = (frame.context().cast(), size_of_val(&key) as u32);
        let socket = bpf_skc_lookup_tcp(
            context,
            key.as_mut_ptr().cast(),
            len,
            BPF_F_CURRENT_NETNS as u64,
            0,
        );
        let Some(state) = socket.as_ref().map(|socket| socket.state) else { return Claim::None };
        let claim = match state {
            BPF_TCP_LISTEN => ack
                .and_then(|at| completes_cookie::<IP>(frame, socket, at))
                .map_or(Claim::None, |()| Claim::Open),
            BPF_TCP_TIME_WAIT => Claim::Closed,
            _ => Claim::Open,
        };
        bpf_sk_release(socket.cast());
        claim
    }
}

#[inline(always)]
fn completes_cookie<const IP: usize>(
    frame: &mut Skb,
    listener: *mut bpf_sock,
    (ip_at, tcp_at): (usize, usize),
) -> Option<()> {
    const TCP: usize = 20;
    let ip = frame.bytes::<IP>(ip_at)?.as_mut_ptr();
    let tcp = frame.bytes::<TCP>(tcp_at)?.as_mut_ptr();
    // SAFETY: both headers lie in the frame, and the helper only reads them.
    let result = unsafe {
        bpf_tcp_check_syncookie(listener.cast(), ip.cast(), IP as u32, tcp.cast(), TCP as u32)
    };
    (result == 0).then_some(())
}
