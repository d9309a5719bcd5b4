//! The life cycle against a simulated clock and simulated data planes.

use super::{LifecycleAction::*, LifecycleEvent::*, RunState::*, *};
use proptest::{prelude::*, test_runner::RngSeed};

const SECOND: Duration = Duration::from_secs(1);

fn stop(withdraw_delay: u32, shutdown_timeout: u32) -> LifecycleEvent<u32> {
    Stop { withdraw_delay: withdraw_delay * SECOND, shutdown_timeout: shutdown_timeout * SECOND }
}

/// A daemon that keeps to the calling contract. Its replies are numbers.
struct Sim {
    lifecycle: Lifecycle<u32>,
    start: Instant,
    elapsed: Duration,
    planes_refuse: bool,
    has_flows: bool,
    /// Every action, with its time.
    log: Vec<(Duration, LifecycleAction<u32>)>,
}

impl Sim {
    fn new(is_ready: bool) -> Self {
        let start = Instant::now();
        Self {
            lifecycle: Lifecycle::new(is_ready, start),
            start,
            elapsed: Duration::ZERO,
            planes_refuse: false,
            has_flows: true,
            log: Vec::new(),
        }
    }

    fn state(&self) -> RunState {
        self.lifecycle.state()
    }

    fn tell(&mut self, event: LifecycleEvent<u32>) {
        for action in self.lifecycle.handle(event, self.start + self.elapsed) {
            self.log.push((self.elapsed, action.clone()));
            match action {
                OfferSnapshot if self.planes_refuse => self.tell(SnapshotRefused),
                OfferSnapshot => self.tell(SnapshotAccepted),
                CheckIdle if !self.has_flows => self.tell(PlanesIdle),
                _ => {}
            }
        }
    }

    /// Lets `time` pass, or less if the daemon ends. It wakes only at the deadlines.
    fn wait(&mut self, time: Duration) {
        let end = self.elapsed + time;
        loop {
            self.tell(Tick);
            if self.state() == Ended || self.elapsed == end {
                return;
            }
            let deadline = self.lifecycle.next_deadline() - self.start;
            assert!(deadline > self.elapsed, "the daemon would spin");
            self.elapsed = deadline.min(end);
        }
    }

    fn times_of(&self, action: &LifecycleAction<u32>) -> Vec<Duration> {
        self.log.iter().filter(|(_, done)| done == action).map(|&(time, _)| time).collect()
    }
}

#[test]
fn it_is_not_ready_while_a_data_plane_refuses_the_snapshot() {
    let mut sim = Sim::new(false);
    sim.planes_refuse = true;
    sim.tell(SnapshotRefused);
    sim.wait(2 * SECOND);
    sim.tell(Prepared);
    assert_eq!(sim.state(), Starting);
    sim.planes_refuse = false;
    sim.wait(9 * SECOND);
    assert_eq!(sim.times_of(&OfferSnapshot), [SECOND, 2 * SECOND, 3 * SECOND]);
    sim.tell(Prepared);
    sim.tell(Prepared);
    assert_eq!((sim.state(), sim.times_of(&ReportReady)), (Serving, vec![11 * SECOND]));
}

#[test]
fn after_an_upgrade_it_is_ready_at_once_and_offers_the_snapshot_again() {
    let mut sim = Sim::new(true);
    sim.tell(PlanesResumed);
    sim.wait(3 * SECOND);
    assert_eq!((sim.state(), sim.times_of(&OfferSnapshot)), (Serving, vec![Duration::ZERO]));
}

#[test]
fn a_reply_waits_until_the_change_has_settled_or_its_time_is_up() {
    let mut sim = Sim::new(true);
    sim.tell(ChangeApplied(1));
    sim.wait(4 * SECOND);
    sim.tell(ChangeApplied(2));
    sim.wait(3 * SECOND);
    sim.tell(Settled);
    assert_eq!([1, 2].map(|n| sim.times_of(&SendReply(n))), [[REPLY_TIMEOUT], [7 * SECOND]]);
}

