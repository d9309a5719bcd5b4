//! Damaged frames, from a seed: the native build and the kernel must treat each alike.

use crate::{bench::*, fixtures};

/// The fixtures over and over, with some of their headers' bytes changed or their ends cut off.
fn damaged(count: usize) -> impl Iterator<Item = Vec<u8>> {
    let (fixtures, mut random) = (fixtures::all(), fastrand::Rng::with_seed(2027));
    (0..count).map(move |n| {
        let mut frame = fixtures[n % fixtures.len()].frame.clone();
        for _ in 0..random.usize(..4) {
            let at = random.usize(12..frame.len().min(130));
            frame[at] = match random.u8(..4) {
                0 => frame[at] ^ 1 << random.u8(..8),
                1 => random.choice([0, 1, 6, 17, 43, 44, 58, 60, 0xff]).unwrap(),
                2 => frame[at].wrapping_add(1),
                _ => random.u8(..),
            };
        }
        if random.u8(..10) == 0 {
            frame.truncate(random.usize(14..=frame.len()));
        }
        frame
    })
}

#[test]
fn a_damaged_frame_that_goes_to_the_host_is_untouched() {
    let mut bench = Bench::new(Place::Native, 65536, &fixtures::services());
    let mut passed = 0;
    for frame in damaged(10_000) {
        if let Some(Fate::Passed(seen)) = bench.run(&frame) {
            assert_eq!(seen, frame);
            passed += 1;
        }
    }
    assert!((2_000..8_000).contains(&passed), "{passed} went to the host");
}

#[test]
#[ignore = "needs root"]
fn the_kernel_and_the_native_build_agree_on_damaged_frames() {
    const BATCH: usize = 8000;
    let frames: Vec<_> = damaged(2 * BATCH).collect();
    for place in [Place::Xdp, Place::Tc] {
        let mut compared = 0;
        // The clock stands still, so each batch has one allowance of ICMP errors.
        for batch in frames.chunks(BATCH) {
            let mut kernel = Bench::new(place, 65536, &fixtures::services());
            let mut native = Bench::new(Place::Native, 65536, &fixtures::services());
            for frame in batch.iter().filter(|frame| fixtures::suits(place, frame)) {
                let Some(theirs) = kernel.run(frame) else { continue };
                let ours = native.run(frame).unwrap();
                if matches!(&ours, Fate::Sent(sent) if !fixtures::suits(place, sent)) {
                    continue;
                }
                assert!(
                    ours == theirs,
                    "{place:?} on {frame:02x?}:\nnative {ours:02x?}\nkernel {theirs:02x?}"
                );
                compared += 1;
            }
            assert_eq!(native.path.traffic().drops, kernel.path.traffic().drops);
        }
        assert!(compared > 3 * BATCH / 2, "the kernel ran only {compared} frames");
    }
}
