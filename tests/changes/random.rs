//! The random run, just long enough for every kind of event to happen in each mode.

use crate::MAGLEV;
use maglev_testkit::random::{Mode, Options, run};
use std::time::Duration;

fn nothing_breaks(mode: Mode) {
    let (duration, without) = (Duration::from_secs(10), Vec::new());
    let report = run(&Options { maglev: MAGLEV.into(), mode, seed: 1, duration, without });
    assert!(report.passed(), "{report}");
}

macro_rules! runs {
    ($($name:ident: $mode:ident),*) => {$(
        #[test]
        #[ignore = "needs root"]
        fn $name() {
            nothing_breaks(Mode::$mode);
        }
    )*};
}

runs!(proxy: Proxy, nat: Nat, l2: L2, ipip: Ipip, gre: Gre, gue: Gue, second_chance: SecondChance);
