//! The arguments that `lookup` and `compare` share.

use crate::compare::Family;
use anyhow::{Context, ensure};

/// A backend as `NAME[=WEIGHT]`.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub weight: u32,
}

impl std::str::FromStr for Member {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, weight) = text.rsplit_once('=').unwrap_or((text, "1"));
        ensure!(!name.contains(char::is_control), "a name cannot hold tabs or line breaks");
        let hint =
            || format!("the weight after the last `=` must be a whole number up to {}", u32::MAX);
        Ok(Self { name: name.into(), weight: weight.parse().with_context(hint)? })
    }
}

/// Says so when a setting was given that none of these algorithms has.
pub fn warn_of_idle_settings(families: &[Family], as_table: bool, slots: bool, points: bool) {
    for (flag, idle) in [
        ("--table-size", slots && !families.iter().any(|family| family.has_slots(as_table))),
        ("--points", points && !families.iter().any(|family| family.has_points())),
    ] {
        if idle {
            let names: Vec<_> = families.iter().map(Family::to_string).collect();
            eprintln!("warning: {flag} has no effect on {}", names.join(", "));
        }
    }
}