#[test]
fn a_shutdown_withdraws_then_drains_and_ends_with_the_last_flow() {
    let mut sim = Sim::new(true);
    sim.tell(stop(3, 30));
    sim.wait(10 * SECOND);
    assert_eq!(sim.times_of(&BeginShutdown), [Duration::ZERO]);
    assert_eq!(sim.times_of(&StopPlanes(30 * SECOND)), [3 * SECOND]);
    assert_eq!(sim.times_of(&CheckHost), [Duration::ZERO, SECOND, 2 * SECOND]);
    assert_eq!(sim.state(), Draining);
    sim.has_flows = false;
    sim.wait(SECOND);
    assert_eq!((sim.state(), sim.elapsed), (Ended, 10 * SECOND));
}

#[test]
fn flows_that_never_end_get_the_whole_timeout_after_the_withdrawal() {
    let mut sim = Sim::new(true);
    sim.tell(stop(3, 30));
    sim.wait(99 * SECOND);
    assert_eq!((sim.state(), sim.elapsed), (Ended, 33 * SECOND));
}

#[test]
fn a_second_stop_ends_it_at_once_with_the_data_planes_stopped() {
    for waited in [1, 5] {
        let mut sim = Sim::new(true);
        sim.tell(stop(3, 30));
        sim.wait(waited * SECOND);
        sim.tell(stop(3, 30));
        assert_eq!(sim.state(), Ended);
        assert_eq!(sim.times_of(&StopPlanes(30 * SECOND)), [waited.min(3) * SECOND]);
    }
}

#[test]
fn a_handover_sends_the_waiting_replies_and_leaves_routes_and_data_planes_alone() {
    let mut sim = Sim::new(true);
    sim.tell(ChangeApplied(1));
    sim.tell(HandedOver);
    sim.tell(stop(0, 0));
    sim.wait(SECOND);
    assert_eq!((sim.state(), sim.log), (Ended, vec![(Duration::ZERO, SendReply(1))]));
}

/// An event, the time that passes after it, and whether the data planes refuse snapshots meanwhile.
fn step() -> impl Strategy<Value = (LifecycleEvent<u32>, Duration, bool)> {
    let events = vec![Prepared, SnapshotAccepted, SnapshotRefused, PlanesResumed, Settled];
    let event = prop_oneof![
        20 => prop::sample::select(events),
        10 => Just(ChangeApplied(0)),
        3 => Just(PlanesIdle),
        2 => (0..4_u32, 0..9_u32).prop_map(|(delay, timeout)| stop(delay, timeout)),
        1 => Just(HandedOver),
    ];
    let time = prop_oneof![Just(0), 0..3000_u64].prop_map(Duration::from_millis);
    (event, time, any::<bool>())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_order_of_events_keeps_the_contract(
        is_ready: bool,
        steps in prop::collection::vec(step(), 0..40),
    ) {
        let (mut sim, mut applied_at, mut is_handed_over) = (Sim::new(is_ready), Vec::new(), false);
        // The last step ends every run that is still going.
        for (mut event, time, planes_refuse) in steps.into_iter().chain([(stop(3, 8), 11 * SECOND, true)]) {
            let before = sim.state();
            match &mut event {
                ChangeApplied(number) => {
                    *number = applied_at.len() as u32;
                    applied_at.push(sim.elapsed);
                }
                HandedOver => is_handed_over = true,
                _ => {}
            }
            sim.planes_refuse = planes_refuse;
            sim.tell(event);
            sim.wait(time);
            prop_assert!(sim.state() >= before, "the state went back");
        }
        prop_assert_eq!(sim.state(), Ended);

        let (mut replies, mut milestones, mut are_planes_stopped) = (0, Vec::new(), false);
        for (time, action) in sim.log {
            match action {
                SendReply(number) => {
                    prop_assert_eq!(number, replies, "replies go once each, in order");
                    prop_assert!(time <= applied_at[number as usize] + REPLY_TIMEOUT);
                    replies += 1;
                }
                OfferSnapshot | CheckHost => prop_assert!(!are_planes_stopped),
                CheckIdle => prop_assert!(are_planes_stopped),
                ReportReady => milestones.push("ready"),
                BeginShutdown => milestones.push("withdraw"),
                StopPlanes(_) => {
                    are_planes_stopped = true;
                    milestones.push("stop");
                }
            }
        }
        prop_assert_eq!(replies as usize, applied_at.len());
        let ending = milestones.strip_prefix(&["ready"]).filter(|_| !is_ready).unwrap_or(&milestones);
        let whole = ["withdraw", "stop"];
        prop_assert!(ending == whole || is_handed_over && whole.starts_with(ending), "{milestones:?}");
    }
}
