//! The results as SVG: a grid of bars for each figure, and breaks against their prediction.

use super::{
    ALGORITHMS,
    report::{FIGURES, Figure, Report},
    word,
};
use plotters::prelude::*;
use std::path::Path;

const FONT: &str = "sans-serif";
const NAMES: i32 = 270;
const TOP: i32 = 76;
const CELL: (i32, i32) = (104, 24);
const BAR: RGBColor = RGBColor(150, 200, 235);
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

pub(super) fn draw(report: &Report, folder: &Path) -> anyhow::Result<()> {
    for figure in &FIGURES {
        grid(report, figure, &folder.join(format!("churn-{}.svg", figure.name)))?;
    }
    if report.predictions().next().is_some() {
        predictions(report, &folder.join("churn-predicted.svg"))?;
    }
    Ok(())
}

/// Rows down and events across, with every bar on one scale.
fn grid(report: &Report, figure: &Figure, file: &Path) -> anyhow::Result<()> {
    let (rows, events) = (report.rows(), report.events());
    let width = (NAMES + CELL.0 * events.len() as i32).max(800);
    let size = (width as u32 + 10, (TOP + CELL.1 * rows.len() as i32) as u32 + 10);
    let page = SVGBackend::new(file, size).into_drawing_area();
    page.fill(&WHITE)?;
    page.draw(&Text::new(
        format!("{} ({})", figure.title, report.setting()),
        (10, 14),
        (FONT, 20),
    ))?;
    let longest = report.results.iter().map(figure.value).fold(f64::MIN_POSITIVE, f64::max);
    let columns = || events.iter().copied().zip((NAMES..).step_by(CELL.0 as usize));
    for (event, x) in columns() {
        page.draw(&Text::new(word(event), (x + 3, TOP - 20), (FONT, 15)))?;
    }
    for (n, (row, y)) in rows.iter().zip((TOP..).step_by(CELL.1 as usize)).enumerate() {
        if n == 0 || rows[n - 1].mode != row.mode {
            page.draw(&PathElement::new([(10, y - 1), (width, y - 1)], BLACK.mix(0.3)))?;
        }
        page.draw(&Text::new(row.name(), (10, y + 6), (FONT, 15)))?;
        for (event, x) in columns() {
            let Some(value) = report.value(figure, row, event) else { continue };
            let length = (value / longest * f64::from(CELL.0 - 6)).ceil() as i32;
            if length > 0 {
                page.draw(&Rectangle::new(
                    [(x, y + 2), (x + length, y + CELL.1 - 3)],
                    BAR.filled(),
                ))?;
            }
            page.draw(&Text::new(
                format!("{value:.*}", figure.decimals),
                (x + 3, y + 6),
                (FONT, 15),
            ))?;
        }
    }
    Ok(page.present()?)
}

fn predictions(report: &Report, file: &Path) -> anyhow::Result<()> {
    let page = SVGBackend::new(file, (560, 480)).into_drawing_area();
    page.fill(&WHITE)?;
    let scale = || (1.0..120.0).log_scale();
    let mut chart = ChartBuilder::on(&page)
        .caption("By the table alone, what moves breaks", (FONT, 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(scale(), scale())?;
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("Slots that maglev compare says will move, %").y_desc("Connections broken, %");
    mesh.x_label_formatter(&whole).y_label_formatter(&whole).label_style((FONT, 15));
    mesh.max_light_lines(0).draw()?;
    chart.draw_series([PathElement::new([(1.0, 1.0), (120.0, 120.0)], BLACK.mix(0.4))])?;
    for (algorithm, colour) in ALGORITHMS.into_iter().zip(COLOURS) {
        let own =
            report.predictions().filter(|(o, ..)| o.row.algorithm.as_deref() == Some(algorithm));
        let dot =
            |(_, x, y): (_, f64, f64)| Circle::new((x * 100.0, y * 100.0), 4, colour.filled());
        let series = chart.draw_series(own.map(dot))?;
        series.label(algorithm).legend(move |at| Circle::new(at, 4, colour.filled()));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15)).draw()?;
    Ok(page.present()?)
}
