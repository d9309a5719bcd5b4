//! What happened during a random run, and the report that is made from it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::Options;

/// Something that the run does on purpose, and that a correct balancer cannot hide from clients.
#[derive(Clone, Debug, PartialEq)]
pub enum ExpectedFault {
    /// The balancer may see this backend as down, so its UDP flows may move.
    BackendDown(String),
    /// The balancer's host has no network, so the proxy may refuse new connections.
    NoNetwork,
}

/// Clones share one journal.
#[derive(Clone)]
pub struct Journal {
    start: Instant,
    entries: Arc<Mutex<Entries>>,
}

#[derive(Default)]
struct Entries {
    events: Vec<(Instant, String)>,
    /// Each with the time from the last sign of health until the failure was seen.
    failures: Vec<(Range<Instant>, String)>,
    /// Each with its end, once that is known.
    excuses: Vec<(ExpectedFault, Option<Instant>)>,
    counts: BTreeMap<String, u64>,
}

impl Journal {
    pub fn new() -> Self {
        Self { start: Instant::now(), entries: Arc::default() }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn event(&self, what: String) {
        self.entries().events.push((Instant::now(), what));
    }

    pub fn count(&self, what: &str) {
        *self.entries().counts.entry(what.into()).or_default() += 1;
    }

    pub fn count_of(&self, what: &str) -> u64 {
        self.entries().counts.get(what).copied().unwrap_or(0)
    }

    /// Records a failure whose cause lies between `since` and now.
    pub fn fail(&self, since: Instant, what: String) {
        self.entries().failures.push((since..Instant::now(), what));
    }

    pub fn has_failed(&self) -> bool {
        !self.entries().failures.is_empty()
    }

    pub fn begin_excuse(&self, excuse: ExpectedFault) {
        self.entries().excuses.push((excuse, None));
    }

    /// Ends the latest expected fault of this kind, `after` this much more time.
    pub fn end_excuse(&self, excuse: &ExpectedFault, after: Duration) {
        let mut entries = self.entries();
        let open = entries.excuses.iter_mut().rfind(|(e, end)| e == excuse && end.is_none());
        open.expect("the excuse has begun").1 = Some(Instant::now() + after);
    }

    /// Removes the latest expected fault of this kind, which did not happen after all.
    pub fn cancel_excuse(&self, excuse: &ExpectedFault) {
        let excuses = &mut self.entries().excuses;
        let open = excuses.iter().rposition(|(e, end)| e == excuse && end.is_none());
        excuses.remove(open.expect("the excuse has begun"));
    }

    /// Whether `excuse` held at any time between `since` and now.
    pub fn is_excused(&self, excuse: &ExpectedFault, since: Instant) -> bool {
        let entries = self.entries();
        entries.excuses.iter().any(|(e, end)| e == excuse && end.is_none_or(|end| end >= since))
    }

    pub fn report(&self, options: &Options, log: &str) -> Report {
        let entries = self.entries();
        let time = |at: Instant| format!("{:.2} s", (at - self.start).as_secs_f64());
        let mut events_before = Vec::new();
        if let Some((first, _)) = entries.failures.first() {
            let until = entries.events.partition_point(|(at, _)| *at < first.end);
            let during = entries.events.partition_point(|(at, _)| *at < first.start);
            let events = &entries.events[during.saturating_sub(8)..until];
            events_before.extend(events.iter().map(|(at, what)| format!("{}: {what}", time(*at))));
        }
        let describe = |(span, what): &(Range<Instant>, String)| {
            format!("{} to {}: {what}", time(span.start), time(span.end))
        };
        let log: Vec<_> = log.lines().map(String::from).collect();
        Report {
            title: format!("{}, seed {}", options.mode, options.seed),
            events: entries.events.len(),
            counts: entries.counts.clone(),
            failures: entries.failures.iter().map(describe).collect(),
            events_before,
            log: log[log.len().saturating_sub(12)..].to_vec(),
        }
    }
}

/// The result of a random run. `Display` gives all that is needed to look into a failure.
pub struct Report {
    title: String,
    events: usize,
    counts: BTreeMap<String, u64>,
    failures: Vec<String>,
    events_before: Vec<String>,
    log: Vec<String>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { title, events, counts, failures, events_before, log } = self;
        let verdict = if self.passed() { "passed" } else { "FAILED" };
        let counts: Vec<_> = counts.iter().map(|(what, n)| format!("{n} {what}")).collect();
        write!(f, "{title}: {verdict} after {events} events. Flows: {}", counts.join(", "))?;
        if self.passed() {
            return Ok(());
        }
        for (heading, lines) in [
            (format!("Failures ({} in all)", failures.len()), &failures[..failures.len().min(20)]),
            ("Events before the first failure".into(), events_before),
            ("The end of the balancer's log".into(), log),
        ] {
            write!(f, "\n  {heading}:")?;
            lines.iter().try_for_each(|line| write!(f, "\n    {line}"))?;
        }
        Ok(())
    }
}
