//! The arguments that `lookup` and `compare` share.

use crate::compare::AlgorithmName;
use anyhow::{Context, ensure};

/// A backend as `NAME[=WEIGHT]`.
#[derive(Clone)]
pub struct WeightedBackend {
    pub name: String,
    pub weight: u32,
}

impl std::str::FromStr for WeightedBackend {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, weight) = text.rsplit_once('=').unwrap_or((text, "1"));
        ensure!(!name.contains(char::is_control), "a name cannot hold tabs or line breaks");
        let hint =
            || format!("the weight after the last `=` must be a whole number up to {}", u32::MAX);
        Ok(Self { name: name.into(), weight: weight.parse().with_context(hint)? })
    }
}

/// Warns if a setting was given that none of these algorithms has.
pub fn warn_of_unused_settings(
    families: &[AlgorithmName],
    as_table: bool,
    slots: bool,
    points: bool,
) {
    for (flag, is_unused) in [
        ("--table-size", slots && !families.iter().any(|family| family.has_slots(as_table))),
        ("--points", points && !families.iter().any(|family| family.has_points())),
    ] {
        if is_unused {
            let names: Vec<_> = families.iter().map(AlgorithmName::to_string).collect();
            eprintln!("warning: {flag} has no effect on {}", names.join(", "));
        }
    }
}
