//! What the agent makes of a tunnel's packet, natively.

use maglev_packet::{
    Verdict,
    agent::{self, Scratch},
    wire::{Address, Buffer, Tuple},
};
use maglev_testkit::{lab::Family, packets::Ip};

struct Anyone;

impl agent::Host<Buffer<'_>> for Anyone {
    fn lists(&self, _: agent::List, _: Address) -> bool {
        true
    }

    fn claim(&self, _: &mut Buffer, _: &Tuple, _: Option<(usize, usize)>) -> agent::Claim {
        agent::Claim::Open
    }
}

#[test]
fn congestion_marks_leave_the_tunnel_as_rfc_6040_says() {
    // Section 4.2, figure 4: by the inner field, then by the outer one. `None` is a drop.
    const OUTCOMES: [[Option<u8>; 4]; 4] = [
        [Some(0), Some(0), Some(0), None],
        [Some(1), Some(1), Some(1), Some(3)],
        [Some(2), Some(1), Some(2), Some(3)],
        [Some(3); 4],
    ];
    const DSCP: u8 = 0xb8;
    for (family, number) in Family::BOTH.into_iter().zip([4, 41]) {
        let datagram = Ip::udp((family.client(), 1).into(), family.service(), b"x");
        let marked = |ecn| Ip { class: DSCP | ecn, ..datagram.clone() };
        for (inner, outer) in (0..4).flat_map(|inner| (0..4).map(move |outer| (inner, outer))) {
            let (from, to) = (family.balancer(0), family.backend(0).ip());
            let wrapped = Ip { class: outer, ..Ip::new(from, to, number, marked(inner).bytes()) };
            let mut memory = wrapped.frame([2; 6], [4; 6], 0);
            let mut frame = Buffer::new(&mut memory, 0);
            let verdict = agent::receive(&mut frame, &Anyone, &mut { Scratch::EMPTY });
            let expected = OUTCOMES[usize::from(inner)][usize::from(outer)];
            assert_eq!(
                (verdict == Verdict::Pass).then(|| frame.as_bytes().to_vec()),
                expected.map(|ecn| marked(ecn).frame([2; 6], [4; 6], 0)),
                "{inner} in {outer}"
            );
        }
    }
}
