//! What the demo shows: a live picture that fits 80 × 24 on a terminal, or a line for each change.

use super::{
    DemoResults, MeasuredChange, NAMES,
    clients::{BUSY_CLIENTS, ConnectionCounts, RETURNING},
};
use crate::daemon::Handle;
use console::{Style, style};
use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use maglev_api::{BackendState, BackendStatus, ServiceStatus};
use std::{
    io::{self, Write},
    time::Duration,
};

/// From the 256-colour palette, one for each of [`NAMES`], legible on light and dark.
const COLOURS: [u8; NAMES.len()] = [33, 208, 35, 170, 178, 44, 203];
const SLOTS_SHOWN: usize = 64;
const CHANGES_SHOWN: usize = 4;
/// The width of a bar for the whole table. A backend has at most a fifth of that.
const BAR: f64 = 120.0;

pub struct Screen {
    /// Redraws its message in place. It is hidden where there is no terminal.
    live: ProgressBar,
    changes_printed: usize,
}

impl Screen {
    pub fn open(daemon: &Handle) -> anyhow::Result<Self> {
        let mut out = io::stdout();
        if let Some(address) = daemon.http {
            writeln!(out, "Dashboard  {}", style(format!("http://{address}/")).underlined())?;
        }
        let socket = daemon.view().snapshot.config.admin.socket.clone();
        writeln!(out, "Also try   maglev status --socket {}", socket.display())?;
        let live = ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout());
        live.set_style(ProgressStyle::with_template("{msg}")?);
        if live.is_hidden() {
            writeln!(out, "\n{}", change_headings())?;
        }
        Ok(Self { live, changes_printed: 0 })
    }

    pub fn draw(
        &mut self,
        time: Duration,
        service: &ServiceStatus,
        results: &DemoResults,
        counts: &ConnectionCounts,
    ) -> io::Result<()> {
        if self.live.is_hidden() {
            let printed = std::mem::replace(&mut self.changes_printed, results.changes.len());
            let mut new = results.changes[printed..].iter();
            return new.try_for_each(|change| writeln!(io::stdout(), "{}", change_row(change)));
        }
        let heading = format!(
            "{:9}{:10}{:31}{:>9}{:>13}",
            "Backend", "State", "Share of the table", "Clients", "Connections"
        );
        let mut lines = vec![String::new(), style(heading).bold().to_string()];
        for name in NAMES {
            let backend = service.backends.iter().find(|backend| &*backend.name == name);
            lines.push(backend_row(name, backend, results));
        }
        lines.extend([String::new(), table_strip(results), String::new(), change_headings()]);
        let recent = &results.changes[results.changes.len().saturating_sub(CHANGES_SHOWN)..];
        lines.extend(
            (0..CHANGES_SHOWN).map(|row| recent.get(row).map(change_row).unwrap_or_default()),
        );
        lines.push(format!(
            "\n{} s: {} messages checked, {}, {}.  {}",
            time.as_secs(),
            HumanCount(counts.messages()),
            losses(counts.broken(), "connections broken"),
            losses(counts.failed(), "refused"),
            style("Ctrl-C ends.").dim(),
        ));
        self.live.set_message(lines.join("\n"));
        Ok(())
    }

    pub fn close(self, results: &DemoResults, counts: &ConnectionCounts) -> io::Result<()> {
        if !self.live.is_hidden() {
            let picture = self.live.message();
            self.live.finish_and_clear();
            writeln!(
                io::stdout(),
                "{}",
                picture.rsplit_once("\n\n").unwrap_or_default().0.trim_end()
            )?;
        }
        let (mut out, changes) = (io::stdout(), &results.changes);
        writeln!(out, "\n{}", style("Summary").bold())?;
        writeln!(
            out,
            "  Changes of backend: {}, under {BUSY_CLIENTS} busy connections ({} in all).\n  {}, {}, {} messages checked.",
            changes.len(),
            HumanCount(counts.connections()),
            losses(counts.broken(), "connections broken"),
            losses(counts.failed(), "refused"),
            HumanCount(counts.messages()),
        )?;
        if changes.is_empty() {
            return Ok(());
        }
        let mean = |part: fn(&MeasuredChange) -> f64| {
            percent(changes.iter().map(part).sum::<f64>() / changes.len() as f64)
        };
        writeln!(
            out,
            "  Of {} returning clients, a change moved {} to another backend.\n  \
             Hash mod N moved {}. An even split must move about {}.",
            HumanCount(RETURNING.into()),
            style(mean(|change| change.maglev)).green().bold(),
            style(mean(|change| change.modulo)).red().bold(),
            mean(|change| change.unavoidable),
        )
    }
}

fn colour(name: &str) -> Style {
    let known = NAMES.iter().zip(COLOURS).find(|(known, _)| **known == name);
    known.map_or(Style::new(), |(_, colour)| Style::new().color256(colour))
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

fn losses(count: u64, what: &str) -> String {
    let text = style(format!("{} {what}", HumanCount(count))).bold();
    if count == 0 { text.green() } else { text.red() }.to_string()
}

fn backend_row(name: &str, backend: Option<&BackendStatus>, results: &DemoResults) -> String {
    let Some(backend) = backend else {
        return style(format!("{name:9}spare")).dim().to_string();
    };
    let state = style(backend.state.to_string());
    let bar = "■".repeat((backend.share * BAR).round().min(24.0) as usize);
    format!(
        "{:9}{:10}{:25}{:>6}{:>9}{:>13}",
        colour(name).bold().apply_to(name),
        if backend.state == BackendState::Up { state } else { state.yellow() },
        colour(name).apply_to(bar),
        percent(backend.share),
        results.visits[0].iter().filter(|met| *met == name).count(),
        backend.traffic.live_flows.unwrap_or(0),
    )
}

/// The table's first slots, each as its owner's initial, and a mark under those that moved.
fn table_strip(results: &DemoResults) -> String {
    let owners = results.slots.iter().take(SLOTS_SHOWN);
    let owners =
        owners.map(|name| colour(name).reverse().apply_to(format!("{name:.1}")).to_string());
    let marks = results.moved.iter().take(SLOTS_SHOWN).map(|&moved| if moved { '^' } else { ' ' });
    let (owners, marks): (String, String) = (owners.collect(), marks.collect());
    format!("{:9}{owners} …\n{:9}{marks}", style("Slots").bold(), style("Moved").bold())
}

fn change_headings() -> String {
    let above = format!("{:30}{:^30}", "", "Clients that changed backend");
    let columns =
        change_columns(["MeasuredChange", "Slots moved", "ideal", "Maglev", "mod N", "Broken"]);
    format!("{}\n{}", style(above.trim_end()).bold(), style(columns).bold())
}

fn change_row(change: &MeasuredChange) -> String {
    change_columns([
        style(change.what.clone()),
        style(percent(change.slots_moved)),
        style(percent(change.unavoidable)).dim(),
        style(percent(change.maglev)).green(),
        style(percent(change.modulo)).red(),
        style(change.broken.to_string()),
    ])
}

fn change_columns(
    [what, slots, ideal, maglev, modulo, broken]: [impl std::fmt::Display; 6],
) -> String {
    format!("{what:16}{slots:>11}{ideal:>12}{maglev:>10}{modulo:>10}{broken:>13}")
}
