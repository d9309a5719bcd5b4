//! Writes samples in the exposition format. A series' labels are escaped once for all its metrics.

use metrics_exporter_prometheus::formatting::{
    sanitize_label_value, write_help_line, write_type_line,
};
use std::fmt::Write;

pub struct MetricsText(pub String);

#[derive(Clone, Copy)]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

impl MetricsText {
    /// Starts the metric `maglev_NAME`.
    pub fn family(&mut self, name: &str, kind: MetricKind, help: &str) -> MetricWriter<'_> {
        let name = format!("maglev_{name}");
        let kind = match kind {
            MetricKind::Counter => "counter",
            MetricKind::Gauge => "gauge",
            MetricKind::Histogram => "histogram",
        };
        write_help_line(&mut self.0, &name, None, None, help);
        write_type_line(&mut self.0, &name, None, None, kind);
        MetricWriter { text: &mut self.0, name }
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<Number>) {
        self.family(name, MetricKind::Gauge, help).sample("", value);
    }
}

pub struct MetricWriter<'a> {
    text: &'a mut String,
    name: String,
}

impl MetricWriter<'_> {
    pub fn sample(&mut self, labels: &str, value: impl Into<Number>) {
        self.write("", labels, "", value);
    }

    /// `more` holds further labels, after a comma.
    pub fn write(&mut self, suffix: &str, labels: &str, more: &str, value: impl Into<Number>) {
        let (open, close) = if labels.is_empty() { ("", " ") } else { ("{", "} ") };
        self.text.extend([&self.name, suffix, open, labels, more, close]);
        match value.into() {
            Number::Whole(number) => self.text.push_str(itoa::Buffer::new().format(number)),
            Number::Real(number) => write!(self.text, "{number}").expect("a String takes any text"),
        }
        self.text.push('\n');
    }
}

pub fn labels(pairs: &[(&str, &str)]) -> String {
    // The exporter takes a backslash for the start of an escape, unless it is doubled.
    let escape = |value: &str| sanitize_label_value(&value.replace('\\', "\\\\"));
    let pairs: Vec<_> = pairs.iter().map(|(key, v)| format!("{key}=\"{}\"", escape(v))).collect();
    pairs.join(",")
}

pub enum Number {
    Whole(u64),
    Real(f64),
}

impl From<u64> for Number {
    fn from(number: u64) -> Self {
        Self::Whole(number)
    }
}

impl From<bool> for Number {
    fn from(flag: bool) -> Self {
        Self::Whole(flag.into())
    }
}

impl From<f64> for Number {
    fn from(number: f64) -> Self {
        Self::Real(number)
    }
}
