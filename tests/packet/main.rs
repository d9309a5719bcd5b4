//! The packet path: frame by frame, natively and in the kernel, and then with real traffic.

/// Makes tests of a scenario, which takes the place where the forwarding logic runs.
macro_rules! everywhere {
    ($scenario:ident) => {
        mod $scenario {
            use crate::bench::Place;

            #[test]
            fn native() {
                super::$scenario(Place::Native);
            }

            #[test]
            #[ignore = "needs root"]
            fn xdp() {
                super::$scenario(Place::Xdp);
            }

            #[test]
            #[ignore = "needs root"]
            fn tc() {
                super::$scenario(Place::Tc);
            }
        }
    };
}

mod access;
mod agent;
mod bench;
mod counting;
mod differential;
mod direct;
mod endings;
mod fixtures;
mod flow_table;
mod host;
mod nat;
mod nat_moves;
mod nat_sessions;
mod networks;
mod operating;
mod pins;
mod races;
mod site;
mod traffic;
