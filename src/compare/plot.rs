//! A comparison as an SVG picture: bars for one of each algorithm, lines for a sweep.

use super::{AlgorithmResult, Comparison};
use plotters::{coord::Shift, prelude::*};

type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const FONT: &str = "sans-serif";
const BUILD: &str = "Build, ms";
const PANEL: (u32, u32) = (420, 330);
/// Okabe and Ito's colours, which stay distinct for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

struct Figure {
    title: &'static str,
    value: fn(&AlgorithmResult) -> Option<f64>,
}

const FIGURES: [Figure; 6] = [
    Figure { title: "Moved on adding one, %", value: |row| Some(row.outcome.moved.add? * 100.0) },
    Figure {
        title: "Busiest, % above fair",
        value: |row| Some((row.outcome.busiest - 1.0) * 100.0),
    },
    Figure { title: "Lookup, ns", value: |row| Some(row.cost.lookup_ns) },
    Figure {
        title: "Moved on removing one, %",
        value: |row| Some(row.outcome.moved.remove? * 100.0),
    },
    Figure { title: BUILD, value: |row| Some(row.cost.build_ms) },
    Figure { title: "Memory, KiB", value: |row| Some(row.cost.memory_bytes as f64 / 1024.0) },
];

/// A setting that a sweep varies.
struct Axis {
    title: &'static str,
    /// A row's value of this setting, and of the other one.
    settings: fn(&AlgorithmResult) -> (Option<u32>, Option<u32>),
}

const AXES: [Axis; 2] = [
    Axis { title: "points for each unit of weight", settings: |row| (row.points, row.table_size) },
    Axis { title: "slots", settings: |row| (row.table_size, row.points) },
];

pub fn plot(report: &Comparison) -> anyhow::Result<String> {
    let rows = &report.algorithms;
    let sweeps: Vec<_> = AXES
        .iter()
        .map(|axis| (axis, series(rows, axis)))
        .filter(|(_, all)| !all.is_empty())
        .collect();
    // Rows that are on no line are drawn as bars.
    let swept = |row: &AlgorithmResult| {
        sweeps.iter().flat_map(|(_, all)| all).any(|line| line[0].algorithm == row.algorithm)
    };
    let singles: Vec<&AlgorithmResult> = rows.iter().filter(|row| !swept(row)).collect();
    let blocks = sweeps.len() + usize::from(!singles.is_empty());

    let mut svg = String::new();
    {
        let size = (3 * PANEL.0, 2 * PANEL.1 * blocks as u32 + 40);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let [add, remove] =
            [report.ideal.moved.add, report.ideal.moved.remove].map(|s| s.unwrap_or(0.0) * 100.0);
        let title = format!(
            "{} backends: ideally {add:.2}% moves on adding one, and {remove:.2}% on removing one",
            report.backends
        );
        let panels = page.titled(&title, (FONT, 24))?.split_evenly((2 * blocks, 3));
        for (index, (panel, figure)) in panels.iter().zip(FIGURES.iter().cycle()).enumerate() {
            match sweeps.get(index / FIGURES.len()) {
                Some((axis, series)) => lines(panel, figure, axis, series)?,
                None => bars(panel, figure, &singles)?,
            }
        }
        page.present()?;
    }
    Ok(svg)
}

/// The groups of rows that differ only along this axis, each in order.
fn series<'a>(rows: &'a [AlgorithmResult], axis: &Axis) -> Vec<Vec<&'a AlgorithmResult>> {
    let line = |row: &AlgorithmResult| (row.algorithm as u8, (axis.settings)(row).1);
    let mut rows: Vec<&AlgorithmResult> = rows.iter().collect();
    rows.sort_by_key(|row| (line(row), (axis.settings)(row).0));
    rows.chunk_by(|a, b| line(a) == line(b))
        .filter(|rows| rows.len() > 1)
        .map(<[_]>::to_vec)
        .collect()
}

fn lines(
    panel: &Panel,
    figure: &Figure,
    axis: &Axis,
    series: &[Vec<&AlgorithmResult>],
) -> anyhow::Result<()> {
    let point =
        |row: &&AlgorithmResult| Some((f64::from((axis.settings)(row).0?), (figure.value)(row)?));
    let points = || series.iter().flatten().filter_map(point);
    let (left, right, top) = points().fold((f64::MAX, 1.0, 0.001), |(left, right, top), (x, y)| {
        (x.min(left), x.max(right), y.max(top))
    });
    let mut chart = frame(panel, figure, 60)
        .build_cartesian_2d((left.min(right) / 1.2..right * 1.2).log_scale(), 0.0..top * 1.1)?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(axis.title).x_label_formatter(&|x| format!("{x:.0}")).y_labels(6);
    mesh.light_line_style(TRANSPARENT).label_style((FONT, 15)).draw()?;
    for (rows, colour) in series.iter().zip(COLOURS.into_iter().cycle()) {
        let other =
            (axis.settings)(rows[0]).1.map(|value| format!(" ({value})")).unwrap_or_default();
        let line = LineSeries::new(rows.iter().filter_map(point), colour.filled().stroke_width(2));
        let drawn = chart.draw_series(line.point_size(3))?;
        drawn.label(format!("{}{other}", rows[0].algorithm));
        drawn.legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    // One legend is_for_services all the panels. It goes on the build times, whose lines start low.
    if figure.title == BUILD {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8));
        legend.label_font((FONT, 15)).draw()?;
    }
    Ok(())
}

fn bars(panel: &Panel, figure: &Figure, rows: &[&AlgorithmResult]) -> anyhow::Result<()> {
    let longest = rows.iter().filter_map(|row| (figure.value)(row)).fold(0.001, f64::max);
    // The first row is at the top.
    let mut chart = frame(panel, figure, 90)
        .build_cartesian_2d(0.0..longest * 1.25, 0.5 - rows.len() as f64..0.5)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .y_labels(0)
        .x_labels(5)
        .light_line_style(TRANSPARENT)
        .label_style((FONT, 15))
        .draw()?;
    for (index, row) in rows.iter().enumerate() {
        let y = -(index as f64);
        let (left, middle) = chart.backend_coord(&(0.0, y));
        let corner = panel.get_base_pixel();
        panel.draw(&Text::new(
            row.algorithm.to_string(),
            (left - corner.0 - 85, middle - corner.1 - 6),
            (FONT, 15),
        ))?;
        if let Some(value) = (figure.value)(row) {
            let area = chart.plotting_area();
            area.draw(&Rectangle::new([(0.0, y - 0.35), (value, y + 0.35)], COLOURS[0].filled()))?;
            area.draw(
                &(EmptyElement::at((value, y))
                    + Text::new(format!("{value:.2}"), (5, -5), (FONT, 14))),
            )?;
        }
    }
    Ok(())
}

fn frame<'a, 'b>(
    panel: &'a Panel<'b>,
    figure: &Figure,
    label_width: u32,
) -> ChartBuilder<'a, 'static, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(panel);
    builder
        .caption(figure.title, (FONT, 19))
        .margin(12)
        .margin_right(24)
        .x_label_area_size(40)
        .y_label_area_size(label_width);
    builder
}
