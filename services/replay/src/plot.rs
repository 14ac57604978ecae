//! Demand against fleet size, as SVG.

use sandfleet_events::Timestamp;

use crate::Outcome;
use crate::outcome::Steps;

const WIDTH: usize = 900;
const HEIGHT: f64 = 300.0;
const MARGIN: f64 = 50.0;
const LEGEND_LINE: f64 = 20.0;
const DEMAND_COLOUR: &str = "#c9ced6";
const FLEET_COLOURS: [&str; 6] = ["#0b62c4", "#d1600a", "#11845b", "#a23fa8", "#b3261e", "#444444"];
const MOST_TICKS: f64 = 12.0;

/// The demand is that of the first outcome. Empty if there is none.
pub fn plot(outcomes: &[Outcome]) -> String {
    let Some(Outcome { demand, lower_bound_hours, .. }) = outcomes.first() else { return String::new() };
    let top =
        outcomes.iter().map(|outcome| outcome.fleet.peak()).fold(demand.peak(), f64::max).ceil().max(1.0);
    let (start, end) = (demand.0[0].0, demand.0[demand.0.len() - 1].0);
    let points = |steps: &Steps| {
        let heights = columns(steps, start, end).into_iter().map(|value| HEIGHT * (1.0 - value / top));
        heights.enumerate().map(|(x, y)| format!("{x},{y:.1} {},{y:.1} ", x + 1)).collect::<String>()
    };
    let (width, height) =
        (WIDTH as f64 + 2.0 * MARGIN, HEIGHT + 2.0 * MARGIN + LEGEND_LINE * (outcomes.len() + 1) as f64);
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">"#
        ),
        format!(
            r#"<title>Demand against fleet size</title><rect width="{width}" height="{height}" fill="white"/>"#
        ),
        format!(r#"<g transform="translate({MARGIN} {MARGIN})"><text y="-20">machines</text>"#),
        format!(
            r#"<polygon fill="{DEMAND_COLOUR}" points="0,{HEIGHT} {}{WIDTH},{HEIGHT}"/>"#,
            points(demand)
        ),
        legend(0, DEMAND_COLOUR, &format!("demand: a lower bound of {lower_bound_hours:.1} machine hours")),
    ];
    lines.extend(axes(top, end.since(start).as_secs_f64()));
    for (position, (outcome, colour)) in outcomes.iter().zip(FLEET_COLOURS.iter().cycle()).enumerate() {
        let Outcome { config, machine_hours, waited_share, fleet, .. } = outcome;
        lines.push(format!(
            r#"<polyline fill="none" stroke="{colour}" stroke-width="1.5" points="{}"/>"#,
            points(fleet)
        ));
        let label =
            format!("{config}: {machine_hours:.1} machine hours, {:.2}% waited", waited_share * 100.0);
        lines.push(legend(position + 1, colour, &label));
    }
    lines.join("\n") + "\n</g></svg>\n"
}

/// The highest value within each pixel's time.
fn columns(steps: &Steps, start: Timestamp, end: Timestamp) -> Vec<f64> {
    let (mut steps, mut level) = (steps.0.iter().peekable(), 0.0);
    let column = |x: usize| {
        let (until, mut highest) = (start + end.since(start).mul_f64((x + 1) as f64 / WIDTH as f64), level);
        while let Some(&(_, value)) = steps.next_if(|&&(at, _)| at <= until) {
            level = value;
            highest = value.max(highest);
        }
        highest
    };
    (0..WIDTH).map(column).collect()
}

fn axes(top: f64, seconds: f64) -> impl Iterator<Item = String> {
    let (size, unit) = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")]
        .into_iter()
        .find(|&(size, _)| seconds >= 4.0 * size)
        .unwrap_or((1.0, "s"));
    let span = (seconds / size).max(1.0);
    let levels = ticks(top).map(move |tick| {
        let y = HEIGHT * (1.0 - tick / top);
        format!(r#"<path d="M0 {y:.1}h{WIDTH}" stroke="black" opacity="0.12"/><text x="-8" y="{y:.1}" dy="4" text-anchor="end">{tick}</text>"#)
    });
    levels.chain(ticks(span).map(move |tick| {
        format!(
            r#"<text x="{:.1}" y="{HEIGHT}" dy="20" text-anchor="middle">{tick} {unit}</text>"#,
            WIDTH as f64 * tick / span
        )
    }))
}

/// Round numbers from 0 up to `most`.
fn ticks(most: f64) -> impl Iterator<Item = f64> {
    let mut steps = (0..12).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    let step = steps.find(|step| most / step <= MOST_TICKS).unwrap_or(most);
    (0..=(most / step) as u32).map(move |count| f64::from(count) * step)
}

fn legend(position: usize, colour: &str, label: &str) -> String {
    let y = HEIGHT + MARGIN + LEGEND_LINE * position as f64;
    let label =
        label.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ");
    format!(
        r#"<path d="M0 {y}h24" stroke="{colour}" stroke-width="8"/><text x="32" y="{y}" dy="4">{label}</text>"#
    )
}
