//! The results, as tables and against their targets.

use super::{Event, Mode, Row, Size, word};
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt::Write, path::PathBuf};

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub size: Size,
    pub results: Vec<Outcome>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Outcome {
    #[serde(flatten)]
    pub row: Row,
    pub event: Event,
    /// Connections that broke while their own backend ran.
    pub avoidable: usize,
    pub unavoidable: usize,
    pub failed_connects: usize,
    pub short_connections: usize,
    /// The share of clients that get another backend when they come back.
    pub changed_backend: f64,
    pub longest_stall_ms: u64,
    /// The most of those clients on one backend, over its fair share.
    pub busiest: f64,
    /// The share that must break, where nothing but the table places flows.
    pub predicted: Option<f64>,
}

pub(super) struct Figure {
    pub name: &'static str,
    pub title: &'static str,
    pub decimals: usize,
    pub value: fn(&Outcome) -> f64,
}

pub(super) const FIGURES: [Figure; 6] = [
    Figure {
        name: "avoidable",
        title: "Connections broken while their backend ran",
        decimals: 0,
        value: |o| o.avoidable as f64,
    },
    Figure {
        name: "unavoidable",
        title: "Connections broken by their backend's end",
        decimals: 0,
        value: |o| o.unavoidable as f64,
    },
    Figure {
        name: "failed-connects",
        title: "Failed connects",
        decimals: 0,
        value: |o| o.failed_connects as f64,
    },
    Figure {
        name: "changed-backend",
        title: "Returning clients that changed backend, %",
        decimals: 1,
        value: |o| o.changed_backend * 100.0,
    },
    Figure {
        name: "stall",
        title: "Longest stall, ms",
        decimals: 0,
        value: |o| o.longest_stall_ms as f64,
    },
    Figure {
        name: "balance",
        title: "Busiest backend over its fair share",
        decimals: 2,
        value: |o| o.busiest,
    },
];

impl Report {
    pub fn merge(files: &[PathBuf]) -> anyhow::Result<Self> {
        let read = |file: &PathBuf| {
            let report = || anyhow::Ok(serde_json::from_slice::<Self>(&std::fs::read(file)?)?);
            report().with_context(|| format!("cannot read {}", file.display()))
        };
        let mut all = read(&files[0])?;
        for file in &files[1..] {
            let more = read(file)?;
            ensure!(more.size == all.size, "{} is a run of another size", file.display());
            all.results.extend(more.results);
        }
        Ok(all)
    }

    pub fn events(&self) -> BTreeSet<Event> {
        self.results.iter().map(|outcome| outcome.event).collect()
    }

    pub fn rows(&self) -> Vec<&Row> {
        let mut rows = Vec::new();
        for outcome in &self.results {
            if !rows.contains(&&outcome.row) {
                rows.push(&outcome.row);
            }
        }
        rows.sort_by_key(|row| row.mode);
        rows
    }

    pub fn value(&self, figure: &Figure, row: &Row, event: Event) -> Option<f64> {
        self.results.iter().find(|o| o.row == *row && o.event == event).map(figure.value)
    }

    /// The outcomes that have a prediction, with it and with the share that broke.
    pub fn predictions(&self) -> impl Iterator<Item = (&Outcome, f64, f64)> {
        let broken = |outcome: &Outcome| outcome.avoidable as f64 / self.size.connections as f64;
        self.results.iter().filter_map(move |o| Some((o, o.predicted?, broken(o))))
    }

    pub fn setting(&self) -> String {
        let Size { balancers, backends, connections } = self.size;
        format!("balancers: {balancers}, backends: {backends}, connections: {connections}")
    }

    pub fn tables(&self) -> anyhow::Result<String> {
        let mut text = self.setting() + "\n";
        for figure in &FIGURES {
            write!(text, "\n{:44}", figure.title)?;
            self.events().into_iter().try_for_each(|e| write!(text, "  {:>6}", word(e)))?;
            for row in self.rows() {
                write!(text, "\n  {:42}", row.name())?;
                for event in self.events() {
                    let value = self.value(figure, row, event);
                    let value = value.map_or("-".into(), |v| format!("{v:.*}", figure.decimals));
                    write!(text, "  {value:>0$}", word(event).len().max(6))?;
                }
            }
            text.push('\n');
        }
        for (n, (outcome, predicted, broken)) in self.predictions().enumerate() {
            if n == 0 {
                writeln!(text, "\n{:44}  predicted  broken", "By the table alone, %")?;
            }
            let (predicted, broken) = (predicted * 100.0, broken * 100.0);
            writeln!(text, "  {:42}  {predicted:9.1}  {broken:6.1}", outcome.name())?;
        }
        Ok(text + "\n")
    }

    /// Second chance breaks nothing avoidable, and the table alone breaks what it is predicted to.
    pub fn misses(&self) -> Vec<String> {
        let protected =
            |o: &&Outcome| matches!(o.row.mode, Mode::SecondChance | Mode::SecondChanceTracking);
        let broke = self.results.iter().filter(protected).filter(|o| o.avoidable > 0);
        let broke = broke.map(|o| format!("{}: {} avoidable breaks", o.name(), o.avoidable));
        // The connections are a sample of the slots: allow four standard errors.
        let strayed = self.predictions().filter(|(_, predicted, broken)| {
            let error = (predicted * (1.0 - predicted) / self.size.connections as f64).sqrt();
            (broken - predicted).abs() > 4.0 * error
        });
        broke.chain(strayed.map(|(o, ..)| format!("{}: not as predicted", o.name()))).collect()
    }
}

impl Outcome {
    fn name(&self) -> String {
        format!("{}: {}", self.row.name(), word(self.event))
    }
}
