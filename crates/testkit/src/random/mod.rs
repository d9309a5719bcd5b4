//! The random run: checked flows cross a bad link, while random events hit the balancer.
//!
//! No backend ever stops serving, so no flow may break. The seed decides the events and their
//! order. It cannot decide their timing against the traffic, so a failure may need several runs.

mod clients;
mod events;
mod journal;

use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use strum::{Display, EnumString, VariantArray};

use crate::LinkFaults;
use crate::rig::Rig;
use clients::Clients;
pub use events::Event;
use events::Operator;
use journal::Journal;
pub use journal::Report;

/// A second-chance slot remembers six earlier owners, so with this many it forgets none.
const BACKENDS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    Proxy,
    Nat,
    L2,
    Ipip,
    Gre,
    Gue,
    /// `gue` with `second_chance = true`.
    SecondChance,
}

impl Mode {
    pub const ALL: &[Self] = Self::VARIANTS;

    fn is_direct_return(self) -> bool {
        !matches!(self, Self::Proxy | Self::Nat)
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    pub maglev: PathBuf,
    pub mode: Mode,
    pub seed: u64,
    /// The run goes on beyond this until every kind of event has happened once.
    pub duration: Duration,
    /// Events to leave out, when looking for the cause of a failure.
    pub without: Vec<Event>,
}

/// Runs in namespaces of its own, which needs root. It ends early at the first failure.
pub fn run(options: &Options) -> Report {
    let Options { maglev, mode, seed, duration, without } = options;
    let mut rig = Rig::new(BACKENDS);
    let delay = Duration::from_millis(5)..Duration::from_millis(40);
    rig.relay_client_link(&LinkFaults { delay, loss: 0.01, seed: *seed });
    match mode {
        Mode::Proxy => rig.hold_service_address(),
        Mode::Nat | Mode::L2 => {}
        Mode::Ipip | Mode::Gre | Mode::Gue | Mode::SecondChance => rig.start_agents(maglev),
    }
    let (mut rng, journal) = (Rng::with_seed(*seed), Journal::new());
    let client = rig.lab.client.clone();
    let mut operator = Operator::start(rig, maglev, *mode, rng.fork(), journal.clone());
    let clients = Clients::start(&client, *mode, rng.fork(), journal.clone());

    let mut round = Event::round(*mode);
    round.retain(|event| !without.contains(event));
    let start = Instant::now();
    'run: for rounds_done in 0.. {
        rng.shuffle(&mut round);
        for &event in &round {
            sleep(Duration::from_millis(rng.choice([0, 0, 20, 100, 400]).expect("not empty")));
            clients.wait_while_any_is_stalled();
            if journal.has_failed() || rounds_done > 0 && start.elapsed() >= *duration {
                break 'run;
            }
            operator.cause(event);
        }
        if round.is_empty() {
            sleep(*duration);
            break;
        }
    }
    clients.finish();
    journal.report(options, &operator.log())
}
