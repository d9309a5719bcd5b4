//! Writing replies to a terminal or a pipe.

use maglev_api::OverrideStatus;
use serde::Serialize;
use std::{
    borrow::Cow,
    io::{self, BufWriter, Write},
};
use tabwriter::TabWriter;

/// Standard output, with tab-separated cells lined up in columns.
pub fn columns() -> impl Write {
    TabWriter::new(BufWriter::new(io::stdout().lock())).minwidth(0).padding(2)
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    let mut text = serde_json::to_vec_pretty(value)?;
    text.push(b'\n');
    Ok(io::stdout().write_all(&text)?)
}

/// A user's text, quoted if it could otherwise move the cursor or break a line.
pub fn plain(text: &str) -> Cow<'_, str> {
    if text.contains(char::is_control) { format!("{text:?}").into() } else { text.into() }
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.00005 { "<0.01%".into() } else { format!("{:.2}%", share * 100.0) }
}

/// "1 service", or "2 services".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn overrides(out: &mut impl Write, overrides: &[OverrideStatus]) -> io::Result<()> {
    if !overrides.is_empty() {
        writeln!(out, "\nOverrides (`maglev backend reset` undoes one):")?;
    }
    for OverrideStatus { service, backend, change, in_effect } in overrides {
        let remark = if *in_effect { "" } else { " (no such backend now)" };
        writeln!(out, "  {}\t{}\t{change}{remark}", plain(service), plain(backend))?;
    }
    Ok(())
}
